"""The check of a strict call's arguments."""

import pytest

from mlx_cache.serving.reply_parser.fitting import fits

TREE = {"type": "array", "items": {"$ref": "#"}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer"}, [1, 1.0], [True, 1.5, "1", None]),
        ({"type": ["string", "null"], "minLength": 1, "maxLength": 2}, ["ab", None], ["", "abc"]),
        ({"enum": [1, [{"a": 2}]]}, [1.0, [{"a": 2}]], [True, [{"a": 3}]]),
        ({"const": None}, [None], [0]),
        ({"minimum": 0, "exclusiveMaximum": 1, "multipleOf": 0.1}, [0, 0.3], [-1, 1, 0.35]),
        ({"maximum": 1, "exclusiveMaximum": True}, [0.5], [1, 2]),
        ({"pattern": "^(?!a)."}, ["b", 1], ["a"]),
        ({"format": "date"}, ["2028-02-29"], ["2027-02-29"]),
        ({"format": "duration"}, ["P1Y"], []),
        ({"prefixItems": [{"const": 1}], "items": False, "minItems": 1}, [[1]], [[], [2], [1, 1]]),
        ({"uniqueItems": True, "contains": {"const": 1}}, [[1, True]], [[1, 1.0], [2]]),
        (
            {"properties": {"a": {"const": 1}}, "required": ["a"]},
            [{"a": 1, "b": 1}],
            [{}, {"a": 2}],
        ),
        ({"patternProperties": {"^a": {}}, "additionalProperties": False}, [{"ab": 1}], [{"b": 1}]),
        ({"propertyNames": {"maxLength": 1}, "minProperties": 1}, [{"a": 1}], [{}, {"ab": 1}]),
        ({"dependentRequired": {"a": ["b"]}}, [{}, {"a": 1, "b": 1}], [{"a": 1}]),
        ({"oneOf": [{"minimum": 1}, {"maximum": 2}]}, [0, 3], [1]),
        ({"allOf": [{"minimum": 1}, {"not": {"const": 2}}]}, [1], [0, 2]),
        ({"if": {"minimum": 1}, "then": {"const": 2}, "else": {"const": 0}}, [0, 2], [-1, 1]),
        (TREE, [[[], [[]]]], [[[1]]]),
        ({"not": {"unevaluatedItems": False}}, [], [[], [1]]),
        ({"$ref": "#"}, [], [1]),
    ],
)
def test_only_values_that_a_schema_allows_fit_it(schema, good, bad):
    assert [value for value in [*good, *bad] if fits(value, schema, schema)] == good
