"""One request's way through the cache. Every frontend drives this class, in this order:

``restore``, then ``prefill`` (or ``on_prefill``, if the frontend's own loop runs the model), then
``before_step`` and ``on_token`` for each token of the reply, and ``finish``. ``salvage`` takes the
place of ``finish`` if the request ends early.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from mlx_cache.engine.captures import Captures
from mlx_cache.engine.keys import PromptKeys, Salt
from mlx_cache.engine.manager import StoreManager
from mlx_cache.engine.plan import UNBOUNDED, Plan, plan_passes, plan_request
from mlx_cache.engine.reuse import Explanation, Reuse, reasons_for
from mlx_cache.engine.runner import Cache, ModelRunner
from mlx_cache.engine.tokens import Tokens, label
from mlx_cache.errors import CacheError
from mlx_cache.store import (
    REWRITE_TOKENS,
    Cause,
    Chain,
    Commit,
    Match,
    Predecessor,
    Query,
    Reason,
    Restored,
    Retention,
    Turn,
)
from mlx_cache.tiers.entry import TOKEN_NBYTES, common_prefix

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
        self._captures = Captures(runner, manager.block_size, 0)
        self._match = Match()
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
            self._store,
            lambda stage, query: self._store.restore(
                query,
                runner.row_specs(stage),
                runner.spare_tokens,
                window_specs=runner.window_specs,
                take_resident=takes,
            ),
        )
        self._match = restored.match
        self._start_at(restored.match.cached_tokens, runner.restore(restored, stage))
        if restored.fault and restored.fault.cause is Cause.REFUSED:
            self.refusal = restored.fault  # or our blocks would replace the other model's
        if (
            self._will_store
            and restored.match.checkpoint
            and (restored.tier != "memory" or runner.window)
        ):
            with self.storing():
                self._captures.take_restored(self.position, self.cache)
        if self.position and runner.schedule.is_cold_cut(self.position, length):
            runner.end_step(self.cache)
        self.report(*self._reasons(restored), reuse=Reuse.of(restored, length))

    def skip_to(self, position: int, cache: Cache) -> None:
        """Go on from a longer prefix, which another prompt of the batch has prefilled."""
        self._start_at(position, cache)
        self._match, old = Match(position, position), self.reuse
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
        stage, found = self.keys.deepest(self._store, lambda _, query: self._store.peek(query))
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
        runner, length, match = self.runner, len(self.tokens), self._match
        if not self._captures_state:
            return plan_passes(length, match.cached_tokens, runner.schedule)
        is_rewrite = self._predecessor is not None and self._predecessor.is_certain
        is_fork = match.departure and match.matched_tokens < length and not is_rewrite
        return plan_request(
            length,
            match.cached_tokens,
            runner.schedule,
            runner.boundaries(self.tokens),
            fork=match.matched_tokens if is_fork else None,
            fitting=self._fitting_positions(),
            in_one_pass=runner.captures_inside or runner.window > 0,
        )

    def cuts_inside(self, end: int) -> list[int]:
        """Where the pass from here to ``end`` should capture a checkpoint, counted from here."""
        planned = self.plan.checkpoints if self.runner.captures_inside else ()
        return sorted(at - self.position for at in planned if self.position < at < end)

    def prefill(
        self,
        end: int,
        on_step: Callable[[int, int], None] | None = None,
        *,
        commit_steps: bool = False,
    ) -> None:
        """Run the model up to that position. ``on_step`` is mlx-lm's progress callback."""
        length = len(self.tokens)

        def report(done: int) -> None:
            try:
                on_step(done, length) if on_step else None
            except BaseException:  # the caller cancels, and all that has run is sound
                self.salvage()
                raise

        for done in sorted({0, self.position}):
            report(done)
        for cut in sorted(c for c in {*self.plan.cuts, end} if self.position < c <= end):
            if on_step and self._will_store and not self.runner.is_current():
                self.stores = False  # the callback has changed the model, and may change it back
            start, embeddings = self.position, self.embeddings
            if embeddings is not None:
                embeddings = embeddings[start - length :][: cut - start]
            tokens, inside = self.inputs[start:cut], self.cuts_inside(cut)
            self.on_prefill(cut, self.runner.feed(self.cache, tokens, embeddings, inside))
            if cut in self.plan.steps:
                self._end_step(commit=commit_steps and cut < length - 1)
                report(cut)

    def on_prefill(self, position: int, inside: Mapping[int, Any]) -> None:
        """A pass has brought the cache to that position. ``inside`` is what ``feed`` gives."""
        if self._captures_state:
            captured = {self.position + cut: state for cut, state in inside.items()}
            with self.storing():
                self._captures.on_prefill(position, self._current_cache(), self.plan, captured)
        self.position = self._prefilled = position

    def commit_prefill(self, *, as_fork: bool = False) -> None:
        """Store what has been prefilled so far. Other prompts will part here if ``as_fork``."""
        if as_fork:
            self.plan = replace(self.plan, forks=self.plan.forks | {self._prefilled})
        with self.storing():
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
        if self.runner.needs_checkpoint:
            with self.storing():
                self._captures.before_step(self.position, self._current_cache, can_undo=can_undo)

    def on_token(self, token: int, *, is_end_token: bool = False) -> None:
        """The model has been fed the token already, as mlx-lm does before it yields one."""
        if is_end_token:  # the next prompt may have another token there, or none
            with self.storing():
                self._captures.recall(self.position)
        self._reply.append(token)
        self.position = len(self.tokens) + len(self._reply)

    # Finishing

    def finish(self, *, resident: bool = True) -> None:
        """Store the prompt and the reply. With ``resident``, the store also keeps the cache's own
        arrays for the next turn."""
        tokens = np.concatenate([self.tokens, np.array(self._reply, np.int64)])[: self.position]
        with self.storing():
            self._commit_sealed()
            if self.keys.stage_at(len(tokens)) is None:
                self.commit_prefill()
            elif self._may_commit():
                cache = self._current_cache()
                self._commit(
                    self._prepare_last(tokens[: self.runner.settle(cache, tokens)], cache, resident)
                )
        self._let_go()

    def salvage(self) -> None:
        """The request has ended early. Store the prefill steps that it had finished."""
        self.commit_prefill()
        self._let_go()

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
        """The whole life of a request that has no reply, and so no first token to wait for."""
        self.restore()
        if not self.is_bypassed:
            if not self.runner.feeds_last_token_apart:
                self.plan = plan_passes(len(self.tokens) + 1, self.position, self.runner.schedule)
            with self.salvaging():
                self.prefill(len(self.tokens), on_step, commit_steps=True)
            if self._captures_state:  # a prompt is warmed for others to go on from
                self.plan = replace(self.plan, forks=self.plan.forks | {self.position})
            self.finish()
            if on_step:
                on_step(len(self.tokens), len(self.tokens))

    def commit_cache(self, tokens: Tokens, cache: Cache, *, resident: bool) -> bool:
        """Store a cache that the caller has filled with these tokens, which begin like the
        prompt. False if a cold run might not reach that state."""
        if self._will_store and not self._is_counted and self.runner.is_claimed:
            self._refuse_if_id_is_taken()
        if self.keys.stage_at(len(tokens)) is None:
            return False
        if self._will_store:
            self._commit(self._prepare_last(tokens, cache, resident))
        return True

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
        if self.refusal or not (
            ends and self._store.pin(self.chain(), ends if near else (), near, self.runner.window)
        ):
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

    @property
    def _captures_state(self) -> bool:
        return self._will_store and self.runner.needs_checkpoint

    @functools.cached_property
    def _predecessor(self) -> Predecessor | None:
        return self._store.conversations.predecessor(self.chain())

    def _start_at(self, position: int, cache: Cache) -> None:
        self.cache, self._captures = (
            cache,
            Captures(self.runner, self._manager.block_size, position),
        )
        self.position = self._prefilled = self._committed = position

    def _let_go(self) -> None:
        self._captures, self.read_cache = Captures(self.runner, 1, 0), None

    def _fitting_positions(self) -> list[int]:
        """For each limit that the whole prompt exceeds, the last block boundary that fits."""
        runner, size = self.runner, self._manager.block_size
        token_nbytes, positions = runner.token_nbytes + TOKEN_NBYTES, []
        for capacity in self._store.capacities():
            spare = 2 * runner.checkpoint_nbytes + 2 * size * runner.checkpoint_nbytes // (
                runner.window or UNBOUNDED
            )
            position = (capacity - spare) // token_nbytes // size * size
            positions += [position] if 0 < position < len(self.tokens) - size else []
        return positions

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
        self.refusal = self._store.misfit(query, self.runner.row_specs(stage))

    def _end_step(self, *, commit: bool) -> None:
        with self.storing():
            self._seal_if_stage_ends()
        try:
            self.runner.end_step(self.cache)
        except Exception:  # mlx-lm refuses an option only now, and a mistake stores nothing
            self.stores = False
            raise
        if commit and (self.position in self.plan.checkpoints or not self._captures_state):
            self.commit_prefill()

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
        stage, runner = self.keys.stage_at(len(tokens)), self.runner
        checkpoints, rows = self._captures.hand_over(stage.start if stage else 0, len(tokens))
        if stage is None or (runner.needs_checkpoint and not checkpoints and not rows):
            return None
        plan = self.plan if self._is_counted else Plan((), ())
        return Commit(
            self.keys.chain(stage, tokens),
            runner.rows(self._current_cache() if cache is None else cache),
            checkpoints,
            label(runner.name, runner.tokenizer, self.tokens),
            runner.window,
            rows,
            Retention(plan.forks, plan.memory_only, plan.keep),
            persist=not self.keys.has_images,
            defer=True,
        )

    def _prepare_last(self, tokens: Tokens, cache: Cache, resident: bool) -> Commit | None:
        """The same, for a cache that holds exactly these tokens."""
        if self.runner.needs_checkpoint:
            self._captures.take(len(tokens), cache)
            self._captures.drop_last_stride(len(tokens))
        if (commit := self._prepare(tokens, cache)) is None:
            return None
        commit = replace(commit, resident=resident and self.runner.keeps_residents)
        if self._is_counted:
            commit = replace(commit, retention=self._retention(commit))
        return commit

    def _retention(self, commit: Commit) -> Retention:
        """What the end of a turn means for the checkpoints of its conversation."""
        plan, chain, resumed = self.plan, commit.chain, self._match.cached_tokens
        # Of a long reply's last checkpoints only the earliest is written. It serves a rewrite of
        # the reply's end too, and costs the next turn after a restart at most 16 tokens.
        in_reply = [at for at in commit.checkpoints if at > len(self.tokens)]
        last = sorted(at for at in in_reply if at >= chain.num_tokens - REWRITE_TOKENS)
        is_long = len(self._reply) >= REWRITE_TOKENS
        is_repeat = resumed >= len(self.tokens) - 1
        # A checkpoint from which a prompt has left another conversation's is a fork's.
        is_branch = self._match.departure and self._predecessor is None and not is_repeat
        return Retention(
            plan.forks | ({resumed} if is_branch and not plan.forks else set()),
            plan.memory_only | set(last[1:] if is_long else last[:-1]),
            plan.keep,
            passed=0 if is_repeat or not resumed else resumed + 1,
            turn_start=resumed,
            rung_tokens=self.runner.schedule.rung_tokens,
            turn=Turn(chain.namespace, chain.tokens, len(self.tokens), plan.user_end),
            predecessor=self._predecessor,
        )

    def _commit(self, commit: Commit | None) -> None:
        if commit is not None:
            self._store.commit(commit)

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """The answer must go out even if memory runs out in this block. Nothing more is stored."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            self.stores = False
            logger.warning("could not store a request's state: %s", error)
