"""The Flax classes of transformers 4.57, keras-hub's backbones, and a model in Flax NNX."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from programs.common import (
    Job,
    Wrap,
    integers,
    normal,
    program,
    random_like,
    training,
    training_by_recipe,
    whole,
)

_WORDS = 8000


def _flax_model(name: str, **sizes: Any) -> tuple[Any, Any]:
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(vocab_size=_WORDS, **sizes), _do_init=False)
    return model, random_like(model.params_shape_tree)


def _padded(batch: int, length: int) -> tuple[Array, Array]:
    """Tokens, and a mask that hides up to half of them."""
    lengths = length - integers(length // 2, batch, 1)
    return integers(_WORDS, batch, length), (jnp.arange(length) < lengths).astype(int)


_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12}


def _bert(batch: int, length: int) -> Job:
    model, params = _flax_model("FlaxBertModel", intermediate_size=1536, **_MINILM)
    return whole(lambda p, *text: model(*text, params=p)[0], params, *_padded(batch, length))


@program("BERT on a batch (transformers)")
def _bert_on_a_batch() -> Job:
    return _bert(8, 128)


@program("BERT on a sentence (transformers)")
def _bert_on_a_sentence() -> Job:
    return _bert(1, 18)


@program("DistilBERT's training, with dropout (transformers)")
def _distilbert() -> Job:
    sizes = {"dim": 256, "hidden_dim": 1024, "n_layers": 4, "n_heads": 4}
    model, params = _flax_model("FlaxDistilBertForSequenceClassification", **sizes)

    def loss(params: Any, tokens: Array, mask: Array, labels: Array) -> Array:
        logits = model(tokens, mask, params=params, dropout_rng=jax.random.key(0), train=True)[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return training(loss, params, *_padded(8, 96), integers(2, 8))


def _generation(name: str, batch: int, prompt: int, new: int, **sizes: Any) -> Job:
    model, params = _flax_model(name, **sizes)
    # `generate` makes its cache by a call without parameters, which is refused before this is set.
    model._is_initialized, model.params = True, params

    def generate(params: Any, tokens: Array) -> Array:
        options = {"max_new_tokens": new, "pad_token_id": 0, "eos_token_id": _WORDS}
        return model.generate(tokens, params=params, **options).sequences

    return whole(generate, params, integers(_WORDS, batch, prompt))


@program("Llama's generation (transformers)", chaotic=True)
def _llama() -> Job:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 1024}
    return _generation("FlaxLlamaForCausalLM", 1, 256, 32, **sizes, **heads)


@program("GPT-2's generation (transformers)", held_out=True, chaotic=True)
def _gpt2() -> Job:
    return _generation("FlaxGPT2LMHeadModel", 2, 96, 24, n_embd=512, n_layer=4, n_head=8)


@program("BART's training (transformers)", held_out=True)
def _bart() -> Job:
    half = {"ffn_dim": 1024, "layers": 2, "attention_heads": 8}
    sizes = {f"{part}_{key}": half[key] for part in ("encoder", "decoder") for key in half}
    model, params = _flax_model("FlaxBartForConditionalGeneration", d_model=256, **sizes)

    def loss(params: Any, tokens: Array, mask: Array, target: Array) -> Array:
        logits = model(tokens, mask, target[:, :-1], params=params)[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, target[:, 1:]).mean()

    return training(loss, params, *_padded(4, 160), integers(_WORDS, 4, 49))


@program("transformer's training, by the recipe (Flax NNX)")
def _nnx_transformer() -> Job:
    from flax import nnx

    class Block(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            self.first, self.second = nnx.LayerNorm(128, rngs=rngs), nnx.LayerNorm(128, rngs=rngs)
            self.attend = nnx.MultiHeadAttention(4, 128, decode=False, rngs=rngs)
            self.up, self.down = nnx.Linear(128, 512, rngs=rngs), nnx.Linear(512, 128, rngs=rngs)

        def __call__(self, x: Array) -> Array:
            x += self.attend(self.first(x), mask=nnx.make_causal_mask(x[..., 0]))
            return x + self.down(nnx.gelu(self.up(self.second(x))))

    shapes = nnx.eval_shape(lambda: nnx.Sequential(*(Block(nnx.Rngs(0)) for _ in range(3))))
    graph, state = nnx.split(shapes)

    def loss(wrap: Wrap, state: Any, x: Array) -> Array:
        return jnp.mean((wrap(nnx.merge(graph, state))(x) - x) ** 2)

    return training_by_recipe(
        lambda wrap: partial(loss, wrap), random_like(state), normal(8, 192, 128)
    )


def _backbone(model: Any, inputs: Any) -> Job:
    groups = model.trainable_variables, model.non_trainable_variables
    state = [[variable.value for variable in group] for group in groups]
    return whole(lambda state, inputs: model.stateless_call(*state, inputs)[0], state, inputs)


@program("Llama's prefill (keras-hub)")
def _keras_llama() -> Job:
    import keras_hub

    model = keras_hub.models.LlamaBackbone(_WORDS, 4, 8, 512, 1408, 2)
    return _backbone(model, dict(zip(("token_ids", "padding_mask"), _padded(2, 256), strict=True)))


@program("ViT (keras-hub)", held_out=True)
def _keras_vit() -> Job:
    import keras_hub

    model = keras_hub.models.ViTBackbone((224, 224, 3), 16, 4, 6, 384, 1536)
    return _backbone(model, normal(2, 224, 224, 3))
