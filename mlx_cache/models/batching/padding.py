"""mlx-lm's padded caches, and whether a model keeps the padding out of its state. Some do not."""

import re
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, BatchKVCache, CacheList, make_prompt_cache

from mlx_cache.layers import state

_TOKENS, _PADDING = [11, 12, 13], 13
_PICKS_BLOCKS = re.compile(r".*(index|sparse).*block_size")
_TOLERANCE = 0.03  # above rounding in bfloat16


class PaddedCaches:
    """Several sequences' caches, merged into mlx-lm's batch caches with one row each."""

    def __init__(self) -> None:
        self.layers: state.Cache = []
        self._size = 0

    def extend(self, caches: Sequence[state.Cache], spare_tokens: int = 1) -> None:
        """Copy the caches into new rows. They are left as they are."""
        merged = [layers[0].merge(layers) for layers in zip(*caches, strict=True)]
        for layer in merged:
            layer.finalize()  # or an empty recurrent layer would count its padding for ever
        if self._size:
            for layer, more in zip(self.layers, merged, strict=True):
                layer.extend(more)
        else:
            self.layers = merged
        self._size += len(caches)
        _make_room(self.layers, spare_tokens)

    def extract(self, row: int) -> state.Cache:
        """Return a lazy copy of one row, which keeps no other alive once it is evaluated."""
        cache = [layer.extract(row) for layer in self.layers]
        detach_recurrent(cache)
        return cache

    def keep(self, rows: list[int]) -> None:
        """Drop all other rows."""
        if len(rows) < self._size:
            self._size = len(rows)
            for layer in self.layers:
                layer.filter(rows)


def _make_room(batch_cache: Sequence[Any], num_tokens: int) -> None:
    """Grow a batch's rows, for that many more, to the size that a cold run's would have.

    mlx-lm adds 256 to the rows that it has merged, which can double those of short prompts.
    """
    for layer in batch_cache:
        if isinstance(layer, CacheList):
            _make_room(layer.caches, num_tokens)
        elif type(layer) is BatchKVCache and layer.keys is not None:
            needed, held = layer.size() + num_tokens, layer.keys.shape[2]
            if needed > held:
                more = [(0, 0), (0, 0), (0, needed + -needed % layer.step - held), (0, 0)]
                layer.keys, layer.values = mx.pad(layer.keys, more), mx.pad(layer.values, more)


def detach_recurrent(cache: Sequence[Any]) -> list[mx.array]:
    """Replace recurrent states, which may be views of a whole batch's, by these lazy copies."""
    copies = []
    for layer in cache:
        if type(layer) is CacheList:
            copies += detach_recurrent(layer.caches)
        for slot, value in enumerate(layer.cache if type(layer) is ArraysCache else ()):
            if isinstance(value, mx.array):
                layer[slot] = mx.contiguous(value)
                copies.append(layer[slot])
    return copies


def padding_leaks(model: Any) -> bool:
    """Run a short prompt alone and padded, and compare the first recurrent layer of each shape.

    Attention masks its padding, and deeper layers only add rounding, so neither is evaluated.
    """
    # Attention that picks whole blocks of cache slots finds them shifted by the padding. That
    # shows only past its budget, which is too long for a trial.
    if any(_PICKS_BLOCKS.fullmatch(field) for module in model.modules() for field in vars(module)):
        return True
    alone, batch = make_prompt_cache(model), make_prompt_cache(model)
    recurrent = [
        leaf for leaf in state.leaves(alone) if leaf.handler.num_tokens(leaf.layer) is None
    ]
    if not recurrent or not all(hasattr(leaf.layer, "merge") for leaf in state.leaves(batch)):
        return False
    model(mx.array([_TOKENS]), cache=alone)
    batch = [layer.merge([layer, layer]) for layer in batch]
    for layer in batch:
        layer.prepare(lengths=[len(_TOKENS), len(_TOKENS) + _PADDING], right_padding=[_PADDING, 0])
    model(mx.array([_TOKENS + [0] * _PADDING] * 2), cache=batch)
    for layer in batch:
        layer.finalize()
    padded = state.capture_checkpoint([layer.extract(0) for layer in batch]).arrays

    firsts = {}
    for name, layer, handler in reversed(recurrent):
        arrays = handler.capture(layer).arrays
        firsts[tuple(array.shape for array in arrays.values())] = name, arrays
    return not all(
        is_close(padded[f"{name}.{field}"], array, _TOLERANCE)
        for name, arrays in firsts.values()
        for field, array in arrays.items()
    )


def is_close(
    found: mx.array, expected: mx.array, tolerance: float, axis: int | None = None
) -> bool:
    """Tell whether the difference's norm is within that fraction of the expected array's."""
    return bool(closeness(found, expected, tolerance, axis))


def closeness(
    found: mx.array, expected: mx.array, tolerance: float, axis: int | None = None
) -> mx.array:
    """``is_close``, lazily. Where both hold the same infinity, they agree."""
    if found.shape != expected.shape:
        return mx.array(False)
    skipped = mx.isinf(expected) & (found == expected)
    found, expected = (mx.where(skipped, 0, a.astype(mx.float32)) for a in (found, expected))
    error, size = (mx.square(array).sum(axis) for array in (found - expected, expected))
    return mx.all(error <= tolerance**2 * size)
