"""Compares the native kernels with the portable formulas on random geometries.

The instruction set is chosen once per process, so test_kernels.py runs this script once for each.
`make sanitize` runs it on an instrumented build. Usage: native_cases.py SEED ROUNDS
"""

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO, BCSR

import jaxact
from jaxact.lowering._core.setting import Setting, use_setting
from jaxact.lowering._native import library, machine, matrix_types
from jaxact.primitives._activations.operators import DECLARATIONS

# Below, at and above each vector width and tile.
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 80]


class Case(NamedTuple):
    fn: Callable
    shapes: list
    form: str | None = None  # The candidate to ask first.
    is_exact: bool = True  # On small integers.


def placement(rng, rank):
    """A spatial shape, a window, and where it slides."""
    longest = {1: 300, 2: 24, 3: 9}[rank]
    window = rng.integers(1, {1: 12, 2: 8, 3: 4}[rank], rank)
    stride, dilation = rng.choice([1, 1, 2, 2, 3], rank), rng.choice([1, 1, 1, 2, 3], rank)
    padding = rng.integers(0, window.max() + 1, (rank, 2))
    least = np.maximum(dilation * (window - 1) + 1 - padding.sum(1), 1)
    sizes = least + rng.integers(0, longest, rank)
    return list(sizes), list(window), {"stride": stride, "dilation": dilation, "padding": padding}


def convolution(rng, groups, inputs, outputs, rank=None):
    sizes, window, options = placement(rng, rank or rng.integers(1, 4))
    x, kernel = (rng.integers(1, 4), *sizes, groups * inputs), (*window, inputs, groups * outputs)
    activation = rng.choice([None, None, "relu", "relu6"])
    fn = partial(jaxact.conv, groups=groups, activation=activation, **options)
    return fn, [x, kernel, kernel[-1:]]


def three_by_three(rng, inputs, outputs, widest=30):
    padding = rng.integers(0, 4, (2, 2))
    x = (rng.integers(1, 4), *rng.integers(3, [30, widest]), inputs)
    return partial(jaxact.conv, padding=padding), [x, (3, 3, inputs, outputs), (outputs,)]


def planar(rng, channels):
    sizes, window, options = placement(rng, rng.integers(1, 3))
    fn = partial(jaxact.conv, groups=channels, layout="channels_first", **options)
    return fn, [(rng.integers(1, 4), channels, *sizes), (channels, 1, *window), (channels,)]


def channels_first(fn, shapes):
    """A case of `conv`, in the other layout."""
    (batch, *sizes, channels), (*window, inputs, outputs), *bias = shapes
    x, kernel = (batch, channels, *sizes), (outputs, inputs, *window)
    return partial(fn, layout="channels_first"), [x, kernel, *bias]


def separable(rng, middle, *, expands, projects, activation=jax.nn.relu):
    """A block that `accelerate` makes one call of. Without a projection, its means scale it."""
    rank, inputs, outputs = rng.integers(1, 3), rng.integers(1, middle), rng.choice(CHANNELS)
    sizes, window, options = placement(rng, rank)
    sizes[-1] += rng.choice([50, 1000 if rank == 1 else 100])
    numbers = ("NWC", "WIO", "NWC") if rank == 1 else ("NHWC", "HWIO", "NHWC")
    conv = partial(jax.lax.conv_general_dilated, dimension_numbers=numbers)
    pointwise = partial(conv, window_strides=[1] * rank, padding="VALID")
    placed = options["stride"], options["padding"], None, options["dilation"]

    def layers(*operands):
        x, first, filters, last, scale = (operand.astype(np.float32) for operand in operands)
        x = activation(pointwise(x, first) * scale) if expands else x
        y = activation(conv(x, filters, *placed, feature_group_count=middle) + scale)
        if not projects:
            y *= jnp.sign(y.sum(range(1, rank + 1), keepdims=True) - 9)
        residual = jnp.sign(x[..., :1].sum()) + np.arange(outputs, dtype=np.float32)
        y = pointwise(y, last)
        return jax.nn.relu(y + jnp.cumsum(jnp.broadcast_to(residual, y.shape), 1))

    x, unit = (rng.integers(1, 4), *sizes, inputs if expands else middle), [1] * rank
    kernels = (*unit, inputs, middle), (*window, 1, middle), (*unit, middle, outputs)
    return jaxact.accelerate(layers), [x, *kernels, (middle,)]


