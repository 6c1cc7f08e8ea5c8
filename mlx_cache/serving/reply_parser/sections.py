"""Reading a reply in which markers set thinking and calls apart from the text."""

from collections.abc import Callable
from typing import Any

from mlx_cache.serving.events import Event, Text, Thinking
from mlx_cache.serving.reply_parser.call_formats import CallFormat
from mlx_cache.serving.reply_parser.calls import Calls
from mlx_cache.serving.reply_parser.source import Reading, Source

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
    ) -> None:
        self._source, self._emit, self._calls, self._formats = source, emit, calls, formats
        self._think_start, self._moves = tokenizer.think_start, _moves(tokenizer, formats)
        self._state = TEXT
        self._is_inside_line = False  # of the text

    def read(self, state: str) -> Reading[None]:
        source, self._state = self._source, state
        yield from self._read_unmarked_calls()
        while not self._calls.are_complete:
            moves = self._moves.get(self._state, {})
            if not (marker := (yield from source.until(tuple(moves), self._write))):
                return
            if marker == self._think_start and self._is_inside_line:  # it is only mentioned
                self._write(marker)
            elif moves[marker] != CALL:
                self._state = moves[marker]
            elif (yield from self._read_call(marker)):
                self._state, self._is_inside_line = TEXT, False
                yield from self._read_unmarked_calls()
            else:
                self._state = THINKING if self._state == THINKING else TEXT
                self._write(marker)
        yield from self._calls.await_end()

    def _read_call(self, marker: str) -> Reading[bool]:
        for form in self._formats:
            if form.start == marker and (yield from self._calls.read(form)):
                return True
        return False

    def _read_unmarked_calls(self) -> Reading[None]:
        while self._state == TEXT and not self._calls.are_complete:
            if not (yield from self._read_call("")):
                return

    def _write(self, text: str) -> None:
        if self._state == THINKING:
            self._emit(Thinking(text))
        elif self._state == TEXT:
            self._emit(Text(text))
            _, line_break, line = text.rpartition("\n")
            self._is_inside_line = bool(line.strip()) or (self._is_inside_line and not line_break)


def _moves(tokenizer: Any, formats: list[CallFormat]) -> dict[str, dict[str, str]]:
    """For each state, the state that each marker leads to."""
    own = {state: dict(edges) for state, edges in tokenizer.response_transitions.items()}
    moves = {TEXT: dict.fromkeys(tokenizer.structural_markers, TEXT)}
    if not any(CALL in edges.values() for edges in own.values()):
        moves[TEXT] |= {form.start: CALL for form in formats if form.start}
    if tokenizer.has_thinking:
        moves[TEXT][tokenizer.think_start] = THINKING
        moves[THINKING] = {form.start: CALL for form in formats if form.is_marked}
        moves[THINKING][tokenizer.think_end] = TEXT
    return {state: moves.get(state, {}) | own.get(state, {}) for state in moves.keys() | own.keys()}
