"""transformers' ``DynamicCache`` as rows, under the names that the MLX side gives them."""

import inspect
from typing import Any

from mlx_cache.dependencies import require
from mlx_cache.store.backends import Arrays

_cache_utils = require("transformers.cache_utils", extra="torch", purpose="TorchEngine")


def new_cache(config: Any) -> Any:
    return _cache_utils.DynamicCache(config=config)


def keyword(model: Any) -> str:
    """Return the name of the model's cache argument, which transformers has changed."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def unsupported(cache: Any) -> str | None:
    """Return why the cache cannot be stored, or None if it holds only full attention's rows."""
    if type(cache) is not _cache_utils.DynamicCache:
        return f"a {type(cache).__name__} is no DynamicCache"
    others = {type(layer) for layer in cache.layers} - {_cache_utils.DynamicLayer}
    return f"its {min(kind.__name__ for kind in others)} cannot be sliced" if others else None


class FirstLayerFilled(Exception):
    """Ends a pass through the model once the first layer has its rows."""


def first_layer_only(cache: Any) -> Any:
    """Make the cache raise ``FirstLayerFilled`` when the first layer has been given rows."""
    update = cache.update

    def update_and_stop(*arguments: Any, **keywords: Any) -> None:
        update(*arguments, **keywords)
        raise FirstLayerFilled

    cache.update = update_and_stop
    return cache


def capture_rows(cache: Any) -> dict[str, Any]:
    return {
        f"{idx}.{name}": getattr(layer, name)
        for idx, layer in enumerate(cache.layers)
        for name in ("keys", "values")
        if layer.get_seq_length()
    }


def restore(cache: Any, rows: Arrays, num_tokens: int) -> None:
    """Hand the first ``num_tokens`` rows to the cache. ``update`` would copy them."""
    for idx in sorted({int(name.partition(".")[0]) for name in rows}):
        keys, values = (rows[f"{idx}.{name}"][..., :num_tokens, :] for name in ("keys", "values"))
        cache.update(keys[..., :0, :], values[..., :0, :], idx)
        cache.layers[idx].keys, cache.layers[idx].values = keys, values
