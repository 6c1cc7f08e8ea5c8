"""One tool call, while it is being read."""

import json
import uuid
from collections.abc import Callable

from mlx_cache.chat.replies.events import Arguments, CallEnd, Event, ToolCall
from mlx_cache.chat.replies.parsing.source import Source

HELD_CHARACTERS = 100


class UnreadableError(Exception):
    """The text does not go on as a call must."""


class Call:
    """One tool call that is being read. Its arguments are written to it as JSON, spaced as
    ``json.dumps`` spaces them. The first ``HELD_CHARACTERS`` are held back, so that what turns out
    to be no call can still be text."""

    def __init__(
        self,
        source: Source,
        emit: Callable[[Event], None] = lambda _: None,
        may_stream: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """``may_stream`` is asked with the tool's name. If it says no, all is held back."""
        self.name, self.id = "", str(uuid.uuid4())
        self.pieces: list[str] = []  # of the arguments
        self.last_piece = "}"  # written last, so that the arguments do not look whole too early
        self.has_begun = False  # the client has been told of it
        self.read_to = source.mark()  # the text before this is in the arguments
        self._source, self._emit, self._may_stream = source, emit, may_stream
        self._is_held = False

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)

    def write(self, text: str) -> None:
        self.read_to = self._source.mark()
        self.pieces.append(text)
        if self.has_begun:
            self._emit(Arguments(text))
        elif not self._is_held and len(self.arguments) > HELD_CHARACTERS:
            self.begin()

    def write_in_string(self, text: str) -> None:
        self.write(as_json(text)[1:-1])

    def hold(self) -> None:
        self._is_held = True

    def begin(self) -> None:
        if not (self.has_begun or self._is_held):
            self.has_begun = bool(self.name) and self._may_stream(self.name)
            self._is_held = not self.has_begun
            if self.has_begun:
                self._emit(ToolCall(self.id, self.name, self.arguments))

    def end(self, *, is_whole: bool) -> None:
        if not self.has_begun:
            self._emit(ToolCall(self.id, self.name, self.arguments))
        self._emit(CallEnd(is_whole))


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def require(found: object) -> None:
    if not found:
        raise UnreadableError
