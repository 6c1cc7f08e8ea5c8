"""The storing half of a request: what it captures, and when and how that is committed."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mlx_cache.errors import NonFiniteError
from mlx_cache.reuse.captures import Captures
from mlx_cache.reuse.checkpoints import (
    after_turn,
    as_one_question,
    during_turn,
    fitting_position,
    fork_position,
    has_cheap_checkpoints,
    is_next_turn_after_restart,
    plan_request,
    stored_on_purpose,
    with_marks,
)
from mlx_cache.reuse.keys import PromptKeys
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.passes import UNBOUNDED, Plan, plan_passes
from mlx_cache.reuse.runner import Cache, ModelRunner
from mlx_cache.store import Chain, Commit, Match, Predecessor, Query, StoredTurn, writer
from mlx_cache.store.retention import TurnRelation
from mlx_cache.tokens import Tokens

logger = logging.getLogger("mlx_cache")

# A commit's fixed cost is a few milliseconds, which only a request quicker than this feels.
QUICK_PREFILL_S = 1.0
_LONGEST_TURN_TOKENS = 1 << 15
_FIRST_STEP_TOKENS = 2  # mlx-lm has fed this many more by the time it yields the first token


class StateSaver:
    """``match`` is what the request resumed from, or None if the caller has filled the cache."""

    def __init__(
        self,
        manager: StoreManager,
        runner: ModelRunner,
        keys: PromptKeys,
        match: Match | None,
        *,
        is_on: bool,
        marks: Collection[int] = (),
        has_other_endings: bool = False,
    ) -> None:
        self.is_on = is_on
        self.resumed = self.prefilled = self.committed = match.cached_tokens if match else 0
        self.captures = Captures(runner, manager.block_size, self.resumed)
        self._manager, self._store, self._runner = manager, manager.store, runner
        self._keys, self._prompt, self._match = keys, keys.prompt, match
        self._marks, self._has_other_endings = tuple(marks), has_other_endings
        self._is_cheap = has_cheap_checkpoints(runner.token_nbytes, runner.checkpoint_nbytes)
        self._set_aside: list[Commit] = []  # earlier spans, waiting for the first token
        self._committed_s = self._stepped_s = time.monotonic()
        self._interim: list[int] = []  # where ``commit_progress`` has left checkpoints

    @property
    def is_capturing(self) -> bool:
        return self.is_on and self._runner.needs_checkpoint

    @functools.cached_property
    def plan(self) -> Plan:
        runner, length, match = self._runner, len(self._prompt), self._match
        if match is None or not self.is_capturing:
            return plan_passes(length, self.resumed, runner.schedule)
        parts = bool(match.departure)
        sizes = (
            runner.token_nbytes,
            runner.checkpoint_nbytes,
            runner.window,
            self._manager.block_size,
        )
        in_one_pass = runner.captures_inside or runner.window > 0
        plan = plan_request(
            length,
            self.resumed,
            runner.schedule,
            runner.boundaries(self._prompt),
            fork=fork_position(match.matched_tokens, length, parts=parts, relation=self._relation),
            fitting=[fitting_position(nbytes, *sizes) for nbytes in self._store.capacities()],
            in_one_pass=in_one_pass,
            is_cheap=self._is_cheap,
        )
        if self._has_other_endings and parts:
            plan = as_one_question(plan, length, match.matched_tokens)
        return with_marks(
            plan, self._marks, length, self.resumed, runner.schedule, in_one_pass=in_one_pass
        )

    def captured_nbytes(self, *, is_replying: bool) -> int:
        arrays = [*self.captures.arrays(), *(commit.rows for commit in self._set_aside)]
        num_due = self.captures.num_due(is_replying=is_replying) if self.is_capturing else 0
        due_nbytes = num_due * self._runner.checkpoint_nbytes
        return due_nbytes + sum(array.nbytes for each in arrays for array in each.values())

    def mark_fork(self) -> None:
        """Other prompts will go on from where the prefill is now."""
        self.plan = replace(self.plan, forks=self.plan.forks | {self.prefilled})

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """The answer must go out even if this block cannot store. Nothing more is then stored."""
        try:
            yield
        except (MemoryError, RuntimeError, NonFiniteError) as error:
            self.is_on = False
            logger.warning("could not store a request's state: %s", error)

    def on_prefill(
        self, position: int, cache: Callable[[], Cache], inside: Mapping[int, Any]
    ) -> None:
        if self.is_capturing:
            captured = {self.prefilled + cut: state for cut, state in inside.items()}
            with self.guard():
                self.captures.on_prefill(position, cache(), self.plan, captured)
        self.prefilled = position

    def set_aside_if_span_ends(self, cache: Cache) -> None:
        """Set the span's state aside, if the next step will quantize it or leave its namespace."""
        position, span = self.prefilled, self._keys.span_at(self.prefilled)
        reach = position + (_FIRST_STEP_TOKENS if position == len(self._prompt) - 1 else 1)
        if self.is_on and span and reach > span.end:
            with self.guard():
                if commit := self._prepare(self._prompt[:position], cache):
                    rows, _ = self._store.backend.retain(commit.rows)
                    self._set_aside.append(replace(commit, rows=rows))
            self.committed = position

    def is_quick_to_repeat(self) -> bool:
        """Tell whether the work since the last commit took little time. Ranks read no clock."""
        return self._runner.ranks.size == 1 and (
            time.monotonic() - self._committed_s < QUICK_PREFILL_S
        )

    def commit_prompt(self, cache: Callable[[], Cache], *, is_due: bool) -> None:
        """Store a long prefill if that is due, and any that the reply may carry past the last
        span. A short one waits for the reply's end."""
        is_long = self.prefilled - self.committed >= self._manager.block_size
        if (is_due and is_long) or self._keys.spans[-1].end < UNBOUNDED:
            self.commit_prefill(cache)

    def commit_prefill(self, cache: Callable[[], Cache]) -> None:
        """Store the spans that were set aside, and what has been prefilled since."""
        is_due, self.committed = self.prefilled > self.committed, self.prefilled
        with self.guard():
            if (is_due or self._set_aside) and self._may_commit():
                self._commit(
                    self._prepare(self._prompt[: self.prefilled], cache()) if is_due else None
                )

    def is_commit_due(self) -> bool:
        """Tell whether another step like the last would leave work uncommitted for too long."""
        now = time.monotonic()
        step_s, self._stepped_s = now - self._stepped_s, now
        is_late = now + step_s - self._committed_s >= writer.WRITE_DELAY_S
        return is_late and self.is_on and bool(self._store.writers)

    def commit_progress(self, tokens: Tokens, cache: Callable[[], Cache]) -> None:
        """Store a reply so far, in case of a crash. The checkpoint that this took the last time
        becomes the first to be evicted."""
        self._committed_s = time.monotonic()  # also if nothing can be stored
        self.commit_prefill(cache)
        if len(tokens) <= self.prefilled or self._keys.span_at(len(tokens)) is None:
            return
        with self.guard():
            if not self._may_commit():
                return
            layers = cache()
            if self._runner.needs_checkpoint:
                self.captures.forget_strides()
                self.captures.take(len(tokens), layers)
            if commit := self._prepare(tokens, layers):
                passed = {*commit.retention.expendable, *self._interim}
                self._commit(
                    replace(commit, retention=replace(commit.retention, expendable=passed))
                )
                self._interim = [len(tokens)] if self._runner.needs_checkpoint else []

    def commit_turn(self, tokens: Tokens, cache: Callable[[], Cache], *, resident: bool) -> None:
        """Store the prompt and the reply, or the prompt alone if the reply has left its span."""
        if self._keys.span_at(len(tokens)) is None:
            self.commit_prefill(cache)
            return
        with self.guard():
            if self._may_commit():
                layers = cache()
                self.commit_cache(
                    tokens[: self._runner.settle(layers, tokens)], layers, resident=resident
                )

    def commit_cache(self, tokens: Tokens, cache: Cache, *, resident: bool) -> None:
        """Store a cache that holds exactly these tokens."""
        if self._runner.needs_checkpoint:
            self.captures.take(len(tokens), cache)
            self.captures.drop_strides(len(tokens))
        if commit := self._prepare(tokens, cache):
            commit = replace(commit, resident=resident and self._runner.keeps_residents)
            if self._match:
                commit = self._ending_turn(commit, self._match)
            else:
                commit = replace(commit, retention=stored_on_purpose(len(tokens)))
        self._commit(commit)

    def close(self) -> None:
        """Let go of all that is captured. The request may live on in a response."""
        self.is_on, self._set_aside, self.captures = False, [], Captures(self._runner, 1, 0)

    @property
    def _relation(self) -> TurnRelation:
        return self._predecessor.relation if self._predecessor else TurnRelation.OTHER

    @functools.cached_property
    def _predecessor(self) -> Predecessor | None:
        chain, match, known = self._keys.prompt_chain(), self._match, self._store.conversations
        if (
            match
            and match.departure
            and self.is_capturing
            and not known.knows(chain, match.matched_tokens)
        ):
            return self._stored_predecessor(chain, match)
        return known.predecessor(chain)

    def _stored_predecessor(self, chain: Chain, match: Match) -> Predecessor | None:
        """After a restart, the branch that this prompt leaves may be its own last turn."""
        shared = self._prompt[: match.matched_tokens]
        if len(shared) == len(self._prompt) or self._runner.boundaries(shared).user_end is None:
            return None
        query = Query(chain, len(shared), asks_remote=False)
        tokens = shared.tobytes() + self._store.continuation(query, match, _LONGEST_TURN_TOKENS)
        user_end = self._runner.boundaries(np.frombuffer(tokens, shared.dtype)).user_end
        if user_end is None or not is_next_turn_after_restart(len(shared), user_end):
            return None
        return Predecessor(
            StoredTurn(chain.namespace, tokens, user_end), len(shared), TurnRelation.NEXT_TURN
        )

    def _may_commit(self) -> bool:
        """Between two tokens, the caller may have closed the engine or changed an adapter."""
        is_open = not self._manager.is_closed and not sys.is_finalizing()
        return self.is_on and is_open and self._runner.is_current()

    def _commit(self, commit: Commit | None) -> None:
        set_aside, self._set_aside = self._set_aside, []
        self._committed_s = time.monotonic()
        for each in filter(None, [*set_aside, commit]):
            self._store.commit(each)

    def _prepare(self, tokens: Tokens, cache: Cache) -> Commit | None:
        """A commit of these tokens, with all that has been captured up to there."""
        span, runner, plan = self._keys.span_at(len(tokens)), self._runner, self.plan
        checkpoints, rows = self.captures.hand_over(span.start if span else 0, len(tokens))
        if span is None or (runner.needs_checkpoint and not checkpoints and not rows):
            return None
        return Commit(
            self._keys.chain(span, tokens),
            runner.rows(cache),
            checkpoints,
            self._keys.label(),
            runner.window,
            rows,
            during_turn(plan, self.resumed, is_cheap=self._is_cheap),
            persist=self._keys.may_persist,
            defer=True,
        )

    def _ending_turn(self, commit: Commit, match: Match) -> Commit:
        chain, length = commit.chain, len(self._prompt)
        retention = after_turn(
            commit.retention,
            commit.checkpoints,
            length,
            chain.num_tokens,
            self._runner.schedule,
            parts=bool(match.departure),
            relation=self._relation,
        )
        turn = StoredTurn(chain.namespace, chain.tokens, length, self.plan.user_end)
        is_in_prompts_span = chain.namespace == self._keys.prompt_chain().namespace
        predecessor = self._predecessor if is_in_prompts_span else None
        return replace(commit, retention=retention, turn=turn, predecessor=predecessor)
