"""The types of arguments that are written as bare text, which only the tool's schema can tell."""

import json
import re
from collections.abc import Iterator
from typing import Any

from mlx_cache.chat.replies.parsing.call import as_json
from mlx_cache.chat.replies.parsing.fitting import fits, parts_of
from mlx_cache.chat.replies.parsing.json_arguments import MAX_SCALAR_CHARACTERS, scalar
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.parts import encodable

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


def odd_keys(parameters: Any) -> set[str]:
    """Return the keys in a schema, at any depth, whose ends only the schema can tell."""
    keys = (key for part in parts_of(parameters) for key in properties(part))
    return {key for key in keys if not re.fullmatch(r"[\w.-]{1,64}", key)}


def types_of(parameters: Any, name: str) -> Types:
    """Return the types that a tool's schema allows an argument, or none if the schema does not
    say."""
    found: set[type] = set()
    for schema in _alternatives(_schemas_of(parameters, name), parameters):
        for given in map(str.lower, map(str, _as_list(schema.get("type")))):
            found.update(*(types for starts, types in _NAMES.items() if given.startswith(starts)))
        found.update(map(type, _as_list(schema.get("enum"))))
        found.update([type(schema["const"])] if "const" in schema else [])
        found.update([NULL] if schema.get("nullable") and found else [])
    return frozenset(found)


def typed_json(text: str, types: Types, parameters: Any, name: str) -> str:
    """Return the JSON of the value that an argument's text spells. If it spells none of the types,
    it is a string. If it may be a string or another value, the one that fits the schema is taken.
    If both fit, it is a string unless it is spelled as JSON or Python would write the other."""
    value = scalar(text) if len(text) <= MAX_SCALAR_CHARACTERS else text
    if isinstance(value, float) and value.is_integer() and float not in types:
        value = int(value)
    try:
        if isinstance(value, str) and text.lstrip().startswith(("{", "[")):
            value = encodable(json.loads(text, strict=False))
        is_nested = isinstance(value, dict | list)
        if str not in types:
            return as_json(text if is_nested and type(value) not in types else value)
        if type(value) not in types:
            return as_json(text)
        schemas = _schemas_of(parameters, name)
        schema = {"anyOf": schemas or [True]}
        if (value_fits := fits(value, schema, parameters)) != fits(text, schema, parameters):
            return as_json(value if value_fits else text)
        choices = _alternatives(schemas, parameters)
        is_listed = any(text in [*_as_list(s.get("enum")), s.get("const")] for s in choices)
        is_exact = is_nested or text in (as_json(value), str(value))  # as a template writes it
        return as_json(value if is_exact and not is_listed else text)
    except (ValueError, RecursionError):
        return as_json(text)


def _schemas_of(parameters: Any, name: str) -> list[Any]:
    """Return an argument's schemas, of which it has several if the tool's schema is a union."""
    objects = list(_alternatives([parameters], parameters))
    listed = [properties(each)[name] for each in objects if name in properties(each)]
    return listed or [s for o in objects if isinstance(s := o.get("additionalProperties"), dict)]


def _alternatives(schemas: list[Any], root: Any) -> Iterator[Json]:
    waiting, seen = list(schemas), set()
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
