"""OpenAI's chat completions and text completions."""

import functools
import itertools
import platform
import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import mlx.core as mx

from mlx_cache.chat.replies.events import (
    Arguments,
    CallEnd,
    End,
    Event,
    Logprob,
    Text,
    Thinking,
    text_of,
    whole_calls,
)
from mlx_cache.chat.requests.chat import Json, tool_call
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.engine.jobs import Progress
from mlx_cache.server.model_names import DEFAULT
from mlx_cache.server.protocols.base import Protocol, WireEvents, logprob_entry
from mlx_cache.tokens import Tokens


@dataclass
class _Unsent:
    """What one choice has said since its last chunk. Without a stream, that is all of it."""

    events: list[Event] = field(default_factory=list)
    is_first: bool = True
    num_calls: int = 0  # that have been sent
    text_offset: int = 0

    @property
    def logprobs(self) -> list[Logprob]:
        return [event for event in self.events if isinstance(event, Logprob)]


class _Completions(Protocol):
    def __init__(self, turn: Turn, body: Json) -> None:
        super().__init__(turn, body)
        is_chat = turn.chat is not None
        self._ends_with_usage = (body.get("stream_options") or {}).get("include_usage")
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4()}",
            "system_fingerprint": _fingerprint(),
            "object": "chat.completion" + ".chunk" * turn.is_streamed
            if is_chat
            else "text_completion",
            "model": DEFAULT if turn.model.name is None else turn.model.name,
            "created": int(time.time()),
        }
        self._unsent: defaultdict[int, _Unsent] = defaultdict(_Unsent)
        self._ends: dict[int, End] = {}

    @abstractmethod
    def _content(self, index: int, unsent: _Unsent) -> Json:
        """Return the fields of a choice that hold what it has said."""

    def keep_alive(self, progress: Progress | None) -> WireEvents:
        return [": keepalive" + (f" {progress.done}/{progress.total}" if progress else "")]

    def add(self, index: int, event: Event) -> WireEvents:
        self._unsent[index].events.append(event)
        if isinstance(event, End):
            self._ends[index] = event
        if not self.turn.is_streamed or isinstance(event, Logprob | CallEnd):
            return ()
        chunk = self._head | {"choices": [self._choice(index)]}
        is_last = len(self._ends) == self.turn.num_samples * max(1, len(self.turn.texts))
        return [chunk | {"cache": self.report} if is_last and not self._ends_with_usage else chunk]

    def end(self) -> WireEvents:
        reply_tokens = sum(end.num_tokens for end in self._ends.values())
        usage: Json = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": reply_tokens,
            "total_tokens": self.prompt_tokens + reply_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
        if counts := self._ends[0].prediction_tokens:
            names = "accepted_prediction_tokens", "rejected_prediction_tokens"
            usage["completion_tokens_details"] = dict(zip(names, counts, strict=True))
        choices = [] if self.turn.is_streamed else list(map(self._choice, sorted(self._ends)))
        self.result = self._head | {"choices": choices, "usage": usage, "cache": self.report}
        return [*([self.result] if self._ends_with_usage else []), "data: [DONE]"]

    def _choice(self, index: int) -> Json:
        unsent, end = self._unsent[index], self._ends.get(index)
        reason = end.finish_reason if end else None
        choice = {"index": index, "finish_reason": reason} | self._content(index, unsent)
        unsent.events, unsent.is_first = [], False
        return choice


class ChatCompletions(_Completions):
    name = "chat"

    def _content(self, index: int, unsent: _Unsent) -> Json:
        is_streamed = self.turn.is_streamed
        said: Json = {"role": "assistant"} if unsent.is_first else {}
        if (text := text_of(unsent.events, Text)) or not is_streamed:
            said["content"] = text or None
        if thinking := text_of(unsent.events, Thinking):
            said["reasoning"] = thinking
        if is_streamed and (more := text_of(unsent.events, Arguments)):
            said["tool_calls"] = [{"index": unsent.num_calls - 1, "function": {"arguments": more}}]
        for call in whole_calls(unsent.events):
            place = {"index": unsent.num_calls} if is_streamed else {}
            said.setdefault("tool_calls", []).append(
                tool_call(call.id, call.name, call.arguments) | place
            )
            unsent.num_calls += 1
        content = {"delta" if is_streamed else "message": said}
        if self.turn.sampling.top_logprobs is not None:
            content["logprobs"] = {"content": list(map(logprob_entry, unsent.logprobs))}
        return content


class TextCompletions(_Completions):
    name = "text"

    def __init__(self, turn: Turn, body: Json) -> None:
        super().__init__(turn, body)
        self._echoes = bool(body.get("echo"))
        self._prompts: list[str] = []  # as text

    def on_prompt(self, tokens: Tokens, tokenizer: Any) -> None:
        super().on_prompt(tokens, tokenizer)
        given = self.turn.texts[len(self._prompts)]
        is_shown = self._echoes or self.turn.sampling.top_logprobs is not None
        self._prompts.append(given if isinstance(given, str) else "")
        if is_shown and not isinstance(given, str):
            self._prompts[-1] = tokenizer.decode(given)

    def _content(self, index: int, unsent: _Unsent) -> Json:
        prompt = self._prompts[index // self.turn.num_samples]
        content: Json = {
            "text": prompt * (self._echoes and unsent.is_first) + text_of(unsent.events, Text)
        }
        if self.turn.sampling.top_logprobs is not None:
            found = unsent.logprobs
            lengths = (len(each.text) for each in found)
            *offsets, unsent.text_offset = itertools.accumulate(lengths, initial=unsent.text_offset)
            content["logprobs"] = {
                "tokens": [each.text for each in found],
                "token_logprobs": [each.logprob for each in found],
                "top_logprobs": [{t.text: t.logprob for t in (*each.top, each)} for each in found],
                "text_offset": [len(prompt) + offset for offset in offsets],
                "content": list(map(logprob_entry, found)),  # as mlx-lm gives them
            }
        return content


@functools.cache
def _fingerprint() -> str:
    versions = map(metadata.version, ("mlx-lm", "mlx"))
    return "-".join([*versions, platform.platform(), str(mx.device_info()["architecture"])])
