"""`accelerate` draws the very random numbers that JAX does, in one pass."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import on_cpu, quick_jit, strict_promotion, temporary_bytes
from jax import lax, random
from jax.sharding import AxisType, PartitionSpec as P

from jaxact import accelerate

SEED = 0xFEDCBA98 // 2


@pytest.fixture(autouse=True)
def _on_cpu():
    with on_cpu():
        yield


def is_swapped(fn, *args, **options):
    text = str(jax.make_jaxpr(accelerate(fn, **options))(*args))
    return not any(f"random_{name}" in text for name in ("bits", "split", "fold_in"))


def assert_same_bits(fn, *args):
    got, want = (jax.tree.leaves(quick_jit(f)(*args)) for f in (accelerate(fn), fn))
    for a, b in zip(got, want, strict=True):
        assert jax.typeof(a) == jax.typeof(b) and (np.asarray(a == b)).all()


def in_a_loop(key):
    def step(key, i):
        key, own = random.split(key)
        return key, random.randint(random.fold_in(own, i), (3,), 0, 1000)

    return lax.scan(step, key, jnp.arange(-2, 3))


def under_grad(key):
    return jax.grad(jax.checkpoint(lambda x: (x**2 * random.bernoulli(key, 0.5, 9)).sum()))(1.0)


DRAWS = {
    "one number": random.bits,
    "an array": partial(random.bits, shape=(3, 1, 67)),
    "narrow types": lambda key: [random.bits(key, (5,), t) for t in (np.uint8, np.uint16)],
    "keys": partial(random.split, num=(2, 3)),
    "mapped keys": lambda key: jax.vmap(partial(random.bits, shape=(4,)))(random.split(key, 3)),
    "mapped splits": lambda key: jax.vmap(random.split)(random.split(key, 3)),
    "mapped data": lambda key: jax.vmap(partial(random.fold_in, key))(jnp.arange(4)),
    "one datum": lambda key: jax.vmap(random.fold_in, (0, None))(random.split(key, 3), 7),
    "in a loop": in_a_loop,
    "under grad": under_grad,
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_bits_are_jax_s(name):
    assert is_swapped(DRAWS[name], random.key(SEED))
    assert_same_bits(DRAWS[name], random.key(SEED))


def test_with_old_keys_and_strict_promotion():
    with strict_promotion():
        assert_same_bits(in_a_loop, random.PRNGKey(SEED))
        assert_same_bits(DRAWS["mapped keys"], random.PRNGKey(SEED))


def test_other_generators_stay():
    fn, key = DRAWS["an array"], random.key(SEED)
    assert not is_swapped(fn, random.key(SEED, impl="rbg"))
    assert not is_swapped(fn, key, skip="random")
    with jax.threefry_partitionable(False):
        assert not is_swapped(fn, key)
    assert_same_bits(jax.threefry_partitionable(False)(fn), key)
    with jax.enable_x64(True):
        assert_same_bits(lambda key: (random.uniform(key, (3,)), in_a_loop(key)), key)
    assert_same_bits(partial(random.bits, shape=(0, 2)), key)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_several_devices(kind):
    def draw(key):
        return random.bits(random.fold_in(key, lax.axis_index("d")), (3,))

    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu"))):
        assert_same_bits(jax.shard_map(draw, in_specs=P(), out_specs=P("d")), random.key(SEED))
        sharding = P("d") if kind == AxisType.Explicit else None
        assert_same_bits(partial(random.bits, shape=(4, 3), out_sharding=sharding), random.key(1))


def test_a_mask_needs_no_temporaries():
    fn = partial(random.bernoulli, p=0.9, shape=(1024, 1024))
    assert temporary_bytes(accelerate(fn), random.key(0)) < 2**10


def test_a_mask_is_drawn_once_for_all_its_readers():
    def fn(key, x):
        is_kept = random.bernoulli(key, 0.9, x.shape[1:])
        return jnp.where(is_kept, x, 0), jnp.where(is_kept, jnp.sin(x), 0)

    compiled = jax.jit(accelerate(fn)).lower(random.key(0), np.ones((8, 512), np.float32)).compile()
    assert compiled.as_text().count(" shift-left(") == 20
