"""Reading recorded traffic: chat requests as agents send them, or Mooncake's block hashes."""

import hashlib
import json
from typing import Any

from mlx_cache.bench.workloads import WorkloadTurn
from mlx_cache.chat.requests.chat import Chat, Json, field, text_part
from mlx_cache.chat.requests.reading import read_prompt_turn
from mlx_cache.errors import InputError
from mlx_cache.textfile import read_text

_FIRST_TOKEN, _NUM_TOKENS = 3, 253  # ordinary ids in every vocabulary, the tiny one included
_MAX_NBYTES = 1 << 30  # an agent sends its whole history in every request


def read_trace(path: str, block_tokens: int = 2) -> list[WorkloadTurn]:
    """Read a JSONL file of requests. Each line is a chat request, a list of messages, or has
    ``hash_ids``, each of which then stands for ``block_tokens`` tokens."""
    turns: list[WorkloadTurn] = []
    conversations: dict[str, int] = {}  # told apart by how they begin
    for number, line in enumerate(read_text(path, _MAX_NBYTES).split("\n"), 1):
        if not line.strip():
            continue
        try:
            request = json.loads(line.lstrip("\ufeff"))
            request = request if isinstance(request, dict) else {"messages": request}
            is_hashed = "hash_ids" in request
            tokens = _block_tokens(request["hash_ids"], block_tokens) if is_hashed else None
            chat = None if is_hashed else read_prompt_turn(_servable(request)).chat
            chat = chat or Chat([], [])
            if not (tokens or chat.messages):
                raise ValueError("it is empty")
        except (ValueError, InputError, RecursionError) as error:
            hint = ". A trace has one whole request on each line" * (line.strip() in ("[", "{"))
            raise InputError(f"{path}, line {number}, is no request: {error}{hint}") from None
        messages, tools = Chat(list(map(_as_text, chat.messages)), chat.tools).request().values()
        first = next((idx for idx, m in enumerate(messages) if m["role"] != "system"), 0)
        opening = request["hash_ids"][:2] if is_hashed else messages[: first + 1]
        conversation = conversations.setdefault(json.dumps(opening), len(conversations))
        turns.append(WorkloadTurn(messages, conversation, tools=tools, tokens=tokens))
    if not turns:
        raise InputError(f"{path} holds no requests")
    return turns


def _block_tokens(hash_ids: Any, block_tokens: int) -> list[int]:
    """Turn each id into its digits in base 253, lowest first, so neighbours differ at once."""
    if not isinstance(hash_ids, list) or not all(type(each) is int for each in hash_ids):
        raise ValueError("hash_ids must be a list of integers")
    return [
        _FIRST_TOKEN + each // _NUM_TOKENS ** (digit % 8) % _NUM_TOKENS
        for each in hash_ids
        for digit in range(block_tokens)
    ]


def _servable(request: Json) -> Json:
    """Remove Anthropic's hosted tools, which the server would refuse."""
    if "messages" in request and request.get("tools"):
        kinds = ("custom", "function")
        tools = field(request, "tools", list)
        request["tools"] = [tool for tool in tools if field(tool, "type", str, "custom") in kinds]
    return request


def _as_text(message: Json) -> Json:
    """Replace each picture by a few words that are the same only for the same picture."""

    def words(picture: Json) -> Json:
        digest = hashlib.sha256(json.dumps(picture, sort_keys=True).encode()).hexdigest()
        return text_part(f"[picture {digest[:16]}]")

    parts = [part if part["type"] == "text" else words(part) for part in message["content"]]
    thinking = {"reasoning_content": message["reasoning"]} if message.get("reasoning") else {}
    return thinking | message | {"content": parts}
