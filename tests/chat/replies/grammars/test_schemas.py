"""Schemas as clients send them. Whatever the grammar allows, pydantic must accept."""

import datetime
import enum
import json
import pathlib
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import anthropic
import pytest
from openai.lib._pydantic import to_strict_json_schema
from pydantic import UUID4, BaseModel, Field

from mlx_cache.bench.tiny import CHATML
from mlx_cache.chat.errors import FieldError
from tests.chat.replies.grammars.support import Model, turn_of
from tests.chat.replies.support import in_full


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Size(enum.Enum):
    SMALL, LARGE = "small", "large"


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    size: Size = Field(description="A note beside a reference.")
    folder: pathlib.Path
    key: UUID4
    at: datetime.time
    corner: tuple[bool, Size]
    rooms: dict[Literal["hall", "attic"], bool]
    format: str = Field(max_length=3)  # a property with a keyword's name


@pytest.fixture(scope="module")
def model():
    return Model(CHATML)


@pytest.mark.parametrize("count", [5, *in_full(20)])
def test_every_reply_to_a_pydantic_schema_is_valid(model, count):
    turn = turn_of(schema=Home.model_json_schema())
    for seed in range(count):
        Home.model_validate_json(model.tokenizer.decode(model.random_reply(turn, seed)[:-1]))


@pytest.mark.parametrize("transform", [to_strict_json_schema, anthropic.transform_schema])
def test_the_sdks_own_forms_of_a_schema_are_enforced(model, transform):
    class Owner(BaseModel):
        pet: Annotated[Cat | Dog, Field(discriminator="kind")]
        size: Size = Field(description="A note beside a reference.")

    turn = turn_of(schema=transform(Owner))
    owner = Owner(pet=Dog(friend=Dog()), size=Size.SMALL).model_dump_json()
    assert model.accepts(turn, owner)
    assert not model.accepts(turn, owner.replace("small", "tiny"))


ADDRESS = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"  # pydantic 2.12's
SAFE = 2**53 - 1
CASES = [  # a schema, a value that fits and one that does not; zod writes the first five
    ({"type": "string", "format": "email", "pattern": ADDRESS}, "a.b@c.org", "a..b@c.org"),
    ({"type": "integer", "minimum": -SAFE, "maximum": SAFE}, 42, 4.5),
    ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
    (
        {"propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
        {"a": None},
        {"a": 1},
    ),
    ({"type": "array", "items": [{"type": "null"}], "maxItems": 1}, [None], [1]),
    ({"anyOf": [{"type": "number"}, {"type": "string", "pattern": DECIMAL}]}, 1.5, "."),
    (
        {"allOf": [{"properties": {k: {"const": 1}}, "required": [k]} for k in "ab"]},
        {"a": 1, "b": 1},
        {"a": 1},
    ),
    ({"properties": {"a": {}}, "additionalProperties": True, "type": "object"}, {"b": 1}, []),
    (
        {"type": "null", "$defs": {"a": {"allOf": 5, "properties": {"b": 1}, "required": 5}}},
        None,
        1,
    ),
    ({"uniqueItems": False, "type": "array", "x-guidance": {"lenient": 5}}, [1, 1], 1),
]


@pytest.mark.parametrize(("schema", "right", "wrong"), CASES)
def test_a_schema_allows_what_fits_it(model, schema, right, wrong):
    turn = turn_of(schema={"$schema": "http://json-schema.org/draft-07/schema#", **schema})
    assert [model.accepts(turn, json.dumps(each)) for each in (right, wrong)] == [True, False]


def test_white_space_is_bounded_and_special_tokens_stay_out(model):
    turn = turn_of(response_format={"type": "json_object"})
    assert model.accepts(turn, json.dumps({"a": [{"b": "<other"}]}, indent=4))
    for text in ["{" + " " * 50 + "}", "{\n\n\n}", "{}\n", '{"a": "<other>"}', '{"a": "', "[]"]:
        assert not model.accepts(turn, text), text


def chain(length):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "a(?=b)"}, "look-around"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "text"}, "text"),
        ({"properties": 5, "required": 5, "anyOf": 5, "format": []}, "cannot be enforced"),
        ({"$ref": "#/$defs/none"}, "none"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"enum": ["a" * 200_000]}, "the most is 200,000"),
        ({"required": list(map(str, range(2000)))}, "the most is 2,000"),
        (chain(250), "251 distinct references"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_reason(model, schema, cause):
    with pytest.raises(FieldError, match=cause) as raised:
        model.grammar(turn_of(schema=schema))
    assert raised.value.path == "response_format"


def test_a_recent_grammar_is_not_compiled_again(model):
    first, again, other = (model.grammar(turn_of(schema={"const": n})) for n in (1, 1, 2))
    assert first is again is not other


def test_the_deepest_schema_within_the_limits_does_not_overflow_a_stack(model):
    schema = chain(249)
    for name in list(schema["$defs"]):
        for _ in range(6):
            schema["$defs"][name] = {"items": schema["$defs"][name]}
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(model.accepts, turn_of(schema=schema), "[[1]]").result()


def test_text_that_a_schema_fixes_is_spelled_out_even_if_a_special_token_has_it(model):
    reply = model.random_reply(turn_of(schema={"const": "<other> 晴"}), seed=0)
    assert (model.tokenizer.decode(reply[:-1]), len(reply)) == ('"<other> 晴"', 14)
