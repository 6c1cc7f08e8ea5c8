"""Checking a finished value against a JSON schema.

llguidance cannot do it, since it takes properties in one order only and lacks some keywords."""

import time
from collections.abc import Hashable, Iterator
from typing import Any

import regex  # type: ignore[import-untyped]
from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from referencing import Registry

from mlx_cache.chat.replies.schemas.patterns import Searcher, require_small
from mlx_cache.chat.replies.schemas.walking import parts_of, resolved
from mlx_cache.chat.requests.chat import Json

_FORMATS = FormatChecker(["date", "ipv4", "uuid"])
_TIME_LIMIT_S = 3.0  # of one thread's work on a value, or on all the schemas of one request


class Deadline:
    """The end of the processor time that this thread may spend on a check."""

    def __init__(self) -> None:
        self._end_s = time.thread_time() + _TIME_LIMIT_S

    def require_time(self) -> None:
        if time.thread_time() > self._end_s:
            raise TimeoutError(f"checking the schemas takes over {_TIME_LIMIT_S:g} seconds")


def fits(value: Any, schema: Any, root: Any) -> bool:
    """Tell whether a value fits a schema, whose references lead into ``root`` and are never
    fetched. Nothing fits a broken schema."""
    try:
        return bool(_validator(root).evolve(schema=schema).is_valid(value))
    except Exception:  # a client's schema may hold anything under any keyword
        return False


def why_uncheckable(schema: Any, deadline: Deadline | None = None) -> str | None:
    """Return why values cannot be checked against a schema, or None if they can."""
    if not isinstance(schema, dict | bool) or not isinstance(_declared(schema), str):
        return "it is not valid JSON Schema"
    dialect, deadline = _dialect(schema), deadline or Deadline()
    try:
        _bounded(dialect, {}, deadline)(dialect.META_SCHEMA).validate(schema)
        _require_searchable(schema)
        require_small(patterns_of(schema))
        for pattern in patterns_of(schema):
            regex.compile(pattern)
        for part in parts_of(schema):
            if isinstance(part.get("$ref"), str):
                deadline.require_time()
                resolved(part["$ref"], schema)
    except ValidationError as error:
        return f"it is not valid JSON Schema at {error.json_path:.100}: {error.message:.200}"
    except (LookupError, ValueError, regex.error, RecursionError, TimeoutError) as error:
        return str(error)
    return None


def patterns_of(schema: Any) -> Iterator[str]:
    for part in parts_of(schema):
        if isinstance(pattern := part.get("pattern"), str):
            yield pattern
        if isinstance(by_pattern := part.get("patternProperties"), dict):
            yield from by_pattern


def _require_searchable(schema: Any) -> None:
    """Refuse the pair of keywords for which jsonschema makes searches with no time limit."""
    if {"patternProperties", "unevaluatedProperties"} <= {k for p in parts_of(schema) for k in p}:
        raise ValueError("it has both patternProperties and unevaluatedProperties")


def _declared(schema: Json | bool) -> Any:
    return schema.get("$schema", "") if isinstance(schema, dict) else ""


def _dialect(root: Any) -> Any:
    return validators.validator_for(root, default=Draft202012Validator)


def _bounded(dialect: Any, keywords: Json, deadline: Deadline) -> Any:
    """Return a class of validators that has those keywords, and that stops at the deadline."""
    bounded = validators.extend(dialect, {"uniqueItems": _unique_items, **keywords})
    evolve = bounded.evolve

    def enter(validator: Any, schema: Any, **changes: Any) -> Any:
        deadline.require_time()
        if isinstance(schema, dict) and "$schema" in schema:  # it would pick a stock class
            schema = {name: value for name, value in schema.items() if name != "$schema"}
        return evolve(validator, schema=schema, **changes)

    bounded.evolve = enter
    return bounded


def _unique_items(_: Any, is_wanted: bool, value: Any, schema: Json) -> Iterator[ValidationError]:
    """Look for repeats by hashing. jsonschema compares every pair, unless it can sort them."""
    if is_wanted and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError("it has an item twice")


def _hashable(value: Any) -> Hashable:
    """Return a value that is equal for equal JSON. Numbers become text, which a client cannot
    make collide in a hash table."""
    if isinstance(value, dict):
        return frozenset((name, _hashable(each)) for name, each in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _validator(root: Any) -> Any:
    """Return a validator that remembers references, since nested unions could otherwise take
    hours, and whose patterns have a time limit."""
    _require_searchable(root)
    dialect, searcher = _dialect(root), Searcher()
    known: dict[tuple[int, str], bool] = {}

    def reference(validator: Any, target: str, value: Any, schema: Json) -> list[ValidationError]:
        if (key := (id(value), target)) not in known:
            errors = dialect.VALIDATORS["$ref"](validator, target, value, schema)
            known[key] = next(errors, None) is None
        return [] if known[key] else [ValidationError(target)]

    def pattern(_: Any, wanted: str, value: Any, schema: Json) -> list[ValidationError]:
        is_found = not isinstance(value, str) or searcher.finds(wanted, value)
        return [] if is_found else [ValidationError(wanted)]

    def by_pattern(validator: Any, schemas: Json, value: Any, schema: Json) -> Iterator[Any]:
        for wanted, inner in schemas.items():
            for key in value if isinstance(value, dict) else ():
                if searcher.finds(wanted, key):
                    yield from validator.descend(value[key], inner)

    def additional(validator: Any, inner: Any, value: Any, schema: Json) -> Iterator[Any]:
        for key in value.keys() - schema.get("properties", {}) if isinstance(value, dict) else ():
            if not any(searcher.finds(each, key) for each in schema.get("patternProperties", ())):
                yield from validator.descend(value[key], inner)

    searching = {"patternProperties": by_pattern, "additionalProperties": additional}
    bounded = _bounded(dialect, {"$ref": reference, "pattern": pattern, **searching}, Deadline())
    return bounded(root, registry=Registry(), format_checker=_FORMATS)
