"""Small versions of models that other people wrote. Each attention and norm must be found."""

from collections import Counter

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, on_cpu, quick_jit, uses_of

import jaxact
from jaxact import accelerate

# keras-hub warns of how its own T5 passes masks on.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(3, 30, (2, 6), np.int32)
MASK = (np.arange(6) < np.array([[6], [4]])).astype(np.int32)
IMAGES = np.random.default_rng(0).standard_normal((2, 8, 8, 3), np.float32)


def randomized(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.uniform(-0.3, 0.5, x.shape).astype(x.dtype), shapes)


def in_transformers(name, *inputs, train=False, **sizes):
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(vocab_size=32, **sizes), _do_init=False)
    options = {"train": True, "dropout_rng": KEY} if train else {}

    def apply(params, *inputs):
        return model(*inputs, params=params, **options)[0]

    return apply, (randomized(model.params_shape_tree), *(inputs or (TOKENS, MASK)))


def in_keras_hub(name, *sizes, inputs=None, **options):
    import keras
    import keras_hub

    # Initialising each variable would compile a program for it.
    with keras.StatelessScope(initialize_variables=False):
        model = getattr(keras_hub.models, name)(*sizes, **options)
    for variable in model.variables:
        variable._initializer = lambda shape, dtype: randomized(np.zeros(shape, dtype))
    keras.src.backend.common.variables.initialize_all_variables()
    groups = model.trainable_variables, model.non_trainable_variables
    state = [[variable.value for variable in group] for group in groups]
    if inputs is None:
        given = {"token_ids": TOKENS, "padding_mask": MASK, "segment_ids": 0 * MASK}
        inputs = {key: given[key] for key in model.input}
    return lambda state, inputs: model.stateless_call(*state, inputs)[0], (state, inputs)


def in_haiku(forward, x):
    network = hk.transform_with_state(forward)
    variables = randomized(jax.eval_shape(network.init, KEY, x))
    return lambda variables, x: network.apply(*variables, None, x)[0], (variables, x)


def haiku_transformer(x):
    attend = hk.MultiHeadAttention(2, 4, w_init=jnp.zeros, model_size=3)
    y = hk.LayerNorm(-1, True, True)(x)
    x += attend(y, y, y, jnp.tri(8, dtype=bool)[None, None])
    return hk.RMSNorm(-1)(x + hk.nets.MLP([8, 3], activation=jax.nn.gelu)(x))


def haiku_resnet(x):
    block = hk.nets.ResNet.BlockV1(
        4, 1, True, {"create_scale": True, "create_offset": True, "decay_rate": 0.9}, False
    )
    return hk.GroupNorm(2)(block(x, is_training=True, test_local_stats=False))


def in_equinox():
    layers = eqx.filter_eval_shape(
        lambda: (
            eqx.nn.LayerNorm(3),
            eqx.nn.MultiheadAttention(2, 3, qk_size=4, vo_size=4, key=KEY),
            eqx.nn.RMSNorm(3),
            eqx.nn.MLP(3, 3, 8, 1, jax.nn.gelu, key=KEY),
        )
    )
    shapes, static = eqx.partition(layers, lambda x: isinstance(x, jax.ShapeDtypeStruct))

    def block(params, x):
        first, attend, second, perceptron = eqx.combine(params, static)
        y = jax.vmap(first)(x)
        x += attend(y, y, y, jnp.tri(8, dtype=bool))
        return x + jax.vmap(perceptron)(jax.vmap(second)(x))

    return jax.vmap(block, (None, 0)), (randomized(shapes), IMAGES[:, 0])


GEMMA_2 = {
    "attention_logit_soft_cap": 0.5,
    "use_post_attention_norm": True,
    "use_post_ffw_norm": True,
    "use_sliding_window_attention": True,
    "sliding_window_size": 3,
}
BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
LLAMA = {**BERT, "num_key_value_heads": 1, "max_position_embeddings": 8}
DISTILBERT = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
GPT = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
BART = {
    "d_model": 8,
    **{
        f"{part}_{key}": size
        for part in ("encoder", "decoder")
        for key, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 8)]
    },
}
PIXELS = {"image_size": 8, "patch_size": 4, **BERT}

