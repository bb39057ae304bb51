"""Random calls for the benchmark. Row `i` of a seed depends on the two numbers alone.

docs/speed.md states these distributions in words.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import workloads
from libraries import ACTIVATIONS
from workloads import Shape, Workload

T = TypeVar("T")

MOST_VALUES = 2**22
MOST_CHANNELS = 1000
MOST_FLOPS = 2**31
# Stock JAX takes seconds over the gradients of a grouped convolution of this size.
MOST_GROUPED_FLOPS = 2**26


class Draw:
    def __init__(self, seed: int, index: int, most_values: int = MOST_VALUES) -> None:
        self.rng = np.random.default_rng([seed, index])
        self.most_values = most_values

    def one_of(self, choices: Sequence[T]) -> T:
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def between(self, low: float, high: float) -> int:
        """Log-uniform."""
        return max(1, int(math.exp(self.rng.uniform(math.log(low), math.log(max(low, high) + 1)))))

    def length(self, low: int, high: float) -> int:
        """From 8 on, half of them are multiples of 8, as in most models. The rest may be prime."""
        size = self.between(low, high)
        return size // 8 * 8 if size >= 8 and self.chance(0.5) else size

    def budget(self, most: int) -> int:
        """Two in three are within a factor of 32 of the most, and the others go down to 64."""
        return self.between(most / 32, most) if self.chance(2 / 3) else self.between(64, most / 32)

    def channels(self, least: int = 1) -> int:
        return self.length(least, MOST_CHANNELS)

    def image(self, pixels: float, channels: int, rank: int, least_side: int) -> Shape:
        batch = self.between(1, min(32, pixels / least_side**rank))
        side = (pixels / batch) ** (1 / rank)
        sides = (max(least_side, round(side * self.rng.uniform(0.8, 1.2))) for _ in range(rank))
        return (batch, *sides, channels)

    def rows(self, length: int) -> Shape:
        """The leading axes of an array whose last has that length."""
        rows = max(1, self.budget(self.most_values) // length)
        batch = self.between(1, min(32, rows))
        return (rows,) if self.chance(0.5) else (batch, rows // batch)

    def layout(self, row: Workload) -> Workload:
        return workloads.channels_first(row) if self.chance(1 / 3) else row


def activation(draw: Draw) -> Workload:
    length = draw.channels()
    shape = (*draw.rows(length), length) if draw.chance(2 / 3) else (draw.budget(draw.most_values),)
    return workloads.unary("activation", draw.one_of(ACTIVATIONS), *shape)


def softmax(draw: Draw) -> Workload:
    length = draw.length(2, 50_000)
    shape = list(draw.rows(length))
    axis = len(shape) if draw.chance(2 / 3) else int(draw.rng.integers(len(shape)))
    shape.insert(axis, length)
    return workloads.softmax(draw.one_of(["softmax", "log_softmax"]), tuple(shape), axis)


def dense(draw: Draw) -> Workload:
    inputs, outputs = draw.length(1, 4096), draw.length(1, 4096)
    rows = min(draw.budget(MOST_FLOPS) / (2 * inputs * outputs), MOST_VALUES / max(inputs, outputs))
    return workloads.dense(max(1, int(rows)), inputs, outputs)


def _convolution(draw: Draw, inputs: int, outputs: int, groups: int, most: int) -> Workload:
    rank, stride = draw.one_of([1, 2, 2, 2, 2, 3]), draw.one_of([1, 1, 2])
    size = draw.one_of({1: [3, 5, 9, 31], 2: [1, 3, 3, 3, 5, 7], 3: [3]}[rank])
    per_pixel = 2 * size**rank * inputs // groups * outputs / stride**rank
    pixels = min(draw.budget(most) / per_pixel, MOST_VALUES / max(inputs, outputs))
    x = draw.image(max(pixels, 1), inputs, rank, least_side=3)
    if rank == 2 and groups == 1 and draw.chance(1 / 6):
        halved = (x[0], -(-x[1] // 2), -(-x[2] // 2), inputs)
        return draw.layout(workloads.transposed(halved, outputs))
    return draw.layout(workloads.conv(size, x, outputs, stride, groups))


def conv(draw: Draw) -> Workload:
    inputs = draw.channels()
    outputs = draw.one_of([inputs, draw.channels()])
    return _convolution(draw, inputs, outputs, 1, MOST_FLOPS)


def grouped(draw: Draw) -> Workload:
    per_group = draw.one_of([1, 1, 1, 2, 4, 8, 16])
    groups = draw.length(2, MOST_CHANNELS // per_group)
    channels = groups * per_group
    return _convolution(draw, channels, channels, groups, MOST_GROUPED_FLOPS)


def pool(draw: Draw) -> Workload:
    rank, channels = draw.one_of([1, 2, 2, 2]), draw.channels()
    size = draw.one_of([2, 3, 3, 5] if rank == 2 else [2, 3, 8, 50])
    x = draw.image(max(draw.budget(draw.most_values) / channels, 1), channels, rank, size)
    kind, stride = draw.one_of(["max_pool", "avg_pool"]), draw.one_of([1, 2, size])
    return draw.layout(workloads.pool(kind, size, x, stride))


def norm(draw: Draw) -> Workload:
    kind = draw.one_of(["batch_norm", "batch_norm", "group_norm", "layer_norm", "rms_norm"])
    if kind in ("layer_norm", "rms_norm"):
        length = draw.length(4, 4096)
        return workloads.norm(kind, (*draw.rows(length), length))
    channels = draw.channels()
    x = draw.image(max(draw.budget(draw.most_values) / channels, 1), channels, 2, least_side=2)
    groups = draw.one_of([n for n in range(1, 33) if channels % n == 0])
    return draw.layout(workloads.norm(kind, x, groups))


FAMILIES = [activation, softmax, dense, conv, grouped, pool, norm]


def _in_context(draw: Draw, row: Workload) -> Workload:
    """Half are alone. Contexts that a row cannot have fall back to that too."""
    data, context = (
        row.operands[0],
        draw.one_of([*["alone"] * 4, "between", "scan", "data", "weights"]),
    )
    parts = [n for n in range(2, 4097) if data.shape[0] % n == 0] if row.per_example else []
    contexts: dict[str, Any] = {"between": workloads.between_elementwise}
    if parts:
        contexts["scan"] = lambda row: workloads.scanned(row, draw.one_of(parts))
        contexts["data"] = lambda row: workloads.mapped_over_data(row, draw.one_of(parts))
    if parts and len(row.operands) > 1:
        weights = sum(math.prod(operand.shape) for operand in row.operands[1:])
        copies = [n for n in parts if n * weights <= MOST_VALUES]
        if copies:
            contexts["weights"] = lambda row: workloads.mapped_over_weights(
                row, draw.one_of(copies)
            )
    return contexts.get(context, lambda row: row)(row)


def row(seed: int, index: int) -> Workload:
    draw = Draw(seed, index)
    drawn = _in_context(draw, FAMILIES[index % len(FAMILIES)](draw))
    return workloads.bfloat16(drawn) if draw.chance(1 / 4) else drawn


def large_activations(seed: int) -> list[Workload]:
    """Each activation once, on a million values or more."""
    lengths = (Draw(seed, i).between(10**6, MOST_VALUES) for i in range(len(ACTIVATIONS)))
    return [workloads.unary("activation", *pair) for pair in zip(ACTIVATIONS, lengths, strict=True)]


def wide_three_by_three(seed: int, index: int) -> Workload:
    """A 3×3 convolution with stride 1 and 64 channels or more."""
    draw = Draw(seed, index)
    inputs, outputs = draw.length(64, 512), draw.length(64, 512)
    pixels = draw.between(MOST_FLOPS / 16, MOST_FLOPS) / (18 * inputs * outputs)
    return workloads.conv(3, draw.image(pixels, inputs, 2, least_side=7), outputs)
