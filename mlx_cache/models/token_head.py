"""The Qwen3.5 family's multi-token head, in the folder that mlx-vlm splits off a model.

The head is one attention layer. From the target's last hidden state at a position and the token
that was drawn there, it guesses the token after that. It borrows the target's embeddings and
output layer. Its own rows belong to one reply, and never enter the prompt cache.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import BaseModelArgs, create_attention_mask
from mlx_lm.models.cache import KVCache
from mlx_lm.models.qwen3_5 import DecoderLayer, TextModelArgs
from mlx_lm.utils import load_config, load_model

from mlx_cache.models.loading.models import LoadError, cast_lazily, naming_failures
from mlx_cache.models.segments import ModulePath, hooked

_TARGET_TYPES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
_SHARED_SIZES = ("hidden_size", "vocab_size", "num_hidden_layers", "num_experts")
_MAX_WAITING_TOKENS = 64  # each keeps its pass's hidden states alive


@dataclass
class _HeadConfig(BaseModelArgs):
    text_config: dict[str, Any]  # a copy of the target's


class TokenHead(nn.Module):
    """This module holds the head's own weights, under the names that mlx-vlm gives them."""

    def __init__(self, config: _HeadConfig) -> None:
        super().__init__()
        self.args = args = TextModelArgs.from_dict(config.text_config)
        self.pre_fc_norm_embedding = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)
        self.fc = nn.Linear(2 * args.hidden_size, args.hidden_size, bias=False)
        self.layers = [
            DecoderLayer(replace(args, full_attention_interval=1), layer_idx=0)
            for _ in range(config.text_config.get("mtp_num_hidden_layers", 1))
        ]
        self.norm = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)

    @property
    def nbytes_per_token(self) -> int:
        """Return the bytes of the rows that a reply's ``HeadState`` adds with each token."""
        num_values = 2 * len(self.layers) * self.args.num_key_value_heads * self.args.head_dim
        return int(num_values * self.norm.weight.itemsize)

    def __call__(self, hidden: mx.array, embeddings: mx.array, cache: list[Any]) -> mx.array:
        """Return the hidden states one position on. All have the shape (1, tokens, width)."""
        both = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)]
        hidden = self.fc(mx.concatenate(both, axis=-1))
        mask = create_attention_mask(hidden, cache[0])
        for layer, rows in zip(self.layers, cache, strict=True):
            hidden = layer(hidden, mask=mask, cache=rows)
        normed: mx.array = self.norm(hidden)
        return normed


class HeadState:
    """This holds what the head knows of one reply. Nothing here waits for the device.

    It may begin anywhere, such as at the prompt's last token after a hit of the cache, since
    attention sees only relative positions. From there on it must be given every token, in order.
    """

    def __init__(self, head: TokenHead, target: Any) -> None:
        text_model = _text_model(target)
        self._head, self._embed = head, text_model.model.embed_tokens
        self._unembed = text_model.get("lm_head", self._embed.as_linear)
        self._cache = [KVCache() for _ in head.layers]
        self._waiting: list[tuple[mx.array, mx.array]] = []
        self._last_hidden: mx.array | None = None  # the head's own, which gives its first guess

    def extend(self, hidden: mx.array, tokens: mx.array) -> None:
        """Add tokens that were kept. ``hidden`` has the shape (tokens, width), and ``hidden[i]`` is
        the target's state whose logits gave ``tokens[i]``."""
        self._waiting.append((hidden, tokens))
        if sum(len(each) for _, each in self._waiting) >= _MAX_WAITING_TOKENS:
            self._catch_up()

    def propose(self, num_tokens: int) -> tuple[mx.array, mx.array]:
        """Return the head's likeliest next tokens and its probability for each, both unevaluated.
        They are empty before the first ``extend``. The guesses leave no trace in the state."""
        self._catch_up()
        hidden = self._last_hidden
        if hidden is None or num_tokens < 1:
            return mx.array([], mx.uint32), mx.array([], mx.float32)
        tokens: list[mx.array] = []
        chances = []
        for _ in range(num_tokens):
            if tokens:
                hidden = self._head(hidden, self._embed(tokens[-1][None]), self._cache)
            logits = self._unembed(hidden)[0].astype(mx.float32)
            tokens.append(logits.argmax(axis=-1))
            chances.append(mx.softmax(logits, axis=-1).max(axis=-1))
        for rows in self._cache:
            rows.trim(num_tokens - 1)
        return mx.concatenate(tokens), mx.concatenate(chances)

    def _catch_up(self) -> None:
        """Run the head on the waiting tokens, in one pass."""
        if self._waiting:
            hidden, tokens = (
                mx.concatenate(list(each)) for each in zip(*self._waiting, strict=True)
            )
            self._waiting = []
            output = self._head(hidden[None], self._embed(tokens[None]), self._cache)
            self._last_hidden = output[:, -1:]
            mx.async_eval(self._last_hidden)


def is_token_head(config: Mapping[str, Any]) -> bool:
    """Say whether a folder's config.json describes such a head, and not a whole model."""
    return config.get("model_type") == "qwen3_5_mtp"


def load_token_head(folder: Path, target: Any, dtype: str = "auto") -> TokenHead:
    """Return the head for that model of mlx-lm's. No weight is read until it is evaluated."""
    with naming_failures(folder):
        if not is_token_head(load_config(folder)):
            raise LoadError(folder, "it is not a multi-token head of the Qwen3.5 family")
        head: TokenHead
        head, _ = load_model(
            folder, lazy=True, get_model_classes=lambda config: (TokenHead, _HeadConfig)
        )
    if misfit := _misfit(head, target):
        raise LoadError(folder, f"this multi-token head does not fit the model: {misfit}")
    cast_lazily(head, dtype)
    return head


def reporting_hidden_states(target: Any, report: Callable[[mx.array], object]) -> Any:
    """Return a shallow copy of the model that, in each pass, hands ``report`` the states from which
    the logits are made. They have the shape (batch, tokens, width), and are unevaluated."""

    def hook(path: ModulePath, norm: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        report(hidden := norm(*args, **kwargs))
        return hidden

    outer = () if _text_model(target) is target else ("language_model",)
    return hooked(target, [(*outer, "model", "norm")], hook)


def _text_model(target: Any) -> Any:
    return getattr(target, "language_model", target)


def _misfit(head: TokenHead, target: Any) -> str | None:
    if (model_type := getattr(target, "model_type", None)) not in _TARGET_TYPES:
        return f"it is for the Qwen3.5 family, and the model's type is {model_type}"
    text_model = _text_model(target)
    if getattr(text_model, "sharding_group", None) is not None:
        return "the model's output layer is split between several machines"
    for name in _SHARED_SIZES:
        if (ours := getattr(head.args, name)) != (theirs := getattr(text_model.args, name)):
            return f"it was made for a {name} of {ours}, and the model's is {theirs}"
    return None
