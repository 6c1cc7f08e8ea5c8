"""Running a model's attention modules by themselves, to try their segments and to measure them.

Each gets random input in place of the layer before it, so no other layer is computed.
"""

import contextlib
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx

from mlx_cache.layers import state
from mlx_cache.layers.handler import CacheType
from mlx_cache.layers.registry import CacheTypeRegistry
from mlx_cache.models.attention import Attention
from mlx_cache.models.batching.padding import is_close
from mlx_cache.models.footprint import MIN_SEGMENT_TOKENS
from mlx_cache.models.segments import ModulePath, hooked, innermost_modules, named_arguments
from mlx_cache.models.shards import on_its_own
from mlx_cache.models.tracked import Snapshot, TrackedModel
from mlx_cache.store.backends.tensors import rounding_of

if TYPE_CHECKING:
    from mlx_cache.models.runner import MLXRunner

_WIDTH = 2 * MIN_SEGMENT_TOKENS + 1
_LONG_TOKENS = 8192  # some models score their keys a second time, but only in a long context
_NOT_ATTENTION = (CacheType.ARRAYS_CACHE, CacheType.UNKNOWN)


class AttentionTrial(NamedTuple):
    paths: Sequence[Sequence[ModulePath]]  # of the attention modules of the model and of its draft
    allows_segments: bool = False  # they give the same result, and no scores lie outside them
    expands_by_head: bool = False  # so does latent attention's expansion of its rows


_trials: weakref.WeakKeyDictionary[TrackedModel, tuple[Any, AttentionTrial]]
_trials = weakref.WeakKeyDictionary()


def attention_trial(runner: "MLXRunner") -> AttentionTrial:
    """Try the model at the first call. This runs no collective."""
    key = runner.target.digest, runner.draft and runner.draft.digest, runner.options.max_kv_size
    known = _trials.get(runner.tracked)
    if known is None or known[0] != key:
        known = _trials[runner.tracked] = key, _try(runner)
    return known[1]


def isolated_attention(
    runner: "MLXRunner",
    paths: Sequence[Sequence[ModulePath]],
    cache: state.Cache,
    width: int,
    attention: Attention | None = None,
) -> list[mx.array]:
    """Make a lazy pass, and return the output of one attention module of each kind."""
    outputs: dict[tuple[Any, ...], mx.array] = {}

    def isolate(path: ModulePath, module: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        given = named_arguments(module, args, kwargs)
        name, hidden = next(iter(given.items()))
        given[name] = mx.random.normal(hidden.shape, key=mx.random.key(0)).astype(hidden.dtype)
        output = module(**given)
        kind = type(module).__name__, hidden.shape, *map(type, filter(_is_cache, given.values()))
        outputs.setdefault(kind, _hidden_state(output))
        return output

    for (snapshot, layers), own in zip(runner.parts(cache), paths, strict=True):
        model = attention.adapt(_alone(snapshot)) if attention else _alone(snapshot)
        with attention.following_rows(layers) if attention else contextlib.nullcontext():
            hooked(model, own, isolate)(mx.zeros((1, width), mx.int32), cache=layers)
    return list(outputs.values())


def _try(runner: "MLXRunner") -> AttentionTrial:
    paths, layouts = list[Sequence[ModulePath]](), runner.layouts
    try:
        paths = [
            innermost_modules(_alone(snapshot), layers, mx.array([[1, 2]]), _attends)
            for snapshot, layers in runner.parts(runner.new_cache())
        ]
        has_attention = [each.rows or each.config.get_max_window_size() for each in layouts]
        if any(has and not found for has, found in zip(has_attention, paths, strict=True)):
            return AttentionTrial([])
        if any(each.split_limit or each.needs_equal_graphs for each in layouts):
            return AttentionTrial(paths)
        seen = Attention(max_pairs=1)
        isolated_attention(runner, paths, runner.cache_of_zeros(_LONG_TOKENS), _WIDTH, seen)
        is_covered = seen.num_calls >= sum(map(len, paths)) and seen.num_stray_scores == 0
        return AttentionTrial(paths, is_covered and _agrees(runner, paths), seen.has_seen_expansion)
    except Exception:  # from the model's own code, or a cache class that has no handler
        return AttentionTrial(paths)


def _agrees(runner: "MLXRunner", paths: Sequence[Sequence[ModulePath]]) -> bool:
    def two_steps(attention: Attention | None) -> list[mx.array]:
        cache = runner.new_cache()
        steps = (isolated_attention(runner, paths, cache, _WIDTH + n, attention) for n in (0, 1))
        return [output for outputs in steps for output in outputs]

    specs = ({**(each.rows or {}), **each.checkpoint} for each in runner.layouts)
    tolerance = max(map(rounding_of, specs))
    pairs = zip(two_steps(Attention(max_pairs=1)), two_steps(None), strict=True)
    return all(is_close(found, expected, tolerance) for found, expected in pairs)


def _attends(given: Sequence[Any], output: Any) -> bool:
    """Tell whether a module took a cache of rows and gave a hidden state, unlike an indexer."""
    hidden = _hidden_state(output)
    is_hidden = isinstance(hidden, mx.array) and mx.issubdtype(hidden.dtype, mx.floating)
    return is_hidden and any(map(_is_cache, given))


def _is_cache(value: Any) -> bool:
    return CacheTypeRegistry.detect_cache_type(value) not in _NOT_ATTENTION


def _hidden_state(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def _alone(snapshot: Snapshot) -> Any:
    return on_its_own(snapshot.model) if snapshot.layout.group else snapshot.model
