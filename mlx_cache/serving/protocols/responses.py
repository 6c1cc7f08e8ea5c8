"""OpenAI's Responses API. No response is kept, so ``store`` means nothing here."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from mlx_cache.chats import responses
from mlx_cache.chats.chat import Chat, Json, field, unsupported
from mlx_cache.serving.protocols.base import Events
from mlx_cache.serving.protocols.blocks import Block, BlockProtocol

_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p")
# By an item's type: how its events are named, and the field that holds its text.
_TEXTS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class Responses(BlockProtocol):
    unsupported_fields = (
        "previous_response_id",
        "conversation",
        "prompt",
        "background",
        "top_logprobs",
    )

    def __init__(self, route: str, body: Json) -> None:
        many_calls = field(body, "parallel_tool_calls", bool, True)
        super().__init__(route, body, many_calls=many_calls)
        text_format = field(field(body, "text", dict, {}), "format", dict, {})
        if (kind := field(text_format, "type", str, "text")) != "text":
            raise unsupported(f"text.format {kind!r}")
        if (chosen := body.get("tool_choice") or "auto") not in ("auto", "none"):
            raise unsupported(f"tool_choice {chosen!r}")
        chat = responses.read_chat(body)
        self.job.chat = Chat(chat.messages, [] if chosen == "none" else chat.tools)
        if effort := field(field(body, "reasoning", dict, {}), "effort", str, None):
            self.set_thinking(effort != "none")
        if (limit := field(body, "max_output_tokens", int, None)) is not None:
            self.request["max_tokens"] = limit
        self._tools = {tool.full_name: tool for tool in responses.read_tools(body)}
        self._encodes_thinking = "reasoning.encrypted_content" in field(body, "include", list, [])
        self._id, self._sequence = uuid.uuid4().hex, itertools.count()
        self.result = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": field(body, "model", str, ""),
            "output": [],
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": many_calls,
            "tool_choice": chosen,
            "tools": body.get("tools") or [],
            **{name: body.get(name) for name in _ECHOED},
        }

    @staticmethod
    def error(status: int, message: str) -> Json:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}

    def begin(self) -> Events:
        return [self._event(kind, response=self.result) for kind in ("created", "in_progress")]

    def keep_alive(self, comment: str) -> Events:
        """An event, since a comment does not reset every client's timer."""
        return [self._event("in_progress", response=self.result)]

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        empty = item if block.kind == "call" else item | {"content": []}
        yield self._event("output_item.added", output_index=block.index, item=empty)
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=item["content"][0])

    def grew(self, block: Block, text: str) -> Events:
        if block.kind == "call":  # it comes whole
            item = self._item(block)
            text = item[_TEXTS[item["type"]][1]]
        return [self._text_event(block, "delta", delta=text)]

    def closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        holder, name = item.get("content", [item])[0], _TEXTS[item["type"]][1]
        yield self._text_event(block, "done", **{name: holder[name]})
        if block.kind != "call":
            yield self._event("content_part.done", **self._place(block), part=holder)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def finished(self) -> Events:
        reuse, reply_tokens = self.reuse, self.job.reply_tokens
        self.result = self.result | {
            "status": "incomplete" if self.is_cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self.is_cut_short else None,
            "output": list(map(self._item, self.blocks)),
            "usage": {
                "input_tokens": reuse.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": reuse.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": reply_tokens,
                "output_tokens_details": {"reasoning_tokens": self.thinking_tokens},
                "total_tokens": reuse.prompt_tokens + reply_tokens,
            },
            "cache": self.job.report,
        }
        return [self._event(self.result["status"], response=self.result)]

    def fail(self, status: int, message: str) -> Events:
        error = {"code": "server_error" if status >= 500 else "invalid_prompt", "message": message}
        return [self._event("failed", response=self.result | {"status": "failed", "error": error})]

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        tool = self._tools.get(block.name)
        return "custom_tool_call" if tool and tool.declared["type"] == "custom" else "function_call"

    def _item(self, block: Block) -> Json:
        kind, text = self._type(block), block.text
        item = {"id": self._place(block)["item_id"], "type": kind, "status": "completed"}
        if kind == "message":
            is_cut_short = self.is_cut_short and block is self.blocks[-1]
            item |= {"role": "assistant"} | ({"status": "incomplete"} if is_cut_short else {})
            return item | {"content": [{"type": "output_text", "text": text, "annotations": []}]}
        if kind == "reasoning":
            item |= {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
            encoded = responses.encode_thinking(text) if self._encodes_thinking else None
            return item | {"encrypted_content": encoded}
        item |= {"call_id": block.call_id, "name": block.name}
        if (tool := self._tools.get(block.name)) and tool.namespace:
            item |= {"namespace": tool.namespace, "name": tool.declared["name"]}
        if kind == "function_call":
            return item | {"arguments": text}
        arguments = json.loads(text or '""')
        given = arguments.get("input") if isinstance(arguments, dict) else arguments
        return item | {"input": given if isinstance(given, str) else text}

    def _place(self, block: Block) -> Json:
        prefix = {"text": "msg", "thinking": "rs", "call": "fc"}[block.kind]
        place = {"item_id": f"{prefix}_{self._id}{block.index}", "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: Block, stage: str, **fields: Any) -> Json:
        fields |= {"logprobs": []} if block.kind == "text" else {}
        name = _TEXTS[self._type(block)][0]
        return self._event(f"{name}.{stage}", **self._place(block), **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}
