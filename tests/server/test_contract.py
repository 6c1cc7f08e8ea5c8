"""The same cases through each protocol, streamed and not, with the official clients."""

import contextlib
import functools
import itertools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx_lm
import pytest

from mlx_cache.engine.decoding import BatchDecoder
from mlx_cache.models.runner import MLXRunner
from tests.server.protocols import APIS, ERRORS, Messages, Responses
from tests.server.support import ANSWER, THOUGHT, running, save_models, until, user
from tests.support import ROOT

NO_END = {"logit_bias": {"2": -1e9}}
WAYS = list(itertools.product(APIS, ["whole", "streamed"]))
TWO_WAYS = [("chat", "whole"), ("messages", "streamed")]
# A test that starts a server of its own takes the other ways only with --full.
own_server = pytest.mark.parametrize(
    "connect",
    [
        pytest.param(way, id="-".join(way), marks=() if way in TWO_WAYS else pytest.mark.full)
        for way in WAYS
    ],
    indirect=True,
)


@pytest.fixture(params=WAYS, ids="-".join)
def connect(request):
    name, form = request.param
    return functools.partial(APIS[name], stream=form == "streamed")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    save_models(folder := tmp_path_factory.mktemp("models").resolve())
    return folder


@pytest.fixture(scope="module")
def scripted_server(scripted):
    with running(scripted, "--context-length", 600) as server:
        yield server


@pytest.fixture
def api(connect, scripted_server):
    scripted_server.call("DELETE", "/cache")
    return connect(scripted_server)


def stock_text(folder, **how):
    model, tokenizer = mlx_lm.load(folder, **how)
    prompt = tokenizer.apply_chat_template([user("Weather?")], add_generation_prompt=True)
    return mlx_lm.generate(model, tokenizer, prompt, max_tokens=6)


@contextlib.contextmanager
def endless_reply(server):
    """One that runs for as long as the block."""
    request = {"messages": [user("Go on.")], "stream": True, "extra_body": NO_END}
    with server.openai.chat.completions.create(model="default_model", **request) as stream:
        next(iter(stream))
        yield
        assert server.scheduler.stats()["running_requests"] >= 1


def test_a_reply_has_its_text_and_a_repeat_is_cached(api):
    first, again = api.ask(), api.ask()
    assert (first.text, first.ending, first.num_tokens) == (ANSWER, "end", 4)
    assert (again.text, again.cache["cached_tokens"]) == (ANSWER, first.cache["prompt_tokens"] - 1)
    cut = api.ask(max_tokens=1)
    assert (cut.text, cut.ending) == ("It is sun", "length")


def test_a_tool_loop_prefills_only_the_result(api):
    first = api.ask(thinks=True, tools=True)
    assert (first.thinking, first.ending) == (THOUGHT, "calls")
    assert first.calls == [("weather", {"city": "Zürich", "input": "x"})]
    history = [user("Weather?"), *first.said, api.result(first.call_ids[0], "sun")]
    second = api.ask(history, thinks=True, tools=True)
    assert second.text == ANSWER
    assert second.cache["cached_tokens"] == first.cache["prompt_tokens"] + first.num_tokens


def test_tool_choice_none_keeps_the_prompt_and_gives_no_call(api):
    first = api.ask(thinks=True, tools=True)
    second = api.ask(thinks=True, tools=True, tool_choice="none", max_tokens=12)
    assert (bool(first.calls), second.calls) == (True, [])
    assert second.cache["cached_tokens"] == first.cache["prompt_tokens"] - 1


def test_a_reply_ends_before_a_stop_word_and_keeps_the_start_of_one(api):
    ask = api.ask
    for word, text in {"Good": "It is sunny. ", "unny": "It is s", "day!!": ANSWER}.items():
        reply = ask(stop=[word])
        assert (reply.text, reply.ending) == (text, "end")
    assert ask(stop=["sunset"], max_tokens=1).text == "It is sun"


def test_a_field_that_is_null_counts_as_absent(api):
    names = ["temperature", "top_p", "top_k", "seed", "stop", "tools", "tool_choice", "max_tokens"]
    names += ["n", "logprobs", "top_logprobs", "logit_bias", "response_format", "text", "system"]
    names += ["thinking", "reasoning", "metadata", "cache_salt", "cache_store", "instructions"]
    assert api.ask(**dict.fromkeys(names)).text == ANSWER


def test_a_mistake_gets_the_protocols_own_error_which_names_the_field(api):
    for mistake, name in [
        ({"temperature": "warm"}, "temperature"),
        ({"temperature": 1, "top_k": 9999}, "top_k"),
        ({"messages": [{"role": "user", "content": 5}]}, "0.content"),
    ]:
        with pytest.raises(ERRORS) as raised:
            api.ask(**mistake)
        error = raised.value.body["error"] if isinstance(api, Messages) else raised.value.body
        assert (raised.value.status_code, error["type"]) == (400, "invalid_request_error")
        assert name in error["message"]
        assert isinstance(api, Messages) or error["param"].endswith(name)


def test_our_own_fault_is_a_500_with_a_log_line(api, monkeypatch, caplog):
    monkeypatch.setattr(MLXRunner, "feed", lambda *_: 1 / 0)
    with pytest.raises(ERRORS, match="division by zero") as raised:
        api.ask()
    assert raised.value.status_code == 500
    assert any(record.levelno == logging.ERROR for record in caplog.records)


