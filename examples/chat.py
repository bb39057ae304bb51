"""Chats with SmolLM2-135M-Instruct. The model is plain JAX, and `accelerate` does the rest.

    pip install huggingface_hub safetensors tokenizers
    python examples/chat.py ["a question"] [--weights int8] [--temperature 0.3] [--check]

Without a question it reads one line after another. The weights (269 MB) come from the Hugging Face
Hub. `--check` needs PyTorch and transformers, and compares the first logits with theirs.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array, lax
from safetensors.flax import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import jaxact

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
POSITIONS = 1024
# A prompt is read in pieces of this many tokens, so that only two shapes are compiled.
PIECE = 32


class Config(NamedTuple):
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    hidden_size: int
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int


class Quantised(NamedTuple):
    """A matrix of `(out, blocks, block)` integers, and a scale for each block."""

    values: Array
    scale: Array


Weights = dict[str, Array | Quantised]
# Each layer's keys and values, of shape (positions, heads, width).
Cache = list[list[Array]]


@partial(jax.jit, static_argnames="kind")
def stored_as(array: Array, kind: str) -> Array | Quantised:
    if array.ndim == 1 or "int" not in kind:
        return array.astype(np.float32 if array.ndim == 1 else kind)
    blocks = array.astype(np.float32).reshape(
        len(array), -1, 32 if kind == "int4" else array.shape[1]
    )
    scale = jnp.abs(blocks).max(-1, keepdims=True) / jnp.iinfo(kind).max
    return Quantised(jnp.round(blocks / scale).astype(kind), scale)


def widened(matrix: Array | Quantised) -> Array:
    if isinstance(matrix, Quantised):
        return (matrix.values.astype(np.float32) * matrix.scale).reshape(len(matrix.values), -1)
    return matrix.astype(np.float32)


def rotated(x: Array, positions: Array, theta: float) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    angles = positions[:, None, None] * theta ** -(np.arange(first.shape[-1]) / first.shape[-1])
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def forward(
    config: Config, weights: Weights, cache: Cache, tokens: Array, start: int, last: int
) -> tuple[Array, Cache]:
    """The logits after `tokens[last]`. The tokens follow the `start` that the cache holds."""

    def dense(x: Array, name: str) -> Array:
        return x @ widened(weights[f"model.{name}.weight"]).T

    def norm(x: Array, name: str) -> Array:
        mean_square = jnp.mean(x**2, axis=-1, keepdims=True)
        return x * lax.rsqrt(mean_square + config.rms_norm_eps) * weights[f"model.{name}.weight"]

    positions, width = (
        start + jnp.arange(len(tokens)),
        config.hidden_size // config.num_attention_heads,
    )
    mask = jnp.arange(POSITIONS) <= positions[:, None]
    x = widened(jax.tree.map(lambda table: table[tokens], weights["model.embed_tokens.weight"]))
    for i in range(config.num_hidden_layers):
        y = norm(x, f"layers.{i}.input_layernorm")
        query, key, value = (
            dense(y, f"layers.{i}.self_attn.{name}_proj").reshape(len(x), -1, width)
            for name in "qkv"
        )
        query, key = (rotated(heads, positions, config.rope_theta) for heads in (query, key))
        cache[i] = [
            lax.dynamic_update_slice_in_dim(old, new, start, axis=0)
            for old, new in zip(cache[i], (key, value), strict=True)
        ]
        y = jax.nn.dot_product_attention(query, *cache[i], mask=mask)
        x += dense(y.reshape(x.shape), f"layers.{i}.self_attn.o_proj")
        y = norm(x, f"layers.{i}.post_attention_layernorm")
        gate, up = (dense(y, f"layers.{i}.mlp.{name}_proj") for name in ("gate", "up"))
        x += dense(jax.nn.silu(gate) * up, f"layers.{i}.mlp.down_proj")
    return dense(norm(x[last], "norm"), "embed_tokens"), cache


class Conversation:
    def __init__(self, config: Config, weights: Weights) -> None:
        self._config, self._weights, self.length = config, weights, 0
        self._forward = jax.jit(jaxact.accelerate(partial(forward, config)), donate_argnums=1)
        shape = (
            POSITIONS,
            config.num_key_value_heads,
            config.hidden_size // config.num_attention_heads,
        )
        self._cache = [
            [jnp.zeros(shape), jnp.zeros(shape)] for _ in range(config.num_hidden_layers)
        ]
        self._rng = np.random.default_rng(0)
        for tokens in [0, 0], [0]:  # Compiles both shapes.
            self.read(tokens).block_until_ready()
        self.length = 0

    @property
    def room(self) -> int:
        """The tokens that still fit, with the padding of a last piece."""
        return POSITIONS - PIECE - self.length

    def read(self, tokens: list[int]) -> Array:
        """The logits of the token that follows."""
        size = 1 if len(tokens) == 1 else PIECE
        for first in range(0, len(tokens), size):
            piece = tokens[first : first + size]
            # Later tokens overwrite the padding in the cache before any query sees it.
            padded = np.array(piece + [0] * (size - len(piece)))
            arguments = padded, self.length, len(piece) - 1
            logits, self._cache = self._forward(self._weights, self._cache, *arguments)
            self.length += len(piece)
        return logits

    def reply(self, logits: Array, temperature: float, most: int) -> Iterator[int]:
        for _ in range(min(most, self.room)):
            noise = self._rng.gumbel(size=logits.shape) if temperature else 0
            token = int(np.argmax(np.asarray(logits) + temperature * noise))
            if token == self._config.eos_token_id:
                return
            yield token
            logits = self.read([token])


def check(tokens: list[int], logits: Array) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(MODEL)(torch.tensor([tokens])).logits[0, -1]
    difference = np.abs(logits - expected.numpy()).max()
    print(f"largest difference from PyTorch's logits: {difference:.1e}", file=sys.stderr)
    if not difference <= 1e-3:
        raise SystemExit("That is more than 1e-3.")


def questions() -> Iterator[str]:
    try:
        while True:
            if line := input("> ").strip():
                yield line
    except (EOFError, KeyboardInterrupt):
        print()


def read_arguments() -> Any:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?")
    parser.add_argument(
        "--weights", choices=["float32", "bfloat16", "int8", "int4"], default="bfloat16"
    )
    parser.add_argument("--tokens", type=int, default=200, help="the most in a reply")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 takes the likeliest")
    parser.add_argument("--check", action="store_true", help="compare the logits with PyTorch's")
    arguments = parser.parse_args()
    if not arguments.temperature >= 0 or arguments.tokens < 1:
        parser.error("the temperature must not be negative, and a reply needs a token")
    if arguments.check and "int" in arguments.weights:
        parser.error("--check needs the weights as they were trained: bfloat16 or float32")
    return arguments


def main() -> None:
    arguments = read_arguments()
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    settings = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    arrays = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name: stored_as(array, arguments.weights) for name, array in arrays.items()}
    conversation = Conversation(Config(*map(settings.get, Config._fields)), weights)

    opening = f"<|im_start|>system\n{SYSTEM}"
    for question in questions() if arguments.question is None else [arguments.question]:
        turn = f"<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        prompt, opening = tokenizer.encode(opening + turn).ids, ""
        if len(prompt) >= conversation.room:
            raise SystemExit(f"A conversation has room for {POSITIONS - PIECE} tokens.")
        logits = conversation.read(prompt).block_until_ready()
        if arguments.check and conversation.length == len(prompt):
            check(prompt, logits)
        stream, count, start = DecodeStream(), 0, time.perf_counter()
        for token in conversation.reply(logits, arguments.temperature, arguments.tokens):
            print(stream.step(tokenizer, token) or "", end="", flush=True)
            count += 1
        print(f"\n[{count} tokens, {count / (time.perf_counter() - start):.0f} a second]")


if __name__ == "__main__":
    main()
