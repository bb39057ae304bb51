"""Compares values and all gradients with PyTorch in float64, on seeded random configurations.

    python tests/compare_torch.py [--count 2000] [--first 0] [--every-lowering] [--only gpu]

Configuration `i` depends on `i` alone. Operators and lowerings take turns, so that each pair of
them gets its share. The native kernels take no float64: they run in float32, against the same
float64 results. Without a GPU, the GPU lowerings run on the CPU.

PyTorch has no asymmetric padding, pads a pool by half its window at most, and has neither dilated
sums nor masked batch norm; its Lp pool omits the absolute value. Those references are put together
from its other operators.
"""

import argparse
import collections
import concurrent.futures
import multiprocessing
import os
import sys
from functools import partial

import jax
import numpy as np
import torch
import torch.nn.functional as F
from harness import LOWERINGS, assert_close, floats, run, with_gradients
from operators import OPERATORS, Sample

from jaxact.lowering._native.machine import cores

CHANNELS = [1, 2, 3, 8, 17, 33]
TOLERANCES = {np.float32: 1e-5, np.float64: 1e-11}
PER_PROGRAM = 5


class Draw:
    """One configuration's random choices: first its layout, rank and batch."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.rank, self.batch = self.one_of([1, 2, 2, 3]), self.one_of([1, 2, 3])
        self.first = self.one_of([False, True])
        self.layout = "channels_first" if self.first else "channels_last"

    def one_of(self, choices):
        return choices[self.rng.integers(len(choices))]

    def per_axis(self, low, high):
        return tuple(self.rng.integers(low, np.add(high, 1), self.rank).tolist())

    def spatial(self, least=1):
        return self.per_axis(least, np.add(least, 12 // self.rank))

    def data(self, channels, spatial):
        return (self.batch, channels, *spatial) if self.first else (self.batch, *spatial, channels)

    def in_layout(self, fn):
        """`fn`, a channels-first function of data and further operands, in this layout."""

        def moved(x, *rest):
            results = fn(x.movedim(-1, 1), *rest)
            if isinstance(results, tuple):
                return tuple(y.movedim(1, -1) for y in results)
            return results.movedim(1, -1)

        return fn if self.first else moved

    def torch(self, name):
        return getattr(F, f"{name}{self.rank}d")


# Each function below draws (shapes, jaxact's options, the same call in PyTorch).


def dense(draw):
    inputs, outputs = draw.one_of(CHANNELS), draw.one_of(CHANNELS)
    shapes = [(*draw.per_axis(1, 5)[1:], inputs), (inputs, outputs), (outputs,)]
    return shapes[: draw.one_of([2, 3])], {}, lambda x, w, *b: F.linear(x, w.T, *b)


def _convolution(draw):
    """Groups, channels per group, the kernel's shape, the window's span, and common options."""
    some, few = partial(draw.one_of, CHANNELS), partial(draw.one_of, [1, 2, 3])
    groups, inputs, outputs = draw.one_of(
        [
            (1, some(), some()),
            (some(), 1, 1),
            (some(), 1, draw.one_of([2, 9])),
            (few(), few(), some()),
        ]
    )
    window, dilation = draw.per_axis(1, 6 - draw.rank), draw.per_axis(1, draw.one_of([1, 3]))
    kernel = (
        (groups * outputs, inputs, *window) if draw.first else (*window, inputs, groups * outputs)
    )
    options = {"stride": draw.per_axis(1, 3), "dilation": dilation, "groups": groups}
    span = np.multiply(dilation, np.subtract(window, 1)) + 1
    return groups * inputs, groups * outputs, kernel, span, options


def _torch_kernel(draw, kernel):
    return (
        kernel
        if draw.first
        else kernel.movedim((-1, -2), (0, 1)).clone(memory_format=torch.contiguous_format)
    )


def _padding(draw, names, sizes, span, stride):
    """A padding argument, and the (low, high) pairs that it stands for."""
    total = np.maximum((-(-np.array(sizes) // stride) - 1) * stride + span - sizes, 0)
    low, high = draw.per_axis(0, 2), draw.per_axis(0, 2)
    named = {
        "VALID": (0 * span, 0 * span),
        "SAME": (total // 2, total - total // 2),
        "SAME_LOWER": (total - total // 2, total // 2),
        "CAUSAL": (span - 1, 0 * span),
    }
    choices = [(name, named[name]) for name in names]
    choices += [(low, (low, low)), (list(zip(low, high, strict=True)), (low, high))]
    padding, sides = draw.one_of(choices)
    return padding, np.transpose(sides)


def conv(draw):
    inputs, outputs, kernel, span, options = _convolution(draw)
    mode = draw.one_of(["zeros", "zeros", "zeros", "circular", "reflect", "replicate"])
    sizes = draw.spatial(span if mode == "zeros" else np.maximum(span, 3))
    names = ["VALID", "SAME", "SAME_LOWER", "CAUSAL"]
    padding, pairs = _padding(draw, names, sizes, span, options["stride"])

    def reference(x, kernel, *bias):
        x = F.pad(x, pairs[::-1].ravel().tolist(), "constant" if mode == "zeros" else mode)
        return draw.torch("conv")(x, _torch_kernel(draw, kernel), *bias, **options)

    shapes = [draw.data(inputs, sizes), kernel, (outputs,)][: draw.one_of([2, 3])]
    ours = {**options, "padding": padding, "padding_mode": mode, "layout": draw.layout}
    return shapes, ours, draw.in_layout(reference)


def conv_transpose(draw):
    outputs, inputs, kernel, span, options = _convolution(draw)
    stride, sizes = np.array(options["stride"]), draw.spatial(span)
    names = ["VALID", "SAME", "SAME_LOWER"]
    padding, pairs = _padding(draw, names, sizes, span, stride)
    small, spare = np.divmod(sizes + pairs.sum(1) - span, stride)
    size = {"output_size": sizes}
    if padding not in names[1:] and draw.one_of([False, True]):
        size = {"output_padding": tuple(spare.tolist())}

    def reference(x, kernel, *bias):
        y = draw.torch("conv_transpose")(x, _torch_kernel(draw, kernel), **options)
        y = F.pad(y, [0, int(stride.max())] * draw.rank)
        y = y[(..., *(slice(low, low + n) for (low, _), n in zip(pairs, sizes, strict=True)))]
        return y + bias[0].reshape(-1, *[1] * draw.rank) if bias else y

    shapes = [draw.data(inputs, (small + 1).tolist()), kernel, (outputs,)][: draw.one_of([2, 3])]
    ours = {**options, **size, "padding": padding, "layout": draw.layout}
    return shapes, ours, draw.in_layout(reference)


def _pool(draw, dilated=False):
    window = draw.per_axis(1, 6 - draw.rank)
    dilation = draw.per_axis(1, 2 if dilated else 1)
    options = {
        "stride": draw.one_of([None, draw.per_axis(1, 3), draw.per_axis(1, 3)]),
        "padding": draw.per_axis(0, np.array(window) // 2),
        "ceil_mode": draw.one_of([False, True]),
        **({"dilation": dilation} if dilated else {}),
    }
    sizes = draw.spatial(np.multiply(dilation, np.subtract(window, 1)) + 1)
    ours = {**options, "window": window, "layout": draw.layout}
    options = {**options, "kernel_size": window, "stride": options["stride"] or window}
    return [draw.data(draw.one_of(CHANNELS), sizes)], ours, options


def max_pool(draw, indices=False):
    shapes, ours, options = _pool(draw, dilated=True)
    pool = partial(draw.torch("max_pool"), **options, return_indices=indices)
    return shapes, ours, draw.in_layout(pool)


def max_pool_with_indices(draw):
    return max_pool(draw, indices=True)


def avg_pool(draw):
    if draw.one_of([False, False, True]):
        return _avg_pool_of_what_is_inside(draw)
    shapes, ours, options = _pool(draw)
    count = {"count_include_pad": draw.one_of([False, True])}
    return shapes, ours | count, draw.in_layout(partial(draw.torch("avg_pool"), **options, **count))


def _any_pool(draw):
    """Shapes and options beyond PyTorch's, and a function that sums their windows."""
    window, stride, dilation = draw.per_axis(1, 6 - draw.rank), *map(draw.per_axis, (1, 1), (3, 2))
    span = np.multiply(dilation, np.subtract(window, 1)) + 1
    sizes = draw.spatial(span)
    padding, pairs = _padding(draw, ["VALID", "SAME", "SAME_LOWER"], sizes, span, stride)

    def sums(x):
        padded = F.pad(x, pairs[::-1].ravel().tolist()).flatten(0, 1)[:, None]
        y = draw.torch("conv")(padded, x.new_ones(1, 1, *window), None, stride, 0, dilation)
        return y.reshape(*x.shape[:2], *y.shape[2:])

    options = {"window": window, "stride": stride, "dilation": dilation, "padding": padding}
    return [draw.data(draw.one_of(CHANNELS), sizes)], options | {"layout": draw.layout}, sums


