"""Reading gpt-oss's reply, which is a series of messages that each have a header.

    <|channel|>analysis<|message|>THINKING<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME json<|message|>ARGUMENTS<|call|>

The recipient may also stand before the channel. Other channels hold text for the user.
"""

import functools
import re
from collections.abc import Callable

from mlx_cache.chat.replies.events import Event, Text, Thinking
from mlx_cache.chat.replies.parsing.call import Call, require
from mlx_cache.chat.replies.parsing.calls import Calls
from mlx_cache.chat.replies.parsing.json_arguments import JsonReader
from mlx_cache.chat.replies.parsing.source import Reading, Source

MESSAGE = "<|message|>"
_STARTS = ("<|start|>", "<|channel|>")
_LAST_ENDS = ("<|call|>", "<|return|>")  # not every checkpoint lists both as end tokens
_ENDS = ("<|end|>", *_LAST_ENDS)
_MARKERS = (*_STARTS, "<|constrain|>")
_WORDS = ("assistant", "analysis", "commentary", "final", "json", "code")
_GAP = r"[\s<]"  # between the words of a header
_RECIPIENT = re.compile(r"to=(?:functions\.)?(.+)", re.DOTALL)


class ChannelReader:
    def __init__(
        self, source: Source, emit: Callable[[Event], None], calls: Calls, *, is_typed: bool
    ) -> None:
        self._source, self._emit, self._calls, self._is_typed = source, emit, calls, is_typed
        self._odd_recipients = [f"to=functions.{n}" for n in calls.schemas if re.search(_GAP, n)]

    def read(self) -> Reading[None]:
        source = self._source
        while (yield from source.peek()):
            header = yield from self._header()
            kind: type[Text | Thinking] = Thinking if "analysis" in header else Text
            if recipient := next(filter(None, map(_RECIPIENT.fullmatch, header)), None):
                kind = Text
                read = functools.partial(self._call, recipient[1])
                if not (yield from self._calls.stream(read, MESSAGE)):
                    self._emit(Text(f"{recipient[0]} "))
                if self._calls.are_complete:
                    return
            elif self._is_typed and "final" in header:  # a string of the JSON may hold a marker
                yield from source.until((), lambda text: self._emit(Text(text)))
            if (yield from self._body(kind)) in _LAST_ENDS:
                return

    def _header(self) -> Reading[list[str]]:
        """Read a message's header, and return its words. If no header comes next, what does is
        text."""
        source, start = self._source, self._source.mark()
        yield from source.space()
        if not (yield from source.sees(*_STARTS, "to=")):
            source.rewind(start)
            return []
        words: list[str] = []
        while not (yield from source.take(MESSAGE)):
            mark = source.mark()
            if (yield from source.take(*_MARKERS)) or (yield from source.space()):
                continue
            word = yield from source.take_name(self._odd_recipients, _GAP)
            word = word or (yield from source.span(r"[^\s<]"))
            is_cut = not (yield from source.peek()) and any(w.startswith(word) for w in _WORDS)
            is_recipient = _RECIPIENT.fullmatch(word) and not any(map(_RECIPIENT.fullmatch, words))
            if not (word in _WORDS or is_recipient or is_cut):
                if word and (yield from source.sees(MESSAGE)):
                    continue  # a channel or a type of content that is not known here
                source.rewind(mark)
                break
            words.append(word)
            if is_cut:
                break
        return words

    def _call(self, name: str, call: Call) -> Reading[None]:
        source, call.name = self._source, name
        yield from JsonReader(source, call, _LAST_ENDS[0]).open_object()
        yield from source.space()
        require(not (yield from source.peek()) or (yield from source.sees(*_ENDS, *_STARTS)))

    def _body(self, kind: type[Text | Thinking]) -> Reading[str]:
        source = self._source
        end = yield from source.until((*_ENDS, *_STARTS), lambda text: self._emit(kind(text)))
        if end in _STARTS:
            source.rewind(source.mark() - 1)
        return end
