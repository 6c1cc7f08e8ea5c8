"""Reading arguments that stand between tags, as Qwen3-Coder and GLM write them.

Nothing is escaped in these formats, so a value may hold the very tag that closes it. What follows
such a tag decides whether it is text. Where both readings are possible, the likelier is taken:

- A value that closes a tag which it never opened, and at once opens another argument or call, is
  read as two.
- Closing tags in the prose after a call are prose. Only if they are laid out as the template ends a
  call, with nothing after them on their line, does all before them belong to the last argument.
"""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from mlx_cache.chat.replies.parsing.argument_types import (
    NULL,
    Types,
    odd_keys,
    properties,
    typed_json,
    types_of,
)
from mlx_cache.chat.replies.parsing.call import Call, UnreadableError, as_json, require
from mlx_cache.chat.replies.parsing.json_arguments import MAX_SCALAR_CHARACTERS, JsonReader
from mlx_cache.chat.replies.parsing.source import Reading, Sink, Source

CALL_START, CALL_END, FUNCTION = "<tool_call>", "</tool_call>", "<function="
_MAX_NAME_CHARACTERS = 256
_AFTER_NAME = r"[\s<>{}\[\]]"

# What follows a closing tag. The last three follow the end of the call.
_Sequel = Literal["text", "argument", "unknown argument", "nothing", "call", "prose"]


@dataclass(frozen=True)
class Tags:
    name_start: str
    key_start: str
    key_end: str
    value_start: str  # empty if the value follows its key
    value_end: str
    arguments_end: str  # empty if only the call has an end
    padding: str  # on both sides of a value
    default_types: Types  # of an argument whose schema gives none

    @property
    def opener(self) -> str:
        return self.value_start or self.key_start


_TEXT_OR_JSON: Types = frozenset({str, dict, list, NULL})
QWEN = Tags(
    name_start=FUNCTION,
    key_start="<parameter=",
    key_end=">",
    value_start="",
    value_end="</parameter>",
    arguments_end="</function>",
    padding="\n",
    default_types=_TEXT_OR_JSON,
)
GLM = Tags(
    name_start=CALL_START,
    key_start="<arg_key>",
    key_end="</arg_key>",
    value_start="<arg_value>",
    value_end="</arg_value>",
    arguments_end="",
    padding="",
    default_types=_TEXT_OR_JSON | {int, float, bool},
)


def read_name(source: Source, offered: Iterable[str] = ()) -> Reading[str]:
    """Read a tool's name. The name of an offered tool may hold any character."""
    odd = [name for name in offered if re.search(_AFTER_NAME, name)]
    if name := (yield from source.take_name(odd, _AFTER_NAME)):
        return name
    yield from source.space()
    return (yield from source.span(r"[^\s<>{}\[\]]", _MAX_NAME_CHARACTERS))


class _Value:
    """One argument's value, whose text is held until it is clear that the value is a string."""

    def __init__(self, call: Call, types: Types, *, may_be_json: bool) -> None:
        self._call, self._types, self._may_be_json = call, types, may_be_json
        self._held: list[str] = []
        self._length, self._is_string = 0, False

    def add(self, text: str) -> None:
        if self._is_string:
            self._call.write_in_string(text)
            return
        self._held.append(text)
        self._length += len(text)
        if self._types == {str} or self._length > MAX_SCALAR_CHARACTERS:
            if self._may_be_json:
                self._call.begin()
            else:
                self._is_string = True
                self._call.write(as_json("".join(self._held))[:-1])

    def end(self, typed: Callable[[str], str]) -> None:
        self._call.write('"' if self._is_string else typed("".join(self._held)))