def with_residual(rng, inputs, outputs, activation, layout):
    window = rng.choice([1, 3, 3])

    def layers(*operands):
        x, kernel, residual = (operand.astype(np.float32) for operand in operands)
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout)
        return activation(y + residual).astype(operands[0].dtype)

    sizes = dict(zip("NHW", (2, *rng.integers(2, 24, 2)), strict=True))
    x, y = (tuple((sizes | {"C": n})[axis] for axis in layout[0]) for n in (inputs, outputs))
    kernel = tuple({"I": inputs, "O": outputs}.get(axis, window) for axis in layout[1])
    return jaxact.accelerate(layers), [x, kernel, y]


def mapped(rng, fn, shapes):
    """The case under two `vmap`s over its weights. The inner one also spans the data."""
    outer, inner = rng.integers(1, 4, 2)
    twice = jax.vmap(jax.vmap(fn), (None, *[0] * (len(shapes) - 1)))
    return twice, [(inner, *shapes[0]), *((outer, inner, *shape) for shape in shapes[1:])]


def with_norm(rng, groups, inputs, outputs, activation):
    """A convolution with an epilogue, which `accelerate` makes one call of."""

    def layers(*operands):
        x, kernel, mean, scale, bias = (operand.astype(np.float32) for operand in operands)
        numbers = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers, groups)
        return activation((y - mean) * scale + bias).astype(operands[0].dtype)

    x, kernel = (2, *rng.integers(2, 24, 2), groups * inputs), (3, 3, inputs, groups * outputs)
    return jaxact.accelerate(layers), [x, kernel, *[kernel[-1:]] * 3]


def every_activation(x):
    native = [getattr(jaxact, one.name)(x) for one in DECLARATIONS if one.native]
    return jnp.stack([*native, jaxact.gelu(x, approximate=False)])


def pool(rng, op, rank=None, channels=None):
    sizes, window, options = placement(rng, rank or rng.integers(1, 4))
    window[0] += window == [1] * len(window)
    sizes[0] += 3
    x = (rng.integers(1, 4), *sizes, channels or rng.choice(CHANNELS))
    return partial(op, window=window, ceil_mode=rng.random() < 0.5, **options), [x]


def wide_layer(rng):
    """Enough channels for the kernels to pack x, and enough panels to use each as it is packed."""
    side = rng.integers(1, 4)
    kernel = (side, side, rng.choice([197, 256, 272, 333]), rng.choice([260, 513]))
    return partial(jaxact.conv, padding="SAME"), [(2, *rng.integers(2, 20, 2), kernel[2]), kernel]


def narrow_dense(rng, dtype, rows):
    """Weights of that type, with scales and zero points of some shape. x has the only gradient."""
    block, blocks = rng.choice([3, 16, 32, 50, 128]), rng.integers(1, 12)
    outputs = 2 * rng.choice([1, 3, 8, 32, 35, 65, 550])
    kernel = rng.integers(0, 5, (block * blocks, outputs)).astype(dtype)
    shapes = [None, (), (outputs,), (blocks, outputs), (blocks, outputs)]
    chosen = {name: shapes[rng.integers(5)] for name in ("kernel_scale", "kernel_zero_point")}
    numbers = {name: rng.choice([-1, 0.5, 2], s) for name, s in chosen.items() if s is not None}

    def layer(x):
        return jaxact.dense(x, kernel, preferred_element_type=np.float32, **numbers)

    return layer, [(rows, len(kernel))]


def transposed_blocks(rng, dtype, rows):
    """Weights as (out, in) with scales for blocks, which only `accelerate` gives a product."""
    block, blocks, outputs = rng.choice([16, 24, 32]), rng.integers(4, 40), rng.integers(64, 99)
    kernel = rng.integers(0, 5, (outputs, blocks, block)).astype(dtype)
    scale, zero = rng.choice(np.float32([-1, 0.5, 2]), (2, outputs, blocks, 1))

    def layer(x):
        weights = (jnp.astype(kernel, np.float32) - zero) * scale
        return x.astype(np.float32) @ weights.reshape(outputs, -1).T

    return jaxact.accelerate(layer), [(rows, block * blocks)]


