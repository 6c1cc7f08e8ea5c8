"""What a reply is made of, whichever protocol it leaves by."""

from dataclasses import dataclass
from typing import Literal

from mlx_cache.chats.chat import Json, tool_call


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Thinking:
    text: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Logprob:
    """Of one token. It comes before the events that the token gives rise to."""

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

    @property
    def is_cut_short(self) -> bool:
        return self.reason in ("length", "context")


Event = Text | Thinking | ToolCall | Logprob | End


def as_message(events: list[Event]) -> Json:
    calls = [each for each in events if isinstance(each, ToolCall)]
    return {
        "role": "assistant",
        "content": "".join(each.text for each in events if isinstance(each, Text)),
        "reasoning": "".join(each.text for each in events if isinstance(each, Thinking)),
        "tool_calls": [tool_call(call.id, call.name, call.arguments) for call in calls],
    }
