"""The benchmark's rows. Shapes are channels-last, also in rows that run channels-first."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Operand(NamedTuple):
    kind: str  # "image", "kernel" or "plain": how its axes move in the channels-first layout.
    shape: Shape
    stacked: bool = False  # Whether its first axis is that of a `vmap`, which does not move.


class Workload(NamedTuple):
    family: str
    name: str
    run: Callable[..., Any]  # (library, *operands) -> result
    operands: tuple[Operand, ...]
    flops: float = 0  # Of the forward pass, for the rows that arithmetic can bound.
    first: bool = False
    dtype: str = "float32"
    per_example: bool = True  # Whether the first axis is a batch of independent examples.
    steps: int = 1  # How many calls PyTorch makes of it.


def first_order(kind: str, rank: int) -> tuple[int, ...]:
    """The transposition that takes an operand from channels-last to channels-first."""
    orders = {
        "image": (0, rank - 1, *range(1, rank - 1)),
        "kernel": (rank - 1, rank - 2, *range(rank - 2)),
    }
    return orders.get(kind, tuple(range(rank)))


def _times(shape: Shape) -> str:
    return "×".join(map(str, shape))


def unary(family: str, name: str, *shape: int) -> Workload:
    operands = (Operand("plain", shape),)
    return Workload(
        family, f"{name}, {_times(shape)}", lambda lib, x: getattr(lib, name)(x), operands
    )


def softmax(name: str, shape: Shape, axis: int) -> Workload:
    return Workload(
        "softmax",
        f"{name}, {_times(shape)}" + f", axis {axis}" * (axis < len(shape) - 1),
        lambda lib, x: getattr(lib, name)(x, axis),
        (Operand("plain", shape),),
        per_example=axis > 0,
    )


def dense(rows: int, inputs: int, outputs: int) -> Workload:
    operands = (
        Operand("plain", (rows, inputs)),
        Operand("kernel", (inputs, outputs)),
        Operand("plain", (outputs,)),
    )
    name = f"dense, {rows}×{inputs} → {outputs}"
    return Workload(
        "dense", name, lambda lib, *a: lib.dense(*a), operands, 2 * rows * inputs * outputs
    )


def conv(size: int, x: Shape, channels: int, stride: int = 1, groups: int = 1) -> Workload:
    window = (size,) * (len(x) - 2)
    kernel = (*window, x[-1] // groups, channels)
    kind = "conv" if groups == 1 else "depthwise" if groups == x[-1] else f"{groups} groups"
    name = f"{kind} {_times(window)}{f' stride {stride}' * (stride > 1)}, {_times(x)}"
    pixels = x[0] * math.prod(-(-n // stride) for n in x[1:-1])
    return Workload(
        "conv" if groups == 1 else "grouped",
        name + f" → {channels}" * (groups == 1),
        lambda lib, x, w: lib.conv(x, w, stride, groups),
        (Operand("image", x), Operand("kernel", kernel)),
        2 * pixels * math.prod(kernel),
    )


def depthwise(size: int, x: Shape, stride: int = 1) -> Workload:
    return conv(size, x, x[-1], stride, x[-1])


def transposed(x: Shape, channels: int) -> Workload:
    operands = Operand("image", x), Operand("kernel", (4, 4, channels, x[-1]))
    name = f"transposed 4×4 stride 2, {_times(x)} → {channels}"
    flops = 2 * math.prod(x) * 16 * channels
    return Workload("conv", name, lambda lib, *a: lib.conv_transpose(*a), operands, flops)


def pool(kind: str, size: int, x: Shape, stride: int = 2) -> Workload:
    window = (size,) * (len(x) - 2)
    return Workload(
        "pool",
        f"{kind} {_times(window)} stride {stride}, {_times(x)}",
        lambda lib, x: getattr(lib, kind)(x, size, stride),
        (Operand("image", x),),
    )


def norm(kind: str, x: Shape, groups: int = 32) -> Workload:
    parameters = (Operand("plain", x[-1:]),) * {"lrn": 0, "rms_norm": 1}.get(kind, 2)
    data = Operand("plain" if kind in ("layer_norm", "rms_norm") else "image", x)
    options = (groups,) if kind == "group_norm" else ()
    return Workload(
        "norm",
        f"{kind}{f' in {groups}' if options else ''}, {_times(x)}",
        lambda lib, *a: getattr(lib, kind)(*a, *options),
        (data, *parameters),
        per_example=kind != "batch_norm",
    )


def variant(row: Workload, note: str, **changes: Any) -> Workload:
    return row._replace(name=f"{row.name}, {note}", **changes)


def channels_first(row: Workload) -> Workload:
    return variant(row, "channels-first", first=True)


def bfloat16(row: Workload) -> Workload:
    return variant(row, "bfloat16", dtype="bfloat16")


def between_elementwise(row: Workload) -> Workload:
    def run(lib: Any, x: Any, *rest: Any) -> Any:
        return row.run(lib, x * 0.5 + 0.25, *rest) * 2 - 1

    return variant(row, "between elementwise", run=run)


def scanned(row: Workload, parts: int) -> Workload:
    def run(lib: Any, x: Any, *rest: Any) -> Any:
        return lib.scan(lambda x: row.run(lib, x, *rest), x, parts)

    return variant(row, f"in a scan of {parts}", run=run, steps=parts)


def mapped_over_data(row: Workload, parts: int) -> Workload:
    def run(lib: Any, x: Any, *rest: Any) -> Any:
        return lib.vmap(lambda x: row.run(lib, x, *rest), x, parts)

    return variant(row, f"vmap of {parts}", run=run)


def mapped_over_weights(row: Workload, parts: int) -> Workload:
    """Each part of the batch has weights of its own."""

    def run(lib: Any, x: Any, *weights: Any) -> Any:
        return lib.vmap(lambda *operands: row.run(lib, *operands), x, parts, *weights)

    data, *weights = row.operands
    stacked = (Operand(w.kind, (parts, *w.shape), stacked=True) for w in weights)
    return variant(row, f"vmap of {parts} weights", run=run, operands=(data, *stacked))


NAMED = [
    *(unary("activation", name, 2**22) for name in ("softrelu", "sigmoid", "tanh", "gelu", "mish")),
    softmax("softmax", (4096, 1000), 1),
    softmax("log_softmax", (64, 50257), 1),
    dense(256, 2048, 1000),
    conv(3, (8, 56, 56, 64), 64),
    conv(3, (8, 14, 14, 256), 256),
    conv(1, (8, 56, 56, 256), 64),
    conv(7, (8, 224, 224, 3), 64, stride=2),
    transposed((8, 28, 28, 128), 64),
    depthwise(3, (8, 56, 56, 144)),
    depthwise(3, (8, 112, 112, 96), stride=2),
    depthwise(7, (8, 56, 56, 96)),
    conv(3, (8, 56, 56, 128), 128, groups=32),
    pool("max_pool", 3, (8, 112, 112, 64)),
    pool("avg_pool", 3, (8, 112, 112, 64)),
    norm("batch_norm", (8, 112, 112, 64)),
    norm("layer_norm", (8, 512, 768)),
    norm("lrn", (8, 55, 55, 96)),
]
