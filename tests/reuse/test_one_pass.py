"""Window and recurrent models make the passes that stock mlx-lm makes, and stay exact."""

import functools

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from mlx_cache import CacheEngine
from mlx_cache.models import segments
from mlx_cache.models.compat import counting_passes
from mlx_cache.store.behaviour import PROBE_TOKENS
from tests import zoo
from tests.support import ZOO, ask, build, cold, prefilled, shared, tokenizer, tokens, unseen

PROBE = len(PROBE_TOKENS)  # the library's one pass more, which checks the model's behaviour
HYBRIDS = [
    name
    for name, entry in ZOO.items()
    if any(kind in entry["layout"] for kind in ("Rotating", "Chunked", "Arrays", "LayerCache"))
]
# The first hands its modules no cache, and the second has a cache class of its own.
CUT = ["baichuan_m1", "deepseek_v41+exact"]
SPLIT_DEPENDENT = [name for name in HYBRIDS if ZOO[name].get("split_dependent")]
WINDOWS = ["gemma3_text", "gpt_oss", "llama4", "gemma3n", "mimo_v2_flash"]


def chat(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return tokenizer().apply_chat_template(messages, add_generation_prompt=True)


@pytest.mark.parametrize(
    "name", zoo.per_layout(name for name in HYBRIDS if name not in SPLIT_DEPENDENT)
)
@pytest.mark.slow
def test_a_request_makes_the_passes_of_mlx_lm_for_its_uncached_tokens(name):
    model, options = build(name), {"max_tokens": 2, "prefill_step_size": 48}
    engine, prompt = CacheEngine(model, tokenizer()), chat("Answer in one line.", "Why is it so?")
    for _ in range(2):
        with counting_passes(model) as ours:
            reply = [token for token, _ in engine.generate_step(prompt, **options)]
        with counting_passes(model) as theirs:
            cold(model, prompt[engine.last_reuse.cached_tokens :], **options)
        assert (ours != [PROBE, *theirs]) == (name in CUT)
        prompt = prompt + reply + tokens(30, 1)


@pytest.mark.parametrize("name", ["qwen3_5", "mamba2", "falcon_h1", "gear", "gemma3_text"])
@pytest.mark.slow
def test_a_batch_makes_the_passes_of_mlx_lms_and_leaves_exact_checkpoints(name):
    model, prompts = shared(name), [tokens(length, length) for length in (60, 45, 44, 43, 18)]
    engine = CacheEngine(model, tokenizer())
    engine.batch_generate([[5, 6]], max_tokens=1)  # which makes the trials
    with counting_passes(model) as ours:
        found = engine.batch_generate(prompts, max_tokens=2)
    with counting_passes(model) as theirs:
        assert found.texts == mlx_lm.batch_generate(model, tokenizer(), prompts, max_tokens=2).texts
    assert ours == [PROBE, *theirs]
    for prompt in prompts[:4]:
        cached = ask(engine, model, [*prompt[:-12], 1, 1], store=False)[1].cached_tokens
        assert len(prompt) - 17 <= cached


def test_only_the_recurrent_modules_run_in_segments_and_the_model_is_untouched(monkeypatch):
    model = build("qwen3_5")
    engine, layer, widths = CacheEngine(model), model.layers[0], {"mlp": [], "linear_attn": []}
    before = [id(module) for module in model.modules()]
    for part, seen in widths.items():
        kind, call = type(layer[part]), type(layer[part]).__call__

        def spy(self, inputs, *args, part=part, seen=seen, call=call, **kwargs):
            seen.extend([inputs.shape[1]] if self is layer[part] else [])
            return call(self, inputs, *args, **kwargs)

        monkeypatch.setattr(kind, "__call__", functools.wraps(call)(unseen(spy)))
    engine.prefill(tokens(50))
    assert widths == {"mlp": [PROBE, 49, 1], "linear_attn": [PROBE, 34, 15, 1]}
    assert [id(module) for module in model.modules()] == before


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_a_fault_of_one_percent_fails_the_trial_and_the_prefill_is_cut(dtype, monkeypatch):
    model = build("qwen3_5")
    model.set_dtype(dtype)
    assert CacheEngine(model)._tracked.snapshot().layout.segmented
    joined = segments._joined
    monkeypatch.setattr(segments, "_joined", lambda outputs: joined(outputs) * 1.01)
    engine = CacheEngine(model)
    with counting_passes(model) as widths:
        engine.prefill(tokens(50))
    assert widths == [PROBE, 34, 15, 1]


@pytest.mark.parametrize("reopen", [zoo.full(False), True], ids=["memory", "disk"])
@pytest.mark.parametrize("name", zoo.by_default(WINDOWS, *zoo.COMMON))
@pytest.mark.slow
def test_a_window_model_resumes_at_any_token_of_a_chat(name, reopen, tmp_path):
    model, place = build(name), {"block_size": 16, "cache_dir": tmp_path if reopen else None}
    engine, history = CacheEngine(model, **place), []
    for turn, reply_tokens in enumerate((45, 3, 27)):  # the ring wraps twice in the first
        history += tokens(21 + turn, turn)
        history += ask(engine, model, history, max_tokens=reply_tokens)[0]
        if reopen:
            engine.close()
            engine = CacheEngine(model, **place)
    for length in range(1, len(history) + 1):
        assert engine.explain([*history[:length], 1]).reuse.cached_tokens == length
    for length in (7, 20, 48, 65, 66, 97, len(history) - 1):
        ask(engine, model, [*history[:length], 1, 1], max_tokens=2, store=False)
    assert engine.stats()["memory_checkpoints"] == 0
    assert engine.check() == []


def test_long_replies_of_a_batch_are_stored_across_wraps_of_the_ring():
    model, prompts = shared("gemma3_text"), [tokens(n, n) for n in (30, 7, 52)]
    engine = CacheEngine(model, tokenizer(), block_size=16)
    done = engine.batch_generate(prompts, max_tokens=[50, 33, 21], return_token_ids=True)
    for prompt, reply in zip(prompts, done.token_ids, strict=True):
        for length in np.linspace(3, len(prompt + reply), 5, dtype=int):
            later = [*(prompt + reply)[:length], 1, 1]
            assert ask(engine, model, later, store=False)[1].cached_tokens == length


def test_a_callers_cache_whose_ring_has_wrapped_is_stored_whole():
    model = shared("gemma3_text")
    engine, cache = CacheEngine(model, block_size=16), mlx_lm.models.cache.make_prompt_cache(model)
    held = tokens(30) + cold(model, tokens(30), prompt_cache=cache, max_tokens=27)[0]
    engine.commit(held, cache)
    engine._manager.store.memory.residents.all.clear()
    assert ask(engine, model, [*held, 5, 6])[1].cached_tokens == len(held)
    assert engine.stats()["memory_checkpoints"] >= 1


@pytest.mark.parametrize("other_length", [10, 100])
def test_another_prompts_window_block_is_never_part_of_a_window(other_length, monkeypatch):
    monkeypatch.setattr("mlx_cache.reuse.checkpoints._KEPT_WINDOW_TOKENS", 48)
    model, prompt = shared("gemma3_text"), tokens(130, 2)
    engine = CacheEngine(model, block_size=64)
    for each in (tokens(other_length, 1), prompt):  # the second keeps no rows of its first block
        ask(engine, model, each)
    assert ask(engine, model, [*prompt[:70], 1, 1])[1].cached_tokens == 0


@pytest.mark.parametrize("length", [20, 36])
def test_a_ring_whose_last_step_was_undone_gives_no_wrong_row(length):
    """Version 0.1 kept such a checkpoint from before a reply's end token."""
    model, prompt = shared("gemma3_text"), tokens(length)
    engine, cache = CacheEngine(model, block_size=16), prefilled(model, prompt)
    engine.prefill(prompt[: length - 20] or [1])
    model(mx.array([[9]]), cache=cache)
    for layer in cache:
        layer.trim(1)
    engine.commit(prompt, cache)
    for kept in range(length - 4, length + 1):
        ask(engine, model, [*prompt[:kept], 1, 1], store=False)
    assert engine.last_reuse.cached_tokens == length
