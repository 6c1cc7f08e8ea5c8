"""What Messages and Responses share: a reply as a series of thinking, text and tool call blocks."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from mlx_lm.generate import TextStateMachine

from mlx_cache.chats.chat import Json
from mlx_cache.engine.reuse import Reuse
from mlx_cache.serving.protocols.base import Events, Protocol, StopReply

Kind = Literal["thinking", "text", "call"]

# Neither protocol has all of these, but a client may add them as it would for mlx-lm.
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "repetition_penalty")


@dataclass
class Block:
    index: int
    kind: Kind
    text: str = ""  # for a call, its arguments
    call_id: str = ""
    name: str = ""


class BlockProtocol(Protocol):
    def __init__(
        self, route: str, body: Json, *, stops: Sequence[str] = (), many_calls: bool = True
    ) -> None:
        super().__init__(route, body)
        given = {
            k: body[k] for k in (*_SAMPLING, "chat_template_kwargs") if body.get(k) is not None
        }
        self.request = given | {"stream": True}
        self.blocks: list[Block] = []
        self.is_cut_short = False  # by the limit on tokens
        self.stop_sequence: str | None = None
        self.thinking_tokens = 0
        self._many_calls, self._is_open, self._counted_tokens = many_calls, False, 0
        self._held: tuple[Kind, str] = ("text", "")  # white space that may only precede a call
        # mlx-lm matches a stop by its tokens, and so misses one that is tokenized another way.
        transitions = {"": [(stop, stop) for stop in stops], **dict.fromkeys(stops, ())}
        self._stops = TextStateMachine(transitions).make_state("")

    @property
    def reuse(self) -> Reuse:
        return self.job.request.reuse if self.job.request else Reuse(0)

    @abstractmethod
    def opened(self, block: Block) -> Events: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> Events: ...

    @abstractmethod
    def closed(self, block: Block) -> Events: ...

    @abstractmethod
    def finished(self) -> Events: ...

    def set_thinking(self, is_on: bool) -> None:
        settings = self.request.get("chat_template_kwargs", {})
        self.request["chat_template_kwargs"] = {"enable_thinking": is_on} | settings

    def add(self, output: Json) -> Events:
        (choice,) = output["choices"]
        delta, self.is_cut_short = choice["delta"], choice["finish_reason"] == "length"
        if thinking := delta.get("reasoning"):
            self.thinking_tokens += self.job.reply_tokens - self._counted_tokens
            yield from self._write("thinking", thinking)
        self._counted_tokens = self.job.reply_tokens
        self._stops, pieces = TextStateMachine.split(self._stops, delta.get("content", ""))
        yield from self._write("text", pieces[0][1])
        if len(pieces) > 1:
            self.stop_sequence, self.is_cut_short = pieces[1][0], False
            raise StopReply
        for call in delta.get("tool_calls", ()):
            if self._many_calls or not self.has_calls:
                yield from self._flush_text()
                yield from self._open("call", call_id=call["id"], name=call["function"]["name"])
                yield from self._grow(call["function"]["arguments"])
                yield from self._close()

    def end(self) -> Iterator[Json | str]:
        if self.stop_sequence is None:
            yield from self._flush_text()
        kind, space = self._held
        if space and kind == "text" and not self.has_calls:
            yield from self._open(kind)
            yield from self._grow(space)
        yield from self._close()
        yield from self.finished()

    @property
    def has_calls(self) -> bool:
        return any(block.kind == "call" for block in self.blocks)

    def _flush_text(self) -> Events:
        """Give up on text that looked like the start of a stop sequence."""
        self._stops, text, _ = TextStateMachine.flush(self._stops)
        return self._write("text", text)

    def _write(self, kind: Kind, text: str) -> Iterator[Json | str]:
        if text and not (self._is_open and self.blocks[-1].kind == kind):
            text = self._held[1] + text if self._held[0] == kind else text
            if text.isspace():
                self._held = kind, text
                return
            yield from self._open(kind)
        if text:
            yield from self._grow(text)

    def _open(self, kind: Kind, **call: str) -> Iterator[Json | str]:
        yield from self._close()
        self.blocks.append(Block(len(self.blocks), kind, **call))
        self._is_open, self._held = True, (kind, "")
        yield from self.opened(self.blocks[-1])

    def _grow(self, text: str) -> Events:
        self.blocks[-1].text += text
        return self.grew(self.blocks[-1], text)

    def _close(self) -> Events:
        was_open, self._is_open = self._is_open, False
        return self.closed(self.blocks[-1]) if was_open else ()
