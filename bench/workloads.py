"""The benchmark's rows. Shapes are channels-last, also in rows that run channels-first."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Operand(NamedTuple):
    kind: str  # "image", "kernel" or "plain": how its axes move in the channels-first layout.
    shape: Shape


class Workload(NamedTuple):
    family: str
    name: str
    run: Callable[..., Any]  # (library, *operands) -> result
    operands: tuple[Operand, ...]
    flops: float = 0  # Of the forward pass, for the rows that arithmetic can bound.
    first: bool = False
    dtype: str = "float32"


def _times(shape: Shape) -> str:
    return "×".join(map(str, shape))


def unary(family: str, name: str, *shape: int) -> Workload:
    operands = (Operand("plain", shape),)
    return Workload(
        family, f"{name}, {_times(shape)}", lambda lib, x: getattr(lib, name)(x), operands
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


def pool(kind: str, size: int, x: Shape) -> Workload:
    name = f"{kind} {size}×{size} stride 2, {_times(x)}"
    return Workload(
        "pool", name, lambda lib, x: getattr(lib, kind)(x, size, 2), (Operand("image", x),)
    )


def norm(kind: str, x: Shape) -> Workload:
    parameters = (Operand("plain", x[-1:]),) * {"lrn": 0, "rms_norm": 1}.get(kind, 2)
    data = Operand("plain" if kind in ("layer_norm", "rms_norm") else "image", x)
    return Workload(
        "norm", f"{kind}, {_times(x)}", lambda lib, *a: getattr(lib, kind)(*a), (data, *parameters)
    )


def variant(row: Workload, note: str, **changes: Any) -> Workload:
    return row._replace(name=f"{row.name}, {note}", **changes)


def channels_first(row: Workload) -> Workload:
    return variant(row, "channels-first", first=True)


def bfloat16(row: Workload) -> Workload:
    return variant(row, "bfloat16", dtype="bfloat16")


def under_vmap(row: Workload) -> Workload:
    def run(lib: Any, x: Any, *rest: Any) -> Any:
        return lib.per_image(lambda x: row.run(lib, x, *rest), x)

    return variant(row, "under vmap", run=run)


def in_scan(row: Workload) -> Workload:
    def run(lib: Any, x: Any, *rest: Any) -> Any:
        return lib.repeat(lambda x: row.run(lib, x, *rest), x, 4)

    return variant(row, "4 times in scan", run=run, flops=4 * row.flops)


def between(row: Workload) -> Workload:
    def run(lib: Any, x: Any, *rest: Any) -> Any:
        return row.run(lib, lib.gelu(x), *rest).mean(
            (2, 3) if type(lib).__name__ == "Torch" else (1, 2)
        )

    return variant(row, "after gelu, before a mean", run=run)


CORE = [
    *(unary("activation", name, 2**22) for name in ("softrelu", "sigmoid", "tanh", "gelu", "mish")),
    unary("softmax", "softmax", 4096, 1000),
    unary("softmax", "log_softmax", 64, 50257),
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
    norm("lrn", (8, 55, 55, 96)),
]

VARIED = [
    unary("activation", "softrelu", 2**21 + 1),
    unary("softmax", "softmax", 100_000, 10),
    unary("softmax", "log_softmax", 20_000, 49),
    dense(1, 2048, 1000),
    dense(4096, 100, 300),
    conv(3, (8, 57, 57, 35), 50),
    conv(3, (8, 7, 7, 512), 512),
    conv(3, (1, 56, 56, 64), 64),
    conv(5, (8, 4000, 64), 64),
    conv(3, (2, 16, 28, 28, 32), 32),
    depthwise(3, (8, 57, 57, 75)),
    depthwise(3, (8, 7, 7, 960)),
    depthwise(3, (1, 112, 112, 32)),
    depthwise(31, (8, 1000, 256)),
    pool("max_pool", 2, (8, 111, 111, 35)),
    norm("batch_norm", (8, 7, 7, 960)),
    norm("layer_norm", (8, 512, 768)),
    norm("rms_norm", (8, 512, 768)),
    norm("group_norm", (8, 56, 56, 128)),
    channels_first(conv(3, (8, 56, 56, 64), 64)),
    channels_first(depthwise(3, (8, 56, 56, 144))),
    channels_first(pool("max_pool", 3, (8, 112, 112, 64))),
    channels_first(norm("batch_norm", (8, 112, 112, 64))),
    bfloat16(unary("activation", "gelu", 2**22)),
    bfloat16(unary("softmax", "softmax", 4096, 1000)),
    bfloat16(conv(3, (2, 28, 28, 64), 64)),
    bfloat16(depthwise(3, (2, 56, 56, 144))),
    bfloat16(norm("batch_norm", (8, 56, 56, 64))),
    under_vmap(conv(3, (8, 28, 28, 128), 128)),
    under_vmap(channels_first(depthwise(3, (8, 28, 28, 192)))),
    in_scan(depthwise(3, (8, 28, 28, 192))),
    between(depthwise(3, (8, 28, 28, 192))),
    between(pool("max_pool", 3, (8, 56, 56, 64))),
]
