"""The adapter for mlx-lm's Llama and Qwen2 blocks, run with full attention: LLaDA and Dream."""

from typing import Any

import mlx.core as mx

from mlx_cache.diffusion.prenorm import Module, PreNormLayer


class LlamaAdapter:
    """Adapts ``network``, which holds the weights and by itself would attend causally."""

    block_causal = False

    def __init__(self, network: Any, mask_id: int, shifts_logits: bool = False) -> None:
        self.network, self.mask_id, self.shifts_logits = network, mask_id, shifts_logits
        self.vocab_size: int = network.args.vocab_size
        self.layers = [_Layer(block) for block in network.layers]

    def embed(self, tokens: mx.array, positions: mx.array) -> mx.array:
        embed: Module = self.network.model.embed_tokens
        return embed(tokens)

    def head(self, hidden: mx.array) -> mx.array:
        body, tied = self.network.model, self.network.args.tie_word_embeddings
        unembed: Module = body.embed_tokens.as_linear if tied else self.network.lm_head
        return unembed(body.norm(hidden))


class _Layer(PreNormLayer):
    def __init__(self, block: Any) -> None:
        attention = block.self_attn
        # Looked up at each call, as the other projections are: quantizing replaces them.
        super().__init__(block, attention, lambda x: attention.o_proj(x))

    def project(self, x: mx.array, positions: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        attention, x = self._attention, self._attention_norm(x)
        queries = self._rotate(attention.q_proj(x), attention.n_heads, positions)
        keys = self._rotate(attention.k_proj(x), attention.n_kv_heads, positions)
        return queries, keys, self._values(x)

    def values(self, x: mx.array) -> mx.array:
        return self._values(self._attention_norm(x))

    def _values(self, normed: mx.array) -> mx.array:
        values = self._attention.v_proj(normed)
        return mx.unflatten(values, -1, (self._attention.n_kv_heads, -1)).swapaxes(1, 2)

    def _rotate(self, x: mx.array, num_heads: int, positions: mx.array) -> mx.array:
        """Apply RoPE with each row of ``(B, N, H·D)`` as a sequence, so each has its offset."""
        rows = x.reshape(positions.size, num_heads, 1, -1)
        rotated: mx.array = self._attention.rope(rows, offset=positions.flatten())
        return rotated.reshape(*positions.shape, num_heads, -1).swapaxes(1, 2)
