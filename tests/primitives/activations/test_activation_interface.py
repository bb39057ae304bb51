"""The activations' interface: types, kinks, parameters, residuals, sparse input and bad calls."""

import re

import chex
import hypothesis
import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import on_cpu, quick_jit
from jax.experimental.sparse import BCOO, BCSR
from references import activations as references

import jaxact

NAMES = list(references.REFERENCES)
KINKED = ["relu", "relu6", "leaky_relu", "hard_tanh", "hard_sigmoid", "hard_swish", "elu", "selu"]
PARAMETRIC = {name: r.parameter.formula for name, r in references.REFERENCES.items() if r.parameter}


def public(name):
    return jaxact.glu if name == "glu" else references.function(jaxact, name)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("name", NAMES)
def test_types(name):
    f = public(name)
    integer = np.int8 if references.REFERENCES[name].keeps_integers else np.float32
    for given, expected in (np.int8, integer), (bool, np.float32), (jnp.bfloat16, jnp.bfloat16):
        assert jax.eval_shape(f, jnp.ones(3, given)).dtype == expected
    assert jax.eval_shape(f, 1.0).weak_type
    assert not jax.eval_shape(f, np.float32(1)).weak_type
    assert jax.eval_shape(f, np.ones((2, 0))).shape == (2, 0)
    with pytest.raises(TypeError, match=f"{name.split('_erf')[0].split('_tanh')[0]}.*real input"):
        f(np.complex64(1))


def test_integers_stay_exact():
    x = np.int32([-(2**31), -1, 5, 7, 2**31 - 1])
    chex.assert_trees_all_equal(jaxact.relu(x), jnp.int32([0, 0, 5, 7, 2**31 - 1]), strict=True)
    chex.assert_trees_all_equal(jaxact.relu6(x), jnp.int32([0, 0, 5, 6, 6]), strict=True)
    chex.assert_trees_all_equal(jaxact.relu6(np.uint8([0, 255])), jnp.uint8([0, 6]), strict=True)


def test_anything_like_an_array_goes_in():
    for x in [-1, 2], (-1.0, 2.0), np.array([-1, 2]), np.array([-1.0, 2.0]):
        np.testing.assert_array_equal(jaxact.hard_tanh(x), [-1, 1])


@pytest.mark.parametrize("name", [*KINKED, "celu"])
def test_slopes_at_kinks_are_jax_nn_s(name):
    x = jnp.float32([-3, -1, -0.0, 0, 1, 3, 6])
    ours, theirs = (quick_jit(jax.vmap(jax.grad(getattr(m, name))))(x) for m in (jaxact, jax.nn))
    chex.assert_trees_all_close(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("name", ["relu", "relu6", "hard_tanh", "hard_sigmoid"])
def test_a_flat_piece_stops_any_cotangent(name):
    _, pullback = jax.vjp(public(name), jnp.float32([-9, -9]))
    np.testing.assert_array_equal(pullback(jnp.float32([np.inf, np.nan]))[0], 0)


def test_odd_functions_keep_the_sign_of_zero():
    for f in jaxact.tanh, jaxact.softsign, jaxact.hard_tanh:
        np.testing.assert_array_equal(np.signbit(f(np.float32([-0.0, 0.0]))), [True, False])


@pytest.mark.parametrize("name", [*NAMES, "glu"])
def test_backward_pass_keeps_one_array(name):
    x = jnp.ones((3, 4), jnp.bfloat16)
    pullback = jax.eval_shape(lambda x: jax.vjp(public(name), x)[1], x)
    assert [(kept.shape, kept.dtype) for kept in jax.tree.leaves(pullback)] == [(x.shape, x.dtype)]


def test_half_precision_second_derivative_is_rounded_once():
    """The product of the cotangent and the tangent is beyond float16, but the result is not."""
    x, large = jnp.float16(8), jnp.float16(1024)
    _, got = jax.jvp(lambda x: jax.vjp(jaxact.softrelu, x)[1](large)[0], (x,), (large,))
    assert got == np.float16(2**20 * references.in_float64("softrelu", np.array(8.0))[2])


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("gelu")])
def test_one_declaration_serves_activation_and_the_arity_table(name):
    x = abs(normal(4))
    y, pullback = jax.vjp(public(name), jnp.asarray(x))
    np.testing.assert_array_equal(jaxact.activation(x, name.upper()), y)
    keeps_output = jax.tree.leaves(pullback)[0] is y
    assert jaxact.shapes.grad_num_inputs(name) == (2 if keeps_output else 3)


