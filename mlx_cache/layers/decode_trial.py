"""A short trial of whether a model's sequences may decode together.

Rounding in 16 bits grows from layer to layer, and can send a token to another expert, so a plain
comparison of logits would need a tolerance that hides faults. The trial asks two questions whose
answers do not depend on rounding:

- Does taking turns change anything? The sequences run in lockstep, but each shared module still
  computes one row at a time. The kernels are then stock's, and so must the logits and state be.
- Does a shared module keep its rows apart? A row's result must be the same among other rows as
  among copies of itself. Both calls have one shape, and so the same kernels.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.errors import UnsupportedError, first_line
from mlx_cache.layers.config import ModelCacheConfig
from mlx_cache.layers.lockstep import Lockstep, Meeting
from mlx_cache.layers.padding import PaddedCaches, closeness
from mlx_cache.layers.shared_modules import Shared, shared_modules
from mlx_cache.layers.state import Cache

_LENGTHS = (0, 2, 5)  # of the sequences, before the step
_AFFORDABLE_WINDOW = 32  # the longest sequence runs past a window up to this size
_SAME_KERNELS = 0.001
_OTHER_KERNELS = 0.03  # above one module's rounding in bfloat16
_OTHER_KERNELS_THROUGHOUT = 0.2  # above a deep model's


@dataclass(frozen=True)
class DecodeTrial:
    shared: Shared | None  # None if each sequence needs a pass of its own
    failure: str | None = None  # why
    padding_agrees: bool = False


def decode_trial(model: Any, max_kv_size: int | None, *, try_padding: bool) -> DecodeTrial:
    if any(getattr(module, "pipeline_size", 1) > 1 for module in model.modules()):
        return DecodeTrial(None, "the stages of its pipeline could mix up the sequences")
    try:
        caches = _prefilled(model, max_kv_size)
        tokens = [mx.array([[7 + idx]]) for idx in range(len(caches))]
        alone = copy.deepcopy(caches)  # MLX copies no buffer for this
        logits = mx.concatenate([model(t, cache=c) for t, c in zip(tokens, alone, strict=True)])
        shared = shared_modules(model, tokens[-1], copy.deepcopy(caches[-1]))
        if not shared:
            raise UnsupportedError("none of its modules takes only the hidden state")
        lockstep, together = _RowByRow(model, shared), copy.deepcopy(caches)
        found = [lockstep(tokens, together), *_arrays(together)]
        pairs = zip(found, [logits, *_arrays(alone)], strict=True)
        checks = [
            *lockstep.checks,
            *(("taking turns changes its results", closeness(*p, _SAME_KERNELS)) for p in pairs),
        ]
        mx.eval([passed for _, passed in checks])
    except UnsupportedError as error:
        return DecodeTrial(None, str(error))
    except Exception as error:
        return DecodeTrial(None, f"a trial raised {type(error).__name__}: {first_line(error)}")
    if failure := next((failure for failure, passed in checks if not passed), None):
        return DecodeTrial(None, failure)
    return DecodeTrial(shared, None, try_padding and _padding_agrees(model, tokens, caches, logits))


class _RowByRow(Lockstep):
    def __init__(self, model: Any, shared: Shared) -> None:
        super().__init__(model, shared)
        self.checks: list[tuple[str, mx.array]] = []  # a failure, and whether it did not occur

    def run_together(self, meeting: Meeting, arrays: list[mx.array]) -> Any:
        if meeting.shapes is None:
            return meeting.function(*arrays)

        def run(*rows: int) -> Any:
            return meeting.function(*(array[mx.array(rows)] for array in arrays))

        rows = range(len(arrays[0]))
        apart = [_as_tuple(run(row)) for row in rows]
        alone = tuple(mx.concatenate(list(each)) for each in zip(*apart, strict=True))
        result, copies = run(*rows), run(*[1] * len(rows))
        failure = f"its {type(meeting.function.__self__).__name__} mixes the rows of a batch"  # type: ignore[attr-defined]
        for ours, same, theirs in zip(_as_tuple(result), _as_tuple(copies), alone, strict=True):
            if ours.shape != theirs.shape:
                raise UnsupportedError(failure)
            middle = mx.broadcast_to(ours[1], ours.shape)
            self.checks.append((failure, closeness(same, middle, _SAME_KERNELS)))
            self.checks.append((failure, _most_rows_agree(ours, theirs, _OTHER_KERNELS)))
        return alone[0] if isinstance(result, mx.array) else type(result)(alone)


def _prefilled(model: Any, max_kv_size: int | None) -> list[Cache]:
    caches = [make_prompt_cache(model, max_kv_size) for _ in _LENGTHS]
    window = ModelCacheConfig.from_cache_list(caches[0]).get_max_window_size()
    longest = _LENGTHS[-1] + (window if window <= _AFFORDABLE_WINDOW else 0)
    for length, cache in zip([*_LENGTHS[:-1], longest], caches, strict=True):
        if length:
            model(mx.arange(length, 2 * length)[None], cache=cache)
            mx.eval([layer.state for layer in cache])
    return caches


def _padding_agrees(
    model: Any, tokens: Sequence[mx.array], caches: Sequence[Cache], expected: mx.array
) -> bool:
    """Whether mlx-lm can merge these caches, and the model can run on the result."""
    try:
        padded = PaddedCaches()
        padded.extend(caches)
        logits = model(mx.concatenate(list(tokens)), cache=padded.layers)
        padded.extract(0)
        return bool(_most_rows_agree(logits, expected, _OTHER_KERNELS_THROUGHOUT))
    except Exception:
        return False


def _most_rows_agree(found: mx.array, expected: mx.array, tolerance: float) -> mx.array:
    """Other kernels round otherwise, which now and then sends one row to another expert."""
    rows = [closeness(a, b, tolerance) for a, b in zip(found, expected, strict=True)]
    return 2 * mx.stack(rows).sum() > len(rows)


def _arrays(caches: Sequence[Cache]) -> list[mx.array]:
    states = tree_flatten([[layer.state for layer in cache] for cache in caches])
    return [mx.array(value) for _, value in states if isinstance(value, int | mx.array)]


def _as_tuple(result: Any) -> tuple[mx.array, ...]:
    return (result,) if isinstance(result, mx.array) else tuple(result)
