"""OpenAI's Responses API. A response is kept for a while, for later requests to refer to."""

import itertools
import json
import re
import time
import uuid
from collections.abc import Iterator
from typing import Any

from mlx_cache.chat.replies.events import Logprob
from mlx_cache.chat.requests import responses
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.engine.jobs import Progress
from mlx_cache.server.errors import HttpError
from mlx_cache.server.protocols.base import WireEvents, logprob_entry
from mlx_cache.server.protocols.blocks import Block, BlockProtocol
from mlx_cache.server.recent_items import RecentItems

_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "previous_response_id", "temperature"),
    *("text", "top_p"),
)
# By an item's type: how its events are named, and the field that holds its text.
_TEXTS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class _FreeText:
    """A custom tool's input. The model writes it as the argument ``input`` of a function."""

    _OPENING = '{"input": "'
    _INSIDE_STRING = re.compile(r'(?:[^"\\]|\\.)*+')

    def __init__(self) -> None:
        self.is_streamed = self._is_over = False

    def more(self, arguments: str) -> str:
        """Return the input in the next piece of the arguments, if they open with it."""
        if not (self.is_streamed or self._is_over):
            self.is_streamed = arguments.startswith(self._OPENING)
            self._is_over, arguments = not self.is_streamed, arguments[len(self._OPENING) :]
        if self._is_over or not (found := self._INSIDE_STRING.match(arguments)):
            return ""
        self._is_over = found.end() < len(arguments)
        return str(json.loads(f'"{found[0]}"'))

    @classmethod
    def of(cls, call: Block) -> str:
        reader = cls()
        text = "".join(map(reader.more, call.pieces))
        if reader.is_streamed or not call.pieces:
            return text
        arguments = json.loads(call.text) if call.is_whole else None
        given = arguments.get("input") if isinstance(arguments, dict) else arguments
        return given if isinstance(given, str) else call.text


class Responses(BlockProtocol):
    name = "responses"
    streams_overflow = True  # Codex looks for it only there

    def __init__(self, turn: Turn, body: Json, recent_items: RecentItems) -> None:
        super().__init__(turn, body)
        body = {k: v for k, v in responses.with_updates(body).items() if v is not None}
        self._tools = {tool.full_name: tool for tool in responses.read_tools(body)}
        self._encodes_thinking = "reasoning.encrypted_content" in body.get("include", ())
        self._recent_items = recent_items if body.get("store", True) and turn.stores else None
        self._given = list(map(json.dumps, responses.all_items(body))) if self._recent_items else []
        self._id, self._sequence = uuid.uuid4().hex, itertools.count()
        self.result = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": turn.model.name or "",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
            "tool_choice": body.get("tool_choice", "auto"),
            "tools": body.get("tools") or [],
            **{name: body.get(name) for name in _ECHOED},
        }
        self._opening = [self._event(k, response=self.result) for k in ("created", "in_progress")]

    def begin(self) -> WireEvents:
        return self._opening

    def keep_alive(self, progress: Progress | None) -> WireEvents:
        """Send an event, since a comment does not reset every client's timer."""
        return [self._event("in_progress", response=self.result)]

    def opened(self, block: Block) -> Iterator[Json]:
        item, self._free_text = self._item(block) | {"status": "in_progress"}, _FreeText()
        empty = item if block.kind == "call" else item | {"content": []}
        yield self._event("output_item.added", output_index=block.index, item=empty)
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=item["content"][0])

    def grew(self, block: Block, text: str, logprobs: list[Logprob]) -> WireEvents:
        if self._type(block) == "custom_tool_call":
            text = self._free_text.more(text)
        return [self._text_event(block, "delta", logprobs, delta=text)] if text else ()

    def closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        if item["type"] == "custom_tool_call" and not self._free_text.is_streamed:
            yield self._text_event(block, "delta", [], delta=item["input"])
        holder, name = item.get("content", [item])[0], _TEXTS[item["type"]][1]
        yield self._text_event(block, "done", block.logprobs, **{name: holder[name]})
        if block.kind != "call":
            yield self._event("content_part.done", **self._place(block), part=holder)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def end(self) -> WireEvents:
        end = self.ending
        assert end is not None
        self.result = self.result | {
            "status": "incomplete" if end.is_cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if end.is_cut_short else None,
            "output": list(map(self._item, self.blocks)),
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": self.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": end.num_tokens,
                "output_tokens_details": {"reasoning_tokens": end.thinking_tokens},
                "total_tokens": self.prompt_tokens + end.num_tokens,
            },
            "cache": self.report,
        }
        if self._recent_items:
            self._recent_items.add(self.result, self._given, self.turn.salt)
        return [self._event(self.result["status"], response=self.result)]

    def fail(self, error: HttpError) -> WireEvents:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        code = "context_length_exceeded" if error.code == "context_length_exceeded" else code
        about = {"code": code, "message": self.error(error)["error"]["message"]}
        return [self._event("failed", response=self.result | {"status": "failed", "error": about})]

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        tool = self._tools.get(block.name)
        return "custom_tool_call" if tool and tool.declared["type"] == "custom" else "function_call"

    def _item(self, block: Block) -> Json:
        kind, text = self._type(block), block.text
        item = {"id": self._place(block)["item_id"], "type": kind, "status": "completed"}
        if kind == "message":
            is_cut_short = self.ending and self.ending.is_cut_short and block is self.blocks[-1]
            item |= {"role": "assistant"} | ({"status": "incomplete"} if is_cut_short else {})
            part: Json = {"type": "output_text", "text": text, "annotations": []}
            if self.turn.sampling.top_logprobs is not None:
                part["logprobs"] = list(map(logprob_entry, block.logprobs))
            return item | {"content": [part]}
        if kind == "reasoning":
            item |= {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
            encoded = responses.encode_thinking(text) if self._encodes_thinking else None
            return item | {"encrypted_content": encoded}
        item |= {"call_id": block.call_id, "name": block.name}
        item |= {} if block.is_whole else {"status": "incomplete"}
        if (tool := self._tools.get(block.name)) and tool.namespace:
            item |= {"namespace": tool.namespace, "name": tool.declared["name"]}
        if kind == "function_call":
            return item | {"arguments": text}
        return item | {"input": _FreeText.of(block)}

    def _place(self, block: Block) -> Json:
        prefix = {"text": "msg", "thinking": "rs", "call": "fc"}[block.kind]
        place = {"item_id": f"{prefix}_{self._id}{block.index}", "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: Block, stage: str, logprobs: list[Logprob], **own: Any) -> Json:
        own |= {"logprobs": list(map(logprob_entry, logprobs))} if block.kind == "text" else {}
        name = _TEXTS[self._type(block)][0]
        return self._event(f"{name}.{stage}", **self._place(block), **own)

    def _event(self, kind: str, **own: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **own}
