"""A request that runs for long commits as it goes, so a crash loses little of its work."""

import itertools
import shutil
from types import SimpleNamespace

import mlx.core as mx
import mlx_lm
import pytest

import mlx_cache
from mlx_cache import CacheEngine
from mlx_cache.engine.sequence import LiveSequence
from mlx_cache.reuse import saver
from mlx_cache.store.writer import WRITE_DELAY_S
from tests import zoo
from tests.server.support import running
from tests.support import ask, assert_same, cold, run, save_model, shared, tokenizer, tokens

KINDS = ["llama", "gemma3_text", "qwen3_next", "falcon_h1"]
STEP = {"prefill_step_size": 16}


@pytest.fixture
def clock(monkeypatch):
    """The time that the request sees. The writer's own delay is left to its tests."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(saver, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def compiled(request):
    """The compiled step, but without the C++ compiler's minutes."""
    mx.disable_compile()
    yield request.param
    mx.enable_compile()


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


@pytest.mark.parametrize("name", zoo.by_default(KINDS, "llama", "falcon_h1"))
@pytest.mark.parametrize("compiled", [False, True], ids=["ordinary", "compiled"], indirect=True)
def test_a_long_reply_is_committed_as_it_goes(name, compiled, clock, tmp_path):
    model, prompt, reply = shared(name), tokens(5), []
    engine = CacheEngine(model, cache_dir=tmp_path / "cache", block_size=8)
    for token, _ in engine.generate_step(prompt, max_tokens=110, compiled=compiled):
        clock.now += 1
        reply.append(token)
        if len(reply) == 100:
            restarted = after_a_crash(engine, tmp_path, model)
    assert reply == cold(model, prompt, max_tokens=110)[0]
    assert "not compiled" not in engine.last_reuse.reason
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


@pytest.mark.parametrize(("method", "done"), [("prefill", 256), ("tell_token", 389)])
def test_the_server_commits_a_prefill_and_a_reply_as_they_go(
    method, done, clock, tmp_path, monkeypatch
):
    folder, prompt, replies = save_model("qwen3_next", tmp_path / "model"), tokens(300), []
    stock = getattr(LiveSequence, method)

    def crashing(sequence, *args, **keywords):
        clock.now += 10
        stock(sequence, *args, **keywords)
        if sequence.request.position >= done and not replies:
            sequence._manager.store.flush()
            shutil.copytree(tmp_path / "cache", tmp_path / "crashed")
            replies.append([*sequence.reply])

    with running(folder, "--prefill-step-size", "16", cache_dir=tmp_path / "cache") as server:
        monkeypatch.setattr(LiveSequence, method, crashing)
        body = {"prompt": prompt, "max_tokens": 99, "logit_bias": {"2": -100}, "temperature": 0}
        server.call("POST", "/v1/completions", body)
    model, _ = mlx_lm.load(str(folder))
    restarted = CacheEngine(model, cache_dir=tmp_path / "crashed")
    lost = 3 * 16 if method == "prefill" else 4
    assert ask(restarted, model, prompt + replies[0])[1].cached_tokens >= done - lost


def test_on_torch_a_prefill_and_a_reply_are_committed_as_they_go(clock, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from tests.api.torch_support import check, tiny

    model, prompt, found = tiny(), tokens(100), {}
    engine = mlx_cache.TorchEngine(model, cache_dir=tmp_path / "cache", block_size=8)
    monkeypatch.setattr("mlx_cache.models.torch.runner._PREFILL_STEP", 16)
    ticks = itertools.count(0, 10)
    monkeypatch.setattr(saver.time, "monotonic", lambda: next(ticks))

    def crash(ids, scores):
        if ids.shape[1] in (100, 130):
            engine.flush()
            copy = shutil.copytree(tmp_path / "cache", tmp_path / str(ids.shape[1]))
            found[copy] = ids[0].tolist()
        return scores

    ours = engine.generate(prompt, max_new_tokens=40, logits_processor=[crash])
    assert ours.tolist() == model.generate(ours[:, :100], max_new_tokens=40).tolist()
    for (folder, fed), least in zip(found.items(), (100 - 3 * 16, 130 - 4), strict=True):
        restarted = mlx_cache.TorchEngine(model, cache_dir=folder, block_size=8)
        assert check(restarted, model, fed)[1].cached_tokens >= least
    assert check(engine, model, ours[0].tolist())[1].cached_tokens == 139


def test_without_a_disk_nothing_is_committed_before_the_first_token(clock):
    engine, blocks = CacheEngine(shared("llama"), block_size=8), []

    def on_step(done, total):
        clock.now += 100
        blocks.append(engine.stats()["memory_blocks"])

    next(engine.generate_step(tokens(100), prompt_progress_callback=on_step, **STEP))
    assert set(blocks) == {0}
