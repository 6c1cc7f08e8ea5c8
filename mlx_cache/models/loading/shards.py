"""Loading this rank's part of a model, under ``mlx.launch``."""

import gc
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, load_tokenizer, sharded_load

from mlx_cache.errors import CacheError, InputError, first_line
from mlx_cache.models.loading.models import (
    LoadError,
    LoadSettings,
    cast_lazily,
    fetch_model,
    model_folder,
    set_dtype,
)
from mlx_cache.models.ranks import MLXRanks, RankLostError

# All of a repository but its weights, of which a pipeline's stage downloads only its own.
WITHOUT_WEIGHTS = ["*.json", "*.py", "*.model", "*.tiktoken", "*.txt", "*.jsonl", "*.jinja"]
_INDEX = "model.safetensors.index.json"
_Heads = dict[tuple[str, str], int]  # counts, by the module's path and the field's name


def load_shard(
    name: str,
    settings: LoadSettings,
    ranks: MLXRanks,
    make_room: Callable[[int], None] = lambda nbytes: None,
) -> tuple[Any, Any, Any]:
    """Return this rank's model, the tokenizer and the config. Every rank must call it, with the
    model's name, since a download lies elsewhere on each machine. ``make_room`` is given the bytes
    of the weights before any is read."""
    try:
        with ranks.together():
            try:
                nbytes = _shard_nbytes(name, settings, ranks.group)
            except Exception as error:  # the Hub, mlx-lm and MLX each raise their own kinds
                raise InputError(first_line(error) or type(error).__name__) from error
        make_room(nbytes)
    except RankLostError:
        raise
    except CacheError as error:
        raise LoadError(name, error) from error
    gc.collect()
    mx.clear_cache()
    groups = (ranks.group, None) if settings.is_pipeline else (None, ranks.group)
    try:
        model, tokenizer, config = sharded_load(
            str(model_folder(name) or name), *groups, True, **settings.keywords
        )
        set_dtype(model, settings.dtype)
    except Exception as error:  # the other ranks wait inside mlx-lm's own collective
        raise RankLostError(
            f"rank {ranks.rank} could not load its part: {first_line(error)}"
        ) from error
    return model, tokenizer, config


def _shard_nbytes(name: str, settings: LoadSettings, group: Any) -> int:
    """Return the bytes of this rank's weights. This reads none of them and runs no collective, so
    a failure here leaves no other rank waiting."""
    folder, is_pipeline = fetch_model(name, WITHOUT_WEIGHTS), settings.is_pipeline
    trust = {"trust_remote_code": settings.trust_remote_code}
    model, _ = load_model(folder, lazy=True, strict=False, **trust)
    if model_folder(name) and not any(folder.glob("model*.safetensors")):
        raise InputError(f"{folder} holds no weights")
    load_tokenizer(folder, trust)
    can_pipeline = hasattr(getattr(model, "model", None), "pipeline")
    has_index = (folder / _INDEX).is_file()
    hint = ": try --pipeline" if has_index else f". A pipeline needs a {_INDEX}, which it lacks"
    if not (can_pipeline or hasattr(model, "shard")):
        raise InputError("mlx-lm cannot share it out among several ranks")
    if not (can_pipeline if is_pipeline else hasattr(model, "shard")):
        hint = ": try without --pipeline" if is_pipeline else hint
        raise InputError(f"mlx-lm cannot share it out this way{hint}")
    if is_pipeline and not has_index:
        raise InputError(f"for a pipeline, mlx-lm needs its {_INDEX}")
    whole = _head_counts(model)
    try:
        (model.model.pipeline if is_pipeline else model.shard)(group)
    finally:  # a share of no heads may already have made mlx-lm divide by zero
        _require_no_head_lost(whole, _head_counts(model), group.size(), hint * can_pipeline)
    cast_lazily(model, settings.dtype)
    weights: Any = tree_flatten(model.parameters())
    return sum(weight.nbytes for _, weight in weights)


def _require_no_head_lost(whole: _Heads, shares: _Heads, num_ranks: int, hint: str) -> None:
    """Raise if mlx-lm has lost heads by rounding a rank's share of them down."""
    for key, own in shares.items():
        if own * num_ranks < whole.get(key, 0):
            raise InputError(
                f"its {key[1]} is {whole[key]}, which {num_ranks} ranks cannot divide{hint}"
            )


def _head_counts(model: Any) -> _Heads:
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name.endswith("heads") and isinstance(value, int)
    }