def sparse_product(rng):
    """Indices are unsorted and repeated, and some are out of range on either side."""
    rows, inputs, entries = rng.integers(1, 900), rng.integers(1, 300), rng.integers(1, 9000)
    columns = rng.integers(-inputs - 2, inputs + 2, entries, np.int32)
    starts = np.sort(rng.integers(0, entries + 2, rows + 1, np.int32))
    starts[0] = 0
    indices = np.c_[rng.integers(-rows - 2, rows + 2, entries, np.int32), columns]

    def layer(data, kernel):
        data, kernel = data.astype(np.float32), kernel.astype(np.float32)
        compressed = BCSR((data, columns, starts), shape=(rows, inputs))
        listed = BCOO((data, indices), shape=(rows, inputs))
        return jnp.stack([jaxact.dense(x, kernel) for x in (compressed, listed)])

    return layer, [(entries,), (inputs, rng.choice([*CHANNELS, 250]))]


def attention(rng, queries, group):
    batch, keys, key_heads = rng.integers(1, 3), rng.integers(1, 400), rng.integers(1, 4)
    width, value_width = rng.choice(CHANNELS, 2)
    scores = np.array([batch, key_heads * group, queries, keys])
    bias, mask = (np.where(rng.random(4) < 0.7, scores, 1) for _ in range(2))
    options = {
        "mask": rng.random(mask) < 0.9,
        "is_causal": queries > 1,
        "local_window_size": rng.integers(0, 200),
        "query_seq_lengths": rng.integers(0, queries + 2, batch),
        "key_value_seq_lengths": rng.integers(0, keys + 2, batch),
        "query_offset": rng.integers(-2, keys + 2, batch),
        "soft_cap": 2.0,
        "sinks": rng.standard_normal(key_heads * group, np.float32),
        "dropout_rate": 0.25 * (queries > 1),
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.4}
    shapes = [
        (batch, queries, key_heads * group, width),
        (batch, keys, key_heads, width),
        (batch, keys, key_heads, value_width),
        tuple(bias),
    ]
    low = np.float32(np.where(np.arange(keys) < rng.integers(1, 400), 0, -1e30))

    def attend(query, key, value, bias=None):
        if bias is not None and bias.shape[-1] == keys:
            bias += low.astype(bias.dtype)[None, None, None]
        dropout_key = jax.random.key(0)
        return jaxact.dot_product_attention(
            query, key, value, bias, dropout_key=dropout_key, **chosen
        )

    return attend, shapes[: rng.integers(3, 5)]


def recurrent(rng, width):
    """A masked GRU, of either layout and direction."""
    rows, steps = rng.choice([1, 2, 7, 13, 100]), rng.integers(4, 9)
    is_reversed, is_transposed = rng.random(2) < 0.5

    def fn(u, bias, xs):
        def step(h, x):
            z = h @ (u.T if is_transposed else u) + bias
            r, keep, n = jnp.split(z / width + x, 3, axis=1)
            new = jnp.tanh(jax.nn.sigmoid(r) * n) + jax.nn.sigmoid(keep) * (h - 1)
            return (jnp.where(x[:, :1] > -1, new, h),) * 2

        return jax.lax.scan(step, xs[0, :, :width], xs, reverse=bool(is_reversed))[1]

    weights = (3 * width, width) if is_transposed else (width, 3 * width)
    return jaxact.accelerate(fn), [weights, (1, 3 * width), (steps, rows, 3 * width)]


