"""RoBERTa's masked-LM head as a stand-in denoiser: real weights, never trained for diffusion."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from mlx_cache.models.loading.models import naming_failures

NAME = "FacebookAI/roberta-base"


class _Weights:
    """The tensors under one prefix of a transformers checkpoint, applied by name."""

    def __init__(self, tensors: Mapping[str, mx.array], prefix: str, config: Mapping[str, Any]):
        self._tensors, self._prefix, self._config = tensors, prefix, config

    def _get(self, name: str) -> mx.array:
        return self._tensors[self._prefix + name]

    def _linear(self, name: str, x: mx.array) -> mx.array:
        return mx.addmm(self._get(f"{name}.bias"), x, self._get(f"{name}.weight").T)

    def _norm(self, name: str, x: mx.array) -> mx.array:
        weight, bias = self._get(f"{name}.weight"), self._get(f"{name}.bias")
        return mx.fast.layer_norm(x, weight, bias, self._config["layer_norm_eps"])


class _Layer(_Weights):
    def project(self, x: mx.array, positions: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        return self._heads("query", x), self._heads("key", x), self.values(x)

    def values(self, x: mx.array) -> mx.array:
        return self._heads("value", x)

    def attend(
        self, queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | None
    ) -> mx.array:
        scale = queries.shape[-1] ** -0.5
        mixed = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)
        return self._linear("attention.output.dense", mixed.swapaxes(1, 2).flatten(2))

    def add_attention(self, x: mx.array, attention: mx.array) -> mx.array:
        return self._norm("attention.output.LayerNorm", x + attention)

    def mlp(self, h: mx.array) -> mx.array:
        return self._linear("output.dense", nn.gelu(self._linear("intermediate.dense", h)))

    def add_mlp(self, h: mx.array, mlp: mx.array) -> mx.array:
        return self._norm("output.LayerNorm", h + mlp)

    def _heads(self, name: str, x: mx.array) -> mx.array:
        projected = self._linear(f"attention.self.{name}", x)
        return mx.unflatten(projected, -1, (self._config["num_attention_heads"], -1)).swapaxes(1, 2)


class Roberta(_Weights):
    """An implementation of ``RobertaForMaskedLM`` that is its own ``ModelAdapter``."""

    block_causal = False

    def __init__(self, tensors: Mapping[str, mx.array], config: Mapping[str, Any], mask_id: int):
        super().__init__(tensors, "", config)
        self.mask_id = mask_id
        self.vocab_size: int = config["vocab_size"]
        self.layers = [
            _Layer(tensors, f"roberta.encoder.layer.{index}.", config)
            for index in range(config["num_hidden_layers"])
        ]

    def embed(self, tokens: mx.array, positions: mx.array) -> mx.array:
        x = self._table("word")[tokens] + self._table("token_type")[0]
        x += self._table("position")[positions + self._config["pad_token_id"] + 1]
        return self._norm("roberta.embeddings.LayerNorm", x)

    def head(self, hidden: mx.array) -> mx.array:
        hidden = self._norm("lm_head.layer_norm", nn.gelu(self._linear("lm_head.dense", hidden)))
        return mx.addmm(self._get("lm_head.bias"), hidden, self._table("word").T)

    def _table(self, name: str) -> mx.array:
        return self._get(f"roberta.embeddings.{name}_embeddings.weight")


def load_roberta() -> tuple[Roberta, Any]:
    """Load the model and its tokenizer, from the Hugging Face Hub (500 MB) or its cache."""
    with naming_failures(NAME):
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        config = json.loads(Path(hf_hub_download(NAME, "config.json")).read_text())
        tensors = cast(dict[str, mx.array], mx.load(hf_hub_download(NAME, "model.safetensors")))
    mx.eval(tensors)
    return Roberta(tensors, config, tokenizer.mask_token_id), tokenizer
