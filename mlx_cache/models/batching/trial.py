"""A short trial of how a model's sequences may decode together.

Rounding in 16 bits grows from layer to layer, and can send a token to another expert. A plain
comparison of a batch with each sequence alone therefore needs a tolerance that would hide faults,
and serves here only to catch gross ones. The deciding comparisons are between runs whose arrays
have the same shapes, and so the same kernels and the same rounding:

- The mechanism itself must change nothing. It runs with one row at a time, against stock mlx-lm.
- Rows must stay apart. A row's result must be the same among others as among copies of itself.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.errors import UnsupportedError, first_line
from mlx_cache.layers.state import Cache
from mlx_cache.models import shards
from mlx_cache.models.batching.lockstep import Lockstep, SyncPoint
from mlx_cache.models.batching.one_pass import OnePass
from mlx_cache.models.batching.padding import PaddedCaches, closeness
from mlx_cache.models.batching.shared_modules import Shared, leaves, shared_modules

Mechanism = Callable[[Any], OnePass | Lockstep]  # from the model, which it does not keep alive
_Checks = list[tuple[str, mx.array]]  # a failure in words, and whether it stayed away

# The last is past the wrap of a small window. Neither mechanism can tell a large one's wrap.
_LENGTHS = (2, 5, 34)
_PREFILL_WIDTHS = (4, 2, 3)
_SPARE_ROWS = 4
_MIDDLE = 1  # it has a neighbour on each side
_SAME_KERNELS = 0.001
_OTHER_KERNELS = {mx.float32: 0.01}  # above TF32's rounding
_OTHER_KERNELS_IN_16_BITS = 0.08


@dataclass(frozen=True)
class DecodeTrial:
    mechanism: Mechanism | None  # None if each sequence needs a pass of its own
    failure: str | None = None  # why
    padding_agrees: bool = False
    prefills_together: bool = False  # by ``OnePass.prefill``


def decode_trial(
    model: Any, max_kv_size: int | None, *, try_padding: bool, try_prefill: bool = False
) -> DecodeTrial:
    try:
        step = _Step(model, max_kv_size)
        mechanism: Mechanism = OnePass
        if _failure(step.in_one_pass):
            shared = shared_modules(model, step.tokens[-1], step.new_caches()[-1])
            if failure := _failure(lambda: step.in_lockstep(shared)):
                return DecodeTrial(None, failure)
            mechanism = functools.partial(Lockstep, shared=shared)
    except Exception as error:
        return DecodeTrial(None, _in_words(error))
    prefills_together = (
        try_prefill and mechanism is OnePass and not _failure(step.prefilled_together)
    )
    return DecodeTrial(
        mechanism, None, try_padding and not _failure(step.padded), prefills_together
    )


def shard_trial(model: Any, max_kv_size: int | None, *, try_padding: bool) -> DecodeTrial:
    """Try one rank's part of a model, with no collective."""
    own = shards.on_its_own(model)
    trial = decode_trial(own, max_kv_size, try_padding=try_padding)
    if trial.mechanism is None:
        return trial
    if trial.mechanism is not OnePass and shards.is_pipeline(model):
        failure = "the stages of its pipeline could mix up the sequences"
        return DecodeTrial(None, failure, trial.padding_agrees)

    def in_order() -> _Checks:
        assert trial.mechanism is not None
        step = _Step(own, max_kv_size)
        logits = trial.mechanism(model)(step.tokens, step.new_caches())  # never evaluated
        is_ordered = logits is not None and shards.has_ordered_collectives(logits)
        return [("each rank could run its collectives in another order", mx.array(is_ordered))]

    if why := _failure(in_order):
        return DecodeTrial(None, why, trial.padding_agrees)
    return trial


def _failure(run: Callable[[], _Checks]) -> str | None:
    try:
        checks = run()
        mx.eval([passed for _, passed in checks])
    except Exception as error:  # a model's code may raise anything on a stand-in
        return _in_words(error)
    return next((failure for failure, passed in checks if not passed), None)


