"""Decoding several sequences in one step, in the best way that is exact for the model."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar

import mlx.core as mx

from mlx_cache.errors import InputError
from mlx_cache.layers.state import Cache
from mlx_cache.models.batching.lockstep import Lockstep
from mlx_cache.models.batching.one_pass import OnePass
from mlx_cache.models.batching.padding import PaddedCaches, detach_recurrent
from mlx_cache.models.batching.trial import DecodeTrial, Mechanism, decode_trial, shard_trial
from mlx_cache.models.identity.foreign_code import foreign_code
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel


class Batching(StrEnum):
    UNPADDED = "unpadded"  # the weights are read once, and each sequence keeps its own cache
    PADDED = "padded"  # mlx-lm's batch, in which every cache is as long as the longest
    SEPARATE = "separate"  # one pass through the model for each sequence


@dataclass(frozen=True)
class Verdict:
    batching: Batching  # the best way that is exact
    reason: str
    padding_refusal: str | None  # why the padded way is not exact, if it is not
    mechanism: Mechanism | None = field(default=None, repr=False)  # of the unpadded way
    prefills_together: bool = False  # a few tokens of several sequences can share one pass

    @property
    def allows_padding(self) -> bool:
        return self.padding_refusal is None

    def describe(self) -> str:
        padding = "Padding is exact too"
        if self.padding_refusal:
            padding = f"Padding is not allowed: {self.padding_refusal}"
        return f"{self.batching}: {self.reason}. {padding}."


class DecodeBatch(ABC):
    """Sequences that decode together. Each is known by a key of the caller's.

    It serves the model as it is now: after a change of weights, make a new one.
    """

    batching: ClassVar[Batching]

    def __init__(self, model: Any) -> None:
        self._model = model
        self._caches: dict[Hashable, Cache] = {}

    def __len__(self) -> int:
        return len(self._caches)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._caches

    def add(self, key: Hashable, cache: Cache) -> None:
        """Add a sequence with its stock cache objects, which may be empty."""
        if key in self:
            raise InputError(f"the batch already has the sequence {key!r}")
        self._caches[key] = cache

    def remove(self, key: Hashable) -> Cache:
        """Take a sequence out, and return its own stock cache objects."""
        return self._caches.pop(key)

    def cache_of(self, key: Hashable) -> Cache:
        """Return what ``remove`` would. From a padded batch it is a lazy copy."""
        return self._caches[key]

    def step(self, tokens: Mapping[Any, mx.array]) -> mx.array:
        """Feed each member its token, of shape (1,). Unless the batch is padded, some may sit out.
        The logits are lazy, in the mapping's order. If this raises, the caches are of no use."""
        is_enough = len(tokens) == len(self) or self.batching is not Batching.PADDED
        if not (tokens and is_enough and all(key in self for key in tokens)):
            raise InputError("a decode step takes one token for each sequence of the batch")
        return self._logits(tokens)[:, -1, :]

    @abstractmethod
    def _logits(self, tokens: Mapping[Any, mx.array]) -> mx.array: ...


class SeparateBatch(DecodeBatch):
    batching = Batching.SEPARATE

    def _logits(self, tokens: Mapping[Any, mx.array]) -> mx.array:
        rows: list[mx.array] = []
        for key, token in tokens.items():
            if rows:  # in order, so that the ranks of a distributed model agree on whose turn it is
                mx.async_eval(rows[-1])
            rows.append(self._model(token[None], cache=self._caches[key]))
        return mx.concatenate(rows)


class UnpaddedBatch(SeparateBatch):
    batching = Batching.UNPADDED

    def __init__(self, model: Any, mechanism: Mechanism) -> None:
        super().__init__(model)
        self._mechanism = mechanism
        self._together: OnePass | Lockstep | None = None  # a request that stays alone needs none
        self._batched: set[Hashable] = set()  # their recurrent states may be rows of one array

    def remove(self, key: Hashable) -> Cache:
        cache = super().remove(key)
        if self._together and key in self._batched:
            self._batched.remove(key)
            self._together.forget()
            mx.async_eval(detach_recurrent(cache))
        return cache

    def _logits(self, tokens: Mapping[Any, mx.array]) -> mx.array:
        if len(tokens) > 1:
            self._together = self._together or self._mechanism(self._model)
            self._batched.update(tokens)
            keys = [key for key in self._caches if key in tokens]
            inputs, caches = [tokens[key][None] for key in keys], [self._caches[k] for k in keys]
            if (logits := self._together(inputs, caches)) is not None:
                return _reordered(logits, keys, list(tokens))
        return super()._logits(tokens)


class PaddedBatch(DecodeBatch):
    """Sequences join and leave the merged caches only at the next step, all in one copy."""

    batching = Batching.PADDED

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._padded = PaddedCaches()
        self._rows: dict[Hashable, int] = {}  # each member's row of the merged caches

    def __len__(self) -> int:
        return super().__len__() + len(self._rows)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._rows or super().__contains__(key)

    def remove(self, key: Hashable) -> Cache:
        if key not in self._rows:
            return super().remove(key)
        cache = self._padded.extract(self._rows.pop(key))
        mx.async_eval([layer.state for layer in cache])  # until then it holds the whole batch
        if not self._rows:
            self._padded = PaddedCaches()
        return cache

    def cache_of(self, key: Hashable) -> Cache:
        if key not in self._rows:
            return super().cache_of(key)
        return self._padded.extract(self._rows[key])

    def _logits(self, tokens: Mapping[Any, mx.array]) -> mx.array:
        self._padded.keep(list(self._rows.values()))
        if self._caches:
            self._padded.extend(list(self._caches.values()))
        self._rows = {key: row for row, key in enumerate([*self._rows, *self._caches])}
        self._caches.clear()
        inputs = mx.concatenate([tokens[key] for key in self._rows])[:, None]
        logits = self._model(inputs, cache=self._padded.layers)
        return _reordered(logits, list(self._rows), list(tokens))


