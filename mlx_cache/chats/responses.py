"""Reading the chat in a request to OpenAI's Responses API."""

import base64
from collections.abc import Iterator
from typing import Any, NamedTuple

from mlx_cache.chats.chat import (
    Chat,
    Json,
    append_message,
    content_list,
    field,
    function_tool,
    image_part,
    paragraphs,
    result_parts,
    text_part,
    tool_call,
    unsupported,
)
from mlx_cache.errors import InputError

_OUR_THINKING = "mlx-cache:"
# A custom tool takes free text. Templates know only functions, so it becomes one of this shape.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tool(NamedTuple):
    """A tool as the client has declared it."""

    namespace: str | None
    declared: Json

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.declared)


def read_chat(request: Json) -> Chat:
    messages: list[Json] = []
    if instructions := field(request, "instructions", str, ""):
        append_message(messages, "system", [text_part(instructions)])
    items = field(request, "input", (str, list))
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        _add_item(messages, item)
    return Chat.of({"messages": messages, "tools": list(map(_function, read_tools(request)))})


def read_tools(owner: Json, namespace: str | None = None) -> Iterator[Tool]:
    for tool in field(owner, "tools", list, []):
        kind = field(tool, "type", str)
        if kind == "namespace" and namespace is None:
            yield from read_tools(tool, field(tool, "name", str))
        elif kind in ("function", "custom"):
            yield Tool(namespace, tool)
        elif (kind, tool.get("execution")) != ("tool_search", "client"):  # Codex can do without
            raise unsupported(f"the hosted tool {kind!r}")


def encode_thinking(text: str) -> str:
    """For ``encrypted_content``, the one field that every client hands back. It hides nothing."""
    return _OUR_THINKING + base64.b64encode(text.encode()).decode()


def _add_item(messages: list[Json], item: Any) -> None:
    kind = field(item, "type", str, "message")
    if kind == "message":
        role = field(item, "role", str)
        if role not in ("user", "assistant", "system", "developer"):
            raise unsupported(f"a message with the role {role!r}")
        for part in content_list(field(item, "content", (str, list))):
            append_message(messages, "system" if role == "developer" else role, _parts(part))
    elif kind == "reasoning":
        append_message(messages, "assistant", [], reasoning=_thinking(item))
    elif kind in ("function_call", "custom_tool_call"):
        is_custom = kind == "custom_tool_call"
        arguments = {"input": field(item, "input", str)} if is_custom else item.get("arguments")
        name = _full_name(field(item, "namespace", str, None), item)
        call = tool_call(field(item, "call_id", str), name, arguments)
        append_message(messages, "assistant", [], tool_calls=[call])
    elif kind in ("function_call_output", "custom_tool_call_output"):
        output = content_list(field(item, "output", (str, list)))
        parts = paragraphs(*(result_parts(_parts, part) for part in output))
        append_message(messages, "tool", parts, tool_call_id=field(item, "call_id", str))
    else:
        raise unsupported(f"an input item of type {kind!r}")


def _parts(part: Any) -> list[Json]:
    kind = field(part, "type", str)
    if kind in ("input_text", "output_text", "text"):
        return [text_part(field(part, "text", str), part.get("prompt_cache_breakpoint"))]
    if kind == "refusal":
        return [text_part(field(part, "refusal", str))]
    if kind == "input_image" and not part.get("file_id"):
        return [image_part(field(part, "image_url", str))]
    raise unsupported("file_id" if part.get("file_id") else f"content of type {kind!r}")


def _thinking(item: Json) -> str:
    encoded = field(item, "encrypted_content", str, "")
    if encoded.startswith(_OUR_THINKING):
        try:
            return base64.b64decode(encoded.removeprefix(_OUR_THINKING)).decode()
        except ValueError:
            raise InputError("a reasoning item's encrypted_content has been altered") from None
    parts = field(item, "content", list, []) or field(item, "summary", list, [])
    return "".join(field(part, "text", str) for part in parts)


def _full_name(namespace: str | None, named: Json) -> str:
    name: str = field(named, "name", str)
    return name if namespace is None else f"{namespace.rstrip('_')}__{name}"


def _function(tool: Tool) -> Json:
    description = field(tool.declared, "description", str, "")
    if tool.declared["type"] == "function":
        parameters = field(tool.declared, "parameters", dict, {"type": "object", "properties": {}})
        return function_tool(tool.full_name, description, parameters)
    if grammar := field(field(tool.declared, "format", dict, {}), "definition", str, ""):
        description += f"\n\nThe input must follow this grammar:\n{grammar}"
    return function_tool(tool.full_name, description, _FREE_TEXT)
