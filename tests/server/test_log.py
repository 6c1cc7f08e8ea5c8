"""What the server's owner reads in its log."""

import json
import logging
import re

import pytest

from mlx_cache.chat.templates.rendering import Renderer
from mlx_cache.server import activity
from tests.server.support import ROUTES, held_prefill, running, until, user
from tests.support import save_model


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "mlx_cache")
    return lambda: [each.message for each in caplog.records if each.name == "mlx_cache"]


def test_a_request_has_one_line_with_its_replys_length_and_speed(server, lines):
    body = {"messages": [user("Hi")], "logit_bias": {"65": 1e9}, "max_tokens": 40, "n": 2}
    server.call("POST", ROUTES["chat"], body)
    body = {"messages": [user("Hi")], "stop": "sun", "reasoning_effort": "none"}
    stopped = server.call("POST", ROUTES["chat"], body)
    second, first = server.rows()
    assert [first["reply_tokens"], second["reply_tokens"]] == [80, 1]
    assert stopped["usage"]["completion_tokens"] == 1
    assert f"with a reply of 80 tokens at {first['tokens_per_second']} tokens/s" in lines()[-2]
    assert re.fullmatch(
        "#2 /v1/chat/completions mostly .*; done .* a reply of 1 token", lines()[-1]
    )


def test_each_refusal_has_one_line_that_quotes_no_private_text(
    scripted, lines, monkeypatch, caplog
):
    secret = {"tools": [{"type": "A secret"}], "messages": [user("Hi")]}
    with running(scripted, "--no-drafts", "--context-length", 50) as server:
        for path, body, expected in [
            ("/v1/embeddings", {}, "POST /v1/embeddings got a 404: 'POST /v1/embeddings is not"),
            ("/%1b%0a", {}, r"POST /%1B%0A got a 404: 'POST /\x1b"),
            (ROUTES["chat"], b"{", "got a 400: 'the body is not JSON"),
            (ROUTES["chat"], secret, "Input tag 'A secret'"),
            (ROUTES["chat"], secret | {"cache_salt": "s"}, "got a 400: 'the cause is not shown"),
            (ROUTES["chat"], secret | {"cache_store": False}, "got a 400: 'the cause is not shown"),
            (ROUTES["chat"], {"messages": [user("Hi")], "model": "/no"}, "got a 404: "),
            ("/cache/warm", {"messages": [user("a" * 60)]}, "got a 400: 'prompt is too long: 68"),
            (ROUTES["chat"], {"messages": [user("a" * 60)], "cache_salt": "s"}, "too long: 68"),
        ]:
            before = len(lines())
            assert server.http("POST", path, body).status >= 400
            (line,) = lines()[before:]
            assert (expected in line, line.isprintable()) == (True, True), line
        assert server.http("POST", ROUTES["responses"], {"input": "a" * 60, "stream": True}).text
        assert "prompt is too long: 68 tokens > 50" in lines()[-1]
        row = server.rows("before_first_token")[0]
        monkeypatch.setattr(Renderer, "prepare", lambda _, turn, **how: {}[str(turn.chat.messages)])
        for fields, is_quoted in ({"cache_salt": "s"}, False), ({}, True):
            body = {"messages": [user("My secret")], **fields}
            assert server.http("POST", ROUTES["chat"], body).status == 500
            assert ("My secret" in caplog.text, "KeyError" in caplog.text) == (is_quoted, True)
    assert (row["state"], row["error"]) == ("failed", "prompt is too long: 68 tokens > 50 maximum")


def test_a_long_prefill_shows_its_progress_and_then_that_it_was_cancelled(
    scripted, lines, monkeypatch
):
    monkeypatch.setattr(activity, "PROGRESS_S", 0.01)
    with (
        running(scripted, "--no-drafts", "--prefill-step-size", 64) as server,
        held_prefill(monkeypatch, after_tokens=64),
    ):
        connection = server.send({"messages": [user("Long " * 60)]})
        line = r"#1 /v1/chat/completions {} after [\d.]+ s, with 64 of 308 tokens prefilled"
        until(lambda: any(re.fullmatch(line.format("is prefilling"), each) for each in lines()))
        connection.close()
        until(lambda: re.fullmatch(line.format("cancelled"), lines()[-1]))


def test_the_start_gives_the_addresses_and_a_prompt_that_fits_gets_no_warning(
    tmp_path, capsys, caplog, monkeypatch
):
    config = save_model("llama", tmp_path) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_max_length": 20}))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with running(tmp_path, "--no-drafts") as server:
        assert server.chat([user("a" * 60)], max_tokens=1)["prompt_tokens"] > 60
        tokenizer = server.scheduler.info.tokenizer
    assert "Token indices" not in caplog.text
    tokenizer.deprecation_warnings.clear()
    tokenizer.encode("a" * 60)
    assert "Token indices" in caplog.text  # the filter has come off again
    addresses = re.findall(r"http://\S+", capsys.readouterr().err)
    assert addresses == [f"{server.url}/v1", server.url, f"{server.url}/cache"]
