"""Unchanged Flax and Equinox models give the same results through `accelerate`."""

import contextlib
import functools
import re
import runpy

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import ROOT, assert_close, on_cpu, quick_jit, uses_of
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, PartitionSpec

import jaxact
from jaxact import _compat, accelerate

# Two batches of three images.
BATCHES = np.random.default_rng(0).normal(size=(2, 3, 6, 6, 2)).astype(np.float32)
IMAGES = BATCHES[0]


def import_nnx():
    # NNX reads JAX's internals, so it lags behind: flax 0.12.12's cannot be imported on jax 0.12.2.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def nnx():
    return import_nnx()


@pytest.fixture(autouse=True)
def float32_products():
    with jax.default_matmul_precision("highest"):
        yield


def randomized(shapes):
    """Weights for a model that was only traced, which saves compiling its initialisers."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: rng.uniform(-0.5, 1, a.shape).astype(a.dtype), shapes)


def mobilenet(layers, x, norm, pools):
    """An inverted residual block with a squeeze-and-excitation gate."""
    expand, depthwise, project = layers
    y = depthwise(jax.nn.relu6(norm(expand(x))))
    return x + project(jax.nn.hard_swish(y) * jax.nn.sigmoid(pools["whole"](y)))


def unet(layers, x, norm, pools):
    down, up, out = layers
    skip = jax.nn.relu(norm(down(x)))
    return out(pools["join"](skip, jax.nn.elu(up(pools["max"](skip)))))


SWAPS = {
    mobilenet: {"conv", "relu6", "hard_swish", "sigmoid", "avg_pool"},
    unet: {"conv", "conv_transpose", "relu", "elu", "max_pool"},
}
# Each convolution: whether it is transposed, in and out channels, window, groups.
LAYERS = {
    mobilenet: [(False, 2, 4, 1, 1), (False, 4, 4, 3, 4), (False, 4, 2, 1, 1)],
    unet: [(False, 2, 4, 3, 1), (True, 4, 2, 2, 1), (False, 6, 2, 1, 1)],
}
FLAX_POOLS = {
    "whole": lambda x: nn.avg_pool(x, (6, 6)),
    "max": lambda x: nn.max_pool(x, (2, 2), (2, 2)),
    "join": lambda *xs: jnp.concatenate(xs, -1),
}

# Each library's function gives the parameters and `step(wrap, params, x) -> (y, updated state)`,
# where `wrap` is applied to the function that the library's users call.


def in_linen(architecture):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            layers = [
                nn.ConvTranspose(out, (k, k), (k, k))
                if transposed
                else nn.Conv(out, (k, k), feature_group_count=groups)
                for transposed, _, out, k, groups in LAYERS[architecture]
            ]
            return architecture(layers, x, nn.BatchNorm(not train), FLAX_POOLS)

    variables = randomized(jax.eval_shape(lambda: Model().init(jax.random.key(0), IMAGES, True)))

    def step(wrap, params, x):
        apply = wrap(Model().apply)
        return apply({**variables, "params": params}, x, train=True, mutable=["batch_stats"])

    return variables["params"], step


def in_nnx(architecture):
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(4, rngs=rngs)
            self.layers = nnx.List(
                nnx.ConvTranspose(features, out, (k, k), (k, k), rngs=rngs)
                if transposed
                else nnx.Conv(features, out, (k, k), feature_group_count=groups, rngs=rngs)
                for transposed, features, out, k, groups in LAYERS[architecture]
            )

        def __call__(self, x):
            return architecture(self.layers, x, self.norm, FLAX_POOLS)

    graph, *state = nnx.split(nnx.eval_shape(lambda: Model(nnx.Rngs(0))), nnx.Param, ...)
    params, statistics = jax.device_put(randomized(state))

    def step(wrap, params, x):
        model = nnx.merge(graph, params, statistics, copy=True)
        return wrap(model)(x), nnx.to_pure_dict(nnx.state(model, nnx.BatchStat))

    return params, step


def in_equinox(architecture):
    class Model(eqx.Module):
        layers: list
        norm: eqx.nn.BatchNorm
        pools: dict

        def __init__(self, key):
            self.norm = eqx.nn.BatchNorm(4, "batch", mode="batch")
            self.layers = [
                eqx.nn.ConvTranspose2d(features, out, k, k, key=key)
                if transposed
                else eqx.nn.Conv2d(features, out, k, padding=k // 2, groups=groups, key=key)
                for transposed, features, out, k, groups in LAYERS[architecture]
            ]
            self.pools = {
                "whole": eqx.nn.AvgPool2d(6),
                "max": eqx.nn.MaxPool2d(2, 2),
                "join": lambda *xs: jnp.concatenate(xs),
            }

        def __call__(self, x, state):
            def norm(x):
                nonlocal state
                x, state = self.norm(x, state)
                return x

            return architecture(self.layers, x, norm, self.pools), state

    model, state = eqx.filter_eval_shape(eqx.nn.make_with_state(Model), jax.random.key(0))
    shapes, static = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    params, state = randomized(shapes), jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), state)

    def apply(model, x, state):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)

    def step(wrap, params, x):
        # Equinox wants old and new state of one type, which under shard_map includes the mesh.
        local = jax.tree.map(lambda a: a + 0, state)
        y, updated = wrap(apply)(eqx.combine(params, static), jnp.moveaxis(x, -1, 1), local)
        return y, jax.tree.leaves(updated)

    return params, step


def in_turn(step):
    return lambda params, batches: lax.map(lambda x: step(params, x), batches)


def at_once(step):
    return jax.vmap(step, (None, 0))


def on_two_devices(step, **options):
    mesh, spec = Mesh(jax.devices("cpu")[:2], "i"), PartitionSpec("i")
    specs = {"in_specs": (PartitionSpec(), spec), "out_specs": spec}
    return jax.shard_map(at_once(step), mesh=mesh, **specs, **options)


# All of them map a step over the batches, so one reference serves them all.
TRANSFORMS = {
    "jit-vmap": lambda step: at_once(jax.jit(step)),
    "scan-checkpoint": lambda step: in_turn(jax.checkpoint(step)),
    "shard_map": on_two_devices,
}


def train(run, params):
    """The outputs, the updated state and the gradients."""

    def loss(params):
        y, state = run(params, BATCHES)
        return jnp.mean(jnp.sin(y)), (y, state)

    return jax.device_get(quick_jit(jax.grad(loss, has_aux=True))(params))


@functools.cache
def reference(library, architecture):
    params, step = library(architecture)
    return params, step, train(at_once(functools.partial(step, lambda fn: fn)), params)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("architecture", [mobilenet, unet])
@pytest.mark.parametrize("library", [in_linen, in_nnx, in_equinox])
@pytest.mark.many_cases
def test_outputs_gradients_and_state(library, architecture, transform):
    params, step, expected = reference(library, architecture)
    mapped = TRANSFORMS[transform]
    if library is in_equinox and mapped is on_two_devices:
        # With its checks on, JAX itself fails on the mean over a vmap axis in Equinox's batch norm.
        mapped = functools.partial(mapped, check_vma=False)
    inside = mapped(functools.partial(step, accelerate))
    outside = accelerate(mapped(functools.partial(step, lambda fn: fn)))
    # Compiling is what takes time, so each architecture is run in one of the two orders.
    run, other = (inside, outside) if architecture is mobilenet else (outside, inside)
    with on_cpu() if transform == "shard_map" else contextlib.nullcontext():  # As its mesh is.
        actual = train(run, params)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)
    program, swaps = str(jax.make_jaxpr(other)(params, BATCHES)), SWAPS[architecture]
    assert all(re.search(rf"jaxact_{name}\[|activation={name}\b", program) for name in swaps)
    assert "conv_general_dilated" not in program and "reduce_window" not in program


@pytest.mark.thorough
@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_a_gpt_is_swapped_whole(library, monkeypatch):
    if library == "nnx":
        import_nnx()
    bench = ROOT / "bench"
    monkeypatch.syspath_prepend(bench)
    gpt = runpy.run_path(str(bench / "gpt.py"))
    sizes = gpt["Sizes"](layers=1, width=16, heads=2, length=12, vocabulary=20)
    params, apply = gpt["LIBRARIES"][library](sizes)
    text = np.random.default_rng(0).integers(20, size=(2, 13))
    loss = functools.partial(gpt["loss"], apply)

    uses = uses_of(accelerate(loss), params, text)
    names = [str(use.params.get("activation", use.operator.name)) for use in uses]
    block = ["layer_norm", "dot_product_attention", "layer_norm", "gelu"]
    expected = [*block, "layer_norm", "cross_entropy"]
    assert [name.removesuffix("_approximate") for name in names] == expected
    got, want = (quick_jit(jax.grad(fn))(params, text) for fn in (accelerate(loss), loss))
    assert_close(*(ravel_pytree(tree)[0] for tree in (got, want)), 1e-5)


def test_flaxs_conv_takes_conv_general_dilated():
    stock = nn.Conv(4, (3, 3), strides=2, padding="CIRCULAR", feature_group_count=2)
    fast = stock.copy(conv_general_dilated=jaxact.conv_general_dilated)
    variables = randomized(jax.eval_shape(stock.init, jax.random.key(0), IMAGES))
    assert [r.operator for r in jaxact.explain(fast.apply, variables, IMAGES)] == ["jaxact_conv"]
    actual, expected = (jax.jit(layer.apply)(variables, IMAGES) for layer in (fast, stock))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_equinox_function_leaves():
    model = eqx.nn.MLP(2, 2, 4, 1, jax.nn.softplus, key=jax.random.key(0))

    def loss(model, x):
        return jax.vmap(model)(x).sum()

    actual, expected = (
        eqx.filter_jit(eqx.filter_grad(fn))(model, IMAGES[0, 0]) for fn in (accelerate(loss), loss)
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-5)


ROWS = IMAGES[0, 0]


def stateful(nnx):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.norm = self.same_norm = nnx.BatchNorm(2, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)
            self.calls = jnp.zeros((), int)

        def __call__(self, x):
            if not self.dropout.deterministic:
                self.calls += 1
            return self.dropout(self.same_norm(nnx.tanh(self.norm(x))))

    return Model(nnx.Rngs(0))


def numbers(nnx, model):
    is_key = functools.partial(jax.dtypes.issubdtype, b=jax.dtypes.prng_key)
    return [leaf for leaf in jax.tree.leaves(nnx.state(model)) if not is_key(leaf.dtype)]


def call(model, x):
    return model(x)


NNX_CALLS = {
    "argument": lambda nnx, wrap, m: wrap(call)(m, ROWS),
    "keyword": lambda nnx, wrap, m: wrap(call)(x=ROWS, model=m),
    "nested": lambda nnx, wrap, m: wrap(lambda d: d["a"][0](ROWS) + d["b"](ROWS))(
        {"a": [m], "b": m.norm}
    ),
    "module": lambda nnx, wrap, m: wrap(m)(ROWS),
    "method": lambda nnx, wrap, m: wrap(m.__call__)(ROWS),
    "partial": lambda nnx, wrap, m: wrap(functools.partial(call, m))(ROWS),
    "inside jit and grad": lambda nnx, wrap, m: nnx.jit(
        nnx.grad(wrap(lambda m, x: jnp.sin(m(x)).sum()))
    )(m, ROWS),
    "around jit and remat": lambda nnx, wrap, m: wrap(nnx.jit(nnx.remat(call)))(m, ROWS),
    "inside scan": lambda nnx, wrap, m: nnx.scan(wrap(lambda m, x: (m, m(x))))(m, IMAGES[0])[1],
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", NNX_CALLS)
def test_nnx_updates_in_place(nnx, name):
    def run(wrap):
        model = stateful(nnx)
        mean = model.norm.mean
        result = NNX_CALLS[name](nnx, wrap, model)
        assert model.same_norm.mean is mean and mean[...].all() and model.calls > 0
        # The dropout counter and the statistics must be usable, and be where they would have been.
        return result, model(ROWS), numbers(nnx, model)

    chex.assert_trees_all_close(run(accelerate), run(lambda fn: fn), rtol=1e-4, atol=1e-5)


def test_nnx_new_and_changed_attributes(nnx):
    def record(model, x):
        model.seen = nnx.Intermediate(jnp.tanh(x))
        model.eval()
        model.alias = model.norm
        del model.calls
        return model

    model = stateful(nnx)
    assert accelerate(record)(model, ROWS) is model
    np.testing.assert_allclose(model.seen.get_value(), np.tanh(ROWS), rtol=1e-6)
    assert model.dropout.deterministic and model.alias is model.norm
    assert not hasattr(model, "calls")
    model.seen.set_value(ROWS)


def test_nnx_state_in_refs(nnx):
    class Counter(nnx.Module):
        def __init__(self):
            self.wrapped, self.bare = nnx.Variable(jnp.zeros(()), ref=True), jax.new_ref(0.0)

        def __call__(self, x):
            self.wrapped[...] += jnp.tanh(x)
            self.bare[...] += 2

    counter = Counter()
    accelerate(counter)(20.0)
    assert (counter.wrapped[...], counter.bare[...]) == (1, 2)


def test_nnx_state_that_cannot_be_carried_is_refused(nnx):
    from flax.errors import TraceContextError

    model = stateful(nnx)
    with pytest.raises(TraceContextError, match="must be one of its arguments"):
        accelerate(lambda x: model(x))(ROWS)
    with pytest.raises(TraceContextError):
        jax.jit(accelerate(model))(ROWS)
    assert not model.norm.mean[...].any()
    model.eval()
    np.testing.assert_allclose(jax.jit(accelerate(model))(ROWS), model(ROWS), rtol=1e-6)


def test_what_compat_assumes_of_nnx(nnx):
    module = nnx.Module()
    module.weight = nnx.Param(jnp.ones(2))
    assert _compat.nnx_attributes(module) == {"weight": module.weight}
    assert _compat.nnx_is_tracked_by_jax(module.weight) is False
