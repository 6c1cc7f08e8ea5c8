"""Compressing a text once, to ask about it later."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache import checks
from mlx_cache.decode import stock
from mlx_cache.decode.compressed_layer import CompressedLayer
from mlx_cache.decode.compression import compressing
from mlx_cache.decode.compressor import KVCompressor
from mlx_cache.decode.probe import failing_as
from mlx_cache.layers.windows import layer_with_fewer_rows
from mlx_cache.models.probe import probe
from mlx_cache.store.backends.mlx import MLXBackend
from mlx_cache.tokens import as_tokens, require_in_vocabulary


def compress_prompt(
    model: Any,
    tokens: Sequence[int] | mx.array,
    compressor: KVCompressor,
    *,
    prefill_step_size: int = 2048,
) -> list[Any]:
    """Return a ``prompt_cache`` that has seen the tokens, and holds at most the budget's rows.

    Its layers are of mlx-lm's own classes, so it can be copied and saved. It keeps every token
    that is added later.
    """
    step_size = checks.whole("prefill_step_size", prefill_step_size)
    ids = as_tokens(tokens)
    require_in_vocabulary(ids, probe(model, None, MLXBackend()).vocab_size)
    prompt = mx.array(ids.astype("int32"))
    with compressing(model, make_prompt_cache(model), compressor, prompt) as (step, cache):
        for start in range(0, len(prompt), step_size):
            step(prompt[None, start : start + step_size], cache=cache)
            mx.eval([layer.state for layer in cache])
            mx.clear_cache()
    cache = stock.map_leaves(_as_stock, cache)
    mx.eval([layer.state for layer in cache])
    with failing_as("this model cannot go on from a compressed prompt"):
        model(mx.zeros((1, 2), mx.int32), cache=copy.deepcopy(cache))  # built, and never evaluated
    return cache


def _as_stock(layer: Any) -> Any:
    if not isinstance(layer, CompressedLayer):
        return layer
    keys, values = layer.rows()
    return layer_with_fewer_rows(keys, values, layer.offset)
