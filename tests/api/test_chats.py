"""Chats in the caller's own process. The oracle is stock mlx-lm, and the server for the rest."""

import asyncio
import gc
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import mlx.core as mx
import mlx_lm
import numpy as np
import pydantic
import pytest
from mlx_lm.tuner.utils import load_adapters
from starlette.concurrency import iterate_in_threadpool

import mlx_cache
from mlx_cache import CacheEngine, CacheError, InputError
from mlx_cache.bench.report import distinct_tokens
from mlx_cache.models.runner import MLXRunner
from tests import zoo
from tests.chat.replies.support import real_template
from tests.server import support
from tests.server.support import ANSWER, ROUTES, THOUGHT, running, system, until, user
from tests.support import (
    assert_scores,
    build,
    cold,
    python,
    save_model,
    shared,
    tokenizer,
    tokens,
    unseen,
)

pytestmark = pytest.mark.slow

DOCUMENT = "".join(map(chr, np.random.default_rng(0).integers(97, 123, 700)))
CHATS = [[system(DOCUMENT), user(f"{idx} things?")] for idx in range(6)]
FIELDS = {"max_tokens": 6, "logprobs": True}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": support.SCHEMA}}]
ENDLESS = {"max_tokens": 30_000, "logit_bias": {70: 100}}
# More than the reader takes, and less than json does. Before 3.12, each level costs two frames.
DEPTH = 600 if sys.version_info < (3, 12) else 1100
DEEP = json.loads('{"items":' * DEPTH + "{}" + "}" * DEPTH)


def prompt_of(messages):
    return tokenizer().apply_chat_template(messages, add_generation_prompt=True)


def assert_cold(reply, model, messages):
    expected, logprobs = cold(model, prompt_of(messages), max_tokens=6)
    assert [each.id for each in reply.logprobs] == expected
    found = [each.logprob for each in reply.logprobs]
    np.testing.assert_allclose(found, logprobs[range(6), expected], atol=2e-4)


def model_threads():
    return [each for each in threading.enumerate() if each.name == "mlx-cache-model"]


def jobs(engine):
    return engine._chat_model._engine._model.jobs()


@pytest.fixture
def engine():
    with CacheEngine(shared("llama"), tokenizer()) as engine:
        yield engine
        engine.flush()
        assert engine.check() == []


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return support.save_scripted("qwen3_next", tmp_path_factory.mktemp("scripted"))


@pytest.mark.parametrize("name", ["llama", zoo.full("qwen3_next"), "gemma3_text"])
@pytest.mark.parametrize("way", ["threads", "tasks"])
def test_six_chats_at_once_prefill_what_they_share_once(name, way):
    async def gathered():
        return await asyncio.gather(*(engine.achat(chat, **FIELDS) for chat in CHATS))

    with CacheEngine(shared(name), tokenizer()) as engine, ThreadPoolExecutor(6) as pool:
        in_threads = lambda: list(pool.map(lambda chat: engine.chat(chat, **FIELDS), CHATS))  # noqa: E731
        replies = in_threads() if way == "threads" else asyncio.run(gathered())
    prefilled = sum(reply.reuse.prompt_tokens - reply.reuse.cached_tokens for reply in replies)
    assert prefilled <= 1.05 * distinct_tokens(map(prompt_of, CHATS))
    for reply, chat in zip(replies, CHATS, strict=True):
        assert_cold(reply, shared(name), chat)


def test_a_tool_loop_is_the_servers_and_each_turn_extends_the_last(scripted):
    messages = [system(), user("Weather?")]
    with running(scripted) as server:
        served = server.call("POST", ROUTES["chat"], {"messages": messages, "tools": TOOLS})
    with CacheEngine(*mlx_lm.load(str(scripted))) as engine:
        chunks = list(engine.stream_chat(messages, tools=TOOLS))
        reply = chunks[-1].reply
        (call,) = reply.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "sun"}
        answer = engine.chat([*messages, reply.message, result], tools=TOOLS)
    assert (reply.thinking, reply.finish_reason) == (THOUGHT, "tool_calls")
    assert {"name": call.name, "arguments": json.loads(call.arguments)} == json.loads(support.CALL)
    theirs = served["choices"][0]["message"]
    theirs["tool_calls"][0]["id"] = call.id
    assert (reply.message, theirs["content"]) == (theirs, None)
    counts = reply.reuse.prompt_tokens, reply.num_tokens
    assert counts == (served["usage"]["prompt_tokens"], served["usage"]["completion_tokens"])
    assert "".join(chunk.thinking for chunk in chunks) == THOUGHT
    assert [each for chunk in chunks for each in chunk.tool_calls] == [call]
    assert [chunk.reply for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)
    assert (answer.text, answer.finish_reason, answer.parsed) == (ANSWER, "stop", None)
    assert answer.reuse.cached_tokens >= sum(counts) - 1


