"""Putting an adapter on a base model whose weights may be in memory already."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import load_adapters, load_model

from mlx_cache.models.loading.models import LoadSettings, cast_lazily


def open_adapted(
    folder: Path, adapter: Path | None, settings: LoadSettings, loaded: Mapping[str, mx.array]
) -> tuple[Any, Any, Mapping[str, mx.array]]:
    """Return the model, its config, and the base's own weights by name. No weight is read yet.

    The model is built anew, as mlx-lm builds it, around the base's ``loaded`` weights. The mapping
    that is returned keeps none alive, so those that a full fine-tune replaces take no memory.
    """
    model, config = load_model(folder, lazy=True, trust_remote_code=settings.trust_remote_code)
    cast_lazily(model, settings.dtype)
    model.load_weights(list(loaded.items()), strict=False)
    base_weights = weakref.WeakValueDictionary(dict(tree_flatten(model.parameters())))
    if adapter:
        load_adapters(model, str(adapter)).eval()
        cast_lazily(model, settings.dtype)
    return model, config, base_weights
