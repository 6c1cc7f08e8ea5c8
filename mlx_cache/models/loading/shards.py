"""Loading this rank's part of a model, under ``mlx.launch``."""

from pathlib import Path
from typing import Any

from mlx_cache.errors import InputError, first_line
from mlx_cache.models.loading.models import cast_lazily, model_folder

# All of a repository but its weights, of which a pipeline's stage downloads only its own.
WITHOUT_WEIGHTS = ["*.json", "*.py", "*.model", "*.tiktoken", "*.txt", "*.jsonl", "*.jinja"]
_Heads = dict[tuple[str, str], int]  # counts, by the module's path and the field's name


def shard_nbytes(
    name: str, group: Any, is_pipeline: bool, dtype: str, *, trust_remote_code: bool
) -> int:
    """The bytes of this rank's weights. It reads none of them and runs no collective, so it is
    the check to make before ``load_shard``, whose failure on one rank leaves the others waiting."""
    from huggingface_hub import snapshot_download
    from mlx.utils import tree_flatten
    from mlx_lm.utils import load_model, load_tokenizer

    try:
        folder = model_folder(name) or Path(snapshot_download(name, allow_patterns=WITHOUT_WEIGHTS))
        model, _ = load_model(folder, lazy=True, strict=False, trust_remote_code=trust_remote_code)
        if model_folder(name) and not any(folder.glob("model*.safetensors")):
            raise InputError(f"{folder} holds no weights")
        load_tokenizer(folder, {"trust_remote_code": trust_remote_code})
        if is_pipeline and not (folder / "model.safetensors.index.json").is_file():
            raise InputError("for a pipeline, mlx-lm needs its model.safetensors.index.json")
        can_pipeline = hasattr(getattr(model, "model", None), "pipeline")
        if not (can_pipeline if is_pipeline else hasattr(model, "shard")):
            hint = "try without --pipeline" if is_pipeline else "try --pipeline"
            is_other_way_open = hasattr(model, "shard") or can_pipeline
            raise InputError(
                f"mlx-lm cannot share it out this way: {hint}"
                if is_other_way_open
                else "mlx-lm cannot share it out among several ranks"
            )
        whole = _head_counts(model)
        try:
            (model.model.pipeline if is_pipeline else model.shard)(group)
        finally:  # a share of no heads may already have made mlx-lm divide by zero
            _require_no_head_lost(whole, _head_counts(model), group.size(), can_pipeline)
    except Exception as error:  # the Hub, mlx-lm and MLX each raise their own kinds
        raise InputError(first_line(error) or type(error).__name__) from error
    cast_lazily(model, dtype)
    weights: Any = tree_flatten(model.parameters())
    return sum(weight.nbytes for _, weight in weights)


def _require_no_head_lost(
    whole: _Heads, shares: _Heads, num_ranks: int, can_pipeline: bool
) -> None:
    """mlx-lm rounds a rank's share of the heads down."""
    for key, own in shares.items():
        if own * num_ranks < whole.get(key, 0):
            hint = ": try --pipeline" if can_pipeline else ""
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


def load_shard(name: str, group: Any, is_pipeline: bool, **options: Any) -> tuple[Any, Any, Any]:
    """The model, the tokenizer and the config. Every rank must call it."""
    from mlx_lm.utils import sharded_load

    groups = (group, None) if is_pipeline else (None, group)
    model, tokenizer, config = sharded_load(
        str(model_folder(name) or name), *groups, True, **options
    )
    return model, tokenizer, config
