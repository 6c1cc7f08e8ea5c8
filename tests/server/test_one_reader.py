"""A body gives the same prompt on its own route, on the /cache routes, and in the library."""

import json

import mlx_lm
import pytest

from mlx_cache import CacheEngine
from mlx_cache.chat.prompts import chat_tokens, read_chat
from tests.chat.replies.support import real_template
from tests.server.support import ROUTES, SYSTEM, running, system, user
from tests.support import save_model

pytestmark = pytest.mark.slow

CHATS = {
    "chat": {"messages": [system(), user("Hi")], "max_tokens": 1},
    "messages": {"system": SYSTEM, "messages": [user("Hi")], "max_tokens": 1},
    "responses": {"instructions": SYSTEM, "input": "Hi", "max_output_tokens": 1},
}
THINKING = [
    (True, {"thinking": {"type": "enabled"}}),
    (True, {"reasoning_effort": "high"}),
    (True, {"reasoning": {"effort": "high"}}),
    (False, {"thinking": {"type": "disabled"}}),
    (False, {"reasoning_effort": "none"}),
]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its template begins with a sentence about thinking, unless that is off."""
    folder = save_model("llama", tmp_path_factory.mktemp("qwen"))
    (folder / "chat_template.jinja").write_text(real_template("qwen3_8"))
    return folder


def test_what_is_warmed_and_explained_is_what_the_request_reuses(qwen):
    tokenizer, lengths = mlx_lm.load(str(qwen))[1], set()
    with running(qwen) as server:
        for protocol, chat in CHATS.items():
            for thinks, thinking in THINKING:
                server.call("DELETE", "/cache")
                body = chat | thinking
                pinned = server.call("POST", "/cache/warm", body | {"pin": True})["stored_tokens"]
                promised = server.call("POST", "/cache/explain", body)["cached_tokens"]
                reuse = server.call("POST", ROUTES[protocol], body)["cache"]
                assert reuse["cached_tokens"] == promised == pinned - 1
                assert reuse["prompt_tokens"] == len(chat_tokens(read_chat(body), tokenizer))
                assert server.call("POST", "/cache/unpin", body)["unpinned"]
                lengths.add((thinks, pinned))
    assert len(lengths) == len(dict(lengths)) == len({length for _, length in lengths}) == 2


def test_a_body_that_two_protocols_read_differently_can_name_its_own(qwen):
    body = {"messages": [user("One"), user("Two")], "max_tokens": 1}
    with running(qwen) as server:
        counts = {
            name: server.call("POST", "/cache/explain", body | {"protocol": name})["prompt_tokens"]
            for name in ("chat", "messages")
        }
        for name, count in counts.items():
            assert server.call("POST", ROUTES[name], body)["cache"]["prompt_tokens"] == count
        assert counts["chat"] != counts["messages"]


@pytest.mark.parametrize("protocol", CHATS)
def test_the_library_warms_a_body_for_the_server_under_its_salt(qwen, protocol, tmp_path):
    body = CHATS[protocol] | THINKING[0][1] | {"cache_salt": "s"}
    (path := tmp_path / "body.json").write_text(json.dumps(body))
    with CacheEngine(*mlx_lm.load(str(qwen)), cache_dir=tmp_path / "cache") as engine:
        length = engine.prefill(path).prompt_tokens
        assert engine.explain(body | {"cache_salt": None}).reuse.matched_tokens == 0
        engine.generate(body, max_tokens=1)
        assert engine.last_reuse.cached_tokens == length - 1
    with running(qwen, cache_dir=tmp_path / "cache") as server:
        assert server.call("POST", ROUTES[protocol], body)["cache"]["cached_tokens"] == length - 1
