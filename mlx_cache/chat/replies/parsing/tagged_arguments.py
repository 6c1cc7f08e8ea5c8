"""Reading arguments that stand between tags, as Qwen3-Coder, GLM and MiniMax write them.

Nothing is escaped in these formats, so a value may hold the very tag that closes it. What follows
such a tag decides whether it is text. Where both readings are possible, the likelier is taken:

- A value that closes a tag which it never opened, and at once opens another argument or call, is
  read as two.
- Closing tags in the prose after a call are prose. Only if they are laid out as the template ends a
  call, with nothing after them on their line, does all before them belong to the last argument.
"""

import functools
from collections.abc import Callable
from typing import Literal

from mlx_cache.chat.formats import TAG, CallFormat
from mlx_cache.chat.replies.parsing.argument_types import (
    MAX_SCALAR_CHARACTERS,
    NULL,
    Parameters,
    Types,
)
from mlx_cache.chat.replies.parsing.call import Call, UnreadableError, as_json, require
from mlx_cache.chat.replies.parsing.literals import LiteralReader
from mlx_cache.chat.replies.parsing.markup import MAX_NAME_CHARACTERS, read_markup, read_name
from mlx_cache.chat.replies.parsing.source import Reading, Sink, Source

# What follows a closing tag. The last three follow the end of the call.
_Sequel = Literal["text", "argument", "unknown argument", "nothing", "call", "prose"]
_TEXT_OR_JSON: Types = frozenset({str, dict, list, NULL})
_ANY: Types = _TEXT_OR_JSON | {int, float, bool}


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
    def __init__(
        self, source: Source, call: Call, form: CallFormat, parameters: Parameters
    ) -> None:
        self._source, self._call, self._form, self._parameters = source, call, form, parameters
        self._name_start = form.before_name.strip() or form.start.strip()
        self._value_end = form.after_string.strip()
        self._padding = "\n" * form.after_string.startswith("\n")  # on both sides of a value
        own_tags = [t for t in TAG.findall(form.before_string) if f"</{t[1:]}" == self._value_end]
        self._opener = own_tags[0] if own_tags else form.before_key.strip()
        # These show at once that no prose follows a call. The model may have left out its start.
        self._call_starts: tuple[str, ...] = (form.marker or form.start.strip(), self._name_start)
        self._call_starts += (form.end.strip().replace("/", "", 1), *form.message_ends)
        self._keys: set[str] = set()
        self._earliest_end = 0  # a position in the source that the call is known to reach

    def arguments(self) -> Reading[None]:
        """Read all that follows the tool's name. The last brace of the arguments is not written."""
        source, call, form = self._source, self._call, self._form
        call.write("{")
        while not (yield from read_markup(source, form.after_arguments)):
            if form.end.strip() and (yield from source.ahead(read_markup(source, form.end))):
                return
            key, types = yield from self._key()
            require(key)
            yield from source.take(self._padding)
            call.write(f"{', ' if self._keys else ''}{as_json(key)}: ")
            self._keys.add(key)
            untyped = _TEXT_OR_JSON if form.prefers_strings else _ANY
            yield from self._value(key, types or self._parameters.types_of(key) or untyped)

    def _key(self) -> Reading[tuple[str, Types]]:
        """Read an argument's key, and return it with the types that its markup declares."""
        source, form, end = self._source, self._form, self._form.before_string.lstrip()[0]
        if not (yield from read_markup(source, form.before_key)):
            return "", frozenset()
        key = yield from source.take_name(self._parameters.odd_keys, end)
        letters = "[^<>\n\"']" if end == '"' else "[^<>\n]"
        key = key or (yield from source.span(letters, MAX_NAME_CHARACTERS)).strip()
        is_declared = form.before_string != form.before_other
        if (yield from read_markup(source, form.before_string)):
            return key, frozenset([str] * is_declared)
        if is_declared and (yield from read_markup(source, form.before_other)):
            return key, _ANY - {str}
        return key if (yield from source.sees(self._padding)) else "", frozenset()

    def _value(self, key: str, types: Types) -> Reading[None]:
        source, (verbatim, verbatim_end) = self._source, self._form.verbatim
        bracket = yield from source.ahead(self._first_character())
        may_be_json = (bracket == "{" and dict in types) or (bracket == "[" and list in types)
        if may_be_json and str not in types and (yield from self._json_value()):
            return
        if verbatim and (yield from read_markup(source, verbatim)):
            value = _Value(self._call, types, may_be_json=types != {str})
            while (yield from source.until((verbatim_end,), value.add)):
                if (yield from read_markup(source, self._value_end)):
                    break
                if not (yield from source.take(verbatim)):  # which is how the end is escaped
                    value.add(verbatim_end)
        else:
            value = _Value(self._call, types, may_be_json=may_be_json)
            yield from self._text(value.add)
        value.end(functools.partial(self._parameters.typed_json, key, types))

    def _first_character(self) -> Reading[str]:
        yield from self._source.span(r"\s", MAX_SCALAR_CHARACTERS)
        return (yield from self._source.peek())

    def _text(self, sink: Sink) -> Reading[None]:
        """Read a value's text, and the tag that really closes it."""
        source, ends = self._source, (self._padding + self._value_end, self._value_end)
        num_open, has_example = 0, False  # of the value's own tags, and of a call
        while True:
            require(
                found := (yield from source.until((*ends, self._opener, self._name_start), sink))
            )
            num_open += found == self._opener
            if found == self._name_start:
                has_example |= yield from source.ahead(self._opens_arguments())
            if found in ends:
                if (yield from self._ends_value(num_open > 0, has_example)):
                    return
                num_open = max(0, num_open - 1)
            sink(found)

    def _ends_value(self, is_nested: bool, has_example: bool) -> Reading[bool]:
        """Tell whether the closing tag that was just read ends the value. The tag is nested if the
        value has an open tag of its own."""
        source = self._source
        sequel = yield from source.ahead(self._sequel())
        is_early = source.position < self._earliest_end
        if sequel in ("text", "nothing"):
            return sequel == "nothing"
        if sequel == "unknown argument" or (sequel == "argument" and (is_early or not is_nested)):
            return not is_nested
        if is_early or (sequel == "prose" and is_nested and has_example):
            return False
        if sequel == "call" and not is_nested:
            return True
        return not (yield from source.ahead(self._has_spare_end(is_in_call=sequel == "argument")))

    def _json_value(self) -> Reading[bool]:
        source, call = self._source, self._call
        mark, num_pieces = source.mark(), len(call.pieces)
        try:
            yield from LiteralReader(source, call, self._form).value()
            require((yield from read_markup(source, self._value_end)))
        except UnreadableError:
            if call.has_begun:
                raise
            source.rewind(mark)
            del call.pieces[num_pieces:]
            call.read_to = mark
            return False
        return True

    def _opens_arguments(self) -> Reading[bool]:
        """Tell whether a tool's name and a key come next."""
        name = yield from read_name(self._source)
        yield from read_markup(self._source, self._form.after_name)
        return bool(name) and (yield from read_markup(self._source, self._form.before_key))

    def _call_end(self) -> Reading[bool]:
        source, form = self._source, self._form
        has_ended = yield from read_markup(source, form.after_arguments)
        return (bool(form.end.strip()) and (yield from read_markup(source, form.end))) or has_ended

    def _sequel(self) -> Reading[_Sequel]:
        """Tell what comes after a closing tag."""
        source = self._source
        if (yield from self._call_end()):
            yield from source.space()
            if not (yield from source.peek()):
                return "nothing"
            return "call" if (yield from source.sees(*self._call_starts)) else "prose"
        if key := (yield from self._key())[0]:
            known = self._parameters.keys
            is_expected = key not in self._keys and (key in known or not known)
            return "argument" if is_expected else "unknown argument"
        return "text"

    def _ends_line(self) -> Reading[bool]:
        """Tell whether the call's end comes next, and no prose on its line."""
        source = self._source
        yield from self._call_end()
        yield from source.span(" ")
        return not (yield from source.peek()) or bool(
            (yield from source.sees("\n", *self._call_starts))
        )

    def _has_spare_end(self, *, is_in_call: bool) -> Reading[bool]:
        """Tell whether more calls would end than begin in the rest of the reply, if the value ended
        here. An end in the middle of a line is taken for a mention."""
        source, padded_end = self._source, self._padding + self._value_end
        markers, num_open = (self._name_start, padded_end, self._value_end), int(is_in_call)
        while (
            num_open >= 0 and source.may_look_far and (found := (yield from source.until(markers)))
        ):
            if found == self._name_start:
                num_open += yield from source.ahead(self._opens_arguments())
            elif (yield from source.ahead(self._sequel())) in ("nothing", "call", "prose"):
                is_laid_out = found == padded_end and (yield from source.ahead(self._ends_line()))
                num_open -= num_open > 0 or is_laid_out
        if num_open < 0:
            self._earliest_end = source.position
        return num_open < 0
