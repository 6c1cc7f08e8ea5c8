"""``batch_generate`` without padding behaves as it does with it."""

import copy

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.models.cache import BatchKVCache
from mlx_lm.sample_utils import make_logits_processors

from mlx_cache import CacheEngine
from tests.api.support import OPTIONS, assert_same_batch
from tests.support import ask, build, cold, shared, tokenizer, tokens, unseen

LONG = tokens(300)
PROMPTS = [LONG + tokens(3, 1), tokens(9, 3), [7], LONG[:40] + tokens(5, 2)]


@pytest.mark.parametrize(
    ("name", "lengths", "is_padded"),
    [
        ("llama", [30, 20, 45], True),
        ("llama", [300, 20, 45], False),
        ("llama", [520, 520], False),
        ("jamba", [30, 20, 45], False),
    ],
)
def test_only_short_prompts_of_like_length_are_padded(name, lengths, is_padded, monkeypatch):
    engine, merged, merge = CacheEngine(shared(name), tokenizer()), [], BatchKVCache.merge
    engine.batch_generate([[5, 6]], max_tokens=1)  # which makes the trials
    monkeypatch.setattr(
        BatchKVCache, "merge", unseen(lambda caches: merged.append(1) or merge(caches))
    )
    engine.batch_generate([tokens(n, seed) for seed, n in enumerate(lengths)], max_tokens=1)
    assert bool(merged) == is_padded


@pytest.mark.parametrize(("name", "size"), [("llama", 32), ("gemma3_text", 2), ("lfm2", 2)])
def test_replies_stops_penalties_caches_and_statistics_are_mlx_lms(name, size):
    model = shared(name)
    options = OPTIONS | {"logits_processors": make_logits_processors(None, 1.1, 400)}
    stop = mlx_lm.batch_generate(model, tokenizer(), PROMPTS, **options).token_ids[1][2]
    chat = tokenizer(eos=[stop])
    options |= {
        "return_prompt_caches": True,
        "prefill_batch_size": 2,
        "completion_batch_size": size,
    }
    expected, engine = (
        mlx_lm.batch_generate(model, chat, PROMPTS, **options),
        CacheEngine(model, chat),
    )
    for cached, prefilled in (([40, 0, 0, 0], 262 + 8 + 44), ([302, 8, 0, 44], 0)):
        ours = engine.batch_generate(PROMPTS, **options)
        assert_same_batch(ours, expected)
        assert [reuse.cached_tokens for reuse in ours.reuse] == cached
        assert ours.stats.prompt_tokens == prefilled
        assert ours.stats.generation_tokens == expected.stats.generation_tokens
        assert 0 < ours.stats.decode_time < ours.stats.wall_time
        for cache, theirs in zip(ours.caches, expected.caches, strict=True):
            logits = [model(mx.array([[5]]), cache=each) for each in (cache, copy.deepcopy(theirs))]
            assert mx.allclose(*logits, atol=2e-4)
    turn = PROMPTS[0] + ours.token_ids[0]  # the caller has written to its cache since
    assert ask(engine, model, [*turn, 6, 6])[1].cached_tokens >= len(turn)
    assert engine.check() == []


def test_the_sampler_draws_for_all_at_once_and_prompts_wait_for_room():
    engine, seen = CacheEngine(shared("llama"), tokenizer()), []

    def sample(logprobs):
        seen.append((len(logprobs), engine.stats()["requests"]))
        return logprobs.argmin(-1)

    sizes = {"prefill_batch_size": 1, "completion_batch_size": 2}
    ours = engine.batch_generate(PROMPTS, sampler=sample, **OPTIONS | sizes | {"max_tokens": 2})
    assert seen == [(2, 2)] * 3 + [(2, 4)] * 3
    assert ours.token_ids == [
        cold(shared("llama"), prompt, max_tokens=2, sampler=lambda x: x.argmin(-1))[0]
        for prompt in PROMPTS
    ]


def test_long_replies_are_stored_across_wraps_of_the_ring():
    model = shared("gemma3_text")
    engine = CacheEngine(model, tokenizer(), block_size=16)
    replies = engine.batch_generate(PROMPTS[:2], max_tokens=45, return_token_ids=True).token_ids
    for prompt, reply in zip(PROMPTS, replies, strict=False):
        assert ask(engine, model, [*prompt, *reply[:30], 1, 1])[1].cached_tokens == len(prompt) + 30


@pytest.mark.filterwarnings("ignore:.*BatchGenerator.__del__")  # of one that was never made
def test_an_unknown_option_is_refused_and_max_kv_size_stays_mlx_lms():
    model, chat = build("qwen3"), tokenizer()
    engine = CacheEngine(model, chat)
    with pytest.raises(TypeError, match="temperature"):
        engine.batch_generate(PROMPTS, temperature=1)
    ours = engine.batch_generate(PROMPTS, max_kv_size=32, **OPTIONS)
    assert_same_batch(ours, mlx_lm.batch_generate(model, chat, PROMPTS, max_kv_size=32, **OPTIONS))
    assert ours.reuse[0].reason.startswith("bypassed")
