"""Attention whose scratch does not grow with the width of a step, on plain or quantized rows.

Unless MLX has a fused kernel for it, attention builds a matrix of heads × queries × keys. Here it
runs in segments, each of one key head and some of the queries, one after another. The MLPs and
experts still see the whole step. The user's model is not changed: a shallow copy of it calls
``Attention`` in place of mlx-lm's function.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import mlx.core as mx

from mlx_cache.layers import state
from mlx_cache.layers.handler import CacheType
from mlx_cache.models.batching.shared_modules import ATTENTION, rebound
from mlx_cache.models.footprint import MIN_SEGMENT_TOKENS
from mlx_cache.models.products import ALL, FOLLOWING_MX, FollowedRows, after, is_product, part_of
from mlx_cache.reuse.passes import UNBOUNDED

_STOCK_MODULES = ("mlx_lm.models.base", "mlx_vlm.models.base")
Quantized = tuple[mx.array, mx.array, mx.array]  # packed values, scales and biases


class Attention:
    """Stands for mlx-lm's attention function. It also takes quantized rows with sinks, and from a
    layer that shares another's rows."""

    def __init__(self, max_pairs: int = UNBOUNDED) -> None:
        """``max_pairs`` is the most queries × keys that all heads may score at one time."""
        self.max_pairs = max_pairs
        self.num_calls, self.has_seen_expansion = 0, False
        self.num_stray_scores = 0  # products with a cache's rows that did not come here as a mask

    def adapt(self, model: Any) -> Any:
        """Return a shallow copy of the model that attends through this object."""
        following = {"mx": FOLLOWING_MX} if self.max_pairs < UNBOUNDED else {}

        def replacements(names: dict[str, Any], used: set[str]) -> dict[str, Any]:
            if ATTENTION in used and (stock := _stock(names.get(ATTENTION))):
                return {ATTENTION: functools.partial(self._attend, stock), **following}
            expands_rows = names.get("__name__", "").endswith(".models.mla")
            return following if expands_rows and "quantized_matmul" in used else {}

        return rebound(model, replacements)

    @contextlib.contextmanager
    def following_rows(self, cache: state.Cache) -> Iterator[None]:
        """Follow what the model multiplies with this cache's rows, as latent attention does."""

        def on_scores() -> None:
            self.num_stray_scores += 1

        def fetch(update: Callable[..., Any], *rows: mx.array) -> tuple[FollowedRows, ...]:
            return tuple(FollowedRows(each, on_scores) for each in update(*rows))

        plain = [
            layer
            for _, layer, handler in state.leaves(cache)
            if handler.cache_type is CacheType.KVCACHE and "update_and_fetch" not in vars(layer)
        ]
        for layer in plain:
            layer.update_and_fetch = functools.partial(fetch, layer.update_and_fetch)
        try:
            yield
        finally:
            for layer in plain:
                del layer.update_and_fetch

    def _attend(
        self,
        stock: Callable[..., mx.array],
        queries: mx.array,
        keys: Any,
        values: Any,
        cache: Any,
        scale: float,
        mask: Any,
        sinks: mx.array | None = None,
    ) -> mx.array:
        self.num_calls += 1
        self.num_stray_scores -= is_product(mask)
        self.has_seen_expansion |= is_product(keys)
        is_plain, width = isinstance(keys, mx.array), queries.shape[2]
        _, num_key_heads, num_keys, _ = (keys if is_plain else keys[0]).shape
        is_small = width * num_keys <= self.max_pairs
        if is_small and not is_plain:
            return _on_quantized(queries, keys, values, scale, mask, sinks)
        if is_small and not is_product(keys):
            return stock(queries, keys, values, cache, scale, mask, sinks)
        if is_plain and (fused := _fused(queries, keys, values, scale, mask, sinks)) is not None:
            return fused
        size = max(MIN_SEGMENT_TOKENS, self.max_pairs * num_key_heads // num_keys)
        repeats, outputs = queries.shape[1] // num_key_heads, list[mx.array]()
        for head in range(num_key_heads):
            heads, last = slice(head * repeats, (head + 1) * repeats), next(reversed(outputs), None)
            own_keys, own_values = _one_head(queries, keys, values, head, last)
            rest = scale, mask, sinks, heads, size, last
            outputs.append(_in_segments(queries, own_keys, own_values, *rest))
        return mx.concatenate(outputs, axis=1)


def _stock(function: Any) -> Any:
    """Return the library's own attention function behind this one, or None if it is another's."""
    if isinstance(function, functools.partial):  # in a model that has been adapted before
        is_ours = isinstance(getattr(function.func, "__self__", None), Attention)
        return function.args[0] if is_ours else None

    def home(each: Any) -> str:
        return str(getattr(each, "__globals__", {}).get("__name__"))

    # A compressor on another thread wraps it for a while.
    function = inspect.unwrap(function, stop=lambda each: not home(each).startswith("mlx_cache."))
    return function if home(function) in _STOCK_MODULES else None


def _fused(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: Any, sinks: Any
) -> mx.array | None:
    """Attend with a kernel that builds no scores, if the device has one for these shapes. By itself
    MLX passes over some of them, for a way that is a little faster."""
    if is_product(mask) or is_product(keys):
        return None
    try:
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scale, mask=mask, sinks=sinks, force_fused=True
        )
    except ValueError:
        return None


