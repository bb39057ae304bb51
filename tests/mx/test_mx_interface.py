"""What MXNet's recording leaves out, against NumPy, and the calls that jaxact.mx refuses."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import quick_jit
from jax.experimental.sparse import BCOO, BCSR

import jaxact
from jaxact import ShapeError, mx

close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def with_gradient(fn, *args):
    """`fn(*args)` and the gradients of its sum."""

    def run(*args):
        y, pullback = jax.vjp(fn, *args)
        return y, *pullback(jnp.ones_like(y))

    return quick_jit(run)(*args)


def test_only_mxnets_names_are_public():
    assert sorted(name for name in dir(mx) if not name.startswith("_")) == sorted(mx.__all__)
    assert len(mx.__all__) == 12


@pytest.mark.parametrize(
    ("operator", "order"),
    [
        (mx.LeakyReLU, "gamma act_type slope lower_bound upper_bound"),
        (mx.softmax, "length axis temperature dtype use_length"),
        (mx.FullyConnected, "weight bias num_hidden no_bias flatten"),
        (
            mx.Convolution,
            "weight bias kernel stride dilate pad num_filter num_group workspace no_bias "
            "cudnn_tune cudnn_off layout",
        ),
        (
            mx.Deconvolution,
            "weight bias kernel stride dilate pad adj target_shape num_filter num_group workspace "
            "no_bias cudnn_tune cudnn_off layout",
        ),
        (
            mx.Pooling,
            "kernel pool_type global_pool cudnn_off pooling_convention stride pad p_value "
            "count_include_pad layout",
        ),
        (
            mx.BatchNorm,
            "gamma beta moving_mean moving_var eps momentum fix_gamma use_global_stats "
            "output_mean_var axis cudnn_off",
        ),
        (mx.LRN, "alpha beta knorm nsize"),
    ],
)
def test_positional_order(operator, order):
    parameters = inspect.signature(operator).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == ["data", *order.split()]


@pytest.mark.parametrize("act_type", ["relu", "sigmoid", "tanh", "softrelu", "softsign"])
@pytest.mark.parametrize("count", range(5))
def test_backward_arity(act_type, count):
    backward = partial(mx.backward_Activation, act_type=act_type)
    inputs, arity = [np.ones(3, np.float32)] * count, 2 if act_type == "relu" else 3
    if count == arity:
        assert jax.eval_shape(backward, *inputs).shape == (3,)
    else:
        with pytest.raises(ShapeError, match=f"takes {arity} arrays .*got {count}"):
            backward(*inputs)


def test_backward_keeps_a_saturated_slope():
    slope = mx.backward_Activation([1.0], [1.0], [20.0], act_type="sigmoid")
    np.testing.assert_allclose(slope, [2.061154e-9], rtol=1e-6)


def test_selu_gradient():
    x, scale, alpha = np.float32([-30, -1, 0, 2]), 1.0507009873554805, 1.6732632423543772
    _, slope = with_gradient(partial(mx.LeakyReLU, act_type="selu"), x)
    np.testing.assert_allclose(slope, scale * np.where(x > 0, 1, alpha * np.exp(x)), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "value", "slope"),
    [
        ({"slope": -0.5}, 1, [-0.5, -0.5]),
        ({"act_type": "elu", "slope": -0.5}, -0.5 * np.expm1(-2), [-0.5 * np.exp(-2), -0.5]),
        ({"act_type": "rrelu"}, -0.459, [0.2295, 0.2295]),
        ({"act_type": "RReLU", "lower_bound": 0, "upper_bound": np.float32(1)}, -1, [0.5, 0.5]),
    ],
)
def test_slopes(options, value, slope):
    y, dx = with_gradient(partial(mx.LeakyReLU, **options), np.float32([-2, 0, 3]))
    close(y, [value, 0, 3])
    close(dx, [*slope, 1])


def test_prelu_with_a_slope_per_example():
    x, gamma = integers(2, 3, 4), normal(2, 3)
    x[0, 0, 0] = np.inf
    y, dx, dgamma = with_gradient(partial(mx.LeakyReLU, act_type="prelu"), x, gamma)
    slopes = np.where(x > 0, 1, gamma[..., None])
    close(y, slopes * x)
    close(dx, slopes)
    close(dgamma, np.minimum(x, 0).sum(-1))


def test_nan_and_infinity_follow_jaxact():
    close(mx.Activation([np.nan, -np.inf], "relu"), [np.nan, 0])
    close(mx.Activation([-np.inf, np.inf], "softsign"), [-1, 1])
    close(mx.softmax([[-np.inf, -np.inf], [np.inf, 0]]), [[0, 0], [1, 0]])
    pooled = mx.Pooling([[[1, np.nan, -np.inf, -np.inf]]], 2, stride=2)
    close(pooled, [[[np.nan, -np.inf]]])


def test_softmax_lengths_along_a_middle_axis():
    x, length = normal(2, 3, 2), np.int8([[0, 1], [2, 100]])
    weights = np.exp(x) * (np.arange(3)[:, None] < length[:, None])
    expected = weights / np.maximum(weights.sum(1, keepdims=True), 1e-30)
    close(mx.softmax(x, length, axis=-2, use_length=True), expected)


def test_softmax_dtype_and_negative_temperature():
    x = normal(5).astype(np.float16)
    weights = np.exp(x.astype(np.float64))
    close(mx.softmax(x, dtype="float32"), weights / weights.sum())
    close(mx.softmin(x, temperature=-1, dtype=np.float32), weights / weights.sum())
    assert mx.log_softmax(normal(5), dtype="float16").dtype == np.float16


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "dilate", "pad", "adj"),
    [
        ((4,), (3,), (2,), (2,), (1,), (1,)),
        ((3, 2), (2, 3), (3, 2), (2, 3), (0, 2), (2, 0)),
        ((2, 3, 2), (2, 1, 3), (2, 1, 2), (1, 2, 2), (0, 0, 1), (1, 0, 0)),
    ],
)
def test_deconvolution_with_stride_and_dilation(size, kernel, stride, dilate, pad, adj):
    x, weight = integers(2, 3, *size), integers(3, 2, *kernel)
    full = (np.subtract(size, 1) * stride + np.subtract(kernel, 1) * dilate + 1) + adj
    expected = np.zeros((2, 2, *full), np.float32)
    for tap in np.ndindex(kernel):
        starts = np.multiply(tap, dilate)
        hit = map(slice, starts, starts + np.subtract(size, 1) * stride + 1, stride)
        expected[(..., *hit)] += np.einsum("ni...,io->no...", x, weight[(..., *tap)])
    y = mx.Deconvolution(x, weight, None, kernel, stride, dilate, pad, adj, num_filter=2)
    np.testing.assert_array_equal(y, expected[(..., *map(slice, pad, full - pad))])


@pytest.mark.parametrize(("shape", "nsize"), [((2, 3, 2, 2), 7), ((2, 6), 3), ((2, 6, 3), 4)])
def test_lrn_sizes_and_ranks(shape, nsize):
    x = normal(*shape)
    windows = [x[:, max(c - nsize // 2, 0) : c + (nsize + 1) // 2] for c in range(shape[1])]
    squares = np.stack([(window**2).sum(1) for window in windows], 1)
    close(mx.LRN(x, 0.5, nsize=nsize), x / (2 + 0.5 / nsize * squares) ** 0.75)


LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("options", "value", "gradient"),
    [
        ({"pool_type": "max"}, [LOWEST, -2, 6, LOWEST], [0, 1, 1]),
        ({"pool_type": "sum"}, [0, -6, 6, 0], [1, 1, 1]),
        ({"pool_type": "avg"}, [0, -3, 3, 0], [0.5, 0.5, 0.5]),
        ({"pool_type": "avg", "count_include_pad": False}, [0, -3, 6, 0], [0.5, 0.5, 1]),
        ({"pool_type": "lp", "p_value": 2}, [0, 20**0.5, 6, 0], [-(0.8**0.5), -(0.2**0.5), 1]),
        (
            {"pool_type": "lp", "p_value": 3},
            [0, -np.cbrt(72), 6, 0],
            [16 / np.cbrt(72) ** 2, 4 / np.cbrt(72) ** 2, 1],
        ),
    ],
)
def test_pooling_with_windows_wholly_in_the_padding(options, value, gradient):
    pool = partial(mx.Pooling, kernel=2, stride=2, pad=2, pooling_convention="full", **options)
    y, dx = with_gradient(pool, np.float32([[[-4, -2, 6]]]))
    close(y[0, 0], value)
    close(dx[0, 0], gradient)


def test_full_average_in_three_dimensions():
    pool = partial(mx.Pooling, kernel=[2] * 3, pool_type="avg", pooling_convention="full")
    _, dx = with_gradient(partial(pool, stride=[2] * 3), normal(1, 1, 3, 2, 2))
    close(dx[0, 0, :, 0, 0], [1 / 8, 1 / 8, 1 / 4])
    y = pool(np.ones((1, 1, 5, 5, 5)), stride=[2] * 3, pad=[1] * 3, count_include_pad=False)
    close(y[0, 0], np.pad(np.ones((3, 3, 3)), (0, 1)))


@pytest.mark.parametrize("pad", [(), 0, (0,), (0, 0, 0)])
def test_same_pooling_overhangs_on_the_right(pad):
    y = mx.Pooling(np.arange(1.0, 7.0)[None, None], 3, pooling_convention="same", pad=pad)
    close(y[0, 0], [3, 4, 5, 6, 6, 6])


def test_half_precision_average_does_not_overflow():
    y = mx.Pooling(np.full((1, 1, 2), 40000, np.float16), pool_type="avg", global_pool=True)
    np.testing.assert_array_equal(y, np.float16([[[40000]]]), strict=True)


def test_batch_norm_statistics_carry_no_gradient():
    def statistics(x, gamma, mean, training):
        options = {"output_mean_var": True, "training": training}
        results = jax.tree.leaves(mx.BatchNorm(x, gamma, gamma, mean, mean**2, **options))
        return sum(a.sum() for a in results[1:])

    for training in (False, True):
        gradient = quick_jit(jax.grad(partial(statistics, training=training), (0, 1, 2)))
        assert not any(g.any() for g in gradient(normal(4, 3), normal(3), normal(3)))


def test_batch_norm_of_a_constant_channel_without_eps():
    y, (mean, var) = mx.BatchNorm([[5.0]], [2.0], [3.0], [0.0], [1.0], eps=0, training=True)
    close([y[0, 0], mean[0], var[0]], [3, 0.5, 0.9])


@pytest.mark.parametrize("kind", [BCOO, BCSR])
def test_sparse_weight_is_not_made_dense(kind):
    def layer(x, weight):
        return mx.FullyConnected(x, kind.fromdense(weight, nse=12), num_hidden=3, no_bias=True)

    x, weight = integers(2, 2, 2), integers(3, 4)
    close(quick_jit(layer)(x, weight), x.reshape(2, 4) @ weight.T)


def test_row_sparse_weight_with_missing_rows():
    weight = BCOO((np.float32([[1, 2]]), np.int32([[1]])), shape=(3, 2))
    with pytest.warns(jaxact.SparseFallbackWarning, match="FullyConnected"):
        close(mx.FullyConnected([[3.0, 4.0]], weight, [1.0] * 3, 3), [[1, 12, 1]])


def test_fully_connected_shapes():
    tall, one = jax.ShapeDtypeStruct((2**32, 1), np.float32), np.ones((1, 1), np.float32)
    layer = partial(mx.FullyConnected, weight=one, bias=one[0], num_hidden=1)
    assert jax.eval_shape(layer, tall).shape == (2**32, 1)
    assert jax.eval_shape(layer, np.ones(5)).shape == (5, 1)
    assert jax.eval_shape(layer, np.ones((0, 1, 1))).shape == (0, 1)


X, W, B = (np.ones(shape, np.float32) for shape in [(1, 2, 4, 4), (2, 2, 3, 3), (2,)])
convolution = partial(mx.Convolution, X, W, kernel=(3, 3), num_filter=2)
deconvolution = partial(mx.Deconvolution, X, W, kernel=(3, 3), num_filter=2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mx.Activation(X, "gelu"), ValueError, "unknown act_type 'gelu'"),
        (lambda: mx.Activation(np.arange(3), "relu"), TypeError, "floating-point"),
        (lambda: mx.backward_Activation(X, B, act_type="relu"), ShapeError, "y must have shape"),
        (lambda: mx.LeakyReLU(X, act_type="prelu"), TypeError, "gamma is required"),
        (lambda: mx.LeakyReLU(X, B), ShapeError, "only act_type='prelu'"),
        (lambda: mx.LeakyReLU(X, B[None, :, None], "prelu"), ShapeError, "gamma must have shape"),
        (lambda: mx.softmax(X, use_length=True), ShapeError, "go together"),
        (lambda: mx.softmax(X, 1), ShapeError, "pass axis by keyword"),
        (lambda: mx.softmax(X, [1], use_length=True), ShapeError, "length must have shape"),
        (lambda: mx.softmax(X, X[..., 0], use_length=True), TypeError, "must be integers"),
        (lambda: mx.softmax(X, temperature=np.nan), ValueError, "temperature"),
        (lambda: mx.softmax(X, dtype="int32"), TypeError, "floating-point"),
        (lambda: mx.softmin(X, use_length=True), ValueError, "only softmax"),
        (lambda: mx.FullyConnected(X, W, B), TypeError, "num_hidden is required"),
        (lambda: mx.FullyConnected(X, W, B, 2), ShapeError, r"weight must have shape \(2, 32\)"),
        (lambda: convolution(), ShapeError, "expected a bias"),
        (lambda: convolution(B, no_bias=True), ShapeError, "although no_bias"),
        (lambda: convolution(B, stride=2), ShapeError, r"pass \(2, 2\)"),
        (lambda: convolution(B, kernel=3), ShapeError, "kernel must have 2 entries"),
        (lambda: convolution(B, kernel=(2, 2)), ShapeError, "weight must have shape"),
        (lambda: convolution(B, num_group=3), ShapeError, "must divide"),
        (lambda: convolution(B, dilate=(2, 2)), ShapeError, "larger than"),
        (lambda: convolution(B, layout="NHWC"), ValueError, "channels-first"),
        (lambda: deconvolution(B), ShapeError, "no_bias=False"),
        (lambda: deconvolution(adj=(1, 1), dilate=(2, 2)), ShapeError, "smaller than the stride"),
        (lambda: deconvolution(target_shape=(7, 6)), ShapeError, "target_shape"),
        (lambda: deconvolution(target_shape=(5, 6)), ShapeError, "even number"),
        (lambda: mx.Pooling(X), ShapeError, "kernel must have 2 entries"),
        (lambda: mx.Pooling(B, 2), ShapeError, "1 to 3 spatial axes"),
        (lambda: mx.Pooling(X, (5, 5)), ShapeError, "larger than"),
        (lambda: mx.Pooling(X, (2, 2), "lp"), ValueError, "p_value"),
        (lambda: mx.Pooling(X, (2, 2), pooling_convention="same"), ValueError, "one spatial axis"),
        (lambda: mx.Pooling(X, (2, 2), layout="NCW"), ValueError, "unknown layout"),
        (lambda: mx.BatchNorm(X, B, B, B, B, axis=2), ShapeError, "gamma must have shape"),
        (lambda: mx.LRN(X), TypeError, "nsize is required"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "operator, shapes, attributes",
    [
        (
            mx.FullyConnected,
            [(2, 3, 2), (4, 2), (4,)],
            {"num_hidden": 4, "no_bias": False, "flatten": False},
        ),
        (
            mx.Convolution,
            [(1, 2, 5, 5), (4, 1, 3, 3)],
            {
                "kernel": (3, 3),
                "pad": (1, 0),
                "num_filter": 4,
                "num_group": 2,
                "no_bias": True,
                "layout": None,
            },
        ),
        (
            mx.Deconvolution,
            [(1, 2, 5), (2, 3, 2), (3,)],
            {"kernel": (2,), "stride": (2,), "target_shape": (), "num_filter": 3, "no_bias": False},
        ),
        (
            mx.Pooling,
            [(1, 2, 5)],
            {
                "kernel": (3,),
                "pool_type": "avg",
                "global_pool": False,
                "pad": (1,),
                "count_include_pad": False,
                "layout": "NCW",
            },
        ),
        (
            mx.BatchNorm,
            [(4, 2), *[(2,)] * 4],
            {"eps": 1e-05, "fix_gamma": False, "axis": -1, "training": True},
        ),
        (mx.LRN, [(2, 5)], {"nsize": 3, "alpha": 0.5, "knorm": 1}),
        (mx.LeakyReLU, [(2, 5)], {"act_type": "leaky", "slope": -0.5}),
        (
            mx.softmax,
            [(2, 5)],
            {"axis": 0, "temperature": None, "dtype": "float16", "use_length": False},
        ),
        (mx.log_softmax, [(2, 5)], {"temperature": 2.0, "dtype": None, "use_length": False}),
        (mx.softmin, [(2, 5)], {"axis": -2, "use_length": False}),
    ],
)
@pytest.mark.parametrize("spell", [str, lambda value: str(value).lower().replace(",)", "L,)")])
def test_attributes_as_symbol_files_spell_them(operator, shapes, attributes, spell):
    arrays = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    spelled = {name: spell(value) for name, value in attributes.items()}
    got, want = (
        jax.make_jaxpr(partial(operator, **given))(*arrays) for given in (spelled, attributes)
    )
    assert str(got) == str(want)


def test_a_string_that_spells_no_value_is_refused():
    with pytest.raises(TypeError, match="FullyConnected: no_bias must be True or False.*'no'"):
        mx.FullyConnected([[1.0]], [[1.0]], None, "1", "no")
    with pytest.raises(TypeError, match="Pooling: kernel must be an int.*'3x3'"):
        mx.Pooling(np.ones((1, 1, 4, 4)), kernel="3x3")
