"""Attention in segments, and on quantized rows, gives stock mlx-lm's answers in less memory."""

import functools
from dataclasses import replace
from pydoc_data.topics import topics

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache import CacheEngine
from mlx_cache.models import measuring
from mlx_cache.models.attention import Attention
from mlx_cache.models.attention_trial import attention_trial
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.store.backends.mlx import MLXBackend
from tests import zoo
from tests.support import ZOO, ask, build, cold, plain_logprobs, run, shared, tokens

LATENT = ["deepseek_v3", "glm4_moe_lite"]
POPULAR = [*LATENT, "llama", "qwen3", "qwen3_5", "gpt_oss", "gemma4_text", "falcon_h1", "llama4"]
# These compute scores in code of their own.
OWN_SCORES = ["gemma2", "plamo2", "deepseek_v32", "deepseek_v41+exact", "glm_moe_dsa"]
OWN_SCORES += ["iquestloopcoder"]


def runner_of(model, segments_nbytes=1, **options):
    runner = MLXRunner(TrackedModel(model, MLXBackend()), Options(**options))
    footprint = measuring.estimate(runner.layouts, runner.options, 0)
    footprint = replace(footprint, segments_nbytes=segments_nbytes)
    runner.footprint = measuring.after_trial(runner, footprint)
    if segments_nbytes == 1:  # in every step, however narrow
        runner.footprint = replace(runner.footprint, segment_key_nbytes=0)
    return runner


def last_logprobs(runner, prompt, cuts):
    cache = runner.new_cache()
    for part in np.split(np.array(prompt[:-1]), cuts):
        runner.feed(cache, part)
        runner.end_step(cache)
    logits = runner.target.model(mx.array([prompt[-1:]]), cache=cache)[0, 0].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits))


@pytest.mark.parametrize("name", [n if n in [*POPULAR, "gemma2"] else zoo.full(n) for n in ZOO])
def test_segments_change_no_answer_and_only_known_models_fail_their_trial(name):
    runner, prompt = runner_of(shared(name)), tokens(90)
    trial, minds_splits = attention_trial(runner), runner.schedule.split_limit is not None
    assert trial.allows_segments == (name not in OWN_SCORES and not minds_splits)
    assert trial.expands_by_head or name not in LATENT
    if trial.allows_segments:
        expected = plain_logprobs(shared(name), prompt)[-1]
        np.testing.assert_allclose(last_logprobs(runner, prompt, [50]), expected, atol=2e-4)


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_segments_of_a_4_bit_bfloat16_model_stay_within_its_rounding(name):
    (model := build(name)).set_dtype(mx.bfloat16)
    nn.quantize(model, group_size=32)
    runner, whole, prompt = runner_of(model), runner_of(model, 1 << 60), tokens(90)
    assert attention_trial(runner).allows_segments
    found, expected = (last_logprobs(each, prompt, [50]) for each in (runner, whole))
    np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.mark.parametrize(
    ("name", "kv_bits"), [("llama", None), ("deepseek_v3", None), ("gpt_oss", 8)]
)
def test_a_wide_step_in_a_long_context_never_builds_its_scores(name, kv_bits):
    options = {"kv_bits": kv_bits, "kv_group_size": 32}
    runner = runner_of(shared(name), 1 << 20, **options)
    cache = runner.cache_of_zeros(4096, quantized=kv_bits is not None)
    measuring.cache_nbytes(cache)
    with measuring.allocating_ahead(0):
        nbytes = measuring.scratch_of(functools.partial(runner.feed, cache, np.array(tokens(256))))
    scores_nbytes = runner.layouts[0].widths.num_heads * 256 * 4096 * 4
    assert nbytes < scores_nbytes
    assert nbytes <= runner.footprint.scratch(256, 4096 + 256)


def test_a_model_whose_segments_differ_fails_the_trial(monkeypatch):
    attend = Attention._attend
    monkeypatch.setattr(Attention, "_attend", lambda *args, **kw: 1.01 * attend(*args, **kw))
    runner = runner_of(build("llama"))
    assert not runner.footprint.needs_segments(2048, 100_000)


@pytest.mark.parametrize("name", ["llama", "gemma4_text", "gpt_oss", "qwen3_5"])
def test_quantized_rows_give_one_answer_in_segments_and_whole_and_it_is_near_the_plain_one(name):
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0}
    prompt, model = tokens(90), shared(name)
    runners = (runner_of(model, nbytes, **options) for nbytes in (1, 1 << 60))
    found, whole = (last_logprobs(runner, prompt, [30]) for runner in runners)
    np.testing.assert_allclose(found, whole, atol=5e-3)
    assert 1e-4 < np.abs(whole - plain_logprobs(model, prompt)[-1]).max() < 0.1


@pytest.mark.full
def test_what_quantized_rows_change_on_real_weights(smollm2):
    """This gives the manual's figures, with ``-s``."""
    model, tokenizer = smollm2
    text = np.array(tokenizer.encode(topics["specialnames"])[:640])

    def logprobs(bits):
        runner = runner_of(model, 1 << 60, kv_bits=bits, quantized_kv_start=0)
        runner.feed(cache := runner.new_cache(), text[:511])
        runner.end_step(cache)
        logits = runner.target.model(mx.array(text[511:-1])[None], cache=cache)[0]
        return np.array(nn.log_softmax(logits))

    plain = logprobs(None)
    for bits, most in ((8, 0.03), (4, 0.5)):
        found = logprobs(bits)
        changes = np.abs(found - plain)[range(128), text[512:]]
        print(bits, changes.mean(), changes.max(), sum(found.argmax(1) == plain.argmax(1)))
        assert 0 < changes.mean() < most


def test_the_library_quantizes_beside_windows_and_its_hit_equals_its_miss():
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 20, "max_tokens": 4}
    options["prefill_step_size"], model, prompt = 32, shared("gpt_oss"), tokens(90)
    with CacheEngine(model, block_size=16) as engine:
        miss, hit = (run(engine.generate_step(prompt, **options)) for _ in range(2))
        assert engine.last_reuse.cached_tokens == 89
        own = make_prompt_cache(model)
        run(engine.generate_step(prompt[:50], **options, prompt_cache=own))
        run(engine.generate_step(prompt[50:], **options, prompt_cache=own))  # which is bypassed
        assert [type(layer).__name__ for layer in own[:2]] == [
            "RotatingKVCache",
            "QuantizedKVCache",
        ]
    np.testing.assert_allclose(hit[1], miss[1], atol=2e-4)
    assert 1e-4 < np.abs(miss[1][0] - cold(model, prompt)[1][0]).max() < 0.1


def test_the_library_narrows_a_step_that_would_not_fit(monkeypatch):
    model, widths, feed = shared("gemma2"), [], MLXRunner.feed
    monkeypatch.setattr(MLXRunner, "feed", lambda *a: widths.append(len(a[2])) or feed(*a))
    with CacheEngine(model) as engine:
        ask(engine, model, tokens(600, 1))
    assert widths == [599]
    widths.clear()
    monkeypatch.setattr(measuring, "default_total_nbytes", lambda: mx.get_active_memory() + 6e6)
    with CacheEngine(model) as engine:
        ask(engine, model, tokens(600, 1))
    assert (sum(widths), 64 <= max(widths) < 400) == (599, True)
