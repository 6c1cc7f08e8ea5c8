"""Reading gpt-oss's reply, which is a series of messages that each have a header.

    <|channel|>analysis<|message|>THINKING<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME json<|message|>ARGUMENTS<|call|>

The recipient may also stand before the channel. Other channels hold text for the user.
"""

import functools
import re
from collections.abc import Callable

from mlx_cache.serving.events import Event, Text, Thinking
from mlx_cache.serving.reply_parser.call import Call, require
from mlx_cache.serving.reply_parser.calls import Calls
from mlx_cache.serving.reply_parser.json_arguments import JsonReader
from mlx_cache.serving.reply_parser.source import Reading, Source

_STARTS = ("<|start|>", "<|channel|>")
_LAST_ENDS = ("<|call|>", "<|return|>")  # not every checkpoint lists both as end tokens
_ENDS = ("<|end|>", *_LAST_ENDS)
_MARKERS = (*_STARTS, "<|constrain|>")
_WORDS = ("assistant", "analysis", "commentary", "final", "json", "code")
_RECIPIENT = re.compile(r"to=(?:functions\.)?(\S+)")


class ChannelReader:
    def __init__(self, source: Source, emit: Callable[[Event], None], calls: Calls) -> None:
        self._source, self._emit, self._calls = source, emit, calls

    def read(self) -> Reading[None]:
        source = self._source
        while (yield from source.peek()):
            header = yield from self._header()
            kind: type[Text | Thinking] = Thinking if "analysis" in header else Text
            if recipient := next(filter(None, map(_RECIPIENT.fullmatch, header)), None):
                kind = Text
                if not (yield from self._calls.stream(functools.partial(self._call, recipient[1]))):
                    self._emit(Text(f"{recipient[0]} "))
                if self._calls.are_complete:
                    return
            if (yield from self._body(kind)) in _LAST_ENDS:
                return

    def _header(self) -> Reading[list[str]]:
        """Its words. If no header comes next, what does is text."""
        source, start = self._source, self._source.mark()
        yield from source.space()
        if not (yield from source.sees(*_STARTS, "to=")):
            source.rewind(start)
            return []
        words: list[str] = []
        while not (yield from source.take("<|message|>")):
            mark = source.mark()
            if (yield from source.take(*_MARKERS)) or (yield from source.space()):
                continue
            word = yield from source.span(r"[^\s<]")
            is_cut = not (yield from source.peek()) and any(w.startswith(word) for w in _WORDS)
            is_recipient = _RECIPIENT.fullmatch(word) and not any(map(_RECIPIENT.fullmatch, words))
            if not (word in _WORDS or is_recipient or is_cut):
                if word and (yield from source.sees("<|message|>")):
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