def sum_pool(draw):
    shapes, options, sums = _any_pool(draw)
    return shapes, options, draw.in_layout(sums)


def _avg_pool_of_what_is_inside(draw):
    shapes, options, sums = _any_pool(draw)
    pool = draw.in_layout(lambda x: sums(x) / sums(torch.ones_like(x)).clamp(min=1))
    return shapes, options | {"count_include_pad": False}, pool


def lp_pool(draw):
    (shapes, options, sums), p = _any_pool(draw), draw.one_of([1, 2, 3, 1.5])
    pool = draw.in_layout(lambda x: sums(x.abs() ** p).clamp(min=1e-100) ** (1 / p))
    return shapes, options | {"p": p}, pool


def _adaptive(name, draw):
    shape, size = draw.data(draw.one_of(CHANNELS), draw.spatial()), draw.per_axis(1, 5)
    options = {"output_size": size, "layout": draw.layout}
    return [shape], options, draw.in_layout(lambda x: draw.torch(name)(x, size))


def adaptive_avg_pool(draw):
    return _adaptive("adaptive_avg_pool", draw)


def adaptive_max_pool(draw):
    return _adaptive("adaptive_max_pool", draw)


def max_unpool(draw):
    window, pooled = draw.per_axis(1, 3), draw.per_axis(1, 4)
    size = tuple(np.multiply(window, pooled).tolist())
    x = torch.tensor(draw.rng.random((draw.batch, draw.one_of(CHANNELS), *size)))
    indices = draw.torch("max_pool")(x, window, return_indices=True)[1]
    ours = (indices if draw.first else indices.movedim(1, -1)).numpy().astype(np.int32)
    options = {"indices": ours, "output_size": size, "layout": draw.layout}
    unpool = draw.in_layout(lambda y: draw.torch("max_unpool")(y, indices, window))
    return [ours.shape], options, unpool


