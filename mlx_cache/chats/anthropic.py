"""Reading the chat in a request to Anthropic's Messages API."""

from typing import Any

from mlx_cache.chats.chat import (
    MARK,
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
    without_billing_header,
)
from mlx_cache.errors import InputError

_OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def is_own_form(request: Json) -> bool:
    """Whether it has a field or a block that only this protocol has, and none of OpenAI's calls."""

    def objects(items: Any) -> list[Json]:
        return [each for each in items if isinstance(each, dict)] if isinstance(items, list) else []

    messages = objects(request.get("messages"))
    if any(m.get("tool_calls") or m.get("role") == "tool" for m in messages):
        return False
    blocks = [b for m in messages for b in objects(m.get("content"))]
    return (
        "system" in request
        or any("input_schema" in tool for tool in objects(request.get("tools")))
        or any(b.get("type") in _OWN_BLOCKS or "source" in b for b in blocks)
    )


def read_chat(request: Json) -> Chat:
    messages: list[Json] = []
    blocks = content_list(field(request, "system", (str, list), []))
    if system := paragraphs(*(without_billing_header(_parts(block)) for block in blocks)):
        append_message(messages, "system", system)
    for message in field(request, "messages", list):
        if (role := field(message, "role", str)) not in ("user", "assistant", "system"):
            raise InputError(f"a message's role is user, assistant or system, not {role!r:.40}")
        if message.get("tool_calls"):
            raise InputError("a message has tool_calls, which this protocol sends as tool_use")
        for block in content_list(field(message, "content", (str, list))):
            _add_block(messages, role, block)
    return Chat(messages, list(map(_tool, field(request, "tools", list, []))))


def _add_block(messages: list[Json], role: str, block: Any) -> None:
    kind = field(block, "type", str)
    mark = [text_part("", block[MARK])] if block.get(MARK) else []
    if kind == "thinking":
        append_message(messages, role, [], reasoning=field(block, "thinking", str))
    elif kind == "tool_use":
        name, arguments = field(block, "name", str), field(block, "input", dict, {})
        call = tool_call(field(block, "id", str), name, arguments)
        append_message(messages, role, mark, tool_calls=[call])
    elif kind == "tool_result":
        blocks = content_list(field(block, "content", (str, list), []))
        parts = paragraphs(*(result_parts(_parts, each) for each in blocks))
        failure = [text_part("Error: ")] if block.get("is_error") else []
        call_id = field(block, "tool_use_id", str)
        append_message(messages, "tool", failure + parts + mark, tool_call_id=call_id)
    elif kind != "redacted_thinking":  # which only Anthropic's own models can read
        append_message(messages, role, _parts(block))


def _parts(block: Any) -> list[Json]:
    kind = field(block, "type", str)
    if kind == "text":
        return [text_part(field(block, "text", str), block.get(MARK))]
    if kind == "tool_reference":
        return [text_part(field(block, "tool_name", str))]
    if kind not in ("image", "document"):
        raise unsupported(f"a block of type {kind!r}")
    source = field(block, "source", dict)
    match kind, field(source, "type", str):
        case "image", "base64":
            media_type, data = field(source, "media_type", str), field(source, "data", str)
            return [image_part(f"data:{media_type};base64,{data}")]
        case "image", "url":
            return [image_part(field(source, "url", str))]
        case "document", "text":
            return [text_part(field(source, "data", str), block.get(MARK))]
    raise unsupported(f"a block of type {kind!r} with a source of type {source['type']!r}")


def _tool(tool: Any) -> Json:
    if (kind := field(tool, "type", str, "custom")) != "custom":
        raise unsupported(f"the hosted tool {kind!r}")
    name, description = field(tool, "name", str), field(tool, "description", str, "")
    mark = {MARK: tool[MARK]} if tool.get(MARK) else {}
    return function_tool(name, description, field(tool, "input_schema", dict)) | mark
