import random

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

import mlx_cache
from mlx_cache import CacheEngine
from mlx_cache.models.measuring import estimate
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.store.backends.mlx import MLXBackend
from tests import zoo
from tests.api.support import OPTIONS, assert_same_batch
from tests.support import ZOO, ask, build, cold, shared, tokenizer, tokens

SHARED = tokens(40)
PROMPTS = [
    SHARED + tokens(3, 1),
    SHARED + tokens(25, 2),
    tokens(9, 3),
    SHARED + tokens(25, 2)[:12] + [7, 7],
]
# Every layout that is more than plain attention, and one that is not.
NAMES = ["llama"] + [
    name for name, entry in ZOO.items() if set(entry["layout"].split(", ")) != {"KVCache"}
]
SPLIT_DEPENDENT = [name for name, entry in ZOO.items() if entry.get("split_dependent")]


@pytest.mark.parametrize("name", zoo.by_default(NAMES, *zoo.COMMON))
@pytest.mark.slow
def test_a_batch_equals_each_prompt_alone_and_leaves_state_that_serves_a_single_request(name):
    model = build(name)
    engine = CacheEngine(model, tokenizer(), block_size=16)
    limits = OPTIONS["max_tokens"]
    alone = [cold(model, p, max_tokens=n) for p, n in zip(PROMPTS, limits, strict=True)]
    for _ in range(2):
        batch = engine.batch_generate(PROMPTS, **OPTIONS)
        assert batch.token_ids == [reply for reply, _ in alone]
        expected = np.concatenate([logprobs.max(1) for _, logprobs in alone])
        np.testing.assert_allclose(np.concatenate(batch.logprobs), expected, atol=2e-4)
    assert [reuse.cached_tokens for reuse in batch.reuse] == [len(p) - 1 for p in PROMPTS]
    if not ZOO[name].get("split_dependent"):
        for turn in map(list.__add__, PROMPTS, batch.token_ids):
            assert ask(engine, model, [*turn, 5, 6])[1].cached_tokens == len(turn)


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
@pytest.mark.parametrize("store", [True, False])
def test_a_shared_prefix_is_prefilled_once(name, store):
    model, chat = shared(name), tokenizer()
    engine = CacheEngine(model, chat)
    response = engine.batch_generate(PROMPTS, store=store, **OPTIONS)
    assert_same_batch(response, mlx_lm.batch_generate(model, chat, PROMPTS, **OPTIONS))
    assert sum(reuse.cached_tokens for reuse in response.reuse) == 40 + 52
    assert response.stats.prompt_tokens == sum(len(prompt) - 1 for prompt in PROMPTS) - (40 + 52)
    assert bool(engine.stats()["memory_bytes"]) == store


def test_penalties_see_the_skipped_tokens_and_stops_are_kept():
    model = build("llama")
    chat = tokenizer(
        eos=[mlx_lm.batch_generate(model, tokenizer(), PROMPTS, **OPTIONS).token_ids[1][2]]
    )
    options = OPTIONS | {
        "logits_processors": mlx_lm.sample_utils.make_logits_processors(None, 1.1, 99)
    }
    expected = mlx_lm.batch_generate(model, chat, PROMPTS, return_prompt_caches=True, **options)
    for _ in range(2):
        ours = mlx_cache.batch_generate(model, chat, PROMPTS, return_prompt_caches=True, **options)
        assert_same_batch(ours, expected)
        assert [c[0].offset for c in ours.caches] == [c[0].offset for c in expected.caches]


@pytest.mark.parametrize("name", ["gemma3_text", zoo.full("gpt_oss"), "qwen3_next"])
@pytest.mark.parametrize("step", [8, zoo.full(2048)])
@pytest.mark.slow
def test_pieces_of_one_token_change_no_answer(name, step):
    model, chat, draw = shared(name), tokenizer(), random.Random(0)
    engine = CacheEngine(model, chat)
    engine.prefill(SHARED)
    batches = [[[*SHARED, 5, 6], SHARED[:1] + tokens(17, 9)]]
    batches += [
        [
            SHARED[: draw.choice([1, 7, 23, 40])] + tokens(draw.choice([2, 17, 18]), draw.random())
            for _ in range(3)
        ]
        for _ in range(4)
    ]
    for prompts in batches:
        ours = engine.batch_generate(prompts, **OPTIONS | {"max_tokens": 6}, prefill_step_size=step)
        for prompt, reply, logprobs in zip(prompts, ours.token_ids, ours.logprobs, strict=True):
            expected = cold(model, prompt, max_tokens=6)
            assert reply == expected[0]
            np.testing.assert_allclose(logprobs, expected[1].max(1), atol=2e-4)
            ask(engine, model, prompt, store=False)


def test_a_commit_that_fails_costs_no_answer(monkeypatch, caplog):
    model, chat = shared("llama"), tokenizer()
    engine = CacheEngine(model, chat)

    def fail(*arguments):
        raise MemoryError

    monkeypatch.setattr("mlx_cache.store.copying.new_payload", fail)
    expected = mlx_lm.batch_generate(model, chat, PROMPTS, **OPTIONS)
    assert_same_batch(engine.batch_generate(PROMPTS, **OPTIONS), expected)
    ask(engine, model, SHARED)
    assert "could not store" in caplog.text
    assert engine.check() == []


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5"])
def test_the_next_turn_takes_over_what_a_batch_left(name, monkeypatch):
    model = shared(name)
    engine = CacheEngine(model, tokenizer())
    replies = engine.batch_generate(PROMPTS, **OPTIONS).token_ids
    turns = [prompt + reply + [5, 6] for prompt, reply in zip(PROMPTS, replies, strict=True)]
    monkeypatch.setattr(engine._manager.store.backend, "allocate", pytest.fail)
    again = engine.batch_generate(turns[:2], **OPTIONS | {"max_tokens": 2})
    assert again.token_ids == [cold(model, turn, max_tokens=2)[0] for turn in turns[:2]]
    cached = [reuse.cached_tokens for reuse in again.reuse]
    cached += [ask(engine, model, turn)[1].cached_tokens for turn in turns[2:]]
    assert cached == [len(turn) - 2 for turn in turns]