def test_a_chat_hits_what_prefill_has_stored_under_a_real_template():
    messages, thinking = [system(), user("Hi")], {"reasoning_effort": "low"}
    with CacheEngine(shared("llama"), tokenizer(real_template("qwen3_8"))) as engine:
        stored = engine.prefill({"messages": messages, **thinking}).prompt_tokens
        assert engine.chat(messages, max_tokens=1).reuse.cached_tokens < stored / 2
        reuse = engine.chat(messages, max_tokens=1, **thinking).reuse
    assert (reuse.prompt_tokens, reuse.cached_tokens) == (stored, stored - 1)


def test_a_pydantic_class_is_enforced_and_parsed(tmp_path):
    class Sky(pydantic.BaseModel):
        kind: Literal["sun", "rain"]

    class Weather(pydantic.BaseModel):
        sky: Sky
        is_warm: bool

    with CacheEngine(*mlx_lm.load(str(save_model("llama", tmp_path)))) as engine:
        reply = engine.chat([user("Weather?")], response_format=Weather, max_tokens=300)
        assert reply.parsed == Weather(**json.loads(reply.text))
        plain = {"type": "json_schema", "json_schema": {"schema": Sky.model_json_schema()}}
        assert engine.chat([user("Sky?")], response_format=plain).parsed["kind"] in ("sun", "rain")
        cut = engine.chat([user("Weather?")], response_format=Weather, max_tokens=2)
        assert (cut.finish_reason, cut.parsed) == ("length", None)


def test_a_stream_may_be_advanced_from_changing_threads(engine):
    async def as_starlette_does():
        return [c async for c in iterate_in_threadpool(engine.stream_chat(CHATS[0], **FIELDS))]

    stream, chunks = engine.stream_chat(CHATS[1], **FIELDS), []
    while not (chunks and chunks[-1].reply):
        with ThreadPoolExecutor(1) as new_thread:
            chunks.append(new_thread.submit(next, stream).result())
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].reply.text
    assert_cold(chunks[-1].reply, shared("llama"), CHATS[1])
    assert_cold(asyncio.run(as_starlette_does())[-1].reply, shared("llama"), CHATS[0])


def test_chat_works_inside_a_running_event_loop(engine):
    async def cell():
        return engine.chat(CHATS[0], **FIELDS)

    assert_cold(asyncio.run(cell()), shared("llama"), CHATS[0])


def stop_by_closing(engine, has_begun):
    stream = engine.stream_chat(CHATS[0], **ENDLESS)
    next(stream)
    stream.close()


def stop_by_cancelling(engine, has_begun):
    async def cancel():
        task = asyncio.create_task(engine.achat(CHATS[0], **ENDLESS))
        await asyncio.to_thread(has_begun.wait)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(cancel())


def stop_by_ctrl_c(engine, has_begun):
    def press():
        has_begun.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        engine.chat(CHATS[0], **ENDLESS)
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("stop", [stop_by_closing, stop_by_cancelling, stop_by_ctrl_c])
def test_a_chat_that_is_stopped_ends_and_keeps_its_prefill(engine, stop, monkeypatch):
    engine.chat([user("Hi")], max_tokens=1)
    feed, has_begun = MLXRunner.feed, threading.Event()
    monkeypatch.setattr(MLXRunner, "feed", lambda *given: has_begun.set() or feed(*given))
    stop(engine, has_begun)
    assert all(job.is_over for job in jobs(engine))
    engine.flush()
    assert jobs(engine) == []
    assert engine.explain(CHATS[0]).reuse.cached_tokens >= 16
    assert_cold(engine.chat(CHATS[0], **FIELDS), shared("llama"), CHATS[0])


def test_generate_and_score_run_while_a_chat_does(engine):
    model, stream = shared("llama"), engine.stream_chat(CHATS[0], **ENDLESS)
    next(stream)
    expected = mlx_lm.generate(model, tokenizer(), prompt_of(CHATS[1]), max_tokens=4)
    assert engine.generate(CHATS[1], max_tokens=4) == expected
    assert mlx_cache.generate(model, tokenizer(), CHATS[1], max_tokens=4, engine=engine) == expected
    assert_scores(engine, model, tokens(40), [[5, 6], [7]])
    assert [job.is_over for job in jobs(engine)] == [False]
    reply = engine.chat(CHATS[1], **FIELDS)
    assert reply.reuse.cached_tokens == reply.reuse.prompt_tokens - 1
    assert_cold(reply, model, CHATS[1])


