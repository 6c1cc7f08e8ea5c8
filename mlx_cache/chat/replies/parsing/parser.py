"""From a reply's tokens to its events: the text, stop words, logprobs and the reason it ends."""

import bisect
import functools
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from mlx_cache.chat.dialect import dialect_of
from mlx_cache.chat.formats import TAG
from mlx_cache.chat.replies.events import End, Event, Logprob, Text, Thinking, ToolCall, joined
from mlx_cache.chat.replies.grammars.vocabulary import bytes_of
from mlx_cache.chat.replies.parsing.calls import Calls
from mlx_cache.chat.replies.parsing.channels import ChannelReader
from mlx_cache.chat.replies.parsing.offered import Enforced, OfferedTools
from mlx_cache.chat.replies.parsing.sections import SectionReader
from mlx_cache.chat.replies.parsing.source import Reading, Source
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.engine.jobs import Token
from mlx_cache.tokens import encode_as_is

_LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity


class StopWords:
    """Cuts a reply's text at the first stop word, and holds back what may be the start of one."""

    def __init__(self, words: Iterable[str]) -> None:
        self._words, self._held = sorted(words), ""
        self.found: str | None = None

    def passed(self, text: str) -> str:
        """Return the text that is now known to come before any stop word."""
        if self.found is not None:
            return ""
        text, self._held = self._held + text, ""
        ends = [(at + len(word), at, word) for word in self._words if (at := text.find(word)) >= 0]
        if ends:
            _, start, self.found = min(ends)
            return text[:start]
        start = next((at for at in range(len(text)) if self._begins_a_word(text[at:])), len(text))
        self._held = text[start:]
        return text[:start]

    def release(self) -> str:
        """Give up the text that is held back."""
        text, self._held = self._held, ""
        return text

    def _begins_a_word(self, text: str) -> bool:
        at = bisect.bisect(self._words, text)
        return at < len(self._words) and self._words[at].startswith(text)


class ReplyParser:
    """Turns the tokens of one reply into events. A stop word is looked for in the text that the
    user sees, unless it holds one of the model's own markers. The reply to a plain text is all
    text, markers included."""

    def __init__(
        self,
        tokenizer: Any,
        turn: Turn,
        *,
        begins_thinking: bool,
        is_clipped: bool,
        enforced: Enforced | None = None,
        begun: str = "",
    ) -> None:
        """``is_clipped`` says that the context length leaves less than the turn's limit.
        ``begun`` is text that the reply goes on from, and gives rise to no event."""
        self._tokenizer, self._turn, self._is_clipped = tokenizer, turn, is_clipped
        self._dialect = dialect = dialect_of(tokenizer)
        self._detokenizer = tokenizer.detokenizer
        self._source = Source(dialect.closing if turn.chat else "")
        self._is_exact = turn.output_format is not None and turn.output_format.kind != "json"
        # A detokenizer drops the space that begins its text.
        if turn.chat is None or self._is_exact or begun:
            for token in self._anchor:
                self._detokenizer.add_token(token)
            _ = self._detokenizer.last_segment
        self._found: list[Event] = []  # by the reader, since the last token
        offered = OfferedTools(turn, enforced or {})
        self._calls = Calls(self._source, self._found.append, offered, turn.max_calls)
        self._reader = self._read(begins_thinking)
        markers = [dialect.thinking.start, dialect.thinking.end] if dialect.thinking else []
        for form in dialect.call_formats(has_tools=bool(offered.schemas)):
            markers += [form.marker, *TAG.findall(form.after_arguments + form.end)[-1:]]
        raw = {word for word in turn.stops if any(m in word for m in filter(None, markers))}
        self._raw_stops, self._stops = StopWords(raw), StopWords(set(turn.stops) - raw)
        self._num_tokens = self._thinking_tokens = self._shown_tokens = 0
        self._has_calls = self.has_ended = False
        if begun:
            self._source.add(begun, is_last=False)
            next(self._reader)
            self._found.clear()

    def feed(self, token: Token) -> list[Event]:
        """Return the events that a token gives rise to. Nothing comes after the ``End``."""
        if self.has_ended:
            return []
        self._num_tokens += 1
        skips = self._turn.skips_special_tokens and self._turn.chat is None
        if token.finish != "stop" and not (skips and self._is_special(token.id)):
            self._detokenizer.add_token(token.id)
        if token.finish:
            self._detokenizer.finalize()
        text = self._raw_stops.passed(self._detokenizer.last_segment)
        is_last = token.finish is not None or self._raw_stops.found is not None
        self._source.is_cut_short = token.finish == "length"
        budget = self._turn.thinking_budget
        self._source.is_over_budget = budget is not None and self._num_tokens > budget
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
            elif token.finish == "length" and not self._calls.are_complete:
                reason = "context" if self._is_clipped else "length"
            counts = self._num_tokens, self._thinking_tokens
            events.append(End(reason, stop_word, self._has_calls, *counts))
            self.has_ended = True
        return events

    def _read(self, begins_thinking: bool) -> Reading[object]:
        source, emit, dialect = self._source, self._found.append, self._dialect
        if self._turn.chat is None:
            return source.until((), lambda text: emit(Text(text)))
        is_typed = self._turn.output_format is not None
        if dialect.channels and self._tokenizer.has_chat_template:
            form = dialect.own_formats[0]
            return ChannelReader(source, emit, self._calls, form, is_typed=is_typed).read()
        reader = SectionReader(source, emit, self._calls, dialect, is_typed=is_typed)
        if self._is_exact:
            return reader.read_exactly(begins_thinking=begins_thinking)
        return reader.read(begins_thinking=begins_thinking)

    def _parse(self, text: str, is_last: bool) -> Iterator[Event]:
        self._source.add(text, is_last=is_last)
        try:
            next(self._reader)
        except StopIteration:
            self.has_ended = True
        found = joined(self._found)
        self._found.clear()
        for event in found:
            if isinstance(event, Text):
                yield from _as_text(self._stops.passed(event.text))
            elif self._stops.found is None:
                self._has_calls |= isinstance(event, ToolCall)
                yield from (*_as_text(self._stops.release()), event)
        self.has_ended |= self._stops.found is not None
        if self.has_ended:
            yield from _as_text(self._stops.release())

    def _is_special(self, token: int) -> bool:
        decode = self._tokenizer.decode
        return bool(decode([token], skip_special_tokens=True) != decode([token]))

    def _logprob(self, token: int, logprob: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        # Some tokenizers drop the space that begins a text, so the token is decoded after another.
        text = str(self._tokenizer.decode([*self._anchor, token])).removeprefix("a")
        raw = bytes_of(token, text, self._tokenizer) or text.encode()
        value = logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
        return Logprob(token, raw.decode(errors="replace"), raw, value, top)

    @functools.cached_property
    def _anchor(self) -> list[int]:
        return encode_as_is("a", self._tokenizer)


def _as_text(text: str) -> list[Event]:
    return [Text(text)] if text else []
