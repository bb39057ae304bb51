"""Times contenders side by side on a noisy machine."""

import os
import sys
import time
from collections.abc import Callable, Mapping

_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(2**31),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_ARENA_MAX": "1",  # The arenas of other threads ignore both thresholds above 64 MiB.
}

_NEAR, _MOST_ROUNDS_FACTOR = 1.07, 4
_SLOW_SECONDS = 0.5  # A contender that takes this long gets two rounds only.


def keep_freed_memory() -> None:
    """Restarts the script with glibc keeping freed memory, for every contender alike.

    Page faults on fresh large buffers can cost more than the kernel that fills them.
    """
    if not _ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | _ALLOCATOR)


def best_times(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5, turn: float = 0.04
) -> dict[str, float]:
    """Each contender's best time in seconds. A contender must be warm and block on its result.

    Libraries take turns, with a pause in between for the previous one's threads to stop spinning.
    Contenders that share XLA's threads alternate every few calls, so that they meet the same noise.
    A library gets more rounds while one of its contenders has come near its best time only once.
    """
    by_round: dict[str, list[float]] = {name: [] for name in contenders}
    groups: dict[str, list[str]] = {}
    for name in contenders:
        groups.setdefault(name if name.startswith(("torch", "onnx")) else "xla", []).append(name)
    for round_number in range(_MOST_ROUNDS_FACTOR * rounds):
        for names in groups.values():
            if round_number < 2:
                due = names
            else:
                due = [name for name in names if min(by_round[name]) < _SLOW_SECONDS]
                if round_number >= rounds and all(_is_confirmed(by_round[name]) for name in due):
                    continue
            time.sleep(0.03)
            # The first call after a pause is spared freeing the memory of a call before it.
            for name in due[:1]:
                contenders[name]()
            for name, seconds in _round({name: contenders[name] for name in due}, turn).items():
                by_round[name].append(seconds)
    return {name: min(times) for name, times in by_round.items()}


def _is_confirmed(times: list[float]) -> bool:
    best, second, *_ = sorted(times)
    return second < _NEAR * best


def _round(contenders: Mapping[str, Callable[[], object]], turn: float) -> dict[str, float]:
    """The best times when each contender runs for `turn` seconds in all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    while waiting := [name for name in contenders if sum(times[name]) < turn]:
        for name in waiting:
            times[name] += _times(contenders[name], turn / 8)
    return {name: min(each) for name, each in times.items()}


def _times(run: Callable[[], object], duration: float) -> list[float]:
    """Those of as many calls as it takes to fill `duration`."""
    times = []
    start = now = time.perf_counter()
    while now - start < duration:
        before = now
        run()
        now = time.perf_counter()
        times.append(now - before)
    return times