class MixedBatch:
    """A batch for each of two models that were loaded from one folder: mlx-lm's for text, and
    mlx-vlm's for prompts with pictures. Its methods are those of a ``DecodeBatch``."""

    def __init__(self, runner: MLXRunner, wanted: Batching | None) -> None:
        self._wanted = wanted
        self._batches = {runner.tracked: new_decode_batch(runner, wanted)}
        self._batch_of: dict[Hashable, DecodeBatch] = {}

    def add(self, key: Hashable, cache: Cache, runner: MLXRunner) -> None:
        if runner.tracked not in self._batches:
            self._batches[runner.tracked] = new_decode_batch(runner, self._wanted)
        self._batch_of[key] = self._batches[runner.tracked]
        self._batch_of[key].add(key, cache)

    def remove(self, key: Hashable) -> Cache:
        return self._batch_of.pop(key).remove(key)

    def cache_of(self, key: Hashable) -> Cache:
        return self._batch_of[key].cache_of(key)

    def step(self, tokens: Mapping[Any, mx.array]) -> mx.array:
        batches = [batch for batch in self._batches.values() if any(k in batch for k in tokens)]
        if len(batches) == 1:
            return batches[0].step(tokens)
        shares = [{key: token for key, token in tokens.items() if key in b} for b in batches]
        logits = [batch.step(share) for batch, share in zip(batches, shares, strict=True)]
        rows = [key for share in shares for key in share]
        return _reordered(mx.concatenate(logits), rows, list(tokens))


def _reordered(logits: mx.array, rows: list[Hashable], wanted: list[Hashable]) -> mx.array:
    return logits if rows == wanted else logits[mx.array([rows.index(key) for key in wanted])]


_verdicts: weakref.WeakKeyDictionary[TrackedModel, dict[tuple[Any, ...], Verdict]]
_verdicts = weakref.WeakKeyDictionary()


def batching_verdict(runner: MLXRunner) -> Verdict:
    """Say how the model may batch. The first call makes a trial of about fifteen tiny passes."""
    known, digest = _verdicts.get(runner.tracked, {}), runner.target.digest
    options = runner.options
    key = digest, options.max_kv_size, options.kv_bits is None, options.draft_model is None
    if not all(runner.ranks.gather(key in known)):
        known = {other: verdict for other, verdict in known.items() if other[0] == digest}
        known[key] = _judge(runner)
        _verdicts[runner.tracked] = known
    return known[key]


def new_decode_batch(runner: MLXRunner, wanted: Batching | None = None) -> DecodeBatch:
    """Make an empty batch of the wanted kind if that is exact, or else of the best that is."""
    model = runner.target.model
    if wanted == Batching.SEPARATE:
        return SeparateBatch(model)
    verdict = batching_verdict(runner)
    if wanted == Batching.PADDED and verdict.allows_padding:
        return PaddedBatch(model)
    if verdict.mechanism:
        return UnpaddedBatch(model, verdict.mechanism)
    return SeparateBatch(model)


def _trial_on_all_ranks(runner: MLXRunner, *, try_padding: bool) -> DecodeTrial:
    own = shard_trial(runner.target.model, runner.options.max_kv_size, try_padding=try_padding)
    mx.clear_cache()
    gathered = runner.ranks.gather([own.failure, own.mechanism is OnePass, own.padding_agrees])
    failures, kinds, agreements = zip(*gathered, strict=True)
    failure = next(filter(None, failures), None if len(set(kinds)) == 1 else "the ranks differ")
    return DecodeTrial(None if failure else own.mechanism, failure, all(agreements))


def _judge(runner: MLXRunner) -> Verdict:
    model, options = runner.target.model, runner.options
    is_quantized = options.kv_bits is not None
    refusal = "mlx-lm cannot pad a quantized cache" if is_quantized else runner.batch_refusal()
    if unknown := runner.target.layout.refusal:  # its state cannot be followed, so no trial is run
        trial = DecodeTrial(None, unknown)
    elif runner.ranks.size > 1:
        trial = _trial_on_all_ranks(runner, try_padding=not refusal)
    else:
        is_plain = options.draft_model is None and not is_quantized
        trial = decode_trial(
            model, options.max_kv_size, try_padding=not refusal, try_prefill=is_plain
        )
        mx.clear_cache()
    if trial.mechanism is None:
        reason = f"each sequence has a pass of its own, because {trial.failure}"
        refusal = refusal or (None if trial.padding_agrees else "the model failed the trial")
        return Verdict(Batching.SEPARATE, reason, refusal)
    if not refusal and not trial.padding_agrees:
        refusal = "mlx-lm's padded caches do not serve this model"
    # The trial is too short for a model that reads its lengths. The tests cover mlx-lm's own.
    if not refusal and trial.mechanism is not OnePass and (code := foreign_code(model)):
        refusal = f"the model reads its cache's length, and {code} is not mlx-lm's own code"
    reason = "the sequences share each read of the weights, and each keeps its own cache"
    return Verdict(Batching.UNPADDED, reason, refusal, trial.mechanism, trial.prefills_together)