def _normalization(draw, channels, parameters):
    # With under four entries, a float32 gradient is all cancellation, with little to compare.
    shape = draw.data(channels, draw.spatial(4))
    return [shape, *[(channels,)] * parameters], draw.one_of([1e-5, 1e-3, 0.1])


def _masked_batch_norm(draw):
    shapes, eps = _normalization(draw, draw.one_of(CHANNELS), 2)
    axis, where = 1 if draw.first else -1, draw.rng.random(shapes[0]) < 0.8
    counted = torch.tensor(where).movedim(axis, -1).flatten(0, -2).double()

    def reference(x, scale, bias):
        x, count = x.movedim(axis, -1), counted.sum(0)
        mean = (x.flatten(0, -2) * counted).sum(0) / count.clamp(min=1)
        var = ((x.flatten(0, -2) - mean) ** 2 * counted).sum(0) / count.clamp(min=1)
        y = (x - mean) * torch.rsqrt(var + eps) * scale + bias
        return y.movedim(-1, axis), mean, var, count + 0 * mean

    return shapes, {"axis": axis, "eps": eps, "where": where}, reference


def batch_norm(draw):
    if draw.one_of([False, False, True]):
        return _masked_batch_norm(draw)
    shapes, eps = _normalization(draw, draw.one_of(CHANNELS), draw.one_of([0, 1, 2]))
    axis = 1 if draw.first else -1
    normalize = draw.in_layout(
        lambda x, *p: F.batch_norm(x, None, None, *p, training=True, eps=eps)
    )

    def reference(x, *parameters):
        rows = x.movedim(axis, 0).flatten(1)
        var, mean = torch.var_mean(rows, 1, correction=0)
        return normalize(x, *parameters), mean, var, 0 * mean + rows.shape[1]

    return shapes, {"axis": axis, "eps": eps}, reference