def cases(rng):
    """One case of each kind."""

    def channels():
        return rng.choice(CHANNELS)

    def few():
        return rng.integers(1, 6)

    def layout():
        data = rng.choice(["NHWC", "NCHW"])
        return data, rng.choice(["HWIO", "OIHW"]), data

    narrow, rows, width = rng.choice([2, 4]), rng.integers(24, 700), channels()
    exact = [
        convolution(rng, channels(), 1, 1),
        convolution(rng, channels(), 1, 1, rank=2),
        convolution(rng, channels(), 1, rng.choice([2, 3, 9]), rank=2),
        convolution(rng, rng.integers(2, 20), narrow, narrow),
        convolution(rng, 1, channels(), channels(), rank=rng.integers(1, 3)),
        convolution(rng, rng.integers(1, 4), rng.choice([3, 16, 32]), rng.integers(1, 6)),
        wide_layer(rng),
        (jaxact.dense, [(rows, width), (width, outputs := channels()), (outputs,)]),
        (jaxact.dense, [(few() ** 2, depth := 700 + width), (depth, 900 + channels())]),
        (jaxact.dense, [(rng.integers(5000, 9000), width), (width, channels())]),
        mapped(
            rng, partial(jaxact.dense, activation="relu"), [(few() ** 2, width), (width, 70), (70,)]
        ),
        *(narrow_dense(rng, dtype, rng.choice([few(), 11, 40])) for dtype in matrix_types.TYPES),
        transposed_blocks(rng, rng.choice(np.array([np.int8, jnp.uint4])), rng.choice([few(), 40])),
        (*convolution(rng, 1, 16 * few(), 2 * channels(), rank=2), "bfloat16_kernel"),
        (*three_by_three(rng, channels(), channels()), "winograd_kernel"),
        (*three_by_three(rng, 64 + channels(), 64 + channels()), "winograd_kernel"),
        (*convolution(rng, rng.integers(1, 3), few(), few(), rng.integers(1, 3)), "plane_kernel"),
        (*planar(rng, 1 + few()), "plane_kernel"),
        channels_first(*convolution(rng, 1, channels(), channels())),
        channels_first(*convolution(rng, few(), 15 + channels(), 4 + channels(), rank=1)),
        channels_first(*wide_layer(rng)),
        (*channels_first(*three_by_three(rng, channels(), 64 + channels())), "winograd_kernel"),
        (*channels_first(*three_by_three(rng, 64 + few(), few(), 300)), "winograd_kernel"),
        mapped(rng, *convolution(rng, 1, channels(), channels(), rank=1)),
        sparse_product(rng),
        pool(rng, jaxact.max_pool),
        (*pool(rng, jaxact.max_pool, rng.integers(1, 3), few()), "plane_kernel"),
        (*pool(rng, jaxact.sum_pool, rng.integers(1, 3), few()), "plane_kernel"),
        pool(rng, jaxact.sum_pool),
        (
            partial(jaxact.max_pool, window=(2, 2), layout="channels_first"),
            [(2, 1 + channels(), rng.integers(600, 900), rng.integers(8, 12))],
        ),
    ]
    data = (rng.integers(2, 5), rng.integers(2, 400), rng.integers(2, 80), channels())
    row = (rng.integers(1, 200), rng.choice([*CHANNELS, 49, 1000, 9001]))
    loss = partial(jaxact.cross_entropy, label_smoothing=rng.choice([0, 0.1]))
    rounded = [
        pool(rng, partial(jaxact.avg_pool, count_include_pad=rng.random() < 0.5)),
        (*pool(rng, jaxact.avg_pool, 2, few()), "plane_kernel"),
        (*with_norm(rng, 1, channels(), channels(), jax.nn.silu), "matrix_kernel"),
        (*with_norm(rng, 1, channels(), channels(), jnp.tanh), "winograd_kernel"),
        (*with_norm(rng, channels(), 1, 1, jax.nn.sigmoid), "depthwise_kernel"),
        (*with_norm(rng, 1, few(), few(), jax.nn.gelu), "plane_kernel"),
        separable(rng, 15 + channels(), expands=True, projects=True),
        separable(rng, 64 + channels(), expands=False, projects=True, activation=jax.nn.silu),
        separable(rng, 16 * rng.integers(1, 12), expands=True, projects=False, activation=jnp.tanh),
        separable(rng, 15 + channels(), expands=False, projects=False),
        (*with_residual(rng, channels(), channels(), jax.nn.relu, layout()), "matrix_kernel"),
        (*with_residual(rng, 16, 4 + channels(), jax.nn.silu, layout()), "matrix_kernel"),
        (*with_residual(rng, channels(), 64 + channels(), jnp.tanh, layout()), "winograd_kernel"),
        recurrent(rng, 19 + channels()),
        (every_activation, [(rng.integers(1, 3000),)]),
        (partial(jaxact.group_norm, groups=1, activation="silu"), [data]),
        (lambda x: jaxact.batch_norm(x, axis=1, activation="tanh")[0], [data]),
        mapped(rng, jaxact.rms_norm, [(rows, 8 + width), (8 + width,)]),
        (lambda *a: jaxact.batch_norm(*a)[0], [data, data[-1:], data[-1:]]),
        (lambda x: jaxact.batch_norm(x, axis=1)[0], [data]),
        (partial(jaxact.group_norm, groups=3), [(*data[:-1], 3 * data[-1])]),
        (jaxact.layer_norm, [(rows, 8 + width), (8 + width,), (8 + width,)]),
        (jaxact.rms_norm, [(rows, 8 + width), (8 + width,)]),
        (jaxact.layer_norm, [(2 + row[0], 8 + row[1]), (8 + row[1],), (8 + row[1],)]),
        (jaxact.rms_norm, [(row[0], 8 + row[1])]),
        (jaxact.softmax, [row]),
        (partial(jaxact.softmax, axis=1), [(*data[:2], channels())]),
        (partial(jaxact.log_softmax, axis=(1, 2)), [(*data[:3], channels())]),
        (partial(jaxact.log_softmax, axis=1), [(rows, rng.integers(2, 40), channels())]),
        # Slabs that are taken in stages.
        (partial(jaxact.softmax, axis=1), [(2, rng.integers(8200, 9000), 15 + channels())]),
        (partial(jaxact.log_softmax, axis=0), [(rng.integers(128, 200), rng.integers(1024, 1100))]),
        (partial(jaxact.log_softmax, temperature=2.0), [row]),
        (
            partial(
                jaxact.lrn, size=rng.integers(1, 9), alpha=0.5, beta=rng.choice([0.5, 0.75, 1])
            ),
            [(rows, width)],
        ),
        attention(rng, rng.integers(5, 400), 1),
        attention(rng, rng.integers(5, 100), rng.integers(2, 5)),
        attention(rng, 1, rng.integers(1, 5)),
        (partial(jaxact.logsumexp, axis=-1), [row]),
        (partial(jaxact.logsumexp, axis=1), [(*data[:2], 15 + channels())], "column_kernel"),
        (partial(loss, labels=rng.integers(row[1], size=row[0])), [row]),
        (partial(loss, labels=rng.dirichlet(np.ones(row[1]), row[0])), [row]),
        # Rows that are cut into segments.
        (partial(jaxact.lrn, size=rng.integers(2, 12), alpha=0.5), [(3, rng.integers(1000, 5000))]),
    ]
    return [Case(*case) for case in exact] + [Case(*case, is_exact=False) for case in rounded]


