"""Drafts under mlx-lm's own generating loop, which sees only a model that is sometimes quick."""

import mlx.core as mx

from mlx_cache.engine.drafts.drafter import MAX_DRAFT_TOKENS
from mlx_cache.engine.drafts.speculation import Speculation
from mlx_cache.layers.state import Cache
from mlx_cache.models.runner import MLXRunner

# Until this many drafted tokens have been kept, timing the passes would cost more than it gains.
_TOKENS_BEFORE_MEASURING = 256


class DraftingModel:
    """A stand-in for the model, which is called with one token at a time."""

    def __init__(self, runner: MLXRunner, speculation: Speculation) -> None:
        self._runner, self._speculation = runner, speculation

    def __call__(self, tokens: mx.array, cache: Cache) -> mx.array:
        speculation = self._speculation
        if speculation.is_ahead or speculation.is_promising():
            token = int(tokens.item())  # type: ignore[arg-type]
            if speculation.holds(token):
                return speculation.take()[None]
            speculation.settle()
            if draft := self._choose(token):
                return speculation.verify(token, draft)[None]
        return speculation.step(tokens[0])[None]

    def _choose(self, token: int) -> list[int]:
        verdict = self._speculation.verdict
        if verdict.num_kept_tokens >= _TOKENS_BEFORE_MEASURING:
            verdict.measure(self._runner)
        if draft := self._speculation.choose(token, MAX_DRAFT_TOKENS):
            verdict.try_out(self._runner)
        return [] if verdict.refusal else draft
