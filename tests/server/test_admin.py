"""The /cache routes, who may use them, and prefill ahead."""

import base64
import logging

import pytest

from mlx_cache.engine.pace import Pace
from mlx_cache.engine.policy import Priority
from mlx_cache.models.runner import MLXRunner
from tests.server.support import ROUTES, SYSTEM, TEMPLATE, THOUGHT, running, system, until, user
from tests.support import entry_files, save_model

pytestmark = pytest.mark.slow

ROUTES_OF_CACHE = [
    *(("GET", f"/cache{path}") for path in ("", "/stats", "/requests", "/pins")),
    *(("POST", f"/cache/{name}") for name in ("warm", "explain", "unpin")),
    ("DELETE", "/cache"),
]


def statuses(server, **headers):
    body = {"messages": [system()]}
    responses = [server.http(*route, body, headers) for route in ROUTES_OF_CACHE]
    responses.append(server.http("OPTIONS", "/cache", headers=headers))
    assert not any("access-control" in str(response.headers).lower() for response in responses)
    return {response.status for response in responses[:-1]}


def test_a_miss_says_why_in_the_response_the_log_the_requests_and_the_metrics(server, caplog):
    server.chat([system(f"It is 9:41. {SYSTEM}"), user("Hi")])
    with caplog.at_level(logging.INFO, "mlx_cache"):
        miss = server.chat([system(f"It is 9:57. {SYSTEM}"), user("Hi")])
    hit = server.chat([system(f"It is 9:57. {SYSTEM}"), user("Hi")])
    assert (miss["matched_tokens"], miss["reason"][:18]) == (16, "parted at token 16")
    assert (hit["tier"], hit["reason"]) == ("memory", None)
    (line,) = caplog.messages
    assert f"mostly prefilled: skipped 0 of {miss['prompt_tokens']} tokens, matched 16" in line
    assert miss["reason"] in line
    newest, parted, _ = server.rows()
    assert (newest["mostly_cached"], parted["mostly_cached"]) == (True, False)
    sides = [parted["parting"][side][:3] for side in ("shared", "prompt_after", "stored_after")]
    assert sides == ["<|s", "57.", "41."]
    metrics = server.http("GET", "/metrics").text
    for expected in (
        'mostly_prefilled_requests_total{reason="nothing_stored"} 1.0',
        'mostly_prefilled_requests_total{reason="no_checkpoint"} 1.0',
        'cached_ratio_bucket{le="0.5"} 2.0',
        "time_to_first_token_seconds_count 3.0",
        "saved_seconds_total ",
    ):
        assert f"mlx_cache_{expected}" in metrics


def test_a_miss_is_compared_with_the_stored_prompt_that_is_most_like_it(server):
    for text in (f"Monday 23:59. {SYSTEM}", "Rhyme. " * 20, "Use French. " * 20):
        server.chat([system(text), user("Hi")])
    tuesday = [system(f"Tuesday 00:01. {SYSTEM}"), user("Hi")]
    explained = server.call("POST", "/cache/explain", {"messages": tuesday})
    server.chat(tuesday)
    row = server.rows()[0]
    assert row["parting"]["stored_after"] == explained["stored_after"] == "Monday 23:59. You report"


def test_the_time_saved_is_the_pace_of_the_skipped_tokens_less_the_restore(server, monkeypatch):
    monkeypatch.setattr(Pace, "saved_s", lambda pace, num_tokens: 10 * num_tokens**2)
    miss, hit = (server.chat([user("Hi")]) for _ in range(2))
    assert miss["seconds_saved"] == 0
    assert 0 < 10 * hit["cached_tokens"] ** 2 - hit["seconds_saved"] < 60


def test_a_row_shows_the_last_message_or_the_prompt(server):
    server.chat(
        [user("First"), {"role": "assistant", "content": "Yes"}, user("Then\n" + "a" * 300)]
    )
    for prompt in ("Once upon", [40, 41], ["One", "Two"]):
        server.call("POST", "/v1/completions", {"prompt": prompt, "max_tokens": 1})
    rows = server.rows()
    assert [row["text"] for row in rows] == ["One", "DE", "Once upon", f"Then {'a' * 195}…"]