def check(rng, fn, shapes, form, is_exact, dtype):
    """Returns the kernels that ran."""
    # Zeros among the weights take the Winograd kernel to its direct form.
    has_zeros = form != "winograd_kernel" or rng.random() < 0.3
    integers = [n for n in range(-3, 4) if n or has_zeros]

    def draw(shape):
        return (rng.choice(integers, shape) if is_exact else rng.normal(size=shape)).astype(dtype)

    def run(setting, cotangent, *operands):
        with use_setting(setting):
            y, pullback = jax.vjp(fn, *operands)
            return fn(*operands), y, *pullback(cotangent.astype(y.dtype))

    operands = [draw(shape) for shape in shapes]
    operands = [draw(jax.eval_shape(fn, *operands).shape), *operands]
    native = jax.jit(partial(run, Setting("auto", form, ignores_speed=True))).lower(*operands)
    portable = jax.jit(partial(run, Setting("portable")))
    for got, want in zip(native.compile()(*operands), portable(*operands), strict=True):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        bound = (
            0 if is_exact else (1e-4 if dtype == np.float32 else 2**-7) * max(np.abs(want).max(), 1)
        )
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, err_msg=f"{fn} {shapes} {dtype}")
    return kernels_in(native)


def check_shared_tanh(rng):
    """The one float64 kernel, which only `accelerate` asks for."""
    x = 5 * rng.normal(size=rng.integers(256, 100_000))
    with jax.enable_x64(True):
        lowered = jax.jit(lambda x: jax.jvp(jaxact.accelerate(jnp.tanh), (x,), (x,))).lower(x)
        np.testing.assert_allclose(lowered.compile()(x), (np.tanh(x), x / np.cosh(x) ** 2), 1e-14)
    return kernels_in(lowered)


def kernels_in(lowered):
    return set(re.findall(r"custom_call @jaxact_(\w+)\(", lowered.as_text()))


def check_rounds(seed, rounds):
    """Returns the kernels that ran."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    assert jaxact.load_native(), library.status().problem
    rng, ran = np.random.default_rng(seed), set()
    for round_number in range(rounds):
        ran |= check_shared_tanh(rng)
        for case in cases(rng):
            ran |= check(rng, *case, (np.float32, jnp.bfloat16)[round_number % 2])
    return ran


def assert_all_ran(ran):
    idle = set(library.loaded().kernels) - ran
    if not machine.current().fuses_multiply_add:  # The activations' kernels need that.
        idle -= {"recurrence"}
        idle = {name for name in idle if not name.startswith(tuple(a.name for a in DECLARATIONS))}
    assert not idle, idle
    print(f"{library.status().library.isa}: all {len(ran)} kernels agree")


if __name__ == "__main__":
    assert_all_ran(check_rounds(*map(int, sys.argv[1:])))