def _in_words(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return str(error)
    return f"a trial raised {type(error).__name__}: {first_line(error)}"


class _Step:
    """One decode step of three sequences, as stock mlx-lm makes it and in each other way."""

    def __init__(self, model: Any, max_kv_size: int | None) -> None:
        self._model = model
        self._caches = [make_prompt_cache(model, max_kv_size) for _ in _LENGTHS]
        for length, cache in zip(_LENGTHS, self._caches, strict=True):
            _grow_by_few_rows(cache)
            model(mx.arange(length, 2 * length)[None], cache=cache)
            mx.eval([layer.state for layer in cache])
        self.tokens = [mx.array([[7 + row]]) for row in range(len(_LENGTHS))]
        caches = self.new_caches()
        logits = [model(t, cache=cache) for t, cache in zip(self.tokens, caches, strict=True)]
        self._logits = mx.concatenate(logits)
        self._alone = _results(self._logits, caches)
        # Some models widen their logits, so it is the weights that tell how much is rounded.
        weights = (array.dtype for array in leaves(model.parameters()))
        self._tolerance = max(
            _OTHER_KERNELS.get(dtype, _OTHER_KERNELS_IN_16_BITS)
            for dtype in weights
            if mx.issubdtype(dtype, mx.floating)
        )

    def new_caches(self, rows: Sequence[int] = range(len(_LENGTHS))) -> list[Cache]:
        return [copy.deepcopy(self._caches[row]) for row in rows]  # MLX copies no buffer for this

    def in_one_pass(self) -> _Checks:
        one_pass = OnePass(self._model)

        def run(*rows: int) -> tuple[mx.array, list[list[mx.array]]]:
            caches = self.new_caches(rows)
            if (logits := one_pass([self.tokens[row] for row in rows], caches)) is None:
                raise UnsupportedError("its recurrent states cannot be stacked")
            return logits, _results(logits, caches)

        logits, together = run(*range(len(_LENGTHS)))
        checks = _same("the stand-ins change its results", run(-1)[1][0], self._alone[-1])
        for each in run(*[_MIDDLE] * len(_LENGTHS))[1]:
            checks += _same("it mixes the rows of a batch", each, together[_MIDDLE])
        return [*checks, self._near_stock(logits)]

    def prefilled_together(self) -> _Checks:
        one_pass, rows = OnePass(self._model), range(len(_LENGTHS))
        tokens = [mx.arange(width, 2 * width)[None] for width in _PREFILL_WIDTHS]
        together, among_others, alone = (self.new_caches() for _ in range(3))
        one_pass.prefill(tokens, together)
        others = [tokens[row] + (row != _MIDDLE) for row in rows]
        one_pass.prefill(others, among_others, filler=1)
        for own, cache in zip(tokens, alone, strict=True):
            self._model(own, cache=cache)
        found, expected = ([_state(cache) for cache in each] for each in (together, alone))
        near = [
            mx.stack([closeness(a, b, self._tolerance) for a, b in zip(*pair, strict=True)]).all()
            for pair in zip(found, expected, strict=True)
        ]
        return [
            *_same("it mixes the rows of a batch", found[_MIDDLE], _state(among_others[_MIDDLE])),
            ("a batch changes its state", _most(near)),
        ]

    def in_lockstep(self, shared: Shared) -> _Checks:
        if not shared:
            raise UnsupportedError("none of its modules takes only the hidden state")
        lockstep, caches = _RowByRow(self._model, shared, self._tolerance), self.new_caches()
        results = _results(lockstep(self.tokens, caches), caches)
        checks = lockstep.checks
        for found, expected in zip(results, self._alone, strict=True):
            checks += _same("its results change when sequences take turns", found, expected)
        return checks

    def padded(self) -> _Checks:
        padded = PaddedCaches()
        padded.extend(self.new_caches())
        logits = self._model(mx.concatenate(self.tokens), cache=padded.layers)
        padded.extract(0)
        return [self._near_stock(logits)]

    def _near_stock(self, logits: mx.array) -> tuple[str, mx.array]:
        return "a batch changes its results", _most_agree(logits, self._logits, self._tolerance)


class _RowByRow(Lockstep):
    """Each shared module gives what it computes one row at a time, and is checked on the side."""

    def __init__(self, model: Any, shared: Shared, tolerance: float) -> None:
        super().__init__(model, shared)
        self._tolerance = tolerance
        self.checks: _Checks = []

    def run_together(self, point: SyncPoint, arrays: list[mx.array]) -> Any:
        def run(*rows: int) -> Any:
            return point.function(*(array[mx.array(rows)] for array in arrays))

        rows = range(len(arrays[0]))
        apart = [_as_tuple(run(row)) for row in rows]
        alone = [mx.concatenate(list(each)) for each in zip(*apart, strict=True)]
        result, copies = run(*rows), _as_tuple(run(*[_MIDDLE] * len(rows)))
        failure = f"its {point.name} mixes the rows of a batch"
        for ours, same, theirs in zip(_as_tuple(result), copies, alone, strict=True):
            if ours.shape != theirs.shape:
                raise UnsupportedError(failure)
            self.checks += _same(failure, [same], [mx.broadcast_to(ours[_MIDDLE], ours.shape)])
            self.checks.append((failure, _most_agree(ours, theirs, self._tolerance)))
        return alone[0] if isinstance(result, mx.array) else type(result)(alone)


def _grow_by_few_rows(cache: Sequence[Any]) -> None:
    """The trial holds a dozen copies of these caches, and mlx-lm would give each 256 rows."""
    for layer in cache:
        _grow_by_few_rows(getattr(layer, "caches", ()))
        if hasattr(layer, "step"):
            layer.step = _SPARE_ROWS


def _results(logits: mx.array, caches: Sequence[Cache]) -> list[list[mx.array]]:
    """Return each sequence's logits and all its state."""
    return [[row, *_state(cache)] for row, cache in zip(logits, caches, strict=True)]


def _state(cache: Cache) -> list[mx.array]:
    values = leaves([layer.state for layer in cache])
    return [mx.array(value) for value in values if isinstance(value, int | mx.array)]


def _same(failure: str, found: Sequence[mx.array], expected: Sequence[mx.array]) -> _Checks:
    return [(failure, closeness(a, b, _SAME_KERNELS)) for a, b in zip(found, expected, strict=True)]


def _most_agree(found: mx.array, expected: mx.array, tolerance: float) -> mx.array:
    return _most([closeness(a, b, tolerance) for a, b in zip(found, expected, strict=True)])


def _most(rows_agree: list[mx.array]) -> mx.array:
    """Other kernels round otherwise, which now and then sends one row to another expert."""
    return 2 * mx.stack(rows_agree).sum() > len(rows_agree)


def _as_tuple(result: Any) -> tuple[mx.array, ...]:
    return (result,) if isinstance(result, mx.array) else tuple(result)