def test_relu_keeps_its_output():
    y, pullback = jax.vjp(jaxact.relu, jnp.asarray(normal(5)))
    assert jax.tree.leaves(pullback)[0] is y


def test_activation_by_name():
    x = normal(4)
    for name in "softrelu", "softplus", "SoftRelu":
        np.testing.assert_array_equal(jaxact.activation(x, name), jaxact.softrelu(x))
    for name in "gelu", "glu", "leaky_relu", "soft_sign", "swish", "hard_silu":
        np.testing.assert_allclose(jaxact.activation(x, name), getattr(jax.nn, name)(x), rtol=1e-5)


@pytest.mark.parametrize("shape, alpha", [((2**17 + 1,), 1.0), ((1, 50_001, 3), np.float32([0.5]))])
def test_long_odd_axis(shape, alpha):
    def both(x):
        y, pullback = jax.vjp(lambda x: jaxact.elu(x, alpha), x)
        return y, *pullback(x)

    x = normal(*shape)
    slope = np.where(x > 0, 1, alpha * np.exp(x))
    chex.assert_trees_all_close(
        jax.jit(both)(x), (PARAMETRIC["elu"](x, alpha), x * slope), rtol=1e-6
    )


@pytest.mark.parametrize("name", ["softrelu", "sigmoid", "tanh", "gelu_tanh", "gelu_erf", "mish"])
@pytest.mark.parametrize("setting", ["auto", "xla"])
def test_value_and_gradient_are_one_loop_each(name, setting):
    def both(x, dy):
        y, pullback = jax.vjp(public(name), x)
        return y, pullback(dy)

    x = jax.ShapeDtypeStruct((4096,), jnp.float32)
    with on_cpu(), jaxact.implementation(setting):
        compiled = jax.jit(both).lower(x, x).compile()
    assert len(re.findall(r" (?:fusion|custom-call)\(", compiled.as_text())) == 2


class TestParameters(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_values_and_gradients(self):
        @hypothesis.settings(max_examples=6)
        @hypothesis.given(
            st.sampled_from(list(PARAMETRIC)),
            hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=4),
            st.sampled_from([1, -1]),
        )
        def check(name, shapes, sign):
            x = normal(*shapes.input_shapes[0])
            alpha = sign * (0.5 + abs(normal(*shapes.input_shapes[1])))

            def run(module):
                def both(x, alpha):
                    y, pullback = jax.vjp(getattr(module, name), x, alpha)
                    return y, pullback(jnp.cos(y))

                return both

            ours = self.variant(run(jaxact))(x, alpha)
            chex.assert_shape(ours[0], shapes.result_shape)
            chex.assert_trees_all_close(ours[0], PARAMETRIC[name](x, alpha), rtol=1e-5)
            chex.assert_trees_all_close(
                ours, quick_jit(run(jax.nn))(x, alpha), rtol=1e-4, atol=1e-5
            )

        check()


