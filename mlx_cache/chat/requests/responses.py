"""Reading the chat in a request to OpenAI's Responses API."""

import base64
import contextlib
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

from mlx_cache.chat.errors import FieldError, refusal
from mlx_cache.chat.requests.chat import Chat, function_tool, tool_call
from mlx_cache.chat.requests.fields import (
    Json,
    field,
    hosted_tool,
    objects_in,
    read_at,
    read_each,
)
from mlx_cache.chat.requests.parts import (
    content_list,
    described,
    image_part,
    marked,
    omitted,
    paragraphs,
    readable_fields,
    result_parts,
    text_part,
    unknown_part,
)
from mlx_cache.chat.requests.tool_changes import ToolChanges
from mlx_cache.chat.requests.transcript import Transcript

PREVIOUS_ITEMS = "previous_items"  # the field in which the server puts a previous response's items
_OUR_THINKING = "mlx-cache:"
# A custom tool takes free text. Templates know only functions, so it becomes one of this shape.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_OWN_OUTPUTS = ("function_call_output", "custom_tool_call_output")
# The ends of the types of items that the model, or a tool that its host ran, has produced.
_FROM_THE_MODEL = ("_call", "program", "program_output", "_approval_request")


class DeclaredTool(NamedTuple):
    """A tool as the client has declared it."""

    namespace: str | None
    declared: Json

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.declared)


def read_chat(request: Json) -> Chat:
    reader = _read(request)
    chat = Chat.of({"messages": reader.transcript.messages(), "tools": reader.opening})
    return replace(chat, changed_tools=reader.changes.offered())


def read_tools(request: Json) -> list[DeclaredTool]:
    """Return the tools that the request declares, and then those that its items add."""
    adding = [item for item in all_items(request) if "tools" in item]
    return _read(request | {PREVIOUS_ITEMS: [], "input": adding}).tools


def all_items(request: Json) -> list[Json]:
    """Return the items of the previous response, and then the request's own."""
    return objects_in(request.get(PREVIOUS_ITEMS)) + objects_in(_as_items(request.get("input")))


def with_updates(request: Json) -> Json:
    """Put into effect the ``reasoning`` and ``text`` of a request's ``configuration_update``s."""
    updated = dict(request)
    for item in all_items(request):
        if item.get("type") == "configuration_update":
            updated |= {name: item[name] for name in ("reasoning", "text") if item.get(name)}
    return updated


def encode_thinking(text: str) -> str:
    """Encode thinking for ``encrypted_content``, which every client hands back. This hides
    nothing."""
    return _OUR_THINKING + base64.b64encode(text.encode()).decode()


def _read(request: Json) -> "_Reader":
    reader = _Reader(_tools_of(request, None, refuses_hosted=True))
    if instructions := field(request, "instructions", str, ""):
        reader.transcript.say("system", [text_part(instructions)])
    if request.get("previous_response_id") and PREVIOUS_ITEMS not in request:
        raise refusal("previous_response_id", "is known only to the server that gave it")
    previous = field(request, PREVIOUS_ITEMS, list, [])
    read_each("previous_response_id", previous, reader.add_item)
    is_left_out = previous and request.get("input") is None
    items = _as_items([] if is_left_out else field(request, "input", str | list))
    read_each("input", items, reader.add_item)
    if items and items[-1].get("type") == "compaction_trigger":  # an order, and not history
        raise FieldError(f"input.{len(items) - 1}", ": compaction_trigger is not supported")
    return reader


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _Reader:
    def __init__(self, tools: list[DeclaredTool]) -> None:
        self.transcript = Transcript()
        self.tools: list[DeclaredTool] = []
        self._namespaces: dict[str | None, dict[str, None]] = defaultdict(dict)  # ordered sets
        self.opening = list(map(self._declare, tools))
        self.changes = ToolChanges(self.opening)

    def add_item(self, item: Any) -> None:
        kind, transcript = field(item, "type", str, None), self.transcript
        if kind == "item_reference" or (kind is None and item.get("id") and not item.get("role")):
            raise FieldError("", ": this item_reference cannot be resolved, so set store: false")
        if kind in (None, "message"):
            role = field(item, "role", Literal["user", "assistant", "system", "developer"])
            for parts in _content(item):
                transcript.say("system" if role == "developer" else role, parts)
        elif kind == "agent_message":
            author = text_part(f"From {field(item, 'author', str, 'another agent')}:")
            transcript.say("user", paragraphs([[author], *_content(item)]))
        elif kind == "reasoning":
            transcript.think("assistant", _thinking(item))
        elif kind == "additional_tools":
            transcript.note("system", self._define(_tools_of(item, None)))
        elif kind == "configuration_update":
            transcript.note(
                "system", read_at("tools", field(item, "tools", dict, {}), self._update)
            )
        elif kind == "compaction":  # whose summary is encrypted
            transcript.note("user", [omitted("summary of the earlier conversation")])
        elif kind in ("function_call", "custom_tool_call") or (
            kind.endswith("_call") and item.get("call_id")
        ):
            transcript.call("assistant", _call(kind, item))
        elif kind.endswith(_FROM_THE_MODEL):
            transcript.note("assistant", [described(item)])
        elif kind.endswith("_output"):
            self._add_output(kind, item)
        elif kind not in ("compaction_trigger", "mcp_list_tools"):
            transcript.note("user", [described(item)])

    def _add_output(self, kind: str, item: Json) -> None:
        if kind in _OWN_OUTPUTS:
            parts = result_parts("output", field(item, "output", str | list, []), _parts)
        elif kind == "computer_call_output":
            parts = read_at("output", field(item, "output", dict), _parts)
        elif kind == "tool_search_output":
            parts = self._define(_tools_of(item, None))
        else:
            parts = [described(item)]
        # The output of a local shell has its call's id as its own.
        call_id = field(item, "call_id", str, None)
        answered = call_id or field(item, "id", str, "")
        if self.transcript.has_call(answered) or (kind in _OWN_OUTPUTS and call_id is not None):
            self.transcript.answer(answered, parts)
        else:  # some templates refuse a result that follows no call
            self.transcript.note("user", parts)

    def _declare(self, tool: DeclaredTool) -> Json:
        self.tools.append(tool)
        self._namespaces[tool.namespace][tool.full_name] = None
        return _function(tool)

    def _define(self, tools: list[DeclaredTool]) -> list[Json]:
        return paragraphs(self.changes.define(self._declare(tool)) for tool in tools)

    def _update(self, update: Json) -> list[Json]:
        notices = [] if update.get("replace") is None else [self.changes.remove_all()]
        for names in read_each("remove", field(update, "remove", list, []), self._referred_to):
            notices += map(self.changes.remove, names)
        for name in ("replace", "add"):
            notices += read_each(name, field(update, name, list, []), self._add_entry)
        return paragraphs(notices)

    def _add_entry(self, entry: Any) -> list[Json]:
        if definition := field(entry, "definition", dict, None):
            return self._define(read_at("definition", definition, partial(_tools, None, False)))
        names = read_at("reference", field(entry, "reference", dict), self._referred_to)
        return paragraphs(map(self.changes.add, names))

    def _referred_to(self, reference: Any) -> list[str]:
        """Hosted and MCP tools are never offered here, so the model is not told of them."""
        kind = field(reference, "type", str)
        if kind == "namespace":
            return list(self._namespaces[field(reference, "name", str)])
        if kind in ("function", "custom"):
            return [_full_name(field(reference, "namespace", str, None), reference)]
        return []


