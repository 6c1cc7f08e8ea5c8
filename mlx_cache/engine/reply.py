"""A reply as it grows, with the checkpoints that are wanted inside it."""

from collections.abc import Callable

from mlx_cache.engine.planner import REPLY_STRIDE
from mlx_cache.engine.request import Request
from mlx_cache.layers import LayerState, state


class Reply:
    """Checkpoints are only held here, not copied: most are dropped again a few tokens later."""

    def __init__(self, request: Request) -> None:
        route = request.route
        self.tokens: list[int] = []
        self.checkpoints: dict[int, LayerState] = {}
        self._position, self._step = len(route.tokens), route.options.prefill_step_size
        # While the compiled step runs, the state is inside it.
        is_watched = request.stores and not route.options.compiled
        self._layers = state.checkpointed(request.cache) if is_watched else []
        self._recall: Callable[[], LayerState] | None = None

    def before_step(self) -> None:
        if not self._layers or not self.tokens:
            return
        self._recall = state.remember(self._layers)
        if self._position % REPLY_STRIDE == 0 or self._position % self._step == 0:
            self.checkpoints[self._position] = state.hold(self._layers)
            stale = self._position - 2 * REPLY_STRIDE
            if stale % self._step:
                self.checkpoints.pop(stale, None)

    def add(self, token: int, *, is_end_token: bool) -> None:
        """The token has been fed already, as mlx-lm does before it yields one."""
        if is_end_token and self._recall:  # the next prompt may have another there, or none
            self.checkpoints[self._position] = self._recall()
        self.tokens.append(token)
        self._position += 1
