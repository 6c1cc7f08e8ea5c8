"""Prompts in and out of the store, as bundles and as mlx-lm's prompt cache files.

Each function makes its checks before it stores anything, since storing evicts.
"""

import hashlib
from pathlib import Path

import mlx.core as mx

from mlx_cache.api.prompts import warm
from mlx_cache.errors import DtypeError, InputError, NonFiniteError, UnsupportedError
from mlx_cache.layers import state
from mlx_cache.models import cache_files
from mlx_cache.models.batching.padding import is_close
from mlx_cache.models.runner import MLXRunner, as_array, feed
from mlx_cache.outfile import require_writable
from mlx_cache.reuse import export_import, room
from mlx_cache.reuse.manager import PathLike, StoreManager
from mlx_cache.reuse.passes import plan_steps
from mlx_cache.reuse.request import CachedRequest, OnStep
from mlx_cache.store.backends.tensors import rounding_of
from mlx_cache.store.behaviour import META_KEY

_PROMPT_KEY, _MODEL_KEY = "mlx_cache_prompt", "mlx_cache_model"
_CHECKED_TOKENS = 8
_TOLERANCE = 0.1  # far above rounding in bfloat16, and far below another token's state


def require_fit(request: CachedRequest[MLXRunner], cache: object, what: str) -> None:
    """Raise unless ``cache`` has the model's layout and the prompt's length."""
    if not isinstance(cache, list | tuple):
        raise InputError(f"{what} must be a list of layers, not a {type(cache).__name__}")
    if misfit := request.runner.misfit(list(cache)):
        raise (DtypeError if misfit.is_dtype else InputError)(
            f"{what} does not fit the model: {misfit}"
        )
    counts, length = state.token_counts(list(cache)), len(request.tokens)
    if not counts <= {length}:
        held = " or ".join(map(str, sorted(counts)))
        raise InputError(
            f"{what} does not fit the prompt's length: it holds {held} tokens, not {length}"
        )


def export_bundle(
    manager: StoreManager, request: CachedRequest[MLXRunner], path: PathLike, on_step: OnStep
) -> None:
    """Warm the prompt, and write its entries to one file."""
    if not request.stores:
        raise InputError("export_bundle cannot be combined with store=False")
    target = require_writable(path)
    _require_one_rank(request)
    room.require_room(manager, request)
    warm(manager, request, on_step)
    export_import.export_bundle(manager.store, request, target)


def export_file(
    manager: StoreManager,
    request: CachedRequest[MLXRunner],
    path: PathLike,
    metadata: dict[str, str],
    on_step: OnStep,
) -> None:
    """Warm the prompt, and write its state as one of mlx-lm's files. Spare rows are left out,
    since they may hold the state of other tokens."""
    _require_supported(request)
    target = require_writable(path)
    cache_files.require_stock(request.runner.new_cache())
    room.state_size(request)  # raises what mlx-lm would raise only after the prefill
    warm(manager, request, on_step)
    runner, cache, length = request.runner, request.cache, len(request.tokens)
    runner.end_step(cache)
    rows = {name: array[..., :length, :] for name, array in state.capture_rows(cache).items()}
    checkpoint = state.capture_checkpoint(cache)
    exact = runner.new_cache(quantized=length >= runner.options.kv_start)
    state.restore(exact, rows | checkpoint.arrays, checkpoint.meta, length)
    defaults = {"model": runner.name, "tokenizer_config": "{}"}
    cache_files.save(target, exact, defaults | metadata | _stamp(request))


def import_file(request: CachedRequest[MLXRunner], path: PathLike) -> None:
    """Store the state in one of mlx-lm's files, if it is this model's for this prompt."""
    _require_supported(request)
    cache = _checked_cache(request, Path(path).expanduser())
    try:
        is_stored = request.commit_cache(request.tokens, cache, resident=False, strict=True)
    except NonFiniteError as error:
        raise InputError(f"cannot import {path}: {error}") from None
    if not is_stored:
        raise UnsupportedError(
            f"cannot import {path}: this model's state depends on how it was prefilled"
        )


def _require_one_rank(request: CachedRequest[MLXRunner]) -> None:
    if request.runner.target.layout.group:
        raise UnsupportedError("one file cannot hold the state of a model on several ranks")


