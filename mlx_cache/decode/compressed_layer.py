"""The stand-in for a full-attention layer's cache, which holds fewer rows than it has seen."""

import functools
from collections.abc import Callable
from typing import Any, Self

import mlx.core as mx
from mlx_lm.models.cache import create_attention_mask

from mlx_cache.decode.compressor import KVCompressor
from mlx_cache.errors import UnsupportedError

_GROWTH = 256  # spare rows, added at a time while decoding under the budget
_MAX_HEADROOM = 128  # decode steps between two compressions


class CompressedLayer:
    """A layer that has seen ``offset`` tokens, and holds ``num_rows`` of them.

    Keys stay rotated for their own positions. An attribute named ``bits`` would select mlx-lm's
    quantized attention.
    """

    def __init__(self, compressor: KVCompressor, rows: dict[str, mx.array], offset: int) -> None:
        self.compressor = compressor
        self.offset = self.num_rows = offset
        self._buffers = [rows["keys"], rows["values"]] if rows else []
        self._queries: list[mx.array] = []
        self._scale = 1.0
        self._unobserved: mx.array | None = None  # the keys last fetched, until attention is seen

    @property
    def state(self) -> list[mx.array]:
        return [*self._buffers, *self._queries]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        if window_size is not None:
            raise UnsupportedError("it slides a window over a cache that keeps every token")
        return create_attention_mask(N, self.num_rows, return_array, None)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        start, end = self.num_rows, self.num_rows + keys.shape[2]
        if self._buffers and end <= self._buffers[0].shape[2]:
            for buffer, new in zip(self._buffers, (keys, values), strict=True):
                buffer[:, :, start:end] = new
        else:
            spare = min(_GROWTH, self.compressor.budget + 1 - end) if end - start == 1 else 0
            old = self.rows() or [keys[:, :, :0], values[:, :, :0]]
            self._buffers = [_join(*pair, spare) for pair in zip(old, (keys, values), strict=True)]
        self.offset, self.num_rows = self.offset + end - start, end
        self._unobserved, values = self.rows()
        return self._unobserved, values

    def observe(self, queries: mx.array, keys: mx.array, scale: float, mask: Any) -> mx.array:
        """See the arguments of an attention over this layer, and return its queries."""
        if keys is not self._unobserved:
            raise UnsupportedError("it attends to other keys than those in its cache")
        if isinstance(mask, mx.array) and (mask.dtype != mx.bool_ or queries.shape[2] == 1):
            raise UnsupportedError("its attention has a mask or a bias of its own")
        wanted = self.compressor.num_queries
        self._queries.append(queries)
        if queries.shape[2] > 1:
            # Copy the last ones before attention runs. Left to itself, MLX would do so at the
            # step's end, and keep all queries of all layers until then.
            self._queries = [mx.contiguous(self._last_queries())]
            [queries] = mx.depends([queries], self._queries)
        while sum(q.shape[2] for q in self._queries[1:]) >= wanted:
            del self._queries[0]
        self._scale, self._unobserved = scale, None
        return queries

    def finish_step(self, num_tokens: int, ahead: Self | None = None) -> None:
        """Return to the budget. Only now: all layers must have as many rows as their one mask.

        ``ahead`` is a copy of this layer that has seen later tokens, whose queries judge instead.
        """
        compressor = self.compressor
        if self._unobserved is not None:
            raise UnsupportedError("it does not use mlx-lm's scaled_dot_product_attention")
        if not self._queries or not compressor.should_compress(self.num_rows):
            return
        capacity = compressor.budget
        if num_tokens == 1:  # leave room, so as not to score every row at every step
            capacity -= min(_MAX_HEADROOM, (capacity - compressor.num_protected) // 8)
        queries = (ahead or self)._last_queries()
        queries = queries * (self._scale * queries.shape[3] ** 0.5)  # scorers assume 1/√width
        keys, values = self.rows()
        result = compressor.compress(keys, values, queries, [(0, self.num_rows)], (), capacity)
        self._buffers, self.num_rows = [result.keys, result.values], result.keys.shape[2]

    def rows(self) -> list[mx.array]:
        """Return the keys and the values that are held, without the spare rows."""
        return [buffer[:, :, : self.num_rows] for buffer in self._buffers]

    def _last_queries(self) -> mx.array:
        parts, wanted = [], self.compressor.num_queries
        for queries in reversed(self._queries):
            if wanted > 0:
                parts.append(queries[:, :, -wanted:])
                wanted -= queries.shape[2]
        return mx.concatenate(parts[::-1], axis=2)


def observed(attend: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """Wrap mlx-lm's attention to show a compressed layer its queries, which no cache is given."""

    @functools.wraps(attend)
    def hook(
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        cache: Any,
        scale: float,
        mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> mx.array:
        if isinstance(cache, CompressedLayer):
            queries = cache.observe(queries, keys, scale, mask)
        return attend(queries, keys, values, cache, scale, mask, *args, **kwargs)

    return hook


def _join(old: mx.array, new: mx.array, num_spare: int) -> mx.array:
    spare = mx.zeros((*new.shape[:2], max(num_spare, 0), new.shape[3]), new.dtype)
    return mx.concatenate([old, new, spare], axis=2)
