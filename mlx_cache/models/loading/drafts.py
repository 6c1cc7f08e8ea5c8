"""Loading what ``--draft-model`` names: a small model, or the model's multi-token head."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS, load_config

from mlx_cache.models.loading.models import LoadError, fetch_model, naming_failures, open_model
from mlx_cache.models.token_head import is_token_head, load_token_head


def open_draft(folder: Path, model: Any, dtype: str) -> tuple[Any, Any]:
    """Return the model's drafter, and its tokenizer if it has one. No weight is read yet."""
    if is_token_head(load_config(folder)):
        return load_token_head(folder, model, dtype), None
    return open_model(folder, dtype)[:2]


def load_draft(name: str, model: Any, tokenizer: Any, dtype: str) -> Any:
    """Load a drafter for a command. As in mlx-lm's, another tokenizer is an error."""
    folder = fetch_model(name, DEFAULT_ALLOW_PATTERNS)
    with naming_failures(name):
        draft, own_tokenizer = open_draft(folder, model, dtype)
        mx.eval(draft)
    if own_tokenizer is not None and own_tokenizer.vocab_size != tokenizer.vocab_size:
        raise LoadError(name, "the draft model's tokenizer is not the model's")
    return draft
