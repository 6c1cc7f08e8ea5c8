"""Reading arguments in JSON, in Python's syntax or in Gemma's, and writing them as valid JSON.

Valid JSON keeps its value. Also read are a stray quote or line break in a string, a value without
quotes, and a comma too many.
"""

import re
import sys
from collections.abc import Callable, Collection

from mlx_cache.chat.formats import TAG, CallFormat
from mlx_cache.chat.replies.parsing.argument_types import MAX_SCALAR_CHARACTERS, scalar
from mlx_cache.chat.replies.parsing.call import Call, as_json, require
from mlx_cache.chat.replies.parsing.markup import read_markup
from mlx_cache.chat.replies.parsing.source import Reading, Sink, Source

_ESCAPES = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))
_PYTHON_ESCAPES = dict(zip("\"'\\abfnrtv", "\"'\\\a\b\f\n\r\t\v", strict=True))
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_LOOKS_LIKE_TEXT = re.compile(r"[-+]?0\d.*|none|NONE")
_BEFORE_QUOTATION = re.compile(r"[\s(\[{=,:][bfr]{0,2}\Z")
_MAX_DEPTH = 100


class LiteralReader:
    def __init__(
        self,
        source: Source,
        call: Call,
        form: CallFormat,
        keys: Collection[str] = (),
        sees_sequel: Callable[[], Reading[bool]] | None = None,
    ) -> None:
        """``keys`` are known to come without quotes. ``sees_sequel`` tells whether what comes next
        may follow a call."""
        self._source, self._call, self._form, self._sees_sequel = source, call, form, sees_sequel
        self._keys, self._is_python = () if form.syntax == "json" else keys, form.syntax == "python"
        # Between these quotes, nothing is escaped.
        self._raw_quote = form.after_string.strip() if form.syntax == "quoted" else ""
        self._quotes = (*['"""', "'''"] * self._is_python, '"', "'", self._raw_quote)
        ends = TAG.findall(form.after_other + form.after_arguments + form.end) or [form.marker]
        self._end = ends[0]  # the first marker after a value

    def members(self) -> Reading[None]:
        """Read the arguments after their first bracket. Their last is read but not written."""
        yield from self._items("{", ")" if self._is_python else "}", 1)

    def value(self, closer: str = "", depth: int = 1) -> Reading[None]:
        """``closer`` is the bracket that ends what the value is in."""
        source, call = self._source, self._call
        yield from source.space()
        if is_raw := self._is_python and bool((yield from source.sees('r"', "r'"))):
            yield from source.take("r")
        if quote := (yield from source.take(*self._quotes)):
            call.write('"')
            yield from self._string(quote, call.write_in_string, closer, depth, is_raw=is_raw)
            call.write('"')
        elif opener := (yield from source.take("{", "[", "(" * self._is_python)):
            yield from self._items(opener.replace("(", "["), _CLOSERS[opener], depth + 1)
            call.write("}" if opener == "{" else "]")
        else:
            letters = rf'[^,{{}}\[\]<"\n{"()" * self._is_python}]'
            word = yield from source.span(letters, MAX_SCALAR_CHARACTERS)
            yield from source.space()
            require(word and (yield from source.sees(",", closer)))
            word = word.rstrip()
            call.write(as_json(word if _LOOKS_LIKE_TEXT.fullmatch(word) else scalar(word)))

    def word(self, follower: str = ":") -> Reading[str]:
        """Read a key or a name, with or without quotes."""
        source = self._source
        pieces: list[str] = []
        yield from source.space()
        if quote := (yield from source.take(*self._quotes)):
            yield from self._string(quote, pieces.append)
            return "".join(pieces)
        word = yield from source.span(rf'[^{follower},{{}}\[\]<"\n]', MAX_SCALAR_CHARACTERS)
        require(word)
        return word.rstrip()

    def key(self, follower: str = ":") -> Reading[str]:
        source = self._source
        yield from source.take(self._form.between_arguments[1:])
        key = yield from source.take_name(self._keys, follower)  # it may begin with a space
        if not key:
            yield from source.space()
            key = yield from source.take_name(self._keys, follower)
            key = key or (yield from self.word(follower))
        yield from source.space()
        require((yield from source.take(follower)))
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
                key = yield from self.key("=" if closer == ")" else ":")
                call.write(f"{separator}{as_json(key)}: ")
            elif separator:
                call.write(separator)
            yield from self.value(closer, depth)
            yield from source.space()
            require((yield from source.take(",")) or (yield from source.sees(closer)))
            mark = source.mark()
            yield from source.space()
            separator = ", "

    def _string(
        self, quote: str, sink: Sink, closer: str = "", depth: int = 0, *, is_raw: bool = False
    ) -> Reading[None]:
        source = self._source
        if quote == self._raw_quote:
            require((yield from source.until((quote,), sink)))
            return
        is_argument = self._is_python and depth == 1
        if is_argument and not (is_raw or self._form.is_escaped):
            is_raw = yield from source.ahead(self._is_unescaped(quote))
        odd: set[str] = set()
        # Bare quotes come in pairs, as in print("a"). The second of a pair does not end the string.
        mark, num_on_line, is_in_pair = source.mark(), 0, False
        while True:
            require(
                found := (yield from source.until((quote, "\\" * (not is_raw), self._end), sink))
            )
            if found == "\\":
                sink((yield from self._escaped(quote)))
                continue
            if found == quote:
                before, mark = source.since(mark).removesuffix(quote), source.mark()
                num_on_line = 1 if "\n" in before else num_on_line + 1
                if not is_argument:
                    follows = self._follows_value(closer)
                elif is_in_pair and num_on_line > 1:
                    follows = read_markup(source, closer + self._form.end, may_end=True)
                else:
                    follows = self._follows_argument()
                if not closer or (yield from source.ahead(follows)):
                    return
                is_in_pair = num_on_line % 2 == 1 and bool(_BEFORE_QUOTATION.search(before))
            odd.add(found)
            require(len(odd) < 2)  # with both, the string has most likely run past its call
            sink(found)

    def _is_unescaped(self, quote: str) -> Reading[bool]:
        """Tell whether a string proves to be bare text, before it proves to be Python's."""
        source = self._source
        while (found := (yield from source.until((quote, "\\", "\n" * (len(quote) == 1))))) == "\\":
            if (yield from source.take(quote)):
                return False
            yield from source.take("\\")
        return found == "\n" or not (yield from self._follows_argument())

    def _follows_argument(self) -> Reading[bool]:
        """Tell whether what comes after a quote is what follows an argument in Python's syntax."""
        source = self._source
        yield from source.space()
        has_comma = yield from source.take(",")
        if has_comma and (yield from source.take_name([f" {key}" for key in self._keys], "=")):
            return True
        yield from source.space()
        if (yield from source.take(")")):
            return self._sees_sequel is None or (yield from self._sees_sequel())
        key = has_comma and (yield from source.span(r"[\w.$@-]", MAX_SCALAR_CHARACTERS))
        yield from source.space()
        return (yield from source.peek()) in ("", "=" if key else "")

    def _follows_value(self, closer: str) -> Reading[bool]:
        """Tell whether what comes after a quote is what follows a string."""
        source = self._source
        yield from source.space()
        has_comma = yield from source.take(",")
        yield from source.space()
        if (yield from source.take(closer)):
            yield from source.space()
            return (yield from source.peek()) in ",}])<[`"
        if closer != "}":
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
        source, is_python = self._source, self._is_python or quote == "'"
        require((yield from source.peek()))
        escapes = _PYTHON_ESCAPES if is_python else _ESCAPES
        if letter := (yield from source.take(*escapes)):
            return escapes[letter]
        code = yield from self._code("u", 4)
        for prefix, length in (("x", 2), ("U", 8)) if is_python else ():
            code = (yield from self._code(prefix, length)) if code is None else code
        if code is None:
            return "\\"
        if not 0xD800 <= code < 0xE000:
            return chr(code)
        mark = source.mark()
        low = yield from self._code("\\u", 4)
        if code < 0xDC00 and low and 0xDC00 <= low < 0xE000:
            return chr(0x10000 + ((code - 0xD800) << 10) + low - 0xDC00)
        source.rewind(mark)
        return "\ufffd"  # half of a character, which clients refuse

    def _code(self, prefix: str, length: int) -> Reading[int | None]:
        source, mark = self._source, self._source.mark()
        digits = (yield from source.take(prefix)) and (
            yield from source.span("[0-9a-fA-F]", length)
        )
        if len(digits) == length and int(digits, 16) <= sys.maxunicode:
            return int(digits, 16)
        source.rewind(mark)
        return None
