"""Reading arguments that stand between tags, as Qwen3-Coder and GLM write them.

Nothing is escaped in these formats, so a value may hold the very tag that closes it. What follows
such a tag decides whether it is text.
"""

from dataclasses import dataclass
from typing import Any, Literal

from mlx_cache.serving.reply_parser.argument_types import (
    NULL,
    Types,
    properties,
    typed_json,
    types_of,
)
from mlx_cache.serving.reply_parser.call import Call, UnreadableError, as_json, require
from mlx_cache.serving.reply_parser.json_arguments import MAX_SCALAR_CHARACTERS, JsonReader
from mlx_cache.serving.reply_parser.source import Reading, Source

CALL_START, CALL_END, FUNCTION = "<tool_call>", "</tool_call>", "<function="
_MAX_NAME_CHARACTERS = 256

# What follows a closing tag. The last three follow the end of the call.
_Sequel = Literal["text", "argument", "unknown argument", "nothing", "call", "prose"]


@dataclass(frozen=True)
class Tags:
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
QWEN = Tags("<parameter=", ">", "", "</parameter>", "</function>", "\n", _TEXT_OR_JSON)
GLM = Tags(
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "", ""),
    default_types=_TEXT_OR_JSON | {int, float, bool},
)


def read_name(source: Source) -> Reading[str]:
    yield from source.space()
    return (yield from source.span(r"[^\s<>{}\[\]]", _MAX_NAME_CHARACTERS))


class _Value:
    """Its text is held until it is clear that the value is a string."""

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

    def end(self) -> None:
        self._call.write('"' if self._is_string else typed_json("".join(self._held), self._types))


class TaggedReader:
    def __init__(self, source: Source, call: Call, tags: Tags, parameters: Any) -> None:
        self._source, self._call, self._tags, self._parameters = source, call, tags, parameters
        self._keys: set[str] = set()

    def arguments(self) -> Reading[None]:
        """All that follows the tool's name. The last brace of the arguments is not written."""
        source, call = self._source, self._call
        call.write("{")
        while not (yield from self._call_end()):
            require(key := (yield from self._key()))
            yield from source.take(self._tags.padding)
            call.write(f"{', ' if self._keys else ''}{as_json(key)}: ")
            self._keys.add(key)
            yield from self._value(types_of(self._parameters, key) or self._tags.default_types)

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
        key = (yield from source.span(r"[^<>\n]", _MAX_NAME_CHARACTERS)).strip()
        if not ((yield from source.take(tags.key_end)) or (yield from source.sees(tags.padding))):
            return ""
        if tags.value_start:
            yield from source.span(r"(?:\s|\\|n)")  # some models spell out a line break here
            return key if (yield from source.take(tags.value_start)) else ""
        return key

    def _value(self, types: Types) -> Reading[None]:
        source, tags, mark = self._source, self._tags, self._source.mark()
        yield from source.span(r"\s", MAX_SCALAR_CHARACTERS)
        bracket = yield from source.peek()
        source.rewind(mark)
        may_be_json = (bracket == "{" and dict in types) or (bracket == "[" and list in types)
        if may_be_json and str not in types and (yield from self._json_value()):
            return
        value, depth = _Value(self._call, types, may_be_json=may_be_json), 0
        markers = (tags.padding + tags.value_end, tags.value_end, tags.opener)
        found = yield from source.until(markers, value.add)
        while True:
            require(found)
            if found == tags.opener:
                depth += 1
            elif (is_end := (yield from self._ends_value(is_nested=depth > 0))) is None:
                if (stretch := (yield from self._through_spare_end())) is None:
                    break
                text = (found + stretch).removesuffix(tags.value_end).removesuffix(tags.padding)
                value.add(text)
                found, depth = (found + stretch)[len(text) :], max(0, depth - 1)
                continue
            elif is_end:
                break
            else:
                depth = max(0, depth - 1)
            value.add(found)
            found = yield from source.until(markers, value.add)
        value.end()

    def _json_value(self) -> Reading[bool]:
        source, call = self._source, self._call
        mark, held = source.mark(), call.held
        try:
            yield from JsonReader(source, call, self._tags.value_end).value()
            yield from source.space()
            require((yield from source.take(self._tags.value_end)))
        except UnreadableError:
            if call.has_begun:
                raise
            source.rewind(mark)
            call.held, call.read_to = held, mark
            return False
        return True

    def _ends_value(self, *, is_nested: bool) -> Reading[bool | None]:
        """After a closing tag. None if only the rest of the reply can tell. ``is_nested`` says that
        the value has an opening tag of its own that is still open."""
        mark = self._source.mark()
        sequel = yield from self._sequel()
        self._source.rewind(mark)
        if sequel in ("text", "nothing"):
            return sequel == "nothing"
        if is_nested:
            return None if sequel in ("argument", "call") else False
        return None if sequel == "prose" else True

    def _sequel(self) -> Reading[_Sequel]:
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

    def _through_spare_end(self) -> Reading[str | None]:
        """Read through a later closing tag that has no opening one, and return all that text. If
        there is none, read nothing."""
        source, tags, mark, depth = self._source, self._tags, self._source.mark(), 0
        while source.may_look_far and (
            found := (yield from source.until((tags.opener, tags.value_end)))
        ):
            depth += 1 if found == tags.opener else -1
            if depth < 0:
                return source.since(mark)
        source.rewind(mark)
        return None
