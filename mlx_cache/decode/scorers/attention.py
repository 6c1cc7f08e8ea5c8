"""Keep what the recent queries attend to (after SnapKV)."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_cache.errors import InputError
from mlx_cache.inputs import checks


@dataclass(frozen=True)
class AttentionScorer:
    """A row scores as the best of the ``kernel_size`` around it, so that phrases stay whole.

    An attended row also lifts the ``num_following`` after those: a model that quotes a passage
    attends to its start first, and to the rest only as it writes.
    """

    kernel_size: int = 7
    num_following: int = 0

    def __post_init__(self) -> None:
        checks.whole("kernel_size", self.kernel_size)
        checks.whole("num_following", self.num_following, minimum=0)
        if self.kernel_size % 2 == 0:
            raise InputError(f"kernel_size must be odd, to have a centre, not {self.kernel_size}")

    def __call__(self, keys: mx.array, queries: mx.array) -> mx.array:
        batch, kv_heads, num_rows, width = keys.shape
        logits = (queries * width**-0.5).reshape(batch, kv_heads, -1, width) @ keys.swapaxes(2, 3)
        by_group = logits.reshape(batch, kv_heads, -1, queries.shape[2], num_rows)
        attention = mx.softmax(by_group.max(axis=2), axis=-1).mean(axis=2)
        reach = self.kernel_size // 2
        padded = mx.pad(attention, [(0, 0), (0, 0), (reach + self.num_following, reach)])
        shifts = range(self.kernel_size + self.num_following)
        return mx.stack([padded[..., shift : shift + num_rows] for shift in shifts]).max(axis=0)
