"""What a reply is made of, whichever protocol it leaves by."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from mlx_cache.chat.requests.chat import Json, tool_call


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Thinking:
    text: str


@dataclass(frozen=True)
class ToolCall:
    """A call begins. Any ``Arguments`` and then a ``CallEnd`` follow, before any other text."""

    id: str
    name: str
    arguments: str  # JSON: all of it, or the start of an object


@dataclass(frozen=True)
class Arguments:
    """More of the open call's JSON. No piece ends inside an escape sequence."""

    text: str


@dataclass(frozen=True)
class CallEnd:
    is_whole: bool  # if not, its JSON is unfinished


@dataclass(frozen=True)
class Logprob:
    """The log-probability of one token. It comes before the events that the token gives rise to."""

    id: int
    text: str
    bytes: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens in its place


@dataclass(frozen=True)
class End:
    # "context" is a cut by the context length, and "length" one by the request's own limit.
    reason: Literal["end", "stop_word", "length", "context"]
    stop_word: str | None
    has_calls: bool
    num_tokens: int
    thinking_tokens: int
    drafted_tokens: int = 0
    # How many tokens of the request's prediction the reply has followed, and how many not.
    prediction_tokens: tuple[int, int] | None = None

    @property
    def is_cut_short(self) -> bool:
        return self.reason in ("length", "context")

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"]:
        """Name the reason as chat completions do."""
        return "length" if self.is_cut_short else "tool_calls" if self.has_calls else "stop"


Event = Text | Thinking | ToolCall | Arguments | CallEnd | Logprob | End


def joined(events: Iterable[Event]) -> list[Event]:
    """Return the events with each run of pieces as one event, and a call's arguments in the call
    that they follow."""
    found: list[Event] = []
    for kind, run in itertools.groupby(events, type):
        if kind not in (Text, Thinking, Arguments):
            found += run
            continue
        text = "".join(each.text for each in run if isinstance(each, Text | Thinking | Arguments))
        if kind is Arguments and found and isinstance(call := found[-1], ToolCall):
            found[-1] = replace(call, arguments=call.arguments + text)
        else:
            found.append(kind(text))
    return found


def whole_calls(events: Iterable[Event]) -> list[ToolCall]:
    """Return each call that begins in the events, with all its arguments."""
    calls = joined(each for each in events if isinstance(each, ToolCall | Arguments))
    return [call for call in calls if isinstance(call, ToolCall)]


def text_of(events: Iterable[Event], kind: type[Text | Thinking | Arguments]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))


def as_message(events: list[Event]) -> Json:
    """Return a reply as the assistant's message of chat completions."""
    return {
        "role": "assistant",
        "content": text_of(events, Text),
        "reasoning": text_of(events, Thinking),
        "tool_calls": [tool_call(c.id, c.name, c.arguments) for c in whole_calls(events)],
    }
