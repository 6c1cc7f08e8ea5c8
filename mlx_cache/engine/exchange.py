"""Prompts in and out as mlx-lm's prompt cache files."""

import hashlib
from pathlib import Path

from mlx_cache.engine.request import feed
from mlx_cache.engine.route import Route
from mlx_cache.errors import InputError
from mlx_cache.layers import files, state
from mlx_cache.layers.padding import is_close

_PROMPT_KEY, _MODEL_KEY = "mlx_cache_prompt", "mlx_cache_model"
_CHECKED_TOKENS = 8
_TOLERANCE = 0.1  # far above rounding in bfloat16, and far below unrelated state


def require_fit(route: Route, cache: object, what: str) -> None:
    """Raise unless ``cache`` has the model's layout and the prompt's length."""
    if not isinstance(cache, list | tuple):
        raise InputError(f"{what} must be a list of layers, not a {type(cache).__name__}")
    if misfit := route.target.layout.misfit(list(cache), route.store.backend):
        raise InputError(f"{what} does not fit the model: {misfit}")
    counts, length = state.token_counts(list(cache)), len(route.tokens)
    if not counts <= {length}:
        held = " or ".join(map(str, sorted(counts)))
        raise InputError(
            f"{what} does not fit the prompt's length: it holds {held} tokens, not {length}"
        )


def export_file(route: Route, cache: state.Cache, path: Path, metadata: dict[str, str]) -> None:
    """Spare rows are left out, since they may hold the state of other tokens."""
    length = len(route.tokens)
    rows = {name: array[..., :length, :] for name, array in state.capture_rows(cache).items()}
    checkpoint, exact = state.capture_checkpoint(cache), route.new_cache()
    if length >= route.options.quantized_kv_start:
        route.quantize(exact, start=0)
    state.restore(exact, rows | checkpoint.arrays, checkpoint.meta, length)
    defaults = {"model": route.binding.name, "tokenizer_config": "{}"}
    files.save(path, exact, defaults | metadata | _stamp(route))


def import_file(route: Route, path: Path) -> state.Cache:
    cache, metadata = files.load(path)
    require_fit(route, cache, str(path))
    stamp = _stamp(route)
    if metadata.get(_PROMPT_KEY, stamp[_PROMPT_KEY]) != stamp[_PROMPT_KEY]:
        raise InputError(f"{path} does not fit the prompt: it was exported for other tokens")
    if metadata.get(_MODEL_KEY, stamp[_MODEL_KEY]) != stamp[_MODEL_KEY]:
        raise InputError(f"{path} does not fit the model: it was exported from other weights")
    if route.split_limit is None and not _ends_agree(route, cache):
        raise InputError(
            f"{path} does not fit the model or the prompt: other weights or tokens made it"
        )
    return cache


def _stamp(route: Route) -> dict[str, str]:
    prompt = hashlib.sha256(route.tokens.tobytes()).hexdigest()
    return {_PROMPT_KEY: prompt, _MODEL_KEY: route.target.digest}


def _ends_agree(route: Route, cache: state.Cache) -> bool:
    """mlx-lm's files name neither tokens nor weights, so compute a few rows again and compare."""
    length, theirs = len(route.tokens), state.capture_rows(cache)
    starts = {0} if route.needs_checkpoint else {0, max(0, length - _CHECKED_TOKENS)}
    for start in starts if theirs else ():
        span = slice(start, min(start + _CHECKED_TOKENS, length))
        again = route.new_cache()
        if start:
            state.restore(again, {name: a[..., :start, :] for name, a in theirs.items()}, {}, start)
        feed(route.target.model, again, route.tokens[span])
        for name, array in state.capture_rows(again).items():
            if not is_close(theirs[name][..., span, :], array[..., span, :], _TOLERANCE):
                return False
    return True
