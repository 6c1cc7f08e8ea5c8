"""Calls in each model's own format. The oracle is what its real template renders."""

import datetime
import json
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

from mlx_cache.chat.errors import FieldError
from mlx_cache.chat.replies.events import as_message
from mlx_cache.chat.replies.parsing.parser import ReplyParser
from mlx_cache.engine.jobs import Token
from tests.chat.replies.grammars.support import FORMATS, as_answer, kimi_k3, model_of, tool, turn_of
from tests.chat.replies.support import in_full

SINGLE = ("gptoss", "llama3_1")


class Stop(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    city: str = Field(max_length=8)
    nights: int = Field(ge=1, le=30)
    then: "Stop | None" = None


class Trip(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    note: str
    mode: Literal["rail", "railbus"]
    code: str = Field(pattern=r"^[A-Z]{2}\d$")
    day: datetime.date
    is_paid: bool
    seats: int | None = Field(None, ge=1, le=9)
    stops: list[Stop] = Field(min_length=1, max_length=2)


TRIP = {
    "note": 'a "b" <i>\n{晴}',
    "mode": "rail",
    "code": "CH1",
    "day": "2028-02-29",
    "is_paid": True,
    "seats": 2,
    "stops": [{"city": "Zürich", "nights": 3, "then": {"city": "", "nights": 1}}],
}
WRONG = [
    *({"mode": "air"}, {"code": "CH12"}, {"day": "2027-02-29"}, {"is_paid": 1}, {"seats": 10}),
    *({"stops": []}, {"stops": TRIP["stops"] * 3}, {"stops": [{"city": "a"}]}, {"zone": 1}),
    {"stops": [{"city": "a", "nights": 1, "then": {"city": "far too long", "nights": 1}}]},
]
BOOK = tool("book", Trip.model_json_schema(), strict=True)
CLOCK = tool("book_clock", {"type": "object", "properties": {"zone": {"type": "string"}}})


@pytest.fixture(params=FORMATS)
def name(request):
    return request.param


@pytest.fixture
def allows(name):
    def allows(turn, *calls):
        model = model_of(name)
        return model.accepts(turn, model.written(turn, calls, "Let me see."))

    return allows


@pytest.mark.parametrize("choice", ["auto", *in_full("required")])
def test_a_strict_tool_takes_only_arguments_that_fit(allows, name, choice):
    turn = turn_of(BOOK, CLOCK, tool_choice=choice)
    assert allows(turn, ("book", TRIP))
    assert allows(turn, ("book", {k: v for k, v in TRIP.items() if k != "seats"}))
    assert allows(turn, ("book_clock", {"zone": "UTC"}))
    assert allows(turn, ("book_clock", {}))
    is_mere_text = (name, choice) == ("llama3_1", "auto")  # no tag marks it as a call
    assert allows(turn, ("cook", TRIP)) == is_mere_text
    assert not allows(turn, ("book", {k: v for k, v in TRIP.items() if k != "mode"}))
    assert [change for change in WRONG if allows(turn, ("book", TRIP | change))] == []


@pytest.mark.parametrize("count", [1, *in_full(6)])
def test_whatever_the_grammar_allows_is_read_as_valid_calls(name, count):
    model, turn = model_of(name), turn_of(BOOK, tool_choice="required", thinks=False)
    for seed in range(count):
        how = {"begins_thinking": model.begins_thinking(turn), "is_clipped": False}
        parser = ReplyParser(model.tokenizer, turn, **how)
        *reply, end = model.random_reply(turn, seed)
        tokens = [*map(Token, reply), Token(end, "stop")]
        message = as_message([event for token in tokens for event in parser.feed(token)])
        assert message.get("tool_calls"), model.tokenizer.decode(reply)
        for call in message["tool_calls"]:
            Trip.model_validate_json(call["function"]["arguments"])


def test_a_tool_that_is_not_strict_takes_any_arguments_unless_it_is_forced(allows):
    call = ("book_clock", {"hour": [1, {"a": "b"}], "-i": "x"})
    assert allows(turn_of(BOOK, CLOCK), call)
    assert not allows(turn_of(BOOK, CLOCK, tool_choice="required"), call)


def test_the_choice_decides_which_tools_are_called_and_how_often(allows, name):
    book, clock = ("book", TRIP), ("book_clock", {})
    named = {"type": "function", "function": {"name": "book_clock"}}
    listed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    for choice, expected in [(named, [0, 1]), (listed, [0, 1]), ("none", [0, 0])]:
        turn = turn_of(BOOK, CLOCK, tool_choice=choice)
        assert [allows(turn, book), allows(turn, clock)] == expected
    if name not in SINGLE:
        assert allows(turn_of(BOOK, CLOCK, tool_choice="required"), clock, book)
        assert not allows(turn_of(BOOK, CLOCK, parallel_tool_calls=False), clock, book)


def test_text_is_allowed_unless_a_call_or_a_format_is_asked_for(name):
    model, text = model_of(name), as_answer(name, "{a} <b> 晴\n<tool")
    for choice, expected in {"auto": True, "none": True, "required": False}.items():
        assert model.accepts(turn_of(BOOK, tool_choice=choice), text) == expected
    assert not model.accepts(turn_of(BOOK, schema={"type": "object"}), text)


def test_with_a_format_and_tools_the_reply_is_the_json_or_a_call(allows, name):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    model, turn = model_of(name), turn_of(BOOK, schema=schema)
    assert allows(turn, ("book", TRIP))
    assert not allows(turn, ("book", TRIP | WRONG[0]))
    assert model.accepts(turn, as_answer(name, json.dumps({"name": "bookish"}, indent=2)))
    assert not model.accepts(turn, as_answer(name, json.dumps({"name": 1})))
    forced = turn_of(BOOK, schema=schema, tool_choice="required")
    assert not model.accepts(forced, as_answer(name, json.dumps({"name": "a"})))


def test_json_that_names_no_tool_is_text(name):
    for choice in ("auto", "none"):
        text = as_answer(name, '{"name": "booking", "parameters": 1}')
        assert model_of(name).accepts(turn_of(BOOK, tool_choice=choice), text)


def test_arguments_may_be_a_union_at_their_top(allows):
    schema = {"anyOf": [{"properties": {k: {"type": "number"}}, "required": [k]} for k in "ab"]}
    turn = turn_of(tool("f", schema, strict=True))
    found = [allows(turn, ("f", each)) for each in ({"a": 1}, {"b": 1.5}, {"a": "x"}, {})]
    assert found == [True, True, False, False]


def test_a_model_does_not_think_when_thinking_is_off():
    model = model_of("gemma4_v10")
    turn = turn_of(schema={"type": "object"}, thinks=False)
    assert model.accepts(turn, "{}")
    assert not model.accepts(turn, as_answer("gemma4_v10", "{}"))


def test_calls_are_also_held_in_the_spellings_that_models_prefer_to_their_templates():
    head = "<|channel|>commentary to=functions.book_clock <|constrain|>json<|message|>"
    spellings = {
        "gptoss": head + '{"zone": "UTC"}',
        "qwen3_coder": "So.\n<function=book_clock>\n</function>\n</tool_call>",
        "llama3_1": '<|python_tag|>{"name": "book_clock", "parameters": {}}',
    }
    for name, text in spellings.items():
        model = model_of(name)
        assert model.accepts(turn_of(BOOK, CLOCK), text)
        assert not model.accepts(turn_of(BOOK, CLOCK), text.replace("book_clock", "book"))
        assert not model.accepts(turn_of(BOOK, CLOCK, tool_choice="none"), text)


def test_a_format_that_cannot_be_enforced_is_refused_with_the_reason():
    model = kimi_k3()
    for turn in (turn_of(CLOCK, tool_choice="required"), turn_of(BOOK, schema={"type": "object"})):
        with pytest.raises(FieldError, match="format in which this model writes calls"):
            model.grammar(turn)
    assert model.accepts(turn_of(schema={"type": "object"}), "{}")


def test_a_format_that_cannot_be_enforced_is_still_read_and_checked():
    def section(name, text, fields=""):
        return f"<|open|>{name}{fields}<|sep|>{text}<|close|>{name}<|sep|>"

    strict = tool("f", {"properties": {"a": {"type": "string"}}}, strict=True)
    for kind, calls in [("string", [("f", {"a": "7"})]), ("number", [])]:
        argument = section("argument", "7", f' key="a" type="{kind}"')
        tools = section("tools", section("call", argument, ' tool="f" index="1"'))
        text = section("think", "Hm.") + section("response", "So.") + tools
        found = kimi_k3().read(turn_of(strict), text)
        assert (found.thinking, found.calls) == ("Hm.", calls)
        assert found.text == "So." + tools * (not calls)


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_its_tool_is_strict_and_forced(allows):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    assert allows(turn_of(tool("f", schema), tool_choice="required"), ("f", {"a": [1]}))
    with pytest.raises(FieldError, match=r"strict tool 'f'.*uniqueItems"):
        allows(turn_of(tool("f", schema, strict=True), tool_choice="required"), ("f", {"a": [1]}))


@pytest.mark.parametrize("count", [401, *in_full(1990)])
def test_more_properties_than_llguidance_can_recurse_through_are_refused(count):
    schema = {"type": "object", "properties": {f"p{at}": {} for at in range(count)}}
    with pytest.raises(FieldError, match="may have 400 properties"):
        model_of("gemma4_v10").grammar(
            turn_of(tool("f", schema, strict=True), tool_choice="required")
        )
