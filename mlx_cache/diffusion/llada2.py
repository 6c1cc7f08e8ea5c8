"""The adapter for mlx-vlm's LLaDA2. It reads the model's modules and changes none."""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_cache.diffusion.prenorm import Module, PreNormLayer


class LLaDA2Adapter:
    block_causal = True

    def __init__(self, model: Any) -> None:
        model = getattr(model, "language_model", model)
        self.mask_id: int = model.config.mask_token_id
        self.vocab_size: int = model.config.vocab_size
        self.layers = [_Layer(layer) for layer in model.layers]
        embeddings = model.model.word_embeddings
        self._embed: Module = embeddings
        self._norm: Module = model.model.norm
        tied = model.config.tie_word_embeddings
        self._unembed: Module = embeddings.as_linear if tied else model.lm_head

    def embed(self, tokens: mx.array, positions: mx.array) -> mx.array:
        return self._embed(tokens)

    def head(self, hidden: mx.array) -> mx.array:
        return self._unembed(self._norm(hidden))


class _Layer(PreNormLayer):
    def __init__(self, layer: Any) -> None:
        attention = layer.attention
        super().__init__(layer, attention, attention.dense)
        values_width = attention.num_key_value_heads * attention.head_dim
        self._to_values = _last_outputs(attention.query_key_value, values_width)

    def project(self, x: mx.array, positions: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        attention = self._attention
        fused = self._heads(attention.query_key_value(self._attention_norm(x)))
        ends = [attention.num_heads, attention.num_heads + attention.num_key_value_heads]
        queries, keys, values = mx.split(fused, ends, axis=2)
        if attention.query_layernorm is not None:
            queries, keys = attention.query_layernorm(queries), attention.key_layernorm(keys)
        queries, keys = self._rotate(queries, positions), self._rotate(keys, positions)
        return queries.swapaxes(1, 2), keys.swapaxes(1, 2), values.swapaxes(1, 2)

    def values(self, x: mx.array) -> mx.array:
        return self._heads(self._to_values(self._attention_norm(x))).swapaxes(1, 2)

    def _heads(self, x: mx.array) -> mx.array:
        return mx.unflatten(x, -1, (-1, self._attention.head_dim))

    def _rotate(self, x: mx.array, positions: mx.array) -> mx.array:
        """Apply RoPE with each row of ``(B, N, H, D)`` as a sequence, so each has its offset."""
        if self._attention.rope_dim <= 0:
            return x
        return mx.fast.rope(
            x.reshape(-1, x.shape[2], 1, x.shape[3]),
            self._attention.rope_dim,
            traditional=False,
            base=self._attention.rope_theta,
            scale=1.0,
            offset=positions.flatten(),
        ).reshape(x.shape)


def _last_outputs(linear: Any, width: int) -> Module:
    """Return a layer for only the last ``width`` outputs of ``linear``, on views of its weights."""
    if type(linear) not in (nn.Linear, nn.QuantizedLinear):  # LoRA, say: right, but not cheaper
        return lambda x: linear(x)[..., -width:]
    part = copy.copy(linear)
    part.update({name: array[-width:] for name, array in linear.parameters().items()})
    return part  # type: ignore[no-any-return]
