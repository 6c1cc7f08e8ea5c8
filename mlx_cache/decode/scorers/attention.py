"""Keep what the recent queries attend to (after SnapKV)."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_cache import checks
from mlx_cache.errors import InputError

_NEGLIGIBLE = 1e-4


@dataclass(frozen=True)
class AttentionScorer:
    """A row scores as the best of the ``kernel_size`` around it, so that phrases stay whole.

    It also scores at least ``decay`` times the row before it: a model that quotes a passage
    attends to its start first, and to the rest only as it writes.
    """

    kernel_size: int = 7
    decay: float = 0.0

    def __post_init__(self) -> None:
        checks.whole("kernel_size", self.kernel_size)
        if checks.non_negative("decay", self.decay) >= 1:
            raise InputError(f"decay must be less than 1, not {self.decay}")
        if self.kernel_size % 2 == 0:
            raise InputError(f"kernel_size must be odd, to have a centre, not {self.kernel_size}")

    def __call__(self, keys: mx.array, queries: mx.array) -> mx.array:
        batch, kv_heads, num_rows, width = keys.shape
        logits = (queries * width**-0.5).reshape(batch, kv_heads, -1, width) @ keys.swapaxes(2, 3)
        by_group = logits.reshape(batch, kv_heads, -1, queries.shape[2], num_rows)
        attention = mx.softmax(by_group.max(axis=2), axis=-1).mean(axis=2)
        reach = self.kernel_size // 2
        padded = mx.pad(attention, [(0, 0), (0, 0), (reach, reach)])
        shifted = [padded[..., shift : shift + num_rows] for shift in range(self.kernel_size)]
        return _carried_forward(mx.stack(shifted).max(axis=0), self.decay)


def _carried_forward(scores: mx.array, decay: float) -> mx.array:
    """Carry each score to later rows, doubling the distance at each pass."""
    distance = 1
    while distance < scores.shape[-1] and decay**distance > _NEGLIGIBLE:
        earlier = mx.pad(scores[..., :-distance], [(0, 0), (0, 0), (distance, 0)])
        scores, distance = mx.maximum(scores, decay**distance * earlier), 2 * distance
    return scores
