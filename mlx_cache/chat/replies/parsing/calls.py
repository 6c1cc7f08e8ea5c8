"""Deciding whether what follows a call's marker is a call, and counting those that are."""

import json
from collections.abc import Callable

from mlx_cache.chat.replies.events import Event, Text
from mlx_cache.chat.replies.parsing.call import Call, UnreadableError, as_json, require
from mlx_cache.chat.replies.parsing.call_formats import CallFormat
from mlx_cache.chat.replies.parsing.offered import OfferedTools
from mlx_cache.chat.replies.parsing.source import Reading, Source
from mlx_cache.chat.replies.parsing.tagged_arguments import GLM, read_name
from mlx_cache.chat.requests.parts import encodable

_FIELDS = {"type", "id", "name", "arguments", "parameters"}  # any other would be lost
_MAX_ENDS = 8  # that are tried for one call, since its arguments may hold the marker
_MAX_LAST_SPACE = 4  # characters between the last call and the model's end token


class Calls:
    """Reads the tool calls of one reply. A method that finds no call leaves the source where it
    was."""

    def __init__(
        self,
        source: Source,
        emit: Callable[[Event], None],
        offered: OfferedTools,
        limit: int | None,
    ) -> None:
        self._source, self._emit, self._offered, self._limit = source, emit, offered, limit
        self.schemas = offered.schemas
        self._count, self._is_trial = 0, False

    def trial(self) -> "Calls":
        """Return a reader that only finds where whole calls end. It reports, counts and checks
        none."""
        calls = Calls(self._source, lambda _: None, self._offered, 0 if self._limit == 0 else None)
        calls._is_trial = True
        return calls

    @property
    def are_complete(self) -> bool:
        """Tell whether the reply has all the calls that it may have."""
        return 0 < self._count == self._limit

    def read(self, form: CallFormat) -> Reading[bool]:
        """Read the calls that follow the format's start."""
        if self._limit == 0:
            return False
        if (read := form.read) and (
            yield from self.stream(
                lambda call: read(form, self._source, call, self.schemas), form.start
            )
        ):
            return True
        mark = self._source.mark()
        if form.parse is not None and (yield from self._read_whole(form)):
            return True
        self._source.rewind(mark)
        return False

    def stream(self, read: Callable[[Call], Reading[None]], start: str) -> Reading[bool]:
        """Read and report a call that follows the marker ``start``. A call that breaks off or
        proves wrong after the client has been told of it is left unfinished, so that it cannot pass
        for a whole one. The rest of it is then read as text."""
        if self._limit == 0:
            return False
        mark = self._source.mark()

        def may_stream(name: str) -> bool:
            written = start + self._source.since(mark)
            return not self._is_trial and self._offered.may_stream(name, written)

        call = Call(self._source, self._emit, may_stream)
        try:
            yield from read(call)
            written = start + self._source.since(mark)
            require(self._accepts(call.name, call.arguments + "}", written))
        except UnreadableError:
            self._source.rewind(call.read_to if call.has_begun else mark)
            if call.has_begun:
                call.end(is_whole=False)
            return call.has_begun
        call.write("}")
        call.end(is_whole=True)
        self._count += 1
        return True

    def await_end(self) -> Reading[None]:
        """Wait for the token after the last call. If the model's end token comes next, it must be
        generated, since the next turn's prompt has it."""
        if space := (yield from self._source.span(r"\s", _MAX_LAST_SPACE)):
            self._emit(Text(space))
        yield from self._source.peek()

    def _accepts(self, name: str, arguments: str, written: str) -> bool:
        return self._is_trial or self._offered.accepts(name, arguments, written)

    def _read_whole(self, form: CallFormat) -> Reading[bool]:
        source, mark = self._source, self._source.mark()
        if not source.may_look_far or not (yield from self._may_parse(form)):
            return False
        for _ in range(_MAX_ENDS):
            end = yield from source.until((form.end or form.start,))
            written = source.since(mark).removesuffix(end)
            if found := self._parsed(form, written):
                break
            if not end:
                return False
        # Most parsers skip what they do not know, such as prose between the marker and a call.
        _, marker, rest = written.rpartition(form.start)
        if not found or (marker and self._parsed(form, rest) == found):
            return False
        # GLM's parser leaves out an argument that it cannot read, and makes up a missing name.
        is_guess = GLM.key_start in written or found[0][1] not in written
        if form.parses == "JSON or a name" and is_guess:
            return False
        if not all(self._accepts(name, arguments, form.start) for _, name, arguments in found):
            return False
        if end and not form.end:
            source.rewind(source.mark() - 1)  # it starts the next call
        for call_id, name, arguments in found:
            if not self.are_complete:
                call = Call(source, self._emit, lambda _: False)
                call.id, call.name, call.pieces = call_id or call.id, name, [arguments]
                call.end(is_whole=True)
                self._count += 1
        return True

    def _may_parse(self, form: CallFormat) -> Reading[bool]:
        if form.parses == "anything":
            return True
        name = yield from read_name(self._source, self.schemas)
        if name:
            return form.parses == "JSON or a name" and name in self.schemas
        return (yield from self._source.peek()) in ("{", "[")

    def _parsed(self, form: CallFormat, written: str) -> list[tuple[str, str, str]]:
        """Return each call's id, name and arguments."""
        assert form.parse is not None
        found = []
        try:
            require(form.parses != "JSON" or json.loads(written))
            parsed = encodable(form.parse(written, self._offered.tools or None))
            for call in parsed if isinstance(parsed, list) else [parsed]:
                name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
                require((name in self.schemas or name.split() == [name]) and call.keys() <= _FIELDS)
                found.append((str(call.get("id") or ""), name, as_json(arguments)))
        except Exception:  # each of mlx-lm's parsers fails in its own way
            return []
        return found
