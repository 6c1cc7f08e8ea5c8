"""What a chunk attends to: the keys and values of finished chunks, and of earlier active ones."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_cache.decode import KVCompressor
from mlx_cache.errors import InputError

# (layer, queries, keys, values) to attention, all (batch, heads, rows, width)
Attend = Callable[[int, mx.array, mx.array, mx.array], mx.array]


class _Rows(NamedTuple):
    keys: mx.array
    values: mx.array


class ChunkContext:
    """One guidance branch's. An active chunk's rows are those of its last computed step."""

    def __init__(self, compressor: KVCompressor | None) -> None:
        self._compressor = compressor
        self._finished: dict[int, _Rows] = {}  # by layer
        self._active: dict[int, dict[int, _Rows]] = {}  # by chunk, oldest first, then by layer
        self._queries: dict[int, mx.array] = {}  # by layer, of the last pass

    def attention(self, chunk: int) -> Attend:
        """Return the ``attend`` for a pass over ``chunk``, whose rows replace its last pass's."""
        own = self._active[chunk] = {}
        seen = [self._finished, *(rows for other, rows in self._active.items() if other <= chunk)]

        def attend(layer: int, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
            if layer in own:
                raise InputError(f"the model attended twice as layer {layer}: number each apart")
            own[layer], self._queries[layer] = _Rows(keys, values), queries
            rows = _join([part[layer] for part in seen if layer in part])
            scale = queries.shape[-1] ** -0.5
            return mx.fast.scaled_dot_product_attention(queries, *rows, scale=scale)

        return attend

    def finish(self, chunk: int) -> None:
        """Keep the rows of the pass just made over ``chunk``, whose queries judge what stays."""
        for layer, rows in self._active.pop(chunk).items():
            if layer in self._finished:
                rows = _join([self._finished[layer], rows])
            num_rows = rows.keys.shape[2]
            if self._compressor is not None and self._compressor.should_compress(num_rows):
                kept = self._compressor.compress(*rows, self._queries[layer], [(0, num_rows)])
                rows = _Rows(kept.keys, kept.values)
            self._finished[layer] = rows
        mx.async_eval(self._finished)


def _join(parts: list[_Rows]) -> _Rows:
    return _Rows(*(mx.concatenate(list(arrays), axis=2) for arrays in zip(*parts, strict=True)))