# How to build each, and its numbers of attentions and of norms.
ARCHITECTURES = {
    "BERT": (lambda: in_transformers("FlaxBertModel", **BERT), 1, 3),
    "DistilBERT": (lambda: in_transformers("FlaxDistilBertModel", **DISTILBERT), 1, 3),
    "ALBERT": (lambda: in_transformers("FlaxAlbertModel", embedding_size=4, **BERT), 1, 3),
    "RoFormer": (lambda: in_transformers("FlaxRoFormerModel", **BERT), 1, 3),
    "GPT-2": (lambda: in_transformers("FlaxGPT2Model", **GPT), 1, 3),
    "GPT-J": (lambda: in_transformers("FlaxGPTJModel", rotary_dim=2, **GPT), 1, 2),
    "BLOOM": (lambda: in_transformers("FlaxBloomModel", hidden_size=8, n_layer=1, n_head=2), 1, 4),
    "Llama": (lambda: in_transformers("FlaxLlamaModel", **LLAMA), 1, 3),
    "Gemma": (lambda: in_transformers("FlaxGemmaModel", head_dim=4, **LLAMA), 1, 3),
    "BART": (lambda: in_transformers("FlaxBartModel", TOKENS, MASK, TOKENS, **BART), 3, 7),
    "ViT": (lambda: in_transformers("FlaxViTModel", IMAGES.transpose(0, 3, 1, 2), **PIXELS), 1, 3),
    "keras-hub Llama": (lambda: in_keras_hub("LlamaBackbone", 32, 1, 2, 8, 8, 1), 1, 3),
    "keras-hub BERT": (lambda: in_keras_hub("BertBackbone", 32, 1, 2, 8, 8), 1, 3),
    "keras-hub GPT-2": (lambda: in_keras_hub("GPT2Backbone", 32, 1, 2, 8, 8), 1, 3),
    "keras-hub Gemma": (lambda: in_keras_hub("GemmaBackbone", 32, 1, 2, 1, 8, 8, 4), 1, 3),
    "keras-hub Mistral": (lambda: in_keras_hub("MistralBackbone", 32, 1, 2, 8, 8, 1), 1, 3),
    "keras-hub BLOOM": (lambda: in_keras_hub("BloomBackbone", 32, 1, 2, 8, 8), 1, 4),
    "keras-hub Falcon": (lambda: in_keras_hub("FalconBackbone", 32, 1, 2, 8, 8), 1, 3),
    "keras-hub DeBERTa": (
        lambda: in_keras_hub(
            "DebertaV3Backbone", 32, 1, 2, 8, 8, bucket_size=4, max_sequence_length=8
        ),
        1,
        4,
    ),
    "keras-hub T5": (
        lambda: in_keras_hub(
            "T5Backbone",
            32,
            1,
            2,
            8,
            8,
            inputs={
                f"{part}_{key}": x
                for part in ("encoder", "decoder")
                for key, x in [("token_ids", TOKENS), ("padding_mask", MASK)]
            },
        ),
        3,
        7,
    ),
    "keras-hub ViT": (
        lambda: in_keras_hub("ViTBackbone", (8, 8, 3), 4, 1, 2, 8, 8, inputs=IMAGES),
        1,
        3,
    ),
    "Haiku transformer": (lambda: in_haiku(haiku_transformer, IMAGES[:, 0]), 1, 2),
    "Haiku ResNet": (lambda: in_haiku(haiku_resnet, IMAGES), 0, 4),
    "keras-hub Gemma 2": (
        lambda: in_keras_hub("GemmaBackbone", 32, 2, 2, 1, 8, 8, 4, **GEMMA_2),
        2,
        9,
    ),
    "keras-hub gpt-oss": (lambda: in_keras_hub("GptOssBackbone", 32, 1, 2, 8, 8, 1, 2), 1, 3),
    "DistilBERT with dropout": (
        lambda: in_transformers(
            "FlaxDistilBertModel", train=True, dim=8, n_layers=1, n_heads=2, hidden_dim=8
        ),
        1,
        3,
    ),
    "BERT with dropout": (lambda: in_transformers("FlaxBertModel", train=True, **BERT), 1, 3),
    "Equinox transformer": (in_equinox, 1, 2),
}


def counts(fn, *args):
    """Those of its attentions and its norms, or of their gradients."""
    names = Counter(use.operator.name for use in uses_of(fn, *args))
    norms = sum(names[f"{kind}_norm"] for kind in ("layer", "rms", "group", "batch"))
    return names["dot_product_attention"], norms


def left_besides_small_products(fn, *args):
    return [one for one in jaxact.explain(fn, *args).left if one.operator != "dot_general"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_attention_and_norm_is_found(name):
    build, *wanted = ARCHITECTURES[name]
    fn, args = build()
    assert not left_besides_small_products(accelerate(fn), *args)
    assert counts(accelerate(fn), *args) == tuple(wanted)


@pytest.mark.thorough
@pytest.mark.many_cases
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_training_step_is_swapped_whole_and_computes_the_same(name):
    fn, (params, *inputs) = ARCHITECTURES[name][0]()

    def loss(params):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(fn(params, *inputs)))

    step = jax.value_and_grad(loss, allow_int=True)
    assert not left_besides_small_products(accelerate(step), params)
    with on_cpu():
        got, want = (quick_jit(f)(params) for f in (accelerate(step), step))
    assert_close(
        *([x for x in jax.tree.leaves(y) if x.dtype == np.float32] for y in (got, want)), 2e-4
    )
