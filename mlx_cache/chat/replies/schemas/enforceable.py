"""Rewriting the JSON schemas that clients send into ones that llguidance enforces.

Every value that fits a rewritten schema fits the original."""

import json
import re
from typing import Any

from llguidance import LLMatcher

from mlx_cache.chat.replies.schemas.string_formats import PATTERNS
from mlx_cache.chat.replies.schemas.walking import as_list, mapped, parts_of, properties, values_in
from mlx_cache.chat.requests.chat import Json
from mlx_cache.engine.grammar import LIMITS, GrammarError

# llguidance recurses along references, and overflows its thread's stack at some 2,000 in a row.
# Its time grows with the square of an object's properties.
_MOST = {"characters": 200_000, "subschemas and required names": 2_000, "distinct references": 250}
# White space is bounded, or a model that wants to write something else pads without end.
_USUAL_SPACING = r" |\n[ \t]{0,40}"

_OF_LISTED_KEYS = {"properties", "patternProperties"}
_ON_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}
_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_LOOKAROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
_NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)"  # zod's pattern for an address begins so


def enforceable(schema: Json, *, is_strict: bool = True) -> Json:
    """Unless ``is_strict``, keywords that cannot be enforced are left out instead of refused."""
    _check_size(schema)
    rewritten: Json = mapped(schema, _rewritten) | {"x-guidance": {"lenient": not is_strict}}
    _check(rewritten)
    is_merged = any(map(_is_merge, parts_of(rewritten)))
    return rewritten if is_merged else dict(mapped(rewritten, _closed))


def with_options(schema: Json, options: Json) -> Json:
    """``options`` are those of llguidance's compiler."""
    return schema | {"x-guidance": schema.get("x-guidance", {}) | options}


def with_spacing(schema: Json, pattern: str | None) -> Json:
    """Return the schema with that pattern of white space between its tokens, or the usual one."""
    if pattern == "":
        return with_separators(schema, ",", ":")
    return with_options(schema, {"whitespace_pattern": pattern or _USUAL_SPACING})


def with_separators(schema: Json, after_item: str, after_key: str) -> Json:
    """Return the schema with those separators, and no other white space."""
    separators = {"item_separator": after_item, "key_separator": after_key}
    return with_options(schema, separators | {"whitespace_flexible": False})


def with_sorted_keys(schema: Json) -> Json:
    def sort(node: Json) -> Json:
        listed = sorted(properties(node).items(), key=lambda item: item[0].lower())
        return node | {"properties": dict(listed)} if listed else node

    return dict(mapped(schema, sort))


def moved(schema: Any, pointer: str) -> Any:
    """Return the schema with its references as they must be once its root lies at that JSON
    pointer."""

    def move(node: Json) -> Json:
        node.pop("$id", None)
        is_local = str(node.get("$ref")).startswith("#")
        return node | {"$ref": pointer + node["$ref"][1:]} if is_local else node

    return mapped(schema, move)


def _check_size(schema: Json) -> None:
    parts = list(parts_of(schema))
    references = {part["$ref"] for part in parts if isinstance(part.get("$ref"), str)}
    num_parts = sum(isinstance(value, dict | bool) for value in values_in(schema))
    num_parts += sum(len(as_list(part.get("required"))) for part in parts)
    sizes = len(json.dumps(schema)), num_parts, len(references)
    for size, (unit, most) in zip(sizes, _MOST.items(), strict=True):
        if size > most:
            raise GrammarError(f"it has {size:,} {unit}, and the most is {most:,}")


def _check(schema: Json) -> None:
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    if is_error:
        raise GrammarError(" ".join(messages[0].split())[:300])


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
        case {"propertyNames": dict(names)} if not node.keys() & _OF_LISTED_KEYS:
            return _with_names(node, names)
    return node


def _possible(choices: list[Any]) -> list[Any]:
    """Rule out the choices that cannot be enforced. A decimal is a number, or a string whose
    pattern looks ahead. The number is enough. Each choice keeps its place, for references to it."""
    choices = [False if each == {"not": {}} else each for each in choices]
    kept = [
        not (isinstance(each, dict) and _LOOKAROUND.search(str(each.get("pattern")))) and each
        for each in choices
    ]
    return kept if any(each not in (False, {"type": "null"}) for each in kept) else choices


def _with_names(node: Json, names: Json) -> Json:
    rest = {key: value for key, value in node.items() if key != "propertyNames"}
    values, closed = node.get("additionalProperties", True), {"additionalProperties": False}
    rule = {key: value for key, value in names.items() if (key, value) != ("type", "string")}
    if rule.keys() == {"enum"} and isinstance(rule["enum"], list):
        return rest | {"properties": dict.fromkeys(map(str, rule["enum"]), values)} | closed
    if rule.keys() == {"pattern"} and isinstance(rule["pattern"], str):
        return rest | {"patternProperties": {rule["pattern"]: values}} | closed
    return node if rule else rest


def _is_merge(node: Json) -> bool:
    """Tell whether several subschemas together give one object its properties, so that none of
    them may be closed."""
    num_sources = bool(properties(node)) + isinstance(node.get("$ref"), str)
    num_sources += sum(bool(as_list(node.get(key))) for key in ("anyOf", "oneOf"))
    is_asking = as_list(node.get("required")) and not node.keys() & {"properties", "discriminator"}
    return num_sources + len(as_list(node.get("allOf"))) + bool(is_asking) > 1


def _closed(node: Json) -> Json:
    """JSON Schema allows keys beside those that it lists, but no client that is silent on them
    wants any, and a small model invents them without end."""
    if not (listed := properties(node)) or node.keys() & _ON_OTHER_KEYS:
        return node
    is_complete = all(str(name) in listed for name in as_list(node.get("required")))
    return node | {"additionalProperties": False} if is_complete else node
