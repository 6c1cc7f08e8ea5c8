"""Deciding whether what follows a call's marker is a call, and counting those that are."""

from collections.abc import Callable

from mlx_cache.chat.formats import CallFormat
from mlx_cache.chat.replies.events import Event
from mlx_cache.chat.replies.parsing.call import Call, UnreadableError, require
from mlx_cache.chat.replies.parsing.call_reader import CallReader
from mlx_cache.chat.replies.parsing.markup import read_markup
from mlx_cache.chat.replies.parsing.offered import OfferedTools
from mlx_cache.chat.replies.parsing.source import Reading, Source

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
        self._source, self._emit, self.offered, self._limit = source, emit, offered, limit
        self._count, self._is_trial = 0, False

    def trial(self) -> "Calls":
        """Return a reader that only finds where whole calls end. It reports, counts and checks
        none."""
        calls = Calls(self._source, lambda _: None, self.offered, 0 if self._limit == 0 else None)
        calls._is_trial = True
        return calls

    @property
    def are_complete(self) -> bool:
        """Tell whether the reply has all the calls that it may have."""
        return 0 < self._count == self._limit

    def read(self, form: CallFormat, name: str = "") -> Reading[bool]:
        """Read the calls that follow the format's marker, through the markup that ends them.
        ``name`` is the tool that a message's header has named."""
        source, count = self._source, self._count
        reader = CallReader(source, form, self.offered.parameters)
        opening = form.opening.removeprefix(form.marker)
        is_found = yield from self._stream(reader, form.marker, opening, name, form.is_marked)
        while self._count > count:
            mark, count = source.mark(), self._count
            if (yield from reader.read_end()):
                break
            yield from read_markup(source, form.between_calls or "")
            yield from source.space()
            # A format whose calls have no markup of their own could take prose for one.
            is_marked = bool(form.end.strip()) and form.is_marked
            lead = form.opening.removesuffix(form.before_name.lstrip())
            if self.are_complete or not (
                yield from self._stream(reader, lead, form.before_name, "", is_marked)
            ):
                source.rewind(mark)
        return is_found

    def await_end(self) -> Reading[None]:
        """Wait for the token after the last call. If the model's end token comes next, it must be
        generated, since the next turn's prompt has it."""
        yield from self._source.span(r"\s", _MAX_LAST_SPACE)
        yield from self._source.peek()

    def _stream(
        self, reader: CallReader, lead: str, opening: str, name: str, is_marked: bool
    ) -> Reading[bool]:
        """Read and report a call that follows the markup ``lead``. A call that breaks off or
        proves wrong after the client has been told of it is left unfinished, so that it cannot pass
        for a whole one. The rest of it is then read as text."""
        if self._limit == 0:
            return False
        source, offered, mark = self._source, self.offered, self._source.mark()

        def may_stream(name: str) -> bool:
            return not self._is_trial and offered.may_stream(name, lead + source.since(mark))

        call = Call(source, self._emit, may_stream)
        call.name = name
        try:
            yield from reader.read(call, opening, is_marked=is_marked)
            arguments, written = call.arguments + call.last_piece, lead + source.since(mark)
            require(self._is_trial or offered.accepts(call.name, arguments, written))
        except UnreadableError:
            source.rewind(call.read_to if call.has_begun else mark)
            if call.has_begun:
                call.end(is_whole=False)
            return call.has_begun
        call.write(call.last_piece)
        call.end(is_whole=True)
        self._count += 1
        return True
