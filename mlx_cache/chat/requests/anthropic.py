"""Reading the chat in a request to Anthropic's Messages API."""

from functools import partial
from typing import Any, Literal

from mlx_cache.chat.errors import FieldError
from mlx_cache.chat.requests.chat import Chat, function_tool, parsed_arguments, tool_call
from mlx_cache.chat.requests.fields import (
    Json,
    field,
    hosted_tool,
    objects_in,
    read_at,
    read_each,
)
from mlx_cache.chat.requests.parts import (
    MARK,
    content_list,
    described,
    encodable,
    image_part,
    marked,
    omitted,
    paragraphs,
    result_parts,
    text_part,
    unknown_part,
    without_billing_header,
)
from mlx_cache.chat.requests.tool_changes import ToolChanges
from mlx_cache.chat.requests.transcript import Transcript

_OWN_BLOCKS = (
    *("tool_use", "tool_result", "thinking", "redacted_thinking"),
    *("tool_addition", "tool_removal", "compaction"),
)
# These are meant for Anthropic's own models and servers.
_NOT_SHOWN = ("redacted_thinking", "fallback", "mcp_tool_listing")
_DESCRIBED = ("_tool_use", "_tool_result", "browser_state")  # the ends of their types


def is_own_form(request: Json) -> bool:
    """Tell whether a body has a field or block that only this protocol has, and no OpenAI call."""
    messages = objects_in(request.get("messages"))
    if any(m.get("tool_calls") or m.get("role") == "tool" for m in messages):
        return False
    blocks = [b for m in messages for b in objects_in(m.get("content"))]
    return (
        not request.keys().isdisjoint(("system", "stop_sequences", "output_config"))
        or any("input_schema" in tool for tool in objects_in(request.get("tools")))
        or any(b.get("type") in _OWN_BLOCKS or "source" in b for b in blocks)
    )


def read_chat(request: Json) -> Chat:
    declared = field(request, "tools", list, [])
    tools = list(zip(read_each("tools", declared, _tool), declared, strict=True))
    opening = [tool for tool, given in tools if not given.get("defer_loading")]
    deferred = [tool for tool, given in tools if given.get("defer_loading")]
    blocks = read_each("messages", field(request, "messages", list), _blocks)
    placed = [
        (f"messages.{at}.content.{idx}", role, block)
        for at, (role, content) in enumerate(blocks)
        for idx, block in enumerate(content)
    ]
    # A summary stands for all that came before it.
    start = max((at for at, (*_, block) in enumerate(placed) if _is_summary(block)), default=0)
    reader = _Reader(ToolChanges(opening, deferred))
    reader.add_system(content_list(field(request, "system", str | list, [])))
    for path, role, block in placed[start:]:
        read_at(path, block, partial(reader.add_block, role))
    return Chat(reader.transcript.messages(), opening, reader.tools.offered())


def _blocks(message: Any) -> tuple[str, list[Any]]:
    role = field(message, "role", Literal["user", "assistant", "system"])
    if message.get("tool_calls"):
        raise FieldError("tool_calls", " is not a field of this protocol, which has tool_use")
    if role == "system" and message.get("content") is None:  # it only changes a setting
        return role, []
    return role, content_list(field(message, "content", str | list))


def _is_summary(block: Any) -> bool:
    """Tell whether a block is a compaction with content. One without content has failed."""
    is_compaction = isinstance(block, dict) and block.get("type") == "compaction"
    return is_compaction and bool(block.get("content"))