def _require_supported(request: CachedRequest[MLXRunner]) -> None:
    _require_one_rank(request)
    if refusal := request.runner.refusal(len(request.tokens)):
        raise UnsupportedError(refusal)


def _checked_cache(request: CachedRequest[MLXRunner], path: Path) -> state.Cache:
    request.require_feedable()
    cache, metadata = cache_files.load(path)
    require_fit(request, cache, str(path))
    stamp = _stamp(request)
    if metadata.get(_PROMPT_KEY, stamp[_PROMPT_KEY]) != stamp[_PROMPT_KEY]:
        raise InputError(f"{path} does not fit the prompt: it was exported for other tokens")
    target = request.runner.target
    if metadata.get(_MODEL_KEY, target.digest) not in (target.digest, *target.earlier_digests):
        raise InputError(f"{path} does not fit the model: it was exported from other weights")
    # mlx-lm's own files name neither tokens nor weights, and an earlier release's name only a
    # sample of the weights. So some of the state is computed again.
    is_proven = metadata.get(_MODEL_KEY) == target.digest and (
        target.behaviour is None or target.behaviour.made(metadata)
    )
    checks = (
        ()
        if is_proven or request.keys.span_at(len(request.tokens)) is None
        else (_first_rows_agree, _first_layer_agrees)
    )
    if not all(agrees(request, cache) for agrees in checks):
        raise InputError(
            f"{path} does not fit the model or the prompt: other weights or tokens made it"
        )
    return cache


def _stamp(request: CachedRequest[MLXRunner]) -> dict[str, str]:
    prompt = hashlib.sha256(request.tokens.tobytes()).hexdigest()
    target = request.runner.target
    behaviour = {META_KEY: target.behaviour.sketch} if target.behaviour else {}
    return {_PROMPT_KEY: prompt, _MODEL_KEY: target.digest, **behaviour}


def _first_rows_agree(request: CachedRequest[MLXRunner], cache: state.Cache) -> bool:
    """Recompute every layer's rows for a few tokens, and compare. Other weights change them."""
    again, theirs = request.runner.new_cache(), state.capture_rows(cache)
    count = min(_CHECKED_TOKENS, len(request.tokens))
    feed(request.runner.target.model, again, request.tokens[:count])
    tolerance = rounding_of(request.runner.tracked.backend.specs(theirs))
    return all(
        is_close(theirs[name][..., :count, :], ours[..., :count, :], tolerance)
        for name, ours in state.capture_rows(again).items()
    )


def _first_layer_agrees(request: CachedRequest[MLXRunner], cache: state.Cache) -> bool:
    """Recompute one layer's state for the whole prompt, and compare it. MLX computes only what is
    asked for, so this costs the layers up to that one, and not a prefill. A model with no rows
    forgets early tokens in its first layers, so all of its layers are computed."""
    length, again, position = len(request.tokens), request.runner.new_cache(), 0
    has_rows = bool(state.capture_rows(cache))

    def first_layer(of: state.Cache) -> list[mx.array]:
        arrays = state.capture_rows(of) if has_rows else state.capture_checkpoint(of).arrays
        layer = next(iter(arrays)).partition(".")[0]
        return [
            a
            for name, a in arrays.items()
            if a.size and (name.partition(".")[0] == layer or not has_rows)
        ]

    for cut in plan_steps(length + 1, 0, request.runner.options.prefill_step_size):
        request.runner.target.model(as_array(request.tokens[position:cut])[None], cache=again)
        mx.eval(first_layer(again))
        position = cut
    pairs = zip(first_layer(cache), first_layer(again), strict=False)
    if has_rows:  # each token on its own, or one among thousands would vanish in the sum
        by_token = [[a[..., :length, :].swapaxes(0, -2).flatten(1) for a in pair] for pair in pairs]
        return all(is_close(theirs, ours, _TOLERANCE, axis=1) for theirs, ours in by_token)
    tolerance = rounding_of(request.runner.target.layout.checkpoint)
    return all(is_close(_unordered(a), _unordered(b), tolerance) for a, b in pairs)


def _unordered(array: mx.array) -> mx.array:
    """Sort each column, since a window's rows may lie in the order of time or as a ring."""
    return mx.sort(array, axis=-2) if array.ndim > 1 else array
