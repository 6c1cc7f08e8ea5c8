"""Reading arguments in JSON, or in something near it, and writing them as valid JSON.

Valid JSON keeps its value. Also read are a stray quote in a string, a value without quotes, a comma
too many, Python's literals, and Gemma 4's keys and strings.
"""

import math
import re
from collections.abc import Collection
from typing import Any

from mlx_cache.chat.replies.parsing.call import Call, as_json, require
from mlx_cache.chat.replies.parsing.source import Reading, Sink, Source

MAX_SCALAR_CHARACTERS = 64

_RAW_QUOTE = '<|"|>'  # Gemma 4's, between which nothing is escaped
_QUOTES = ('"', "'", _RAW_QUOTE)
_ESCAPES = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_LOOKS_LIKE_TEXT = re.compile(r"[-+]?0\d.*|none|NONE")
_MAX_DEPTH = 100


def scalar(text: str) -> Any:
    """Return the number, truth value or null that a short text spells, and else the text."""
    word = text.strip().lower()
    if _NUMBER.fullmatch(word) and math.isfinite(float(word)):
        return int(word) if word.lstrip("-+").isdigit() else float(word)
    return _WORDS.get(word, text)


class JsonReader:
    """``end`` is the marker that ends the call. ``keys`` are known to come without quotes."""

    def __init__(self, source: Source, call: Call, end: str, keys: Collection[str] = ()) -> None:
        self._source, self._call, self._end, self._keys = source, call, end, keys

    def open_object(self) -> Reading[None]:
        """Read an object, of which the last brace is read but not written. Arguments must not look
        whole until the end of their call has been seen."""
        yield from self._source.space()
        require((yield from self._source.take("{")))
        yield from self._items("{", "}", 1)

    def value(self, closer: str = "", depth: int = 1) -> Reading[None]:
        """``closer`` is the bracket that ends what the value is in."""
        source, call = self._source, self._call
        yield from source.space()
        opener = yield from source.take("{", "[", *_QUOTES)
        if opener in _QUOTES:
            call.write('"')
            yield from self._string(opener, call.write_in_string, closer)
            call.write('"')
        elif opener:
            own_closer = "}" if opener == "{" else "]"
            yield from self._items(opener, own_closer, depth + 1)
            call.write(own_closer)
        else:
            word = yield from source.span(r'[^,{}\[\]<"\n]', MAX_SCALAR_CHARACTERS)
            yield from source.space()
            require(word and (yield from source.sees(",", closer)))
            word = word.rstrip()
            call.write(as_json(word if _LOOKS_LIKE_TEXT.fullmatch(word) else scalar(word)))

    def word(self) -> Reading[str]:
        """Read a key or a name, with or without quotes."""
        source = self._source
        pieces: list[str] = []
        yield from source.space()
        if quote := (yield from source.take(*_QUOTES)):
            yield from self._string(quote, pieces.append, "")
            return "".join(pieces)
        require(word := (yield from source.span(r'[^:,{}\[\]<"\n]', MAX_SCALAR_CHARACTERS)))
        return word.rstrip()

    def key(self) -> Reading[str]:
        key = yield from self._source.take_name(self._keys, ":")  # it may begin with a space
        if not key:
            yield from self._source.space()
            key = (yield from self._source.take_name(self._keys, ":")) or (yield from self.word())
        yield from self._source.space()
        require((yield from self._source.take(":")))
        return key

    def _items(self, opener: str, closer: str, depth: int) -> Reading[None]:
        source, call, separator = self._source, self._call, ""
        require(depth <= _MAX_DEPTH)
        call.write(opener)
        mark = source.mark()
        yield from source.space()
        while not (yield from source.take(closer)):
            if opener == "{":
                source.rewind(mark)
                call.write(f"{separator}{as_json((yield from self.key()))}: ")
            elif separator:
                call.write(separator)
            yield from self.value(closer, depth)
            yield from source.space()
            require((yield from source.take(",")) or (yield from source.sees(closer)))
            mark = source.mark()
            yield from source.space()
            separator = ", "

    def _string(self, quote: str, sink: Sink, closer: str) -> Reading[None]:
        source = self._source
        if quote == _RAW_QUOTE:
            require((yield from source.until((quote,), sink)))
            return
        odd: set[str] = set()
        while True:
            require(found := (yield from source.until((quote, "\\", self._end), sink)))
            if found == "\\":
                sink((yield from self._escaped(quote)))
                continue
            if found == quote and (not closer or (yield from self._ends_string(closer))):
                return
            odd.add(found)
            require(len(odd) < 2)  # with both, the string has most likely run past its call
            sink(found)

    def _ends_string(self, closer: str) -> Reading[bool]:
        """Tell whether what follows a quote is what follows a string."""
        mark = self._source.mark()
        is_end = yield from self._follows_value(closer)
        self._source.rewind(mark)
        return is_end

    def _follows_value(self, closer: str) -> Reading[bool]:
        source = self._source
        yield from source.space()
        has_comma = yield from source.take(",")
        yield from source.space()
        if (yield from source.take(closer)):
            yield from source.space()
            return (yield from source.peek()) in ("", ",", "}", "]", "<", "[")
        if closer == "]":
            return bool(has_comma) or not (yield from source.peek())
        if quote := (yield from source.take('"', "'")):
            if (yield from source.span(f"[^{quote}]")).endswith("\\"):
                return bool(has_comma)
            yield from source.take(quote)
        elif has_comma:
            yield from source.span(r"\w")
        else:
            return not (yield from source.peek())
        yield from source.space()
        return (yield from source.peek()) in ("", ":")

    def _escaped(self, quote: str) -> Reading[str]:
        """Read what follows a backslash. A backslash that escapes nothing stays, as in a regular
        expression."""
        source = self._source
        require((yield from source.peek()))
        if letter := (yield from source.take(quote, *_ESCAPES)):
            return _ESCAPES.get(letter, letter)
        if (code := (yield from self._code_unit("u"))) is None:
            return "\\"
        if not 0xD800 <= code < 0xE000:
            return chr(code)
        mark = source.mark()
        low = yield from self._code_unit("\\u")
        if code < 0xDC00 and low and 0xDC00 <= low < 0xE000:
            return chr(0x10000 + ((code - 0xD800) << 10) + low - 0xDC00)
        source.rewind(mark)
        return "\ufffd"  # half of a character, which clients refuse

    def _code_unit(self, prefix: str) -> Reading[int | None]:
        source, mark = self._source, self._source.mark()
        digits = (yield from source.take(prefix)) and (yield from source.span("[0-9a-fA-F]", 4))
        if len(digits) == 4:
            return int(digits, 16)
        source.rewind(mark)
        return None
