"""Checking what an earlier release stored, by computing a little of it again.

Those releases hashed only a sample of each large weight, so another model may have made the state.
Where a short replay would leave out a weight that the state depends on, there is no verdict.
"""

from collections.abc import Iterable
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from mlx_cache.reuse.keys import PromptKeys
from mlx_cache.reuse.passes import UNBOUNDED, Span, plan_passes
from mlx_cache.reuse.runner import Cache, ModelRunner, Sampled
from mlx_cache.store import Match, PrefixStore, Query, Restored
from mlx_cache.store.backends import Arrays
from mlx_cache.store.backends.tensors import as_floats, rounding_of
from mlx_cache.tokens import Tokens

_LONGEST_TOKENS = 256
_EXCERPT_TOKENS = 16  # at each end of the state
_FEWEST_TOKENS = 8
_LEAST_ROUNDING = 1 / 16  # of the most that rounding can cause in the state's dtype
_NOISE_MARGIN = 3


class ReplayVerdict(Enum):
    SAME_MODEL = auto()
    OTHER_MODEL = auto()
    UNKNOWN = auto()


def is_beyond_checking(runner: ModelRunner, num_tokens: int) -> bool:
    """Tell whether that much of this model's earlier state gets no verdict, whatever it holds."""
    has_first_rows = runner.token_nbytes and runner.ranks.size == 1
    hardest = Sampled.EMBEDDINGS if has_first_rows else Sampled.DENSE
    return num_tokens > _LONGEST_TOKENS and runner.sampled() > hardest


class _Excerpt(NamedTuple):
    """A copy of some state, as floats on the host."""

    rows: dict[str, Any]  # compared token by token
    others: dict[str, Any]
    rounding: float  # the largest relative difference that rounding can cause


