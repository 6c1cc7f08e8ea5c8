"""Checking a finished value against a JSON schema.

llguidance cannot do it, since it takes properties in one order only and lacks some keywords."""

from collections.abc import Iterator
from typing import Any

import regex  # type: ignore[import-untyped]
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from mlx_cache.chats.chat import Json

_FORMATS = FormatChecker(["date", "ipv4", "uuid"])
_PATTERN_TIMEOUT_S = 0.1


def fits(value: Any, schema: Any, root: Any) -> bool:
    """References are into ``root``, and none is fetched. Nothing fits a broken schema."""
    try:
        return bool(_validator(root).evolve(schema=schema).is_valid(value))
    except Exception:  # a client's schema may hold anything under any keyword
        return False


def why_uncheckable(schema: Any) -> str | None:
    try:
        _dialect(schema).check_schema(schema, format_checker=None)
        for part in parts_of(schema):
            if isinstance(part.get("$ref"), str):
                resolved(part["$ref"], schema)
            if isinstance(part.get("pattern"), str):
                regex.compile(part["pattern"])
    except SchemaError as error:
        return f"it is not valid JSON Schema at {error.json_path:.100}: {error.message:.200}"
    except (LookupError, regex.error, RecursionError) as error:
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


def resolved(reference: str, root: Any) -> Any:
    resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(root))
    try:
        return resolver.lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):
        raise LookupError(f"the reference {reference!r:.100} leads nowhere in it") from None


def _dialect(root: Any) -> Any:
    return validators.validator_for(root, default=Draft202012Validator)


def _validator(root: Any) -> Any:
    """Two keywords could keep the server busy for hours: references in nested unions, which are
    therefore remembered, and patterns, which get a time limit."""
    dialect = _dialect(root)
    known: dict[tuple[int, str], bool] = {}

    def reference(validator: Any, target: str, value: Any, schema: Json) -> list[ValidationError]:
        if (key := (id(value), target)) not in known:
            errors = dialect.VALIDATORS["$ref"](validator, target, value, schema)
            known[key] = next(errors, None) is None
        return [] if known[key] else [ValidationError(target)]

    def pattern(_: Any, wanted: str, value: Any, schema: Json) -> list[ValidationError]:
        if isinstance(value, str) and not regex.search(wanted, value, timeout=_PATTERN_TIMEOUT_S):
            return [ValidationError(wanted)]
        return []

    bounded = validators.extend(dialect, {"$ref": reference, "pattern": pattern})
    return bounded(root, registry=Registry(), format_checker=_FORMATS)
