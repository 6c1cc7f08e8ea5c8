"""A model that rounds its activations minds where its prefill is split."""

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest

from mlx_cache import CacheEngine
from mlx_cache.models.probe import _rounds_activations
from tests.support import ask, build, shared, tokenizer, tokens


class Then(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def __call__(self, x):
        return self.function(self.inner(x))


def split_limit(model):
    return CacheEngine(model)._tracked.snapshot().layout.split_limit


def evaluated(x):
    mx.eval(x)
    return x


@pytest.mark.parametrize(
    ("function", "minds"),
    [
        (lambda x: mx.round(x * 16) / 16, True),
        (lambda x: mx.floor(x * 16 + 0.5) / 16, True),
        (lambda x: mx.ceil(x), True),
        (lambda x: mx.from_fp8(mx.to_fp8(x), x.dtype), True),
        (lambda x: mx.dequantize(*mx.quantize(x, 32, 8), group_size=32, bits=8), True),
        (lambda x: mx.round(evaluated(x)), True),
        (lambda x: x * mx.floor(mx.arange(64) / 8), False),
        (lambda x: x + x.argmax(-1, keepdims=True) // 8, False),
        (lambda x: x @ mx.dequantize(*mx.quantize(mx.eye(64))), False),
    ],
)
def test_only_rounding_of_what_depends_on_the_tokens_counts(function, minds):
    model = build("llama", num_hidden_layers=1)
    attention = model.layers[0].self_attn
    attention.v_proj = Then(attention.v_proj, function)
    assert (split_limit(model) is not None) == minds


@pytest.mark.parametrize(("outputs", "minds"), [(["logits"], False), (["A", "B", "logits"], True)])
def test_a_gpus_dequantizing_is_told_from_its_quantizing(outputs, minds):
    lines = ['{ 1 [label ="Quantize", shape=rectangle]; }', '"tokens" -> 1']
    assert _rounds_activations("\n".join(lines + [f'1 -> "{o}"' for o in outputs])) == minds


def test_a_model_that_rounds_its_positions_is_not_limited():
    assert split_limit(shared("llama4")) is None


def test_afm7_gets_a_cold_runs_answer_alone_and_in_a_batch():
    model, chat, prompt = build("afm7"), tokenizer(), tokens(200, 14)
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.quant_key_scale = attention.quant_value_scale = mx.array(0.05)
    engine, options = CacheEngine(model, chat), {"max_tokens": 4, "prefill_step_size": 7}
    engine.prefill(prompt)
    assert "rounds its state" in ask(engine, model, prompt, **options)[1].reason
    assert ask(engine, model, prompt, **options)[1].cached_tokens == 199
    ours = engine.batch_generate([prompt], return_logprobs=True, **options)
    theirs = mlx_lm.batch_generate(model, chat, [prompt], return_logprobs=True, **options)
    np.testing.assert_array_equal(ours.logprobs, theirs.logprobs)
    assert ours.reuse[0].cached_tokens == 199
    branch = engine.batch_generate([[*prompt[:-9], 3]], **options).reuse[0]
    assert (branch.cached_tokens, "rounds its state" in branch.reason) == (0, True)
