"""The state that a request sets aside as it runs, because later steps would overwrite it."""

from collections.abc import Callable

from mlx_cache.engine.plan import REPLY_STRIDE
from mlx_cache.engine.runner import Cache, ModelRunner
from mlx_cache.store import Checkpoint


class Captures:
    """Checkpoints stay on the device until a commit copies them. Most of those in a reply are
    dropped again a few tokens later."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._checkpoints: dict[int, Checkpoint] = {}
        self._strides: list[int] = []  # the positions of the reply's latest checkpoints
        self._undo: Callable[[], Checkpoint] | None = None

    def take(self, position: int, cache: Cache) -> None:
        self._checkpoints[position] = self._runner.checkpoint(cache)

    def before_step(self, position: int, cache: Callable[[], Cache], *, can_undo: bool) -> None:
        runner = self._runner
        if not runner.needs_checkpoint:
            return
        self._undo = runner.remember(cache()) if can_undo else None
        if position % runner.schedule.step == 0:
            self.take(position, cache())
        elif position % REPLY_STRIDE == 0:
            self.take(position, cache())
            self._strides.append(position)
            if len(self._strides) > 2:
                self._checkpoints.pop(self._strides.pop(0), None)

    def recall(self, position: int) -> None:
        """Keep the state from before the last decode step, which was at that position."""
        if self._undo:
            self._checkpoints[position] = self._undo()

    def hand_over(self, start: int, end: int) -> dict[int, Checkpoint]:
        """Give up the checkpoints in ``(start, end]``, and forget the earlier ones."""
        held = self._checkpoints
        self._checkpoints = {at: state for at, state in held.items() if at > end}
        return {at: state for at, state in held.items() if start < at <= end}
