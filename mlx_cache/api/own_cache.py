"""A caller's own ``prompt_cache``. An empty one can be filled from the store."""

from typing import Any

import mlx.core as mx

from mlx_cache.layers import state
from mlx_cache.models.runner import MLXRunner
from mlx_cache.reuse.request import CachedRequest


def why_unusable(cache: Any, runner: MLXRunner) -> str | None:
    if runner.draft is not None:
        return "the caller gave a prompt_cache of their own together with a draft model"
    if isinstance(cache, list) and _is_same(cache, runner.new_cache(), set()):
        return None
    return "the caller's prompt_cache is in use, or is not the one that these options would make"


def move_into(cache: state.Cache, request: CachedRequest[MLXRunner]) -> None:
    """Put what has been restored into the caller's own list and objects, and go on with those."""
    restored, position = request.cache, request.position
    if position:
        for idx, layer in enumerate(restored):
            if type(layer) is not type(cache[idx]):  # quantized: mlx-lm replaces it too
                cache[idx] = cache[idx].to_quantized(layer.group_size, layer.bits)
        # Spare rows may hold another prompt's state, and ``save_prompt_cache`` would write them.
        rows = {name: a[..., :position, :] for name, a in state.capture_rows(restored).items()}
        others = state.capture_checkpoint(restored)
        state.restore(cache, rows | others.arrays, others.meta, position)
    request.adopt_cache(cache)


def _is_same(given: Any, new: Any, seen: set[int]) -> bool:
    """Compare two caches field by field. One object in two places is not the same as two."""
    if type(given) is not type(new):
        return False
    if isinstance(new, list | tuple):
        pairs = zip(given, new, strict=False)
        return len(given) == len(new) and all(_is_same(a, b, seen) for a, b in pairs)
    if isinstance(new, mx.array):
        return bool(mx.array_equal(given, new))
    if not hasattr(new, "__dict__"):
        return bool(given == new)
    if id(given) in seen:
        return False
    seen.add(id(given))
    return _is_same(sorted(vars(given).items()), sorted(vars(new).items()), seen)