class TaggedReader:
    def __init__(self, source: Source, call: Call, tags: Tags, parameters: Any) -> None:
        self._source, self._call, self._tags, self._parameters = source, call, tags, parameters
        self._keys: set[str] = set()
        self._odd_keys = odd_keys(parameters)
        self._earliest_end = 0  # a position in the source that the call is known to reach

    def arguments(self) -> Reading[None]:
        """Read all that follows the tool's name. The last brace of the arguments is not written."""
        source, call = self._source, self._call
        call.write("{")
        while not (yield from self._call_end()):
            require(key := (yield from self._key()))
            yield from source.take(self._tags.padding)
            call.write(f"{', ' if self._keys else ''}{as_json(key)}: ")
            self._keys.add(key)
            yield from self._value(key)

    def _call_end(self) -> Reading[bool]:
        source = self._source
        yield from source.space()
        has_ended = yield from source.take(self._tags.arguments_end)
        mark = source.mark()
        yield from source.space()
        if (yield from source.take(CALL_END)):
            return True
        source.rewind(mark)
        return bool(has_ended)

    def _key(self) -> Reading[str]:
        source, tags = self._source, self._tags
        if not (yield from source.take(tags.key_start)):
            return ""
        key = yield from source.take_name(self._odd_keys, tags.key_end[0])
        key = key or (yield from source.span(r"[^<>\n]", _MAX_NAME_CHARACTERS)).strip()
        if not ((yield from source.take(tags.key_end)) or (yield from source.sees(tags.padding))):
            return ""
        if tags.value_start:
            yield from source.span(r"(?:\s|\\|n)")  # some models spell out a line break here
            return key if (yield from source.take(tags.value_start)) else ""
        return key

    def _value(self, key: str) -> Reading[None]:
        types = types_of(self._parameters, key) or self._tags.default_types
        source, mark = self._source, self._source.mark()
        yield from source.span(r"\s", MAX_SCALAR_CHARACTERS)
        bracket = yield from source.peek()
        source.rewind(mark)
        may_be_json = (bracket == "{" and dict in types) or (bracket == "[" and list in types)
        if may_be_json and str not in types and (yield from self._json_value()):
            return
        value = _Value(self._call, types, may_be_json=may_be_json)
        yield from self._text(value.add)
        value.end(functools.partial(typed_json, types=types, parameters=self._parameters, name=key))

    def _text(self, sink: Sink) -> Reading[None]:
        """Read a value's text, and the tag that really closes it."""
        source, tags = self._source, self._tags
        ends = (tags.padding + tags.value_end, tags.value_end)
        num_open, has_example = 0, False  # of the value's own tags, and of a call
        while True:
            require(found := (yield from source.until((*ends, tags.opener, tags.name_start), sink)))
            num_open += found == tags.opener
            has_example |= found == tags.name_start and (yield from self._opens_arguments())
            if found in ends:
                if (yield from self._ends_value(num_open > 0, has_example)):
                    return
                num_open = max(0, num_open - 1)
            sink(found)

    def _ends_value(self, is_nested: bool, has_example: bool) -> Reading[bool]:
        """Tell whether the closing tag that was just read ends the value. The tag is nested if the
        value has an open tag of its own."""
        sequel, is_early = (yield from self._sequel()), self._source.position < self._earliest_end
        if sequel in ("text", "nothing"):
            return sequel == "nothing"
        if sequel == "unknown argument" or (sequel == "argument" and (is_early or not is_nested)):
            return not is_nested
        if is_early or (sequel == "prose" and is_nested and has_example):
            return False
        if sequel == "call" and not is_nested:
            return True
        return not (yield from self._has_spare_end(is_in_call=sequel == "argument"))

    def _json_value(self) -> Reading[bool]:
        source, call = self._source, self._call
        mark, num_pieces = source.mark(), len(call.pieces)
        try:
            yield from JsonReader(source, call, self._tags.value_end).value()
            yield from source.space()
            require((yield from source.take(self._tags.value_end)))
        except UnreadableError:
            if call.has_begun:
                raise
            source.rewind(mark)
            del call.pieces[num_pieces:]
            call.read_to = mark
            return False
        return True

    def _opens_arguments(self) -> Reading[bool]:
        """Tell whether a tool's name and a key come next. They stay unread."""
        source, mark = self._source, self._source.mark()
        name = yield from read_name(source)
        yield from source.take(">")
        yield from source.space()
        key_start = yield from source.sees(self._tags.key_start)
        source.rewind(mark)
        return bool(name and key_start)

    def _sequel(self) -> Reading[_Sequel]:
        """Tell what comes after a closing tag, and leave it unread."""
        mark = self._source.mark()
        sequel = yield from self._read_sequel()
        self._source.rewind(mark)
        return sequel

    def _read_sequel(self) -> Reading[_Sequel]:
        source = self._source
        if (yield from self._call_end()):
            yield from source.space()
            if not (yield from source.peek()):
                return "nothing"
            return "call" if (yield from source.sees(CALL_START, FUNCTION)) else "prose"
        if key := (yield from self._key()):
            known = properties(self._parameters)
            is_expected = key not in self._keys and (key in known or not known)
            return "argument" if is_expected else "unknown argument"
        return "text"

    def _ends_line(self) -> Reading[bool]:
        """Tell whether the call's end comes next, and no prose on its line. It stays unread."""
        source, mark = self._source, self._source.mark()
        yield from self._call_end()
        yield from source.span(" ")
        is_last = not (yield from source.peek()) or (yield from source.sees("\n", CALL_START))
        source.rewind(mark)
        return bool(is_last)

    def _has_spare_end(self, *, is_in_call: bool) -> Reading[bool]:
        """Tell whether more calls would end than begin in the rest of the reply, if the value ended
        here. That text stays unread. An end in the middle of a line is taken for a mention."""
        source, tags, mark = self._source, self._tags, self._source.mark()
        padded_end = tags.padding + tags.value_end
        markers, num_open = (tags.name_start, padded_end, tags.value_end), int(is_in_call)
        while num_open >= 0 and source.may_look_far:
            if not (found := (yield from source.until(markers))):
                break
            if found == tags.name_start:
                num_open += yield from self._opens_arguments()
            elif (yield from self._sequel()) in ("nothing", "call", "prose"):
                num_open -= num_open > 0 or (found == padded_end and (yield from self._ends_line()))
        if num_open < 0:
            self._earliest_end = source.position
        source.rewind(mark)
        return num_open < 0
