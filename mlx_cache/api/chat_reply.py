"""What a chat in the library is asked with, and what it gives back."""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from mlx_cache.chat.errors import refusal
from mlx_cache.chat.replies.events import (
    CallEnd,
    End,
    Event,
    Logprob,
    Text,
    Thinking,
    ToolCall,
    as_message,
    text_of,
    whole_calls,
)
from mlx_cache.chat.requests.fields import Json
from mlx_cache.chat.requests.reading import CHAT_FIELDS, read_turn
from mlx_cache.checks import plain_integers
from mlx_cache.engine.jobs import Progress, Started
from mlx_cache.errors import InputError
from mlx_cache.reuse.report import Reuse

_OWN_NAMES = {"salt": "cache_salt", "store": "cache_store"}  # as the engine's other methods say
_IGNORED = {"user", "metadata"}
_ONLY_FOR_A_SERVER = {"stream", "stream_options", "adapters", "draft_model", "num_draft_tokens"}
_KEYWORDS = (CHAT_FIELDS | _IGNORED | _OWN_NAMES.keys()) - _ONLY_FOR_A_SERVER


@dataclass(frozen=True)
class ChatReply:
    """A whole reply. Append its ``message`` to the chat, so that the next turn hits the cache."""

    text: str
    thinking: str
    tool_calls: list[ToolCall]
    finish_reason: Literal["stop", "length", "tool_calls"]
    num_tokens: int
    reuse: Reuse
    message: Json = field(repr=False)
    logprobs: list[Logprob] = field(repr=False)
    _format: type[BaseModel] | bool = field(repr=False)  # True for a format that is no class
    _begun: str = field(repr=False)  # the text that this reply has continued

    @functools.cached_property
    def parsed(self) -> Any:
        """Return the text as an instance of ``response_format``'s class, or else as plain JSON.
        It is None without a JSON format, and for a reply that was cut short or calls tools."""
        if self._format is False or self.finish_reason != "stop":
            return None
        read = json.loads if self._format is True else self._format.model_validate_json
        return read(self._begun + self.text)


@dataclass(frozen=True)
class ChatChunk:
    """What a streamed reply has added. The last chunk has the whole ``reply``."""

    text: str
    thinking: str
    tool_calls: list[ToolCall]  # those that have just ended
    reply: ChatReply | None


class ChatCall:
    """One call of a chat method: the turn that it asks for, and the reply so far."""

    def __init__(self, messages: Sequence[Any], fields: dict[str, Any]) -> None:
        if unknown := sorted(fields.keys() - _KEYWORDS):
            raise TypeError(f"a chat got an unexpected keyword argument {unknown[0]!r}")
        given = {name: value for name, value in fields.items() if value is not None}
        for ours, theirs in _OWN_NAMES.items():
            if {ours, theirs} <= given.keys():
                raise InputError(f"give {ours} or {theirs}, and not both")
        body = {_OWN_NAMES.get(name, name): value for name, value in plain_integers(given).items()}
        wanted = body.get("response_format")
        model = wanted if isinstance(wanted, type) and issubclass(wanted, BaseModel) else None
        if model:
            body["response_format"] = {"type": "json_schema", "schema": model.model_json_schema()}
        self.turn = read_turn(_as_json(body | {"messages": messages}), "chat")
        if self.turn.num_samples > 1:
            raise refusal("n", "must be 1: make several calls at once, which share their prefill")
        output = self.turn.output_format
        self._format = model or (output is not None and output.kind == "json")
        self._events: list[Event] = []
        self._reuse, self._num_calls = Reuse(0), 0

    def chunk(self, outputs: Iterable[Event | Started | Progress]) -> ChatChunk | None:
        """Add to the reply, and return what is new in it, if anything is."""
        start = len(self._events)
        for output in outputs:
            if isinstance(output, Started):
                self._reuse = output.reuse
            elif not isinstance(output, Progress):
                self._events.append(output)
        new = self._events[start:]
        num_ended = sum(isinstance(event, CallEnd) for event in new)
        calls = whole_calls(self._events)[self._num_calls :][:num_ended] if num_ended else []
        self._num_calls += num_ended
        reply = self._reply(new[-1]) if new and isinstance(new[-1], End) else None
        parts = text_of(new, Text), text_of(new, Thinking), calls, reply
        return ChatChunk(*parts) if any(parts) else None

    def _reply(self, end: End) -> ChatReply:
        events, begun = self._events, self.turn.begun
        return ChatReply(
            text=text_of(events, Text),
            thinking=text_of(events, Thinking),
            tool_calls=whole_calls(events),
            finish_reason=end.finish_reason,
            num_tokens=end.num_tokens,
            reuse=replace(self._reuse, drafted_tokens=end.drafted_tokens),
            message={k: v or None for k, v in as_message(events).items() if v or k == "content"},
            logprobs=[event for event in events if isinstance(event, Logprob)],
            _format=self._format,
            _begun=begun.text if begun else "",
        )


def _as_json(body: Json) -> Json:
    """Copy a body as a client would send it, so that the caller may go on to change its own."""
    try:
        return dict(json.loads(json.dumps(body, default=to_jsonable_python)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a chat must hold only values that JSON has: {error}") from None