def _one_head(
    queries: mx.array, keys: Any, values: Any, head: int, last: mx.array | None
) -> list[mx.array]:
    """Return the plain keys and values of one key head, which are not computed before ``last``."""
    own = slice(head, head + 1)
    if isinstance(keys, mx.array):
        return [part_of(rows, own, ALL, last) for rows in (keys, values)]
    how = _quantization(queries, keys)
    return [
        mx.dequantize(after(last, packed[:, own]), scales[:, own], biases[:, own], **how)
        for packed, scales, biases in (keys, values)
    ]


def _in_segments(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    scale: float,
    mask: Any,
    sinks: mx.array | None,
    heads: slice,
    size: int,
    last: mx.array | None,
) -> mx.array:
    """Attend with those heads on one key head's rows, with at most ``size`` queries at a time."""
    queries, sinks = queries[:, heads], None if sinks is None else sinks[heads]
    if not is_product(mask):
        own_mask = part_of(mask, heads, ALL, None)
        if (fused := _fused(queries, keys, values, scale, own_mask, sinks)) is not None:
            return fused
    width, outputs = queries.shape[2], list[mx.array]()
    count = -(-width // size)
    for start, end in pairwise(width * idx // count for idx in range(count + 1)):
        # A causal mask aligns the last query with the last key.
        seen = slice(keys.shape[2] - (width - end) if isinstance(mask, str) else None)
        last = mx.fast.scaled_dot_product_attention(
            after(last, queries[:, :, start:end]),
            keys[:, :, seen],
            values[:, :, seen],
            scale=scale,
            mask=part_of(mask, heads, slice(start, end), last),
            sinks=sinks,
        )
        outputs.append(last)
    return mx.concatenate(outputs, axis=2)


def _on_quantized(
    queries: mx.array,
    keys: Quantized,
    values: Quantized,
    scale: float,
    mask: Any,
    sinks: mx.array | None,
) -> mx.array:
    """Attend on the packed rows themselves, which is the faster way for a few queries."""
    (batch, num_heads, width, _), how = queries.shape, _quantization(queries, keys)

    def product(left: mx.array, rows: Quantized, *, transpose: bool) -> mx.array:
        by_key_head = mx.unflatten(left, 1, (rows[0].shape[1], -1))
        packed, scales, biases = (part[:, :, None] for part in rows)
        result = mx.quantized_matmul(by_key_head, packed, scales, biases, transpose, **how)
        return result.reshape(batch, num_heads, width, -1)

    scores = product(queries * scale, keys, transpose=True)
    if isinstance(mask, str):
        positions = mx.arange(scores.shape[-1])
        mask = positions[-width:, None] >= positions
    if mask is not None:
        lowest = mx.finfo(scores.dtype).min
        scores = mx.where(mask, scores, lowest) if mask.dtype == mx.bool_ else scores + mask
    if sinks is None:
        return product(mx.softmax(scores, axis=-1, precise=True), values, transpose=False)
    column = mx.broadcast_to(sinks.astype(scores.dtype)[:, None, None], (*scores.shape[:-1], 1))
    weights = mx.softmax(mx.concatenate([scores, column], axis=-1), axis=-1, precise=True)
    return product(weights[..., :-1], values, transpose=False)


def _quantization(queries: mx.array, keys: Quantized) -> dict[str, Any]:
    """Read the bits and the group size off the shapes. A sharing layer has no cache to ask."""
    size = queries.shape[-1]
    return {"bits": 32 * keys[0].shape[-1] // size, "group_size": size // keys[1].shape[-1]}