def test_a_reply_with_no_limit_ends_at_the_context_length(api):
    reply = api.ask("x" * 500, logit_bias={"100": 1e9})
    assert (reply.cache["prompt_tokens"] + reply.num_tokens, reply.ending) == (600, "length")


@pytest.mark.parametrize("length", [600, 5_000_000])
def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_agents_know(
    api, length, monkeypatch
):
    # OpenAI fails a response with this code too, though its client's type does not list it.
    monkeypatch.setattr(api.server.openai, "_strict_response_validation", False)
    with pytest.raises(ERRORS) as raised:
        api.ask("a" * length)
    if isinstance(api, Messages):
        assert raised.match(r"prompt is too long: \d+ tokens > 600 maximum")
    else:
        assert raised.match("maximum context length is 600 tokens")
        assert raised.value.body["code"] == "context_length_exceeded"
    is_in_stream = isinstance(api, Responses) and api.stream
    assert getattr(raised.value, "status_code", None) == (None if is_in_stream else 400)


@own_server
def test_one_rule_says_which_model_a_name_means_and_none_is_downloaded(
    connect, models, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    monkeypatch.chdir(ROOT)
    adapted = stock_text(models / "llama", adapter_path=models / "adapter")
    other = stock_text(models / "other")
    assert len({adapted, other, stock_text(models / "llama")}) == 3
    with running(models / "llama", "--adapter-path", models / "adapter") as server:
        api, listed = connect(server), server.openai.models.list().data[-1].id
        for name in (listed, f"{listed}/", "default_model", "gpt-4o-mini", "a b\0"):
            assert api.ask(model=name, max_tokens=6).text == adapted
        loaded = server.scheduler.info
        with pytest.raises(ERRORS) as raised:
            api.ask(model=str(models / "other"), adapters=str(models / "bare"))
        assert (raised.value.status_code, server.scheduler.info) == (404, loaded)
        for name in ("/no/such", "./none", "~/none", "a/b/c", "docs/x", "m.gguf", str(models)):
            with pytest.raises(ERRORS, match="no folder of that name") as raised:
                api.ask(model=name)
            assert raised.value.status_code == 404
        assert api.ask(model="openai/gpt-oss-120b", max_tokens=6).text == adapted
        with pytest.raises(ERRORS, match="has not been downloaded"):
            api.ask(draft_model="some/model")
        assert server.scheduler.info is loaded
        assert api.ask(model=str(models / "other"), max_tokens=6).text == other
        assert (
            server.http("POST", "/cache/warm", {"model": listed, "messages": [user("a")]}).status
            == 409
        )
        assert api.ask(model="claude", max_tokens=6).text == adapted


@own_server
def test_a_seed_gives_one_reply_alone_and_in_a_batch(connect, models):
    with running(models / "llama", "--context-length", 0) as server:
        ask = functools.partial(connect(server).ask, temperature=2, max_tokens=9, **NO_END)
        alone = ask(seed=3).text
        with endless_reply(server):
            assert ask(seed=3).text == alone != ask(seed=4).text


@own_server
def test_a_stop_fails_each_request_with_a_503_or_an_error_event(connect, scripted, tmp_path):
    with running(scripted, "--context-length", 0, cache_dir=tmp_path) as server:
        api = connect(server)
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(api.ask, logit_bias={"100": 1e9})
            until(server.rows)
            server.scheduler.stop()
            for outcome in (reply.result, api.ask):
                with pytest.raises(ERRORS, match="the engine is stopping") as raised:
                    outcome()
        assert (raised.value.status_code, raised.value.response.headers["retry-after"]) == (
            503,
            "1",
        )
        assert server.http("GET", "/health").status == 503
    with running(scripted, cache_dir=tmp_path) as server:
        assert connect(server).ask().cache["tier"] == "disk"


@own_server
def test_past_the_queues_length_a_request_gets_a_503(connect, scripted, monkeypatch):
    step, may_go_on = BatchDecoder.step, threading.Event()
    monkeypatch.setattr(BatchDecoder, "step", lambda *given: may_go_on.wait(60) and step(*given))
    with (
        running(scripted, "--max-queued", 2, "--decode-concurrency", 1) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        ask = connect(server).ask
        replies = [pool.submit(ask)]
        until(server.scheduler.num_running)
        replies += [pool.submit(ask) for _ in range(2)]
        until(lambda: len(server.service.activity.in_flight) == 3)
        with pytest.raises(ERRORS, match="2 requests are waiting") as raised:
            ask()
        may_go_on.set()
        assert [reply.result().text for reply in replies] == [ANSWER] * 3
    assert (raised.value.status_code, raised.value.response.headers["retry-after"]) == (503, "1")


@own_server
def test_the_api_key_is_needed_for_all_but_health(connect, scripted):
    with running(scripted, "--api-key", "secret") as server:
        with pytest.raises(ERRORS) as raised:
            connect(server).ask()
        assert raised.value.status_code == 401
        statuses = [
            server.http("GET", path).status for path in ("/v1/models", "/metrics", "/health")
        ]
        assert statuses == [401, 401, 200]
        server.openai.api_key = server.anthropic.api_key = "secret"
        assert connect(server).ask().text == ANSWER
