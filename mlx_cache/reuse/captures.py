"""The state that a request sets aside as it runs, because later steps would overwrite it."""

from collections.abc import Callable, Mapping
from typing import Any

from mlx_cache.reuse.checkpoints import (
    STRIDES_HELD,
    is_reply_checkpoint,
    is_stride,
    outdated_strides,
    window_ranges,
)
from mlx_cache.reuse.passes import UNBOUNDED, Plan
from mlx_cache.reuse.runner import Cache, ModelRunner
from mlx_cache.store import Checkpoint, WindowRows
from mlx_cache.store.backends import Arrays

_RING_MARGIN = 3  # mlx-lm's first decode step feeds two tokens
_UNREAD_STRIDES = 8  # two of the widest drafts


class Captures:
    """Checkpoints and window rows. They stay on the device until a commit copies them."""

    def __init__(self, runner: ModelRunner, block_size: int, position: int) -> None:
        self._runner, self._block_size = runner, block_size
        self._checkpoints: dict[int, Checkpoint] = {}
        self._deferred: dict[int, Callable[[], Checkpoint]] = {}  # strides inside a draft's pass
        self._window_rows: list[WindowRows] = []
        self._prefilled = position
        self._rows_end = position  # window rows before this have been captured or passed over
        self._last_step: int | None = None  # a checkpoint held only in case the prefill ends early
        self._strides: list[int] = []  # the positions of the reply's latest checkpoints
        self._undo: Callable[[], Checkpoint] | None = None
        self._is_frugal = False  # memory is short, so nothing is held just in case
        self.read_position = UNBOUNDED  # a reader that may end the reply has come this far

    def arrays(self) -> list[Arrays]:
        """List all the arrays that are held."""
        checkpoints = [checkpoint.arrays for checkpoint in self._checkpoints.values()]
        return [*checkpoints, *(rows.arrays for rows in self._window_rows)]

    def num_due(self, *, is_replying: bool) -> int:
        """Count the checkpoints that wait to be computed, each of which may hold an earlier one
        until then, and the strides that a reply has yet to take."""
        takes_strides = is_replying and not (self._is_frugal or self._runner.window)
        return len(self._deferred) + takes_strides * max(0, STRIDES_HELD - len(self._strides))

    def economize(self) -> None:
        self._is_frugal = True
        self.forget_strides()

    def take(self, position: int, cache: Cache) -> None:
        """Capture what it takes to resume where the cache is now."""
        self._take_window_rows(cache, self._rows_end, position)
        self._checkpoints[position] = self._runner.checkpoint(cache)

    def take_restored(self, position: int, cache: Cache) -> None:
        """A checkpoint has been restored. Capture it, to copy it into memory or into rows."""
        self._rows_end = max(0, position - self._runner.window)
        self.take(position, cache)

    def on_prefill(
        self, position: int, cache: Cache, plan: Plan, inside: Mapping[int, Any]
    ) -> None:
        runner = self._runner
        if runner.window:
            cheap = () if self._is_frugal else plan.cheap_checkpoints
            for at in (at for at in cheap if self._prefilled < at <= position):
                self._checkpoints[at] = runner.checkpoint_inside(cache, at, None)
            self._prefilled = position
            resumable = 0 if self._is_frugal else position  # in case the prefill ends early
            wanted = window_ranges(plan, resumable, runner.window, self._block_size)
            self._window_rows = [
                rows
                for rows in self._window_rows
                if any(start < rows.end and rows.start < end for start, end in wanted)
            ]
            for start, end in wanted:
                self._take_window_rows(cache, max(start, self._rows_end), min(end, position))
            return
        for at, state in inside.items():
            self._checkpoints[at] = runner.checkpoint_inside(cache, at, state)
        if self._last_step is not None:
            self._checkpoints.pop(self._last_step, None)
        self._last_step = (
            None if position in plan.checkpoints | plan.cheap_checkpoints else position
        )
        self.take(position, cache)

    def before_step(
        self,
        position: int,
        cache: Callable[[], Cache],
        compute: Callable[[], Checkpoint] | None,
        *,
        can_undo: bool,
    ) -> None:
        """Inside a draft's pass, the state here has to be computed. Most strides are dropped
        unused, so ``compute`` is called only for those that are stored."""
        runner = self._runner
        if runner.window:  # copy the reply's rows out before the ring wraps over them
            if position - self._rows_end > runner.window - _RING_MARGIN:
                self._take_window_rows(cache(), self._rows_end, position)
            return
        self._undo = compute or (runner.remember(cache()) if can_undo else None)
        if is_reply_checkpoint(position, runner.schedule):
            self.take(position, cache())
        elif is_stride(position, runner.schedule) and not self._is_frugal:
            if compute:
                self._deferred[position] = compute
            else:
                self.take(position, cache())
            self._strides.append(position)
            self.drop_strides()

    def forget_undo(self) -> None:
        self._undo = None

    def recall(self, position: int) -> None:
        """Keep the state from before the last decode step, which was at that position."""
        if self._undo:
            self._checkpoints[position] = self._undo()
            self._strides = [at for at in self._strides if at != position]
            self._deferred.pop(position, None)

    def drop_strides(self, end: int | None = None) -> None:
        """Drop the outdated strides. ``end`` is where the reply has ended, if it has.

        Drafts run ahead of the reader, who may still find a stop word behind them. So the latest
        strides up to the reader's position stay too, and until the end those that follow them.
        """
        read = [at for at in self._strides if at <= self.read_position]
        kept = set(read) - outdated_strides(read, end)
        kept.update(() if end else self._strides[len(read) :][-_UNREAD_STRIDES:])
        self._drop(outdated_strides(self._strides, end) - kept)

    def forget_strides(self) -> None:
        self._drop(set(self._strides))

    def hand_over(self, start: int, end: int) -> tuple[dict[int, Checkpoint], list[WindowRows]]:
        """Give up what lies in ``(start, end]``, and forget what is earlier."""
        for at in [at for at in self._deferred if at <= end]:
            self._checkpoints[at] = self._deferred.pop(at)()
        checkpoints, rows, self._last_step = self._checkpoints, self._window_rows, None
        self._checkpoints = {at: state for at, state in checkpoints.items() if at > end}
        self._window_rows = [piece for piece in rows if piece.end > end]
        given = {at: state for at, state in checkpoints.items() if start < at <= end}
        return given, [piece for piece in rows if piece.start < end]

    def _drop(self, strides: set[int]) -> None:
        for at in strides:
            self._strides.remove(at)
            self._checkpoints.pop(at, None)
            self._deferred.pop(at, None)

    def _take_window_rows(self, cache: Cache, start: int, end: int) -> None:
        if self._runner.window and start < end:
            self._window_rows.append(self._runner.window_rows(cache, start, end))
            self._rows_end = end