def test_a_prompt_is_restored_only_when_the_batch_has_room_for_it():
    model, restored = shared("llama"), []
    engine = CacheEngine(model, tokenizer())

    def sample(logprobs):
        restored.append(engine.stats()["requests"])
        return logprobs.argmax(-1)

    sizes = {"prefill_batch_size": 2, "completion_batch_size": 2}
    engine.batch_generate([tokens(9, n) for n in range(6)], max_tokens=2, sampler=sample, **sizes)
    assert sorted(set(restored)) == [2, 4, 6]


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5", *SPLIT_DEPENDENT])
def test_a_prompt_that_stands_twice_in_a_batch_is_prefilled_once(name):
    model, prompt = shared(name), tokens(40)
    engine = CacheEngine(model, tokenizer(), block_size=16)
    batch = engine.batch_generate([prompt] * 2, max_tokens=6, return_token_ids=True)
    assert [reuse.cached_tokens for reuse in batch.reuse] == [0, 39]
    assert batch.token_ids == [cold(model, prompt, max_tokens=6)[0]] * 2
    assert engine.check() == []


def test_a_model_that_minds_the_split_shares_an_opening_within_a_batch():
    model, prompts = shared("llama+dynamic_ntk"), [SHARED + tokens(9, n) for n in (1, 2)]
    engine = CacheEngine(model, tokenizer(), block_size=16)
    batch = engine.batch_generate(prompts, max_tokens=6, return_token_ids=True)
    assert [reuse.cached_tokens for reuse in batch.reuse] == [0, len(SHARED)]
    assert batch.token_ids == [cold(model, prompt, max_tokens=6)[0] for prompt in prompts]


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_seed_gives_mlx_lms_samples(name):
    model, chat = shared(name), tokenizer()
    prompts = [tokens(length, length) for length in (30, 9, 21)]
    options = OPTIONS | {"max_tokens": [7, 4, 9], "sampler": mlx_lm.sample_utils.make_sampler(2.0)}
    found = []
    for run in (mlx_lm.batch_generate, mlx_cache.batch_generate):
        mx.random.seed(3)
        found.append(run(model, chat, prompts, **options))
    assert_same_batch(*found)


def test_a_batch_runs_only_what_fits_in_memory_and_leaves_mlxs_limits_alone():
    model, sizes = shared("llama"), []
    prompts = [tokens(600, seed) for seed in range(6)]
    runner = MLXRunner(TrackedModel(model, MLXBackend()), Options())
    footprint = estimate(runner.layouts, runner.options, 1 << 40)
    room = 2.5 * footprint.held(604) + footprint.scratch(16, 604)
    engine = CacheEngine(model, tokenizer(), total_memory=runner.weights_nbytes + int(room * 4 / 3))

    def sample(logprobs):
        sizes.append(len(logprobs))
        return logprobs.argmax(-1)

    mx.eval(mx.zeros(1 << 22))
    store_limit = engine._manager.store.memory.limit
    peak, limit = mx.get_peak_memory(), mx.set_cache_limit(12345678)
    batch = engine.batch_generate(prompts, max_tokens=4, sampler=sample, return_token_ids=True)
    assert (mx.set_cache_limit(limit), max(sizes)) == (12345678, 2)
    assert mx.get_peak_memory() >= peak
    assert engine._manager.store.memory.limit == store_limit
    assert batch.token_ids == [cold(model, prompt, max_tokens=4)[0] for prompt in prompts]


def test_ctrl_c_in_a_batch_keeps_the_prefills():
    def interrupt(logprobs):
        raise KeyboardInterrupt

    model = shared("qwen3_5")
    engine = CacheEngine(model, tokenizer())
    with pytest.raises(KeyboardInterrupt):
        engine.batch_generate(PROMPTS, sampler=interrupt)
    assert [ask(engine, model, p)[1].cached_tokens for p in PROMPTS] == [42, 64, 8, 53]


def test_total_memory_refuses_a_prompt_that_cannot_fit_and_counts_other_batches():
    model, sizes = shared("llama"), []
    engine = CacheEngine(model, tokenizer(), total_memory="6MB")
    with pytest.raises(mlx_cache.InputError, match=r"within total_memory, and one has 9,001"):
        engine.batch_generate([tokens(9), tokens(9000)], max_tokens=1)

    def inner(logprobs):
        sizes.append(len(logprobs))
        return logprobs.argmax(-1)

    def outer(logprobs):
        if len(sizes) == 2:
            engine.batch_generate(prompts, max_tokens=1, sampler=inner, salt="inner")
        return logprobs.argmax(-1)

    prompts = [tokens(200, seed) for seed in range(4)]
    engine.batch_generate(prompts, max_tokens=1, sampler=inner)
    engine.batch_generate(prompts, max_tokens=1, sampler=outer)
    assert max(sizes[2:]) < sizes[0] == 4
