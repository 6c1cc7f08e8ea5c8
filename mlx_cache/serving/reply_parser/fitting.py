"""Checking a finished value against a JSON schema.

llguidance cannot do it, since it takes properties in one order only and lacks some keywords."""

import operator
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

import regex  # type: ignore[import-untyped]

from mlx_cache.chats.chat import Json
from mlx_cache.serving.grammars.string_formats import PATTERNS

_UNKNOWN = {"unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"}
_NAMES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_TYPES = {*_NAMES.values(), "number", "integer"}
_SIZES: dict[type, str] = {str: "Length", list: "Items", dict: "Properties"}
_BOUNDS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: Fraction(str(value)) % Fraction(str(step)) == 0,
}
# The patterns of the other formats know only their usual spellings, so those are not checked.
_FORMATS = {name: PATTERNS[name] for name in ("date", "time", "date-time", "ipv4", "uuid")}
_PATTERN_TIMEOUT_S = 0.1


def fits(value: Any, schema: Any, root: Any) -> bool:
    """References are into ``root``. Nothing fits a part of a schema that cannot be checked."""
    try:
        return _Check(root).fits(value, schema)
    except Exception:  # a client's schema may hold anything under any keyword
        return False


def parts_of(schema: Any) -> Iterator[Json]:
    """Every object in it, at any depth."""
    values = [schema]
    for value in values:
        if isinstance(value, dict):
            yield value
            values += value.values()
        elif isinstance(value, list):
            values += value


def can_check(schema: Any) -> bool:
    try:
        for part in parts_of(schema):
            if isinstance(part.get("$ref"), str):
                resolved(part["$ref"], schema)
            if isinstance(part.get("pattern"), str):
                regex.compile(part["pattern"])
    except (LookupError, TypeError, ValueError, regex.error):
        return False
    return all(_UNKNOWN.isdisjoint(part) for part in parts_of(schema))


def resolved(reference: str, root: Any) -> Any:
    if reference != "#" and not reference.startswith("#/"):
        raise LookupError(reference)
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        root = root[int(name) if isinstance(root, list) else name]
    return root


class _Check:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._known: dict[tuple[int, int], bool] = {}  # or unions of references take for ever

    def fits(self, value: Any, schema: Any) -> bool:
        if not isinstance(schema, dict):
            return schema is not False
        if (key := (id(value), id(schema))) not in self._known:
            self._known[key] = all(self._tests(value, schema))
        return self._known[key]

    def _tests(self, value: Any, schema: Json) -> Iterator[bool]:
        if not _UNKNOWN.isdisjoint(schema):
            raise NotImplementedError
        types = schema.get("type", [])
        allowed = {types} if isinstance(types, str) else set(types)
        if allowed and allowed <= _TYPES:  # tools also say "any" and the like
            yield bool(allowed & _types(value)) or (value is None and bool(schema.get("nullable")))
        yield "enum" not in schema or _frozen(value) in map(_frozen, schema["enum"])
        yield "const" not in schema or _frozen(value) == _frozen(schema["const"])
        yield from self._of_subschemas(value, schema)
        if size := _SIZES.get(type(value)):
            yield schema.get(f"min{size}", 0) <= len(value) <= schema.get(f"max{size}", len(value))
        if isinstance(value, dict):
            yield from self._of_object(value, schema)
        elif isinstance(value, list):
            yield from self._of_array(value, schema)
        elif isinstance(value, str):
            yield _has(schema.get("pattern", ""), value)
            if form := _FORMATS.get(schema.get("format", "")):
                yield _has(rf"(?i)\A({form})\Z", value)
        elif "number" in _types(value):
            for keyword in _BOUNDS.keys() & schema.keys():
                if not isinstance(bound := schema[keyword], bool):
                    yield _BOUNDS[keyword](value, bound)
                elif bound:  # as before 2017, it makes the other bound exclusive
                    yield value != schema.get(keyword.removeprefix("exclusive").lower())

    def _of_subschemas(self, value: Any, schema: Json) -> Iterator[bool]:
        yield "$ref" not in schema or self.fits(value, resolved(schema["$ref"], self._root))
        yield all(self.fits(value, each) for each in schema.get("allOf", ()))
        yield any(self.fits(value, each) for each in schema.get("anyOf", [True]))
        count = sum(self.fits(value, each) for each in schema.get("oneOf", [True]))
        yield count == 1 or (count > 1 and "discriminator" in schema)
        yield not self.fits(value, schema.get("not", False))
        if "if" in schema:
            branch = "then" if self.fits(value, schema["if"]) else "else"
            yield self.fits(value, schema.get(branch, True))

    def _of_object(self, value: Json, schema: Json) -> Iterator[bool]:
        yield all(name in value for name in schema.get("required", ()))
        listed, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        for name, member in value.items():
            own = [each for pattern, each in patterns.items() if _has(pattern, name)]
            own += [listed[name]] if name in listed else []
            yield all(
                self.fits(member, s) for s in own or [schema.get("additionalProperties", True)]
            )
            yield self.fits(name, schema.get("propertyNames", True))
            for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
                needed = schema.get(keyword, {}).get(name, True)
                is_names = isinstance(needed, list)
                yield value.keys() >= set(needed) if is_names else self.fits(value, needed)

    def _of_array(self, value: list[Any], schema: Json) -> Iterator[bool]:
        leading, other = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(other, list):  # as before 2020
            leading, other = other, schema.get("additionalItems", True)
        for at, item in enumerate(value):
            yield self.fits(item, leading[at] if at < len(leading) else other)
        yield not schema.get("uniqueItems") or len(set(map(_frozen, value))) == len(value)
        if "contains" in schema:
            count = sum(self.fits(item, schema["contains"]) for item in value)
            yield schema.get("minContains", 1) <= count <= schema.get("maxContains", count)


def _types(value: Any) -> set[str]:
    if type(value) in _NAMES:
        return {_NAMES[type(value)]}
    return {"number", "integer"} if value == int(value) else {"number"}


def _frozen(value: Any) -> object:
    """It is hashable, and equal where JSON's values are: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((name, _frozen(each)) for name, each in value.items())
    if isinstance(value, list):
        return list, *map(_frozen, value)
    return isinstance(value, bool), value


def _has(pattern: str, text: str) -> bool:
    return not pattern or bool(regex.search(pattern, text, timeout=_PATTERN_TIMEOUT_S))
