"""``engine.score``. The oracle is one plain pass of stock mlx-lm's model."""

import warnings

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache
from mlx_lm.utils import load_tokenizer

from mlx_cache import CacheEngine, InputError
from mlx_cache.api.continuations import encode_pairs
from mlx_cache.models.compat import counting_passes
from tests.support import (
    LAYOUTS,
    ZOO,
    assert_scores,
    build,
    folder_nbytes,
    plain_logprobs,
    shared,
    tokenizer,
    tokens,
)

EXAMPLES = tokens(90)
ENDINGS = [[7], tokens(2, 1), tokens(9, 2), [7]]
OTHERS = [pytest.param(name, marks=pytest.mark.full) for name in ZOO if name not in LAYOUTS]


@pytest.mark.parametrize("name", [*LAYOUTS, *OTHERS])
def test_a_miss_a_branch_and_a_repeat_after_a_restart_equal_a_plain_pass(name, tmp_path):
    model, first, second = shared(name), EXAMPLES + tokens(20, 3), EXAMPLES + tokens(20, 4)
    with CacheEngine(model, cache_dir=tmp_path, block_size=16) as engine:
        assert assert_scores(engine, model, first, ENDINGS).cached_tokens == 0
        branch = assert_scores(engine, model, second, ENDINGS[1:3])
    with CacheEngine(model, cache_dir=tmp_path, block_size=16) as engine:
        repeat = assert_scores(engine, model, second, ENDINGS[2:])
        assert engine.check() == []
    if ZOO[name].get("split_dependent") and branch.reason.startswith("bypassed: past token"):
        return
    assert branch.cached_tokens >= len(first) - 32
    assert (repeat.cached_tokens, repeat.tier) == (len(second) - 1, "disk")


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
@pytest.mark.parametrize("length", [1, 2, 30])
def test_prompts_and_continuations_of_any_number_of_steps(name, length):
    model = shared(name)
    engine = CacheEngine(model)
    for _ in range(2):
        assert_scores(engine, model, tokens(length), ENDINGS[1:3], prefill_step_size=7)


def test_only_the_likeliest_continuation_is_greedy():
    model, best = shared("llama"), []
    for _ in range(3):
        best.append(int(plain_logprobs(model, EXAMPLES + best)[-1].argmax()))
    endings = [best, best[:1], [*best[:2], best[2] ^ 1], [best[0] ^ 1]]
    scores = CacheEngine(model).score(EXAMPLES, endings)
    assert [score.is_greedy for score in scores] == [True, True, False, False]


def test_only_the_prompt_is_stored_and_generating_shares_it():
    engine = CacheEngine(shared("llama"))
    assert engine.score(EXAMPLES, []) == []
    engine.score(EXAMPLES, ENDINGS, store=False)
    engine.score(EXAMPLES, ENDINGS, salt="another")
    assert engine.explain(EXAMPLES).reuse.matched_tokens == 0
    engine.score(EXAMPLES, ENDINGS)
    list(engine.generate_step(EXAMPLES + ENDINGS[2], max_tokens=1))
    assert engine.last_reuse.matched_tokens == engine.last_reuse.cached_tokens == len(EXAMPLES)


@pytest.mark.parametrize("name", ["qwen3_next", "gemma3_text"])
@pytest.mark.parametrize("question_tokens", [6, 45])
def test_examples_with_no_template_are_prefilled_once_across_restarts(
    name, question_tokens, tmp_path
):
    model, examples, count = shared(name), tokens(400), 6
    run = 0
    for seed in range(1, count + 1):
        with CacheEngine(model, cache_dir=tmp_path) as engine, counting_passes(model) as widths:
            engine.score(examples + tokens(question_tokens, seed), [[5], [6]])
        run += sum(widths)
    assert run <= 1.2 * (len(examples) + count * question_tokens)


def test_a_model_that_minds_the_split_is_cached_only_within_its_limit():
    model = shared("plamo3")
    engine = CacheEngine(model)
    limit = engine._tracked.snapshot().layout.split_limit.num_tokens
    prompt = tokens(limit - 1)
    reuses = [assert_scores(engine, model, prompt, [tokens(n, 1)]) for n in (2, 2, 9)]
    assert [reuse.cached_tokens for reuse in reuses] == [0, limit - 2, 0]
    assert reuses[2].reason.startswith(f"bypassed: past token {limit} ")


def test_a_model_that_is_bypassed_is_scored_all_the_same():
    class Unknown(KVCache):
        pass

    model = build("llama")
    model.make_cache = lambda: [Unknown() for _ in model.layers]
    with pytest.warns(UserWarning, match="Unknown"):
        reuse = assert_scores(CacheEngine(model), model, EXAMPLES, ENDINGS)
    assert reuse.reason.startswith("bypassed")


