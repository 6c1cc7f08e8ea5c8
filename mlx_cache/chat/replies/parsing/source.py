"""Reading a text that is still being written.

A reader is a generator that yields whenever it needs more text. So it is written like a parser of
a whole text, and its result does not depend on where the text was cut into tokens.
"""

import functools
import re
import sys
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]

_MAX_REREADS = 16  # of each character, on average


class Source:
    def __init__(self, closing: str = "") -> None:
        """``closing`` is markup that is left out if the text ends with it."""
        self._closing, self._held = closing, ""
        self._text, self._at = "", 0  # what is unread begins there
        self._read: list[str] = []
        self._is_whole = False
        self.is_cut_short = False  # it ends where the model would have gone on
        self.is_over_budget = False  # so the end of its thinking may not be the model's choice
        self.position = self._furthest = self._num_reread = 0

    def add(self, text: str, *, is_last: bool) -> None:
        text, closing = self._held + text, self._closing
        lengths = [len(closing)] if is_last else range(len(closing), 0, -1)
        self._held = next((closing[:n] for n in lengths if text.endswith(closing[:n])), "")
        self._text = self._text[self._at :] + text.removesuffix(self._held)
        self._at, self._is_whole = 0, is_last

    def mark(self) -> int:
        """Return the present place, for ``since`` and ``rewind``."""
        return len(self._read)

    def since(self, mark: int) -> str:
        return "".join(self._read[mark:])

    def rewind(self, mark: int) -> None:
        text = self.since(mark)
        del self._read[mark:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0
        self.position -= len(text)
        self._num_reread += len(text)

    def ahead(self, reading: Reading[_Result]) -> Reading[_Result]:
        """Return the result of a reading, and leave what it has read unread."""
        mark = self.mark()
        result = yield from reading
        self.rewind(mark)
        return result

    @property
    def may_look_far(self) -> bool:
        """Ask before looking ahead without a limit. It keeps the work linear for any text."""
        return self._num_reread <= _MAX_REREADS * self._furthest

    def peek(self) -> Reading[str]:
        """Return the next character, which is empty at the end."""
        while self._at == len(self._text) and not self._is_whole:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, *words: str) -> Reading[str]:
        """Return the first of the words that comes next, if any. It stays unread."""
        for word in filter(None, words):
            while (ahead := self._text[self._at : self._at + len(word)]) != word:
                if self._is_whole or not word.startswith(ahead):
                    break
                yield
            else:
                return word
        return ""

    def take(self, *words: str) -> Reading[str]:
        return self._advance(len((yield from self.sees(*words))))

    def take_name(self, names: Iterable[str], follower: str) -> Reading[str]:
        """Read the longest of the names that comes next, with a character after it that matches."""
        mark = self.mark()
        for name in sorted(names, key=len, reverse=True):
            if (yield from self.take(name)) and re.match(follower, (yield from self.peek())):
                return name
            self.rewind(mark)
        return ""

    def span(self, characters: str, limit: int = sys.maxsize) -> Reading[str]:
        """Read the run of characters that match a regular expression for one character."""
        run, mark = re.compile(f"{characters}*"), self.mark()
        while True:
            found = run.match(self._text, self._at, min(self._at + limit, len(self._text)))
            limit -= len(self._advance(found.end() - self._at if found else 0))
            if not limit or self._at < len(self._text) or self._is_whole:
                return self.since(mark)
            yield

    def space(self) -> Reading[str]:
        return self.span(r"\s")

    def until(self, markers: tuple[str, ...], sink: Sink = len) -> Reading[str]:
        """Read through the next marker and return it, or nothing at the end. The text before it
        goes to ``sink`` as soon as it cannot be the start of one."""
        while True:
            found = _finder(markers, self._is_whole).search(self._text, self._at)
            if text := self._advance((found.start() if found else len(self._text)) - self._at):
                sink(text)
            if found and found[0] in markers:
                return self._advance(len(found[0]))
            if self._is_whole:
                return ""
            yield

    def _advance(self, count: int) -> str:
        if text := self._text[self._at : self._at + count]:
            self._read.append(text)
            self._at += count
            self.position += count
            self._furthest = max(self._furthest, self.position)
        return text


@functools.lru_cache(256)
def _finder(markers: tuple[str, ...], is_whole: bool) -> re.Pattern[str]:
    """Return a pattern that finds a marker, or the start of one at the end of a text that will go
    on."""
    starts = () if is_whole else {m[:end] for m in markers for end in range(1, len(m))}
    choices = [*map(re.escape, filter(None, markers)), *(rf"{re.escape(s)}\Z" for s in starts)]
    return re.compile("|".join(choices) or "(?!)")
