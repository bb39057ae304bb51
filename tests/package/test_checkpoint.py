"""`jax.checkpoint`'s policies see jaxact's products, called directly or through `accelerate`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import flags
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from operators import values

import jaxact
from jaxact import accelerate, explain

X, KERNEL = (values(shape).astype(np.float32) / 4 for shape in [(2, 8, 8, 4), (3, 3, 1, 4)])


def depthwise(x, kernel=KERNEL):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers, 4)


POLICIES = jax.checkpoint_policies


def saved(fn, policy, *args, wrap=lambda fn: fn):
    """The shapes that the backward pass keeps, besides those of the arguments."""
    _, pullback = jax.eval_shape(partial(jax.vjp, wrap(jax.checkpoint(fn, policy=policy))), *args)
    return {x.shape for x in jax.tree.leaves(pullback)} - {x.shape for x in args}


@pytest.mark.parametrize(
    "policy",
    [POLICIES.dots_saveable, POLICIES.dots_with_no_batch_dims_saveable, None],
    ids=["dots", "unbatched", "none"],
)
def test_checkpoint_policies_see_the_products(policy):
    def stock(x, kernel, matrix):
        return jnp.sin(jax.nn.relu(jax.nn.relu(depthwise(x, kernel))[:1] @ matrix))

    def ours(x, kernel, matrix):
        x = jaxact.conv(x, kernel, padding="SAME", groups=4, activation="relu")
        return jnp.sin(jaxact.dense(x[:1], matrix, activation="relu"))

    def padded(fn):  # So that no product has an argument's shape.
        return lambda x, *weights: fn(jnp.concatenate([x, x]), *weights)

    args = X, KERNEL, np.ones((4, 5), np.float32)
    wanted = saved(padded(stock), policy, *args)
    assert bool(wanted) == (policy is not None)
    assert saved(padded(ours), jaxact.checkpoint_policy(policy), *args) == wanted
    assert saved(padded(stock), policy, *args, wrap=accelerate) == wanted


def test_under_jax_remat3_what_a_policy_saves_stays_jax_s():
    def layer(x):
        return jnp.sin(jnp.tanh(depthwise(x) @ KERNEL.reshape(4, 9)))

    with flags("jax_remat3"):
        policy = POLICIES.dots_with_no_batch_dims_saveable
        explanation = explain(accelerate(jax.checkpoint(layer, policy=policy)), X)
    assert [record.operator for record in explanation] == ["jaxact_conv", "jaxact_tanh"]
    assert [left.operator for left in explanation.left] == ["dot_general"]


def test_attention_counts_as_a_product_with_batch_axes():
    def attend(x):
        return jnp.sin(jaxact.dot_product_attention(x, x, x[..., :3]))

    policies = POLICIES.dots_saveable, POLICIES.dots_with_no_batch_dims_saveable
    kept, recomputed = (saved(attend, jaxact.checkpoint_policy(p), X) for p in policies)
    assert (2, 8, 8, 3) in kept and not recomputed


def test_a_policy_still_sees_names():
    def named(x):
        return jnp.sin(checkpoint_name(jaxact.tanh(x[0]), "kept"))

    policy = jaxact.checkpoint_policy(POLICIES.save_only_these_names("kept"))
    assert saved(named, policy, X) == {X.shape[1:]}
    with pytest.raises(TypeError, match="must be callable"):
        jaxact.checkpoint_policy("dots_saveable")
