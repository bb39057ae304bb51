"""Physics-informed losses, neural ODEs, MCMC and stencils."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.signal
from jax import Array, lax

from programs.common import (
    Function,
    Job,
    Wrap,
    normal,
    perceptron,
    perceptron_weights,
    program,
    training,
    training_by_recipe,
    whole,
)


def _burgers_loss(network: Function, weights: Any, points: Array) -> Array:
    def u(t: Array, x: Array) -> Array:
        return network(weights, jnp.stack([t, x]))[0]

    def residual(t: Array, x: Array) -> Array:
        u_x = jax.grad(u, 1)
        return jax.grad(u)(t, x) + u(t, x) * u_x(t, x) - 0.003 * jax.grad(u_x, 1)(t, x)

    t, x = points.T
    start = jax.vmap(u)(0 * t[:256], x[:256]) + jnp.sin(jnp.pi * x[:256])
    return jnp.mean(jax.vmap(residual)(t, x) ** 2) + jnp.mean(start**2)


@program("physics-informed Burgers")
@program("physics-informed Burgers, float64", float64=True)
def _burgers() -> Job:
    weights = perceptron_weights(2, 64, 64, 64, 64, 1)
    return training(partial(_burgers_loss, perceptron), weights, normal(2048, 2))


@program("physics-informed Burgers, by the recipe")
@program("physics-informed Burgers, by the recipe, float64", float64=True)
def _burgers_by_recipe() -> Job:
    weights, points = perceptron_weights(2, 64, 64, 64, 64, 1), normal(2048, 2)
    return training_by_recipe(lambda w: partial(_burgers_loss, w(perceptron)), weights, points)


@program("physics-informed Poisson, by the recipe (Flax)", held_out=True)
def _poisson() -> Job:
    import flax.linen as nn

    model = nn.Sequential([nn.Dense(40), nn.tanh, nn.Dense(40), nn.tanh, nn.Dense(1)])

    def loss(wrap: Wrap, params: Any, points: Array) -> Array:
        hessians = jax.vmap(jax.hessian(lambda x: wrap(model.apply)(params, x)[0]))(points)
        return jnp.mean((jnp.trace(hessians, axis1=1, axis2=2) + jnp.sin(points).prod(1)) ** 2)

    params = jax.jit(model.init)(jax.random.key(0), normal(2))
    return training_by_recipe(lambda wrap: partial(loss, wrap), params, normal(1500, 2))


def _neural_ode(width: int, activation: Function, solver: str, batch: int) -> Job:
    import diffrax
    import equinox as eqx

    model = eqx.nn.MLP(2, 2, width, 2, activation, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    times = jnp.linspace(0, 2, 20)

    def loss(wrap: Wrap, params: Any, targets: Array) -> Array:
        term = diffrax.ODETerm(wrap(lambda t, y, params: eqx.combine(params, static)(y)))

        def solve(start: Array) -> Array:
            method, saved = getattr(diffrax, solver)(), diffrax.SaveAt(ts=times)
            return diffrax.diffeqsolve(term, method, 0, 2, 0.05, start, params, saveat=saved).ys

        return jnp.mean((jax.vmap(solve)(targets[:, 0]) - targets) ** 2)

    return training_by_recipe(lambda wrap: partial(loss, wrap), params, normal(batch, 20, 2))


@program("neural ODE, by the recipe (Diffrax)")
def _softplus_ode() -> Job:
    return _neural_ode(64, jax.nn.softplus, "Tsit5", 32)


@program("neural ODE, by the recipe, float64 (Diffrax)", held_out=True, float64=True)
def _tanh_ode() -> Job:
    return _neural_ode(48, jnp.tanh, "Heun", 20)


@program("Bayesian network, by the recipe, float64 (NumPyro)", float64=True, chaotic=True)
def _bayesian_network() -> Job:
    import numpyro
    import numpyro.distributions as dist

    def model(network: Function, x: Array, y: Array) -> None:
        def prior(name: str, *shape: int) -> Array:
            return numpyro.sample(name, dist.Normal().expand(shape).to_event(len(shape)))

        shapes = [(4, 32), (32, 32), (32, 1)]
        weights = [(prior(f"w{i}", m, n), prior(f"b{i}", n)) for i, (m, n) in enumerate(shapes)]
        numpyro.sample("y", dist.Normal(network(weights, x)[:, 0]), obs=y)

    def sample(wrap: Wrap, x: Array, y: Array) -> Any:
        # With so short a step, each trajectory reaches the greatest depth: all do the same work.
        options = {"step_size": 1e-4, "adapt_step_size": False, "max_tree_depth": 6}
        nuts = numpyro.infer.NUTS(partial(model, wrap(perceptron)), **options)
        mcmc = numpyro.infer.MCMC(nuts, num_warmup=0, num_samples=8, progress_bar=False)
        mcmc.run(jax.random.key(0), x, y)
        return mcmc.get_samples()

    return Job(lambda wrap: partial(sample, wrap), (normal(200, 4), normal(200)))


@program("Gaussian mixture under HMC (BlackJAX)", held_out=True, chaotic=True)
def _mixture() -> Job:
    import blackjax

    def sample(start: Any, data: Array) -> Any:
        def log_density(position: Any) -> Array:
            logits, means = position
            each = jax.scipy.stats.norm.logpdf(data[:, None], means).sum(-1)
            return jax.nn.logsumexp(each + jax.nn.log_softmax(logits), 1).sum()

        hmc = blackjax.hmc(log_density, 1e-3, jnp.ones(24), 16)
        keys = jax.random.split(jax.random.key(0), 20)
        return lax.scan(lambda state, key: (hmc.step(key, state)[0], None), hmc.init(start), keys)

    return whole(sample, (normal(6), normal(6, 3)), normal(500, 3))


_LAPLACIAN = [[0.0, 1.0, 0.0], [1.0, -4.0, 1.0], [0.0, 1.0, 0.0]]


@program("heat equation")
@program("heat equation, float64", float64=True)
def _heat() -> Job:
    def step(_: int, u: Array) -> Array:
        return u + 0.2 * jax.scipy.signal.convolve2d(u, jnp.array(_LAPLACIAN), mode="same")

    return whole(lambda u: lax.fori_loop(0, 100, step, u), normal(128, 128))


@program("reaction and diffusion, float64", held_out=True, float64=True)
def _gray_scott() -> Job:
    def step(fields: Array, _: None) -> tuple[Array, None]:
        padded = jnp.pad(fields, [(0, 0), (1, 1), (1, 1)], "wrap")[:, None]
        spread = lax.conv(padded, jnp.array(_LAPLACIAN)[None, None], (1, 1), "VALID")[:, 0]
        u, v = fields
        rates = jnp.stack([0.04 * (1 - u) - u * v * v, u * v * v - 0.1 * v])
        return fields + jnp.array([0.16, 0.08])[:, None, None] * spread + rates, None

    return whole(lambda x: lax.scan(step, x, length=50)[0], jax.nn.sigmoid(normal(2, 96, 96)) / 2)
