"""What the built-in adapters' layers share: pre-norm attention, then a pre-norm MLP."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

Module = Callable[[mx.array], mx.array]


class PreNormLayer:
    """A subclass adds ``project`` and ``values``, which is where the models differ."""

    def __init__(self, block: Any, attention: Any, output_projection: Module) -> None:
        self._attention, self._output_projection = attention, output_projection
        self._attention_norm: Module = block.input_layernorm
        self._mlp_norm: Module = block.post_attention_layernorm
        self._mlp: Module = block.mlp

    def attend(
        self, queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | None
    ) -> mx.array:
        mixed = mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=self._attention.scale, mask=mask
        )
        return self._output_projection(mixed.swapaxes(1, 2).flatten(2))

    def add_attention(self, x: mx.array, attention: mx.array) -> mx.array:
        return x + attention

    def mlp(self, h: mx.array) -> mx.array:
        return self._mlp(self._mlp_norm(h))

    def add_mlp(self, h: mx.array, mlp: mx.array) -> mx.array:
        return h + mlp
