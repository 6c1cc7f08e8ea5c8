"""One request's way through the cache. Every frontend drives this class, in this order:

``restore``, then ``prefill`` (or ``on_prefill``, if the frontend's own loop runs the model), then
``before_step`` and ``on_token`` for each token of the reply, and ``finish``. ``salvage`` takes the
place of ``finish`` if the request ends early.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from mlx_cache.engine.captures import Captures
from mlx_cache.engine.keys import PromptKeys, Salt
from mlx_cache.engine.manager import StoreManager
from mlx_cache.engine.plan import REWRITE_TOKENS, UNBOUNDED, Plan, Stage, plan_request
from mlx_cache.engine.reuse import Explanation, Reuse, reasons_for
from mlx_cache.engine.runner import Cache, ModelRunner
from mlx_cache.engine.tokens import Tokens, label
from mlx_cache.errors import CacheError
from mlx_cache.store import Cause, Chain, Commit, Query, Reason, Restored
from mlx_cache.tiers.entry import common_prefix

logger = logging.getLogger("mlx_cache")
Runner = TypeVar("Runner", bound=ModelRunner)

_CONTEXT_TOKENS = 24
_FIRST_STEP_TOKENS = 2  # mlx-lm has fed this many more by the time it yields the first token


class CachedRequest(Generic[Runner]):
    """Nothing is committed before the first token is out: until then, state is only captured."""

    def __init__(
        self,
        manager: StoreManager,
        runner: Runner,
        tokens: Tokens,
        *,
        salt: Salt = None,
        store: bool = True,
        has_images: bool = False,
        sees_prefill: bool = True,
    ) -> None:
        """``sees_prefill`` is False if the caller prefills on its own, and reports no steps."""
        self.runner, self.tokens, self.stores = runner, tokens, store
        self.inputs = tokens  # what the model is fed; differs where tokens stand for pictures
        self.embeddings: Any = None  # if set, those of the prompt's last tokens
        self.keys = PromptKeys(
            runner,
            tokens,
            salt,
            manager.block_size,
            has_images=has_images,
            sees_prefill=sees_prefill,
        )
        self.cache: Cache = None
        # How to get the sequence's cache now. A batch replaces this, as it merges the caches.
        self.read_cache: Callable[[], Cache] | None = None
        self.position = 0  # how many tokens the cache holds
        self.reuse = Reuse(len(tokens))
        self.reasons: list[Reason] = []
        self.refusal: Reason | None = None  # why this request stores nothing
        self._manager, self._store = manager, manager.store
        self._captures = Captures(runner)
        self._reply: list[int] = []
        self._prefilled = self._committed = 0  # positions
        self._sealed: list[Commit] = []  # earlier stages, waiting for the first token
        self._is_counted = self._is_hidden = False
        self.bypass_if(runner.refusal(len(tokens)))

    # Restoring

    def bypass_if(self, why: str | None) -> None:
        """Given a cause, the request will neither read nor store."""
        if why is not None:
            self.refusal = Cause.BYPASSED.of(why)

    @property
    def is_bypassed(self) -> bool:
        return self.refusal is not None and self.refusal.cause is Cause.BYPASSED

    def restore(self) -> None:
        """Make ``cache`` hold the longest usable prefix, and count the request."""
        runner, length = self.runner, len(self.tokens)
        if self.refusal:
            self.cache = runner.restore(Restored.nothing(), self.keys.stages[0])
            self.report(self.refusal)
            return
        takes = self.stores and runner.keeps_residents
        stage, restored = self.keys.deepest(
            lambda stage, query: self._store.restore(
                query, runner.row_specs(stage), runner.spare_tokens, take_resident=takes
            )
        )
        self.cache = runner.restore(restored, stage)
        self.position = self._prefilled = self._committed = restored.match.cached_tokens
        if restored.fault and restored.fault.cause is Cause.REFUSED:
            self.refusal = restored.fault  # or our blocks would replace the other model's
        if self._will_store and restored.checkpoint and restored.tier != "memory":
            self._captures.take(self.position, self.cache)  # to copy it into memory later
        if self.position and runner.schedule.is_cold_cut(self.position, length):
            runner.end_step(self.cache)
        self.report(*self._reasons(restored), reuse=Reuse.of(restored, length))

    def skip_to(self, position: int, cache: Cache) -> None:
        """Go on from a longer prefix, which another prompt of the batch has prefilled."""
        self.cache, self._captures, old = cache, Captures(self.runner), self.reuse
        self.position = self._prefilled = self._committed = position
        matched = max(position, old.matched_tokens)
        reuse = Reuse(old.prompt_tokens, matched, position, old.tier or "memory")
        self.report(Cause.SHARED_IN_BATCH.of(position), reuse=reuse)

    def report(self, *reasons: Reason, reuse: Reuse | None = None) -> None:
        """Say what was reused and why not more, in place of what was said before."""
        earlier = self.reuse if self._is_counted else None
        self.reasons, self._is_counted = list(reasons), True
        self.reuse = (reuse or self.reuse).because(reasons)
        self._manager.count(self.reuse, instead_of=earlier)

    def explain(self) -> Explanation:
        """What ``restore`` would find. It reads no state, and changes nothing."""
        if self.refusal:
            return Explanation(self.reuse.because([self.refusal]), [], [], [])
        stage, found = self.keys.deepest(lambda _, query: self._store.peek(query))
        tokens, at = self.tokens, found.match.matched_tokens
        stored = self._store.continuation(self.keys.query(stage), found.match, _CONTEXT_TOKENS)
        return Explanation(
            Reuse.of(found, len(tokens)).because(self._reasons(found)),
            tokens[max(0, at - _CONTEXT_TOKENS) : at].tolist(),
            tokens[at : at + _CONTEXT_TOKENS].tolist(),
            np.frombuffer(stored, tokens.dtype).tolist(),
        )

    # Prefilling

    @functools.cached_property
    def plan(self) -> Plan:
        runner, reuse = self.runner, self.reuse
        wants_checkpoints = self._will_store and runner.needs_checkpoint
        found = runner.boundaries(self.tokens) if wants_checkpoints else None
        return plan_request(
            len(self.tokens), reuse.cached_tokens, reuse.matched_tokens, runner.schedule, found
        )

    def prefill(self, end: int, on_step: Callable[[int, int], None] | None = None) -> None:
        """Run the model up to that position. ``on_step`` is mlx-lm's progress callback."""
        length, report = len(self.tokens), on_step or (lambda done, total: None)
        for done in sorted({0, self.position}):
            report(done, length)
        for cut in sorted(c for c in {*self.plan.cuts, end} if self.position < c <= end):
            start, embeddings = self.position, self.embeddings
            if embeddings is not None:
                embeddings = embeddings[start - length :][: cut - start]
            self.runner.feed(self.cache, self.inputs[start:cut], embeddings)
            self.on_prefill(cut)
            if cut < length and self.runner.schedule.is_cold_cut(cut, length):
                self._seal_if_stage_ends()
                self.runner.end_step(self.cache)
                report(cut, length)

    def on_prefill(self, position: int) -> None:
        """The cache now holds that many tokens of the prompt, evaluated."""
        self.position = self._prefilled = position
        if self._will_store and position in self.plan.checkpoints:
            self._captures.take(position, self._current_cache())

    def commit_prefill(self, *, as_fork: bool = False) -> None:
        """Store what has been prefilled so far. Other prompts will part here if ``as_fork``."""
        if as_fork and self._will_store and self.runner.needs_checkpoint:
            self._captures.take(self.position, self._current_cache())
        with self._storing():
            self._commit_sealed()
            if self._prefilled > self._committed and self._may_commit():
                self._commit(self._prepare(self.tokens[: self._prefilled]))
        self._committed = self._prefilled

    def commit_prefill_for(self, other: "CachedRequest[Any]") -> None:
        """Store the prefill early if that saves a waiting request a block or more."""
        shared = common_prefix(self.tokens[: self._prefilled].tobytes(), other.tokens.tobytes())
        if shared - self._committed >= self._manager.block_size:
            self.commit_prefill()

    # Decoding

    def hide_cache(self) -> None:
        """Until the reply ends, the state will be inside a compiled step, and cannot be read."""
        self._is_hidden = True

    def before_step(self, *, can_undo: bool = True) -> None:
        """Call before each decode step, once the last token has gone to the reader.
        ``can_undo`` says that the step will change ``cache`` itself, and not a batch."""
        if not self._reply or not self._will_store or self._is_hidden:
            return
        # A short prefill waits for the reply, unless the reply may run past the last stage.
        is_long = self._prefilled - self._committed >= self._manager.block_size
        if len(self._reply) == 1 and (is_long or self.keys.stages[-1].end < UNBOUNDED):
            self.commit_prefill()
        self._captures.before_step(self.position, self._current_cache, can_undo=can_undo)

    def on_token(self, token: int, *, is_end_token: bool = False) -> None:
        """The model has been fed the token already, as mlx-lm does before it yields one."""
        if is_end_token:  # the next prompt may have another token there, or none
            self._captures.recall(self.position)
        self._reply.append(token)
        self.position = len(self.tokens) + len(self._reply)

    # Finishing

    def finish(self, *, resident: bool = True) -> None:
        """Store the prompt and the reply. With ``resident``, the store also keeps the cache's own
        arrays for the next turn."""
        tokens = np.concatenate([self.tokens, np.array(self._reply, np.int64)])[: self.position]
        with self._storing():
            self._commit_sealed()
            if self.keys.stage_at(len(tokens)) is None:
                self.commit_prefill()
            elif self._may_commit():
                cache = self._current_cache()
                self._commit(
                    self._prepare_last(tokens[: self.runner.settle(cache, tokens)], cache, resident)
                )
        self._captures, self.read_cache = Captures(self.runner), None

    def salvage(self) -> None:
        """The request has ended early. Store the prefill steps that it had finished."""
        self.commit_prefill()
        self._captures, self.read_cache = Captures(self.runner), None

    @contextlib.contextmanager
    def salvaging(self) -> Iterator[None]:
        """Salvage if the block raises, unless with a ``RuntimeError``. That is how MLX and torch
        report a failed evaluation, after which any array may hold garbage."""
        try:
            yield
        except (RuntimeError, GeneratorExit):
            raise
        except BaseException:
            self.salvage()
            raise

    def warm(self, on_step: Callable[[int, int], None] | None = None) -> None:
        """The whole life of a request that has no reply."""
        self.restore()
        if not self.is_bypassed:
            with self.salvaging():
                self.prefill(len(self.tokens), on_step)
            self.finish()
            if on_step:
                on_step(len(self.tokens), len(self.tokens))

    def commit_cache(self, tokens: Tokens, cache: Cache, *, resident: bool) -> bool:
        """Store a cache that the caller has filled with these tokens, which begin like the
        prompt. False if a cold run might not reach that state."""
        if not self._is_counted and self.runner.is_claimed:
            self._refuse_if_id_is_taken()
        if self.keys.stage_at(len(tokens)) is None:
            return False
        if self._will_store:
            self._commit(self._prepare_last(tokens, cache, resident))
        return True

    def try_commit_cache(self, tokens: Tokens, cache: Cache, *, resident: bool) -> None:
        with self._storing():
            self.commit_cache(tokens, cache, resident=resident)

    def chain(self) -> Chain:
        """As much of the prompt as may be stored."""
        last = self.keys.stages[-1]
        return self.keys.chain(last, self.tokens[: max(1, last.end)])

    def pin(self) -> None:
        """Pin the prompt, with the checkpoints that it or a variation of it would resume from."""
        length, near = len(self.tokens), []
        ends = [end for end in (length - 1, length) if self.keys.stage_at(end)]
        if self.runner.needs_checkpoint:
            near = [*self.runner.boundaries(self.tokens).system_ends, length - REWRITE_TOKENS]
        if self.refusal or not (ends and self._store.pin(self.chain(), ends if near else (), near)):
            why = self.refusal or (
                f"its {length} tokens do not fit within memory_limit or disk_limit, "
                "beside what is pinned already"
            )
            raise CacheError(f"cannot pin the prompt: {why}")

    def unpin(self) -> bool:
        return self._store.unpin(self.chain())

    @property
    def _will_store(self) -> bool:
        return self.stores and self.refusal is None

    def _may_commit(self) -> bool:
        """Between two tokens, the caller may have closed the engine or changed an adapter."""
        is_open = not self._manager.is_closed and not sys.is_finalizing()
        return self._will_store and is_open and self.runner.is_current()

    def _current_cache(self) -> Cache:
        return self.read_cache() if self.read_cache else self.cache

    def _reasons(self, restored: Restored) -> Sequence[Reason]:
        schedule, length, limit = self.runner.schedule, len(self.tokens), None
        if self.keys.stages[-1].fixed_splits:
            limit = Cause.SPLIT_DEPENDENT.of(schedule.split_limit, self.runner.split_cause)
        elif schedule.quantize_from is not None and schedule.quantize_from < length:
            limit = Cause.QUANTIZED.of()
        return reasons_for(restored, length, limit)

    def _refuse_if_id_is_taken(self) -> None:
        """Find out whether another model has stored this prompt's start under our model_id."""
        stage = self.keys.stages[0]
        query = Query(self.keys.chain(stage, self.tokens[:1]), 1)
        fault = self._store.restore(
            query, self.runner.row_specs(stage), 0, take_resident=False
        ).fault
        if fault and fault.cause is Cause.REFUSED:
            self.refusal = fault

    def _seal_if_stage_ends(self) -> None:
        """Set the stage's state aside, if the next step will quantize it or leave its namespace."""
        stage, is_last = self.keys.stage_at(self.position), self.position == len(self.tokens) - 1
        reach = self.position + (_FIRST_STEP_TOKENS if is_last else 1)
        if self._will_store and stage and reach > stage.end:
            if commit := self._prepare(self.tokens[: self.position]):
                self._sealed.append(
                    replace(commit, rows=self._store.backend.retain(commit.rows)[0])
                )
            self._committed = self.position

    def _commit_sealed(self) -> None:
        sealed, self._sealed = self._sealed, []
        for commit in sealed if sealed and self._may_commit() else ():
            self._commit(commit)

    def _prepare(self, tokens: Tokens, cache: Cache = None) -> Commit | None:
        """A commit of these tokens, with all that has been captured up to there."""
        stage: Stage | None = self.keys.stage_at(len(tokens))
        checkpoints = self._captures.hand_over(stage.start if stage else 0, len(tokens))
        if stage is None or (self.runner.needs_checkpoint and not checkpoints):
            return None
        return Commit(
            self.keys.chain(stage, tokens),
            self.runner.rows(self._current_cache() if cache is None else cache),
            checkpoints,
            label(self.runner.name, self.runner.tokenizer, self.tokens),
            persist=not self.keys.has_images,
        )

    def _prepare_last(self, tokens: Tokens, cache: Cache, resident: bool) -> Commit | None:
        """The same, for a cache that holds exactly these tokens."""
        if self.runner.needs_checkpoint:
            self._captures.take(len(tokens), cache)
        if (commit := self._prepare(tokens, cache)) is None:
            return None
        commit = replace(commit, resident=resident and self.runner.keeps_residents)
        if self._is_counted and self.runner.needs_checkpoint:
            passed = len(self.tokens) - REWRITE_TOKENS
            commit = replace(commit, superseded_before=passed, forks=self.plan.forks)
        return commit

    def _commit(self, commit: Commit | None) -> None:
        if commit is not None:
            self._store.commit(commit)

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        """The answer must go out even if memory runs out here."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            logger.warning("could not store a request's state: %s", error)