def test_a_pin_shows_its_text_unless_it_has_a_salt_also_after_a_restart(scripted, tmp_path):
    for is_restarted in (False, True):
        with running(scripted, cache_dir=tmp_path) as server:
            for text, salt in [] if is_restarted else [(SYSTEM, None), ("A secret", "s")]:
                body = {"messages": [system(text)], "pin": True, "cache_salt": salt}
                server.call("POST", "/cache/warm", body)
            texts = {pin["text"] for pin in server.call("GET", "/cache/stats")["pins"]}
            assert texts == {f"<|start|>system {SYSTEM[:32].strip()}", None}
            (whole,) = server.call("GET", "/cache/pins")["texts"].values()
            assert whole == f"<|start|>system\n{SYSTEM}<|end|><|start|>user\n"
    with running(save_model("llama", tmp_path / "other"), cache_dir=tmp_path) as server:
        server.scheduler.info.tokenizer.decode = lambda tokens: "another vocabulary"
        assert server.call("GET", "/cache/pins") == {"texts": {}}


def test_a_few_tokens_of_a_long_prompt_are_a_miss(server):
    server.call("POST", "/cache/warm", {"messages": [system("Be brief.")]})
    assert server.chat([system("Be brief."), user("a" * 200)])["cached_tokens"] > 0
    assert server.rows()[0]["mostly_cached"] is False


def test_salted_and_no_store_requests_show_no_text_and_no_store_leaves_nothing(scripted, tmp_path):
    with running(scripted, "--prefill-ahead", cache_dir=tmp_path) as server:
        for _ in range(2):
            assert server.chat([user("A secret")], cache_store=False)["matched_tokens"] == 0
        server.scheduler.manager.store.flush()
        assert (server.call("GET", "/cache/stats")["memory_bytes"], entry_files(tmp_path)) == (
            0,
            [],
        )
        for options, first in [({"cache_salt": "s"},) * 2, ({"cache_store": False}, {})]:
            server.chat([user("A secret")], **first)
            assert "parted" in server.chat([user("A sermon")], **options)["reason"]
            found = server.call("POST", "/cache/explain", {"messages": [user("A sea")], **options})
            assert "shared" not in found
        rows = server.rows()
        assert [row["private"] for row in rows] == [True, False, True, True, True, True]
        assert ["A se" in str(row) for row in rows] == [not row["private"] for row in rows]


def test_a_warmed_system_message_serves_every_chat_until_the_cache_is_cleared(scripted, tmp_path):
    body = {"messages": [system()], "tools": [{"name": "t"}], "cache_salt": "s"}
    with running(scripted, cache_dir=tmp_path) as server:
        warmed = server.call("POST", "/cache/warm", body | {"pin": True})
        assert warmed["stored_tokens"] == warmed["prompt_tokens"] > len(SYSTEM)
    with running(scripted, cache_dir=tmp_path) as server:
        for question in ("Why?", "And how?"):
            asked = body | {"messages": [system(), user(question)]}
            assert server.call("POST", "/cache/explain", asked)["cached_tokens"] > len(SYSTEM)
            assert server.chat(**asked)["cached_tokens"] == warmed["prompt_tokens"]
        stats = server.call("GET", "/cache/stats")
        assert (stats["requests"], len(stats["pins"])) == (2, 1)
        assert [server.call("POST", "/cache/unpin", body)["unpinned"] for _ in "ab"] == [
            True,
            False,
        ]
        server.call("POST", "/cache/warm", body | {"pin": True})
        server.call("DELETE", "/cache")
        stats = server.call("GET", "/cache/stats")
        assert (stats["memory_bytes"], stats["pins"], entry_files(tmp_path)) == (0, [], [])
        assert server.rows() == server.rows("before_first_token") == []
        assert server.chat(**asked)["matched_tokens"] == 0


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/messages", {"system": SYSTEM, "messages": [user("Hi")], "max_tokens": 1}),
        ("/v1/responses", {"instructions": SYSTEM, "input": "Hi", "max_output_tokens": 1}),
    ],
)
def test_the_cache_routes_take_a_chat_in_any_protocol(server, route, body):
    server.call("POST", "/cache/warm", body)
    explained = server.call("POST", "/cache/explain", body)
    reuse = server.call("POST", route, body)["cache"]
    assert explained["prompt_tokens"] == reuse["prompt_tokens"] == reuse["cached_tokens"] + 1


def test_the_cache_routes_refuse_other_sites(server):
    assert statuses(server) == statuses(server, Origin=server.url) == {200}
    assert statuses(server, Host=f"localhost:{server.port}") == {200}
    for foreign in ("pages.example", "localhost.pages.example", "192.0.2.1", "[", ""):
        assert statuses(server, Host=foreign) == {403}
    for foreign in ("http://pages.example", "null", "http://127.0.0.1:1"):
        assert statuses(server, Origin=foreign) == {403}


