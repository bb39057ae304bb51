"""Times two pretrained models in transformers' own Flax classes, only wrapped, beside their peers.

SmolLM2-135M decodes a token with weights of each type. all-MiniLM-L6-v2 encodes sentences.
"""

import argparse
import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.flax import load_file
from timing import best_times

import jaxact

os.environ["USE_TF"] = "0"
import transformers  # noqa: E402

SMOLLM2, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
CORES = len(os.sched_getaffinity(0))
CACHE, PROMPT, BLOCK = 256, 64, 32
# Not every JAX's Python has PyTorch and onnxruntime.
HAS_PEERS = importlib.util.find_spec("torch") is not None


def flax_parameters(name: str) -> dict[str, Any]:
    """The hub's weights under Flax's names."""
    flat = {}
    for key, array in load_file(hf_hub_download(name, "model.safetensors")).items():
        *module, kind = key.split(".")
        if kind == "weight" and "embed" in module[-1]:
            kind = "embedding"
        elif kind == "weight" and array.ndim == 2:
            kind, array = "kernel", array.T
        elif kind == "weight" and module[-1] == "LayerNorm":
            kind = "scale"
        flat[*module, kind] = array.astype(np.float32)
    flat.pop(("embeddings", "position_ids"), None)
    return unflatten_dict(flat)


def is_layer(tree: Any) -> bool:
    return isinstance(tree, dict) and "kernel" in tree


def quantised(params: Any, dtype: Any, block: int | None) -> Any:
    def layer(tree: Any) -> Any:
        if not is_layer(tree):
            return tree
        kernel = tree["kernel"]
        blocks = kernel.reshape(-1, block or len(kernel), kernel.shape[1])
        scale = jnp.abs(blocks).max(1, keepdims=True) / jnp.iinfo(dtype).max
        return {"kernel": jnp.round(blocks / scale).astype(dtype), "scale": scale}

    return jax.tree.map(layer, params, is_leaf=is_layer)


def dequantised(params: Any) -> Any:
    def layer(tree: Any) -> Any:
        if not is_layer(tree) or "scale" not in tree:
            return tree
        kernel = tree["kernel"].astype(np.float32) * tree["scale"]
        return {"kernel": kernel.reshape(-1, kernel.shape[-1])}

    return jax.tree.map(layer, params, is_leaf=is_layer)


def decoding_step(module: Any, params: Any, cache: Any, tokens: Array, positions: Array) -> Any:
    variables = {"params": dequantised(params), "cache": cache}
    mask = jnp.ones((1, CACHE), int)
    output, state = module.apply(variables, tokens, mask, positions, mutable=["cache"])
    return output.logits, state["cache"]


def variants(module: Any, params: Any) -> Iterator[tuple[str, Any, Any]]:
    """A name, a module and its parameters."""
    yield "float32", module, params
    yield "bfloat16", module, jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    yield "int8", module, quantised(params, np.int8, None)
    yield f"int4/{BLOCK}", module, quantised(params, jnp.int4, BLOCK)
    try:
        import qwix
    except ImportError:  # It needs a Flax that runs on this JAX.
        return
    for dtype, block in ("int8", None), ("int4", BLOCK):
        rule = qwix.QuantizationRule(weight_qtype=dtype, tile_size=block)
        model = qwix.quantize_model(module, qwix.PtqProvider([rule]))
        abstract = jax.eval_shape(model.init, jax.random.key(0), *[jnp.ones((1, 1), int)] * 3)
        yield f"Qwix {dtype}", model, qwix.quantize_params(params, abstract["params"])


class Decoder:
    """Decodes the token after the prompt again and again."""

    def __init__(self, step: Callable[..., Any], params: Any, cache: Any) -> None:
        self._params, self._cache = params, jax.tree.map(jnp.copy, cache)
        self._token = jnp.array([[338]]), jnp.array([[PROMPT]])

        def in_place(params: Any, cache: Any, *token: Array) -> Any:
            logits, cache = step(params, cache, *token)
            return logits, jax.tree.map(lambda x: x if x.ndim else x - 1, cache)

        lowered = jax.jit(in_place, donate_argnums=1).lower(params, cache, *self._token)
        self.compiled = lowered.compile()

    def __call__(self) -> Array:
        logits, self._cache = self.compiled(self._params, self._cache, *self._token)
        return logits.block_until_ready()


