"""The one place that knows where a schema keeps its parts, and where its references lead."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from mlx_cache.chat.requests.chat import Json

CONFLICT = "x-conflict"  # in a merged schema, a keyword on which its parts differ

_HOLD_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINERS = ("anyOf", "oneOf", "allOf")
_NOTES = {"title", "description", "default", "examples", "$defs", "definitions", "x-guidance"}
_MAX_DEPTH, _MAX_CHOICES = 64, 2_000
_MAX_SEARCHES = 8  # for a reference that is not a pointer, each of which reads the whole schema


def values_in(schema: Any) -> Iterator[Any]:
    """Yield every value in a schema, since a reference can make a subschema of any of them."""
    values = [schema]
    for value in values:
        yield value
        values += value.values() if isinstance(value, dict) else as_list(value)


def parts_of(schema: Any) -> Iterator[Json]:
    return (value for value in values_in(schema) if isinstance(value, dict))


def mapped(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Return a changed schema. ``change`` gets a copy of each subschema, the innermost first."""
    if isinstance(schema, list):
        return [mapped(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_MAPS and isinstance(value, dict):
            node[key] = {name: mapped(each, change) for name, each in value.items()}
        elif key in _HOLD_SCHEMAS or key in _COMBINERS:
            node[key] = mapped(value, change)
    return change(node)


def resolved(reference: str, root: Any) -> Any:
    try:
        resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(root))
        return resolver.lookup(reference).contents
    except (Unresolvable, AttributeError, TypeError, ValueError):
        raise LookupError(f"the reference {reference!r:.100} leads nowhere in it") from None


def alternatives(schema: Any, root: Any) -> Iterator[Json]:
    """Yield a schema, and each that its references and unions lead to. Unlike ``Choices``, this
    takes linear time, and passes over whatever is broken."""
    waiting, seen, references = [schema], set[int](), set[str]()
    for each in waiting:
        if not isinstance(each, dict) or id(each) in seen:
            continue
        seen.add(id(each))
        yield each
        waiting += (part for key in _COMBINERS for part in as_list(each.get(key)))
        if isinstance(reference := each.get("$ref"), str) and reference not in references:
            references.add(reference)
            if reference.startswith("#/") or len(references) <= _MAX_SEARCHES:
                with contextlib.suppress(LookupError):
                    waiting.append(resolved(reference, root))


def properties(schema: Any) -> Json:
    found = schema.get("properties") if isinstance(schema, dict) else None
    return found if isinstance(found, dict) else {}


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, and else an empty one. A client's schema may hold anything."""
    return value if isinstance(value, list) else []


def type_names(schema: Json) -> list[str]:
    given = schema.get("type")
    return [each for each in as_list(given) or [given] if isinstance(each, str)]


class Choices:
    """Multiplies out the references and unions at the top of one root's subschemas."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._known: dict[str, list[Json]] = {}  # by reference, or nested unions take for ever

    def of(self, schema: Any, depth: int = 0) -> list[Json]:
        """Return the schemas of which a value must fit one. Raise a ``LookupError`` if a reference
        leads nowhere, or if there are too many to list."""
        if depth > _MAX_DEPTH:
            raise LookupError(f"its references and unions lie more than {_MAX_DEPTH} deep")
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        found = [{k: v for k, v in schema.items() if k not in (*_NOTES, *_COMBINERS, "$ref")}]
        unions = [[part] for part in as_list(schema.get("allOf"))]
        unions += filter(None, (as_list(schema.get(key)) for key in ("anyOf", "oneOf")))
        factors = [
            [each for part in union for each in self.of(part, depth + 1)] for union in unions
        ]
        if isinstance(reference := schema.get("$ref"), str):
            if reference not in self._known:
                self._known[reference] = self.of(resolved(reference, self._root), depth + 1)
            factors.append(self._known[reference])
        for factor in factors:
            if len(found) * len(factor) > _MAX_CHOICES:
                raise LookupError("its unions have too many choices for this model's calls")
            merged = (_merged(one, other) for one in found for other in factor)
            found = list({json.dumps(each): each for each in merged}.values())
        return [each for each in found if each.get("type") != []]


def _merged(one: Json, other: Json) -> Json:
    """Return a schema for the values that fit both."""
    both = one | other
    for key in (key for key in one if key in other and one[key] != other[key]):
        if key == "required":
            both[key] = as_list(one[key]) + as_list(other[key])
        elif key == "type":
            shared = _types(one) & _types(other)
            both[key] = sorted(shared - {"integer"} if "number" in shared else shared)
        else:
            both[CONFLICT] = key
    if properties(one) and properties(other):
        both["properties"] = properties(one) | properties(other)
    return both


def _types(schema: Json) -> set[str]:
    types = set(type_names(schema))
    return types | {"integer"} if "number" in types else types
