"""What `accelerate` swaps, what it leaves, and `conv_general_dilated` against lax."""

import inspect
import subprocess
import sys
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import quick_jit
from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxact
from jaxact import accelerate

X = np.float32([[-3.0, -0.5, 0.0, 1.0], [6.0, 2.5, -1.0, 3.0]])
SLOPE_AT_20 = 2.061154e-9  # Of the sigmoid; JAX's own is 0.


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def swapped(fn, *args):
    """The names of the jaxact primitives in `fn(*args)`."""

    def names(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name.startswith("jaxact_"):
                yield equation.primitive.name.removeprefix("jaxact_")
            for inner in jaxprs_in_params(equation.params):
                yield from names(inner)

    return list(names(jax.make_jaxpr(fn)(*args)))


def assert_same_with_gradients(fn, fast, *args, **tolerances):
    def run(fn, args):
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(integers(*y.shape, dtype=y.dtype))

    actual, expected = quick_jit(lambda *args: (run(fast, args), run(fn, args)))(*args)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_close(actual, expected, **{"rtol": 0, "atol": 0, **tolerances})


def two_devices(axis_type=AxisType.Auto):
    return Mesh(jax.devices("cpu")[:2], "i", axis_types=axis_type)


def sharded(fn):
    spec = PartitionSpec("i")
    return jax.shard_map(fn, mesh=two_devices(), in_specs=spec, out_specs=spec)


SAME_NAMES = """relu relu6 leaky_relu elu celu selu sigmoid tanh log_sigmoid silu mish hard_sigmoid
    hard_swish hard_tanh log_softmax"""
ACTIVATIONS = {
    **{name: getattr(jax.nn, name) for name in SAME_NAMES.split()},
    "softrelu": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "leaky_relu with a slope": lambda x: jax.nn.leaky_relu(x, 0.2),
    "elu with a traced alpha": lambda x: jax.nn.elu(x, alpha=x.ravel()[0] ** 2),
    "log_softmax with a mask": lambda x: jnp.maximum(jax.nn.log_softmax(x, 0, x != 1), -50),
    "log_softmax over all axes": partial(jax.nn.log_softmax, axis=None),
    "sigmoid of glu": partial(jax.nn.glu, axis=0),
    "gelu": jax.nn.gelu,
    "gelu by erf": partial(jax.nn.gelu, approximate=False),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    fn, expected = ACTIVATIONS[name], [name.split()[0]]
    assert_same_with_gradients(fn, accelerate(fn), X, rtol=1e-5, atol=1e-5)
    assert swapped(accelerate(fn), X) == expected
    assert swapped(accelerate(fn), X.astype(jnp.bfloat16)) == expected
    assert swapped(accelerate(sharded(fn)), np.tile(X, (2, 1))) == expected
    if "traced" not in name:
        assert swapped(accelerate(jax.vmap(jax.vmap(fn))), np.ones((3, 5, 2, 4))) == expected


def test_softmax_is_swapped_where_it_is_a_named_call():
    with jax.softmax_custom_jvp(True):
        assert swapped(accelerate(partial(jax.nn.softmax, axis=0)), X) == ["softmax"]
        fn = partial(jax.nn.softmax, axis=0, where=X != 1)
        assert_same_with_gradients(fn, accelerate(fn), X, atol=1e-6)


def named(name, fn):
    fn.__name__ = fn.__qualname__ = name
    return fn


def with_rule(fn, rule):
    fn = jax.custom_jvp(fn)
    fn.defjvps(rule)
    return fn


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.maximum(x, 0),
        jax.jit(named("relu", lambda x: jnp.maximum(x, 0))),
        with_rule(named("relu", lambda x: jnp.maximum(x, 0)), lambda t, y, x: t),
        jax.jit(named("softplus", lambda x: jnp.logaddexp(x, 1))),
        jax.jit(named("soft_sign", lambda x: x / (jnp.abs(x) + 2))),
        jax.jit(named("soft_sign", lambda x: x / (lax.stop_gradient(jnp.abs(x)) + 1))),
        jax.jit(named("log_softmax", lambda x: x - x.max(-1, keepdims=True))),
        jax.jit(named("glu", lambda x: x + 1)),
        with_rule(jax.nn.relu, lambda t, y, x: jnp.where(x > 0, 0, t)),
        lambda x: jax.jit(named("mish", lambda x, y: x * y))(x, x),
        with_rule(lambda x: jnp.tanh(x), lambda t, y, x: 7 * t),
    ],
)
def test_namesakes_and_users_rules_are_left_alone(fn):
    assert swapped(accelerate(fn), X) == []
    assert_same_with_gradients(fn, accelerate(fn), X)


