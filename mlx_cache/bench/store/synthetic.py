"""Caches of any size, made without running a model."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.bench.tiny import tiny_model
from mlx_cache.layers.state import Cache


class Synthetic:
    """A real llama with a tiny hidden size, and so a large model's cache for little else."""

    def __init__(self, layers: int) -> None:
        heads, head_dim = 8, 128
        attention = {"num_attention_heads": heads, "num_key_value_heads": heads}
        self.model: Any = tiny_model(
            "llama", num_hidden_layers=layers, head_dim=head_dim, **attention
        )
        self.model.set_dtype(mx.float16)
        self.token_nbytes = layers * heads * head_dim * 4
        self._row = mx.random.normal((1, heads, 1, head_dim)).astype(mx.float16)

    def cache(self, num_tokens: int) -> Cache:
        return self.append(make_prompt_cache(self.model), num_tokens)

    def append(self, cache: Cache, num_tokens: int = 1) -> Cache:
        """Append rows to every layer as a model would, and evaluate them."""
        rows = mx.repeat(self._row, num_tokens, axis=2) if num_tokens > 1 else self._row
        for layer in cache:
            layer.update_and_fetch(rows, rows)
        mx.eval([layer.state for layer in cache])
        return cache
