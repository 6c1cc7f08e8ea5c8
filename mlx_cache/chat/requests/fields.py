"""Checking a request's fields with pydantic, with errors that say which field is wrong."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from mlx_cache.chat.errors import FieldError, refusal

Json = dict[str, Any]
T = TypeVar("T")

_MAX_ITEMS = 1 << 14  # some templates take time by the square of the messages
_REQUIRED: Any = object()
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class Fields(BaseModel):
    """Fields that are checked together. A null counts as absent, and unknown ones are ignored."""

    model_config = ConfigDict(strict=True, frozen=True)
    may_be_empty: ClassVar[tuple[str, ...]] = ()  # these count as absent if false, of any type
    refused: ClassVar[tuple[str, ...]] = ()  # ignoring one of these would change the answer

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            k: v for k, v in given.items() if v or (v is not None and k not in cls.may_be_empty)
        }

    @classmethod
    def read(cls, body: Json) -> Self:
        if name := next(filter(body.get, cls.refused), None):
            raise refusal(name)
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
        # The rest of a location may be the name of one of a union's types.
        path = [str(part) for part in first["loc"]]
        is_nested = isinstance(cls.model_fields[path[0]].default, Fields)
        why = " is missing" if first["type"] == "missing" else f": {first['msg']}"
        raise FieldError(".".join(path if is_nested else path[:1]), why)


def field(owner: Any, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
    """Return one field of a JSON object, checked against a type. Null counts as missing."""
    if not isinstance(owner, dict):
        raise FieldError("", f": expected an object with {name}, and found {type(owner).__name__}")
    if (value := owner.get(name)) is None:
        if default is _REQUIRED:
            raise refusal(name, "is missing")
        return default
    try:
        return _adapter(kind).validate_python(value, strict=True)
    except ValidationError as error:
        wanted = (each["msg"].removeprefix("Input should be ") for each in error.errors())
        raise refusal(name, f"must be {' or '.join(wanted)}") from None


def objects_in(given: Any) -> list[Json]:
    """Return the objects in a value that may not be a list, and has not been checked."""
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []


def read_at(path: str, value: Any, read: Callable[[Any], T]) -> T:
    """Return ``read(value)``, with the value's own path before that of a field that is wrong."""
    try:
        return read(value)
    except FieldError as error:
        raise FieldError(f"{path}.{error.path}".rstrip("."), error.rest) from None


def read_each(name: str, items: list[Any], read: Callable[[Any], T]) -> list[T]:
    if len(items) > _MAX_ITEMS:
        raise refusal(name, f"has {len(items):,} items, and may have {_MAX_ITEMS:,}")
    return [read_at(f"{name}.{idx}", item, read) for idx, item in enumerate(items)]


def hosted_tool(kind: str, *expected: str) -> FieldError:
    """Refuse a tool in the words of Anthropic's API, on which Claude Code drops it and retries."""
    return FieldError(
        "",
        f": Input tag {kind[:100]!r} found using 'type' does not match any of the expected tags: "
        f"{', '.join(map(repr, expected))}. Hosted tools are not supported",
    )
