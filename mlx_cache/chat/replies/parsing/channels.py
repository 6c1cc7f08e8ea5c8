"""Reading a reply that is a series of messages, each under a header, as gpt-oss's is:

    <|channel|>analysis<|message|>THINKING<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME json<|message|>ARGUMENTS<|call|>

The words of a header may come in any order.
"""

import re
from collections.abc import Callable

from mlx_cache.chat.formats import TAG, CallFormat
from mlx_cache.chat.replies.events import Event, Text, Thinking
from mlx_cache.chat.replies.parsing.calls import Calls
from mlx_cache.chat.replies.parsing.markup import MAX_NAME_CHARACTERS
from mlx_cache.chat.replies.parsing.source import Reading, Source

_GAP = r"[\s<]"  # between the words of a header
_RECIPIENT = "to="


class ChannelReader:
    def __init__(
        self,
        source: Source,
        emit: Callable[[Event], None],
        calls: Calls,
        form: CallFormat,
        *,
        is_typed: bool,
    ) -> None:
        assert form.channels
        self._source, self._emit, self._calls, self._is_typed = source, emit, calls, is_typed
        self._form, self._channels = form, (channels := form.channels)
        prose = (channels.thinking, channels.answer, channels.aside)
        self._last_words = {_words(header)[-1] for header in (*prose, *channels.calls)}
        self._call_words = self._last_words - {_words(header)[-1] for header in prose}
        words = _words(" ".join([*prose, *channels.calls, *_words(channels.between)[1:]]))
        self._known = {word for word in words if "$name" not in word}
        self._tags = [word for word in self._known if TAG.fullmatch(word)]
        self._prefix = next(word for word in words if "$name" in word).removesuffix("$name")
        self._odd_names = [self._prefix + n for n in calls.offered.schemas if re.search(_GAP, n)]

    def read(self) -> Reading[None]:
        source, channels = self._source, self._channels
        while (yield from source.peek()):
            header, recipient = yield from self._header()
            if recipient:
                name = recipient.removeprefix(self._prefix).removeprefix(_RECIPIENT)
                if not (yield from self._calls.read(self._form, name)):
                    self._emit(Text(f"{recipient} "))
            elif self._is_typed and header >= {*_words(channels.answer)}:
                # A string of the JSON may hold a marker.
                yield from source.until((), lambda text: self._emit(Text(text)))
            if self._calls.are_complete:
                yield from self._calls.await_end()
                return
            thinks = not recipient and header >= {*_words(channels.thinking)}
            if (yield from self._body(Thinking if thinks else Text)) in channels.last_tags:
                return

    def _header(self) -> Reading[tuple[set[str], str]]:
        """Read a message's header, and return the words that are known, and its recipient. If no
        header comes next, what does is text."""
        source, start, words, recipient = self._source, self._source.mark(), set[str](), ""
        while not words & self._last_words:
            yield from source.space()
            mark = source.mark()
            word = (yield from source.take(*self._tags)) or (
                yield from source.take_name(self._odd_names, _GAP)
            )
            word = word or (yield from source.span(r"[^\s<]", MAX_NAME_CHARACTERS))
            last_word = yield from source.sees(*self._last_words)
            is_recipient = word.startswith(_RECIPIENT) or last_word in self._call_words
            is_cut = not (yield from source.peek()) and any(w.startswith(word) for w in self._known)
            if word in self._known:
                words.add(word)
            elif word and is_recipient and not recipient and not is_cut:
                recipient = word
            elif not (word and last_word):  # before which a channel may be unknown here
                has_begun = bool(recipient or words.intersection(self._tags))
                if not (is_cut and (has_begun or word.startswith(_RECIPIENT))):
                    source.rewind(mark if has_begun else start)
                return (words if has_begun else set()), recipient
        return words, recipient

    def _body(self, kind: type[Text | Thinking]) -> Reading[str]:
        source = self._source
        end = yield from source.until(self._form.message_ends, lambda text: self._emit(kind(text)))
        if end in self._tags:  # it belongs to the next header
            source.rewind(source.mark() - 1)
        return end


def _words(header: str) -> list[str]:
    return re.findall(rf"{TAG.pattern}|[^\s<]+", header)