def scale_lazily(model, *_):
    projection = model.layers[0].self_attn.v_proj
    projection.weight = projection.weight * 3


def add_adapter(model, folder, _):
    load_adapters(model, str(support.save_adapter(folder)))


def patch_class(model, _, monkeypatch):
    kind = type(model.layers[0].mlp)
    call = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda self, x: 3 * call(self, x))


@pytest.mark.parametrize("change", [scale_lazily, add_adapter, patch_class])
def test_no_chat_is_answered_from_the_state_of_a_model_that_has_changed(
    change, tmp_path, monkeypatch
):
    with CacheEngine(model := build("llama"), tokenizer()) as engine:
        before, unstarted = engine.chat(CHATS[0], **FIELDS), engine.stream_chat(CHATS[0], **FIELDS)
        change(model, tmp_path, monkeypatch)
        after, again = list(unstarted)[-1].reply, asyncio.run(engine.achat(CHATS[0], **FIELDS))
    assert before.logprobs != after.logprobs
    assert (after.reuse.cached_tokens, again.reuse.cached_tokens > 700) == (0, True)
    assert_cold(after, model, CHATS[0])
    assert_cold(again, model, CHATS[0])


def test_a_chat_borrows_nothing_from_one_that_began_before_a_change():
    with CacheEngine(model := build("llama"), tokenizer()) as engine:
        stream = engine.stream_chat(CHATS[0], **ENDLESS | {"max_tokens": 300})
        next(stream)
        projection = model.layers[0].self_attn.v_proj
        mx.eval(weight := projection.weight * 3)
        projection.weight = weight
        assert_cold(engine.chat(CHATS[1], **FIELDS), model, CHATS[1])
        assert list(stream)[-1].reply.num_tokens == 300


def test_what_another_thread_takes_during_a_step_does_not_narrow_later_chats(monkeypatch):
    def feed_beside_other_work(*given):
        mx.eval(mx.ones(10_000_000))
        return feed(*given)

    with CacheEngine(shared("llama"), tokenizer(), total_memory="1GB") as engine:
        engine.chat([user("Hi")], max_tokens=1)
        core, feed = engine._chat_model._engine._model, MLXRunner.feed
        with monkeypatch.context() as patch:
            patch.setattr(MLXRunner, "feed", feed_beside_other_work)
            engine.chat([user(DOCUMENT[:100])], max_tokens=1)
        inflated = core.state.footprint.width_nbytes
        engine.chat(CHATS[0], max_tokens=1)
        assert core.state.footprint.width_nbytes < inflated / 4


def test_a_new_template_is_used(engine):
    length = engine.chat([user("Hi")], max_tokens=1).reuse.prompt_tokens
    engine._tracked.tokenizer.chat_template += "abc"
    assert engine.chat([user("Hi")], max_tokens=1).reuse.prompt_tokens == length + 3


def test_a_salt_keeps_chats_apart_and_store_false_leaves_nothing(engine):
    how = [{"store": False}, {"salt": "a"}, {"cache_salt": "b"}, {}, {"salt": "b"}]
    hits = [engine.chat(CHATS[0], max_tokens=1, **each).reuse.cached_tokens > 0 for each in how]
    assert hits == [False, False, False, False, True]


@pytest.mark.parametrize(
    ("messages", "fields", "error", "words"),
    [
        ([user("Hi")], {"max_token": 1}, TypeError, "max_token"),
        ([user("Hi")], {"stream": True}, TypeError, "stream"),
        ([user("Hi")], {"n": 2}, InputError, "n must be 1"),
        ([user("Hi")], {"temperature": -1}, InputError, "temperature"),
        ([user("Hi")], {"response_format": int}, InputError, "only values that JSON has"),
        ([{"content": "Hi"}], {}, InputError, "messages.0.role is missing"),
        ("Hi", {}, InputError, "messages must be a valid list"),
        ([user("Hi")], {"tools": [{"name": "a", "parameters": DEEP}]}, InputError, "too deeply"),
        ([user("Hi") | {"extra": DEEP}], {}, InputError, "too deeply"),
    ],
)
def test_a_mistake_is_named_before_any_thread_starts(engine, messages, fields, error, words):
    for method in (engine.stream_chat, engine.astream_chat):
        with pytest.raises(error, match=words):
            method(messages, **fields)
    assert model_threads() == []


