"""Turning a reply's tokens into text, thinking and tool calls."""

import functools
import json
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from mlx_lm.generate import TextStateMachine, make_text_state_machine
from mlx_lm.tool_parsers import json_tools
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mlx_cache.chats.plain_tools import CALL_END, CALL_START
from mlx_cache.chats.template import ChatTemplate
from mlx_cache.scheduling.jobs import Token
from mlx_cache.serving.events import End, Event, Logprob, Text, Thinking, ToolCall
from mlx_cache.serving.turn import Turn

_LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity


class StopWords:
    """It holds back text that may be the start of one."""

    def __init__(self, words: Iterable[str]) -> None:
        edges = [(word, word) for word in words]
        self._state = TextStateMachine({"": edges, **{w: [] for w, _ in edges}}).make_state("")
        self.found: str | None = None

    def passed(self, text: str) -> str:
        """The text before the first stop word."""
        if self.found is not None:
            return ""
        self._state, pieces = TextStateMachine.split(self._state, text)
        self.found = pieces[1][0] if len(pieces) > 1 else None
        return str(pieces[0][1])

    def release(self) -> str:
        """Give up the text that is held back."""
        self._state, text, _ = TextStateMachine.flush(self._state)
        return str(text) if self.found is None else ""


class _WithPlainCalls:
    """A tokenizer whose model has been asked for calls in the form of ``plain_tools``."""

    has_tool_calling, tool_call_start, tool_call_end = True, CALL_START, CALL_END
    tool_parser = staticmethod(json_tools.parse_tool_call)

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


class ReplyParser:
    """For one reply. A stop word is looked for in the text that the user sees, unless it holds one
    of the model's own markers. The reply to a plain text is all text, markers included."""

    def __init__(self, tokenizer: Any, turn: Turn, *, begins_thinking: bool, is_clipped: bool):
        """``is_clipped`` says that the context length leaves less than the turn's limit."""
        if turn.chat and turn.chat.callable_tools and ChatTemplate(tokenizer).describes_tools:
            tokenizer = _WithPlainCalls(tokenizer)
        self._tokenizer, self._turn, self._is_clipped = tokenizer, turn, is_clipped
        self._detokenizer = tokenizer.detokenizer
        machine, self._state = TextStateMachine(), "normal"
        if turn.chat is not None:
            machine = make_text_state_machine(tokenizer)
            if tokenizer.has_chat_template:
                self._state = "reasoning" if begins_thinking else "normal"
                self._state = tokenizer.response_initial_state or self._state
        self._markers = machine.make_state(self._state)
        names = ("think_start", "think_end", "tool_call_start", "tool_call_end")
        markers = [marker for name in names if (marker := getattr(tokenizer, name))]
        raw = {word for word in turn.stops if any(marker in word for marker in markers)}
        self._raw_stops, self._stops = StopWords(raw), StopWords(set(turn.stops) - raw)
        self._call = ""  # the text of the tool call that is being written
        self._num_calls = self._num_tokens = self._thinking_tokens = self._shown_tokens = 0
        self.has_ended = False

    def feed(self, token: Token) -> list[Event]:
        """Nothing comes after the ``End``."""
        if self.has_ended:
            return []
        self._num_tokens += 1
        if token.finish != "stop":
            self._detokenizer.add_token(token.id)
        if token.finish:
            self._detokenizer.finalize()
        text = self._raw_stops.passed(self._detokenizer.last_segment)
        is_last = token.finish is not None or self._raw_stops.found is not None
        events = list(self._parse(text + self._raw_stops.release() if is_last else text, is_last))
        if any(isinstance(event, Thinking) for event in events):
            self._thinking_tokens += self._num_tokens - self._shown_tokens
        self._shown_tokens = self._num_tokens if events else self._shown_tokens
        stop_word = self._stops.found or self._raw_stops.found
        is_shown = token.finish != "stop" and (events or stop_word is None)
        if self._turn.sampling.top_logprobs is not None and is_shown:
            top = tuple(self._logprob(*pair) for pair in token.top_logprobs)
            events.insert(0, self._logprob(token.id, token.logprob, top))
        if is_last or self.has_ended:
            reason: Literal["end", "stop_word", "length", "context"] = "end"
            if stop_word is not None:
                reason = "stop_word"
            elif token.finish == "length":
                reason = "context" if self._is_clipped else "length"
            counts = self._num_tokens, self._thinking_tokens
            events.append(End(reason, stop_word, self._num_calls > 0, *counts))
            self.has_ended = True
        return events

    def _parse(self, text: str, is_last: bool) -> Iterator[Event]:
        self._markers, pieces = TextStateMachine.split(self._markers, text)
        if is_last:
            self._markers, rest, state = TextStateMachine.flush(self._markers)
            pieces.append((state, rest))
        for state, piece in pieces:
            if state != self._state:
                yield from self._leave_state(is_whole=True)
                self._state = state
                self.has_ended |= state == "tool" and 0 < self._num_calls == self._turn.max_calls
            if self.has_ended:
                return
            if state == "tool":
                self._call += piece
            elif state == "reasoning" and piece:
                yield Thinking(piece)
            elif state == "normal":
                yield from self._text(self._stops.passed(piece))
        if is_last:
            yield from self._leave_state(is_whole=False)

    def _text(self, text: str) -> Iterator[Event]:
        self.has_ended |= self._stops.found is not None
        if text:
            yield Text(text)

    def _leave_state(self, *, is_whole: bool) -> Iterator[Event]:
        written, self._call = self._call, ""
        if calls := self._read_calls(written) if written and self._turn.max_calls != 0 else []:
            calls = calls[: self._turn.max_calls]
            self._num_calls += len(calls)
            yield from calls
        elif written:  # what is no call is given as the model wrote it
            start, end = self._tokenizer.tool_call_start, self._tokenizer.tool_call_end
            yield from self._text(self._stops.passed(f"{start}{written}{end if is_whole else ''}"))
        yield from self._text(self._stops.release())

    def _read_calls(self, written: str) -> list[ToolCall]:
        tools = self._turn.chat and self._turn.chat.callable_tools
        try:
            parsed = self._tokenizer.tool_parser(written, tools or None)
            calls = [
                ToolCall(
                    call.get("id") or str(uuid.uuid4()),
                    call["name"],
                    json.dumps(call.get("arguments", {}), ensure_ascii=False),
                )
                for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
        except Exception:  # each of mlx-lm's parsers fails in its own way
            return []
        return calls if all(isinstance(call.name, str) for call in calls) else []

    def _logprob(self, token: int, logprob: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        raw = self._bytes_of(token)
        value = logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
        return Logprob(token, raw.decode(errors="replace"), raw, value, top)

    def _bytes_of(self, token: int) -> bytes:
        tokenizer = self._tokenizer
        # Some tokenizers drop the space that begins a text, so the token is decoded after another.
        text = str(tokenizer.decode([*self._anchor, token])).removeprefix("a")
        if "\ufffd" not in text:
            return text.encode()
        piece = tokenizer.convert_ids_to_tokens(token) or ""  # it is a part of a character
        if re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        table = _byte_of_character()
        return bytes(map(table.__getitem__, piece)) if set(piece) <= table.keys() else text.encode()

    @functools.cached_property
    def _anchor(self) -> list[int]:
        return list(self._tokenizer.encode("a", add_special_tokens=False))


@functools.cache
def _byte_of_character() -> dict[str, int]:
    """Of a byte-level vocabulary."""
    return {character: byte for byte, character in bytes_to_unicode().items()}
