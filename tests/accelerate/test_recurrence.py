"""One kernel runs all steps of a `scan` whose rows never meet, and gives what the `scan` gave."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, on_cpu, quick_jit, temporary_bytes
from jax import lax
from jax.experimental import checkify
from plain_jax import assert_same, gradient, struct
from test_loops import CELLS, TRANSFORMATIONS, arrays

import jaxact
from jaxact import _compat, accelerate
from jaxact.lowering._native import machine
from jaxact.lowering._recurrence import native
from jaxact.lowering._recurrence.program import Instruction, Matrix, Opcode, Program

# As many rows as columns, so that no shape tells them apart.
STEPS, WIDTH = 5, 36
SQUARE = WIDTH, WIDTH
ARGS = arrays(SQUARE, (WIDTH,), (STEPS, *SQUARE))
ALL = 0, 1, 2
pytestmark = pytest.mark.filterwarnings("ignore:accelerate cannot swap")


@pytest.fixture(autouse=True)
def _on_cpu():
    with on_cpu():
        yield


def loops(fn, *args):
    """How many run as the kernel, and how many are left to XLA."""
    text = jax.jit(fn).lower(*args).as_text()
    return text.count("custom_call @jaxact_recurrence("), text.count("stablehlo.while")


def scanning(cell, **options):
    """`cell` takes a step's product, the bias, the state and the input."""

    def fn(u, b, xs):
        def step(h, x):
            h = cell(h @ u, b[None], h, x)
            return h, h

        return lax.scan(step, xs[0], xs, **options)[1]

    return fn


def gated(z, b, h, x):
    keep = jax.nn.sigmoid(z + x)
    return keep * h + (1 - keep) * jnp.tanh(z * x + b)


def with_gradients(fn):
    """The programs for both places of `grad`, and plain JAX's."""
    slopes = partial(gradient, argnums=ALL)
    return slopes(accelerate(fn)), accelerate(slopes(fn)), slopes(fn)


@pytest.mark.many_cases
@pytest.mark.parametrize("name", CELLS)
def test_a_library_s_cell_trains_with_two_calls(name):
    model, *args = CELLS[name][0]()
    assert loops(accelerate(model), *args) == (1, 0)
    assert loops(gradient(accelerate(model)), *args) == (2, 0)
    assert loops(accelerate(gradient(model)), *args) == (2, 0)


