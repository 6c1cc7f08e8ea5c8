"""Checking stored state by computing a little of it again."""

from typing import Any

import numpy as np

from mlx_cache.reuse.runner import Cache, ModelRunner
from mlx_cache.store.backends import Arrays, Backend
from mlx_cache.store.backends.tensors import as_floats, rounding_of

REPLAY_TOKENS = 32
_QUANTIZED_TOLERANCE = 0.1  # the least difference can change a quantized number by a whole step


class Excerpt:
    """A copy of a cache's rows in a span, and of its other state if the cache ends there."""

    def __init__(
        self, runner: ModelRunner, backend: Backend, cache: Cache, span: range, *, is_end: bool
    ) -> None:
        rows = {n: array[..., span.start : span.stop, :] for n, array in runner.rows(cache).items()}
        others: dict[str, Any] = {}
        if is_end and runner.window:
            rows |= runner.window_rows(cache, span.start, span.stop).arrays
        elif is_end and runner.needs_checkpoint:
            others |= runner.checkpoint(cache).arrays
        specs = backend.specs(rows | others)
        is_quantized = any(specs[name].dtype == "uint32" for name in rows)
        self._tolerance = _QUANTIZED_TOLERANCE if is_quantized else rounding_of(specs)
        self._rows, self._others = (_floats(backend, each) for each in (rows, others))

    def agrees_with(self, other: "Excerpt") -> bool:
        """Rows count by their median token, since rounding can send one token to other experts."""
        if (self._rows.keys(), self._others.keys()) != (other._rows.keys(), other._others.keys()):
            return False
        for name, ours in self._rows.items():
            count = min(ours.shape[-2], (theirs := other._rows[name]).shape[-2])
            tokens = range(1, count + 1)  # from the end, since a window may hold fewer
            errors = [_error(ours[..., -at, :], theirs[..., -at, :]) for at in tokens]
            if errors and not np.median(errors) <= self._tolerance:
                return False
        return all(
            _error(_unordered(ours), _unordered(other._others[name])) <= 2 * self._tolerance
            for name, ours in self._others.items()
        )


def _floats(backend: Backend, arrays: Arrays) -> dict[str, Any]:
    specs, bits = backend.specs(arrays), backend.to_host(arrays)
    return {n: as_floats(s.dtype, bits[n]) for n, s in specs.items() if "float" in s.dtype}


def _error(ours: Any, theirs: Any) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    ours, theirs = (np.nan_to_num(each.astype(np.float64), neginf=0) for each in (ours, theirs))
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(ours) or 1))


def _unordered(array: Any) -> Any:
    """A window's rows may lie in the order of time or as a ring, so sort each column."""
    return np.sort(array, axis=-2) if array.ndim > 1 else array
