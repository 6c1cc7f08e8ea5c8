"""One guidance branch of one request: its cached features, and the pass that updates them.

The canvas is the left-padded prompt followed by the response. The paper also keeps the prompt's
attention and MLP outputs, and runs the prompt through the first layer at every step. Neither can
reach the response before the next prompt refresh overwrites it, so between refreshes only the
response's rows pass through the model, and the prompt is only keys and values.

All of this happens within a window of the canvas. Columns before it are only keys and values too,
and exact ones.
"""

import math
from dataclasses import dataclass

import mlx.core as mx

from mlx_cache.diffusion.adapter import LayerAdapter, ModelAdapter
from mlx_cache.diffusion.canvas import Canvas
from mlx_cache.diffusion.feature_cache import FeatureCache


@dataclass
class _Features:
    """What one layer keeps."""

    keys: mx.array  # (B, H, L, D), of the canvas up to the window's end
    values: mx.array
    attention: mx.array  # (B, G, W), of the response within the window
    mlp: mx.array


class Branch:
    def __init__(
        self, model: ModelAdapter, prompt: mx.array, canvas: Canvas, cache: FeatureCache | None
    ) -> None:
        self._model, self._prompt, self._whole_canvas, self._cache = model, prompt, canvas, cache
        self._features: dict[int, _Features] = {}  # by layer
        self._next_step = 0

    def move(self, start: int, end: int, num_kept: int, num_response: int) -> None:
        """Set the window, whose last ``num_response`` columns count as the response.

        The next call computes every column from ``num_kept`` to ``end``.
        """
        self._start, self._end, self._num_response = start, end, num_response
        self._stale_from: int | None = num_kept
        room = [(0, 0), (0, 0), (0, end - num_kept), (0, 0)]
        for cached in self._features.values():
            cached.keys = mx.pad(cached.keys[:, :, :num_kept], room)
            cached.values = mx.pad(cached.values[:, :, :num_kept], room)

    def __call__(self, response: mx.array, step: int) -> mx.array:
        """Return the last layer's output ``(B, num_response, W)``, given the whole response's
        tokens."""
        cache = self._cache
        first, num_fresh = self._plan(step)
        self._canvas = self._whole_canvas.seen_from(first, self._end)
        tokens = mx.concatenate([self._prompt, response], axis=1)[:, first : self._end]
        positions = self._canvas.positions[:, first:]
        x = self._model.embed(tokens, positions)
        for index, layer in enumerate(self._model.layers):
            if cache is None or index == 0 or num_fresh == self._num_response:
                x = self._refresh(index, layer, x, positions)
            else:
                x = self._patch(self._features[index], layer, x, positions, num_fresh, cache)
        # What the next steps may never read must not pile up as a lazy graph.
        mx.async_eval([vars(features) for features in self._features.values()])
        return x[:, -self._num_response :]

    def _plan(self, step: int) -> tuple[int, int]:
        """Return the first column to run, and how many of the response's rows to recompute."""
        cache, num_rows = self._cache, self._num_response
        steps = range(self._next_step, step + 1)  # a branch that sat out a refresh makes up for it
        self._next_step = step + 1
        stale_from, self._stale_from = self._stale_from, None
        if stale_from is not None:
            return stale_from, num_rows
        if cache is None:
            return self._start, num_rows
        first = self._start if any(map(cache.refresh_prompt, steps)) else self._end - num_rows
        if not any(map(cache.refresh_gen, steps)):
            num_rows = math.floor(cache.transfer_ratio * num_rows + 1e-9)  # 0.29 × 100 is 28.99…
        return first, num_rows

    def _refresh(
        self, index: int, layer: LayerAdapter, x: mx.array, positions: mx.array
    ) -> mx.array:
        """Compute all of ``x``, which is the canvas or its last columns."""
        queries, keys, values = layer.project(x, positions)
        if positions.shape != self._canvas.positions.shape:
            cached = self._features[index]
            cached.keys[:, :, -x.shape[1] :] = keys
            cached.values[:, :, -x.shape[1] :] = values
            keys, values = cached.keys, cached.values
        attention = layer.attend(queries, keys, values, self._canvas.mask(positions))
        h = layer.add_attention(x, attention)
        mlp = layer.mlp(h)
        if self._cache is not None:
            self._cache.rows_computed += positions.size
        if self._cache is not None or self._start:
            self._features[index] = _Features(
                mx.contiguous(keys), mx.contiguous(values), self._keep(attention), self._keep(mlp)
            )
        return layer.add_mlp(h, mlp)

    def _patch(
        self,
        cached: _Features,
        layer: LayerAdapter,
        x: mx.array,
        positions: mx.array,
        num_fresh: int,
        cache: FeatureCache,
    ) -> mx.array:
        """Compute ``num_fresh`` of the response's rows, and the prompt's if ``x`` has them."""
        batch_size, num_rows = positions.shape
        num_prompt = num_rows - self._num_response
        if num_prompt + num_fresh == 0:
            return layer.add_mlp(layer.add_attention(x, cached.attention), cached.mlp)

        batch = mx.arange(batch_size)[:, None]
        rows = mx.broadcast_to(mx.arange(num_prompt), (batch_size, num_prompt))
        values = layer.values(x)
        if num_fresh:
            before = cached.values[:, :, -self._num_response :]
            moved = cache.select(values[:, :, num_prompt:], before, num_fresh)
            rows = mx.concatenate([rows, num_prompt + moved.astype(mx.int32)], axis=1)
        cache.rows_computed += rows.size

        positions = positions[batch, rows]
        queries, keys, _ = layer.project(x[batch, rows], positions)
        cached.keys[batch, :, cached.keys.shape[2] - num_rows + rows] = keys.swapaxes(1, 2)
        cached.values[:, :, -num_rows:] = values

        def merged(old: mx.array, fresh: mx.array) -> mx.array:
            whole = mx.pad(old, [(0, 0), (num_prompt, 0), (0, 0)]) if num_prompt else old
            whole[batch, rows] = fresh
            return whole

        mask = self._canvas.mask(positions)
        attention = merged(
            cached.attention, layer.attend(queries, cached.keys, cached.values, mask)
        )
        h = layer.add_attention(x, attention)
        mlp = merged(cached.mlp, layer.mlp(h[batch, rows]))
        cached.attention, cached.mlp = self._keep(attention), self._keep(mlp)
        return layer.add_mlp(h, mlp)

    def _keep(self, output: mx.array) -> mx.array:
        """Return the response's rows, in a buffer that does not hold the prompt's alive."""
        return mx.contiguous(output[:, -self._num_response :])
