"""The types of arguments that are written as bare text, which only the tool's schema can tell."""

import json
from collections.abc import Iterator
from typing import Any

from mlx_cache.chats.chat import Json
from mlx_cache.chats.parts import encodable
from mlx_cache.serving.reply_parser.call import as_json
from mlx_cache.serving.reply_parser.json_arguments import MAX_SCALAR_CHARACTERS, scalar

Types = frozenset[type]
NULL = type(None)

# By the start of a type's name, since tools also say "int", "dict" and the like.
_NAMES: dict[tuple[str, ...], set[type]] = {
    ("str", "text", "varchar", "char", "enum"): {str},
    ("int", "uint", "long", "short", "unsigned"): {int},
    ("num", "float", "double"): {int, float},
    ("bool", "binary"): {bool},
    ("object", "dict"): {dict},
    ("arr", "list"): {list},
    ("null",): {NULL},
}


def properties(parameters: Any) -> Json:
    found = parameters.get("properties") if isinstance(parameters, dict) else None
    return found if isinstance(found, dict) else {}


def types_of(parameters: Any, name: str) -> Types:
    """Those that a tool's schema allows an argument. It is empty if the schema does not say."""
    found: set[type] = set()
    for schema in _alternatives(properties(parameters).get(name), parameters):
        for given in map(str.lower, map(str, _as_list(schema.get("type")))):
            found.update(*(types for starts, types in _NAMES.items() if given.startswith(starts)))
        found.update(map(type, _as_list(schema.get("enum"))))
        found.update([type(schema["const"])] if "const" in schema else [])
        found.update([NULL] if schema.get("nullable") and found else [])
    return frozenset(found)


def typed_json(text: str, types: Types) -> str:
    """The JSON of the value that a text spells. If it spells none that fits, it is a string."""
    value = scalar(text) if len(text) <= MAX_SCALAR_CHARACTERS else text
    if isinstance(value, float) and value.is_integer() and float not in types:
        value = int(value)
    try:
        if isinstance(value, str) and text.lstrip().startswith(("{", "[")):
            value = encodable(json.loads(text, strict=False))
        fits = type(value) in types or (str not in types and not isinstance(value, dict | list))
        return as_json(value if fits else text)
    except (ValueError, RecursionError):
        return as_json(text)


def _alternatives(schema: Any, root: Any) -> Iterator[Json]:
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for name in ("anyOf", "oneOf", "allOf"):
            waiting += _as_list(schema.get(name))
        if isinstance(reference := schema.get("$ref"), str):
            target = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            waiting.append(target)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
