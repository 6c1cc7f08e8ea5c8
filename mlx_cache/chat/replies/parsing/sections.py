"""Reading a reply in which markers set thinking and calls apart from the text."""

from collections.abc import Callable
from typing import Any

from mlx_cache.chat.replies.events import Event, Text, Thinking
from mlx_cache.chat.replies.parsing.call_formats import CallFormat
from mlx_cache.chat.replies.parsing.calls import Calls
from mlx_cache.chat.replies.parsing.source import Reading, Source

# These are mlx-lm's names. A model may have further states, whose text is not shown.
TEXT, THINKING, CALL = "normal", "reasoning", "tool"


class SectionReader:
    def __init__(
        self,
        source: Source,
        emit: Callable[[Event], None],
        calls: Calls,
        tokenizer: Any,
        formats: list[CallFormat],
        *,
        is_typed: bool,
    ) -> None:
        self._source, self._emit, self._calls, self._formats = source, emit, calls, formats
        self._think_start, self._moves = tokenizer.think_start, _moves(tokenizer, formats)
        self._think_end, self._is_typed = tokenizer.think_end, is_typed
        self._state = TEXT
        self._drafts_end = 0  # a position in the source, before which calls are only thinking
        self._is_inside_line = False  # of the text

    def read(self, state: str) -> Reading[None]:
        source, self._state = self._source, state
        yield from self._read_unmarked_calls()
        while not self._calls.are_complete:
            moves = self._moves.get(self._state, {})
            if self._is_typed and self._state == TEXT:
                yield from self._read_typed_answer()
            if not (marker := (yield from source.until(tuple(moves), self._write))):
                return
            if marker == self._think_start and self._is_inside_line:  # it is only mentioned
                self._write(marker)
            elif moves[marker] != CALL:
                self._state = moves[marker]
            elif self._state == THINKING and not (yield from self._are_last_calls(marker)):
                self._write(marker)
            elif (yield from self._read_call(marker, self._calls)):
                self._state, self._is_inside_line = TEXT, False
                yield from self._read_unmarked_calls()
            else:
                self._state = TEXT
                self._write(marker)
        yield from self._calls.await_end()

    def _read_typed_answer(self) -> Reading[None]:
        """Read all the rest as text if the JSON comes next, since its strings may hold any
        marker."""
        if space := (yield from self._source.space()):
            self._write(space)
        if not (yield from self._source.sees(*self._moves[TEXT])):
            yield from self._source.until((), self._write)

    def _are_last_calls(self, marker: str) -> Reading[bool]:
        """Tell whether whole calls end the reply, after a marker in the thinking. If the thinking
        or the reply goes on, they were drafts. They stay unread."""
        source, mark, trial = self._source, self._source.mark(), self._calls.trial()
        if source.position < self._drafts_end or not source.may_look_far:
            return False
        starts, are_whole = [form.start for form in self._formats], False
        while marker and (are_whole := (yield from self._read_call(marker, trial))):
            while (yield from self._read_call("", trial)):
                pass
            yield from source.space()
            marker = yield from source.take(*starts)
        # A draft that breaks off would have the real call, after the thinking, as its last value.
        after_thinking = source.since(mark).partition(end)[2] if (end := self._think_end) else ""
        if not any(start and start in after_thinking for start in starts):
            self._drafts_end = source.position
            yield from source.take(self._think_end)
            yield from source.space()
            if are_whole and not (yield from source.peek()) and not source.is_cut_short:
                source.rewind(mark)
                return True
        source.rewind(mark)
        return False

    def _read_call(self, marker: str, calls: Calls) -> Reading[bool]:
        for form in self._formats:
            if form.start == marker and (yield from calls.read(form)):
                return True
        return False

    def _read_unmarked_calls(self) -> Reading[None]:
        while self._state == TEXT and not self._calls.are_complete:
            if not (yield from self._read_call("", self._calls)):
                return

    def _write(self, text: str) -> None:
        if self._state == THINKING:
            self._emit(Thinking(text))
        elif self._state == TEXT:
            self._emit(Text(text))
            _, line_break, line = text.rpartition("\n")
            self._is_inside_line = bool(line.strip()) or (self._is_inside_line and not line_break)


def _moves(tokenizer: Any, formats: list[CallFormat]) -> dict[str, dict[str, str]]:
    """Return, for each state, the state that each marker leads to."""
    own = {state: dict(edges) for state, edges in tokenizer.response_transitions.items()}
    moves = {TEXT: dict.fromkeys(tokenizer.structural_markers, TEXT)}
    if not any(CALL in edges.values() for edges in own.values()):
        moves[TEXT] |= {form.start: CALL for form in formats if form.start}
    if tokenizer.has_thinking:
        moves[TEXT][tokenizer.think_start] = THINKING
        moves[THINKING] = {form.start: CALL for form in formats if form.is_marked}
        moves[THINKING][tokenizer.think_end] = TEXT
    return {state: moves.get(state, {}) | own.get(state, {}) for state in moves.keys() | own.keys()}
