"""A short trial of whether a model's recurrent layers may run in segments.

It runs a few tokens whole and in segments, and compares. Only the first recurrent module of each
class and the first layer of each shape are evaluated, since deeper ones add only rounding.
It runs in float32, since 16-bit rounding would hide a fault of a percent or two.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.layers import state
from mlx_cache.layers.handler import CacheType
from mlx_cache.models.batching.padding import is_close
from mlx_cache.models.segments import (
    Hook,
    ModulePath,
    Segmenter,
    hooked,
    modules_with_cache,
    recurrent_modules,
)

_TOKENS = list(range(11, 20))
_CUTS = (3, 7)
_TOLERANCE = 0.002
_BATCH_LENGTHS = (9, 3, 5)  # the padding begins after the last cut, at a cut, and between two


def segmented_modules(model: Any) -> list[ModulePath] | None:
    """Return the modules to run in segments, or None if that would not give the same state."""
    try:
        paths = recurrent_modules(model, make_prompt_cache(model), mx.array([_TOKENS]))
        return paths if _agrees(model, paths, _BATCH_LENGTHS[:1]) else None
    except Exception:  # a module whose arguments or results cannot be split by token
        return None


def segments_agree_in_batches(model: Any, paths: Sequence[ModulePath]) -> bool:
    try:
        return _agrees(model, paths, _BATCH_LENGTHS)
    except Exception:
        return False


def _agrees(model: Any, paths: Sequence[ModulePath], lengths: Sequence[int]) -> bool:
    whole, parts, early = (_new_cache(model, n) for n in (lengths, lengths, lengths[:1]))
    segmenter = Segmenter(parts, _CUTS)
    expected = _run(model, paths, whole, lengths, _call)
    found = _run(model, paths, parts, lengths, segmenter)
    _run(model, paths, early, _CUTS[:1], _call)
    at_cut, captured = _recurrent_state(early), segmenter.states[_CUTS[0]].arrays
    names = {name for each in at_cut for name in each}
    if not names or names != captured.keys() or found.keys() != expected.keys():
        return False
    firsts = {tuple(a.shape for a in each.values()): each for each in reversed(at_cut)}
    pairs = []
    for row, length in enumerate(lengths):
        ours, theirs = (_state_of(cache, row, len(lengths)) for cache in (parts, whole))
        pairs += [(found[k][row, :length], expected[k][row, :length]) for k in expected]
        for name, array in (item for each in firsts.values() for item in each.items()):
            pairs += [(captured[name][row : row + 1], array), (ours[name], theirs[name])]
    return all(is_close(a, b, _TOLERANCE) for a, b in pairs)


def _call(path: ModulePath, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module(*args, **kwargs)


def _new_cache(model: Any, lengths: Sequence[int]) -> state.Cache:
    cache: state.Cache = make_prompt_cache(model)
    if len(lengths) > 1:
        cache = [layer.merge([layer] * len(lengths)) for layer in cache]
        for layer in cache:
            layer.prepare(lengths=lengths, right_padding=[max(lengths) - n for n in lengths])
    return cache


def _run(
    model: Any, paths: Sequence[ModulePath], cache: state.Cache, lengths: Sequence[int], hook: Hook
) -> dict[tuple[type, int], mx.array]:
    """Run the model, and return the outputs of the first recurrent module of each class."""
    outputs: dict[tuple[type, int], mx.array] = {}

    def record(path: ModulePath, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args = tuple(a.astype(mx.float32) if _is_narrow(a) else a for a in args)
        if path not in paths:
            return module(*args, **kwargs)
        output = hook(path, module, args, kwargs)
        for idx, array in enumerate(output if isinstance(output, tuple) else [output]):
            if array is not None:
                outputs.setdefault((type(module), idx), array)
        return output

    tokens = [_TOKENS[:length] + [0] * (max(lengths) - length) for length in lengths]
    hooked(model, modules_with_cache(model), record)(mx.array(tokens), cache=cache)
    for layer in cache if len(lengths) > 1 else ():
        layer.finalize()
    return outputs


def _is_narrow(value: Any) -> bool:
    return isinstance(value, mx.array) and value.dtype in (mx.float16, mx.bfloat16)


def _state_of(cache: state.Cache, row: int, batch_size: int) -> dict[str, mx.array]:
    own = cache if batch_size == 1 else [layer.extract(row) for layer in cache]
    return state.capture_checkpoint(own).arrays


def _recurrent_state(cache: state.Cache) -> list[dict[str, mx.array]]:
    """Return the arrays of each recurrent layer."""
    layers = []
    for name, layer, handler in state.leaves(cache):
        if handler.cache_type is CacheType.ARRAYS_CACHE:
            held = handler.capture(layer)
            if held.meta:
                raise TypeError("a slot holds a value that is no array")
            layers.append({f"{name}.{slot}": array for slot, array in held.arrays.items()})
    return layers
