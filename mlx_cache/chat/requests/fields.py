"""Reading the fields of a request, with errors that say which field is wrong."""

from collections.abc import Callable
from typing import Any, TypeVar

from mlx_cache.chat.errors import FieldError
from mlx_cache.errors import InputError

Json = dict[str, Any]
T = TypeVar("T")

_MAX_ITEMS = 1 << 14  # some templates take time by the square of the messages
_REQUIRED: Any = object()
_KINDS = {str: "text", list: "a list", dict: "an object", bool: "true or false", int: "an integer"}


def field(owner: Any, name: str, kinds: type | tuple[type, ...], default: Any = _REQUIRED) -> Any:
    """A checked value of a JSON object. Null counts as missing."""
    if not isinstance(owner, dict):
        raise FieldError("", f": expected an object with {name}, and found {type(owner).__name__}")
    if (value := owner.get(name)) is None:
        if default is _REQUIRED:
            raise FieldError(name, " is missing")
        return default
    if not isinstance(value, kinds):
        names = [_KINDS[kind] for kind in (kinds if isinstance(kinds, tuple) else [kinds])]
        raise FieldError(name, f" must be {' or '.join(names)}, not {type(value).__name__}")
    return value


def read_at(path: str, value: Any, read: Callable[[Any], T]) -> T:
    """``read(value)``, with the value's own path before that of any field that is wrong in it."""
    try:
        return read(value)
    except FieldError as error:
        raise FieldError(f"{path}.{error.path}".rstrip("."), error.rest) from None


def read_each(name: str, items: list[Any], read: Callable[[Any], T]) -> list[T]:
    if len(items) > _MAX_ITEMS:
        raise FieldError(name, f" has {len(items):,} items, and may have {_MAX_ITEMS:,}")
    return [read_at(f"{name}.{idx}", item, read) for idx, item in enumerate(items)]


def require_one_of(name: str, value: str, *allowed: str) -> None:
    if value not in allowed:
        raise FieldError(name, f" must be {' or '.join(allowed)}, not {value!r:.40}")


def hosted_tool(kind: str, *expected: str) -> FieldError:
    """In the words of Anthropic's API, on which Claude Code drops the tool and asks again."""
    return FieldError(
        "",
        f": Input tag {kind[:100]!r} found using 'type' does not match any of the expected tags: "
        f"{', '.join(map(repr, expected))}. Hosted tools are not supported",
    )


def unsupported(what: str) -> InputError:
    return InputError(f"{what:.200} is not supported")
