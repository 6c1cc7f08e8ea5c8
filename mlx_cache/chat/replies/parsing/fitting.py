"""Checking a finished value against a JSON schema.

llguidance cannot do it, since it takes properties in one order only and lacks some keywords."""

from collections.abc import Iterator
from typing import Any

import regex  # type: ignore[import-untyped]
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from mlx_cache.chat.replies.parsing.patterns import Searcher, require_small
from mlx_cache.chat.requests.chat import Json

_FORMATS = FormatChecker(["date", "ipv4", "uuid"])


def fits(value: Any, schema: Any, root: Any) -> bool:
    """References are into ``root``, and none is fetched. Nothing fits a broken schema."""
    try:
        return bool(_validator(root).evolve(schema=schema).is_valid(value))
    except Exception:  # a client's schema may hold anything under any keyword
        return False


def why_uncheckable(schema: Any) -> str | None:
    if not isinstance(schema, dict | bool) or not isinstance(_declared(schema), str):
        return "it is not valid JSON Schema"
    try:
        _dialect(schema).check_schema(schema, format_checker=None)
        _require_searchable(schema)
        require_small(patterns_of(schema))
        for pattern in patterns_of(schema):
            regex.compile(pattern)
        for part in parts_of(schema):
            if isinstance(part.get("$ref"), str):
                resolved(part["$ref"], schema)
    except SchemaError as error:
        return f"it is not valid JSON Schema at {error.json_path:.100}: {error.message:.200}"
    except (LookupError, ValueError, regex.error, RecursionError) as error:
        return str(error)
    return None


def parts_of(schema: Any) -> Iterator[Json]:
    """Every object in it, at any depth."""
    values = [schema]
    for value in values:
        if isinstance(value, dict):
            yield value
            values += value.values()
        elif isinstance(value, list):
            values += value


def patterns_of(schema: Any) -> Iterator[str]:
    for part in parts_of(schema):
        if isinstance(pattern := part.get("pattern"), str):
            yield pattern
        if isinstance(by_pattern := part.get("patternProperties"), dict):
            yield from by_pattern


def resolved(reference: str, root: Any) -> Any:
    resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(root))
    try:
        return resolver.lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):
        raise LookupError(f"the reference {reference!r:.100} leads nowhere in it") from None


def _require_searchable(schema: Any) -> None:
    """For this pair of keywords, jsonschema makes searches of its own, which have no time limit."""
    if {"patternProperties", "unevaluatedProperties"} <= {k for p in parts_of(schema) for k in p}:
        raise ValueError("it has both patternProperties and unevaluatedProperties")


def _declared(schema: Json | bool) -> Any:
    return schema.get("$schema", "") if isinstance(schema, dict) else ""


def _dialect(root: Any) -> Any:
    return validators.validator_for(root, default=Draft202012Validator)


def _validator(root: Any) -> Any:
    """Two keywords could keep the server busy for hours: references in nested unions, which are
    therefore remembered, and patterns, which get a time limit."""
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
    bounded = validators.extend(dialect, {"$ref": reference, "pattern": pattern, **searching})
    return bounded(root, registry=Registry(), format_checker=_FORMATS)
