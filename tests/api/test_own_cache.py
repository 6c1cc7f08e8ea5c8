"""A caller's own ``prompt_cache``, against what stock mlx-lm leaves in one."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import KVCache, make_prompt_cache, trim_prompt_cache

from mlx_cache import CacheEngine
from mlx_cache.layers import state
from tests.support import LAYOUTS, ask, assert_same, cold, prefilled, run, shared, tokenizer, tokens

PROMPT = tokens(70)
QUANTIZED = {"kv_bits": 8, "kv_group_size": 32, "prefill_step_size": 16}


def objects(cache):
    return [*cache, *(leaf.layer for leaf in state.leaves(cache))]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in LAYOUTS),
        ("llama", {"max_tokens": 0}),
        *(("llama", QUANTIZED | {"quantized_kv_start": at}) for at in (0, 69, 72)),
    ],
)
def test_an_empty_one_hits_and_is_left_as_mlx_lm_leaves_it(name, options):
    model, options = shared(name), {"max_tokens": 4} | options
    engine, theirs = CacheEngine(model), make_prompt_cache(model)
    expected = list(generate_step(mx.array(PROMPT), model, prompt_cache=theirs, **options))
    kinds, counts = list(map(type, objects(theirs))), state.token_counts(theirs)
    following = cold(model, [5, 6, 7], prompt_cache=theirs)
    for cached in (0, 69):
        own = make_prompt_cache(model)
        before = objects(own)
        ours = list(engine.generate_step(PROMPT, prompt_cache=own, **options))
        assert engine.last_reuse.cached_tokens == cached
        if ours or expected:
            assert_same(run(ours), run(expected))
        assert (list(map(type, objects(own))), state.token_counts(own)) == (kinds, counts)
        if "kv_bits" not in options:
            assert all(a is b for a, b in zip(before, objects(own), strict=True))
        assert_same(cold(model, [5, 6, 7], prompt_cache=own), following)


def test_it_gets_no_row_of_the_prompt_whose_arrays_it_takes_over():
    model = shared("llama")
    engine, own = CacheEngine(model), make_prompt_cache(model)
    ask(engine, model, PROMPT)
    run(engine.generate_step(PROMPT[:50], prompt_cache=own, max_tokens=1))
    assert (engine.last_reuse.cached_tokens, own[0].offset) == (49, 51)
    assert not own[0].keys[..., 51:, :].any()


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_what_its_owner_does_to_it_between_tokens_is_not_stored(name):
    model = shared(name)
    engine, own = CacheEngine(model), make_prompt_cache(model)
    steps = engine.generate_step(PROMPT, prompt_cache=own)
    token, _ = next(steps)
    trim_prompt_cache(own, 9)
    model(mx.array([tokens(9, 1)]), cache=own)
    steps.close()
    assert ask(engine, model, [*PROMPT, token, 5])[1].cached_tokens == 69


@pytest.mark.parametrize(
    "make",
    [
        lambda model: prefilled(model, tokens(5, 1)),
        lambda model: [KVCache()] * len(model.layers),
        lambda model: [KVCache().to_quantized(32, 8) for _ in model.layers],
        lambda model: tuple(make_prompt_cache(model)),
    ],
)
def test_any_other_is_bypassed(make):
    model = shared("llama")
    engine = CacheEngine(model)
    engine.prefill(PROMPT[:9])
    held, prompt = engine.stats()["memory_bytes"], PROMPT[:1]
    ours = run(engine.generate_step(prompt, prompt_cache=make(model), max_tokens=4))
    assert_same(ours, cold(model, prompt, prompt_cache=make(model)))
    assert engine.last_reuse.reason.startswith("bypassed: the caller's prompt_cache")
    assert engine.stats()["memory_bytes"] == held


def test_a_batch_hits_with_empty_ones_only():
    model, chat, prompts = shared("llama"), tokenizer(), [PROMPT, PROMPT[:30]]
    engine = CacheEngine(model, chat)
    engine.prefill(PROMPT)
    for first, cached in [(make_prompt_cache(model), [69, 29]), (prefilled(model, [7]), [0, 0])]:
        options = {"prompt_caches": [first, None], "max_tokens": 2, "return_logprobs": True}
        ours = engine.batch_generate(prompts, **options)
        expected = mlx_lm.batch_generate(model, chat, prompts, **options)
        np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=2e-4)
        assert [reuse.cached_tokens for reuse in ours.reuse] == cached
