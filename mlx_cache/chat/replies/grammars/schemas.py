"""Rewriting the JSON schemas that clients send into ones that llguidance enforces.

Every value that fits a rewritten schema fits the original."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

from mlx_cache.chat.replies.grammars.string_formats import PATTERNS
from mlx_cache.chat.requests.chat import Json
from mlx_cache.engine.grammar import LIMITS, GrammarError

# llguidance recurses along references, and overflows its thread's stack at some 2,000 in a row.
# Its time grows with the square of an object's properties.
_MOST = {"characters": 200_000, "subschemas and required names": 2_000, "distinct references": 250}
# White space is bounded, or a model that wants to write something else pads without end.
FREE_SPACING = {"whitespace_pattern": r" |\n[ \t]{0,40}"}

_HOLD_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINERS = ("anyOf", "oneOf", "allOf")
_ON_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}
_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_LOOKAROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
_NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)"  # zod's pattern for an address begins so


def enforceable(schema: Json, *, is_strict: bool = True) -> Json:
    """Unless ``is_strict``, keywords that cannot be enforced are left out instead of refused."""
    _check_size(schema)
    rewritten: Json = _mapped(schema, _rewritten) | {"x-guidance": {"lenient": not is_strict}}
    _check(rewritten)
    merges: list[Json] = []
    _mapped(rewritten, lambda node: _note_merge(node, merges))
    return rewritten if merges else dict(_mapped(rewritten, _closed))


def with_options(schema: Json, options: Json) -> Json:
    """``options`` are those of llguidance's compiler."""
    return schema | {"x-guidance": schema.get("x-guidance", {}) | options}


def with_separators(schema: Json, after_item: str, after_key: str) -> Json:
    """Return the schema with those separators, and no other white space."""
    separators = {"item_separator": after_item, "key_separator": after_key}
    return with_options(schema, separators | {"whitespace_flexible": False})


def moved(schema: Any, pointer: str) -> Any:
    """Return the schema with its references as they must be once its root lies at that JSON
    pointer."""

    def move(node: Json) -> Json:
        node.pop("$id", None)
        is_local = str(node.get("$ref")).startswith("#")
        return node | {"$ref": pointer + node["$ref"][1:]} if is_local else node

    return _mapped(schema, move)


def _check_size(schema: Json) -> None:
    """Refuse a schema that is too large. A reference can make a subschema of any object, wherever
    that lies."""
    num_parts, references = 0, set()
    values: list[Any] = [schema]
    for value in values:
        if isinstance(value, dict):
            values += value.values()
            references |= {value["$ref"]} if isinstance(value.get("$ref"), str) else set()
            num_parts += len(_list(value, "required"))
        elif isinstance(value, list):
            values += value
        num_parts += isinstance(value, dict | bool)
    sizes = len(json.dumps(schema)), num_parts, len(references)
    for size, (unit, most) in zip(sizes, _MOST.items(), strict=True):
        if size > most:
            raise GrammarError(f"it has {size:,} {unit}, and the most is {most:,}")


def _check(schema: Json) -> None:
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    if is_error:
        raise GrammarError(" ".join(messages[0].split())[:300])


def _mapped(schema: Any, change: Callable[[Json], Json]) -> Any:
    """``change`` gets a copy of each subschema, the innermost first."""
    if isinstance(schema, list):
        return [_mapped(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_MAPS and isinstance(value, dict):
            node[key] = {name: _mapped(each, change) for name, each in value.items()}
        elif key in _HOLD_SCHEMAS or key in _COMBINERS:
            node[key] = _mapped(value, change)
    return change(node)


def _rewritten(node: Json) -> Json:
    """Rewrite what pydantic and zod write in ways that llguidance does not know."""
    if version := re.fullmatch(r"uuid([1-8])", str(node.get("format"))):
        node = {"pattern": f"^.{{14}}{version[1]}.{{4}}[89ab]"} | node | {"format": "uuid"}
    if node.get("format") not in _FORMATS:  # JSON Schema takes any other for a mere note
        node.pop("format", None)
    if node.get("format") in ("date", "time", "date-time"):  # or any year has a 29 February
        node.setdefault("pattern", f"^({PATTERNS[node['format']]})$")
    if node.get("format") == "email" and str(node.get("pattern")).startswith(_NO_STRAY_DOTS):
        node["pattern"] = "^" + node["pattern"].removeprefix(_NO_STRAY_DOTS)  # the format says it
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    match node:
        case {"oneOf": list(), "discriminator": {"propertyName": str(tag)}} if "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")  # with its tag, a value fits only one of them
            node.setdefault("required", [tag])
        case {"anyOf": list(choices)}:
            node["anyOf"] = _possible(choices)
        case {"propertyNames": dict(names)} if not node.keys() & _HOLD_MAPS[:2]:
            return _with_names(node, names)
    return node


def _possible(choices: list[Any]) -> list[Any]:
    """Drop the choices that cannot be enforced. A decimal is a number, or a string whose pattern
    looks ahead. The number is enough."""
    choices = [each for each in choices if each != {"not": {}}] or choices
    kept = [
        each
        for each in choices
        if not (isinstance(each, dict) and _LOOKAROUND.search(str(each.get("pattern"))))
    ]
    return kept if any(each != {"type": "null"} for each in kept) else choices


def _with_names(node: Json, names: Json) -> Json:
    rest = {key: value for key, value in node.items() if key != "propertyNames"}
    values, closed = node.get("additionalProperties", True), {"additionalProperties": False}
    rule = {key: value for key, value in names.items() if (key, value) != ("type", "string")}
    if rule.keys() == {"enum"} and isinstance(rule["enum"], list):
        return rest | {"properties": dict.fromkeys(map(str, rule["enum"]), values)} | closed
    if rule.keys() == {"pattern"} and isinstance(rule["pattern"], str):
        return rest | {"patternProperties": {rule["pattern"]: values}} | closed
    return node if rule else rest


def _note_merge(node: Json, merges: list[Json]) -> Json:
    """Note the subschemas that together give one object its properties, since none of them may be
    closed."""
    num_sources = len(node.keys() & {"properties", "$ref", "anyOf", "oneOf"})
    asks_for_more = "required" in node and not node.keys() & {"properties", "discriminator"}
    if num_sources + len(_list(node, "allOf")) + asks_for_more > 1:
        merges.append(node)
    return node


def _closed(node: Json) -> Json:
    """JSON Schema allows keys beside those that it lists, but no client that is silent on them
    wants any, and a small model invents them without end."""
    listed = node.get("properties")
    if not (listed and isinstance(listed, dict)) or node.keys() & _ON_OTHER_KEYS:
        return node
    is_complete = all(str(name) in listed for name in _list(node, "required"))
    return node | {"additionalProperties": False} if is_complete else node


def _list(node: Json, key: str) -> list[Any]:
    """Return the list under a key, or an empty one. A definition that nothing refers to is never
    checked, and may hold anything."""
    return found if isinstance(found := node.get(key), list) else []