def test_memory_does_not_grow_with_the_number_of_continuations():
    engine, prompt, peaks = CacheEngine(shared("llama")), tokens(600), []
    for count in (1, 2, 24):
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        engine.score(prompt, [tokens(4, seed) for seed in range(count)])
        peaks.append(mx.get_peak_memory() - before)
    assert peaks[2] <= 1.25 * peaks[1]


@pytest.fixture(scope="module")
def subword(smollm2_folder):
    from transformers import AutoTokenizer

    words = AutoTokenizer.from_pretrained(smollm2_folder)
    return CacheEngine(model := build("llama", vocab_size=len(words)), words), model, words


@pytest.mark.parametrize(
    ("prompt", "ending"),
    [("Answer:", " Paris"), ("Answer: ", "Paris"), ("Say\n\n", "yes"), ("It is some", "thing new")],
)
def test_text_is_tokenized_as_lm_eval_does(subword, prompt, ending):
    template = pytest.importorskip("lm_eval.api.model").TemplateLM
    engine, model, words = subword

    class Harness:
        backend, tok_encode = "causal", staticmethod(words.encode)

    context, expected = template._encode_pair(Harness, prompt, ending)
    [score] = engine.score(prompt, [ending])
    assert (score.tokens, engine.last_reuse.prompt_tokens) == (expected, len(context))
    rows = plain_logprobs(model, context + expected[:-1])[-len(expected) :]
    np.testing.assert_allclose(score.token_logprobs, rows[range(len(rows)), expected], atol=2e-4)


def test_text_and_ids_may_be_mixed_and_a_continuation_needs_a_token_of_its_own(subword):
    engine, _, words = subword
    ids, prompt = words.encode("Paris"), words.encode("Answer: ")
    as_ids, as_text = engine.score("Answer: ", [ids, "Paris"])
    assert as_text.tokens == words.encode(" Paris")
    assert as_ids.logprob == pytest.approx(engine.score(prompt, ["Paris"])[0].logprob, abs=2e-4)
    with pytest.raises(InputError, match="continuation 1 has no token of its own"):
        engine.score("It is some", [" day", "thing"])


@pytest.mark.parametrize(
    ("endings", "options", "cause"),
    [
        ("yes", {}, "continuations must be a list"),
        ([3, 4], {}, "continuation 0 must be text or a list"),
        (["a", ""], {}, "continuation 1 is empty"),
        ([[]], {}, "continuation 0 must be text or a list of one or more"),
        ([[3], [3, 256]], {}, "token 1 of continuation 1 has the id 256"),
        (["a"], {"kv_bits": 4}, "score takes no kv_bits"),
        (["a"], {"max_kv_size": 64}, "score takes no max_kv_size"),
        (["a"], {"draft_model": nn.Module()}, "score takes no draft_model"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(endings, options, cause):
    engine = CacheEngine(shared("llama"), tokenizer())
    with pytest.raises(InputError, match=cause):
        engine.score("A prompt", endings, **options)
    assert engine.stats()["requests"] == 0


def test_an_evaluation_on_a_hybrid_does_not_push_a_chat_out(tmp_path):
    model, chat = shared("qwen3_next"), tokens(300, 99)
    with CacheEngine(model, cache_dir=tmp_path, block_size=16) as engine:
        list(engine.generate_step(chat, max_tokens=1))
        for seed in range(1, 4):
            engine.score(EXAMPLES + tokens(8, seed), [[7]])
    limit = 2 * folder_nbytes(tmp_path)
    with CacheEngine(model, cache_dir=tmp_path, block_size=16, disk_limit=limit) as engine:
        for seed in range(4, 36):
            engine.score(EXAMPLES + tokens(8, seed), [[7]])
            engine.flush()
        assert engine.stats()["disk_bytes_written"] > limit
    with CacheEngine(model, cache_dir=tmp_path, block_size=16) as engine:
        assert engine.explain(chat).reuse.cached_tokens == len(chat) - 1


def test_a_text_continuation_does_not_keep_a_copy_of_its_prompt():
    pairs = encode_pairs("a long prompt " * 50, ["yes", "no"], tokenizer())
    assert [ending.base for _, ending in pairs] == [None, None]


def test_a_token_that_spans_the_prompts_end_gets_a_warning(smollm2_folder):
    real = load_tokenizer(smollm2_folder)
    with pytest.warns(UserWarning, match="end the prompt where a word ends"):
        encode_pairs("The capital is P", ["aris."], real)
    with warnings.catch_warnings(action="error"):
        encode_pairs("The capital is ", np.array(["Paris.", "Prague."]), real)
