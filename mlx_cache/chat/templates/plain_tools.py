"""Tools for a model whose template has no place for them: all of it becomes message text."""

import json
from dataclasses import replace
from typing import Any

from mlx_cache.chat.families import FAMILIES, PLAIN
from mlx_cache.chat.requests.chat import Chat, Json, function_of, parsed_arguments
from mlx_cache.chat.requests.parts import (
    MARK,
    add_paragraph,
    marked,
    paragraphs,
    text_part,
    unmarked,
)

_BEFORE_TOOLS = "You can call these tools. Each line describes one, with its arguments' schema.\n"
_AFTER_TOOLS = (
    "\nTo call a tool, write its name and its arguments as JSON, in exactly this form:\n"
    f'{PLAIN.start}{{"name": "NAME", "arguments": {{"ARGUMENT": "VALUE"}}}}{PLAIN.end}\n'
    "The result comes back in a <tool_response>. If you need no tool, answer in plain text."
)


def with_plain_tools(chat: Chat) -> Chat:
    """Describe the tools in plain words. They open the system prompt, since the rest of it changes
    more often than they do. Results become the user's words."""
    messages: list[Json] = []
    if chat.tools or chat.changed_tools:
        messages.append({"role": "system", "content": _description(chat.tools)})
    names: dict[str, Any] = {}  # of the tools that were called, by the call's id
    is_open = bool(messages)  # the last message is ours, and the next of its role joins it
    for given in chat.messages:
        message, is_result = given, given["role"] in ("tool", "function")
        if is_result:
            message = _result(given, given.get("name") or names.get(str(given.get("tool_call_id"))))
        elif calls := given.get("tool_calls"):
            names |= {str(call.get("id")): function_of(call).get("name") for call in calls}
            message = with_calls_as_text(given)
        if (is_open or is_result) and messages and messages[-1]["role"] == message["role"]:
            add_paragraph(messages[-1]["content"], message["content"])
        else:
            messages.append(message | {"content": list(message["content"])})
        is_open = is_result
    return replace(chat, messages=messages, tools=[])


def _description(tools: list[Json]) -> list[Json]:
    lines = [text_part(f"{json_text(_shown(tool))}\n", tool.get(MARK)) for tool in tools]
    return [text_part(_BEFORE_TOOLS), *lines, text_part(_AFTER_TOOLS)]


def _shown(tool: Json) -> Json:
    """``strict`` is for the server. Showing it would make the prompt differ between protocols."""
    return {name: each for name, each in function_of(unmarked(tool)).items() if name != "strict"}


def with_calls_as_text(message: Json) -> Json:
    calls = [
        json_text({"name": function.get("name"), "arguments": function.get("arguments", {})})
        for function in map(function_of, message["tool_calls"])
    ]
    text = "\n".join(PLAIN.start + call + PLAIN.end for call in calls)
    has_text = any(part.get("text") for part in message["content"])
    kept = {name: value for name, value in message.items() if name != "tool_calls"}
    return kept | {"content": [*message["content"], text_part("\n" * has_text + text)]}


def with_python_calls(message: Json) -> Json:
    """Write a reply's calls into its text, for those of LFM2's templates that would drop them."""
    if not message.get("tool_calls"):
        return message
    form, calls = FAMILIES["pythonic"][0], []
    for function in map(function_of, message["tool_calls"]):
        given = parsed_arguments(function.get("arguments"))
        pairs = given.items() if isinstance(given, dict) else [("input", given)]
        values = (f"{key}={json_text(v) if isinstance(v, str) else repr(v)}" for key, v in pairs)
        calls.append(f"{function.get('name')}({form.between_arguments.join(values)})")
    text = text_part(form.start + str(form.between_calls).join(calls) + form.end)
    kept = {name: value for name, value in message.items() if name != "tool_calls"}
    return kept | {"content": [*message["content"], text]}


def _result(message: Json, name: Any) -> Json:
    parts = message["content"]
    result = ({"name": name} if name else {}) | {
        "content": "".join(part["text"] for part in parts if part["type"] == "text")
    }
    text = [text_part(f"<tool_response>\n{json_text(result)}\n</tool_response>")]
    mark = next((part[MARK] for part in parts if MARK in part), None)
    pictures = [part for part in parts if part["type"] != "text"]
    return {"role": "user", "content": paragraphs([marked(text, mark), pictures])}


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
