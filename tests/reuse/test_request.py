"""When a request stores what, and that it never waits for another's I/O."""

import itertools
import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_cache import CacheEngine
from mlx_cache.reuse import request, saver
from mlx_cache.store import restoring
from mlx_cache.store.tiers import remote
from tests.support import LAYOUTS, ask, build, shared, tokenizer, tokens

PROMPT = tokens(100)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_slow_prefill_is_committed_just_after_the_first_token(name, monkeypatch):
    monkeypatch.setattr(saver, "QUICK_PREFILL_S", 0)
    engine = CacheEngine(shared(name), block_size=16)
    steps = engine.generate_step(PROMPT, prefill_step_size=32)
    next(steps)
    assert engine.stats()["memory_bytes"] == 0
    next(steps)
    assert ask(engine, shared(name), PROMPT, store=False)[1].cached_tokens == 99


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_quick_prefill_is_committed_when_its_reader_stops(name, monkeypatch):
    monkeypatch.setattr(saver, "QUICK_PREFILL_S", math.inf)
    engine = CacheEngine(shared(name), block_size=16)
    steps = engine.generate_step(PROMPT, prefill_step_size=32)
    list(itertools.islice(steps, 3))
    assert engine.stats()["memory_bytes"] == 0
    steps.close()
    assert ask(engine, shared(name), PROMPT, store=False)[1].cached_tokens == 99


def test_a_quick_prefill_is_committed_during_a_long_reply(monkeypatch):
    monkeypatch.setattr(saver, "QUICK_PREFILL_S", math.inf)
    monkeypatch.setattr(request, "_SHORT_REPLY_TOKENS", 4)
    engine = CacheEngine(shared("llama"), block_size=16)
    steps = engine.generate_step(PROMPT)
    list(itertools.islice(steps, 5))
    assert engine.explain(PROMPT).reuse.cached_tokens == 99


def test_a_reply_of_one_token_does_not_wait_for_the_commit_either():
    engine = CacheEngine(shared("llama"), tokenizer())
    responses = engine.stream_generate(PROMPT, max_tokens=1)
    assert next(responses).finish_reason == "length"
    assert engine.stats()["memory_bytes"] == 0
    assert list(responses) == []
    assert engine.explain(PROMPT).reuse.cached_tokens == 99


def test_nothing_is_stored_after_a_failed_evaluation():
    engine = CacheEngine(shared("llama"))

    def sample(logprobs):
        raise RuntimeError("[METAL] Command buffer execution failed")

    with pytest.raises(RuntimeError):
        next(engine.generate_step(PROMPT, sampler=sample))
    assert engine.stats()["memory_bytes"] == 0


def test_a_prompt_in_memory_waits_for_no_paused_remote(redis_server, monkeypatch):
    model = shared("llama")
    engine = CacheEngine(model, remote=redis_server.url, block_size=16)
    reply, _ = ask(engine, model, PROMPT)
    engine.flush()
    askers, is_waiting, round_trip = set(), threading.Event(), remote.RemoteTier._round_trip

    def noting(*arguments, **keywords):
        askers.add(threading.current_thread())
        is_waiting.set()
        return round_trip(*arguments, **keywords)

    monkeypatch.setattr(remote, "_TIMEOUT_S", 600)
    monkeypatch.setattr(remote.RemoteTier, "_round_trip", noting)
    writer = engine._manager.store.writers[0]
    writer.tier = remote.RemoteTier(redis_server.url)  # with that patience
    redis_server.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        stalled = pool.submit(engine.fetch, tokens(100, 1))
        try:
            assert is_waiting.wait(60)
            for prompt in (PROMPT, PROMPT + reply + tokens(16, 2)):
                assert ask(engine, model, prompt)[1].tier == "memory"
            assert not stalled.done()
        finally:
            redis_server.process.send_signal(signal.SIGCONT)
    assert threading.current_thread() not in askers


def test_a_restore_copies_without_the_lock_and_its_blocks_cannot_be_evicted(monkeypatch):
    model = shared("llama")
    engine = CacheEngine(model, block_size=16)
    engine.prefill(PROMPT)
    store, left, place_rows = engine._manager.store, [], restoring.place_rows

    def evict_meanwhile(*arguments):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(store.shrink, 0).result(60)
        left.append(len(store.memory.nodes))
        place_rows(*arguments)

    monkeypatch.setattr(restoring, "place_rows", evict_meanwhile)
    assert ask(engine, model, [*PROMPT[:40], 1], store=False)[1].cached_tokens == 40
    assert left == [3] * 3
    assert engine.check() == []


def test_a_callback_that_cancels_with_any_error_keeps_the_finished_steps():
    def cancel(done, total):
        if done >= 64:
            raise RuntimeError("cancelled")

    engine = CacheEngine(shared("qwen3_next"))
    with pytest.raises(RuntimeError):
        next(engine.generate_step(PROMPT, prefill_step_size=32, prompt_progress_callback=cancel))
    assert ask(engine, shared("qwen3_next"), PROMPT)[1].cached_tokens == 64


def test_a_model_changed_and_changed_back_during_the_prefill_stores_nothing():
    model = build("llama")
    engine, projection = CacheEngine(model), model.layers[0].self_attn.k_proj
    weights = {32: -projection.weight, 64: projection.weight}

    def swap(done, total):
        projection.weight = weights.get(done, projection.weight)

    with pytest.warns(UserWarning, match="model changes"):
        list(
            engine.generate_step(
                PROMPT, max_tokens=1, prefill_step_size=32, prompt_progress_callback=swap
            )
        )
    assert ask(engine, model, PROMPT)[1].cached_tokens == 0


@pytest.mark.parametrize("name", ["qwen3_next", "gemma3_text"])
def test_a_capture_that_fails_costs_no_answer(name, monkeypatch, caplog):
    def fail(*arguments):
        raise MemoryError

    model, chat = shared(name), tokenizer()
    engine = CacheEngine(model, chat)
    monkeypatch.setattr("mlx_cache.models.runner.as_checkpoint", fail)
    reply, _ = ask(engine, model, PROMPT, max_tokens=20)
    assert engine.batch_generate([PROMPT], max_tokens=20).texts == [chat.decode(reply)]
    assert "could not store" in caplog.text


def test_warming_commits_as_it_goes():
    engine, stored = CacheEngine(shared("llama")), []
    note = lambda done, total: stored.append(engine.explain(PROMPT).reuse.cached_tokens)  # noqa: E731
    engine.prefill(PROMPT, prefill_step_size=32, prompt_progress_callback=note)
    assert stored == [0, 32, 64, 96, 96, 99]


def test_a_later_span_that_misses_is_no_cause_to_ask_the_remote(redis_server, monkeypatch):
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0, "prefill_step_size": 32}
    engine = CacheEngine(shared("llama"), remote=redis_server.url, block_size=16)
    engine.prefill(PROMPT[:33], **options)
    engine.flush()
    monkeypatch.setattr(remote.RemoteTier, "_round_trip", pytest.fail)
    assert engine.explain([*PROMPT[:32], 1, 1, 1, 1], **options).reuse.cached_tokens == 32
