"""One decode step of several sequences, each on its own cache, in one call of the model.

The model is handed stand-ins for its caches. Only the write to a cache and the attention over it
run for each sequence; RoPE takes all the offsets at once, and recurrent states are stacked. A model
with no recurrent layers can also prefill a few tokens of each sequence in this way.

A stand-in never tells the model a length. Offsets, masks and cached keys are wrapped in values
that only RoPE and attention can open, and that raise if anything else is done with them. So a
model that runs this way at all cannot behave otherwise at another length, and a short trial holds
for long sequences. The rest of the models run in ``lockstep``.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import mlx.core as mx
from mlx_lm.models.cache import (
    ArraysCache,
    CacheList,
    ConcatenateKVCache,
    KVCache,
    QuantizedKVCache,
    RotatingKVCache,
)

from mlx_cache.errors import UnsupportedError
from mlx_cache.layers.state import Cache
from mlx_cache.models.batching.shared_modules import ATTENTION, rebound
from mlx_cache.models.shards import is_pipeline

_ATTENTION_CACHES = {KVCache, QuantizedKVCache, RotatingKVCache, ConcatenateKVCache}
_Stacks = dict[int, tuple[mx.array, list[mx.array]]]  # by its first row's id: a state, its rows


class OnePass:
    """The user's model is not changed: a shallow copy of it opens the wrapped values."""

    def __init__(self, model: Any) -> None:
        self._is_pipeline = is_pipeline(model)
        self._model = rebound(model, _opening)
        self._stacks: _Stacks = {}

    def __call__(self, tokens: Sequence[mx.array], caches: Sequence[Cache]) -> mx.array | None:
        """Each token has the shape (1, 1). The logits are lazy: (sequences, 1, vocabulary).

        None, with nothing changed, if the recurrent states cannot be stacked, as when a sequence
        has none yet. Afterwards each sequence's recurrent state is a view of the stacked one.
        """
        if self._is_pipeline and any(cache[0].empty() for cache in caches):
            return None  # the stages must decide alike, whichever of them have recurrent layers
        step, self._stacks = _Step(self._stacks), {}
        try:
            stand_ins = [step.stand_in(layers) for layers in zip(*caches, strict=True)]
        except _UnevenStates:
            if self._is_pipeline:
                raise UnsupportedError("this stage's recurrent states cannot be stacked") from None
            return None
        if self._is_pipeline:  # a stage hangs its send on these keys, which a decode step can skip
            last = stand_ins[-1]
            for layer in last.caches if type(last) is CacheList else [last]:
                if type(layer) is _AttentionCaches:
                    layer.keys = tokens[0]
        logits: mx.array = self._model(mx.concatenate(list(tokens)), cache=stand_ins)
        self._stacks = step.hand_back()
        return logits

    def prefill(self, tokens: Sequence[mx.array], caches: Sequence[Cache], filler: int = 0) -> None:
        """Feed each cache its own number of tokens, given in the shape (1, count). The shorter
        rows are filled up at their ends, and the filling reaches no cache and no attention."""
        widths = [each.shape[1] for each in tokens]
        step = _Step({}, widths)
        stand_ins = [step.stand_in(layers) for layers in zip(*caches, strict=True)]
        rows = [_filled(each, 1, max(widths), filler) for each in tokens]
        self._model(mx.concatenate(rows), cache=stand_ins)

    def forget(self) -> None:
        """Let go of the stacked states, when a sequence has left."""
        self._stacks = {}


class _UnevenStates(Exception):
    pass


class _Step:
    def __init__(self, stacks: _Stacks, widths: Sequence[int] | None = None) -> None:
        self._stacks, self._widths = stacks, widths  # None in a decode step
        self._recurrent: list[tuple[Any, Sequence[Any]]] = []  # a stand-in, and what it is for
        self._offsets = functools.cache(_Offsets)  # the layers' are mostly the same

    def stand_in(self, layers: Sequence[Any]) -> Any:
        kinds = set(map(type, layers))
        if kinds <= _ATTENTION_CACHES:
            return _AttentionCaches(layers, self._offsets, self._widths)
        if kinds == {CacheList}:
            members = zip(*(layer.caches for layer in layers), strict=True)
            return CacheList(*map(self.stand_in, members))
        if kinds != {ArraysCache} or self._widths:
            raise UnsupportedError(f"there is no stand-in for {kinds.pop().__name__}")
        stacked = ArraysCache(0)
        stacked.cache = list(map(self._stacked, zip(*(each.cache for each in layers), strict=True)))
        self._recurrent.append((stacked, layers))
        return stacked

    def hand_back(self) -> _Stacks:
        """Give each sequence its row of the new recurrent states."""
        stacks: _Stacks = {}
        for stacked, layers in self._recurrent:
            for slot, whole in enumerate(stacked.cache):
                rows = [None] * len(layers) if whole is None else mx.split(whole, len(layers))
                for layer, row in zip(layers, rows, strict=True):
                    layer.cache[slot] = row
                if whole is not None:
                    stacks[id(rows[0])] = whole, rows  # type: ignore[assignment]
        return stacks

    def _stacked(self, rows: Sequence[Any]) -> mx.array | None:
        """While the same sequences go on, this is the last step's result, and nothing is copied."""
        whole, own = self._stacks.get(id(rows[0]), (None, ()))
        if list(map(id, own)) == list(map(id, rows)):
            return whole
        if all(row is None for row in rows):
            return None
        # An integer may be a count of tokens, which the model must not learn.
        if not all(isinstance(r, mx.array) and mx.issubdtype(r.dtype, mx.floating) for r in rows):
            raise _UnevenStates
        if rows[0].shape[:1] != (1,) or len({(row.shape, row.dtype) for row in rows}) > 1:
            raise _UnevenStates
        return mx.concatenate(list(rows))