class Replay:
    """Checks one prompt's state under one earlier digest. Every rank must make the same calls."""

    def __init__(
        self,
        store: PrefixStore,
        runner: ModelRunner,
        keys: PromptKeys,
        inputs: Tokens,
        earlier: int,
    ) -> None:
        self._store, self._runner, self._keys = store, runner, keys
        self._inputs, self._earlier = inputs, earlier

    def verdict(self, position: int | None = None) -> ReplayVerdict:
        """Tell whether this model made the state at that position, by default the deepest."""
        gather = self._runner.ranks.gather
        sampled = Sampled(max(gather(int(self._runner.sampled()))))
        end = position or self._deepest(UNBOUNDED)
        if not (spans := self._spans(end, sampled)):
            return ReplayVerdict.SAME_MODEL if sampled is Sampled.NOTHING else ReplayVerdict.UNKNOWN
        if (cache := self._restore(end)) is None:
            return ReplayVerdict.UNKNOWN
        stored = [self._excerpt(cache, span, end) for span in spans]
        errors = []
        if sampled is Sampled.EMBEDDINGS and spans[-1] != range(end):
            rows = self._runner.first_rows(self._keys.prompt[:end], self._query(end)[0])
            if rows is None:
                return ReplayVerdict.UNKNOWN
            theirs = {name: self._runner.rows(cache)[name] for name in rows}
            errors.append(_error(*(self._copy(each, range(end)) for each in (rows, theirs))))
        del cache  # there may be room for only one
        computed = [self._compute(span, end) for span in spans]
        errors += map(_error, computed, stored)
        error, most = max(gather(max(errors))), max(gather(stored[0].rounding))
        tolerance = _LEAST_ROUNDING * most
        if tolerance < error <= most and not self._keys.has_images:
            # How far apart do this machine's own prefill and decode steps end up?
            again = (self._compute(span, end, num_steps=_FEWEST_TOKENS) for span in spans)
            tolerance = _NOISE_MARGIN * max(gather(max(map(_error, computed, again))))
        return ReplayVerdict.SAME_MODEL if error <= tolerance else ReplayVerdict.OTHER_MODEL

    def _spans(self, end: int, sampled: Sampled) -> list[range]:
        """Return the tokens to compute again, or none if no short replay covers every layer."""
        runner, is_short = self._runner, end <= _LONGEST_TOKENS
        needs_all = sampled is Sampled.EXPERTS or self._keys.has_images
        if needs_all or end <= 2 * _EXCERPT_TOKENS:
            return [range(end)] if end and is_short else []
        is_recurrent = any(runner.ranks.gather(runner.needs_checkpoint and not runner.window))
        has_rows = all(runner.ranks.gather(runner.token_nbytes > 0))
        start = self._deepest(end - (_FEWEST_TOKENS if is_recurrent else _EXCERPT_TOKENS))
        # Another model may have stored the start, from which this one then went on.
        is_plain = runner.schedule.split_limit is None and self._query(end)[0].quantized_at is None
        first = [range(_EXCERPT_TOKENS)] if start and is_plain and has_rows else []
        if end - start <= _LONGEST_TOKENS:
            return [*first, range(start, end)]
        return first if runner.ends_in_rows() and runner.ranks.size == 1 else []

    def _query(self, ceiling: int) -> tuple[Span, Query, int]:
        """Return the span and the query that resume deepest, and the position that they reach."""
        keys, found = self._keys, []
        for span in keys.spans:
            chain = keys.chain(span, keys.prompt, self._earlier)
            query = replace(keys.query(span, ceiling), chain=chain)
            found.append((span, query, self._store.peek(query).match.cached_tokens))
        return max(found, key=lambda each: each[2])

    def _deepest(self, ceiling: int) -> int:
        """Return the deepest position up to there at which every rank can resume."""
        while len(found := set(self._runner.ranks.gather(self._query(ceiling)[2]))) > 1:
            ceiling = min(found)
        return int(found.pop())

    def _restore(self, position: int) -> Cache:
        """Return a cache at that position, or None if some rank has lost the state meanwhile."""
        runner, (span, query, _), found = self._runner, self._query(position), Restored(Match())
        if position:
            found = self._store.restore(
                query,
                runner.row_specs(span),
                0,
                window_specs=runner.window_specs,
                take_resident=False,
            )
        is_there = all(runner.ranks.gather(found.match.cached_tokens == position))
        return runner.restore(found, span) if is_there else None

    def _compute(self, span: range, end: int, num_steps: int = 0) -> _Excerpt:
        """Run the model over the span, with a pass for each of its last ``num_steps`` tokens."""
        runner, length, position = self._runner, len(self._inputs), span.start
        if (cache := self._restore(position)) is None:
            return _Excerpt({}, {}, 0)
        steps = plan_passes(length, position, runner.schedule).steps
        cuts = {*steps, *range(span.stop - num_steps, span.stop + 1)}
        for cut in sorted(cut for cut in cuts if span.start < cut <= span.stop):
            if position and runner.schedule.is_cold_cut(position, length):
                runner.end_step(cache)
            runner.feed(cache, self._inputs[position:cut])
            position = cut
        if span.stop == end and self._query(end)[0].quantized_at is not None:
            runner.end_step(cache)
        return self._excerpt(cache, span, end)

    def _excerpt(self, cache: Cache, span: range, end: int) -> _Excerpt:
        runner, windows, others = self._runner, {}, {}
        if span.stop == end and runner.window:
            windows = dict(runner.window_rows(cache, span.start, end).arrays)
        elif span.stop == end and runner.needs_checkpoint:
            others = dict(runner.checkpoint(cache).arrays)
        rows, _, rounding = self._copy(runner.rows(cache), span)
        specs = self._store.backend.specs(windows | others)
        floats = rows | self._floats(windows), self._floats(others)
        return _Excerpt(*floats, max(rounding, rounding_of(specs)))

    def _copy(self, rows: Arrays, span: range) -> _Excerpt:
        sliced = {name: array[..., span.start : span.stop, :] for name, array in rows.items()}
        return _Excerpt(self._floats(sliced), {}, rounding_of(self._store.backend.specs(sliced)))

    def _floats(self, arrays: Arrays) -> dict[str, Any]:
        """Copy the arrays to the host. Of quantized rows, only the scales and biases are kept."""
        specs, bits = self._store.backend.specs(arrays), self._store.backend.to_host(arrays)
        floats = {n: as_floats(s.dtype, bits[n]) for n, s in specs.items() if "float" in s.dtype}
        return {name: np.nan_to_num(array, neginf=0) for name, array in floats.items()}


def _error(ours: _Excerpt, theirs: _Excerpt) -> float:
    """Return the largest relative difference, of any token's row or any other array."""
    if (ours.rows.keys(), ours.others.keys()) != (theirs.rows.keys(), theirs.others.keys()):
        return np.inf
    pairs = [_by_token(array, theirs.rows[name]) for name, array in ours.rows.items()]
    pairs += [[_unordered(a), _unordered(theirs.others[name])] for name, a in ours.others.items()]
    return max((_largest_difference(*pair) for pair in pairs), default=0.0)


def _by_token(*arrays: Any) -> Iterable[Any]:
    """Return a line for each token that all arrays hold. A window may lack the first ones."""
    count = min(each.shape[-2] for each in arrays)
    rows = (np.moveaxis(each, -2, 0)[each.shape[-2] - count :] for each in arrays)
    return [each.reshape(count, each.size // max(count, 1)) for each in rows]


def _unordered(array: Any) -> Any:
    """Return one line, with each column sorted: a window may lie in time's order or as a ring."""
    return (np.sort(array, axis=-2) if array.ndim > 1 else array).reshape(1, -1)


def _largest_difference(ours: Any, theirs: Any) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    sizes, differences = np.linalg.norm(ours, axis=1), np.linalg.norm(ours - theirs, axis=1)
    return float(np.nan_to_num(differences / np.where(sizes, sizes, 1), nan=np.inf).max(initial=0))
