"""Products with fixed weights leave a `scan` where they can, and the loop gives what it gave."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, on_cpu, quick_jit, strict_promotion, temporary_bytes
from jax import lax
from jax.interpreters import partial_eval
from plain_jax import assert_same, assert_same_with_gradients, gradient, struct

from jaxact import _compat, accelerate

STEPS, ROWS, INPUTS, WIDTH = 5, 3, 40, 32
pytestmark = pytest.mark.filterwarnings("ignore:accelerate cannot swap")


@pytest.fixture(autouse=True)
def _on_cpu():
    with on_cpu():
        yield


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [(rng.standard_normal(shape) / 6).astype("f") for shape in shapes]


def products_in_loops(fn, *args):
    """How many each `scan` has."""

    def count(jaxpr):
        inner = (body for e in jaxpr.eqns for body in _compat.inner_jaxprs(e))
        own = [
            e
            for e in jaxpr.eqns
            if "dot_general" in str(e.primitive) or "dense" in str(e.primitive)
        ]
        return len(own) + sum(map(count, inner))

    def loops(jaxpr):
        for equation in jaxpr.eqns:
            for body in _compat.inner_jaxprs(equation):
                yield from [count(body)] if equation.primitive.name == "scan" else loops(body)

    jaxpr = _compat.open_jaxpr(jax.make_jaxpr(fn)(*args))
    return list(loops(partial_eval.dce_jaxpr(jaxpr, True)[0]))


def flax_cell(cell):
    model, (x,) = nn.RNN(cell(WIDTH)), arrays((ROWS, STEPS, INPUTS))
    return model.apply, jax.eval_shape(model.init, jax.random.key(0), x), x


def equinox_cell(kind):
    def run(cell, xs):
        def step(state, x):
            state = cell(x, state)
            return state, jax.tree.leaves(state)[0]

        zeros = jnp.zeros(WIDTH)
        return lax.scan(step, (zeros, zeros) if kind is eqx.nn.LSTMCell else zeros, xs)[1]

    cell = eqx.filter_eval_shape(kind, INPUTS, WIDTH, key=jax.random.key(0))
    return jax.vmap(run, (None, 0)), cell, *arrays((ROWS, STEPS, INPUTS))


def haiku_cell(kind):
    @hk.without_apply_rng
    @hk.transform
    def model(x):
        cell = kind(WIDTH)
        return hk.dynamic_unroll(cell, x, cell.initial_state(ROWS))[0]

    (x,) = arrays((STEPS, ROWS, INPUTS))
    return model.apply, jax.eval_shape(model.init, jax.random.key(0), x), x


# With the products that must stay in the forward loop and in the backward one.
CELLS = {
    "Flax's LSTM": (partial(flax_cell, nn.LSTMCell), 1),
    "Flax's optimised LSTM": (partial(flax_cell, nn.OptimizedLSTMCell), 1),
    "Flax's GRU": (partial(flax_cell, nn.GRUCell), 1),
    "Equinox's LSTM": (partial(equinox_cell, eqx.nn.LSTMCell), 1),
    "Equinox's GRU": (partial(equinox_cell, eqx.nn.GRUCell), 1),
    "Haiku's LSTM": (partial(haiku_cell, hk.LSTM), 1),
    "Haiku's GRU": (partial(haiku_cell, hk.GRU), 2),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("is_outside", [True, False])
@pytest.mark.parametrize("name", CELLS)
def test_a_library_s_cell_keeps_only_its_recurrent_products(name, is_outside):
    build, count = CELLS[name]
    model, shapes, x = build()
    leaves, tree = jax.tree.flatten(shapes)
    params = tree.unflatten(arrays(*(leaf.shape for leaf in leaves)))
    slopes = partial(gradient, argnums=(0, 1))
    plain, fast = (
        slopes(model),
        slopes(accelerate(model)) if is_outside else accelerate(slopes(model)),
    )
    assert products_in_loops(fast, params, x) == [count, count]
    assert_close(quick_jit(fast)(params, x), quick_jit(plain)(params, x), 2e-5)
    assert temporary_bytes(fast, params, x) <= 2 * temporary_bytes(plain, params, x)


def gated(w, u, v, out, h, xs, **options):
    def step(h, x):
        h = jnp.sin(x @ w + h @ u) * jnp.cos(h @ v)
        return h, h @ out

    h, ys = lax.scan(step, h, xs, **options)
    return ys + h[None]


SQUARE, STATE = (WIDTH, WIDTH), (ROWS, WIDTH)
GATED = arrays((INPUTS, WIDTH), SQUARE, SQUARE, SQUARE, STATE, (STEPS, ROWS, INPUTS))
ALL = tuple(range(len(GATED)))


@pytest.mark.parametrize("options", [{}, {"reverse": True, "unroll": 2}], ids=str)
def test_inputs_come_before_outputs_after_and_siblings_together(options):
    fn = partial(gated, **options)
    assert products_in_loops(fn, *GATED) == [4]
    assert products_in_loops(accelerate(fn), *GATED) == [1]
    assert products_in_loops(accelerate(fn, skip="loop"), *GATED) == [4]
    with strict_promotion():
        assert_same_with_gradients(fn, *GATED)


def test_a_backward_loop_is_given_no_stack_that_others_imply():
    def fn(u, h):
        def step(h, _):
            return jax.nn.sigmoid(h @ u) * jnp.tanh(h), None

        return lax.scan(step, h, length=200)[0]

    def stacks(fn):
        jaxpr = partial_eval.dce_jaxpr(_compat.open_jaxpr(jax.make_jaxpr(fn)(*args)), True)[0]
        first = next(e for e in jaxpr.eqns if e.primitive.name in ("scan", "jaxact_recurrence"))
        return sum(y.aval.shape == (200, *STATE) for y in first.outvars)

    args = arrays(SQUARE, STATE)
    assert (stacks(gradient(fn)), stacks(accelerate(gradient(fn)))) == (5, 3)
    assert_same(gradient(fn), *args)


def chained(u, v, b, xs):
    """Sums that are read in several ways, and that are the data of another product."""

    def step(carry, x):
        h, c = carry
        early, first = x @ v, h @ u
        second = (first + early + b) @ v + first
        left, right = jnp.split(second + x, 2, axis=1)
        return (jnp.sin(jnp.c_[right, left] + c) * early, first + 1), (second, early, h)

    return sum(y.sum(0) for y in lax.scan(step, (xs[0], xs[1]), xs)[1])


@pytest.mark.parametrize("argnums", [0, 1, 2, 3, (0, 1, 2, 3)], ids=str)
def test_every_path_from_a_weight_counts_once(argnums):
    with jax.enable_x64(True):
        args = map(np.float64, arrays(SQUARE, SQUARE, (1, WIDTH), (STEPS, *STATE)))
        assert_same(chained, *args, outside=partial(gradient, argnums=argnums), tolerance=1e-11)


def over_examples(fn):
    return lambda *a: jax.vmap(lambda xs: fn(*a[:-1], xs))(jnp.stack([a[-1], -a[-1]]))


def over_weights(fn):
    return lambda w, u, *rest: jax.vmap(lambda u: fn(w, u, *rest))(jnp.stack([u, -u]))


def in_a_loop(fn):
    return lambda *a: lax.map(lambda xs: fn(*a[:-1], xs), jnp.stack([a[-1], -a[-1]]))


def forward(fn):
    return lambda *a: jax.jvp(fn, a, a)[1]


def backward(fn):
    return lambda *a: sum(g.sum() for g in gradient(fn, ALL)(*a))


TRANSFORMATIONS = {
    "jvp": forward,
    "jvp of jvp": lambda fn: forward(forward(fn)),
    "jvp of grad": lambda fn: forward(backward(fn)),
    "grad of grad": lambda fn: gradient(backward(fn), ALL),
    "grad of jvp": lambda fn: gradient(forward(fn), ALL),
    "grad by one": partial(gradient, argnums=1),
    "grad by the data": partial(gradient, argnums=(4, 5)),
    "grad of jit": lambda fn: gradient(jax.jit(fn), ALL),
    "grad of checkpoint": lambda fn: gradient(jax.checkpoint(fn), ALL),
    "grad of vmap": lambda fn: gradient(over_examples(fn), ALL),
    "grad of vmap over weights": lambda fn: gradient(over_weights(fn), ALL),
    "vmap of grad": lambda fn: over_examples(gradient(fn, ALL)),
    "grad of scan": lambda fn: gradient(in_a_loop(fn), ALL),
    "second grad of scan": lambda fn: gradient(backward(in_a_loop(fn)), ALL),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_under_transformations(name):
    with jax.enable_x64(True):
        args = [x.astype(np.float64) for x in GATED]
        assert_same(gated, *args, outside=TRANSFORMATIONS[name], tolerance=1e-11)


@pytest.mark.parametrize("name", ["grad of jit", "grad of vmap", "vmap of grad"])
def test_a_gradient_from_outside_leaves_the_weights_until_last(name):
    assert products_in_loops(TRANSFORMATIONS[name](accelerate(gated)), *GATED) == [1, 1]


def test_a_linear_loop_can_be_transposed():
    def transposed(fn):
        return lambda u, xs: jax.linear_transpose(partial(fn, u), xs)(xs)

    def fn(u, xs):
        return lax.scan(lambda h, x: (h @ u + x @ u,) * 2, jnp.zeros(STATE), xs)[1]

    assert_same(fn, *arrays(SQUARE, (STEPS, *STATE)), outside=transposed)


def test_a_result_without_a_tangent_stays_so():
    def fn(u, h):
        def step(carry, _):
            h, time, key = carry
            key, own = jax.random.split(key)
            noise = jax.random.normal(own, STATE)
            return (jnp.sin(h @ u) + noise, time + lax.stop_gradient(h).sum(), key), 7

        (h, time, _), sevens = lax.scan(step, (h, 0.0, jax.random.key(0)), length=STEPS)
        return h * jax.pure_callback(np.sin, struct(), time) * sevens.sum()

    args = arrays(SQUARE, STATE)
    assert_same(fn, *args, outside=gradient, tolerance=1e-4)
    assert_same(fn, *args, outside=forward)


def summing(term, *, shows=lambda total, product: ()):
    def fn(total, xs, ys):
        def step(total, pair):
            product = pair[0].T @ pair[1]
            return term(total, product), shows(total, product)

        return lax.scan(step, total, (xs, ys))

    return fn


@pytest.mark.parametrize(
    "fn, stays",
    [
        (summing(lambda total, p: total + p), 0),
        (summing(lambda total, p: p.T + total + (-p + p[::1].reshape(SQUARE))), 0),
        (summing(lambda total, p: total + (p + 1)), 1),
        (summing(lambda total, p: total + p + 1), 1),
        (summing(lambda total, p: total + p * p), 1),
        (summing(lambda total, p: 0.5 * total + p), 1),
        (summing(lambda total, p: total + total + p), 1),
        (summing(lambda total, p: p - total), 1),
        (summing(lambda total, p: total + p, shows=lambda total, p: total), 1),
        (summing(lambda total, p: total + p, shows=lambda total, p: p.max()), 1),
    ],
)
def test_only_a_plain_sum_of_products_comes_afterwards(fn, stays):
    args = arrays(SQUARE, (STEPS, *STATE), (STEPS, *STATE))
    assert sum(products_in_loops(accelerate(fn), *args)) == stays
    assert_same(fn, *args)


@pytest.mark.parametrize("finish", [jnp.multiply, jnp.add, lambda y, _: 2 * y, lambda y, _: y])
def test_a_sum_of_results_that_come_afterwards_too(finish):
    def fn(u, v, xs):
        def step(carry, x):
            h, products, total = carry
            y = finish(h @ v, x)
            return (jnp.sin(h @ u + x), products + h.T @ h, total + y), y

        return lax.scan(step, (xs[0], u, xs[1]), xs)

    args = arrays(SQUARE, SQUARE, (STEPS, *STATE))
    assert products_in_loops(accelerate(fn), *args) == [1]
    assert_same(fn, *args)


@pytest.mark.parametrize(
    "narrow",
    [lambda y, x: jnp.einsum("bij,bj->bi", y, x), lambda y, _: y.mean(1), lambda y, _: y[:, 0]],
)
def test_a_wide_product_that_jax_does_not_keep_is_not_stacked(narrow):
    def fn(w, xs):
        def step(h, x):
            return jnp.tanh(narrow((h @ w).reshape(-1, *SQUARE), x)), None

        return lax.scan(step, xs[0], xs)[0]

    args = struct(WIDTH, WIDTH**2), struct(200, 16, WIDTH)
    assert temporary_bytes(gradient(accelerate(fn)), *args) <= 2 * temporary_bytes(
        gradient(fn), *args
    )


def test_long_loops_without_stacks_get_none():
    """As in generation, and in gradients that are summed over many batches."""

    def sample(u, v, h):
        def step(carry, _):
            h, total = carry
            return (jnp.sin(h @ u) * (h @ v), total + h.T @ jnp.sin(h)), None

        return lax.scan(step, (h, jnp.zeros_like(u)), length=10_000)[0]

    args = struct(256, 256), struct(256, 256), struct(8, 256)
    assert products_in_loops(accelerate(sample), *args) == [3]
    for outside in (lambda fn: fn, forward):
        ours, theirs = (temporary_bytes(outside(fn), *args) for fn in (accelerate(sample), sample))
        assert ours <= 2 * theirs


def test_narrow_weights_are_not_widened_before_the_loop():
    def fn(u, h):
        return lax.scan(lambda h, _: (jnp.sin(h @ u.astype(h.dtype)), h), h, length=STEPS)[1]

    args = struct(1024, 1024, dtype=np.int8), struct(2, 1024)
    assert temporary_bytes(gradient(accelerate(fn), 1), *args) < 2**20


@pytest.mark.parametrize("dtype, tolerance", [(jnp.bfloat16, 2**-4), (np.float64, 1e-12)])
def test_other_float_types(dtype, tolerance):
    with jax.enable_x64(dtype == np.float64):
        args = [x.astype(dtype) for x in GATED]
        assert_same_with_gradients(gated, *args, tolerance=tolerance)


def test_a_loop_with_effects_is_left():
    seen = []

    def fn(u, xs):
        def step(h, x):
            jax.debug.callback(seen.append, h[0, 0], ordered=True)
            return x @ u + h, None

        return lax.scan(step, xs[0], xs)[0]

    args = arrays(SQUARE, (STEPS, *STATE))
    assert products_in_loops(accelerate(fn), *args) == [1]
    jax.block_until_ready(quick_jit(accelerate(fn))(*args))
    assert len(seen) == STEPS