def _tools_of(
    owner: Json, namespace: str | None, *, refuses_hosted: bool = False
) -> list[DeclaredTool]:
    read = partial(_tools, namespace, refuses_hosted)
    groups = read_each("tools", field(owner, "tools", list, []), read)
    return [tool for group in groups for tool in group]


def _tools(namespace: str | None, refuses_hosted: bool, declared: Any) -> list[DeclaredTool]:
    kind = field(declared, "type", str)
    if kind == "namespace" and namespace is None:
        return _tools_of(declared, field(declared, "name", str), refuses_hosted=refuses_hosted)
    if kind in ("function", "custom"):
        _function(tool := DeclaredTool(namespace, declared))  # so that an error has the tool's path
        return [tool]
    is_dispensable = (kind, declared.get("execution")) == ("tool_search", "client")  # for Codex
    if refuses_hosted and not is_dispensable:
        raise hosted_tool(kind, "function", "custom", "namespace")
    return []


def _call(kind: str, item: Json) -> Json:
    """Read a tool call. That of a built-in tool that the client runs, such as the shell, becomes a
    function's."""
    call_id = field(item, "call_id", str)
    if kind not in ("function_call", "custom_tool_call"):
        return tool_call(
            call_id, kind.removesuffix("_call"), readable_fields(item | {"status": None})
        )
    is_custom = kind == "custom_tool_call"
    arguments = {"input": field(item, "input", str, "")} if is_custom else item.get("arguments")
    return tool_call(call_id, _full_name(field(item, "namespace", str, None), item), arguments)


def _content(item: Json) -> list[list[Json]]:
    return read_each("content", content_list(field(item, "content", str | list)), _parts)


def _parts(part: Any) -> list[Json]:
    kind = field(part, "type", str)
    if kind in ("input_text", "output_text", "text", "refusal"):
        found = text_part(field(part, "refusal" if kind == "refusal" else "text", str))
    elif kind in ("input_image", "computer_screenshot") and not part.get("file_id"):
        url = field(part, "image_url", str, None)
        found = omitted(kind) if url is None else image_part(url)
    else:
        found = unknown_part(part)
    return marked([found], part.get("prompt_cache_breakpoint"))


def _thinking(item: Json) -> str:
    encoded = field(item, "encrypted_content", str, "")
    if encoded.startswith(_OUR_THINKING):
        with contextlib.suppress(ValueError):  # if it has been altered, the plain text will do
            return base64.b64decode(encoded.removeprefix(_OUR_THINKING)).decode()
    name = "content" if field(item, "content", list, []) else "summary"
    parts = field(item, name, list, [])
    return "".join(read_each(name, parts, lambda part: field(part, "text", str, "")))


def _full_name(namespace: str | None, named: Json) -> str:
    name: str = field(named, "name", str)
    return name if namespace is None else f"{namespace.rstrip('_')}__{name}"


def _function(tool: DeclaredTool) -> Json:
    description = field(tool.declared, "description", str, "")
    if tool.declared["type"] == "function":
        parameters = field(tool.declared, "parameters", dict, {"type": "object", "properties": {}})
        return function_tool(tool.full_name, description, parameters)
    if grammar := field(field(tool.declared, "format", dict, {}), "definition", str, ""):
        description += f"\n\nThe input must follow this grammar:\n{grammar}"
    return function_tool(tool.full_name, description, _FREE_TEXT)
