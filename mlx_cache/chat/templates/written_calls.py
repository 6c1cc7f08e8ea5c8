"""Rendering a call as the model wrote it, when a client hands it back in another form.

A client may reorder the arguments, add or drop those that have their default value, and write 1
for 1.0. Every such form has the same *meaning*. A note under that meaning gives the call's
*layout*, which holds only numbers: for an object, each key's index among the sorted keys that it
has or that have a default.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from mlx_cache.chat.requests.chat import Chat, Json, function_of
from mlx_cache.store.notes import Notes, note_key

_FLOAT = 1  # the layout of a number that was written with a point


def note_calls(calls: Iterable[Json], chat: Chat, salt: str | None, notes: Notes) -> None:
    """Note the layout of the calls with which the model has answered the chat."""
    schemas = _schemas(chat)
    for call in calls:
        with contextlib.suppress(RecursionError):
            notes.write(_key(call, schemas, salt), _layout(*_arguments(call, schemas)))


def with_calls_as_written(chat: Chat, salt: str | None, notes: Notes) -> Chat:
    schemas, keys = _schemas(chat), {}
    for call in (c for m in chat.messages for c in m.get("tool_calls", ()) if "function" in c):
        with contextlib.suppress(RecursionError):
            keys[id(call)] = _key(call, schemas, salt)
    layouts = notes.read(list(keys.values()))

    def as_written(call: Json) -> Json:
        with contextlib.suppress(LookupError, TypeError, ValueError):  # no note, or a damaged one
            layout = layouts[key := keys[id(call)]]
            arguments = _laid_out(*_arguments(call, schemas), layout)
            written = call | {"function": call["function"] | {"arguments": arguments}}
            if _key(written, schemas, salt) == key:  # the tool's defaults may have changed
                return written
        return call

    messages = [
        m | {"tool_calls": list(map(as_written, m["tool_calls"]))} if "tool_calls" in m else m
        for m in chat.messages
    ]
    return replace(chat, messages=messages)


def _schemas(chat: Chat) -> Json:
    functions = map(function_of, [*chat.tools, *chat.callable_tools])
    return {str(function.get("name")): function.get("parameters") for function in functions}


def _arguments(call: Json, schemas: Json) -> tuple[Any, Any]:
    """Return a call's arguments and their schema."""
    return call["function"]["arguments"], schemas.get(str(call["function"].get("name")))


def _key(call: Json, schemas: Json, salt: str | None) -> bytes:
    meaning = _meaning(*_arguments(call, schemas))
    return note_key("call", salt, call.get("id"), call["function"].get("name"), meaning)


def _meaning(value: Any, schema: Any = None) -> Any:
    """Return a value with no defaults, with sorted keys, and with whole numbers as integers.
    Adding the defaults instead could make it many times the size of its request."""
    if isinstance(value, list):
        return [_meaning(each, _part(schema, "items")) for each in value]
    if isinstance(value, dict):
        parts = _part(schema, "properties")
        kept = (key for key in sorted(value) if not _is_default(value[key], _part(parts, key)))
        return {key: _meaning(value[key], parts.get(key)) for key in kept}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_default(value: Any, schema: Json) -> bool:
    is_equal = "default" in schema and value == schema["default"]  # as 0 is to False
    return is_equal and repr(_meaning(value)) == repr(_meaning(schema["default"]))


def _layout(written: Any, schema: Any) -> Any:
    if isinstance(written, list):
        return [_layout(each, _part(schema, "items")) for each in written]
    if isinstance(written, dict):
        parts = _part(schema, "properties")
        indices = {key: at for at, (key, _) in enumerate(_with_defaults(written, parts))}
        return [[indices[key], _layout(each, parts.get(key))] for key, each in written.items()]
    return _FLOAT if isinstance(written, float) else 0


def _laid_out(value: Any, schema: Any, layout: Any) -> Any:
    if isinstance(value, list):
        pairs = zip(value, layout, strict=True)
        return [_laid_out(each, _part(schema, "items"), inner) for each, inner in pairs]
    if isinstance(value, dict):
        items = _with_defaults(value, parts := _part(schema, "properties"))
        chosen = ((*items[at], inner) for at, inner in layout)
        return {key: _laid_out(each, parts.get(key), inner) for key, each, inner in chosen}
    return float(value) if layout == _FLOAT else _meaning(value)


def _with_defaults(value: Json, parts: Json) -> list[tuple[str, Any]]:
    defaults = {key: parts[key]["default"] for key in parts if "default" in _part(parts, key)}
    return sorted((defaults | value).items())


def _part(schema: Any, name: str) -> Json:
    """Return the object of that name in a schema that has not been checked."""
    part = schema.get(name) if isinstance(schema, dict) else None
    return part if isinstance(part, dict) else {}
