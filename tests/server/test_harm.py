"""One request harms no other, whatever it holds."""

import json
import random

import pytest

from mlx_cache.chat.replies.parsing.parser import StopWords
from mlx_cache.errors import InputError
from mlx_cache.server.errors import HttpError
from mlx_cache.server.wire import parse_json
from tests.server import fuzzing
from tests.server.support import ROUTES, user

pytestmark = pytest.mark.slow
COUNT, HI = "/v1/messages/count_tokens", {"messages": [user("Hi")], "max_tokens": 1}


def with_tool(**function):
    return HI | {"tools": [{"type": "function", "function": {"name": "f", **function}}]}


def with_strict(**schema):
    return with_tool(strict=True, parameters={"type": "object", **schema})


def harmful_bodies():
    huge, long_text = "^((a{1000}){1000}){1000}$", "word " * (1 << 20)
    yield ROUTES["chat"], with_strict(properties={"a": {"pattern": huge}}), 400, "patterns"
    yield ROUTES["chat"], with_strict(patternProperties={huge: {}}), 400, "patterns"
    yield "/v1/completions", {"prompt": [None] * 1_000_000}, 400, "prompt"
    yield ROUTES["chat"], with_tool(description=long_text), 400, "context length"
    yield "/cache/explain", with_tool(description=long_text), 400, "context length"
    tool = {"name": "f", "description": long_text, "input_schema": {}}
    yield COUNT, HI | {"tools": [tool]}, 400, "too long"
    yield COUNT, HI | {"messages": [user(long_text)]}, 400, "too long"
    for route in (ROUTES["chat"], COUNT):
        yield route, HI | {"messages": [user("")] * 200_000}, 413, "objects"
        yield route, HI | {"messages": [user("")] * 20_000}, 400, "messages has 20,000"
    yield ROUTES["chat"], HI | {"stop": "a" * 65_000, "n": 128}, 200, '"index": 127'
    # Neither JSON inside a text, nor a long field that the template leaves out, is refused.
    yield ROUTES["chat"], HI | {"user": json.dumps([{"a": [1]}] * 200_000)}, 200, "choices"
    said = {"role": "assistant", "content": "a", "reasoning": long_text}
    yield ROUTES["chat"], HI | {"messages": [user("a"), said, user("b")]}, 200, "choices"


def test_harmful_and_mutated_bodies_are_refused_or_served_within_the_caps(
    tmp_path, children_without_torch
):
    with fuzzing.watched(tmp_path) as server:
        for route, body in fuzzing.BODIES.items():
            assert server.post(route, body | {"max_tokens": 2}).status == 200, route
        for route, body, status, words in harmful_bodies():
            response = server.post(route, body, words)
            assert (response.status, words in response.text) == (status, True), response.text[:300]
        statuses = fuzzing.send_mutated(server, seed=0, count=60)
    assert min(statuses["with status 200"], statuses["with status 400"]) > 5


@pytest.mark.parametrize("seed", range(3))
def test_a_reply_ends_before_the_first_stop_word_however_it_is_cut_into_tokens(seed):
    draw = random.Random(seed)
    for _ in range(500):
        words = {"".join(draw.choices("abc", k=draw.randint(2, 5))) for _ in range(3)}
        pieces = ["".join(draw.choices("abc", k=draw.randint(0, 4))) for _ in range(6)]
        text, stops = "".join(pieces), StopWords(words)
        passed = "".join(map(stops.passed, pieces)) + stops.release()
        heads = (text[:end] for end in range(len(text) + 1))
        head = next((head for head in heads if head.endswith(tuple(words))), None)
        word = head and max(filter(head.endswith, words), key=len)
        assert (passed, stops.found) == (head.removesuffix(word) if head else text, word)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_a_body_is_parsed_only_in_the_encoding_in_which_its_structure_is_counted(encoding):
    text = '{"a":"\\"","prompt":[' + "[]," * 200_000 + "[]]}"
    with pytest.raises(InputError, match="not JSON in UTF-8"):
        parse_json(bytearray(text.encode(encoding)))
    with pytest.raises(HttpError, match="objects and lists"):
        parse_json(bytearray(text.encode("utf-8-sig")))
    assert parse_json(bytearray('{"a": "é"}'.encode("utf-8-sig"))) == {"a": "é"}
