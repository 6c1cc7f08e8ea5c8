"""Reading one call in any format, from its first marker to its last argument."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from mlx_cache.chat.formats import SLOT, CallFormat
from mlx_cache.chat.replies.parsing.argument_types import Parameters
from mlx_cache.chat.replies.parsing.call import Call, as_json, require
from mlx_cache.chat.replies.parsing.literals import LiteralReader
from mlx_cache.chat.replies.parsing.markup import read_markup, read_name
from mlx_cache.chat.replies.parsing.source import Reading, Source
from mlx_cache.chat.replies.parsing.tagged_arguments import TaggedReader
from mlx_cache.chat.requests.parts import encodable

_NO_SCHEMA = Parameters(None)


class CallReader:
    def __init__(self, source: Source, form: CallFormat, tools: Mapping[str, Parameters]) -> None:
        self._source, self._form, self._tools = source, form, tools

    def read(self, call: Call, opening: str, *, is_marked: bool) -> Reading[None]:
        """Read a call, of which ``opening`` is the markup that is still to come before its name.
        Unless it ``is_marked``, it must name an offered tool."""
        source, form = self._source, self._form
        if form.is_envelope:
            require((yield from read_markup(source, opening.rpartition("{")[0] + "{")))
            yield from self._envelope(call, is_marked)
        else:
            require((yield from self._head(call, opening)))
            require(is_marked or call.name in self._tools)
            parameters = self._tools.get(call.name, _NO_SCHEMA)
            if form.syntax == "tags":
                yield from TaggedReader(source, call, form, parameters).arguments()
                return
            reader = LiteralReader(source, call, form, parameters.odd_keys, self._sees_sequel)
            yield from reader.members()
            require(
                (yield from read_markup(source, form.after_arguments.lstrip()[1:], may_end=True))
            )
        if form.is_marked:
            require((yield from self._sees_sequel()))
        else:
            yield from source.take(";")

    def read_end(self) -> Reading[bool]:
        """Read the markup that ends the calls, if it comes next. A list may end in a comma."""
        source, form = self._source, self._form
        ends = [form.end, *[f",{form.end}"] * (form.between_calls == ", ")]
        for end in filter(str.strip, ends):
            if (yield from read_markup(source, end, may_end=True)):
                return True
        return False

    def _head(self, call: Call, opening: str) -> Reading[bool]:
        """Read all that comes before the first key, unless a message's header has said it all."""
        source, form, slots = self._source, self._form, dict[str, str]()
        if not (yield from read_markup(source, opening)):
            return False
        if form.opening or not form.channels:
            call.name = yield from read_name(source, self._tools, form.after_name[:1])
        is_closed = yield from read_markup(source, form.after_name, slots)
        if form.syntax == "tags" and not (is_closed and form.after_name.strip()):
            is_closed = call.name in self._tools
            is_closed |= yield from source.ahead(read_markup(source, form.before_key))
        slots["$name"] = call.name
        if all(slot in slots for slot in SLOT.findall(form.call_id)):
            call.id = SLOT.sub(lambda slot: slots[slot[0]], form.call_id)
        return bool(call.name and is_closed)

    def _envelope(self, call: Call, is_marked: bool) -> Reading[None]:
        """Read an object with the name and the arguments in any order, after its first brace."""
        source, seen = self._source, set[str]()
        reader = LiteralReader(source, call, self._form)
        while not seen or (yield from source.take(",")):
            key = yield from reader.key()
            key = "arguments" if key in ("parameters", "args") else key
            require(key in {"type", "id", "name", "arguments"} - seen)  # any other would be lost
            seen.add(key)
            if key == "arguments":
                yield from self._arguments(call, reader)
            elif (value := (yield from reader.word())) and key != "type":
                require(key == "id" or is_marked or value in self._tools)
                setattr(call, key, value)
            yield from source.space()
        require(call.name and (is_marked or "arguments" in seen))
        call.pieces = call.pieces or ["{"]
        if self._form.is_marked:
            yield from source.span(r"[\s}]")  # small models miscount their braces
        else:
            require((yield from source.take("}")))

    def _arguments(self, call: Call, reader: LiteralReader) -> Reading[None]:
        if (yield from read_markup(self._source, "{")):
            yield from reader.members()
            return
        require(self._form.is_marked)
        call.hold()
        yield from reader.value("}")
        arguments: Any = json.loads(call.arguments)
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
                arguments = json.loads(as_json(encodable(json.loads(arguments))))
        text = as_json(arguments)
        call.pieces, call.last_piece = [text[:-1]], text[-1]

    def _sees_sequel(self) -> Reading[bool]:
        """Tell whether the end of the calls or another call comes next. It stays unread."""
        return self._source.ahead(self._read_sequel())

    def _read_sequel(self) -> Reading[bool]:
        source, form = self._source, self._form
        yield from source.space()
        if not (yield from source.peek()) or (
            yield from source.sees(form.marker, *form.message_ends)
        ):
            return True
        if (yield from self.read_end()):
            return True
        is_set_apart = yield from read_markup(source, form.between_calls or "")
        if form.is_envelope:
            return (yield from read_markup(source, "{"))
        if not (yield from self._head(Call(source), form.before_name)):
            return False
        if form.syntax != "python":
            return True
        # A string that is not escaped may itself hold calls.
        key = yield from source.span(r"[^=()\"'\n]")
        return is_set_apart and (yield from source.peek()) == ("=" if key else ")")