class _Opaque:
    """A value that raises where an ordinary one would answer silently, as to ``isinstance``."""

    __slots__ = ()

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError("the model looks at what differs between sequences")

    __getattr__ = __bool__ = __eq__ = __ne__ = _refuse
    __class__ = property(_refuse)


class _Offsets(_Opaque):
    __slots__ = ("_value",)

    def __init__(self, offsets: tuple[int, ...]) -> None:
        self._value = offsets[0] if len(offsets) == 1 else mx.array(offsets)


class _Each(_Opaque):
    """An array for each sequence, whose shape depends on that sequence's length."""

    __slots__ = ("_parts", "_widths")

    def __init__(self, parts: Sequence[Any], widths: Sequence[int] | None = None) -> None:
        self._parts, self._widths = parts, widths


class _AttentionCaches(_Opaque):
    """One layer's cache of each sequence."""

    __slots__ = ("_offsets", "_parts", "_widths", "keys")
    keys: mx.array  # unset, and so refused, except at the end of a pipeline's stage

    def __init__(
        self,
        layers: Sequence[Any],
        offsets: Callable[[Any], _Offsets],
        widths: Sequence[int] | None,
    ) -> None:
        self._parts, self._offsets, self._widths = layers, offsets, widths

    def __bool__(self) -> bool:  # type: ignore[override]
        return True

    @property
    def offset(self) -> _Offsets:
        return self._offsets(tuple([layer.offset for layer in self._parts]))

    def make_mask(self, size: int, window_size: int | None = None, **keywords: Any) -> _Each | None:
        layers = self._parts
        if window_size and window_size < getattr(layers[0], "max_size", 0):
            raise UnsupportedError("whether this window has a mask depends on the length")
        sizes = zip(layers, self._widths or [size] * len(layers), strict=True)
        masks = [layer.make_mask(own, window_size=window_size, **keywords) for layer, own in sizes]
        return None if all(mask is None for mask in masks) else _Each(masks)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[_Each, ...]:
        own_keys, own_values = (_rows(a, len(self._parts), self._widths) for a in (keys, values))
        rows = zip(self._parts, own_keys, own_values, strict=True)
        return self._each([cache.update_and_fetch(k, v) for cache, k, v in rows])

    def keys_and_values(self) -> tuple[_Each, ...]:
        return self._each([cache.keys_and_values() for cache in self._parts])

    def _each(self, pairs: list[Any]) -> tuple[_Each, ...]:
        return tuple(_Each(parts, self._widths) for parts in zip(*pairs, strict=True))


def _rows(batch: mx.array, count: int, widths: Sequence[int] | None) -> list[mx.array]:
    """Return each sequence's part of (sequences, heads, tokens, width), without the filling."""
    if widths is None:
        return list(mx.split(batch, count))
    if batch.shape[2] != max(widths):
        raise UnsupportedError("the model attends with other rows than one for each token")
    return [batch[row : row + 1, :, :width] for row, width in enumerate(widths)]


def _filled(array: mx.array, axis: int, length: int, filler: int = 0) -> mx.array:
    ends = [(0, length - size if own == axis else 0) for own, size in enumerate(array.shape)]
    return mx.pad(array, ends, constant_values=filler)


def _attend_each(
    attend: Callable[..., mx.array],
    queries: mx.array,
    keys: _Each,
    values: _Each,
    cache: _AttentionCaches | None,
    scale: float,
    mask: _Each | None,
    **keywords: Any,
) -> mx.array:
    count = len(keys._parts)
    columns = [[None] * count if v is None else v._parts for v in (keys, values, cache, mask)]
    rows = zip(_rows(queries, count, keys._widths), *columns, strict=True)
    outputs = [attend(q, k, v, cache=c, scale=scale, mask=m, **keywords) for q, k, v, c, m in rows]
    if keys._widths:
        outputs = [_filled(each, 2, queries.shape[2]) for each in outputs]
    return mx.concatenate(outputs)


def _rope(*args: Any, offset: Any, **keywords: Any) -> mx.array:
    opened = offset._value if type(offset) is _Offsets else offset
    return mx.fast.rope(*args, offset=opened, **keywords)


def _array(value: Any, *args: Any, **keywords: Any) -> Any:
    """Gemma 4 makes an array of its offset before it passes it to RoPE."""
    return value if type(value) is _Offsets else mx.array(value, *args, **keywords)


_FAST = SimpleNamespace(**vars(mx.fast) | {"rope": _rope})
_MX = SimpleNamespace(**vars(mx) | {"fast": _FAST, "array": _array})


def _opening(names: dict[str, Any], used: set[str]) -> dict[str, Any]:
    """Return the globals by which a method that calls RoPE or attention reaches those above."""
    if names.get("mx") is not mx or not (ATTENTION in used or {"fast", "rope"} <= used):
        return {}
    if ATTENTION not in names:
        return {"mx": _MX}
    attend = inspect.unwrap(names[ATTENTION])  # a compressor wraps it for a while
    return {"mx": _MX, ATTENTION: functools.partial(_attend_each, attend)}
