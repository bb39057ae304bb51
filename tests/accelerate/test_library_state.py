"""`accelerate` around libraries that keep state beside a function's results.

The recipes in docs/accelerate.md are tests too.
"""

import pickle
from functools import partial

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from harness import assert_close, quick_jit, uses_of
from numpyro.infer import MCMC, NUTS
from operators import values

import jaxact
from jaxact import accelerate

IMAGES = values((4, 6, 6, 2)).astype(np.float32)


def keras_model(*more, built=True):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.DepthwiseConv2D(3), keras.layers.BatchNormalization()]
    layers += [keras.layers.Dropout(0.5), *more]
    return keras.Sequential([keras.Input(IMAGES.shape[1:]), *layers] if built else layers)


def state_of(model):
    return [np.asarray(variable) for variable in model.variables]


@pytest.mark.thorough
@pytest.mark.parametrize("built", [True, False])
def test_keras_variables_are_updated(built):
    def after_two_calls(wrap):
        model = keras_model(built=built)
        return [wrap(model)(IMAGES, training=True) for _ in range(2)], state_of(model)

    assert_close(after_two_calls(accelerate), after_two_calls(lambda model: model))


def test_keras_is_left_whole_by_explain_and_by_a_refusal():
    model = keras_model()
    before = state_of(model)
    explanation = jaxact.explain(accelerate(model), IMAGES, training=True)
    assert "jaxact_conv" in [record.operator for record in explanation]
    with pytest.raises(TypeError, match="stateless_call"):
        jax.jit(lambda x: accelerate(model)(x, training=True))(IMAGES)
    assert_close(state_of(model), before, 0)
    assert_close(quick_jit(accelerate(model))(IMAGES), model(IMAGES))


def test_keras_layers_may_be_wrapped_inside_a_stateless_call():
    class Wrapper(keras.Model):
        def __init__(self, wrap):
            super().__init__()
            self.inner, self.wrap = keras_model(), wrap

        def call(self, x, training=False):
            return self.wrap(self.inner)(x, training=training)

    def step(wrap):
        model = Wrapper(wrap)
        model(IMAGES)
        weights = [2 * variable.value for variable in model.trainable_variables]
        state = [variable.value for variable in model.non_trainable_variables]
        return quick_jit(lambda *a: model.stateless_call(*a, training=True))(weights, state, IMAGES)

    assert_close(step(accelerate), step(lambda model: model))


def test_keras_keeps_its_added_losses_and_its_masks():
    model = keras_model(keras.layers.ActivityRegularization(l2=1.0))
    with pytest.warns(UserWarning, match="add_loss.*stateless_call"):
        y = accelerate(model)(IMAGES)
    assert_close(model.losses, [(y**2).sum() / len(y)])

    embed, mean = keras.layers.Embedding(3, 2, mask_zero=True), keras.layers.GlobalAvgPool1D()
    tokens = jnp.array([[1, 2, 0]])
    assert_close(mean(accelerate(embed)(tokens)), mean(embed(tokens)))


def test_a_wrapped_keras_layer_keeps_its_weights_in_a_model():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.block = accelerate(keras.layers.DepthwiseConv2D(3))

        def call(self, x):
            return self.block(x)

    model = Model()
    y, before = model(IMAGES), state_of(model)
    model.compile("sgd", "mse")
    model.train_on_batch(IMAGES, y + 1)
    assert len(before) == 2 and not any(map(np.array_equal, before, state_of(model)))


def test_a_linen_submodule_s_variables():
    def run(wrap):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                return wrap(nn.BatchNorm(use_running_average=False))(wrap(nn.Conv(2, (3, 3)))(x))

        variables = Model().init(jax.random.key(0), IMAGES)
        apply = partial(Model().apply, mutable="batch_stats")
        return (variables, apply(variables, IMAGES)), uses_of(apply, variables, IMAGES)

    (got, uses), (want, _) = run(accelerate), run(lambda module: module)
    assert "batch_norm" in [use.operator.name for use in uses]
    assert_close(got, want, 1e-5)


def test_an_nnx_module_that_is_a_field_keeps_its_weights():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def gradient(wrap):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(wrap(nnx.Linear(2, 3, rngs=rngs)), wrap(nnx.BatchNorm(3, rngs=rngs)))
        assert jaxact.explain(accelerate(model), IMAGES)
        return jax.tree.leaves(nnx.jit(nnx.grad(lambda m: jnp.sin(m(IMAGES)).sum()))(model))

    assert_close(gradient(accelerate), gradient(lambda module: module), 1e-4)


@pytest.mark.thorough
def test_haiku_s_parameters_state_and_keys():
    def block(x):
        x = hk.BatchNorm(True, True, 0.9)(hk.DepthwiseConv2D(1, 3)(x), is_training=True)
        return hk.dropout(hk.next_rng_key(), 0.5, x)

    def run(wrap):
        model = hk.transform_with_state(lambda x: block(wrap(block)(x)))
        params, state = model.init(jax.random.key(0), IMAGES)
        args = params, state, jax.random.key(1), IMAGES
        return (params, state, model.apply(*args)), uses_of(model.apply, *args)

    (got, uses), (want, _) = run(accelerate), run(lambda fn: fn)
    assert uses and not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(got))
    assert_close(got, want, 1e-5)


@pytest.mark.thorough
def test_a_numpyro_model_runs_as_it_is_and_says_what_to_wrap():
    def model():
        numpyro.sample("y", dist.Normal(jnp.tanh(numpyro.sample("w", dist.Normal()))), obs=0.5)

    def samples(model):
        mcmc = MCMC(NUTS(model), num_warmup=3, num_samples=3, progress_bar=False)
        mcmc.run(jax.random.key(0))
        return mcmc.get_samples()

    with pytest.warns(UserWarning, match=r"NumPyro model.*accelerate\(network\)"):
        got = samples(accelerate(model))
    assert_close(got, samples(model), 0)

    def density(w):  # Handlers that are inside the function are no trouble.
        return numpyro.infer.util.log_density(model, (), {}, {"w": w})[0]

    assert [use.operator.name for use in uses_of(accelerate(density), 0.5)] == ["tanh"]


def test_an_equinox_module_that_is_a_field_keeps_its_weights():
    class Model(eqx.Module):
        body: object

    def gradient(wrap):
        body = eqx.nn.MLP(2, 1, 4, 1, jax.nn.softplus, key=jax.random.key(0))
        loss = eqx.filter_grad(lambda model: model.body(jnp.ones(2))[0])
        return jax.tree.leaves(eqx.filter_jit(loss)(Model(wrap(body))))

    assert len(gradient(accelerate)) == 4
    assert_close(gradient(accelerate), gradient(lambda module: module))


def test_a_wrapped_function_can_still_be_a_method():
    class Layer:
        scale = 2.0

        @accelerate
        def __call__(self, x):
            return self.scale * jnp.tanh(x)

        @accelerate
        @eqx.filter_jit
        def pytree_method(self, x):
            return self(x)

    assert_close([Layer()(IMAGES), Layer().pytree_method(IMAGES)], [2 * np.tanh(IMAGES)] * 2)


def test_a_wrapped_module_can_be_pickled():
    layer = accelerate(eqx.nn.Linear(2, 3, key=jax.random.key(0)), skip="norm")
    assert_close(pickle.loads(pickle.dumps(layer))(jnp.ones(2)), layer(jnp.ones(2)), 0)
