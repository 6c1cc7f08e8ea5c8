"""What Messages and Responses share: a reply as a series of thinking, text and tool call blocks."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from mlx_cache.chat.replies.events import (
    Arguments,
    CallEnd,
    End,
    Event,
    Logprob,
    Text,
    Thinking,
    ToolCall,
)
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.server.protocols.base import Protocol, WireEvents

Kind = Literal["thinking", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    pieces: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    is_whole: bool = True  # if not, it is a call whose JSON is unfinished
    logprobs: list[Logprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Return the block's text, which for a call is its arguments."""
        return "".join(self.pieces)


class BlockProtocol(Protocol):
    ending: End | None = None

    def __init__(self, turn: Turn, body: Json) -> None:
        super().__init__(turn, body)
        self.blocks: list[Block] = []
        self._is_open = False
        self._held: tuple[Kind, str] = ("text", "")  # white space that may only precede a call
        self._logprobs: list[Logprob] = []  # of the tokens since a block last grew

    @abstractmethod
    def opened(self, block: Block) -> WireEvents: ...

    @abstractmethod
    def grew(self, block: Block, text: str, logprobs: list[Logprob]) -> WireEvents: ...

    @abstractmethod
    def closed(self, block: Block) -> WireEvents: ...

    def add(self, index: int, event: Event) -> WireEvents:
        match event:
            case Logprob():
                self._logprobs.append(event)
            case Text() | Thinking():
                yield from self._write(
                    "text" if isinstance(event, Text) else "thinking", event.text
                )
            case ToolCall():
                yield from self._open("call", call_id=event.id, name=event.name)
                yield from self._grow(event.arguments)
            case Arguments():
                yield from self._grow(event.text)
            case CallEnd():
                self.blocks[-1].is_whole = event.is_whole
                yield from self._close()
            case End():
                self.ending, (kind, space) = event, self._held
                if space and kind == "text" and not event.has_calls:
                    yield from self._open(kind)
                    yield from self._grow(space)
                yield from self._close()

    def _write(self, kind: Kind, text: str) -> Iterator[Json | str]:
        if not (self._is_open and self.blocks[-1].kind == kind):
            text = self._held[1] + text if self._held[0] == kind else text
            if text.isspace():
                self._held = kind, text
                return
            yield from self._open(kind)
        yield from self._grow(text)

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Json | str]:
        yield from self._close()
        self.blocks.append(Block(len(self.blocks), kind, call_id=call_id, name=name))
        self._is_open, self._held = True, (kind, "")
        yield from self.opened(self.blocks[-1])

    def _grow(self, text: str) -> WireEvents:
        block, logprobs, self._logprobs = self.blocks[-1], self._logprobs, []
        block.pieces.append(text)
        block.logprobs += logprobs
        return self.grew(block, text, logprobs)

    def _close(self) -> WireEvents:
        was_open, self._is_open = self._is_open, False
        return self.closed(self.blocks[-1]) if was_open else ()
