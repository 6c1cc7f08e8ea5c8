"""Drafts as a client sees them."""

import logging

import openai
import pytest

from tests import zoo
from tests.engine.drafts.support import with_cheap_passes
from tests.server.support import running, user
from tests.support import save_model

LETTERS = {
    "type": "json_schema",
    "json_schema": {"name": "a", "schema": {"type": "string", "pattern": "^[a-z]{60}$"}},
}
ASKED = {
    "model": "x",
    "messages": [user("Go.")],
    "temperature": 3,
    "seed": 1,
    "response_format": LETTERS,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model("qwen3_5", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder):
    with with_cheap_passes(), running(folder) as server:
        yield server


def ask(server, salt, drafts=True, **fields):
    body = {"cache_salt": salt, "drafts": drafts}
    reply = server.openai.chat.completions.create(**ASKED | fields, extra_body=body)
    return reply.choices[0].message.content, reply.cache["drafted_tokens"], reply.usage


def test_a_stored_reply_is_drafted_under_a_grammar_and_shown_everywhere(server, caplog):
    before = server.call("GET", "/cache/stats")["drafted_tokens"]
    text, none, _ = ask(server, "a", drafts=False)
    with caplog.at_level(logging.INFO, "mlx_cache"):
        again, drafted, _ = ask(server, "a")
    assert (again, none, drafted >= 55) == (text, 0, True)
    assert server.rows()[0]["drafted_tokens"] == drafted
    assert f"tokens/s ({drafted} drafted)" in caplog.text
    metrics = server.http("GET", "/metrics").text
    assert f"mlx_cache_drafted_tokens_total {before + drafted}" in metrics


def test_a_stop_word_or_the_limit_inside_a_draft_ends_the_reply_there(server):
    text = ask(server, "b", drafts=False)[0]
    assert ask(server, "b", stop=text[20:26])[0] == text[:20]
    cut, drafted, usage = ask(server, "b", max_tokens=13)
    assert (cut, usage.completion_tokens, drafted >= 9) == (text[:13], 13, True)


def test_a_prediction_is_found_again_after_a_difference_and_counted(server):
    text = ask(server, "c", drafts=False)[0]
    parts = [{"type": "text", "text": each} for each in (text[:20], "123", text[25:])]
    found, drafted, usage = ask(
        server, "d", False, prediction={"type": "content", "content": parts}
    )
    details = usage.completion_tokens_details
    assert (found, drafted >= 45) == (text, True)
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (57, 3)


@pytest.mark.parametrize("content", ["", zoo.full("x" * 3_000_000)], ids=["empty", "huge"])
def test_a_useless_prediction_changes_nothing(server, content):
    found = ask(server, "e", False, prediction={"type": "content", "content": content})
    assert found[0] == ask(server, "f", drafts=False)[0]


@pytest.mark.parametrize(
    "fields", [{"prediction": {"content": 5}}, {"prediction": {"content": "a"}, "n": 2}]
)
def test_a_prediction_that_cannot_be_obeyed_is_refused_by_name(server, fields):
    with pytest.raises(openai.BadRequestError, match="prediction"):
        ask(server, "g", **fields)


def test_the_flag_turns_drafts_off(folder):
    with running(folder, "--no-drafts") as server:
        assert [ask(server, "a", None)[1] for _ in range(2)] == [0, 0]
        with pytest.raises(openai.BadRequestError, match="--no-drafts"):
            ask(server, "a", True)


@pytest.mark.parametrize(
    "stop_at", [100, *(pytest.param(at, marks=pytest.mark.full) for at in (70, 121))]
)
def test_the_next_turn_hits_up_to_a_stop_word_that_drafts_have_run_past(server, stop_at):
    def complete(prompt, salt, **fields):
        fields |= {"prompt": prompt, "max_tokens": 200, "temperature": 3, "seed": 1}
        return server.call(
            "POST", "/v1/completions", fields | {"cache_salt": salt, "logit_bias": bias}
        )

    tokenizer = server.scheduler.info.tokenizer
    bias = {str(token): 100 for token in tokenizer.encode("abcdefghijklmnopqrstuvwxyz")}
    text = complete("Go.", "plain", drafts=False)["choices"][0]["text"]
    prediction, salt = {"type": "content", "content": text}, f"stop {stop_at}"
    first = complete("Go.", salt, stop=text[stop_at : stop_at + 6], prediction=prediction)
    assert first["choices"][0]["text"] == text[:stop_at]
    assert first["cache"]["drafted_tokens"] > stop_at // 2
    assert complete(f"Go.{text[:stop_at]}!!", salt)["cache"]["cached_tokens"] >= stop_at - 8
