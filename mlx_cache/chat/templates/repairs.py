"""Repairing a chat that its template refuses, which would otherwise end the conversation.

A repair keeps all text. It depends only on the template, on the message or tool that it changes,
and on the messages before that one. So every turn gets the same repairs, and extends the last.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import xxhash

from mlx_cache.chat.requests.chat import THINKING_FIELDS, Chat, Json, function_of, function_tool
from mlx_cache.chat.requests.parts import add_paragraph, defused, paragraphs, text_part
from mlx_cache.chat.templates.plain_tools import json_text, with_calls_as_text
from mlx_cache.chat.templates.traits import CALL_ID, Traits

_MARKER = re.compile(r"<[|\uff5c][^<>\s]+>|::")  # DeepSeek's template refuses :: in a tool's name
_NO_ARGUMENTS: Json = {"type": "object", "properties": {}}
_BLANK = [text_part(" ")]
# The kinds of message that come before each kind, in the simplest chat that has it.
_BEFORE = {"assistant": ("user",), "call": ("user",), "tool": ("user", "call")}


def repaired(chat: Chat, traits: Traits) -> Iterator[Chat]:
    """Yield repairs of an adapted chat. The later ones are slower, since they try every message."""
    if not (chat.messages and traits.shows_in_order("user")):
        return
    chat = replace(chat, tools=[_accepted_tool(tool, traits) for tool in chat.tools])
    messages = chat.messages if traits.takes_any_call_id else list(map(_short_ids, chat.messages))
    for each in (messages, _accepted_messages(messages, traits)):
        yield replace(chat, messages=(ordered := _in_accepted_order(each, traits)))
        at = int(ordered[0]["role"] == "system")  # Qwen's template wants a user's message somewhere
        yield replace(chat, messages=[*ordered[:at], _blank("user"), *ordered[at:]])


def _accepted_tool(tool: Json, traits: Traits) -> Json:
    """Fill in a tool's missing fields. A schema that is still refused moves into a description."""

    def is_accepted(each: Json) -> bool:
        return bool(traits.render([traits.message("user")], each))

    def with_arguments(properties: Json) -> Json:
        return function_tool(name, about, schema | {"properties": properties})

    def accepted_argument(key: str, given: Any) -> Any:
        described = {"description": json_text(given)}
        kind = given.get("type") if isinstance(given, dict) else None
        forms = given, described | {"type": kind}, described
        accepted = (each for each in forms if is_accepted(with_arguments({key: each})))
        return next(accepted, described | {"type": "string"})

    if is_accepted(tool):
        return tool
    given = function_of(tool)
    name, about = str(given.get("name", "")), str(given.get("description") or "")
    schema = _NO_ARGUMENTS | (own if isinstance(own := given.get("parameters"), dict) else {})
    if is_accepted(filled := function_tool(name, about, schema)):
        return filled
    if isinstance(arguments := schema["properties"], dict):
        simpler = with_arguments({k: accepted_argument(k, v) for k, v in arguments.items()})
        if is_accepted(simpler):
            return simpler
    about = f"{about}\nThe schema of its arguments: {json_text(schema)}".lstrip()
    return dict(defused(function_tool(name, about, _NO_ARGUMENTS), _MARKER))


def _short_ids(message: Json) -> Json:
    def short(given: Any) -> str:
        is_short = isinstance(given, str) and len(given) == len(CALL_ID)
        return (
            given
            if is_short
            else xxhash.xxh3_64_hexdigest(json_text(given).encode())[: len(CALL_ID)]
        )

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    calls = [call | {"id": short(call.get("id"))} for call in message.get("tool_calls") or ()]
    return message | {"tool_calls": calls} if calls else message


def _accepted_messages(messages: list[Json], traits: Traits) -> Iterator[Json]:
    calls: dict[str, Json] = {}  # by id, each as a message of its own
    for message in messages:
        before = list(map(traits.message, _BEFORE.get(_kind(message), ())))
        if message["role"] == "tool" and (call := calls.get(str(message.get("tool_call_id")))):
            before[-1] = call
        yield (accepted := _accepted_message(message, before, traits))
        for each in accepted.get("tool_calls") or ():
            calls[str(each.get("id"))] = traits.message("call") | {"tool_calls": [each]}


def _accepted_message(message: Json, before: list[Json], traits: Traits) -> Json:
    """Change a message that is refused even in the simplest chat. It may be empty, or hold one of
    the template's markers, or a call or result that the template cannot read."""
    kind = _kind(message)
    after = [traits.message("user")] if kind == "system" else []

    def is_accepted(each: Json) -> bool:
        return bool(traits.render([*before, each, *after]))

    if is_accepted(message):
        return message
    is_empty = not any(part.get("text", True) for part in message["content"])
    changed = defused(message | {"content": _BLANK} if is_empty else message, _MARKER)
    if is_accepted(changed):
        return dict(changed)
    as_text = {"call": with_calls_as_text, "tool": _as_users_words}
    return as_text[kind](changed) if kind in as_text else message


def _in_accepted_order(messages: Iterable[Json], traits: Traits) -> list[Json]:
    """Where the template does not take one kind of message after another, join the two, or put a
    blank message between them. A result that follows no call becomes the user's words."""
    placed: list[Json] = []
    shows = traits.shows_in_order
    # These two stand for the chat so far. Some templates count only what is said, and not calls.
    said: tuple[str, ...] = ()
    since: tuple[str, ...] = ()

    def may_follow(kind: str) -> bool:
        kinds = *said, *since, kind
        return shows(*kinds) or ("user" not in said and shows(*kinds, "user"))

    def place(message: Json) -> None:
        nonlocal said, since
        placed.append(message | {"content": list(message["content"])})
        kinds = *_BEFORE.get(kind := _kind(message), ()), kind
        if kind in ("user", "assistant") or (kind == "system" and len(placed) == 1):
            said, since = kinds, ()
        elif kind in ("call", "tool"):
            since = kinds[1:]

    for given in messages:
        if given["role"] not in ("user", "assistant", "tool"):
            place(given)
            continue
        is_orphan = given["role"] == "tool" and not may_follow("tool")
        message = _as_users_words(given) if is_orphan else given
        if message["role"] == "tool" or may_follow(_kind(message)):
            place(message)
        elif placed and _kind(placed[-1]) == message["role"]:
            place(_joined(placed.pop(), message))
        else:
            place(_blank("assistant" if message["role"] == "user" else "user"))
            place(message)
    return placed


def _joined(first: Json, second: Json) -> Json:
    add_paragraph(first["content"], second["content"])
    both = (name for name in THINKING_FIELDS if first.get(name) and second.get(name))
    thinking = {name: f"{first[name]}\n\n{second[name]}" for name in both}
    return first | second | thinking | {"content": first["content"]}


def _as_users_words(result: Json) -> Json:
    heading = text_part(f"The result of {result.get('name') or 'a tool'}:")
    return {"role": "user", "content": paragraphs([[heading], result["content"]])}


def _blank(role: str) -> Json:
    return {"role": role, "content": _BLANK}


def _kind(message: Json) -> str:
    is_call = message["role"] == "assistant" and message.get("tool_calls")
    return "call" if is_call else str(message["role"])
