"""Anthropic's Messages API."""

import json
import uuid
from collections.abc import Iterator

from mlx_cache.chats import anthropic
from mlx_cache.chats.chat import Chat, Json, field, unsupported
from mlx_cache.errors import InputError
from mlx_cache.serving.protocols.base import Events
from mlx_cache.serving.protocols.blocks import Block, BlockProtocol

_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "mlx-cache"  # clients drop a thinking block that has none


class Messages(BlockProtocol):
    unsupported_fields = ("container", "mcp_servers", "output_format", "thread")

    def __init__(self, route: str, body: Json) -> None:
        stops, choice = (
            field(body, "stop_sequences", list, []),
            field(body, "tool_choice", dict, {}),
        )
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise InputError("stop_sequences must be texts that are not empty")
        many_calls = not choice.get("disable_parallel_tool_use")
        super().__init__(route, body, stops=stops, many_calls=many_calls)
        if field(body, "output_config", dict, {}).get("format"):
            raise unsupported("output_config.format")
        if (chosen := field(choice, "type", str, "auto")) not in ("auto", "none"):
            raise unsupported(f"tool_choice {chosen!r}")
        chat = anthropic.read_chat(body)
        self.job.chat = Chat(chat.messages, [] if chosen == "none" else chat.tools)
        if thinking := field(body, "thinking", dict, None):
            self.set_thinking(field(thinking, "type", str) != "disabled")
        if not route.endswith("/count_tokens"):
            if chat.messages and chat.messages[-1]["role"] == "assistant":
                raise unsupported("continuing a final assistant message")
            self.request["max_tokens"] = field(body, "max_tokens", int) or 1
        self._only_warms = body.get("max_tokens") == 0  # mlx-lm's one token is then dropped
        self.result = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": field(body, "model", str, ""),
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    @staticmethod
    def error(status: int, message: str) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def begin(self) -> Events:
        return [{"type": "message_start", "message": self.result | {"usage": self._usage()}}]

    def keep_alive(self, comment: str) -> Events:
        return [{"type": "ping"}]

    def add(self, output: Json) -> Events:
        self.is_cut_short = self._only_warms
        return () if self._only_warms else super().add(output)

    def opened(self, block: Block) -> Events:
        content = _content(block) | ({"signature": ""} if block.kind == "thinking" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: Block, text: str) -> Events:
        kind, name = _DELTAS[block.kind]
        text = json.dumps(_input(block)) if block.kind == "call" else text  # it comes whole
        return [_delta(block, {"type": kind, name: text})]

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "thinking":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def finished(self) -> Events:
        reasons = {
            "stop_sequence": self.stop_sequence,
            "max_tokens": self.is_cut_short,
            "tool_use": self.has_calls,
        }
        reason = next((name for name, holds in reasons.items() if holds), "end_turn")
        stop = {"stop_reason": reason, "stop_sequence": self.stop_sequence}
        figures = {"usage": self._usage(), "cache": self.job.report}
        self.result |= {"content": list(map(_content, self.blocks)), **stop, **figures}
        return [
            {"type": "message_delta", "delta": stop, **figures},
            {"type": "message_stop", "cache": self.job.report},
        ]

    def _usage(self) -> Json:
        """Here the three counts of input add up to the prompt."""
        return {
            "input_tokens": self.reuse.prompt_tokens - self.reuse.cached_tokens,
            "cache_read_input_tokens": self.reuse.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0 if self._only_warms else self.job.reply_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(call: Block) -> Json:
    """Clients take only an object, and a model may write anything."""
    arguments = json.loads(call.text or "{}")
    return arguments if isinstance(arguments, dict) else {"input": arguments}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
