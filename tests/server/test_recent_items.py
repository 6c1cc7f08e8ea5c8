"""Requests to Responses that refer to an earlier response, or to its items."""

import json
import tracemalloc

import openai
import pytest

from mlx_cache.chat.requests.reading import read_prompt_turn
from mlx_cache.errors import InputError
from mlx_cache.server import recent_items
from mlx_cache.server.errors import HttpError
from tests.server.support import ANSWER, SCHEMA, THOUGHT, running, user

TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]


@pytest.fixture(scope="module")
def server(scripted):
    with running(scripted, "--no-drafts") as clients:
        yield clients


def create(server, stream=False, **request):
    if not stream:
        return server.openai.responses.create(model="x", **request)
    return list(server.openai.responses.create(model="x", stream=True, **request))[-1].response


def result_of(response):
    return {"type": "function_call_output", "call_id": response.output[1].call_id, "output": "sun"}


def test_a_recent_item_can_be_referred_to_under_its_own_salt(server):
    first = server.openai.responses.create(model="x", input="Weather?")
    assert first.output[0].content[0].text == THOUGHT
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "sun"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    request = {"model": "x", "input": [user("Weather?"), *references, result]}
    second = server.openai.responses.create(**request)
    assert (second.output_text, second.cache["cached_tokens"]) == (ANSWER, first.usage.total_tokens)
    with pytest.raises(openai.BadRequestError, match="store: false"):
        server.openai.responses.create(**request, extra_body={"cache_salt": "other"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_previous_response_stands_for_its_whole_conversation(server, stream):
    server.call("DELETE", "/cache")
    same = {"tools": TOOLS, "instructions": "Be brief."}
    first = create(server, stream, input="Weather?", **same)
    second = create(server, stream, input=[result_of(first)], previous_response_id=first.id, **same)
    assert (second.output_text, second.previous_response_id) == (ANSWER, first.id)
    assert second.cache["cached_tokens"] == first.usage.total_tokens
    history = [user("Weather?"), *first.output, result_of(first), *second.output]
    for question in ("And tomorrow?", "And in Bern?"):  # two branches, without the instructions
        branch = create(server, stream, input=question, previous_response_id=second.id)
        whole = create(server, input=[*history, user(question)])
        assert (
            whole.cache["matched_tokens"] == whole.usage.input_tokens == branch.usage.input_tokens
        )
    body = {"previous_response_id": first.id, **same}
    assert server.call("POST", "/cache/explain", body)["matched_tokens"] >= first.usage.total_tokens
    with pytest.raises(InputError, match="only to the server"):
        read_prompt_turn(body)
    with pytest.raises(openai.BadRequestError, match=r"input\.0\.role"):
        create(server, input=[{"role": "king", "content": ""}], previous_response_id=second.id)


def test_a_response_that_is_gone_or_another_salts_gets_openais_error(server):
    def assert_not_found(response_id, **request):
        with pytest.raises(openai.BadRequestError) as raised:
            create(server, input="Go on.", previous_response_id=response_id, **request)
        error = raised.value
        assert (error.code, error.param) == ("previous_response_not_found", "previous_response_id")
        assert f"Previous response with id '{response_id}' not found." in error.body["message"]

    salted = {"extra_body": {"cache_salt": "a"}}
    own, plain = create(server, input="Hi", **salted), create(server, input="Hi")
    assert create(server, input=[result_of(own)], previous_response_id=own.id, **salted).output_text
    assert_not_found(own.id)
    assert_not_found(own.id, stream=True, extra_body={"cache_salt": "b"})
    assert_not_found(plain.id, **salted)
    assert_not_found(plain.output[0].id)
    assert_not_found(create(server, input="Hi", store=False).id)
    assert_not_found(create(server, input="Hi", extra_body={"cache_store": False}).id)
    server.call("DELETE", "/cache")
    assert_not_found(plain.id)


def test_memory_is_bounded_and_a_conversation_is_held_once(monkeypatch):
    monkeypatch.setattr(recent_items, "MAX_NBYTES", 400_000)
    recent = recent_items.RecentItems()

    def add(name, *texts, previous=None):
        earlier = recent.resolve({"previous_response_id": previous})["previous_items"]
        given = [json.dumps(item) for item in (*earlier, *map(user, texts))]
        recent.add({"id": name, "output": [{"id": f"item {name}"}]}, given, None)

    add("turn 0", "a" * 40_000)
    for turn in range(1, 30):
        add(f"turn {turn}", "Go on.", previous=f"turn {turn - 1}")
    add("too large", "b" * 100_000)
    assert len(recent.resolve({"previous_response_id": "turn 0"})["previous_items"]) == 2
    assert recent.nbytes < 100_000
    tracemalloc.start()
    for other in range(600):
        add(f"other {other}", str(other))
        if other % 50 == 0:
            assert len(recent.resolve({"previous_response_id": "turn 29"})["previous_items"]) == 60
    held_nbytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held_nbytes < recent.nbytes <= 400_000
    for gone in ("turn 28", "too large", "other 0"):
        with pytest.raises(HttpError, match="not found"):
            recent.resolve({"previous_response_id": gone})


def test_references_cannot_multiply_an_item_without_bound(monkeypatch):
    monkeypatch.setattr(recent_items, "MAX_NBYTES", 400_000)
    recent = recent_items.RecentItems()
    recent.add({"id": "response", "output": [{"id": "long", "text": "a" * 30_000}]}, [], None)
    assert len(recent.resolve({"input": [{"id": "long"}] * 3})["input"][2]["text"]) == 30_000
    with pytest.raises(InputError, match="refers to items of over 400 kB"):
        recent.resolve({"input": [{"id": "long"}] * 20})