def torch_decoder(dtype: str) -> Callable[[], object]:
    import torch

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)
    with torch.inference_mode():
        cache = model(torch.arange(PROMPT)[None]).past_key_values

    @torch.inference_mode()
    def step() -> None:
        model(torch.tensor([[338]]), past_key_values=cache)
        cache.crop(PROMPT)

    return step


def smollm2(args: argparse.Namespace) -> None:
    # The class makes a causal mask of this size squared.
    config = transformers.LlamaConfig.from_pretrained(SMOLLM2, max_position_embeddings=CACHE)
    model = transformers.FlaxLlamaForCausalLM(config, _do_init=False)
    params = flax_parameters(SMOLLM2)
    params["lm_head"] = {"kernel": params["model"]["embed_tokens"]["embedding"].T}
    empty = jax.jit(partial(model.init_cache, 1, CACHE))()
    prompt = jnp.arange(PROMPT)[None]
    _, cache = jax.jit(partial(decoding_step, model.module))(params, empty, prompt, prompt)
    stock = Decoder(partial(decoding_step, model.module), params, cache)
    for name, module, own in variants(model.module, params):
        if args.only and name not in args.only:
            continue
        step = partial(decoding_step, module)
        ours = Decoder(jaxact.accelerate(step), own, cache)
        plain = stock if name == "float32" else Decoder(step, own, cache)
        calls: dict[str, Callable[[], object]] = {"jaxact": ours, "JAX": plain}
        calls["JAX in float32"] = stock
        if HAS_PEERS and "float" in name:
            calls["torch"] = torch_decoder(name)
        error = np.abs(ours() - plain()).max()
        times = best_times(calls, args.rounds, turn=0.3)
        seconds, space = times.pop("jaxact"), ours.compiled.memory_analysis().temp_size_in_bytes
        print(
            f"{name:10}{seconds * 1e3:6.2f} ms a token,",
            *(f"{other / seconds:5.2f}× {peer}," for peer, other in times.items()),
            f"{space / 2**20:.1f} MiB, logits within {error:.0e}",
            flush=True,
        )


def minilm(args: argparse.Namespace) -> None:
    model = transformers.FlaxBertModel(
        transformers.BertConfig.from_pretrained(MINILM), _do_init=False
    )
    params, rng = flax_parameters(MINILM), np.random.default_rng(0)

    def encode(params: Any, tokens: Array, mask: Array) -> Array:
        return model(tokens, mask, params=params)[0]

    def run(compiled: Any, *text: Array) -> Array:
        return compiled(params, *text).block_until_ready()

    for batch, length in args.sizes or [(1, 12), (1, 21), (32, 24), (32, 100)]:
        tokens = rng.integers(1000, 20000, (batch, length))
        mask = (np.arange(length) < length - rng.integers(length // 2, size=(batch, 1))).astype(int)
        text = jnp.array(tokens), jnp.array(mask)
        calls: dict[str, Callable[[], Any]] = {
            name: partial(run, jax.jit(fn).lower(params, *text).compile(), *text)
            for name, fn in {"jaxact": jaxact.accelerate(encode), "JAX": encode}.items()
        }
        if HAS_PEERS:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = CORES
            path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
            inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
            session = onnxruntime.InferenceSession(path, options)
            calls["onnxruntime"] = lambda session=session, inputs=inputs: session.run(None, inputs)[
                0
            ]
        for call in calls.values():
            np.testing.assert_allclose(call(), calls["jaxact"](), atol=1e-3)
        times = best_times(calls, args.rounds, turn=0.2)
        seconds = times.pop("jaxact")
        ratios = (f"{other / seconds:5.2f}× {peer}" for peer, other in times.items())
        print(f"{batch:3} × {length:3} tokens {seconds * 1e3:7.2f} ms", *ratios, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["smollm2", "minilm"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", help="SmolLM2's types of weights")
    parser.add_argument("--sizes", type=int, nargs=2, action="append", help="a batch and a length")
    args = parser.parse_args()
    (smollm2 if args.model == "smollm2" else minilm)(args)


if __name__ == "__main__":
    main()
