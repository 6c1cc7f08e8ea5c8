"""Reading a reply in which markers set thinking and calls apart from the text."""

from collections.abc import Callable

from mlx_cache.chat.dialect import Dialect
from mlx_cache.chat.formats import ThinkingMarkers
from mlx_cache.chat.replies.events import Event, Text, Thinking
from mlx_cache.chat.replies.parsing.calls import Calls
from mlx_cache.chat.replies.parsing.markup import read_markup
from mlx_cache.chat.replies.parsing.source import Reading, Source


class SectionReader:
    """The line breaks that a template puts around thinking and calls are no part of the text."""

    def __init__(
        self,
        source: Source,
        emit: Callable[[Event], None],
        calls: Calls,
        dialect: Dialect,
        *,
        is_typed: bool,
    ) -> None:
        self._source, self._emit, self._calls, self._is_typed = source, emit, calls, is_typed
        self._formats = dialect.call_formats(has_tools=bool(calls.offered.schemas))
        self._thinking = dialect.thinking or ThinkingMarkers("", "")
        self._silent_markers = dialect.silent_markers
        starts = (self._thinking.start, *(form.marker for form in self._formats))
        self._markers = (*filter(None, starts), *self._silent_markers)
        self._drafts_end = 0  # a position in the source, before which calls are only thinking
        self._is_inside_line = False  # of the text
        self._line_breaks = ""  # they are text unless a call follows
        self._is_after_call = False  # and no text has come since

    def read(self, *, begins_thinking: bool) -> Reading[None]:
        source, thinking = self._source, self._thinking
        if begins_thinking:
            yield from self._read_thinking()
        elif thinking.is_rendered:
            yield from source.span("\n", len(thinking.padding[2]))
        yield from self._read_unmarked_calls()
        while not self._calls.are_complete:
            if self._is_typed:
                yield from self._read_typed_answer()
            if not (marker := (yield from source.until(self._markers, self._write))):
                self._emit(Text("" if self._is_after_call else self._line_breaks))
                return
            if marker == thinking.start and not self._is_inside_line:  # else it is only mentioned
                self._emit(Text("" if self._is_after_call else self._line_breaks))
                self._line_breaks = ""
                yield from self._read_thinking()
            elif (yield from self._read_call(marker, self._calls)):
                yield from self._read_unmarked_calls()
            elif marker not in self._silent_markers:
                self._write(marker)
        yield from self._calls.await_end()

    def read_exactly(self, *, begins_thinking: bool) -> Reading[None]:
        """Read any thinking, and then an answer in which every character counts."""
        source, thinking = self._source, self._thinking
        if begins_thinking or (
            thinking.is_rendered and (yield from read_markup(source, thinking.start))
        ):
            yield from self._read_thinking()
        yield from source.until((), lambda text: self._emit(Text(text)))

    def _read_thinking(self) -> Reading[None]:
        """Read through the end of the thinking, or up to calls that end the reply inside it."""
        source, end = self._source, self._thinking.end
        after_start, before_end, after_end = self._thinking.padding
        ends = (before_end + end, end)
        starts = [form.marker for form in self._formats if form.is_marked]
        yield from source.take(after_start)
        while found := (yield from source.until((*ends, *starts), self._think)):
            if found in ends:
                yield from source.span("\n", len(after_end))
                return
            if (yield from source.ahead(self._are_last_calls(found))):
                source.rewind(source.mark() - 1)
                self._markers += (end,)  # which may still follow the calls
                self._silent_markers += (end,)
                return
            self._think(found)

    def _read_typed_answer(self) -> Reading[None]:
        """Read all the rest as text if the JSON comes next, since its strings may hold any
        marker."""
        if space := (yield from self._source.space()):
            self._write(space)
        if not (yield from self._source.sees(*self._markers)):
            yield from self._source.until((), self._write)

    def _are_last_calls(self, marker: str) -> Reading[bool]:
        """Tell whether whole calls end the reply, after a marker in the thinking. If the thinking
        or the reply goes on, they were drafts."""
        source, mark, trial = self._source, self._source.mark(), self._calls.trial()
        if source.position < self._drafts_end or not source.may_look_far:
            return False
        starts, are_whole = [form.marker for form in self._formats], False
        while marker and (are_whole := (yield from self._read_call(marker, trial))):
            yield from source.space()
            marker = yield from source.take(*starts)
        # A draft that breaks off would have the real call, after the thinking, as its last value.
        _, end, after_thinking = source.since(mark).partition(self._thinking.end)
        if end and source.is_over_budget:  # the marker was forced into the call
            return False
        if any(start and start in after_thinking for start in starts):
            return False
        self._drafts_end = source.position
        yield from source.take(self._thinking.end)
        yield from source.space()
        return are_whole and not (yield from source.peek()) and not source.is_cut_short

    def _read_call(self, marker: str, calls: Calls) -> Reading[bool]:
        for form in self._formats:
            if form.marker == marker and (yield from calls.read(form)):
                if calls is self._calls:
                    self._line_breaks, self._is_inside_line, self._is_after_call = "", False, True
                return True
        return False

    def _read_unmarked_calls(self) -> Reading[None]:
        while not self._calls.are_complete and (yield from self._read_call("", self._calls)):
            pass

    def _think(self, text: str) -> None:
        self._emit(Thinking(text))

    def _write(self, text: str) -> None:
        _, line_break, line = text.rpartition("\n")
        self._is_inside_line = bool(line.strip()) or (self._is_inside_line and not line_break)
        kept = text.rstrip("\n") if self._calls.offered.schemas or self._is_after_call else text
        if kept:
            self._emit(Text(self._line_breaks + kept))
            self._line_breaks, self._is_after_call = "", False
        self._line_breaks += text[len(kept) :]