def batch_norm_inference(draw):
    shapes, eps = _normalization(draw, draw.one_of(CHANNELS), draw.one_of([2, 3, 4]))

    def reference(x, mean, var, scale=1, bias=0):
        # PyTorch's own operator has no gradients by the statistics.
        y = (x.movedim(1, -1) - mean) * torch.rsqrt(var + eps) * scale + bias
        return y.movedim(-1, 1)

    return shapes, {"axis": 1 if draw.first else -1, "eps": eps}, draw.in_layout(reference)


def group_norm(draw):
    groups = draw.one_of([1, 2, 3, 17])
    shapes, eps = _normalization(draw, groups * draw.one_of([1, 3, 11]), draw.one_of([0, 2]))
    reference = draw.in_layout(lambda x, *p: F.group_norm(x.contiguous(), groups, *p, eps=eps))
    return shapes, {"groups": groups, "eps": eps, "layout": draw.layout}, reference


def _over_last_axes(draw, norm, parameters):
    (shape,), eps = _normalization(draw, draw.one_of(CHANNELS), 0)
    count = draw.one_of([n for n in range(1, len(shape)) if np.prod(shape[-n:]) >= 4])
    tail = shape[-count:]
    options = {"axis": tuple(range(-count, 0)), "eps": eps}
    return [shape, *[tail] * parameters], options, lambda x, *p: norm(x, tail, *p, eps=eps)


def layer_norm(draw):
    return _over_last_axes(draw, F.layer_norm, draw.one_of([0, 1, 2]))


def rms_norm(draw):
    return _over_last_axes(draw, F.rms_norm, draw.one_of([0, 1]))


def lrn(draw):
    options = {
        "size": draw.one_of([1, 2, 3, 4, 5, 9]),
        "alpha": draw.one_of([1e-4, 0.3, 2.0]),
        "beta": draw.one_of([0.5, 0.75, 1.0, 0.6]),
        "k": draw.one_of([1.0, 2.0, 0.1]),
    }

    def reference(x):
        # PyTorch's 3-D pool, which it uses above rank 3, refuses a window longer than the channels.
        return F.local_response_norm(x.flatten(2), **options).reshape(x.shape)

    shape = draw.data(draw.one_of(CHANNELS), draw.spatial())
    return [shape], options | {"axis": 1 if draw.first else -1}, draw.in_layout(reference)


def cross_entropy(draw):
    shape = draw.one_of([1, 5]), draw.one_of(CHANNELS), *draw.spatial()
    labels = draw.rng.integers(-1, shape[1], (shape[0], *shape[2:]))
    weights, smoothing = draw.rng.random(shape[1]), draw.one_of([0.0, 0.1])
    options = {"ignore_index": -1, "label_smoothing": smoothing}

    def reference(x):
        return F.cross_entropy(
            x, *map(torch.tensor, (labels, weights)), reduction="none", **options
        )

    return [shape], options | {"labels": labels, "class_weights": weights, "axis": 1}, reference


TURNS = [
    *[conv] * 5,
    cross_entropy,
    *[conv_transpose] * 4,
    *[max_pool, avg_pool] * 2,
    *(dense, max_pool_with_indices, sum_pool, lp_pool, adaptive_avg_pool, adaptive_max_pool),
    *(max_unpool, batch_norm, batch_norm_inference, group_norm, layer_norm, rms_norm, lrn),
]


