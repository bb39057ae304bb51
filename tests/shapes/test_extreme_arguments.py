"""Absurd integer arguments get a right result or a clear error, in little memory."""

from functools import partial

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_close,
    distinct_lowerings,
    lowered_as,
    on_platform_of,
    quick_jit,
    run,
)
from jax import lax
from operators import values

import jaxact
from jaxact import ShapeError

X = np.float32(values((1, 8, 4)))
KERNEL = np.float32(values((3, 2, 4), 1))
grouped = partial(jaxact.conv, kernel=KERNEL, groups=2)
transposed = partial(jaxact.conv_transpose, kernel=KERNEL, groups=2)


def with_gradient(fn):
    def both(x):
        y, pullback = jax.vjp(fn, x)
        return y, *pullback(jnp.ones_like(y))

    return both


@pytest.mark.parametrize(
    "fn, blamed",
    [
        (partial(jaxact.adaptive_avg_pool, output_size=(10**8,)), "Check output_size"),
        (partial(jaxact.adaptive_max_pool, output_size=(10**8,)), "Check output_size"),
        (partial(jaxact.max_pool, window=(2,), padding=2**57), "Check window, padding"),
        (partial(jaxact.sum_pool, window=(10**6,), padding=10**6, stride=1), "nearly all"),
        (partial(jaxact.avg_pool, window=(2**70,), padding="SAME"), "too large"),
        (partial(grouped, padding=2**57), "Check padding and dilation"),
        (partial(grouped, padding=10**8, padding_mode="reflect"), "Check padding"),
        (partial(transposed, stride=10**8), "Check stride"),
        (partial(transposed, dilation=2**33), "Check stride, dilation"),
        (partial(jaxact.mx.Pooling, kernel=2, pad=10**9), "Check window, padding"),
    ],
)
def test_too_much_is_refused_while_tracing(fn, blamed):
    with pytest.raises(ShapeError, match=blamed):
        jax.eval_shape(fn, X)


def center_tap(x):
    return jaxact.conv(x, KERNEL[1:2], groups=2)


@pytest.mark.parametrize(
    "fn, equivalent",
    [
        (
            partial(jaxact.max_pool, window=(10**9,), stride=1, padding="SAME"),
            lambda x: jnp.broadcast_to(x.max(1, keepdims=True), x.shape),
        ),
        (
            lambda x: 10**9 * jaxact.avg_pool(x, (10**9,), padding="SAME"),
            lambda x: x.sum(1, keepdims=True),
        ),
        (
            partial(jaxact.lp_pool, window=(3,), dilation=2**33, stride=1, padding="SAME"),
            jnp.abs,
        ),
        (partial(grouped, dilation=2**33, padding="SAME"), center_tap),
        (lambda x: jaxact.conv(x, KERNEL[1:2], groups=2, dilation=2**70), center_tap),
        (lambda x: transposed(x[:, :1], stride=2**40), lambda x: transposed(x[:, :1])),
        (
            lambda x: jaxact.conv_transpose(x[:, :1, None], KERNEL[None], stride=10**5, groups=2),
            lambda x: transposed(x[:, :1])[:, None],
        ),
        (partial(jaxact.lrn, size=10**12, alpha=10**12), partial(jaxact.lrn, size=9, alpha=9)),
    ],
)
def test_what_reads_only_padding_costs_nothing(fn, equivalent):
    program, want = with_gradient(fn), quick_jit(with_gradient(equivalent))(X)
    for lowering in distinct_lowerings(program, X):
        with on_platform_of(lowering):
            compiled = quick_jit(lowered_as(lowering, program)).lower(X).compile()
            assert compiled.memory_analysis().temp_size_in_bytes < 2**16, lowering
            assert_close(compiled(X), want, context=lowering)


@pytest.mark.parametrize("size, padding", [(8, (10**6, 3)), (2, (5, 9)), (1, (4, 4)), (3, (0, 7))])
@pytest.mark.parametrize("mode, name", [("reflect", "reflect"), ("circular", "wrap")])
def test_padding_may_copy_the_input_many_times(size, padding, mode, name):
    identity = np.eye(4, dtype=np.float32)[None]
    conv = partial(jaxact.conv, kernel=identity, padding=[padding], padding_mode=mode)
    sources = np.pad(np.arange(size), padding, name)
    want = X[:, sources], np.bincount(sources)[None, :, None] * np.ones(4)
    assert_close(run("native", with_gradient(conv), X[:, :size]), want, 0)


def test_accelerate_leaves_to_jax_what_is_over_the_limits():
    def pool(x):
        return lax.reduce_window(
            x, 0.0, lax.add, (1, 2, 1), (1, 10**8, 1), [(0, 0), (0, 10**9), (0, 0)]
        )

    assert not jaxact.explain(jaxact.accelerate(pool), X)
    assert jax.eval_shape(jaxact.accelerate(pool), X).shape == (1, 11, 4)


sizes = st.sampled_from([1, 2, 3, 9, 10**3, 10**5, 10**9, 2**31, 2**32 + 1, 2**57, 2**63, 10**30])
placements = st.fixed_dictionaries(
    {},
    optional={
        "stride": sizes,
        "dilation": sizes,
        "padding": st.one_of(st.just("SAME"), sizes, st.tuples(st.tuples(sizes, sizes))),
    },
)
pools = st.sampled_from([jaxact.max_pool, jaxact.avg_pool, jaxact.sum_pool, jaxact.lp_pool])


@st.composite
def extreme_calls(draw):
    options = draw(placements)
    return draw(
        st.sampled_from(
            [
                partial(
                    draw(pools), window=(draw(sizes),), ceil_mode=draw(st.booleans()), **options
                ),
                partial(
                    grouped, padding_mode=draw(st.sampled_from(["zeros", "reflect"])), **options
                ),
                partial(transposed, **options),
                partial(jaxact.adaptive_avg_pool, output_size=(draw(sizes),)),
                partial(jaxact.lrn, size=draw(sizes)),
            ]
        )
    )


@pytest.mark.thorough
@hypothesis.settings(max_examples=80)
@hypothesis.given(extreme_calls())
def test_extreme_integers_are_refused_clearly_or_agree_on_every_lowering(fn):
    try:
        y = jax.eval_shape(fn, X)
    except ShapeError as error:
        assert str(error).startswith(fn.func.__name__)
        return
    assert y.size <= 4 * 2**22
    got, *others = (run(name, with_gradient(fn), X) for name in ("portable", "native", "gpu"))
    assert_close(others, [got] * 2, 1e-5)
