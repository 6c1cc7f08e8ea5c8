"""Anthropic's Messages API."""

import json
import re
import uuid
from collections.abc import Iterator

from pydantic_core import from_json

from mlx_cache.chat.replies.events import End, Event, Logprob
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.engine.jobs import Progress
from mlx_cache.server.errors import HttpError
from mlx_cache.server.protocols.base import WireEvents
from mlx_cache.server.protocols.blocks import Block, BlockProtocol

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {
    "stop_word": "stop_sequence",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_SIGNATURE = "mlx-cache"  # clients drop a thinking block that has none


class Messages(BlockProtocol):
    name = "messages"

    def __init__(self, turn: Turn, body: Json) -> None:
        super().__init__(turn, body)
        self._only_warms = body.get("max_tokens") == 0
        self.result = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": turn.model.name or "",
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }
        self._opening = self.result

    @staticmethod
    def error(error: HttpError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def begin(self) -> WireEvents:
        return [{"type": "message_start", "message": self._opening | {"usage": self._usage(0)}}]

    def keep_alive(self, progress: Progress | None) -> WireEvents:
        return [{"type": "ping"}]

    def add(self, index: int, event: Event) -> WireEvents:
        return () if self._only_warms else super().add(index, event)

    def opened(self, block: Block) -> WireEvents:
        content = _content(block) | ({"signature": ""} if block.kind == "thinking" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: Block, text: str, logprobs: list[Logprob]) -> WireEvents:
        kind, name = _DELTAS[block.kind]
        if block.kind == "call" and not block.pieces[0].startswith("{"):  # it comes whole
            text = json.dumps(_input(block))
        elif block.kind == "call":
            text = _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text)
        return [_delta(block, {"type": kind, name: text})]

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "thinking":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> WireEvents:
        end = self.ending or End("length", None, False, 0, 0)
        reason = _STOP_REASONS.get(end.reason, "tool_use" if end.has_calls else "end_turn")
        stop = {"stop_reason": reason, "stop_sequence": end.stop_word}
        figures = {"usage": self._usage(end.num_tokens), "cache": self.report}
        self.result = self.result | {"content": list(map(_content, self.blocks)), **stop, **figures}
        return [
            {"type": "message_delta", "delta": stop, **figures},
            {"type": "message_stop", "cache": self.report},
        ]

    def _usage(self, reply_tokens: int) -> Json:
        """Return the usage, in which the three counts of input add up to the prompt."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    call = {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}
    return call if block.is_whole else call | {"partial_json": block.text}


def _input(call: Block) -> Json:
    """Return a call's arguments as an object, since clients take nothing else. For an unfinished
    call, it has the values that are whole, which is what the SDK makes of the stream."""
    text = call.text or "{}"
    arguments = json.loads(text) if call.is_whole else from_json(text, allow_partial=True)
    return arguments if isinstance(arguments, dict) else {"input": arguments}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
