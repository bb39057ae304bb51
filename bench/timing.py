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
    One that takes over a second a call gets two rounds only.
    """
    best = dict.fromkeys(contenders, float("inf"))
    groups: dict[str, list[str]] = {}
    for name in contenders:
        groups.setdefault(name if name.startswith(("torch", "onnx")) else "xla", []).append(name)
    for round_number in range(rounds):
        for names in groups.values():
            time.sleep(0.03)
            spent = {name: 0.0 for name in names if round_number < 2 or best[name] <= 1}
            while waiting := [name for name, seconds in spent.items() if seconds < turn]:
                for name in waiting:
                    times = _times(contenders[name], turn / 8)
                    best[name], spent[name] = min(best[name], *times), spent[name] + sum(times)
    return best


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
