"""A chat in OpenAI's form, which is the one that chat templates read."""

import contextlib
import json
from dataclasses import dataclass, replace
from typing import Any, Self

from mlx_cache.chat.errors import FieldError
from mlx_cache.chat.requests.fields import (
    Json,
    field,
    hosted_tool,
    read_at,
    read_each,
)
from mlx_cache.chat.requests.parts import (
    MARK,
    content_list,
    encodable,
    omitted,
    text_part,
    unknown_part,
    unmarked,
    without_billing_header,
)

__all__ = ["Chat", "Json", "field", "function_tool", "text_part", "tool_call"]

_IMAGE_TYPES = ("image_url", "input_image", "image")
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # of a message
LEGACY_CALL_ID = "function0"  # a function_call has none, and some templates want nine characters


@dataclass(frozen=True)
class Chat:
    """A chat's messages and tools. Each message's ``content`` is a list of parts, and each tool
    call's arguments are parsed."""

    messages: list[Json]
    tools: list[Json]
    changed_tools: list[Json] | None = None  # all that are on offer, if a message changed that

    @classmethod
    def of(cls, request: Json) -> Self:
        """Read the chat in the body of a chat completion request."""
        tools = field(request, "tools", list) if request.get("tools") else []
        for idx, tool in enumerate(tools):
            if not isinstance(tool, dict):
                raise FieldError(f"tools.{idx}", " must be an object")
            kind = tool.get("type")
            if isinstance(kind, str) and not {"function", "custom", "name"} & tool.keys():
                raise FieldError(f"tools.{idx}", hosted_tool(kind, "function").rest)
        messages = read_each("messages", field(request, "messages", list), _message)
        return cls(messages, encodable(tools))

    @property
    def has_images(self) -> bool:
        return any(part["type"] != "text" for m in self.messages for part in m["content"])

    @property
    def callable_tools(self) -> list[Json]:
        """Return the tools that the reply may call. ``tools`` are those that open the prompt."""
        return self.tools if self.changed_tools is None else self.changed_tools

    def without_images(self) -> "Chat":
        """Put a note in place of each picture, for a model that takes only text. An agent sends a
        picture again with every later turn, so refusing it would end the conversation."""
        messages = [
            m | {"content": [p if p["type"] == "text" else omitted("image") for p in m["content"]]}
            for m in self.messages
        ]
        return replace(self, messages=messages)

    def request(self) -> Json:
        """Return ``messages`` and ``tools`` for a template, as plain text where possible."""
        messages = [message | {"content": _plain(message["content"])} for message in self.messages]
        return {"messages": messages, "tools": list(map(unmarked, self.tools)) or None}


def standard_role(role: str) -> str:
    """Return ``user`` for ``"User "``, which many templates would leave out with no error. Most do
    not know ``developer`` either. A role that is none of OpenAI's stays as it is."""
    return _ROLES.get(role.strip().casefold(), role)


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, description: str, parameters: Json) -> Json:
    about = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": about}


def function_of(item: Json) -> Json:
    """Return the ``function`` of a tool or a call. Some clients leave out this wrapper."""
    return inner if isinstance(inner := item.get("function"), dict) else item


def thinking_of(message: Json) -> str:
    """Return a reply's thinking, under whichever name the client has handed it back."""
    return next((t for t in map(message.get, THINKING_FIELDS) if t and isinstance(t, str)), "")


def parsed_arguments(arguments: Any) -> Any:
    """Parse a call's arguments, so that they render alike however the client has spaced or escaped
    them. Text that is not JSON, as when a reply was cut short, becomes the one argument
    ``input``."""
    parsed = arguments or {}
    for _ in range(2):  # some clients encode them twice
        if parsed and isinstance(parsed, str):
            with contextlib.suppress(ValueError, RecursionError):
                parsed = json.loads(parsed)
    return encodable({"input": parsed} if parsed and isinstance(parsed, str) else parsed)


def _message(given: Any) -> Json:
    role = standard_role(field(given, "role", str))
    message = _without_nulls(given) | {"role": role}
    if role in ("tool", "function") and not isinstance(given.get("content"), str | list | None):
        message["content"] = json.dumps(given["content"], ensure_ascii=False)
    content = field(message, "content", str | list, "")
    if not content and (refusal := message.get("refusal")) and isinstance(refusal, str):
        content = refusal
    if not content and message.get("audio"):
        content = [omitted("audio")]
    parts = read_each("content", content_list(content), _part)
    message.pop("tool_calls", None)  # some templates only ask whether the field is there
    message = dict(encodable(message | {"content": None}))
    message["content"] = without_billing_header(parts) if message["role"] == "system" else parts
    if given.get("tool_calls"):
        message["tool_calls"] = read_each("tool_calls", field(given, "tool_calls", list), _call)
    elif isinstance(called := given.get("function_call"), dict) and called.get("name"):
        message["tool_calls"] = [_call(tool_call(LEGACY_CALL_ID, "", {}) | {"function": called})]
    return message


def _part(part: Any) -> Json:
    kind = field(part, "type", str)
    if kind == "text":
        mark = part.get(MARK) or part.get("prompt_cache_breakpoint")
        return text_part(field(part, "text", str), mark)
    if kind not in _IMAGE_TYPES:
        return unknown_part(part)
    part = _without_nulls(part)
    name = "image" if "image" in part else "image_url"
    if name not in part and "file_id" in part:
        return omitted("image")
    if isinstance(address := field(part, name, str | dict), dict):
        read_at(name, address, lambda given: field(given, "url", str))
    return unmarked(part)


def _call(call: Any) -> Json:
    function, custom = field(call, "function", dict, None), field(call, "custom", dict, None)
    if function is None and custom is not None:  # it takes free text
        arguments = {"input": custom.get("input") or ""}
        return _call(tool_call(field(call, "id", str, ""), custom.get("name", ""), arguments))
    if function is None:  # some templates read a name and arguments from the call itself
        return _without_nulls(call)
    parsed = function | {"arguments": parsed_arguments(function.get("arguments"))}
    return _without_nulls(call) | {"function": parsed}


def _without_nulls(given: Json) -> Json:
    return {name: value for name, value in given.items() if value is not None}


def _plain(parts: list[Json]) -> str | list[Json]:
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return list(map(unmarked, parts))