def test_a_namesake_is_still_entered():
    quick = jax.jit(named("silu", lambda x: x * jax.nn.sigmoid(1.702 * x)))
    assert swapped(accelerate(quick), X) == ["sigmoid"]


def test_a_namesake_keeps_its_side_effects():
    seen = []

    @jax.jit
    def soft_sign(x):
        jax.debug.callback(seen.append, x)
        return x / (jnp.abs(x) + 1)

    accelerate(soft_sign)(X)
    jax.effects_barrier()
    assert len(seen) == 1


def test_custom_vjp_is_kept():
    reverse = jax.custom_vjp(lambda x: jnp.tanh(x))
    reverse.defvjp(lambda x: (jnp.tanh(x), None), lambda _, dy: (-dy,))
    fast = accelerate(lambda x: jax.nn.sigmoid(reverse(x) + 20))
    np.testing.assert_allclose(jax.grad(fast)(0.0), -SLOPE_AT_20, rtol=1e-6)


def through_a_ref(fn):
    def run(x):
        ref = jax.new_ref(jnp.zeros_like(x))
        jax.jit(lambda ref, x: ref.__setitem__(..., fn(x)))(ref, x)
        return ref[...]

    return run


CONTAINERS = {
    "jit": jax.jit,
    "vmap": jax.vmap,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "while": lambda f: lambda x: lax.while_loop(lambda c: c[0] > 2, f, x),
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, jnp.sin, x),
    "switch": lambda f: lambda x: lax.switch(x.argmax() + 2, [jnp.sin, jnp.cos, f], x),
    "shard_map": sharded,
    "nested": lambda f: sharded(jax.checkpoint(lambda x: lax.map(jax.jit(f), x))),
    "ref": through_a_ref,
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_reaches_inside_and_works_inside(name):
    wrap, x = CONTAINERS[name], np.float32([20, 20])
    differentiate = jax.jacfwd if name == "while" else jax.jacrev
    for fast in (accelerate(wrap(jax.nn.sigmoid)), wrap(accelerate(jax.nn.sigmoid))):
        assert swapped(fast, x) == ["sigmoid"]
        np.testing.assert_array_equal(fast(x), [1, 1])
        np.testing.assert_allclose(quick_jit(differentiate(fast))(x), SLOPE_AT_20 * np.eye(2), 1e-6)


def test_second_derivative():
    curvature = jax.jit(jax.hessian(accelerate(jax.nn.softplus)))(18.0)
    np.testing.assert_allclose(curvature, 1.522998e-8, rtol=1e-6)


@pytest.mark.parametrize("fn", [jnp.tanh, jax.nn.selu, jax.nn.hard_tanh, jax.nn.leaky_relu])
def test_weak_types_are_kept(fn):
    def loop(x):
        return fn(x), lax.fori_loop(0, 2, lambda _, c: fn(c), x)

    assert jax.make_jaxpr(accelerate(loop))(1.0).out_avals == jax.make_jaxpr(loop)(1.0).out_avals


def test_float64():
    with jax.enable_x64(True):
        assert swapped(accelerate(jax.nn.mish), np.ones(3)) == ["mish"]


@pytest.mark.parametrize("dtype", [np.complex64, np.int32])
def test_other_types_stay_with_jax(dtype):
    fn = jnp.tanh if dtype is np.complex64 else jax.nn.relu
    assert swapped(accelerate(fn), X.astype(dtype)) == []


def test_arguments_and_results_of_any_kind():
    token = object()

    def model(layers, x, *, train, repeat, extra):
        for _ in range(repeat):
            x = layers["activation"](x) if train else x
        return {"y": x, "mode": "train", "count": repeat, "one": jnp.float32(1), "extra": extra}

    out = accelerate(model)({"activation": jnp.tanh}, X, train=True, repeat=2, extra=(token, None))
    np.testing.assert_allclose(out.pop("y"), np.tanh(np.tanh(X)), rtol=1e-6)
    assert isinstance(out["one"], jax.Array)
    assert out == {"mode": "train", "count": 2, "one": 1, "extra": (token, None)}
    assert inspect.signature(accelerate(model)) == inspect.signature(model)


def test_nothing_to_swap_gives_the_same_program():
    def model(x):
        return lax.scan(lambda c, row: (c + jax.jit(jnp.sin)(row @ row), c), 0.0, x)

    assert jax.jit(accelerate(model)).lower(X).as_text() == jax.jit(model).lower(X).as_text()


