"""The options of a request that bear on the cache."""

import inspect
import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self

from mlx_lm.generate import generate_step, speculative_generate_step

from mlx_cache import checks
from mlx_cache.errors import InputError
from mlx_cache.models.token_head import TokenHead
from mlx_cache.reuse.keys import Salt, salt_digits

_ORDINARY = inspect.signature(generate_step).parameters
_SPECULATIVE = inspect.signature(speculative_generate_step).parameters
_KEPT_TOKENS = 4  # the first ones, by mlx-lm's max_kv_size
_OURS = ("salt", "store", "drafts", "compiled", "compressor")
_ACCEPTED = {*_ORDINARY, *_SPECULATIVE, *_OURS} - {"prompt", "model"}
_CONFLICTS = [("compiled", "compressor"), ("compressor", "max_kv_size")] + [
    (ours, other)
    for ours in ("compiled", "compressor")
    for other in ("draft_model", "kv_bits", "prompt_cache", "input_embeddings")
]


@dataclass(frozen=True)
class Options:
    salt: Salt = None
    store: bool = True
    drafts: bool = True  # from the request's own text and from stored replies
    compiled: bool = False
    compressor: Any = None
    draft_model: Any = None
    token_head: TokenHead | None = None  # given as the draft model, but no part of the cache
    num_draft_tokens: int = _SPECULATIVE["num_draft_tokens"].default
    prefill_step_size: int = _ORDINARY["prefill_step_size"].default
    max_kv_size: int | None = None
    kv_bits: int | None = None
    kv_group_size: int = _ORDINARY["kv_group_size"].default
    quantized_kv_start: int = _ORDINARY["quantized_kv_start"].default
    # Quantize every sequence at one token, where mlx-lm does it for a long prompt. Its state then
    # depends on its tokens alone, so a reply can be stored and suspended.
    rounds_kv_start: bool = False

    @property
    def kv_start(self) -> int:
        """The cache is quantized after the first pass that reaches this position."""
        start, step = self.quantized_kv_start, self.prefill_step_size
        return max(1, -(-start // step)) * step if self.rounds_kv_start else start

    @property
    def of_state(self) -> str:
        """A text of the options that change the state, or the passes that make it."""
        quantization = self.kv_bits, self.kv_group_size, self.quantized_kv_start
        return repr([self.prefill_step_size, self.max_kv_size, *quantization])

    @classmethod
    def split(cls, given: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Split a caller's options into ours, with mlx-lm's defaults, and mlx-lm's keywords."""
        if unknown := given.keys() - _ACCEPTED:
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        given = checks.plain_integers(given)
        limit = given.get("max_tokens")  # mlx-lm only compares with it, so it would never stop
        if limit not in (None, math.inf) and not (isinstance(limit, Real) and limit % 1 == 0):
            raise InputError(f"max_tokens must be an integer, not {limit!r}")
        if not getattr(given.get("compressor"), "enabled", True):
            given = given | {"compressor": None}
        in_use = {name for name, value in given.items() if value is not None and value is not False}
        for ours, other in _CONFLICTS:
            if {ours, other} <= in_use:
                raise InputError(f"{ours} cannot be combined with {other}")
        known = {f.name: given[f.name] for f in fields(cls) if f.name in given}
        if isinstance(given.get("draft_model"), TokenHead):
            known["token_head"] = known.pop("draft_model")
            given = given | {"draft_model": None}
        elif "draft_model" in in_use:
            known.setdefault("prefill_step_size", _SPECULATIVE["prefill_step_size"].default)
            known.pop("max_kv_size", None)  # as mlx-lm does
        return cls(**known), {k: v for k, v in given.items() if k not in _OURS}

    def __post_init__(self) -> None:
        salt_digits(self.salt)
        checks.whole("prefill_step_size", self.prefill_step_size)
        if self.max_kv_size is not None:
            checks.whole("max_kv_size", self.max_kv_size)
        if self.kv_bits is not None or self.kv_group_size is not None:
            checks.whole("kv_group_size", self.kv_group_size)
        if self.kv_bits is not None:
            checks.whole("kv_bits", self.kv_bits)
            checks.whole("quantized_kv_start", self.quantized_kv_start, minimum=0)
        if self.draft_model is not None or self.token_head is not None:
            checks.whole("num_draft_tokens", self.num_draft_tokens, minimum=0)
        checks.boolean("store", self.store)
        checks.boolean("drafts", self.drafts)
        checks.boolean("compiled", self.compiled)
        if self.compiled and self.max_kv_size is not None and self.max_kv_size <= _KEPT_TOKENS:
            raise InputError(
                f"max_kv_size must be more than the {_KEPT_TOKENS} tokens that it keeps"
            )