@pytest.mark.parametrize("name", PARAMETRIC)
def test_second_derivatives_along_the_parameter(name):
    def hessian(module):
        def loss(x, alpha):
            return (getattr(module, name)(x, alpha) ** 2).sum()

        return quick_jit(jax.hessian(loss, (0, 1)))(normal(3, 2), np.float32([0.6, 1.7]))

    chex.assert_trees_all_close(hessian(jaxact), hessian(jax.nn), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", PARAMETRIC)
def test_parameter_types_follow_promotion(name):
    half = jnp.ones(2, jnp.bfloat16)
    for x, alpha in [
        (half, 0.3),
        (half, 2),
        (half, np.float32(0.3)),
        (half, np.int32([1, 2])),
        (1.0, half),
        (1.0, 0.3),
    ]:
        result = jax.eval_shape(lambda x=x, alpha=alpha: getattr(jaxact, name)(x, alpha))
        expected = jax.typeof(jnp.multiply(x, alpha))
        assert (result.dtype, result.weak_type) == (expected.dtype, expected.weak_type)


@pytest.mark.parametrize("name", PARAMETRIC)
def test_backward_pass_keeps_x_and_the_parameter(name):
    x, alpha = jnp.ones((5, 3), jnp.float16), jnp.ones(3, jnp.float16)
    pullback = jax.eval_shape(lambda *args: jax.vjp(getattr(jaxact, name), *args)[1], x, alpha)
    assert sorted(kept.shape for kept in jax.tree.leaves(pullback)) == [(3,), (5, 3)]


def test_slope_gradient_is_summed_in_float32():
    x = jnp.full((4096, 2), -1, jnp.bfloat16)
    _, pullback = jax.vjp(lambda slope: jaxact.leaky_relu(x, slope), jnp.bfloat16([0.1, 0.2]))
    chex.assert_trees_all_equal(pullback(-x)[0], jnp.bfloat16([-4096, -4096]), strict=True)


def test_limits_with_a_parameter():
    x = np.float32([-np.inf, np.inf])
    with jax.debug_nans(True):
        np.testing.assert_array_equal(jaxact.leaky_relu(x, 0.0), [0, np.inf])
        np.testing.assert_array_equal(jaxact.celu(x, -2.0), [-np.inf, np.inf])
        for f, at_minus_inf in (jaxact.elu, -1), (jaxact.celu, -1), (jaxact.leaky_relu, -np.inf):
            gradient = jax.vmap(jax.grad(f, 1), (0, None))(x, 2.0)
            np.testing.assert_array_equal(gradient, [at_minus_inf, 0])


class TestGlu(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_matches_jax_nn_on_any_axis(self):
        x = normal(4, 2, 6)
        for axis in 0, np.int64(1), -1:

            def both(x, module, axis=axis):
                y, pullback = jax.vjp(lambda x: module.glu(x, axis), x)
                return y, pullback(y)

            ours = self.variant(lambda x, both=both: both(x, jaxact))(x)
            chex.assert_trees_all_close(
                ours, quick_jit(both, static_argnums=1)(x, jax.nn), rtol=1e-5
            )


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_glu_of_equal_halves_is_silu(dtype):
    x = np.linspace(-80, 20, 4001).astype(dtype)
    bounds = references.HALF_PRECISION_BOUNDS if x.itemsize == 2 else (4,)
    assert references.measure("silu", x)(0, jaxact.glu(np.tile(x, 2))).max() <= bounds[0]


@pytest.mark.parametrize("name", NAMES)
def test_sparse_input_stays_sparse_if_zero_stays_zero(name):
    dense = np.float32([[0, 2, 0], [0.5, 0, 0]])
    x = BCOO((np.float32([3, -1, 0.5]), np.int32([[0, 1], [0, 1], [1, 0]])), shape=(2, 3))
    expected = references.in_float64(name, dense.astype(float))[0]
    if expected[0, 0] == 0:
        result = quick_jit(lambda x: public(name)(x).todense())(x)
    else:
        with pytest.warns(jaxact.SparseFallbackWarning, match=name):
            result = quick_jit(public(name))(x)
    np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "shape, kind, layout",
    [
        ((), BCOO, {"nse": 30}),
        ((2, 3, 4), BCOO, {"nse": 30}),
        ((3, 4), BCOO, {"nse": 6, "n_dense": 1}),
        ((2, 1, 1), BCSR, {"nse": 12, "n_batch": 1}),
    ],
)
def test_sparse_input_with_a_parameter(shape, kind, layout):
    @quick_jit
    def through_sparse(dense, slope):
        result = jaxact.leaky_relu(kind.fromdense(dense, **layout), slope)
        assert type(result) is kind
        return result.todense()

    dense, slope = np.minimum(normal(2, 3, 4), 0), normal(*shape)
    np.testing.assert_allclose(through_sparse(dense, slope), dense * slope)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: jaxact.activation(1.0, "rulu"), ValueError, "unknown act_type 'rulu'.*'relu'"),
        (lambda: jaxact.activation(1.0, None), TypeError, "unknown act_type None"),
        (lambda: jaxact.tanh("1"), TypeError, "tanh: expected an array of numbers"),
        (lambda: jaxact.gelu(1.0, "none"), TypeError, "gelu: approximate must be True"),
        (lambda: jax.jit(jaxact.gelu)(1.0, True), TypeError, "known while tracing"),
        (lambda: jaxact.celu(1.0, 0), ValueError, "celu: alpha must not be 0"),
        (lambda: jaxact.elu(1.0, 1j), TypeError, "elu: expected real input"),
        (lambda: jaxact.elu(1.0, None), TypeError, "elu: expected an array of numbers"),
        (
            lambda: jaxact.leaky_relu(np.ones((8, 3, 5)), np.ones(3)),
            jaxact.ShapeError,
            r"leaky_relu: negative_slope has shape \(3,\).*\(8, 3, 5\).*channels-first",
        ),
        (lambda: jaxact.glu(np.ones((2, 3))), jaxact.ShapeError, "glu: .*even size, got 3"),
        (lambda: jaxact.glu(np.ones(2), 1), jaxact.ShapeError, "glu: axis 1 is out of range"),
        (lambda: jaxact.glu(np.ones(2), 0.0), TypeError, "glu: axis must be an int"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()
