"""Properties over drawn shapes and arguments, with and without jit. The draws are seeded."""

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, distinct_lowerings, on_cpu, quick_jit, run, with_gradients
from operators import OPERATORS, Sample, values
from references import normalization, windows

import jaxact

# Below, at and above the widths of the kernels' vectors.
channels = st.sampled_from([1, 2, 3, 8, 15, 16, 17, 33])


def few(test):
    """Both variants draw the same examples, and an eager call is itself jitted."""
    return hypothesis.settings(
        max_examples=8 if test.variant.type == chex.ChexVariantType.WITH_JIT else 3
    )


def integers(shape, seed=0):
    """Small enough that every sum of their products is exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


@st.composite
def placements(draw):
    """Batch and spatial shapes, a window that fits them, and its arguments."""
    rank = draw(st.integers(1, 3))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    window, dilation = per_axis(1, 3), per_axis(1, 2)
    spare = per_axis(0, 6 // rank)
    spatial = tuple(d * (k - 1) + 1 + n for k, d, n in zip(window, dilation, spare, strict=True))
    pairs = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=rank, max_size=rank)
    options = {
        "stride": per_axis(1, 3),
        "dilation": dilation,
        "padding": draw(pairs | st.sampled_from(["VALID", "SAME", "SAME_LOWER"])),
        "layout": draw(st.sampled_from(["channels_last", "channels_first"])),
    }
    return draw(st.sampled_from([(2,), (), (2, 1)])), spatial, window, options


def arranged(batch, spatial, count, options):
    first = options["layout"] == "channels_first"
    return (*batch, count, *spatial) if first else (*batch, *spatial, count)


@st.composite
def convolutions(draw):
    batch, spatial, window, options = draw(placements())
    small = st.integers(1, 3)
    groups, inputs, outputs = draw(
        st.tuples(st.just(1), channels, channels)
        | st.tuples(channels, st.just(1), small)
        | st.tuples(small, small, small)
    )
    first = options["layout"] == "channels_first"
    kernel = (groups * outputs, inputs, *window) if first else (*window, inputs, groups * outputs)
    x = arranged(batch, spatial, groups * inputs, options)
    return integers(x), integers(kernel, 1), {**options, "groups": groups}, spatial


@st.composite
def pools(draw):
    batch, spatial, window, options = draw(placements())
    options = {**options, "window": window, "ceil_mode": draw(st.booleans())}
    return integers(arranged(batch, spatial, draw(channels), options)), options


class TestProperties(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_conv_is_exact_and_conv_transpose_is_its_transpose(self):
        @few(self)
        @hypothesis.given(convolutions())
        def check(case):
            x, kernel, options, spatial = case
            want = windows.conv(x=x, kernel=kernel, **options)
            dy = integers(want.shape, 2)

            def program(x, kernel, dy):
                y, pullback = jax.vjp(lambda *a: jaxact.conv(*a, **options), x, kernel)
                transposed = jaxact.conv_transpose(dy, kernel, output_size=spatial, **options)
                return y, *pullback(dy), transposed

            with on_cpu():  # cuDNN may choose a Fourier transform, which is not exact.
                y, dx, dkernel, transposed = self.variant(program)(x, kernel, dy)
            chex.assert_trees_all_equal(np.asarray(y), want, strict=True)
            chex.assert_trees_all_equal(dx, transposed, strict=True)
            chex.assert_equal_shape([dkernel, kernel])
            other_x, other_kernel = integers(x.shape, 3), integers(kernel.shape, 4)
            for gradient, direction, operands in (
                (dx, other_x, {"x": other_x, "kernel": kernel}),
                (dkernel, other_kernel, {"x": x, "kernel": other_kernel}),
            ):
                slope = np.vdot(np.float64(dy), windows.conv(**operands, **options))
                chex.assert_equal(np.vdot(np.float64(gradient), direction), slope)

        check()

    @chex.variants(with_jit=True, without_jit=True)
    def test_dense_is_exact(self):
        @few(self)
        @hypothesis.given(st.lists(st.integers(0, 9), max_size=2), channels, channels)
        def check(batch, inputs, outputs):
            x, kernel, bias = (
                integers((*batch, inputs)),
                integers((inputs, outputs)),
                integers(outputs),
            )
            y = self.variant(jaxact.dense)(x, kernel, bias)
            chex.assert_shape(y, (*batch, outputs))
            chex.assert_trees_all_equal(np.asarray(y), x @ kernel + bias, strict=True)

        check()

    @chex.variants(with_jit=True, without_jit=True)
    def test_pools_match_their_references_with_ties(self):
        @few(self)
        @hypothesis.given(pools(), st.booleans())
        def check(case, include):
            x, options = case

            def program(module, x):
                mean = module.avg_pool(x=x, count_include_pad=include, **options)
                return (
                    mean,
                    module.max_pool(x=x, **options),
                    module.max_pool_with_indices(x=x, **options),
                )

            got = self.variant(lambda x: program(jaxact, x))(x)
            chex.assert_type(jax.tree.leaves(got), [np.float32] * 3 + [np.int32])
            chex.assert_trees_all_close(got, program(windows, x), atol=1e-6)

        check()

    @chex.variants(with_jit=True, without_jit=True)
    def test_normalizations_ignore_a_shift_and_a_scale(self):
        @hypothesis.settings(max_examples=4)
        @hypothesis.given(
            channels, st.integers(0, 1), st.integers(-100, 100), st.integers(0, 2**13)
        )
        def check(count, axis, exponent, shift):
            x = values((5, count + 1))

            def program(module, x):
                options = {"axis": axis, "eps": 0}
                return module.batch_norm(x, **options)[0], module.layer_norm(x, **options)

            got = self.variant(lambda x: program(jaxact, x))(
                np.float32((x + shift) * 2.0**exponent)
            )
            chex.assert_tree_all_finite(got)
            chex.assert_trees_all_close(got, program(normalization, x), atol=2e-6)

        check()


@hypothesis.settings(max_examples=200)
@hypothesis.given(placements(), st.booleans())
def test_shape_rules_match_the_references(placement, ceil_mode):
    batch, spatial, window, options = placement
    x = np.zeros(arranged(batch, spatial, 1, options))
    shape = jaxact.shapes.pool_shape(x.shape, window, ceil_mode=ceil_mode, **options)
    chex.assert_shape(windows.sum_pool(x=x, window=window, ceil_mode=ceil_mode, **options), shape)


def test_unpooling_undoes_pooling():
    x = np.float32(abs(values((2, 4, 6, 3))))

    def program(x):
        y, indices = jaxact.max_pool_with_indices(x, (2, 3))
        return y, jaxact.max_unpool(y, indices, (4, 6))

    y, unpooled = quick_jit(program)(x)
    largest = np.repeat(np.repeat(np.asarray(y), 2, 1), 3, 2)
    np.testing.assert_array_equal(unpooled, np.where(x == largest, x, 0))


def test_narrow_indices_unpool_into_more_places_than_their_type_counts():
    y, indices = np.float32([[5], [3], [7]]), np.int8([[127], [0], [-1]])
    unpooled = quick_jit(lambda *a: jaxact.max_unpool(*a, (300,)))(y, indices)
    want = windows.max_unpool(y=y, indices=np.int32(indices), output_size=(300,))
    assert_close(unpooled, want, 0)


def test_the_docstring_s_recipe_turns_a_lax_kernel_into_conv_transpose_s():
    x, kernel = integers((1, 3, 4, 2)), integers((3, 3, 2, 5))
    ours = jaxact.conv_transpose(x, np.flip(kernel, (0, 1)).swapaxes(-1, -2), stride=2)
    assert_close(ours, jax.lax.conv_transpose(x, kernel, (2, 2), "VALID"))


@pytest.mark.parametrize("name", ["dense", "conv", "conv_transpose"])
@pytest.mark.parametrize("given, preferred", [("int8", "int32"), ("bfloat16", "float32")])
def test_preferred_element_type(name, given, preferred):
    sample = OPERATORS[name].samples[0]
    arrays = [integers(shape, 1) * 37 for shape in sample.shapes]
    wide = Sample(
        sample.operator,
        name,
        sample.shapes,
        {**sample.options, "preferred_element_type": preferred},
    )
    operands = [x.astype(given) for x in arrays]
    for lowering in distinct_lowerings(wide, *operands):
        (y,) = run(lowering, wide, *operands)
        assert y.dtype == preferred
        assert_close(y, sample.reference(*arrays)[0], context=lowering)


@pytest.mark.parametrize(
    "name, shapes, options, result",
    [
        ("dense", [(2, 0), (0, 3)], {}, (2, 3)),
        ("dense", [(2, 3), (3, 0), (0,)], {}, (2, 0)),
        ("conv", [(2, 4, 0), (3, 0, 2)], {}, (2, 2, 2)),
        ("conv", [(2, 4, 2), (3, 1, 0)], {"groups": 2}, (2, 2, 0)),
        ("conv", [(2, 0, 2), (3, 2, 2)], {"padding": "SAME", "stride": 2}, (2, 0, 2)),
        ("conv", [(2, 0, 2), (3, 2, 2)], {"padding": 2}, (2, 2, 2)),
        ("conv", [(2, 0, 2), (3, 2, 2)], {"padding_mode": "reflect"}, (2, 0, 2)),
        ("conv_transpose", [(2, 0, 2), (3, 2, 2)], {"stride": 2}, (2, 0, 2)),
        ("conv_transpose", [(2, 2, 0), (3, 2, 0)], {}, (2, 4, 2)),
        ("max_pool", [(2, 0, 2)], {"window": (2,)}, (2, 0, 2)),
        ("max_pool_with_indices", [(2, 4, 0)], {"window": (2,)}, (2, 2, 0)),
        ("avg_pool", [(0, 2)], {"window": (2,), "padding": 1, "count_include_pad": False}, (1, 2)),
        ("lp_pool", [(0, 2)], {"window": (2,), "padding": 1}, (1, 2)),
        ("adaptive_avg_pool", [(0, 2)], {"output_size": (2,)}, (2, 2)),
        ("adaptive_max_pool", [(3, 2)], {"output_size": (0,)}, (0, 2)),
        ("max_unpool", [(0, 2)], {"indices": np.zeros((0, 2), int), "output_size": (3,)}, (3, 2)),
        ("softmax", [(2, 0)], {}, (2, 0)),
        ("log_softmax", [(2, 0), (2, 1)], {}, (2, 0)),
        ("batch_norm", [(2, 0), (0,), (0,)], {}, (2, 0)),
        ("layer_norm", [(2, 0), (0,), (0,)], {}, (2, 0)),
        ("rms_norm", [(2, 0)], {}, (2, 0)),
        ("group_norm", [(2, 0, 4), (4,), (4,)], {"groups": 2}, (2, 0, 4)),
        ("lrn", [(2, 0)], {"size": 3}, (2, 0)),
    ],
)
def test_empty_axes_give_empty_or_zero_results(name, shapes, options, result):
    sample = Sample(OPERATORS[name], name, shapes, options)

    def program(*arrays):
        ones = [jnp.ones_like(y) for y in sample(*arrays) if y.dtype == np.float32]
        results, gradients = with_gradients(sample)(arrays, ones)
        return results[0], gradients

    want = np.zeros(result), [np.zeros(shape) for shape in shapes]
    for lowering in "native", "gpu":
        assert_close(run(lowering, program, *sample.arrays(np.float32)), want, 0, lowering)
