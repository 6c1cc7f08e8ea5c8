"""Choosing the rows that stay, on plain arrays (after FlowCache, arXiv 2602.10825)."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_cache import checks
from mlx_cache.decode.scorers import AttentionScorer, RedundancyScorer, Scorer
from mlx_cache.decode.strategy import CacheStrategy
from mlx_cache.errors import InputError

Span = tuple[int, int]  # a chunk's rows, half-open

_DEFAULT_SCORER = RedundancyScorer(importance=AttentionScorer(kernel_size=3, decay=0.93))


class Compressed(NamedTuple):
    """A compressor's result. ``kept``, ``(batch, kv_heads, rows)``, has each row's old index.

    ``spans`` has each chunk's new rows, the finished ones first. Every head keeps its own share
    of each finished chunk, so once rows have gone, those chunks all have the same, merged span.
    """

    keys: mx.array
    values: mx.array
    kept: mx.array
    spans: list[Span]


class KVCompressor(CacheStrategy):
    """Shrinks finished chunks to ``budget`` rows a head. A new kind implements ``select``.

    The first ``keep_first`` and the last ``keep_recent`` of their rows always stay. A language
    model's last ``num_queries`` queries are the ones that judge the rest.
    """

    reads_queries = True  # if so, a prompt's end is run ahead to judge its earlier steps

    def __init__(
        self,
        budget: int,
        *,
        keep_first: int = 4,
        keep_recent: int = 8,
        num_queries: int = 32,
        enabled: bool = True,
    ) -> None:
        self.budget = checks.whole("budget", budget)
        self.keep_first = checks.whole("keep_first", keep_first, minimum=0)
        self.keep_recent = checks.whole("keep_recent", keep_recent, minimum=0)
        self.num_queries = checks.whole("num_queries", num_queries)
        self.enabled = enabled
        self._check_room(budget)

    @abstractmethod
    def select(self, keys: mx.array, queries: mx.array, count: int) -> mx.array:
        """Return indices ``(batch, kv_heads, count)`` of the ``keys`` that stay, in any order.

        Unless ``reads_queries``, it gets those keys' values in place of the queries.
        """

    def reset(self) -> None:
        """Do nothing: a compressor keeps no state, so it can serve many requests at once."""

    def should_compress(self, num_rows: int, capacity: int | None = None) -> bool:
        """Tell whether this many finished rows exceed ``capacity``, which is the budget by
        default."""
        return self.enabled and num_rows > (self.budget if capacity is None else capacity)

    def compress(
        self,
        keys: mx.array,
        values: mx.array,
        queries: mx.array,
        finished: Sequence[Span],
        active: Sequence[Span] = (),
        capacity: int | None = None,
    ) -> Compressed:
        """Shrink the ``finished`` chunks to ``capacity`` rows in all; keep the ``active`` whole.

        ``keys`` and ``values`` are ``(batch, kv_heads, rows, width)``, and are not changed. The
        chunks cover their rows in order, the finished first. All of ``queries``, which is
        ``(batch, heads, recent, width)``, are used.
        """
        capacity = self.budget if capacity is None else capacity
        self._check_room(capacity)
        _check_shapes(keys, values, queries)
        batch, kv_heads, num_rows, _ = keys.shape
        _check_spans(finished, active, num_rows)

        def rows(start: int, end: int) -> mx.array:
            return mx.broadcast_to(mx.arange(start, end), (batch, kv_heads, end - start))

        end = finished[-1][1] if finished else 0
        if not self.should_compress(end, capacity):
            return Compressed(keys, values, rows(0, num_rows), [*finished, *active])
        first, recent = self.keep_first, end - self.keep_recent
        count = capacity - self.num_protected
        evidence = queries if self.reads_queries else values[:, :, first:recent]
        chosen = self.select(keys[:, :, first:recent], evidence, count)
        if chosen.shape != (wanted := (batch, kv_heads, count)):
            raise InputError(f"select must give the shape {wanted}, not {chosen.shape}")
        chosen = mx.sort(chosen.astype(mx.int32), axis=-1) + first
        kept = mx.concatenate([rows(0, first), chosen, rows(recent, num_rows)], axis=-1)
        gone = end - capacity
        spans = [(0, capacity)] * len(finished) + [(a - gone, b - gone) for a, b in active]
        return Compressed(_take(keys, kept), _take(values, kept), kept, spans)

    @property
    def num_protected(self) -> int:
        return self.keep_first + self.keep_recent

    def _check_room(self, capacity: int) -> None:
        capacity = checks.whole("capacity", capacity, minimum=0)
        if capacity <= self.num_protected:
            raise InputError(
                f"a budget of {capacity} tokens is too small: it must exceed the first "
                f"{self.keep_first} and the last {self.keep_recent}, which always stay"
            )


class ImportanceCompressor(KVCompressor):
    """Keeps the rows that ``scorer`` rates highest: by default, the important and unrepeated."""

    def __init__(
        self,
        budget: int,
        *,
        scorer: Scorer = _DEFAULT_SCORER,
        keep_first: int = 4,
        keep_recent: int = 8,
        num_queries: int = 32,
        enabled: bool = True,
    ) -> None:
        super().__init__(
            budget,
            keep_first=keep_first,
            keep_recent=keep_recent,
            num_queries=num_queries,
            enabled=enabled,
        )
        if isinstance(scorer, type) or not callable(scorer):
            raise InputError(f"scorer must be a function of keys and queries, not {scorer!r}")
        self.scorer = scorer

    @property
    def reads_queries(self) -> bool:  # type: ignore[override]
        return not getattr(self.scorer, "reads_values", False)

    def select(self, keys: mx.array, queries: mx.array, count: int) -> mx.array:
        scores = self.scorer(keys.astype(mx.float32), queries.astype(mx.float32))
        if scores.shape != keys.shape[:3]:
            raise InputError(f"the scorer must give the shape {keys.shape[:3]}, not {scores.shape}")
        return mx.argpartition(scores, -count, axis=-1)[..., -count:]


def _take(rows: mx.array, kept: mx.array) -> mx.array:
    """Gather whole rows, where ``take_along_axis`` would look up each element."""
    batch, heads, _ = kept.shape
    return rows[mx.arange(batch)[:, None, None], mx.arange(heads)[:, None], kept]


def _check_shapes(keys: mx.array, values: mx.array, queries: mx.array) -> None:
    if not (
        keys.ndim == values.ndim == queries.ndim == 4
        and keys.shape[:3] == values.shape[:3]
        and keys.shape[::3] == queries.shape[::3]
        and queries.shape[1] % keys.shape[1] == 0
        and queries.shape[2] > 0
    ):
        raise InputError(
            f"keys {keys.shape}, values {values.shape} and queries {queries.shape} do not fit "
            "together as (batch, heads, rows, width)"
        )


def _check_spans(finished: Sequence[Span], active: Sequence[Span], num_rows: int) -> None:
    covered, previous, spans = 0, None, [*finished, *active]
    for index, span in enumerate(spans):
        if span != previous or index >= len(finished):  # merged chunks repeat their span
            if span[0] != covered or span[1] < span[0]:
                break
            covered, previous = span[1], span
    else:
        if covered == num_rows:
            return
    raise InputError(f"the chunks {spans} must cover rows 0 to {num_rows} in order")
