"""Rendering a call as the model wrote it, when a client hands it back in another form.

A client may reorder the arguments, add or drop those that have their default value, and write 1
for 1.0. Every such form has the same *meaning*. A note under that meaning gives the call's
*layout*, which holds only numbers: for an object, each key's index among the meaning's keys.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from mlx_cache.chat.replies.schemas.walking import properties
from mlx_cache.chat.requests.chat import Chat, Json, function_of
from mlx_cache.store.notes import Notes, note_key

_FLOAT = 1  # the layout of a number that was written with a point


def note_calls(calls: Iterable[Json], chat: Chat, salt: str | None, notes: Notes) -> None:
    """Note the layout of the calls with which the model has answered the chat."""
    schemas = _schemas(chat)
    for call in calls:
        with contextlib.suppress(RecursionError):
            key, meaning = _read(call, schemas, salt)
            notes.write(key, _layout(call["function"]["arguments"], meaning))


def with_calls_as_written(chat: Chat, salt: str | None, notes: Notes) -> Chat:
    schemas, readings = _schemas(chat), {}
    for call in (c for m in chat.messages for c in m.get("tool_calls", ()) if "function" in c):
        with contextlib.suppress(RecursionError):
            readings[id(call)] = _read(call, schemas, salt)
    layouts = notes.read([key for key, _ in readings.values()])

    def as_written(call: Json) -> Json:
        key, meaning = readings.get(id(call), (b"", None))
        with contextlib.suppress(LookupError, TypeError, ValueError):  # no note, or a damaged one
            arguments = _laid_out(meaning, layouts[key])
            return call | {"function": call["function"] | {"arguments": arguments}}
        return call

    messages = [
        m | {"tool_calls": list(map(as_written, m["tool_calls"]))} if "tool_calls" in m else m
        for m in chat.messages
    ]
    return replace(chat, messages=messages)


def _schemas(chat: Chat) -> Json:
    functions = map(function_of, [*chat.tools, *chat.callable_tools])
    return {str(function.get("name")): function.get("parameters") for function in functions}


def _read(call: Json, schemas: Json, salt: str | None) -> tuple[bytes, Any]:
    """Return the key of a call's note, and its meaning."""
    name = str(call["function"].get("name"))
    meaning = _meaning(call["function"]["arguments"], schemas.get(name))
    return note_key("call", salt, call.get("id"), name, meaning), meaning


def _meaning(value: Any, schema: Any) -> Any:
    """Return a value with every default, with sorted keys, and with whole numbers as integers."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_meaning(each, schema.get("items")) for each in value]
    if isinstance(value, dict):
        parts = properties(schema)
        defaults = {
            k: p["default"] for k, p in parts.items() if isinstance(p, dict) and "default" in p
        }
        value = defaults | value
        return {key: _meaning(value[key], parts.get(key)) for key in sorted(value)}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _layout(written: Any, meaning: Any) -> Any:
    if isinstance(written, list):
        return list(map(_layout, written, meaning))
    if isinstance(written, dict):
        indices = {key: at for at, key in enumerate(meaning)}
        return [[indices[key], _layout(each, meaning[key])] for key, each in written.items()]
    return _FLOAT if isinstance(written, float) else 0


def _laid_out(meaning: Any, layout: Any) -> Any:
    if isinstance(meaning, list):
        return [_laid_out(*pair) for pair in zip(meaning, layout, strict=True)]
    if isinstance(meaning, dict):
        keys = list(meaning)
        return {keys[at]: _laid_out(meaning[keys[at]], inner) for at, inner in layout}
    return float(meaning) if layout == _FLOAT else meaning