TAKEN = {
    "gates": gated,
    "slices": lambda z, b, h, x: jnp.c_[z[:, 5:] * x[:, :-5], jnp.tanh(h[:, 10:15])],
    "a column for all": lambda z, b, h, x: z * x[:, 3:4] - h[:, :1],
    "padding": lambda z, b, h, x: jnp.pad(z[:, 2:-3], [(0, 0), (4, 1)], constant_values=0.5) + x,
    "relu": lambda z, b, h, x: jax.nn.relu(z + x + b),
    "gelu": lambda z, b, h, x: jax.nn.gelu(z) + jax.nn.silu(x),
    "a mask": lambda z, b, h, x: jnp.where((x > 0) & ~(h >= z) | (x[:, :1] == 0), z + b, -h),
    "a quotient": lambda z, b, h, x: z / (2 + x**2 + jnp.square(h)),
    "limits": lambda z, b, h, x: jnp.minimum(jnp.maximum(z, x), 0.25),
    "a peephole": lambda z, b, h, x: jnp.tanh(z + b * h + x),
    "transpositions": lambda z, b, h, x: jnp.tanh(z.T + x).T[:, None, :].reshape(SQUARE),
    "a bias for each row": lambda z, b, h, x: jnp.tanh(z + b.T),
    "a checkpoint": jax.checkpoint(gated, prevent_cse=False),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", TAKEN)
def test_steps_that_the_kernel_takes(name):
    fn = scanning(TAKEN[name], reverse=len(name) % 2 == 0)
    assert loops(accelerate(fn), *ARGS) == (1, 0)
    assert_same(fn, *ARGS)
    *ours, theirs = (quick_jit(each)(*ARGS) for each in with_gradients(fn))
    for got in ours:
        assert_close(got, theirs, 2e-5)


LEFT = {
    "a transposition": lambda z, b, h, x: z + h.T,
    "a mean over the rows": lambda z, b, h, x: z - z.mean(0, keepdims=True),
    "a mean along the rows": lambda z, b, h, x: z - z.mean(1, keepdims=True),
    "one row for all": lambda z, b, h, x: z + h[:1],
    "a column as a row": lambda z, b, h, x: z + h[:, 0][None],
    "swapped halves": lambda z, b, h, x: jnp.concatenate(jnp.split(z, 2)[::-1]),
    "shifted rows": lambda z, b, h, x: lax.pad(z, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "every other column": lambda z, b, h, x: jnp.tile(lax.slice(z, (0, 0), SQUARE, (1, 2)), 2),
    "a reshape": lambda z, b, h, x: lax.reshape(z, SQUARE, (1, 0)) + h,
    "a product of two states": lambda z, b, h, x: z @ h,
    "half precision": lambda z, b, h, x: z.astype(jnp.bfloat16).astype(z.dtype),
    "rounding": lambda z, b, h, x: lax.reduce_precision(z, 8, 0),
    "a sine": lambda z, b, h, x: jnp.sin(z),
    "a slope of its own": lambda z, b, h, x: jaxact.leaky_relu(z, 0.5),
}


@pytest.mark.parametrize("name", LEFT)
def test_steps_that_it_leaves(name):
    fn = scanning(LEFT[name])
    assert loops(accelerate(fn), *ARGS) == (0, 1)
    assert_same(fn, *ARGS, tolerance=2**-7 if name == "half precision" else 2e-5)


def test_a_product_along_the_rows_is_left():
    def fn(u, b, xs):
        return lax.scan(lambda h, x: (u @ (h @ u) + x, None), xs[0], xs)[0]

    assert loops(accelerate(fn), *ARGS) == (0, 1)


def test_carries_that_swap_stay_or_have_no_rows():
    def fn(u, b, xs):
        def step(carry, pair):
            first, second, same, time, is_over, _ = carry
            x, dt = pair
            new = jnp.where(is_over[:, None], same, first @ u * time + x)
            carry = new, first, same, time + dt, is_over | (new[:, 0] > 0.2), 3.0
            return carry, (second, time, is_over, dt, b, new.T)

        first = xs[0], xs[1], xs[2], 0.5, jnp.zeros(WIDTH, bool), 0.0
        return lax.scan(step, first, (xs, xs[:, 0, 0]))

    assert loops(accelerate(fn), *ARGS) == (1, 0)
    got, want = (quick_jit(each)(*ARGS) for each in (accelerate(fn), fn))
    assert list(map(jax.typeof, jax.tree.leaves(got))) == list(
        map(jax.typeof, jax.tree.leaves(want))
    )
    chex.assert_trees_all_close(got, want, atol=1e-6)


@pytest.mark.parametrize(
    "total, is_taken",
    [
        (lambda total, h: total + h.sum(0), True),
        (lambda total, h: total + total + -h.sum(0), True),
        (lambda total, h: total + h.sum(0) + 1, False),
        (lambda total, h: total * h.sum(0), False),
    ],
)
def test_a_carried_sum_over_the_rows(total, is_taken):
    def fn(u, b, xs):
        def step(carry, x):
            return (jnp.tanh(carry[0] @ u + x), total(carry[1], carry[0])), None

        return lax.scan(step, (xs[0], b), xs)[0]

    assert loops(accelerate(fn), *ARGS) == (is_taken, not is_taken)
    assert_same(fn, *ARGS)


def test_nan_and_infinity_stay_in_their_rows():
    u, b, xs = ARGS
    xs = jnp.array(xs).at[2, 3, 4].set(np.nan).at[1, 7, 0].set(np.inf)
    for cell in gated, TAKEN["limits"], TAKEN["a mask"]:
        got, want = (quick_jit(f)(u, b, xs) for f in (accelerate(scanning(cell)), scanning(cell)))
        np.testing.assert_allclose(got, want, atol=1e-5)


def with_six(u, v, w, b, h, xs):
    """It has the arguments that test_loops.py's transformations expect."""

    def step(h, x):
        return (gated(h @ v, b, h, x @ u) @ w,) * 2

    return lax.scan(step, h, xs)[1]


SIX = arrays(SQUARE, SQUARE, SQUARE, (1, WIDTH), (3, WIDTH), (STEPS, 3, WIDTH))


@pytest.mark.many_cases
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_under_transformations(name):
    assert_same(with_six, *SIX, outside=TRANSFORMATIONS[name], tolerance=1e-4)


def one_example(u, b, xs):
    def step(carry, x):
        h, time = carry
        return (gated(u @ h, b, h, x), time + 1), (h, time)

    return lax.scan(step, (jnp.zeros(WIDTH), 0.0), xs)[1]


def test_a_vmap_outside_gives_the_rows():
    def mapped(fn):
        return jax.vmap(fn, (None, None, 1), (0, None))

    def trained(fn):
        return gradient(lambda *args: mapped(fn)(*args)[0], ALL)

    assert loops(mapped(accelerate(one_example)), *ARGS) == (1, 0)
    assert loops(trained(accelerate(one_example)), *ARGS) == (2, 0)
    assert_same(one_example, *ARGS, outside=mapped)
    assert_same(one_example, *ARGS, outside=trained)


def test_a_loop_with_its_own_tangents_can_be_transposed():
    def fn(u, xs, directions):
        y, slope = jax.jvp(partial(scanning(gated), u, u[0]), (xs,), (directions,))
        return y * slope

    def transposed(fn):
        return lambda u, xs: jax.linear_transpose(partial(fn, u, xs), xs)(xs)

    u, _, xs = ARGS
    assert loops(accelerate(fn), u, xs, xs) == (1, 0)
    assert_same(fn, u, xs, outside=transposed)


def test_a_result_without_a_tangent_stays_so():
    def fn(u, b, xs):
        def step(h, x):
            return jnp.tanh(h @ u + x), lax.stop_gradient(h)

        h, ys = lax.scan(step, xs[0], xs)
        return h * jax.pure_callback(np.sin, struct(), ys.sum())

    assert_same(fn, *ARGS, outside=lambda fn: lambda *a: jax.jvp(fn, a, a))
    assert_same(fn, *ARGS, outside=gradient)


def test_a_stack_that_nothing_reads_is_not_written():
    def both(u, h):
        return lax.scan(lambda h, _: (jnp.tanh(h @ u), h), h, length=1000)

    def last(wrap):
        return lambda *args: wrap(both)(*args)[0]

    args = struct(*SQUARE), struct(*SQUARE)
    assert loops(last(accelerate), *args) == (1, 0)
    assert temporary_bytes(last(accelerate), *args) < 2**16
    plain = temporary_bytes(gradient(last(lambda fn: fn)), *args)
    assert temporary_bytes(gradient(last(accelerate)), *args) <= 2 * plain


def test_weights_that_outweigh_the_stacks_are_read_in_place():
    def fn(u, h, axes="ij"):
        return lax.scan(
            lambda h, _: (jnp.tanh(jnp.einsum(f"bi,{axes}", h, u)), None), h, length=STEPS
        )[0]

    u, h = arrays((528, 528), (4 * machine.cores(), 528))
    assert loops(accelerate(fn), u, h) == (1, 0)
    assert temporary_bytes(accelerate(fn), u, h) < u.nbytes / 2
    assert_same(fn, u / 4, h)
    assert loops(accelerate(partial(fn, axes="ji")), u, h) == (0, 1)


def test_a_row_s_result_depends_on_no_other_row_and_on_no_thread(monkeypatch):
    u, b, xs = arrays((300, 300), (300,), (STEPS, 53, 300))

    def run(xs, cores):
        monkeypatch.setattr(machine, "cores", lambda: cores)
        jax.clear_caches()
        return quick_jit(accelerate(scanning(gated)))(u, b, xs)

    whole = run(xs, 1)
    np.testing.assert_array_equal(run(xs, 7), whole)
    np.testing.assert_array_equal(run(xs[:, 40:45], 2), whole[:, 40:45])


def test_outside_jit_a_second_call_compiles_nothing(caplog):
    u, b, xs = map(jnp.asarray, ARGS)

    def step(h, x):
        return gated(h @ u, b, h, x), h

    fast = accelerate(lambda xs: lax.scan(step, xs[0], xs)[1].sum())
    for fn in fast, jax.grad(fast):
        fn(xs)
        with jax.log_compiles():
            fn(xs)
        assert "Compiling" not in caplog.text


def test_the_scan_remains_where_the_kernel_may_not_run():
    fn = scanning(gated)
    for options in {"skip": "loop"}, {"skip": "dense"}, {"skip": "activation"}, {"only": "loop"}:
        assert loops(accelerate(fn, **options), *ARGS) == (0, 1)

    def partly_portable(*arrays):
        with jaxact.implementation("portable"):
            return gated(*arrays)

    assert loops(accelerate(scanning(partly_portable)), *ARGS) == (0, 1)
    with jaxact.implementation("xla"):
        assert loops(with_gradients(fn)[0], *ARGS) == (0, 2)
    outside, _, plain = with_gradients(fn)
    exported = jax.export.export(jax.jit(outside))(*ARGS)
    assert "jaxact_recurrence(" not in exported.mlir_module()
    assert_close(quick_jit(exported.call)(*ARGS), quick_jit(plain)(*ARGS), 2e-5)


def test_explain_names_the_kernel_and_a_second_wrapper_changes_nothing():
    fast = accelerate(scanning(gated))
    for fn in fast, accelerate(fast):
        explanation = jaxact.explain(fn, *ARGS)
        assert [record.form for record in explanation] == ["recurrence_kernel"]
        assert not any("does not enter" in left.reason for left in explanation.left)


def test_only_what_reads_an_argument_depends_on_it():
    jaxpr = _compat.open_jaxpr(jax.make_jaxpr(lambda a, b: (a + b, -b, 1))(0.0, 0.0))
    assert _compat.dependent_results(jaxpr, [True, False]) == [True, False, False]


LOAD = Instruction(Opcode.LOAD, 0, (), (0, 0, 0, 4, 1))


@pytest.mark.parametrize(
    "instruction, message",
    [
        (LOAD._replace(numbers=(0, 1, 0, 4, 1)), "beyond an array"),
        (LOAD._replace(numbers=(0, 0, 1, 4, 1)), "beyond an array"),
        (LOAD._replace(numbers=(1, 0, 0, 4, 1)), "does not have"),
        (LOAD._replace(target=2), "does not have"),
        (Instruction(Opcode.STORE, None, (1,), (0, 0, 0, 4, 1)), "beyond an array"),
        (Instruction(Opcode.COPY, 0, (1,), (1, 0, 4, 1)), "beyond a register"),
        (Instruction(Opcode.ADD, 0, (0, 1)), "registers differ"),
        (Instruction(Opcode.PRODUCT, 1, (0,), (0,)), "does not match"),
        (Instruction(Opcode.VALUE, 0, (0,), (1,)), "no such activation"),
        (Instruction(99, 0), "no such operation"),
    ],
)
def test_the_kernel_refuses_a_damaged_program(instruction, message):
    program = Program(3, False, 2, [4, 5], [Matrix(0, 4, 2, False)], [], [instruction], [])
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: native.run(program, [x], [struct(2, 4)]), struct(2, 4))


def test_checkify_looks_inside_the_loop():
    fn, (u, b, xs) = accelerate(scanning(lambda z, b, h, x: jnp.tanh(z / x))), ARGS
    checked = jax.jit(checkify.checkify(fn, checkify.float_checks))
    assert loops(fn, *ARGS) == (1, 0)
    assert checked(*ARGS)[0].get() is None
    assert "division by zero" in checked(u, b, jnp.asarray(xs).at[2, 0, 0].set(0))[0].get()
