"""Loading what ``--draft-model`` names: a small model, or the model's multi-token head."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub import snapshot_download
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS, load_config

from mlx_cache.models.loading.models import LoadError, model_folder, naming_failures, open_model
from mlx_cache.models.token_head import is_token_head, load_token_head


def open_draft(folder: Path, model: Any, tokenizer: Any, dtype: str) -> Any:
    """Return the drafter for that model. No weight is read until it is evaluated."""
    if is_token_head(load_config(folder)):
        return load_token_head(folder, model, dtype)
    draft, own_tokenizer, _ = open_model(folder, dtype)
    if own_tokenizer.vocab_size != tokenizer.vocab_size:
        raise LoadError(folder, "the draft model's tokenizer is not the model's")
    return draft


def load_draft(name: str, model: Any, tokenizer: Any, dtype: str) -> Any:
    folder = model_folder(name)
    with naming_failures(name, is_on_hub=folder is None):
        folder = folder or Path(snapshot_download(name, allow_patterns=DEFAULT_ALLOW_PATTERNS))
        mx.eval(draft := open_draft(folder, model, tokenizer, dtype))
    return draft