def test_off_loopback_the_cache_routes_need_a_key(scripted):
    with running(scripted, host="0.0.0.0") as server:
        assert statuses(server, Authorization="Bearer None") == {403}
        assert server.chat([user("Hi")])["prompt_tokens"]
    with running(scripted, "--admin-key", "kéy", host="0.0.0.0") as server:
        password = base64.b64encode("anyone:kéy".encode()).decode()
        assert statuses(server) == statuses(server, Authorization="Bearer key") == {401}
        assert statuses(server, Authorization="Bearer kéy".encode(), Host="192.0.2.1") == {200}
        assert statuses(server, Authorization=f"Basic {password}") == {200}
        assert statuses(server, Authorization=f"Basic {password}", Host="pages.example") == {403}


def finish_a_tool_loop(server):
    """The conversation, whose thinking the template drops at the next question."""
    call = {"id": "1", "function": {"name": "weather", "arguments": "{}"}}
    messages = [
        user("Weather?"),
        {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "sun, " * 60},
    ]
    (choice,) = server.call("POST", ROUTES["chat"], {"messages": messages, "max_tokens": 3})[
        "choices"
    ]
    return [*messages, choice["message"], user("Thanks")]


def uncached_tokens(server, messages):
    """Of a request whose answer is held to that of a cold one."""
    body = {"messages": messages, "logprobs": True, "max_tokens": 4}
    ours, cold = (server.call("POST", ROUTES["chat"], body | s) for s in ({}, {"cache_salt": "s"}))
    found, expected = (
        [token["logprob"] for token in each["choices"][0]["logprobs"]["content"]]
        for each in (ours, cold)
    )
    assert found == pytest.approx(expected, abs=2e-4)
    assert max(found) < -0.01  # or any state would give the same
    return ours["cache"]["prompt_tokens"] - ours["cache"]["cached_tokens"]


@pytest.mark.parametrize(
    ("name", "is_on"), [("mamba2", False), ("mamba2", True), ("gemma3_text", True)]
)
def test_prefill_ahead_and_warm_leave_only_the_next_question_to_run(name, is_on, tmp_path):
    flags = save_model(name, tmp_path), "--chat-template", TEMPLATE
    with running(*flags, *["--prefill-ahead"] * is_on) as server:
        messages = finish_a_tool_loop(server)
        until(lambda: server.service.ahead._waiting or not is_on)
        assert all(each.job.released.wait(60) for each in server.service.ahead._waiting)
        uncached = uncached_tokens(server, messages)
        assert uncached == len("Thanks<|end|><|reply|>") - 6 if is_on else uncached > 300
        server.call("POST", "/cache/warm", {"messages": [system()]})
        assert uncached_tokens(server, [system(), user("Why?")]) == len("Why?<|end|><|reply|>") - 6
        assert server.call("GET", "/cache/stats")["requests"] == 5


def test_prefill_ahead_gives_way_after_one_short_step_and_keeps_its_work(scripted, monkeypatch):
    feed, steps = MLXRunner.feed, []

    def feed_as_a_request_arrives(runner, cache, tokens, *rest):
        if all(job.priority is Priority.IDLE for job in server.scheduler._model.jobs()):
            steps.append(len(tokens))
            if len(steps) == 3:
                until(lambda: not server.scheduler._inbox.empty())
        return feed(runner, cache, tokens, *rest)

    monkeypatch.setattr(Pace, "tokens_per_s", lambda *_: 1)
    with running(scripted, "--prefill-ahead") as server:
        monkeypatch.setattr(MLXRunner, "feed", feed_as_a_request_arrives)
        messages = finish_a_tool_loop(server)
        until(lambda: len(steps) == 3)
        start = server.call("POST", "/cache/explain", {"messages": messages})["cached_tokens"]
        cached = server.chat(messages, max_tokens=1)["cached_tokens"]
        assert steps[:3] == [16] * 3
        assert start < cached < 100  # of more than 300
        assert cached >= 48


def test_only_a_stored_chat_leaves_its_pieces_and_clearing_forgets_them(server, monkeypatch):
    monkeypatch.setattr("mlx_cache.chat.templates.pieces.MIN_PIECE_CHARACTERS", 1)
    pieces, body = server.service.models.loaded().pieces, {"messages": [system(), user("Why?")]}
    server.chat(**body, max_tokens=1, cache_store=False)
    server.call("POST", "/cache/explain", body)
    count = server.call("POST", ROUTES["messages"] + "/count_tokens", body)["input_tokens"]
    assert pieces.nbytes == 0
    assert server.chat(**body, max_tokens=1)["prompt_tokens"] == count
    nbytes = pieces.nbytes
    server.chat(**body, max_tokens=1, cache_salt="a")
    assert pieces.nbytes >= 2 * nbytes > 0
    server.call("DELETE", "/cache")
    assert pieces.nbytes == 0
