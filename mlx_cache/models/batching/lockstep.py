"""One decode step of several sequences, each on its own cache, that reads the weights once.

Each sequence runs the model's own code on its own stock cache objects, as it would alone, so its
masks, offsets and position-dependent scales are right at every length. It runs in a greenlet (a
coroutine on the same thread), and pauses whenever it reaches a shared module. When all have
paused, that module runs once on all their rows, and each sequence goes on with its own row.

This is for the models that compute with their lengths, and so cannot run in ``one_pass``. That
is faster, since it runs the model's Python once, and RoPE once for all sequences.
"""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from greenlet import getcurrent, greenlet

from mlx_cache.layers.state import Cache
from mlx_cache.models.batching.shared_modules import (
    IN_PLACE_METHODS,
    Shapes,
    Shared,
    intercepted,
    rebuilt,
)
from mlx_cache.models.segments import ModulePath


@dataclass(frozen=True, eq=False)
class SyncPoint:
    """A call at which the sequences wait for each other."""

    name: str
    function: Callable[..., Any]
    rank: int  # if sequences wait at different ones, the earliest in the pass goes first
    shapes: frozenset[Shapes] | None  # arguments of other shapes were never tried together

    def join(self, *args: Any, **kwargs: Any) -> Any:
        current = getcurrent()
        if kwargs or type(current) is not _Sequence:
            return self.function(*args, **kwargs)
        return current.parent.switch((self, args))


class _Sequence(greenlet):
    __slots__ = ()


class _Row(mx.array):
    """One sequence's row of a shared result. While it is unchanged, a later shared call takes the
    whole result as it is, and copies no rows together. It is a plain array again after the step."""

    __slots__ = ()

    def __add__(self, other: Any) -> Any:
        if type(other) is _Row and other.ndim == self.ndim:  # a residual connection
            return _ADDITION.join(self, other)
        return mx.array.__add__(self, other)


def _write(name: str, row: Any, *args: Any) -> Any:
    row.__class__ = mx.array
    return getattr(row, name)(*args)


for _name in IN_PLACE_METHODS:
    setattr(_Row, _name, functools.partialmethod(functools.partial(_write, _name)))

_ADDITION = SyncPoint("addition", mx.add, -1, None)


class Lockstep:
    """The user's model is not changed: the sync points are in a shallow copy of it."""

    def __init__(self, model: Any, shared: Shared) -> None:
        def meet(rank: int, path: ModulePath, module: Any) -> Any:
            points = {
                name: SyncPoint(type(module).__name__, getattr(module, name), rank, shapes).join
                for name, shapes in shared[path].items()
            }
            return intercepted(module, points)

        changes = {path: functools.partial(meet, rank, path) for rank, path in enumerate(shared)}
        self._model = rebuilt(model, changes)
        # By the id of its first row, each shared result of this step, and all its rows.
        self._results: dict[int, tuple[mx.array, list[mx.array]]] = {}

    def __call__(self, tokens: Sequence[mx.array], caches: Sequence[Cache]) -> mx.array:
        """Each token has the shape (1, 1). The logits are lazy: (sequences, 1, vocabulary)."""
        sequences = [_Sequence(self._model) for _ in tokens]
        try:
            # For each sequence, the point that it waits at and its arguments, or its logits.
            states = [
                sequence.switch(token, cache=cache)
                for sequence, token, cache in zip(sequences, tokens, caches, strict=True)
            ]
            while waiting := [idx for idx, sequence in enumerate(sequences) if sequence]:
                points = {states[idx][0] for idx in waiting}
                point = min(points, key=operator.attrgetter("rank"))
                if len(points) > 1:
                    waiting = [idx for idx in waiting if states[idx][0] is point]
                results = self._hold(point, [states[idx][1] for idx in waiting])
                for idx, result in zip(waiting, results, strict=True):
                    states[idx] = sequences[idx].switch(result)
            whole = self._whole(states)
            return mx.concatenate(states) if whole is None else whole
        finally:
            for sequence in filter(None, sequences):  # another has failed
                sequence.throw()
            for _, rows in self._results.values():
                for row in rows:
                    row.__class__ = mx.array
            self._results.clear()

    def forget(self) -> None:
        """Nothing is kept from one step to the next."""

    def run_together(self, point: SyncPoint, arrays: list[mx.array]) -> Any:
        return point.function(*arrays)

    def _hold(self, point: SyncPoint, calls: list[tuple[Any, ...]]) -> Sequence[Any]:
        """Return each call's result."""
        arrays = self._joined(point, calls)
        if arrays is None:
            return [point.function(*args) for args in calls]
        result = self.run_together(point, arrays)
        if isinstance(result, mx.array):
            return self._split(result, len(calls))
        columns = [self._split(array, len(calls)) for array in result]
        return list(map(type(result), zip(*columns, strict=True)))

    def _joined(self, point: SyncPoint, calls: list[tuple[Any, ...]]) -> list[mx.array] | None:
        """The calls' arguments as those of one call, or None if they must be made apart."""
        shapes = tuple([getattr(array, "shape", None) for array in calls[0]])
        if len(calls) == 1 or not (point.shapes is None or shapes in point.shapes):
            return None
        if len(set(map(len, calls))) > 1:
            return None
        arrays = []
        for rows in zip(*calls, strict=True):
            if (whole := self._whole(rows)) is None:
                kinds = {(r.shape, r.dtype) if isinstance(r, mx.array) else None for r in rows}
                if len(kinds) > 1:
                    return None
                whole = mx.concatenate(list(rows))
            arrays.append(whole)
        return arrays

    def _whole(self, rows: Sequence[Any]) -> mx.array | None:
        """The shared result that has just these rows, if there is one."""
        whole, own = self._results.get(id(rows[0]), (None, ()))
        if len(own) != len(rows):
            return None
        for row, expected in zip(rows, own, strict=True):
            if row is not expected or type(row) is not _Row:
                return None
        return copy.copy(whole)  # a second handle, in case the module writes to its argument

    def _split(self, whole: mx.array, count: int) -> list[mx.array]:
        rows = list(mx.split(whole, count))
        for row in rows:
            row.__class__ = _Row
        self._results[id(rows[0])] = whole, rows
        return rows