def configuration(seed):
    """The call, its operands and cotangents, and PyTorch's results and gradients."""
    draw, make = Draw(seed), TURNS[seed % len(TURNS)]
    shapes, options, reference = make(draw)
    operator = OPERATORS[make.__name__]

    def noise(shape):
        return np.float64(draw.rng.standard_normal(shape, np.float32))

    arrays = [
        abs(noise(shape)) if name in operator.positive else noise(shape)
        for name, shape in zip(operator.operands, shapes, strict=False)
    ]
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    results = reference(*tensors)
    results = list(results) if isinstance(results, tuple) else [results]
    outputs = [y for y in results if y.is_floating_point()]
    cotangents = [noise(tuple(y.shape)) for y in outputs]
    gradients = torch.autograd.grad(outputs, tensors, list(map(torch.tensor, cotangents)))
    want = jax.tree.map(lambda t: t.detach().numpy(), (results, list(gradients)))
    shown = {
        name: value for name, value in options.items() if name not in ("indices", "where", "labels")
    }
    sample = Sample(operator, f"{seed}: {operator.name} {shapes} {shown}", shapes, options)
    return sample, (arrays, cotangents), want


def dtype_of(lowering):
    return np.float32 if lowering == "native" else np.float64


def processes(count):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes may share one GPU.
    return concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def compare(lowering, seeds):
    """Runs the configurations as one program; lists each one's operator, error and complaint."""
    torch.set_num_threads(1)
    dtype = dtype_of(lowering)
    samples, args, wants = zip(*map(configuration, seeds), strict=True)

    def program(*args):
        return [with_gradients(sample)(*pair) for sample, pair in zip(samples, args, strict=True)]

    with jax.enable_x64(dtype is np.float64):
        results = run(lowering, program, *jax.tree.map(dtype, args))
    jax.clear_caches()
    outcomes = []
    for sample, got, want in zip(samples, results, wants, strict=True):
        try:
            assert_close(got, want, TOLERANCES[dtype], f"{sample} on {lowering}")
        except AssertionError as complaint:
            outcomes.append((sample.operator.name, np.inf, str(complaint)))
            continue
        pairs = zip(*(floats(jax.tree.leaves(tree)) for tree in (got, want)), strict=True)
        error = max(np.max(abs(a - b)) / np.max(abs(b), initial=1) for a, b in pairs)
        outcomes.append((sample.operator.name, error, None))
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=2000, help="how many configurations")
    parser.add_argument("--first", type=int, default=0, help="the first one's seed")
    parser.add_argument("--every-lowering", action="store_true", help="run each on all of them")
    parser.add_argument("--only", nargs="+", choices=LOWERINGS, default=LOWERINGS, help="lowerings")
    parser.add_argument("--jobs", type=int, default=min(cores(), 8), help="processes")
    arguments = parser.parse_args()

    jobs = []
    for lowering in arguments.only:
        turn = list(LOWERINGS).index(lowering)
        seeds = [
            seed
            for seed in range(arguments.first, arguments.first + arguments.count)
            if arguments.every_lowering or seed // len(TURNS) % len(LOWERINGS) == turn
        ]
        jobs += [(lowering, seeds[i : i + PER_PROGRAM]) for i in range(0, len(seeds), PER_PROGRAM)]

    errors, operators, failures = collections.defaultdict(list), collections.Counter(), 0
    with processes(arguments.jobs) as pool:
        lowerings, batches = zip(*jobs, strict=True)
        for lowering, outcomes in zip(
            lowerings, pool.map(compare, lowerings, batches), strict=True
        ):
            for operator, error, complaint in outcomes:
                errors[lowering].append(error)
                operators[operator] += 1
                if complaint:
                    failures += 1
                    print(complaint, flush=True)

    print(", ".join(f"{name} {count}" for name, count in sorted(operators.items())))
    for lowering, found in errors.items():
        print(f"{lowering:>10}: {len(found)} configurations, worst relative error {max(found):.1e}")
    print(f"{operators.total() - failures} of {operators.total()} agree with PyTorch.")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
