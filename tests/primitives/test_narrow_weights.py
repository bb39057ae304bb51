"""Dense with weights that are narrower than x, and with their scales and zero points."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_close,
    in_turns,
    on_cpu,
    quick_jit,
    run,
    strict_promotion,
    temporary_bytes,
    with_kernels,
)
from jax.experimental import sparse
from jax.sharding import PartitionSpec as P
from references import windows

import jaxact
from jaxact import ShapeError
from jaxact.lowering._native import machine

FLOATS = [jnp.bfloat16, np.float16, jnp.float8_e4m3fn, jnp.float8_e5m2]
INTEGERS = [np.int8, np.uint8, jnp.int4, jnp.uint4]
NARROW = [*FLOATS, *INTEGERS]
RNG = np.random.default_rng(0)


def name_of(value):
    return np.dtype(value).name if isinstance(value, type) else str(value)


def small(*shape, dtype=np.float32):
    """Integers that every type holds, and whose products add up exactly."""
    return np.random.default_rng(shape).integers(0, 5, shape).astype(dtype)


def reference(x, kernel, bias=0.0, **numbers):
    return windows.dense(*(np.asarray(a, np.float64) for a in (x, kernel, bias)), **numbers)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("dtype", NARROW, ids=name_of)
def test_every_bit_pattern_is_widened_exactly(dtype, rows):
    bits = 4 if dtype in (jnp.int4, jnp.uint4) else 8 * np.dtype(dtype).itemsize
    patterns = np.resize(np.arange(2**bits), max(2**bits, 256))
    kernel = patterns.astype(f"u{np.dtype(dtype).itemsize}").view(dtype)[None]
    with np.errstate(invalid="ignore"):
        want = kernel.astype(np.float32)
        want[np.abs(want) < np.finfo(np.float32).tiny] = 0  # As in all of XLA's arithmetic.
    got = run("native", jaxact.dense, np.ones((rows, 1), np.float32), kernel)
    np.testing.assert_array_equal(got, np.broadcast_to(want, got.shape))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16], ids=name_of)
def test_a_half_precision_result_is_rounded_to_the_nearest(dtype):
    finite = np.arange(2**16, dtype=np.uint16).view(np.float16)[1 : 31 << 10].astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    sums = np.concatenate([ties, np.nextafter(ties, 0), [65519, 65520, 1e9, np.inf, np.nan]])
    sums = np.concatenate([sums, -sums]).astype(np.float32)[None]
    dense = partial(jaxact.dense, preferred_element_type=dtype)
    with np.errstate(over="ignore"):
        want = sums.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(
        run("native", dense, np.ones((1, 1), np.float32), sums).astype(np.float32), want
    )


# A scale's shape and a zero point's, for 96 inputs and 70 outputs.
NUMBERS = [
    ((), None),
    ((70,), (70,)),
    ((3, 70), None),
    ((6, 70), (2, 70)),
    ((32, 70), ()),
    (None, ()),
]


@pytest.mark.parametrize("lowering", ["native", "portable", "gpu", "inline"])
@pytest.mark.parametrize(
    "dtype, shapes, rows",
    in_turns([*NARROW, np.float32, np.int32, jnp.float8_e4m3fnuz], NUMBERS, [1, 3, 7, 50]),
    ids=name_of,
)
def test_values_and_the_gradient_by_x(dtype, shapes, rows, lowering):
    x, kernel, bias, dy = small(rows, 96), small(96, 70, dtype=dtype), small(70), small(rows, 70)
    given = zip(("kernel_scale", "kernel_zero_point"), shapes, strict=True)
    numbers = {name: small(*shape) / 2 - 0.5 for name, shape in given if shape is not None}

    def both(x, kernel, numbers):
        inline = jaxact.implementation("inline") if lowering == "inline" else nullcontext()
        with strict_promotion(), inline:
            y, pullback = jax.vjp(lambda x: jaxact.dense(x, kernel, bias, **numbers), x)
            return y, pullback(dy)[0]

    y, dx = run(lowering.replace("inline", "portable"), both, x, kernel, numbers)
    np.testing.assert_array_equal(y, reference(x, kernel, bias, **numbers))
    np.testing.assert_array_equal(dx, dy @ reference(np.eye(96), kernel, **numbers).T)


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("dtype", [np.int8, np.float32], ids=name_of)
def test_every_float_operand_has_derivatives_of_any_order(dtype, activation):
    kernel = small(32, 6, dtype=dtype)
    floats = [RNG.normal(size=s).astype(np.float32) / 4 for s in [(5, 32), (6,), (2, 6), (6,)]]
    floats += [kernel] if dtype == np.float32 else []

    def ours(x, bias, scale, zero, kernel=kernel):
        numbers = {"kernel_scale": scale, "kernel_zero_point": zero}
        return jaxact.dense(x, kernel, bias, **numbers, activation=activation, precision="highest")

    def plain(x, bias, scale, zero, kernel=kernel):
        y = jnp.dot(x, (kernel - zero) * jnp.repeat(scale, 16, 0), precision="highest") + bias
        return y if activation is None else jax.nn.gelu(y)

    def derivatives(fn, floats):
        gradient = jax.grad(lambda floats: jnp.sin(fn(*floats)).sum())
        return jax.jvp(fn, floats, floats), jax.jvp(gradient, [floats], [floats])

    assert_close(
        run("native", partial(derivatives, ours), floats), derivatives(plain, floats), 1e-4
    )


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, 0), (0, 0, 0), (None, None, 0)])
def test_under_vmap(axes):
    stacks = small(3, 2, 64), small(3, 64, 6, dtype=jnp.int4), small(3, 2, 6)
    operands = [a if axis == 0 else a[1] for a, axis in zip(stacks, axes, strict=True)]
    mapped = jax.vmap(lambda x, kernel, scale: jaxact.dense(x, kernel, kernel_scale=scale), axes)
    for i, got in enumerate(run("native", mapped, *operands)):
        x, kernel, scale = (a[i if axis == 0 else 1] for a, axis in zip(stacks, axes, strict=True))
        np.testing.assert_array_equal(got, reference(x, kernel, kernel_scale=scale))


@pytest.mark.parametrize("specs", [("d", None, None), (None, "d", None), (None, None, "d")])
def test_under_explicit_sharding(specs):
    rows, inputs, outputs = specs
    x, kernel, scale = small(8, 64), small(64, 8, dtype=np.int8), small(4, 8)

    def loss(x, scale, kernel):
        return jaxact.dense(x, kernel, kernel_scale=scale).sum()

    want = jax.value_and_grad(loss, (0, 1))(x, scale, kernel)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))):
        layouts = P(rows, inputs), P(inputs, outputs), P(inputs, outputs)
        operands = jax.device_put((x, scale, kernel), layouts)
        assert_close(jax.device_get(jax.jit(jax.value_and_grad(loss, (0, 1)))(*operands)), want, 0)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16, np.int32], ids=name_of)
def test_with_a_scale_the_result_has_the_type_of_x(dtype):
    x, kernel, wide = small(2, 8, dtype=dtype), small(8, 4), small(4)
    y = jaxact.dense(x, kernel, wide, kernel_scale=wide)
    assert y.dtype == (np.float32 if dtype == np.int32 else dtype)
    np.testing.assert_array_equal(y, reference(x, kernel, wide, kernel_scale=wide))


def test_a_weakly_typed_x_takes_the_type_of_a_float8_kernel():
    x, kernel = jnp.broadcast_to(1.0, (2, 8)), small(8, 4, dtype=jnp.float8_e4m3fn)
    assert jaxact.dense(x, kernel).dtype == (x @ kernel).dtype == kernel.dtype


def test_scaled_weights_are_not_rounded_to_the_type_of_x():
    x, kernel = jnp.array([1, -1], jnp.bfloat16), np.int8([[127], [126]])
    for lowering in "native", "portable", "gpu":
        y = run(lowering, partial(jaxact.dense, kernel_scale=np.float32(1.25)), x, kernel)
        assert y[0] == 1.25


def test_a_wide_kernel_is_scaled_before_it_can_overflow():
    x, kernel = np.full((1, 64), 2.0**60, np.float32), np.full((64, 64), 2.0**100, jnp.bfloat16)
    y = run("native", partial(jaxact.dense, kernel_scale=2.0**-100), x, kernel)
    np.testing.assert_array_equal(y, 2.0**66)


def test_arguments_as_people_write_them():
    x, kernel = small(2, 4), small(4, 3, dtype=np.int8)
    want = reference(x, kernel, kernel_scale=2.0, kernel_zero_point=1.0)
    for scale, zero in [(2, 1), ([2, 2, 2], np.int8(1)), ([[2.0] * 3], np.ones((2, 3), jnp.int4))]:
        got = jaxact.dense(x.tolist(), kernel, kernel_scale=scale, kernel_zero_point=zero)
        np.testing.assert_array_equal(got, want)
    got = jaxact.dense(sparse.BCOO.fromdense(x), kernel, kernel_scale=2, kernel_zero_point=1)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("rows, inputs, outputs", [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_empty_operands(rows, inputs, outputs):
    x, kernel = small(rows, inputs), small(inputs, outputs, dtype=np.int8)
    y = jaxact.dense(x, kernel, np.ones(outputs), kernel_scale=np.ones((2, outputs)))
    np.testing.assert_array_equal(y, np.ones((rows, outputs)))


@pytest.mark.parametrize("argument", ["kernel_scale", "kernel_zero_point"])
@pytest.mark.parametrize(
    "value, error, message",
    [
        (np.ones(12), ShapeError, r"must be a number, \(5,\) or \(blocks, 5\)"),
        (np.ones((3, 1, 5)), ShapeError, "must be a number"),
        (np.ones((5, 5)), ShapeError, "5 blocks of .* do not divide the 12 inputs"),
        (np.ones((0, 5)), ShapeError, "0 blocks"),
        (1j, TypeError, "expected real input"),
        ("2", TypeError, "expected an array of numbers"),
    ],
)
def test_bad_scales(argument, value, error, message):
    with pytest.raises(error, match=f"dense: .*{message}"):
        jaxact.dense(small(2, 12), small(12, 5, dtype=np.int8), **{argument: value})


@pytest.mark.parametrize("dtype, rows", in_turns(NARROW, [1, 20, 300]), ids=name_of)
def test_no_widened_copy_is_made_in_either_pass(dtype, rows):
    def both(x, kernel, scale):
        y, pullback = jax.vjp(lambda x: jaxact.dense(x, kernel, kernel_scale=scale), x)
        return y, pullback(y)

    scale = None if np.dtype(dtype).itemsize > 1 else jnp.ones((64, 4096))
    x, kernel = jnp.ones((rows, 4096)), jax.ShapeDtypeStruct((4096, 4096), dtype)
    with on_cpu():
        assert temporary_bytes(both, x, kernel, scale) < 4096 * 4096 / 2


@pytest.mark.parametrize(
    "dtype, shape",
    in_turns(
        [np.float32, jnp.bfloat16, jnp.int4],
        [(1, 2112, 2310), (9, 704, 9100), (70, 9000, 130), (330, 600, 1100)],
    ),
    ids=name_of,
)
def test_results_do_not_depend_on_the_number_of_threads(dtype, shape, monkeypatch):
    rows, inputs, outputs = shape
    x = RNG.normal(size=(rows, inputs)).astype(
        jnp.bfloat16 if dtype == jnp.bfloat16 else np.float32
    )
    kernel = RNG.uniform(-7, 7, (inputs, outputs)).astype(dtype)

    def results(threads):
        monkeypatch.setattr(machine, "cores", lambda: threads)
        jax.clear_caches()

        def both(x, kernel):
            y, pullback = jax.vjp(partial(jaxact.dense, activation="silu"), x, kernel)
            return y, pullback(y)[: 1 if dtype == jnp.int4 else 2]

        with on_cpu(), with_kernels():
            return jax.tree.leaves(quick_jit(both)(x, kernel))

    for alone, shared in zip(results(1), results(48), strict=True):
        np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize("dtype, blocks", [(np.float32, 0), (jnp.bfloat16, 0), (jnp.int4, 16)])
def test_weights_that_are_stored_as_out_by_in_are_not_transposed(dtype, blocks):
    def layer(x, weights, scale):
        return jaxact.dense(x, weights.T, small(640), kernel_scale=scale.T if blocks else None)

    x, weights, scale = small(3, 512), small(640, 512, dtype=dtype), small(640, blocks)
    with on_cpu():
        assert temporary_bytes(layer, x, weights, scale) < weights.size / 4
        np.testing.assert_array_equal(quick_jit(layer)(x, weights, scale), layer(x, weights, scale))