def test_a_jitted_body_is_traced_once_for_each_implementation():
    jitted = jax.jit(lambda x: jnp.tanh(x) + 1)
    fast = accelerate(lambda x: jitted(x))

    def body():
        return jax.make_jaxpr(lambda x: fast(x))(X).eqns[0].params["jaxpr"]

    assert body() is body()
    with jaxact.implementation("portable"):
        assert [record.implementation for record in jaxact.explain(fast, X)] == ["portable"]


def test_twice_is_once():
    assert swapped(accelerate(accelerate(lambda x: jaxact.silu(jnp.tanh(x)))), X) == [
        "tanh",
        "silu",
    ]


def test_refuses_what_cannot_be_called():
    with pytest.raises(TypeError, match="must be callable"):
        accelerate({"params": X})


def test_flax_and_equinox_are_not_imported():
    program = (
        "import sys, jax, jaxact; jax.eval_shape(jaxact.accelerate(jax.nn.silu), 1.0); "
        "print(sorted({'flax', 'equinox'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


NHWC, SHUFFLED = ("NHWC", "HWIO", "NHWC"), ("WCNH", "WIOH", "HNWC")
# The primitive that takes the call, then lhs, rhs and the other arguments of conv_general_dilated.
CONVOLUTIONS = [
    ("conv", (2, 3, 7, 6), (4, 3, 3, 2), (2, 1), "SAME"),
    ("conv", (2, 7, 6, 4), (3, 3, 1, 8), [1, 2], "same_lower", None, (2, 1), NHWC, 4),
    ("conv", (6, 4, 2, 5), (3, 2, 6, 2), (1, 2), [(1, 0), (2, 3)], None, None, SHUFFLED, 2),
    ("conv", (1, 2, 9), (2, 2, 3), (2,), [(-2, 1)]),
    ("conv", (1, 2, 3, 4, 3), (2, 2, 2, 1, 2), (1, 2, 1), "VALID"),
    ("conv_transpose", (2, 4, 3, 2), (4, 4, 2, 3), (1, 1), [(2, 2), (2, 2)], (2, 2), None, NHWC),
    ("conv_transpose", (2, 4, 5), (6, 2, 3), (1,), [(1, 5)], (3,), (2,), None, 2),
    ("conv_transpose", (1, 2, 4, 3), (2, 2, 2, 2), (1, 1), [(4, 6), (-1, 0)], (2, 1)),
    ("conv_transpose", (1, 2, 4), (3, 2, 1), (1,), [(-1, -2)], (3,)),
    (None, (1, 2, 2), (2, 2, 2), (1,), [(-4, 4)], (2,)),
    (None, (1, 2, 2), (2, 2, 2), (1,), [(-2, 3)]),
    (None, (1, 2, 5), (2, 2, 3), (2,), [(1, 1)], (3,)),
    (None, (4, 2, 5), (2, 2, 3), (1,), "VALID", None, None, None, 1, 2),
    (None, (1, 2, 2), (2, 2, 3), (1,), "VALID"),
    (None, (0, 2, 4), (2, 2, 3), (1,), "VALID"),
    (None, (3, 2), (4, 2), (), "VALID"),
]


@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
def test_conv_general_dilated(case):
    primitive, lhs, rhs, *arguments = case
    theirs, ours = (
        lambda lhs, rhs, fn=fn: fn(lhs, rhs, *arguments)
        for fn in (lax.conv_general_dilated, jaxact.conv_general_dilated)
    )
    operands = integers(*lhs), integers(*rhs)
    assert swapped(ours, *operands) == ([primitive] if primitive else [])
    if primitive:
        assert_same_with_gradients(theirs, ours, *operands)
    else:
        assert str(jax.make_jaxpr(ours)(*operands)) == str(jax.make_jaxpr(theirs)(*operands))


def test_conv_general_dilated_has_laxs_signature_types_and_errors():
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(fn).parameters.values()]
        for fn in (jaxact.conv_general_dilated, lax.conv_general_dilated)
    )
    assert ours == theirs
    conv = partial(jaxact.conv_general_dilated, window_strides=(1,), padding="VALID")
    half, whole = integers(1, 2, 3, dtype=jnp.bfloat16), integers(1, 2, 3, dtype=np.int32)
    assert jax.eval_shape(conv, half, half).dtype == jnp.bfloat16
    assert jax.eval_shape(conv, whole, whole).dtype == np.int32
    wide = partial(conv, precision="highest", preferred_element_type=np.float32)
    assert jax.eval_shape(wide, half, half).dtype == np.float32
    assert "HIGHEST" in str(jax.make_jaxpr(wide)(half, half))
    with pytest.raises(ValueError, match="feature"):
        conv(half, half[:, :1])


