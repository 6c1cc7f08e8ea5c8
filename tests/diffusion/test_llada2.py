import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.lora import LoRALinear

from mlx_cache.diffusion import FeatureCache, MaskedDenoiser, generate
from mlx_cache.diffusion.llada2 import LLaDA2Adapter
from tests.diffusion import tiny


def quantized():
    model = tiny.llada2(use_qkv_bias=True)
    nn.quantize(model, group_size=32, bits=4)
    return model


def with_lora():
    model = tiny.llada2()
    for layer in model.layers:
        lora = LoRALinear.from_base(layer.attention.query_key_value, scale=1.0)
        lora.lora_b = 0.1 * mx.random.normal(lora.lora_b.shape)
        layer.attention.query_key_value = lora
    return model


def in_bfloat16():
    model = tiny.llada2(first_k_dense_replace=3)  # a CPU runs experts only in float32
    model.set_dtype(mx.bfloat16)
    return model


VARIANTS = {
    "plain": tiny.llada2,
    "tied, biased, no QK norm": lambda: tiny.llada2(
        tie_word_embeddings=True, use_qkv_bias=True, use_bias=True, use_qk_norm=False
    ),
    "no RoPE": lambda: tiny.llada2(rotary_dim=0),
    "language model alone": lambda: tiny.llada2().language_model,
    "quantized": quantized,
    "LoRA": with_lora,
    "bfloat16": in_bfloat16,
}


@pytest.mark.parametrize("build", VARIANTS.values(), ids=VARIANTS)
def test_logits_are_the_unmodified_models_bit_for_bit(build):
    model = build()
    prompts, blocks = tiny.tokens(2, 6), mx.arange(16) // 4
    mask = (blocks[:, None] >= blocks)[None, None]
    language = getattr(model, "language_model", model)
    body = language.model
    unembed = language.get("lm_head", body.word_embeddings.as_linear)
    denoisers = [
        MaskedDenoiser(model, prompts, cache=cache, block_length=4)
        for cache in (None, FeatureCache(1, 1, 1, 0.25))
    ]
    for step in range(3):
        response = tiny.tokens(2, 10, seed=step)
        canvas = mx.concatenate([prompts, response], axis=1)
        # BLAS rounds by a matrix's height, so the head gets the same rows on both sides.
        expected = unembed(body(canvas, mask=mask)[:, 6:])
        assert mx.allclose(expected, model(canvas, mask=mask).logits[:, 6:], atol=1e-5)
        for denoiser in denoisers:
            assert mx.array_equal(denoiser(response), expected)


@pytest.mark.parametrize("variant", ["plain", "quantized", "LoRA"])
def test_scattered_rows_get_the_features_they_have_in_the_whole_sequence(variant):
    layer = LLaDA2Adapter(VARIANTS[variant]()).layers[1]
    x, rows = mx.random.normal((1, 12, 64)), mx.array([9, 2, 5])
    whole = layer.project(x, mx.arange(12)[None])
    for part, expected in zip(layer.project(x[:, rows], rows[None]), whole, strict=True):
        assert mx.allclose(part, expected[:, :, rows], atol=1e-5)
    assert mx.allclose(layer.values(x), whole[2], atol=1e-5)


def test_generation_matches_mlx_vlms_own_sampler():
    model = tiny.llada2()
    head = model.language_model.lm_head
    head.bias = mx.where(mx.arange(64) >= 62, -1e4, 0.0)  # theirs may emit a mask, and ends at 62
    prompt = tiny.tokens(1, 6)
    theirs = model.language_model.generate(
        prompt, gen_length=10, block_length=4, steps=4, threshold=2.0
    )
    assert generate(model, prompt, max_tokens=10, block_length=4) == theirs.tolist()


def test_the_model_is_left_as_it_was(llada2):
    def identities():
        return [(name, id(part)) for name, part in llada2.named_modules()] + [
            (name, id(array)) for name, array in tree_flatten(llada2.parameters())
        ]

    prompt = tiny.tokens(1, 6)
    parts, logits = identities(), llada2(prompt).logits
    generate(llada2, prompt, max_tokens=8, cache=FeatureCache(), cfg_scale=1.0)
    assert identities() == parts
    assert mx.array_equal(llada2(prompt).logits, logits)
