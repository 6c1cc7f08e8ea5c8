"""One reply's drafts, from choosing them to rolling the cache back.

Whoever samples goes on one token at a time, exactly as without drafts. If the token that it drew
is the next of the draft, its logits are there already. Otherwise the cache is rolled back.
"""

import copy
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from mlx_cache.engine.drafts.draft_model import CostlyDrafter, HeadDrafter, ModelDrafter
from mlx_cache.engine.drafts.drafter import MAX_DRAFT_TOKENS, Drafter
from mlx_cache.engine.drafts.following import FollowingDrafter
from mlx_cache.engine.drafts.lookup import LookupDrafter
from mlx_cache.engine.drafts.policy import Drafts, PassCosts, best_draft_size
from mlx_cache.engine.drafts.trial import draft_verdict
from mlx_cache.layers.state import Cache
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.verifying import VerifyingPass
from mlx_cache.reuse.request import CachedRequest

MAX_STORED_TOKENS = 1 << 14  # of a stored reply


class Speculation:
    """Gives the logits for each token of one reply, from a draft's pass where it can.

    If it ``holds`` the token, ``take`` them. Otherwise ``settle``, and then ``choose`` and
    ``verify`` a draft, or ``step``. Unless it ``is_ahead`` or ``is_promising``, step at once.
    """

    def __init__(
        self,
        request: CachedRequest[MLXRunner],
        runner: MLXRunner,
        cache: Cache,
        max_tokens: int,
        *,
        looks_up: bool,
        max_model_tokens: int,
        is_repeatable: bool,
        prediction: Drafter | None = None,
    ) -> None:
        """``max_tokens`` is how long the request's reply may get. ``max_model_tokens`` is the most
        that a draft model drafts at a time. ``is_repeatable`` says that a stored reply to the same
        prompt is likely to be drawn again."""
        self.verdict = draft_verdict(runner)
        self._request, self._runner, self._cache = request, runner, cache
        self._end = min(len(request.tokens) + max_tokens, self.verdict.max_position)
        self._looks_up, self._prediction = looks_up, prediction
        self._is_repeatable = is_repeatable
        self._end_tokens = _end_tokens(request.runner)
        self._model: CostlyDrafter | None = None
        self._max_model_tokens = max_model_tokens
        if runner.draft:
            num_layers = runner.target.layout.config.num_layers
            self._model = ModelDrafter(runner.draft.model, cache, num_layers)
        elif runner.options.token_head is not None and not self.verdict.refusal:
            self._model = head = HeadDrafter(runner.options.token_head, runner.target.model)
            self._runner = copy.copy(runner)
            self._runner.target = replace(runner.target, model=head.reporting_model)
        self._num_heard = 0  # the tokens of the reply that the drafters know
        self._pass: VerifyingPass | None = None
        self._num_kept = 0  # of that pass's tokens

    @property
    def is_ahead(self) -> bool:
        """Whether the latest logits came from a verifying pass."""
        return self._pass is not None

    @property
    def has_backlog(self) -> bool:
        """Whether reading the cache would first take a pass of the draft model."""
        return bool(self._model and self._model.backlog)

    def is_promising(self, least_rate: float = 1.0) -> bool:
        """Tell whether to wait for the token that was drawn last, since a draft may follow it.
        ``least_rate`` is the tokens that a draft must give for the cost of a decode step."""
        # Nothing is done for drafts until the first token is out.
        if self.verdict.refusal or not self._request.reply:
            return False
        self._hear(self._request.reply)
        if self._num_model_tokens(MAX_DRAFT_TOKENS, least_rate):
            return True
        return self._drafts.is_promising(least_rate)

    def holds(self, token: int) -> bool:
        """Tell whether the pass has been fed this token next."""
        return self._pass is not None and token in self._pass.tokens[self._num_kept :][:1]

    def take(self) -> mx.array:
        """Keep the next token of the draft, and return its logits, of shape (1, vocabulary)."""
        self._request.count_drafted_token()
        self.verdict.num_kept_tokens += 1
        return self._next_logits()

    def settle(self) -> None:
        """Roll the cache back to the tokens that were kept."""
        if self._pass:
            self._pass.rewind(self._cache, self._num_kept)
            del self._pass.logits  # the pass may live on, to compute a checkpoint
            self._pass = None
            self._request.on_draft_pass(None)

    def settled_copy(self) -> Cache:
        """Return the cache as ``settle`` would leave it. Ranks read a cache at different times, so
        reading must not end the pass."""
        if self._model:
            self._model.catch_up()
        if self._pass is None:
            return self._cache
        self._pass.rewind(cache := copy.deepcopy(list(self._cache)), self._num_kept)
        return cache

    def choose(self, token: int, max_tokens: int, least_rate: float = 1.0) -> list[int]:
        """Return the draft to follow the token that was drawn last. The cache must be settled."""
        request, kv_start = self._request, self._runner.schedule.quantize_from
        if self.verdict.refusal or not request.reply or token in self._end_tokens:
            return []
        self._hear(request.reply, token)
        end = self._end
        if kv_start is not None and request.position < kv_start:
            end = min(end, kv_start - 1)  # later tokens see quantized rows
        max_tokens = min(max_tokens, end - request.position - 1)
        draft = self._drafts.choose(max_tokens, least_rate)
        num_tokens = self._num_model_tokens(max_tokens, least_rate)
        if self._model and num_tokens > len(draft):
            draft = self._model.propose(num_tokens).tokens
        vocab_size = self._runner.vocab_size or 0
        return list(itertools.takewhile(lambda each: 0 <= each < vocab_size, draft))

    def verify(self, token: int, draft: list[int]) -> mx.array:
        """Feed the token with its draft, and return the token's logits."""
        if self._model:
            self._model.catch_up()
        self._pass = VerifyingPass(self._runner, self._cache, [token, *draft])
        self._num_kept = 0
        return self._next_logits()

    def step(self, token: mx.array) -> mx.array:
        """Feed a token of shape (1,) with no draft, and return its logits."""
        model, layers = self._runner.target.model, self._runner.target_layers(self._cache)
        logits: mx.array = model(token[None], cache=layers)[0]
        self.on_shared_step(token)
        if self._model:  # the state before an end token can be recalled only if both are level
            self._model.catch_up()
        return logits

    def on_shared_step(self, token: mx.array) -> None:
        """Take note that the model has been fed this token in a batch."""
        if self._model:
            self._model.on_step(token)
            if self._runner.options.kv_bits is not None:  # both are quantized at the same token
                self._model.catch_up()

    @functools.cached_property
    def _drafts(self) -> Drafts:
        request, drafters = self._request, list(filter(None, [self._prediction]))
        if self._looks_up:
            stored = request.stored_sequel(min(self._end - request.position, MAX_STORED_TOKENS))
            if len(stored):
                expected = [*request.reply, *stored.tolist()]
                drafters.append(FollowingDrafter(expected, is_likely=self._is_repeatable))
            drafters.append(LookupDrafter(request.tokens))
        return Drafts(drafters, self.verdict.costs, self._end_tokens)

    def _hear(self, reply: Sequence[int], *drawn: int) -> None:
        drafts = self._drafts
        drafts.costs = self.verdict.costs
        for token in (*reply[self._num_heard :], *drawn):
            drafts.extend(token)
            if self._model:
                self._model.extend(token)
            self._num_heard += 1

    def _num_model_tokens(self, max_tokens: int, least_rate: float) -> int:
        if self._model is None:
            return 0
        # The draft model also follows each plain step, so that is the cost to beat.
        drafting = self.verdict.drafting_cost
        points = ((w, cost + (w - 1) * drafting) for w, cost in self.verdict.costs.points)
        chances = [self._model.chance] * min(max_tokens, self._max_model_tokens)
        least_rate /= 1 + drafting
        return best_draft_size(chances, PassCosts(tuple(points)), least_rate).num_tokens

    def _next_logits(self) -> mx.array:
        assert self._pass is not None
        if self._model:
            self._model.on_verified(self._num_kept)
        self._num_kept += 1
        self._request.on_draft_pass(functools.partial(self._pass.checkpoint, self._num_kept))
        return self._pass.logits[self._num_kept - 1 : self._num_kept]


def _end_tokens(runner: MLXRunner) -> set[int]:
    """List the tokens that end a reply. One of transformers' tokenizers gives a single id."""
    found = getattr(runner.tokenizer, "eos_token_ids", None)
    return {found} if isinstance(found, int) else set(found or ())
