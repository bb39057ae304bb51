"""Continues a text with the pretrained distilgpt2, computed by jaxact's operators.

    pip install huggingface_hub safetensors tokenizers
    python examples/distilgpt2.py ["a prompt"] [--tokens 40] [--temperature 0.8] [--check]

The weights (353 MB) come from the Hugging Face Hub. `--check` needs PyTorch and transformers, and
compares the logits of every step with theirs.
"""

import argparse
import time
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array, lax
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxact

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_WIDTH, POSITIONS = 6, 12, 64, 1024

Weights = dict[str, Array]
# Each layer's keys and values, of shape (positions, heads, width).
Cache = list[list[Array]]


@partial(jax.jit, donate_argnames="cache")
def forward(weights: Weights, tokens: Array, start: int, cache: Cache) -> tuple[Array, Cache]:
    """The logits after `tokens`, which follow the `start` tokens that the cache already holds."""

    def parameters(name: str) -> tuple[Array, Array]:
        return weights[f"transformer.{name}.weight"], weights[f"transformer.{name}.bias"]

    def dense(x: Array, name: str, activation: str | None = None) -> Array:
        return jaxact.dense(x, *parameters(name), activation=activation, precision="highest")

    positions, embeddings = start + jnp.arange(len(tokens)), weights["transformer.wte.weight"]
    x = embeddings[tokens] + weights["transformer.wpe.weight"][positions]
    for i in range(LAYERS):
        heads = dense(jaxact.layer_norm(x, *parameters(f"h.{i}.ln_1")), f"h.{i}.attn.c_attn")
        query, *new = jnp.unstack(heads.reshape(-1, 3, HEADS, HEAD_WIDTH), axis=1)
        cache[i] = [
            lax.dynamic_update_slice_in_dim(old, part, start, axis=0)
            for old, part in zip(cache[i], new, strict=True)
        ]
        y = jaxact.dot_product_attention(
            query, *cache[i], is_causal=True, query_offset=start, precision="highest"
        )
        x += dense(y.reshape(x.shape), f"h.{i}.attn.c_proj")
        y = dense(jaxact.layer_norm(x, *parameters(f"h.{i}.ln_2")), f"h.{i}.mlp.c_fc", "gelu")
        x += dense(y, f"h.{i}.mlp.c_proj")
    last = jaxact.layer_norm(x[-1], *parameters("ln_f"))
    return jnp.dot(embeddings, last, precision="highest"), cache


def generate(
    weights: Weights, prompt: list[int], count: int, temperature: float
) -> Iterator[tuple[int, Array]]:
    """Each new token, and the logits that it was drawn from."""
    shape = len(prompt) + count, HEADS, HEAD_WIDTH
    cache = [[jnp.zeros(shape), jnp.zeros(shape)] for _ in range(LAYERS)]
    start, tokens = 0, prompt
    for key in jax.random.split(jax.random.key(0), count):
        logits, cache = forward(weights, np.array(tokens), start, cache)
        token = int(
            jax.random.categorical(key, jaxact.log_softmax(logits, temperature=temperature))
        )
        yield token, logits
        start, tokens = start + len(tokens), [token]


def logits_in_torch(tokens: list[int]) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(MODEL)(torch.tensor([tokens])).logits[0].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The history of science is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to add")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--check", action="store_true", help="compare the logits with PyTorch's")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt, count = tokenizer.encode(arguments.prompt).ids, arguments.tokens
    if not prompt or not 1 <= count <= POSITIONS - len(prompt):
        parser.error(f"give a prompt and some tokens to add, at most {POSITIONS} tokens together")
    if not arguments.temperature >= 0:
        parser.error("the temperature must not be negative")

    weights = jax.device_put(load_file(hf_hub_download(MODEL, "model.safetensors")))
    steps = generate(weights, prompt, count, arguments.temperature)
    tokens, logits, times = zip(*((*step, time.perf_counter()) for step in steps), strict=True)
    print(tokenizer.decode([*prompt, *tokens]))
    if count > 2:  # The first two steps compile.
        print(f"\n{(count - 2) / (times[-1] - times[1]):.0f} tokens a second")
    if arguments.check:
        expected = logits_in_torch([*prompt, *tokens[:-1]])[-count:]
        difference = np.abs(np.stack(logits) - expected).max()
        print(f"largest difference from PyTorch's logits: {difference:.1e}")
        if not difference <= 1e-3:
            raise SystemExit("That is more than 1e-3.")


if __name__ == "__main__":
    main()
