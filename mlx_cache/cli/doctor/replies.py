"""Replies that can be compared: each is forced to the same tokens, so no near-tie parts two."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

REPLY_TOKENS = 6
_NOISE_FACTOR = 4  # one other split is a small sample of what rounding can do
_ROUNDINGS = 8  # the gap allowed in roundings of the largest logit, if a split changes nothing
_LEAST_TOLERANCE = 1e-3


class Replies:
    """Give ``options`` to a generator. It then records the logits that follow each context."""

    def __init__(self, token: int) -> None:
        self.first_token_s = 0.0
        self._token = token
        self._steps: list[tuple[mx.array, mx.array]] = []

    @property
    def options(self) -> dict[str, Any]:
        return {
            "max_tokens": REPLY_TOKENS,
            "sampler": lambda logprobs: logprobs.argmax(-1) * 0 + self._token,
            "logits_processors": [self._record],
        }

    def read(self, start: Callable[..., Iterator[Any]]) -> "Replies":
        """Run a generator to its end, and time its first token."""
        started = time.perf_counter()
        for _ in start(**self.options):
            self.first_token_s = self.first_token_s or time.perf_counter() - started
        return self

    def logits(self, prompt: list[int]) -> mx.array:
        """Return one row of logits for each token of that prompt's reply."""
        after = {tuple(context.tolist()): logits for context, logits in self._steps}  # type: ignore[arg-type]
        contexts = [(*prompt, *[self._token] * count) for count in range(REPLY_TOKENS)]
        return mx.concatenate([after[context] for context in contexts]).astype(mx.float32)

    def _record(self, context: mx.array, logits: mx.array) -> mx.array:
        self._steps.append((context, logits))
        return logits


def difference(ours: mx.array, theirs: mx.array) -> float:
    """Return the largest gap between the log-probabilities, or NaN if either has a NaN."""
    ours, theirs = (each - mx.logsumexp(each, -1, keepdims=True) for each in (ours, theirs))
    gaps = mx.where(ours == theirs, 0, mx.abs(ours - theirs))  # some are minus infinity in both
    return float("nan") if mx.isnan(gaps).any() else float(gaps.max())


def tolerance(model: Any, logits: mx.array, noise: float) -> float:
    """Return the allowed gap. ``noise`` is mlx-lm's from itself under another split."""
    dtypes = {array.dtype for _, array in tree_flatten(model.parameters())}  # type: ignore[str-unpack, union-attr]
    epsilon = max(mx.finfo(each).eps for each in dtypes if mx.issubdtype(each, mx.floating))
    largest = float(mx.where(mx.isfinite(logits), mx.abs(logits), 0).max())
    return max(_LEAST_TOLERANCE, _ROUNDINGS * epsilon * largest, _NOISE_FACTOR * noise)
