"""A request that runs for long commits as it goes, so a crash loses little of its work."""

import itertools
import shutil
from types import SimpleNamespace

import pytest

from mlx_cache import CacheEngine
from mlx_cache.reuse import saver
from mlx_cache.store.writer import WRITE_DELAY_S
from tests.support import ask, assert_same, cold, run, shared, tokenizer, tokens

KINDS = ["llama", "gemma3_text", "qwen3_next", "falcon_h1"]
STEP = {"prefill_step_size": 16}


@pytest.fixture
def clock(monkeypatch):
    """The time that the request sees. The writer's own delay is left to its tests."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(saver, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def after_a_crash(engine, folder, model):
    """An engine on what the folder holds once the deferred writes are due."""
    engine.flush()
    copy = shutil.copytree(folder / "cache", folder / "crashed")
    return CacheEngine(model, cache_dir=copy, block_size=8)


def test_the_two_delays_add_up_to_the_promise():
    assert 2 * WRITE_DELAY_S <= 60


@pytest.mark.parametrize("name", KINDS)
def test_a_long_prefill_is_committed_before_its_first_token(name, clock, tmp_path):
    model, prompt, found = shared(name), tokens(300), []
    engine = CacheEngine(model, cache_dir=tmp_path / "cache", block_size=8)

    def on_step(done, total):
        clock.now += 10
        if done == 256:
            found.append(after_a_crash(engine, tmp_path, model))

    ours = run(engine.generate_step(prompt, max_tokens=4, prompt_progress_callback=on_step, **STEP))
    assert_same(ours, cold(model, prompt, **STEP))
    assert ask(found[0], model, prompt, **STEP)[1].cached_tokens >= 256 - 3 * 16


@pytest.mark.parametrize("name", KINDS)
def test_a_long_reply_is_committed_as_it_goes(name, clock, tmp_path):
    model, prompt, reply = shared(name), tokens(5), []
    engine = CacheEngine(model, cache_dir=tmp_path / "cache", block_size=8)
    for token, _ in engine.generate_step(prompt, max_tokens=110):
        clock.now += 1
        reply.append(token)
        if len(reply) == 100:
            restarted = after_a_crash(engine, tmp_path, model)
    assert reply == cold(model, prompt, max_tokens=110)[0]
    assert ask(restarted, model, prompt + reply[:100])[1].cached_tokens >= 105 - 30
    assert ask(engine, model, [*prompt, *reply, 7])[1].cached_tokens == 115
    assert engine.check() == []


def test_a_reply_with_a_draft_model_is_committed_as_it_goes(clock, tmp_path):
    model, prompt, how = shared("llama"), tokens(5), {"draft_model": shared("qwen2")}
    engine = CacheEngine(model, tokenizer(), cache_dir=tmp_path / "cache", block_size=8)
    stream, reply = engine.stream_generate(prompt, max_tokens=99, **how), []
    for response in itertools.islice(stream, 70):
        clock.now += 1
        reply.append(response.token)
    longer = prompt + reply
    again = run(engine.stream_generate(longer, max_tokens=4, **how))
    assert engine.last_reuse.cached_tokens >= 75 - 30
    assert_same(again, cold(model, longer))
    assert reply + [each.token for each in stream] == cold(model, prompt, max_tokens=99)[0]


def test_without_a_disk_nothing_is_committed_before_the_first_token(clock):
    engine, blocks = CacheEngine(shared("llama"), block_size=8), []

    def on_step(done, total):
        clock.now += 100
        blocks.append(engine.stats()["memory_blocks"])

    next(engine.generate_step(tokens(100), prompt_progress_callback=on_step, **STEP))
    assert set(blocks) == {0}