class _Reader:
    def __init__(self, tools: ToolChanges) -> None:
        self.transcript, self.tools = Transcript(), tools

    def add_system(self, blocks: list[Any]) -> None:
        groups = read_each("system", blocks, self._parts)
        self.transcript.note("system", paragraphs(map(without_billing_header, groups)))

    def add_block(self, role: str, block: Any) -> None:
        kind, transcript = field(block, "type", str), self.transcript
        mark = [text_part("", block[MARK])] if block.get(MARK) else []
        if kind == "thinking":
            transcript.think(role, field(block, "thinking", str, ""))
        elif kind == "tool_use":
            name, arguments = field(block, "name", str), parsed_arguments(block.get("input"))
            transcript.say(role, mark)
            transcript.call(role, tool_call(field(block, "id", str), name, arguments))
        elif kind == "tool_result":
            parts = result_parts("content", field(block, "content", str | list, []), self._parts)
            failure = [text_part("Error: ")] if block.get("is_error") else []
            transcript.answer(field(block, "tool_use_id", str), failure + parts + mark)
        elif kind == "compaction":  # as the user's words, since a chat cannot begin with a reply
            transcript.note("user", self._parts(block))
        elif kind in ("text", "image", "document", "tool_reference"):
            transcript.say(role, self._parts(block))
        else:
            transcript.note(role, self._parts(block))

    def _parts(self, block: Any) -> list[Json]:
        return marked(self._unmarked_parts(field(block, "type", str), block), block.get(MARK))

    def _unmarked_parts(self, kind: str, block: Json) -> list[Json]:
        match kind:
            case "text":
                return [text_part(field(block, "text", str))]
            case "image" | "document":
                return read_at("source", field(block, "source", dict), partial(self._source, kind))
            case "search_result":
                heading = "\n".join(field(block, name, str, "") for name in ("title", "source"))
                return paragraphs([[text_part(heading)], *self._content(block)])
            case "compaction" if _is_summary(block):
                summary = f"A summary of the conversation so far:\n{field(block, 'content', str)}"
                changes = field(block, "tool_changes", list, [])
                notices = read_each("tool_changes", changes, self._parts)
                return paragraphs([[text_part(summary)], *notices])
            case "tool_reference":  # a tool search has found it
                name = field(block, "tool_name", str)
                return self.tools.add(name) if self.tools.is_deferred(name) else [text_part(name)]
            case "tool_search_tool_result" if "tool_references" in field(block, "content", dict):
                found = field(block["content"], "tool_references", list, [])
                return paragraphs(read_each("content.tool_references", found, self._parts))
            case "tool_addition" | "tool_removal":
                return read_at("tool", field(block, "tool", dict), partial(self._change, kind))
        if kind in (*_NOT_SHOWN, "compaction"):
            return []
        return [described(block) if kind.endswith(_DESCRIBED) else unknown_part(block)]

    def _content(self, owner: Json) -> list[list[Json]]:
        blocks = content_list(field(owner, "content", str | list, []))
        return read_each("content", blocks, self._parts)

    def _source(self, kind: str, source: Json) -> list[Json]:
        match kind, field(source, "type", str):
            case "image", "base64":
                media_type, data = field(source, "media_type", str), field(source, "data", str)
                return [image_part(f"data:{media_type};base64,{data}")]
            case "image", "url":
                return [image_part(field(source, "url", str))]
            case "document", "text":
                return [text_part(field(source, "data", str))]
            case "document", "content":
                return paragraphs(self._content(source))
        return [omitted(kind)]

    def _change(self, kind: str, tool: Json) -> list[Json]:
        """Hosted and MCP tools are never offered here, so the model is not told of them."""
        match kind, field(tool, "type", str):
            case "tool_addition", "tool_reference":
                return self.tools.add(field(tool, "name", str))
            case "tool_removal", "tool_reference":
                return self.tools.remove(field(tool, "name", str))
            case "tool_addition", "tool_definition":
                definition = field(tool, "definition", dict)
                if definition.get("type") in (None, "custom"):
                    return self.tools.define(read_at("definition", definition, _tool))
        return []


def _tool(tool: Any) -> Json:
    if (kind := field(tool, "type", str, "custom")) != "custom":
        raise hosted_tool(kind, "custom")
    name, description = field(tool, "name", str), field(tool, "description", str, "")
    mark = {MARK: tool[MARK]} if tool.get(MARK) else {}
    return (
        dict(encodable(function_tool(name, description, field(tool, "input_schema", dict)))) | mark
    )
