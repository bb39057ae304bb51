"""Prepares one workload for each library: its data in that library's layout, and calls to time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch_library import Torch
from workloads import Operand, Workload, first_order

from jaxact.lowering._core.setting import Setting, use_setting
from jaxact.primitives._core.uses import lowerings_in

ON_GPU = jax.default_backend() == "gpu"


class Contender(NamedTuple):
    """Two calls that block until they are done, and the value and gradients, channels-last."""

    forward: Callable[[], object]
    both: Callable[[], object]
    results: list[np.ndarray]
    # jaxact's candidates that could take one of its calls, but are not chosen.
    other_forms: Sequence[str] = ()


def _operands(row: Workload, result: np.ndarray) -> list[Operand]:
    """The result and the operands."""
    data = row.operands[0]
    kind = data.kind if result.ndim == len(data.shape) else "plain"
    return [Operand(kind, result.shape), *row.operands]


def _moved(row: Workload, arrays: Sequence[np.ndarray], back: bool = False) -> list[np.ndarray]:
    """The result and the operands in the channels-first layout, or back from it."""
    moved = []
    for x, (kind, _, stacked) in zip(arrays, _operands(row, arrays[0]), strict=True):
        order = [0] * stacked + [axis + stacked for axis in first_order(kind, x.ndim - stacked)]
        moved.append(x.transpose(np.argsort(order) if back else order))
    return moved


def in_jax(
    row: Workload,
    library: Any,
    setting: Setting,
    arrays: Sequence[np.ndarray],
    wrap: Callable[..., Any] = lambda fn: fn,
) -> Contender:
    """`arrays` are the cotangent and the operands."""
    cotangent, *operands = (
        jnp.asarray(x, row.dtype) for x in (_moved(row, arrays) if row.first else arrays)
    )

    def forward(*operands: jax.Array) -> jax.Array:
        with use_setting(setting):
            return wrap(partial(row.run, library(row.first)))(*operands)

    @jax.jit
    def both(cotangent: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        y, pullback = jax.vjp(forward, *operands)
        return [y, *pullback(cotangent)]

    jitted = jax.jit(forward)
    jitted(*operands).block_until_ready()
    results = [np.asarray(x, np.float32) for x in both(cotangent, *operands)]
    programs = jitted.trace(*operands), both.trace(cotangent, *operands)
    uses = (use for p in programs for use in lowerings_in(p.jaxpr, "cuda" if ON_GPU else "cpu"))
    return Contender(
        lambda: jitted(*operands).block_until_ready(),
        lambda: jax.block_until_ready(both(cotangent, *operands)),
        _moved(row, results, back=True) if row.first else results,
        sorted({form for use in uses for form in use.forms() if form != use.choice.candidate.name}),
    )


def to_torch(x: np.ndarray, dtype: str, channels_last: bool) -> torch.Tensor:
    tensor = torch.tensor(np.ascontiguousarray(x)).to(
        "cuda" if ON_GPU else "cpu", getattr(torch, dtype)
    )
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return (
        tensor.contiguous(memory_format=formats[x.ndim])
        if channels_last and x.ndim in formats
        else tensor
    )


def finished(result: Any) -> Any:
    if ON_GPU:
        torch.cuda.synchronize()
    return result


def _blocking(run: Callable[[], object]) -> Callable[[], object]:
    """On a GPU it replays a CUDA graph, since autograd on the host can outlast the kernels."""
    if not ON_GPU:
        return run
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # The libraries choose their kernels and allocate on the first calls.
            run()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return lambda: finished(graph.replay())


def in_torch(row: Workload, channels_last: bool, arrays: Sequence[np.ndarray]) -> Contender:
    library = Torch()
    cotangent, *operands = (
        to_torch(x, row.dtype, channels_last and not operand.stacked)
        for x, operand in zip(_moved(row, arrays), _operands(row, arrays[0]), strict=True)
    )
    leaves = [x.detach().requires_grad_() for x in operands]

    def both() -> list[torch.Tensor]:
        y = row.run(library, *leaves)
        return [y, *torch.autograd.grad(y, leaves, cotangent)]

    results = [x.detach().float().cpu().numpy() for x in both()]
    forward = _blocking(lambda: row.run(library, *operands))
    return Contender(forward, _blocking(both), _moved(row, results, back=True))
