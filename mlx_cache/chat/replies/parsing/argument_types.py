"""The types of arguments that are written as bare text, which only the tool's schema can tell."""

import json
import math
import re
from functools import cached_property
from typing import Any

from mlx_cache.chat.replies.parsing.call import as_json
from mlx_cache.chat.replies.schemas.fitting import fits
from mlx_cache.chat.replies.schemas.walking import (
    alternatives,
    as_list,
    parts_of,
    properties,
    type_names,
)
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.parts import encodable

Types = frozenset[type]
NULL = type(None)
MAX_SCALAR_CHARACTERS = 64

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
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


def scalar(text: str) -> Any:
    """Return the number, truth value or null that a short text spells, and else the text."""
    word = text.strip().lower()
    if _NUMBER.fullmatch(word) and math.isfinite(float(word)):
        return int(word) if word.lstrip("-+").isdigit() else float(word)
    return _WORDS.get(word, text)


class Parameters:
    """What one tool's schema says of its arguments. A broken schema says nothing."""

    def __init__(self, schema: Any) -> None:
        self._root = schema

    @cached_property
    def keys(self) -> set[str]:
        return {key for each in self._objects for key in properties(each)}

    @cached_property
    def odd_keys(self) -> set[str]:
        """Return the keys, at any depth, whose ends only the schema can tell."""
        keys = (key for part in parts_of(self._root) for key in properties(part))
        return {key for key in keys if not re.fullmatch(r"[\w.-]{1,64}", key)}

    def types_of(self, key: str) -> Types:
        """Return the types that an argument may have, or none if the schema does not say."""
        found: set[type] = set()
        for schema in alternatives(self._schema_of(key), self._root):
            for name in map(str.lower, type_names(schema)):
                found.update(
                    *(types for starts, types in _NAMES.items() if name.startswith(starts))
                )
            found.update(map(type, _listed(schema)))
            found.update([NULL] if schema.get("nullable") and found else [])
        return frozenset(found)

    def typed_json(self, key: str, types: Types, text: str) -> str:
        """Return the JSON of the value that an argument's text spells. If it spells none of the
        types, it is a string. If it may be a string or another value, the one that fits the schema
        is taken. If both fit, it is a string unless JSON or Python would write the other so."""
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
            schema = self._schema_of(key)
            if (value_fits := fits(value, schema, self._root)) != fits(text, schema, self._root):
                return as_json(value if value_fits else text)
            is_listed = any(text in _listed(each) for each in alternatives(schema, self._root))
            is_exact = is_nested or text in (as_json(value), str(value))  # as a template writes it
            return as_json(value if is_exact and not is_listed else text)
        except (ValueError, RecursionError):
            return as_json(text)

    def _schema_of(self, key: str) -> Json:
        """Return an argument's schema, which is a union if the tool's schema is one."""
        objects = self._objects
        listed = [properties(each)[key] for each in objects if key in properties(each)]
        others = [s for each in objects if isinstance(s := each.get("additionalProperties"), dict)]
        return {"anyOf": listed or others or [True]}

    @cached_property
    def _objects(self) -> list[Json]:
        return list(alternatives(self._root, self._root))


def _listed(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