def test_outside_grad_is_still_right():
    def loss(x, kernel):
        return jnp.sum(lax.conv(x, kernel, (2, 1), "SAME") ** 2)

    gradient, operands = jax.grad(loss, (0, 1)), (integers(2, 3, 5, 4), integers(2, 3, 3, 3))
    chex.assert_trees_all_equal(
        *(quick_jit(f)(*operands) for f in (accelerate(gradient), gradient))
    )


# Whether it is swapped, then the shape and the last arguments of reduce_window.
WINDOWS = [
    (True, (2, 7, 6, 3), (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
    (True, (2, 3, 6, 5), (1, 1, 2, 3), (1, 1, 2, 1), "VALID"),
    (True, (2, 1, 6, 5, 3), (1, 1, 2, 2, 1), (1, 1, 2, 2, 1), "VALID"),
    (True, (2, 6, 5, 3), (1, 2, 1, 1), (1, 1, 1, 1), [(0, 0), (1, 0), (0, 0), (0, 0)]),
    (True, (4, 3, 5), (2, 1, 2), (1, 1, 2), "VALID"),
    (True, (5, 6), (2, 3), (1, 1), [(1, 1), (0, 2)]),
    (False, (3, 3, 3, 3), (2, 2, 2, 2), (1, 1, 1, 1), "VALID"),
    (False, (5,), (2,), (1,), "VALID", (2,)),
    (False, (2,), (3,), (1,), "VALID"),
]


@pytest.mark.parametrize("case", WINDOWS, ids=str)
@pytest.mark.parametrize(
    ("name", "initial", "combine"), [("max_pool", -np.inf, lax.max), ("sum_pool", 0.0, lax.add)]
)
def test_reduce_window(case, name, initial, combine):
    is_swapped, shape, *arguments = case

    def pool(x):
        return lax.reduce_window(x, initial, combine, *arguments)

    x = integers(*shape)
    assert swapped(accelerate(pool), x) == ([name] if is_swapped else [])
    if is_swapped:
        assert_same_with_gradients(pool, accelerate(pool), x)


@pytest.mark.parametrize(
    ("names", "initial", "combine"),
    [
        (["max_pool"], -np.inf, jnp.maximum),
        (["sum_pool"], 0.0, lambda a, b: b + a),
        ([], 0.0, lax.max),
        ([], np.inf, lax.min),
    ],
)
def test_general_reduce_window_with_dilation_and_cropping(names, initial, combine):
    def pool(x):
        return lax.reduce_window(x, initial, combine, (2,), (1,), [(-1, 1)], None, (2,))

    x = integers(9)
    assert swapped(accelerate(pool), x) == names
    np.testing.assert_array_equal(jax.jit(accelerate(pool))(x), pool(x))


def block(x, kernel):
    x = jax.nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=NHWC))
    return lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batch(axis_type):
    x, kernel = integers(2, 4, 4, 2), integers(3, 3, 2, 2)
    step = quick_jit(jax.value_and_grad(lambda k, x, fn: fn(x, k).sum()), static_argnums=2)
    expected, mesh = step(kernel, x, block), two_devices(axis_type)
    with jax.set_mesh(mesh):
        x = jax.device_put(x, NamedSharding(mesh, PartitionSpec("i")))
        apart = ["relu"] if axis_type is AxisType.Explicit else []
        assert swapped(accelerate(block), x, kernel) == ["conv", *apart, "sum_pool"]
        actual = step(kernel, x, accelerate(block))
    chex.assert_trees_all_equal(*jax.device_get((actual, expected)))


def test_export_with_a_symbolic_batch():
    x, kernel = integers(3, 4, 4, 2), integers(3, 3, 2, 2)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4, 2"), np.float32)
    assert swapped(accelerate(block), spec, kernel) == ["conv", "relu", "sum_pool"]
    exported = jax.export.export(jax.jit(accelerate(block)))(spec, kernel)
    np.testing.assert_array_equal(exported.call(x, kernel), jax.jit(block)(x, kernel))


def test_a_value_that_jaxact_refuses_is_left_to_jax():
    def fn(x):
        return 2 * jax.nn.celu(x, np.float32(0))

    x = np.float32([-1, 2])
    np.testing.assert_array_equal(accelerate(fn)(x), fn(x))
