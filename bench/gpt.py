"""Times the training step of a small GPT, accelerated and not, in Flax linen, NNX and Equinox.

    python bench/gpt.py [--libraries linen nnx equinox] [--batch 4] [--length 1024]

The models use each library's own layers, and nothing of jaxact's.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from timing import best_times, keep_freed_memory

import jaxact

# The parameters, and the function from them and a batch of tokens to the logits.
Model = tuple[Any, Callable[[Any, Array], Array]]


class Sizes(NamedTuple):
    layers: int = 2
    width: int = 256
    heads: int = 8
    length: int = 1024
    vocabulary: int = 8000


def in_linen(sizes: Sizes) -> Model:
    layers, width, heads, length, vocabulary = sizes

    class Gpt(nn.Module):
        @nn.compact
        def __call__(self, tokens: Array) -> Array:
            x = nn.Embed(vocabulary, width)(tokens) + nn.Embed(length, width)(jnp.arange(length))
            mask = nn.make_causal_mask(tokens)
            for _ in range(layers):
                x += nn.MultiHeadDotProductAttention(heads)(nn.LayerNorm()(x), mask=mask)
                x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))
            return nn.Dense(vocabulary)(nn.LayerNorm()(x))

    return jax.jit(Gpt().init)(jax.random.key(0), jnp.zeros((1, length), int)), Gpt().apply


def in_nnx(sizes: Sizes) -> Model:
    from flax import nnx  # It cannot be imported on every JAX.

    layers, width, heads, length, vocabulary = sizes

    class Block(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            self.first, self.second = (nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
            self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
            self.up = nnx.Linear(width, 4 * width, rngs=rngs)
            self.down = nnx.Linear(4 * width, width, rngs=rngs)

        def __call__(self, x: Array, mask: Array) -> Array:
            x += self.attention(self.first(x), mask=mask)
            return x + self.down(nnx.gelu(self.up(self.second(x))))

    class Gpt(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            self.tokens = nnx.Embed(vocabulary, width, rngs=rngs)
            self.positions = nnx.Embed(length, width, rngs=rngs)
            self.blocks = nnx.List(Block(rngs) for _ in range(layers))
            self.norm = nnx.LayerNorm(width, rngs=rngs)
            self.head = nnx.Linear(width, vocabulary, rngs=rngs)

        def __call__(self, tokens: Array) -> Array:
            x = self.tokens(tokens) + self.positions(jnp.arange(length))
            for block in self.blocks:
                x = block(x, nnx.make_causal_mask(tokens))
            return self.head(self.norm(x))

    graph, params = nnx.split(Gpt(nnx.Rngs(0)))
    return params, lambda params, tokens: nnx.merge(graph, params)(tokens)


def in_equinox(sizes: Sizes) -> Model:
    layers, width, heads, length, vocabulary = sizes
    keys = iter(jax.random.split(jax.random.key(0), 3 + 2 * layers))
    model = (
        [eqx.nn.Embedding(count, width, key=next(keys)) for count in (vocabulary, length)],
        [
            (
                eqx.nn.LayerNorm(width),
                eqx.nn.MultiheadAttention(heads, width, key=next(keys)),
                eqx.nn.LayerNorm(width),
                eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=next(keys)),
            )
            for _ in range(layers)
        ],
        eqx.nn.LayerNorm(width),
        eqx.nn.Linear(width, vocabulary, key=next(keys)),
    )
    params, static = eqx.partition(model, eqx.is_array)

    def one_example(params: Any, tokens: Array) -> Array:
        (embed, place), blocks, norm, head = eqx.combine(params, static)
        x = jax.vmap(embed)(tokens) + jax.vmap(place)(jnp.arange(length))
        for first, attention, second, mlp in blocks:
            y = jax.vmap(first)(x)
            x += attention(y, y, y, mask=jnp.tri(length, dtype=bool))
            x += jax.vmap(mlp)(jax.vmap(second)(x))
        return jax.vmap(head)(jax.vmap(norm)(x))

    return params, jax.vmap(one_example, (None, 0))


LIBRARIES = {"linen": in_linen, "nnx": in_nnx, "equinox": in_equinox}


def loss(apply: Callable[[Any, Array], Array], params: Any, text: Array) -> Array:
    """Each token of `text` but the last is to predict the next."""
    logits = apply(params, text[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def training_step(
    fn: Callable[..., Array], params: Any, text: Array
) -> tuple[Callable[[], Any], int]:
    """A call that takes one step of Adam and also gives the gradients; and its temporaries."""
    optimizer = optax.adam(1e-3)

    def step(params: Any, state: Any, text: Array) -> Any:
        grads = jax.grad(fn)(params, text)
        updates, state = optimizer.update(grads, state)
        return grads, optax.apply_updates(params, updates), state

    args = params, optimizer.init(params), text
    compiled = jax.jit(step).lower(*args).compile()
    memory = compiled.memory_analysis().temp_size_in_bytes
    return lambda: jax.block_until_ready(compiled(*args))[0], memory


def compare(library: str, sizes: Sizes, batch: int) -> str:
    params, apply = LIBRARIES[library](sizes)
    text = np.random.default_rng(0).integers(sizes.vocabulary, size=(batch, sizes.length + 1))
    stock = partial(loss, apply)
    ours, our_memory = training_step(jaxact.accelerate(stock), params, jnp.asarray(text))
    theirs, their_memory = training_step(stock, params, jnp.asarray(text))
    difference = optax.tree.norm(optax.tree.sub(ours(), theirs())) / optax.tree.norm(theirs())
    times = best_times({"jaxact": ours, "jax": theirs}, turn=1)
    return (
        f"{library:8}{times['jaxact'] * 1e3:7.0f} ms against {times['jax'] * 1e3:5.0f} "
        f"({times['jax'] / times['jaxact']:.2f}×), {our_memory / 2**20:.0f} MiB against "
        f"{their_memory / 2**20:.0f}; the gradients differ by {difference:.0e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--batch", type=int, default=4)
    for name, default in Sizes()._asdict().items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    keep_freed_memory()
    sizes = Sizes(*(getattr(args, name) for name in Sizes._fields))
    for library in args.libraries:
        print(compare(library, sizes, args.batch), flush=True)


if __name__ == "__main__":
    main()