def test_chats_stay_within_total_memory_and_mlxs_limit_is_changed_only_for_it():
    def pool_limit():
        mx.set_cache_limit(limit := mx.set_cache_limit(0))
        return limit

    model, before = shared("llama"), pool_limit()
    with CacheEngine(model, tokenizer()) as engine:
        engine.chat(CHATS[0], max_tokens=1)
        assert pool_limit() == before
    with pytest.raises(InputError, match=r"weights take .*, and total_memory is 1 kB"):
        CacheEngine(model, tokenizer(), total_memory=1000)
    chats = [[user(f"{idx}{DOCUMENT}")] for idx in range(6)]
    with CacheEngine(model, tokenizer(), total_memory="4MB") as engine:
        with ThreadPoolExecutor(6) as pool:
            replies = list(pool.map(lambda chat: engine.chat(chat, **FIELDS), chats))
        assert pool_limit() < 4e6
        assert engine._chat_model._engine._model.bound.measured_peak_nbytes <= 4e6
        with pytest.raises(InputError, match="prompt is too long"):
            engine.chat([user(DOCUMENT * 30)])
    assert pool_limit() == before
    for reply, chat in zip(replies, chats, strict=True):
        assert_cold(reply, model, chat)


def test_the_thread_lives_from_the_first_chat_until_the_engine_is_closed_or_dropped():
    engine = CacheEngine(shared("llama"), tokenizer())
    engine.generate(CHATS[0], max_tokens=1)
    assert model_threads() == []
    next(stream := engine.stream_chat(CHATS[0], **ENDLESS))
    assert len(model_threads()) == 1
    engine.close()
    assert model_threads() == []
    with pytest.raises(CacheError, match="stopping"):
        list(stream)
    with pytest.raises(CacheError, match="closed"):
        engine.chat(CHATS[0])
    CacheEngine(shared("llama"), tokenizer()).chat(CHATS[0], max_tokens=1)
    gc.collect()
    until(lambda: model_threads() == [])


def test_a_process_that_exits_in_the_middle_of_a_chat_has_written_it(
    tmp_path, children_without_torch
):
    code = f"""if True:
        import sys, mlx_cache, mlx_lm
        engine = mlx_cache.CacheEngine(*mlx_lm.load(sys.argv[1]), cache_dir=sys.argv[2])
        next(stream := engine.stream_chat({CHATS[0]}, **{ENDLESS}))"""
    folder = save_model("llama", tmp_path / "model")
    assert "Traceback" not in python(code, folder, tmp_path / "cache").stderr
    with CacheEngine(*mlx_lm.load(str(folder)), cache_dir=tmp_path / "cache") as engine:
        reuse = engine.chat(CHATS[0], max_tokens=1).reuse
    assert (reuse.tier, reuse.cached_tokens) == ("disk", reuse.prompt_tokens - 1)


@pytest.mark.parametrize("last", ["system", "assistant"])
def test_generate_asks_for_a_reply_whoever_spoke_last(last):
    engine = CacheEngine(shared("llama"), tokenizer())
    messages = [{"role": "user", "content": "Hi"}] * (last != "system")
    messages.append({"role": last, "content": "Write a poem."})
    engine.generate(messages, max_tokens=1)
    expected = engine._tracked.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert engine.explain(expected).reuse.matched_tokens == len(expected)
    with pytest.raises(InputError, match="no chat"):
        engine.score(messages, ["a"])


def test_a_field_that_is_none_cancels_no_salt_and_the_reuse_is_this_threads_latest():
    with CacheEngine(shared("llama"), tokenizer()) as engine:
        engine.generate("abc", max_tokens=1)
        messages = [{"role": "user", "content": "A secret."}]
        reply = engine.chat(messages, salt="s", cache_salt=None, max_tokens=np.int64(2))
        assert engine.last_reuse == reply.reuse
        assert engine.chat(messages, max_tokens=1).reuse.matched_tokens == 0


def test_another_threads_arrays_do_not_spoil_the_first_chats_footprint(monkeypatch):
    peak, strays = mx.get_peak_memory, iter([0, 0, 0, 10**8, 0])
    monkeypatch.setattr(mx, "get_peak_memory", unseen(lambda: peak() + next(strays, 0)))
    with CacheEngine(shared("llama"), tokenizer(), total_memory="50MB") as engine:
        assert engine.chat([{"role": "user", "content": "Hi" * 500}], max_tokens=1).num_tokens == 1
