"""The check of a strict call's arguments."""

import pytest
import regex
from jsonschema import _utils

from mlx_cache.chat.replies.schemas import fitting
from mlx_cache.chat.replies.schemas.fitting import fits, why_uncheckable

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
SLOW = {"a" * 80 + "b": 1}
BY_PATTERN = {"properties": {"p": {}}, "patternProperties": {"^(a|aa)+$": {}}}
UNIONS = {f"d{at}": {"anyOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 14} for at in range(9)}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^(?!a)\p{L}"}, ["b", 1], ["a", "1"]),
        ({"pattern": "^(a|aa)+$"}, ["aa"], ["a" * 80 + "b"]),
        ({"patternProperties": {"^(a|aa)+$": {"const": 1}}}, [{"a": 1, "b": 2}], [{"a": 2}, SLOW]),
        ({"additionalProperties": False} | BY_PATTERN, [{"a": 1, "p": 1}], [{"b": 1}, SLOW]),
        ({"pattern": r"^(\d{1,3}[.(]){3}\d{1,9999999}$"}, ["1.2.3(4"], ["1.2"]),
        (DRAFT_7 | {"pattern": r"^\p{L}"}, ["b"], ["1"]),
        (DRAFT_7 | {"items": DRAFT_7 | {"pattern": "^(a|aa)+$"}}, [["a"]], [["a" * 80 + "b"]]),
        ({"uniqueItems": True}, [[1, True, "1", [1], {}, []]], [[1, 1.0], [{"a": [1]}] * 2]),
        ({"format": "date"}, ["2028-02-29"], ["2027-02-29"]),
        ({"format": "duration"}, ["P1Y"], []),
        (DRAFT_7 | {"items": [{"const": 1}]}, [[1]], [[2]]),
        ({"type": "array", "items": {"$ref": "#"}}, [[[], [[]]]], [[[1]]]),
        ({"$ref": "#/$defs/d0", "$defs": UNIONS | {"d9": {"const": 1}}}, [1], [2]),
        ({"$ref": "#"}, [], [1]),
    ],
)
def test_only_values_that_a_schema_allows_fit_it(schema, good, bad):
    assert why_uncheckable(schema) is None
    assert [value for value in [*good, *bad] if fits(value, schema, schema)] == good


def test_a_reference_to_a_file_is_not_followed(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    schema = {"$ref": (tmp_path / "schema.json").as_uri()}
    assert not fits(1, schema, schema)
    assert "leads nowhere" in why_uncheckable(schema)


def test_a_schema_that_is_not_valid_is_told_with_the_place():
    assert "$.properties.a.type" in why_uncheckable({"properties": {"a": {"type": "int"}}})


@pytest.mark.parametrize(
    "pattern",
    [
        "^((a{1000}){1000}){1000}$",
        "(([)]{1000,})|b){0000000001000}",
        r"(\)a{1000}){1000}",
        "(?x)(a{1000}) {1000}",
        "(a{1000}(?#())){1000}",
    ],
)
def test_a_pattern_that_would_be_huge_is_never_compiled(pattern, monkeypatch):
    for name in ("compile", "search"):
        monkeypatch.setattr(regex, name, lambda *_, **__: pytest.fail("it was compiled"))
    for schema, value in [
        ({"pattern": pattern}, "a"),
        ({"patternProperties": {pattern: {}}}, SLOW),
    ]:
        assert "pattern" in why_uncheckable(schema)
        assert not fits(value, schema, schema)


@pytest.mark.parametrize("schema", [0.5, "$schema", ["$schema"], {"$schema": []}])
def test_what_is_no_schema_at_all_is_told_too(schema):
    assert "not valid" in why_uncheckable(schema)


@pytest.mark.parametrize("keyword", ["enum", "required", "type"])
def test_the_items_of_a_list_are_not_compared_in_pairs(keyword, monkeypatch):
    monkeypatch.setattr(_utils, "equal", lambda *_: pytest.fail("two items were compared"))
    items = [*([at] for at in range(3000)), {}]
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "items": {keyword: items}}
    assert (why_uncheckable(schema) is None) == (keyword == "enum")
    assert fits(items, *[DRAFT_7 | {"uniqueItems": True}] * 2)


def test_every_check_ends_when_its_time_is_up(monkeypatch):
    schema = DRAFT_7 | {"items": {"type": "integer"}}
    assert fits([1], schema, schema)
    monkeypatch.setattr(fitting, "_TIME_LIMIT_S", -1)
    assert "checking the schemas takes over" in why_uncheckable(schema)
    assert not fits([1], schema, schema)
