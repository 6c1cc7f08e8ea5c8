"""Reading recorded traffic: chat requests as agents send them, or Mooncake's block hashes."""

import contextlib
import hashlib
import json
from typing import Any

from mlx_cache.bench.workloads import Messages, Turn
from mlx_cache.errors import InputError
from mlx_cache.inputs.textfile import read_text

_FIRST_TOKEN, _NUM_TOKENS = 3, 253  # ordinary ids in every vocabulary, the tiny one included
_IMAGES = ("image", "image_url", "input_image")


def read_trace(path: str, block_tokens: int = 2) -> list[Turn]:
    """A JSONL file. Each line is a chat request, a list of messages, or has ``hash_ids``, each of
    which then stands for ``block_tokens`` tokens."""
    turns: list[Turn] = []
    conversations: dict[str, int] = {}  # told apart by how they begin
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            request = json.loads(line.lstrip("\ufeff"))
            request = request if isinstance(request, dict) else {"messages": request}
            is_hashed = "hash_ids" in request
            tokens = _block_tokens(request["hash_ids"], block_tokens) if is_hashed else None
            messages = [] if is_hashed else _messages(request)
            if not (tokens or messages):
                raise ValueError("it is empty")
            tools = _tools(request.get("tools"))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{path}, line {number}, is no request: {cause}") from None
        first = next((idx for idx, m in enumerate(messages) if m["role"] != "system"), 0)
        opening = request["hash_ids"][:2] if is_hashed else messages[: first + 1]
        conversation = conversations.setdefault(json.dumps(opening), len(conversations))
        turns.append(Turn(messages, conversation, tools=tools, tokens=tokens))
    if not turns:
        raise InputError(f"{path} holds no requests")
    return turns


def _block_tokens(hash_ids: Any, block_tokens: int) -> list[int]:
    """Each id's digits, in base 253 and from the lowest, so that neighbours differ at once."""
    if not isinstance(hash_ids, list) or not all(type(each) is int for each in hash_ids):
        raise ValueError("hash_ids must be a list of integers")
    return [
        _FIRST_TOKEN + each // _NUM_TOKENS ** (digit % 8) % _NUM_TOKENS
        for each in hash_ids
        for digit in range(block_tokens)
    ]


def _messages(request: dict[str, Any]) -> Messages:
    """In OpenAI's form, with plain text for content and mappings for tools' arguments."""
    system = request.get("system")
    messages = [{"role": "system", "content": _text(system)}] if system else []
    for message in request["messages"]:
        role, content = message["role"], message.get("content")
        parts = content if isinstance(content, list) else []
        calls = [_call(c.get("id"), **c["function"]) for c in message.get("tool_calls") or ()]
        calls += [_call(p.get("id"), p["name"], p["input"]) for p in _of_type(parts, "tool_use")]
        results = [
            {
                "role": "tool",
                "tool_call_id": p.get("tool_use_id"),
                "content": _text(p.get("content")),
            }
            for p in _of_type(parts, "tool_result")
        ]
        own = {key: value for key, value in message.items() if key != "tool_calls"}
        own |= {"role": "system" if role == "developer" else role, "content": _text(content)}
        if thinking := "".join(part["thinking"] for part in _of_type(parts, "thinking")):
            own["reasoning_content"] = thinking
        own |= {"tool_calls": calls} if calls else {}
        messages += [*results, own] if own["content"] or not results else results
    return messages


def _of_type(parts: list[Any], kind: str) -> list[Any]:
    return [part for part in parts if isinstance(part, dict) and part.get("type") == kind]


def _call(call_id: Any, name: str, arguments: Any = None, **_: Any) -> dict[str, Any]:
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):  # a call that was cut short stays text
            arguments = json.loads(arguments or "{}")
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    return {"id": call_id, "type": "function", "function": function}


def _text(content: Any) -> str:
    """A picture becomes a few words that are the same only for the same picture."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ValueError("content must be text, a list of parts, or null")
    pieces = []
    for part in content:
        if isinstance(part, str):
            pieces.append(part)
        elif part.get("type") in _IMAGES:
            digest = hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()
            pieces.append(f"[picture {digest[:16]}]")
        else:
            pieces.append(part.get("text", ""))
    return "".join(pieces)


def _tools(tools: Any) -> Any:
    """Anthropic's form becomes OpenAI's. Anything else is for the template to judge."""
    if not isinstance(tools, list):
        return tools

    def converted(tool: dict[str, Any]) -> dict[str, Any]:
        about = {"name": tool["name"], "description": tool.get("description", "")}
        return {"type": "function", "function": about | {"parameters": tool["input_schema"]}}

    return [converted(tool) if "input_schema" in tool else tool for tool in tools]
