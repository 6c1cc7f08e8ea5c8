"""Choosing one sequence's tokens, whatever else shares its batch."""

import copy
import functools
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from numpy.typing import NDArray

from mlx_cache.engine.grammar import Grammar, GrammarError, Matcher
from mlx_cache.errors import InputError

_LEAST_TEMPERATURE = 1e-4  # dividing by less would overflow float16, and is as good as greedy
_BAN_BIAS = -1e4  # it drowns a logit in bfloat16, and soon overflows float16


class SamplingError(InputError):
    def __init__(self, name: str, why: str) -> None:
        super().__init__(f"{name} {why}")
        self.name = name


class TokenLimit(Protocol):
    """A rule for one reply's tokens, which gives way where it contradicts the grammar."""

    is_active: bool  # once it is not, it allows every token for good

    def allowed(self, reply: list[int], width: int) -> NDArray[np.bool_] | None:
        """Say which of ``width`` tokens may follow the reply, or return None if all may."""


@dataclass(frozen=True)
class Sampling:
    """The parameters of mlx-lm's samplers and logits processors."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 0.0
    repetition_context_size: int = 20
    presence_penalty: float = 0.0
    presence_context_size: int = 20
    frequency_penalty: float = 0.0
    frequency_context_size: int = 20
    seed: int | None = None
    drafts: bool = True  # from the request's own text and from stored replies
    num_draft_tokens: int = 3  # the most that a draft model drafts at a time
    top_logprobs: int | None = None  # None for no log-probability at all
    grammar: Grammar | None = None  # which the reply must follow
    limit: TokenLimit | None = None  # it has state, so no two replies may share it
    # A caller's own, as mlx-lm's batch takes them. The sampler draws for all its rows at once.
    sampler: Callable[[mx.array], mx.array] | None = None
    logits_processors: Sequence[Callable[[mx.array, mx.array], mx.array]] = ()

    def check(self, vocab_size: int | None) -> None:
        """Refuse a parameter that would fail inside a batch, with every request of that batch."""
        size = vocab_size or 1 << 31
        if not all(-size <= token < size for token in self.logit_bias):
            raise SamplingError("logit_bias", f"takes token ids from 0 to {size - 1}")
        num_banned = sum(bias <= _BAN_BIAS for bias in self.logit_bias.values())
        if num_banned >= size and self.grammar is None:  # a grammar outranks a ban
            raise SamplingError("logit_bias", "bans every token")
        if self.temperature and self.top_k >= size:
            raise SamplingError("top_k", f"must be less than the model's {size} tokens")
        if self.temperature and self.xtc_probability and self.xtc_threshold > 0.5:
            raise SamplingError("xtc_threshold", "must be at most 0.5")

    @property
    def penalty_tokens(self) -> int | None:
        """How many of the latest tokens the penalties look at, or None for all of them."""
        pairs = (
            (self.repetition_penalty, self.repetition_context_size),
            (self.presence_penalty, self.presence_context_size),
            (self.frequency_penalty, self.frequency_context_size),
        )
        sizes = [size for penalty, size in pairs if penalty]
        return None if 0 in sizes or self.logits_processors else max(sizes, default=1)


class Sampler:
    """Draws one sequence's tokens from a random state of its own. So a seed gives the draws that
    it gives in mlx-lm when nothing else runs. Make and call it on the model's thread."""

    def __init__(self, sampling: Sampling, spared_tokens: Collection[int]) -> None:
        """XTC never removes the ``spared_tokens``."""
        self.is_greedy = sampling.temperature < _LEAST_TEMPERATURE
        processors = make_logits_processors(
            dict(sampling.logit_bias),
            *(sampling.repetition_penalty, sampling.repetition_context_size),
            *(sampling.presence_penalty, sampling.presence_context_size),
            *(sampling.frequency_penalty, sampling.frequency_context_size),
        )
        self.processors: list[Any] = [
            functools.partial(_without_overflow, each) for each in processors
        ]
        self.processors += sampling.logits_processors
        self._draw = make_sampler(
            sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            xtc_probability=sampling.xtc_probability,
            xtc_threshold=sampling.xtc_threshold,
            xtc_special_tokens=list(spared_tokens),
        )
        self._key = mx.random.key(secrets.randbits(64) if sampling.seed is None else sampling.seed)
        self._penalty_tokens = sampling.penalty_tokens
        self._context = mx.array([], mx.int32)
        self._matcher = Matcher(sampling.grammar) if sampling.grammar else None
        self._limit = sampling.limit
        self.failure: GrammarError | None = None  # once set, no token that is drawn may be used

    @property
    def is_constrained(self) -> bool:
        """Tell whether the next token depends on ``masked``, which needs the reply so far."""
        return self._matcher is not None or (self._limit is not None and self._limit.is_active)

    def __call__(self, logprobs: mx.array) -> mx.array:
        if self.is_greedy:
            return mx.argmax(logprobs, axis=-1)
        # mlx-lm's samplers draw from the thread's state. Writing to it evaluates nothing.
        state: Any = mx.random.state
        state[0][:] = self._key
        token: mx.array = self._draw(logprobs)
        self._key = copy.copy(state[0])
        return token

    def begin(self, earlier: mx.array) -> None:
        """Give the penalties the tokens before the next one that the model is fed."""
        self._context = earlier

    def processed(self, fed: mx.array, logits: mx.array) -> mx.array:
        """Apply biases and penalties to the logits, (1, vocabulary), that followed that token."""
        context = mx.concatenate([self._context, fed.astype(mx.int32)])
        self._context = context[-(self._penalty_tokens or 0) :]
        for processor in self.processors:
            logits = processor(self._context, logits)
        return logits

    def masked(self, reply: list[int], logits: mx.array) -> mx.array:
        """Remove from the logits what the grammar or the limit forbids after this reply. A failure
        raises nothing, since that would fail the whole batch."""
        if self.failure:
            return logits
        width = logits.shape[-1]
        try:
            allowed: Any = self._matcher.allowed(reply, width) if self._matcher else None
        except GrammarError as error:
            self.failure = error
            return logits
        if self._limit and self._limit.is_active:
            limited = self._limit.allowed(reply, width)
            if limited is not None:
                limited = limited if allowed is None else limited & allowed
                allowed = limited if limited.any() else allowed
        if allowed is None:
            return logits
        # The grammar outranks a bias that has banned all that it allows.
        finite = mx.maximum(logits, mx.finfo(logits.dtype).min)
        return mx.where(mx.array(allowed), finite, -mx.inf)

    @property
    def state(self) -> list[mx.array]:
        """The arrays to evaluate with each token, so that no graph grows with the reply."""
        return [self._key, self._context]


def _without_overflow(processor: Any, tokens: mx.array, logits: mx.array) -> mx.array:
    """Apply a bias or a penalty. One logit at infinity would make every log-probability NaN."""
    changed = processor(tokens, logits)
    return mx.where(mx.isnan(changed), logits, mx.minimum(changed, mx.finfo(changed.dtype).max))
