"""A chat in OpenAI's form, which is the one that chat templates read."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from mlx_cache.errors import InputError

Json = dict[str, Any]

MARK = "cache_control"  # on a part or a tool: the client expects to resume after it

_REQUIRED: Any = object()
_KINDS = {str: "text", list: "a list", dict: "an object", bool: "true or false", int: "an integer"}
# Claude Code's, which changes with every request and is not meant for the model.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")


@dataclass(frozen=True)
class Chat:
    """Each message's ``content`` is a list of parts, and each tool call's arguments are parsed."""

    messages: list[Json]
    tools: list[Json]
    changed_tools: list[Json] | None = None  # all that are on offer, if a message changed that

    @classmethod
    def of(cls, request: Json) -> Self:
        """From the body of a chat completion request."""
        tools = field(request, "tools", list) if request.get("tools") else []
        if not all(isinstance(tool, dict) for tool in tools):
            raise InputError("each of tools must be an object")
        return cls([_message(each) for each in field(request, "messages", list)], tools)

    @property
    def has_images(self) -> bool:
        return any(part["type"] != "text" for m in self.messages for part in m["content"])

    @property
    def callable_tools(self) -> list[Json]:
        """The tools that the reply may call. ``tools`` are those that open the prompt."""
        return self.tools if self.changed_tools is None else self.changed_tools

    def without_images(self) -> "Chat":
        """An agent sends a picture again with every later turn, so refusing it would end the
        conversation. A model that takes only text gets a note in place of each picture."""
        messages = [
            m | {"content": [p if p["type"] == "text" else omitted("image") for p in m["content"]]}
            for m in self.messages
        ]
        return replace(self, messages=messages)

    def request(self) -> Json:
        """``messages`` and ``tools`` for a template: plain text where possible, and no marks."""
        messages = [message | {"content": _plain(message["content"])} for message in self.messages]
        return {"messages": messages, "tools": list(map(unmarked, self.tools)) or None}


def field(owner: Any, name: str, kinds: type | tuple[type, ...], default: Any = _REQUIRED) -> Any:
    """A checked value of a JSON object. Null counts as missing."""
    if not isinstance(owner, dict):
        raise InputError(f"expected an object with {name}, and found {type(owner).__name__}")
    if (value := owner.get(name)) is None:
        if default is _REQUIRED:
            raise InputError(f"{name} is missing")
        return default
    if not isinstance(value, kinds):
        names = [_KINDS[kind] for kind in (kinds if isinstance(kinds, tuple) else [kinds])]
        raise InputError(f"{name} must be {' or '.join(names)}, not {type(value).__name__}")
    return value


def unsupported(what: str) -> InputError:
    return InputError(f"{what:.200} is not supported")


def omitted(kind: str) -> Json:
    return text_part(f"[{kind} omitted: this model cannot read it]")


def result_parts(read: Callable[[Any], list[Json]], block: Any) -> list[Json]:
    """One block of a tool's result, or a note if it is of a kind that ``read`` refuses."""
    kind = field(block, "type", str)
    try:
        return read(block)
    except InputError:
        return [omitted(kind)]


def text_part(text: str, mark: Any = None) -> Json:
    text = text.encode(errors="replace").decode()  # a tool's output may be cut inside an emoji
    return {"type": "text", "text": text} | ({MARK: mark} if mark else {})


def content_list(content: str | list[Any]) -> list[Any]:
    """Every protocol takes plain text in place of a list with one text part."""
    return [text_part(content)] if isinstance(content, str) else content


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, description: str, parameters: Json) -> Json:
    about = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": about}


def unmarked(item: Json) -> Json:
    return {name: value for name, value in item.items() if name != MARK}


def without_billing_header(parts: Iterable[Json]) -> list[Json]:
    kept = (p | {"text": _BILLING_HEADER.sub("", p["text"])} if "text" in p else p for p in parts)
    return [part for part in kept if part.get("text") != ""]


def paragraphs(*groups: list[Json]) -> list[Json]:
    """The parts of all the groups, with a blank line between two groups' texts."""
    joined: list[Json] = []
    for group in filter(None, groups):
        is_between_texts = joined and joined[-1]["type"] == group[0]["type"] == "text"
        joined += [text_part("\n\n"), *group] if is_between_texts else group
    return joined


def append_message(messages: list[Json], role: str, parts: list[Json], **rest: Any) -> None:
    """Add a message, or extend the last one if it has that role: templates want turns to alternate.
    A tool's result gets the name of the tool that was called."""
    if role == "tool":
        calls = (call for message in reversed(messages) for call in message.get("tool_calls", ()))
        call = next((call for call in calls if call["id"] == rest["tool_call_id"]), None)
        rest |= {"name": call["function"]["name"]} if call else {}
    if role == "tool" or not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": []})
    last = messages[-1]
    is_reply = role == "assistant"  # whose pieces are those of one generated text
    last["content"] = last["content"] + parts if is_reply else paragraphs(last["content"], parts)
    for name, value in rest.items():
        last[name] = last[name] + value if name in last else value


def _message(given: Any) -> Json:
    role = field(given, "role", str)
    if role == "tool" and not isinstance(given.get("content"), str | list | None):
        given = given | {"content": json.dumps(given["content"], ensure_ascii=False)}
    content = field(given, "content", (str, list), "")
    parts = [text_part(content)] if isinstance(content, str) else list(map(_part, content))
    message: Json = given | {"role": "system" if role == "developer" else role, "content": parts}
    if message["role"] == "system":
        message["content"] = without_billing_header(parts)
    message.pop("tool_calls", None)  # some templates only ask whether the field is there
    if given.get("tool_calls"):
        message["tool_calls"] = list(map(_call, field(given, "tool_calls", list)))
    return message


def _part(part: Any) -> Json:
    kind = field(part, "type", str)
    if kind == "text":
        return text_part(field(part, "text", str), part.get(MARK))
    if kind not in ("image_url", "input_image", "image"):
        raise unsupported(f"content of type {kind!r}")
    address = field(part, "image" if "image" in part else "image_url", (str, dict))
    if isinstance(address, dict):
        field(address, "url", str)
    return unmarked(part)


def _call(call: Any) -> Json:
    """Parsed arguments render alike however the client has spaced or escaped them."""
    if (function := field(call, "function", dict, None)) is None:
        return dict(call)  # some templates read a name and arguments from the call itself
    arguments = function.get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise InputError(f"a tool call's arguments are not JSON: {error}") from None
    return {**call, "function": function | {"arguments": parsed}}


def _plain(parts: list[Json]) -> str | list[Json]:
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return list(map(unmarked, parts))
