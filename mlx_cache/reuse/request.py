"""One request's way through the cache. Every frontend drives this class, in this order:

``restore``, then ``prefill`` (or ``on_prefill``, if the frontend's own loop runs the model), then
``before_step`` and ``on_token`` for each token of the reply, and ``finish``. If the request ends
before that, ``end_early`` takes the place of ``finish``.

For a model on several ranks, every rank drives its own request through the same calls.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from mlx_cache.errors import CacheError
from mlx_cache.reuse import agreement
from mlx_cache.reuse.checkpoints import ending_marks, pinned_variations
from mlx_cache.reuse.keys import Images, PromptKeys, Salt
from mlx_cache.reuse.labels import label_name
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.origins import other_origin
from mlx_cache.reuse.passes import UNBOUNDED, Plan, plan_passes
from mlx_cache.reuse.replay import Replay, ReplayVerdict
from mlx_cache.reuse.report import Explanation, Reuse, reasons_for
from mlx_cache.reuse.runner import Cache, ModelRunner
from mlx_cache.reuse.saver import StateSaver
from mlx_cache.store import Cause, Chain, Checkpoint, Match, Query, Reason, Restored
from mlx_cache.store.tiers.base import prompt_id
from mlx_cache.tokens import Tokens, require_in_vocabulary

Runner = TypeVar("Runner", bound=ModelRunner)
OnStep = Callable[[int, int], None] | None  # mlx-lm's progress callback

_CONTEXT_TOKENS = 24
_SHORT_REPLY_TOKENS = 512
_AGREEMENT_TOKENS = 128  # how often the ranks ask each other, in a reply, whether to commit
_UNVERIFIED = {
    ReplayVerdict.OTHER_MODEL: "this model computes other state for them",
    ReplayVerdict.UNKNOWN: "no short check can show that this model made them",
}
_PROBES, _URGENT_PROBES = 1024, 32


class CachedRequest(Generic[Runner]):
    """Callers read its fields, and change them only through its methods.

    While a first token waits, state is only captured. It is committed later, unless another
    request or a lack of memory needs it sooner, or a crash would lose too much."""

    def __init__(
        self,
        manager: StoreManager,
        runner: Runner,
        tokens: Tokens,
        *,
        salt: Salt = None,
        store: bool = True,
        images: Images | None = None,
        sees_prefill: bool = True,
        is_counted: bool = True,
        inputs: Tokens | None = None,
        marks: Collection[int] = (),
        max_skipped: int = UNBOUNDED,
    ) -> None:
        """``sees_prefill`` is False if the caller prefills on its own, and reports no steps.
        ``is_counted`` is False for work that no client asked for, which is no hit and no miss.
        ``inputs`` are what the model is fed, if some ``tokens`` stand for pictures.
        ``marks`` are positions at which the client expects to resume later.
        ``max_skipped`` is the position from which the caller needs the logits."""
        self.runner, self.tokens, self.stores = runner, tokens, store
        self.inputs = tokens if inputs is None else inputs
        self._marks, self._max_skipped, self._sees_prefill = marks, max_skipped, sees_prefill
        self._has_other_endings = False
        self._earlier: int | None = None  # the earlier digest that the restored state lay under
        self._embeddings: Any = None
        self.keys = PromptKeys(
            runner,
            tokens,
            salt,
            manager.block_size,
            manager.store,
            images=images,
            sees_prefill=sees_prefill,
        )
        self._cache: Cache = None
        self._read_lent_cache: Callable[[], Cache] | None = None
        self.position = 0  # how many tokens the cache holds
        self.reuse = Reuse(len(tokens))
        self.reasons: list[Reason] = []
        self.refusal: Reason | None = None  # why this request stores nothing
        self._manager, self._store = manager, manager.store
        self._saver = StateSaver(manager, runner, self.keys, None, is_on=False)
        self._reply: list[int] = []
        self._checkpoint_here: Callable[[], Checkpoint] | None = None
        self._is_reply_confirmed = runner.ranks.size == 1
        self._is_counted, self._has_reported, self._is_hidden = is_counted, False, False
        self._prefetched: Restored | None = None  # what ``prefetch`` has brought into memory
        self.bypass_if(runner.refusal(len(tokens)))

    # Restoring

    def bypass_if(self, why: str | None) -> None:
        """Make the request neither read nor store, unless ``why`` is None."""
        if why is not None:
            self.refusal = Cause.BYPASSED.of(why)

    @property
    def is_bypassed(self) -> bool:
        return self.refusal is not None and self.refusal.cause is Cause.BYPASSED

    def require_feedable(self) -> None:
        """Raise if the model has no embedding for a token. A mere key may hold any ids."""
        require_in_vocabulary(self.inputs, self.runner.vocab_size)

    def stored_tokens(self) -> int:
        """Return how many tokens memory and the disk would let the request skip, reading none."""
        if self.is_bypassed:
            return 0
        _, found = self.keys.deepest(
            self._store, lambda _, query: self._store.peek(replace(query, asks_remote=False))
        )
        return found.match.cached_tokens

    def expect_other_endings(self) -> None:
        """Call before ``restore`` if later prompts will share all but the end of this one, as
        questions behind the same examples do. Ranks may guess differently where they will part,
        and then agree on one plan."""
        self._has_other_endings, end = True, min(len(self.tokens), self._max_skipped + 1)
        if self.runner.needs_checkpoint:
            self._marks = ending_marks(end, self.stored_tokens()) or self._marks

    def resident_nbytes(self) -> int:
        """Return the bytes of the resident that ``restore`` would take over."""
        residents = self._store.memory.residents
        resident = self.stores and residents.find(self.keys.prompt_chain(), self.stored_tokens())
        return resident.nbytes if resident else 0

    def prefetch(self) -> None:
        """Bring into memory what ``restore`` would read from the disk or the remote, as far as it
        fits. It touches no array, so any thread may call it."""
        if self._store.writers and not self.is_bypassed:
            _, found = self.keys.deepest(self._store, lambda _, query: self._store.prefetch(query))
            self._prefetched = found

    def restore(self) -> None:
        """Make ``cache`` hold the longest usable prefix, and count the request."""
        self._manager.fit_memory(self.runner.weights_nbytes)
        self._restore(self._max_skipped)
        if self.position and self.keys.earlier:
            found = {*self.runner.ranks.gather(self._earlier)} - {None}
            if found:
                self._check_earlier(min(found))

    def _check_earlier(self, earlier: int) -> None:
        """Restore again once an earlier release's state has been checked. If it has not passed,
        the request does without it, and so prefills those tokens like any others."""
        position, self._cache = self.position, None
        verdict = self._replay(earlier).verdict(position)
        self.keys.readable_earlier = [earlier] if verdict is ReplayVerdict.SAME_MODEL else []
        self._restore(position)
        if verdict in _UNVERIFIED and self.position < position:
            self.report(Cause.UNVERIFIED.of(position, _UNVERIFIED[verdict]))

    def _replay(self, earlier: int) -> Replay:
        return Replay(self._store, self.runner, self.keys, self.inputs, earlier)

    def _restore(self, ceiling: int) -> None:
        self._cache = None
        if self.runner.ranks.size > 1 and not self.refusal:
            self._restore_on_all_ranks(ceiling)
        else:
            self._restore_up_to(ceiling)

    def _restore_on_all_ranks(self, deepest: int) -> None:
        """Restore at a position that every rank can reach. If a read then fails, the ranks agree
        once more, and after a second failure they start from nothing."""
        limit = None
        for ceiling in (deepest, deepest, 0):
            agreed = self._agree_on_position(ceiling)
            self._restore_up_to(agreed.position if agreed else 0)
            if agreed is None:
                return
            if (shortfall := self._agree_on_plan()) is None:
                break
            limit, self._cache = shortfall, None
        if limit := limit or (agreed and agreed.limit):
            rank, _, cause = limit.details
            self.report(Cause.OTHER_RANK.of(rank, self.position, cause))

    def _agree_on_plan(self) -> Reason | None:
        """Give every rank the same plan, or return why they have not resumed at one position. Call
        it after every ``_resume``, since a rank's own plan depends on its own store."""
        ranks, why = self.runner.ranks, self.reuse.reason or ""
        outcome = agreement.agree_on_plan(ranks, self._saver.plan, self.position, why)
        if not isinstance(outcome, Plan):
            return outcome
        self._saver.plan = outcome
        return None

    def _agree_on_position(self, ceiling: int) -> agreement.Agreed | None:
        def why(found: Restored) -> str:
            return "; ".join(map(str, self._reasons(found)))

        agreed = agreement.agree_on_position(
            self.runner.ranks, self.keys, self._store, ceiling, why
        )
        self.bypass_if(None if agreed else "the ranks were given different prompts")
        return agreed

    def _restore_up_to(self, ceiling: int) -> None:
        runner, length = self.runner, len(self.tokens)
        if self.refusal:
            self._resume(Match(), runner.restore(Restored(Match()), self.keys.spans[0]))
            self.report(self.refusal)
            return
        takes, prefetched = self.stores and runner.keeps_residents, self._prefetched
        fills_rows = self._sees_prefill and runner.spare_tokens > 0  # torch's caches concatenate
        asks_remote = prefetched is None or (
            prefetched.tier == "remote" and self.stored_tokens() < prefetched.match.cached_tokens
        )
        span, restored = self.keys.deepest(
            self._store,
            lambda span, query: self._store.restore(
                query if asks_remote else replace(query, asks_remote=False),
                runner.row_specs(span),
                runner.spare_tokens,
                window_specs=runner.window_specs,
                take_resident=takes,
                min_rows=min(span.end, length) + runner.spare_tokens if fills_rows else 0,
            ),
            ceiling,
        )
        if prefetched and restored.tier == "memory":
            restored.tier = prefetched.tier or restored.tier
        if restored.fault and restored.fault.cause is Cause.REFUSED:
            self.refusal = restored.fault  # or our blocks would replace the other model's
        self._resume(restored.match, runner.restore(restored, span))
        self._earlier = self.keys.earlier_of(span, restored.match)
        is_worth_copying = (self._earlier is not None and runner.needs_checkpoint) or (
            restored.match.checkpoint and (restored.tier != "memory" or runner.window)
        )
        if self._saver.is_on and is_worth_copying:
            with self._saver.guard():
                self._saver.captures.take_restored(self.position, self._cache)
        if self.position and runner.schedule.is_cold_cut(self.position, length):
            runner.end_step(self._cache)
        self.report(*self._reasons(restored), reuse=Reuse.of(restored, length))

    def skip_to(self, position: int, cache: Cache) -> None:
        """Go on from a longer prefix, which another request has prefilled."""
        self._resume(Match(position, position), cache)
        if self.runner.ranks.size > 1 and (shortfall := self._agree_on_plan()):
            raise CacheError(f"the ranks are out of step: {shortfall}")
        old = self.reuse
        matched = max(position, old.matched_tokens)
        reuse = Reuse(old.prompt_tokens, matched, position, old.tier or "memory")
        self.report(Cause.SHARED.of(position), reuse=reuse)

    def report(self, *reasons: Reason, reuse: Reuse | None = None) -> None:
        """Say what was reused and why not more, in place of what was said before."""
        earlier = self.reuse if self._has_reported else None
        self.reasons, self._has_reported = list(reasons), True
        self.reuse = (reuse or self.reuse).because(reasons)
        if self._is_counted:
            self._manager.count(self.reuse, instead_of=earlier)

    def explain(self, *, is_urgent: bool = False) -> Explanation:
        """Return what ``restore`` would find, without reading state or changing anything. With
        ``is_urgent`` it compares fewer stored prompts, and fewest before a short prefill."""
        if self.refusal:
            return Explanation(self.reuse.because([self.refusal]), [], [], [])
        span, found = self.keys.deepest(self._store, lambda _, query: self._store.peek(query))
        tokens, at = self.tokens, found.match.matched_tokens
        num_probes = min(_URGENT_PROBES, (len(tokens) - at) // 2) if is_urgent else _PROBES
        query = self.keys.query(span)
        stored = self._store.likest_continuation(query, found.match, _CONTEXT_TOKENS, num_probes)
        return Explanation(
            Reuse.of(found, len(tokens)).because(self._reasons(found)),
            tokens[max(0, at - _CONTEXT_TOKENS) : at].tolist(),
            tokens[at : at + _CONTEXT_TOKENS].tolist(),
            np.frombuffer(stored, tokens.dtype).tolist(),
        )

    def explain_on_all_ranks(self) -> Explanation:
        """Explain the prompt with the position that the ranks would agree on. All must call it."""
        is_shared = self.runner.ranks.size > 1 and not self.refusal
        agreed = self._agree_on_position(UNBOUNDED) if is_shared else None
        found = self.explain()
        if agreed is None:
            return found
        matched = min(self.runner.ranks.gather(found.reuse.matched_tokens))
        reuse = replace(found.reuse, matched_tokens=matched, cached_tokens=agreed.position)
        return replace(found, reuse=reuse.because([agreed.limit]) if agreed.limit else reuse)

    # Who holds the cache

    @property
    def cache(self) -> Cache:
        """None before ``restore``, while it is lent, and once it is released."""
        return self._cache

    def current_cache(self) -> Cache:
        return self._read_lent_cache() if self._read_lent_cache else self._cache

    def lend_cache(self, read: Callable[[], Cache]) -> None:
        """A batch has taken the cache over. ``read`` gives this sequence's part of it."""
        self._cache, self._read_lent_cache = None, read

    def adopt_cache(self, cache: Cache) -> None:
        """Go on with these objects, which hold the same state: a batch's, or the caller's own."""
        self._cache, self._read_lent_cache = cache, None

    def release_cache(self) -> None:
        """Free the arrays, since the request may live on in a response."""
        self._cache = self._read_lent_cache = self._embeddings = None

    # Prefilling

    @property
    def embeddings(self) -> Any:
        return self._embeddings

    def feed_embeddings(self, embeddings: Any) -> None:
        """``prefill`` will give the model these for the prompt's last tokens."""
        self._embeddings = embeddings

    def remaining_cuts(self) -> list[int]:
        """Return where each of the remaining passes through the model ends."""
        return [cut for cut in self._saver.plan.cuts if cut > self.position]

    def stops(self) -> tuple[int, ...]:
        """Return where a caller who prefills on its own should commit, for later prompts to resume.
        No two are more than a step apart. There are none where a cut would change the state."""
        length, limit = len(self.tokens), self.runner.schedule.split_limit
        if self.is_bypassed or (limit is not None and length > limit):
            return ()
        end = min(length - 1, self._max_skipped)
        wanted = sorted({*self._saver.plan.checkpoints, *self._saver.plan.steps, end})
        return tuple(at for at in wanted if self.position < at <= end)

    def cuts_inside(self, end: int) -> list[int]:
        """Return where the pass from here to ``end`` should capture a checkpoint, counted from
        here."""
        plan = self._saver.plan
        planned = plan.checkpoints | plan.cheap_checkpoints if self.runner.captures_inside else ()
        return sorted(at - self.position for at in planned if self.position < at < end)

    def prefill(self, end: int, on_step: OnStep = None, *, commit_steps: bool = False) -> None:
        """Run the model up to that position."""
        length, saver = len(self.tokens), self._saver
        for done in sorted({0, self.position}):
            self._report_progress(on_step, done)
        while self.position < end:
            cut = self._make_room_for(min([end, *self.remaining_cuts()]))
            if on_step and saver.is_on and not self.runner.is_current():
                saver.is_on = False  # the callback has changed the model, and may change it back
            start, embeddings = self.position, self._embeddings
            if embeddings is not None:
                embeddings = embeddings[start - length :][: cut - start]
            tokens, inside = self.inputs[start:cut], self.cuts_inside(cut)
            self.on_prefill(cut, self.runner.feed(self._cache, tokens, embeddings, inside))
            if cut in saver.plan.steps:
                self._end_step(commit=commit_steps and cut < length - 1)
                self._report_progress(on_step, cut)

    def _make_room_for(self, cut: int) -> int:
        """Grow the cache for a pass to that cut. Return where it must end instead, if its scratch
        would not fit and the state does not depend on the cuts."""
        runner, start, span = self.runner, self.position, self.keys.span_at(cut)
        if span and not self.is_bypassed:
            runner.make_room(self._cache, cut, min(span.end, len(self.tokens)))
        if span is None or span.fixed_splits:
            return cut
        return start + runner.fitting_width(start, cut - start)

    def on_prefill(self, position: int, inside: Mapping[int, Any]) -> None:
        """A pass has brought the cache to that position. ``inside`` is what ``feed`` gives."""
        self._saver.on_prefill(position, self.current_cache, inside)
        self.position = position
        if position < len(self.tokens) - 1 and self._is_commit_due():  # no first token waits for it
            self.commit_prefill()

    def on_shared_pass(self, cache: Cache, inside: Mapping[int, Any]) -> None:
        """Go on with this cache, on which the caller has made the prefill's last pass."""
        self.adopt_cache(cache)
        self.on_prefill(len(self.tokens) - 1, inside)
        self._end_step(commit=False)

    def commit_prefill(self) -> None:
        """Store what has been prefilled so far."""
        self._saver.commit_prefill(self.current_cache)

    def commit_as_fork(self) -> None:
        """Store what has been prefilled so far, and mark that other prompts will part here."""
        self._saver.mark_fork()
        self.commit_prefill()

    def captured_nbytes(self, *, is_replying: bool) -> int:
        """Count the bytes that are set aside on the device for a later commit, with those that a
        reply's next steps will set aside."""
        return self._saver.captured_nbytes(is_replying=is_replying)

    def economize(self) -> None:
        """Move that state into the store, and from now on capture only what the plan needs."""
        self._saver.captures.economize()
        self.commit_prefill()
        if self._reply and self._saver.is_capturing:
            self._saver.commit_turn(self._fed_tokens(), self.current_cache, resident=False)

    # Decoding

    @property
    def reply(self) -> Sequence[int]:
        """The tokens of the reply that the model has been fed."""
        return self._reply

    def hide_cache(self, export: Callable[[], None]) -> None:
        """Until the reply ends, the state will be inside a compiled step. ``export`` puts it back
        into ``cache`` until the next step, which is too slow to do for every token."""

        def read() -> Cache:
            export()
            return self._cache

        self._is_hidden, self._read_lent_cache = True, read

    def before_step(self, *, can_undo: bool = True, can_lend: bool = False) -> None:
        """Call before each decode step, once the last token has gone to the reader.
        ``can_undo`` says that the step will change ``cache`` itself, and not a batch.

        A short reply does not pause to store its prompt, if the caller ``can_lend`` the prefill to
        another request that needs it, or if such a request would soon have repeated it."""
        saver, num_tokens = self._saver, len(self._reply)
        if not num_tokens:
            return
        if num_tokens in (1, _SHORT_REPLY_TOKENS) and not self._is_hidden:
            can_wait = num_tokens == 1 and (can_lend or saver.is_quick_to_repeat())
            saver.commit_prompt(self.current_cache, is_due=not can_wait)
        if saver.is_capturing and not self._is_hidden:
            with saver.guard():
                saver.captures.before_step(
                    self.position, self.current_cache, self._checkpoint_here, can_undo=can_undo
                )
        ranks = self.runner.ranks
        if (ranks.size == 1 or self.position % _AGREEMENT_TOKENS == 0) and self._is_commit_due():
            tokens = self._fed_tokens()
            if self.has_same_tokens_on_all_ranks(tokens):
                saver.commit_progress(tokens, self.current_cache)

    def on_draft_pass(self, checkpoint_here: Callable[[], Checkpoint] | None) -> None:
        """Take note that a pass has run ahead of the token that is being fed, or with None that
        the cache is level again. The function computes the checkpoint just after that token."""
        if checkpoint_here and not self._checkpoint_here:
            self._saver.captures.forget_undo()  # it can take back only a step of one token
        self._checkpoint_here = checkpoint_here

    def note_unread(self, num_tokens: int) -> None:
        """Take note that a reader, who may end the reply, has yet to see its latest tokens."""
        self._saver.captures.read_position = self.position - num_tokens

    def count_drafted_token(self) -> None:
        earlier = self.reuse
        self.reuse = replace(earlier, drafted_tokens=earlier.drafted_tokens + 1)
        self._manager.count(self.reuse, instead_of=earlier)

    def stored_sequel(self, num_tokens: int) -> Tokens:
        """Return how a stored sequence goes on from this prompt and the reply so far, if one does.
        It looks only in this request's namespace, and so under its salt."""
        chain = self.keys.chain(self.keys.spans[-1], self._fed_tokens())
        return np.frombuffer(self._store.sequel(chain, num_tokens), self.tokens.dtype)

    def on_token(self, token: int, *, is_end_token: bool = False) -> None:
        """The model has been fed the token already, as mlx-lm does before it yields one."""
        if is_end_token:  # the next prompt may have another token there, or none
            with self._saver.guard():
                self._saver.captures.recall(self.position)
        self._reply.append(token)
        self.position = len(self.tokens) + len(self._reply)

    # Finishing

    def has_same_tokens_on_all_ranks(self, tokens: Tokens) -> bool:
        """Every rank must call it."""
        return len(set(self.runner.ranks.gather(agreement.digest_of(tokens)))) == 1

    def confirm_reply(self, *, is_from_one_sampler: bool = False) -> None:
        """Ranks that sample apart may have been fed different tokens, which makes the state of
        each of them garbage. So a reply is stored only if every rank has called this after it."""
        if not self._is_reply_confirmed:
            self._is_reply_confirmed = is_from_one_sampler or self.has_same_tokens_on_all_ranks(
                self._fed_tokens()
            )

    def finish(self, *, resident: bool = True) -> None:
        """Store the prompt and the reply. With ``resident``, the store also keeps the cache's own
        arrays for the next turn."""
        if self._reply and not self._is_reply_confirmed:
            self.end_early()
            return
        self._saver.commit_turn(self._fed_tokens(), self.current_cache, resident=resident)
        self._close()

    def finish_as_fork(self) -> None:
        """Store a prompt that has been prefilled whole, for other prompts to go on from."""
        self._saver.mark_fork()
        self.finish()

    def abandon(self) -> None:
        """The model has failed, after which any array may hold garbage. Store nothing more."""
        self._close()
        self._cache = None

    def end_early(self) -> None:
        """The request has ended early. Store the prefill steps that it had finished."""
        self._saver.commit_prefill(self.current_cache)
        self._close()

    @contextlib.contextmanager
    def ending_early_on_error(self) -> Iterator[None]:
        """End early if the block raises, unless with a ``RuntimeError``. That is how MLX and torch
        report a failed evaluation, after which any array may hold garbage."""
        try:
            yield
        except (RuntimeError, GeneratorExit):
            raise
        except BaseException:
            self.end_early()
            raise

    # Requests without a reply

    def warm(self, on_step: OnStep = None) -> None:
        """Store the whole prompt. No first token waits, so this commits as it goes."""
        self.require_feedable()
        self.restore()
        if self.is_bypassed:
            return
        length = len(self.tokens)
        if not self.runner.feeds_last_token_apart:
            self._saver.plan = plan_passes(length + 1, self.position, self.runner.schedule)
        with self.ending_early_on_error():
            self.prefill(length, on_step, commit_steps=True)
        self.finish_as_fork()
        self._report_progress(on_step, length)

    def commit_cache(
        self, tokens: Tokens, cache: Cache, *, resident: bool, strict: bool = False
    ) -> bool:
        """Store a cache that the caller has filled with these tokens, which begin like the
        prompt. False if a cold run might not reach that state. Unless ``strict``, state that is not
        finite, and running out of memory, are logged and not raised."""
        if self.keys.span_at(len(tokens)) is None:
            return False
        first, runner = self.keys.spans[0], self.runner
        self._manager.fit_memory(runner.weights_nbytes)
        if runner.is_claimed:  # another model may have stored this prompt's start under our id
            query = Query(self.keys.chain(first, self.tokens[:1]), 1)
            self.refusal = self._store.misfit(query, runner.row_specs(first))
        if self.refusal is None:
            with contextlib.nullcontext() if strict else self._saver.guard():
                self._saver.commit_cache(tokens, cache, resident=resident)
        return True

    def resume_positions(self) -> tuple[list[int], list[int]]:
        """Return where this prompt needs checkpoints, and at or before where its variations do."""
        if not self.runner.needs_checkpoint:
            return [], []
        found = self.runner.boundaries(self.tokens)
        return self._storable_ends(), pinned_variations(len(self.tokens), found)

    def pin(self) -> None:
        """Pin the prompt, with the checkpoints that it or a variation of it would resume from.
        If one rank cannot, none keeps a new pin."""
        is_new = self.runner.ranks.size > 1 and not self._is_pinned(self.keys.prompt_chain())
        try:
            with self.runner.ranks.together():
                self._pin()
        except CacheError:
            if is_new:
                self._store.unpin(self.keys.prompt_chain())
            raise
        self._unpin_earlier()  # that pin would hold the same state twice

    def _pin(self) -> None:
        runner, length = self.runner, len(self.tokens)
        chain = self.keys.prompt_chain()
        how = *self.resume_positions(), runner.window, self.keys.label()
        if self.refusal or not (self._storable_ends() and self._store.pin(chain, *how)):
            why = self.refusal or (
                f"its {length} tokens do not fit within memory_limit or disk_limit, "
                "beside what is pinned already"
            )
            raise CacheError(f"cannot pin the prompt: {why}")

    def unpin(self) -> bool:
        """Release the prompt's pin, and tell whether it had one. Every rank must call it."""
        return self._unpin_earlier() | self._store.unpin(self.keys.prompt_chain())

    def _unpin_earlier(self) -> bool:
        """Release an earlier release's pins of the prompt, unless a check shows that they are
        another model's. A pin that cannot be checked serves no model."""
        released = False
        for earlier in () if self.is_bypassed else self.keys.earlier:
            chain = self.keys.prompt_chain(earlier)
            is_pinned = self._store.has_earlier(chain.namespace) and self._is_pinned(chain)
            if any(self.runner.ranks.gather(is_pinned)):
                is_foreign = self._replay(earlier).verdict() is ReplayVerdict.OTHER_MODEL
                released |= not is_foreign and self._store.unpin(chain)
        return released

    def _is_pinned(self, chain: Chain) -> bool:
        return any(pin.id == prompt_id(chain.key) for pin in self._store.pins())

    def _storable_ends(self) -> list[int]:
        length = len(self.tokens)
        return [end for end in (length - 1, length) if self.keys.span_at(end)]

    def _resume(self, match: Match, cache: Cache) -> None:
        is_on = self.stores and self.refusal is None
        self._saver = StateSaver(
            self._manager,
            self.runner,
            self.keys,
            match,
            is_on=is_on,
            marks=self._marks,
            has_other_endings=self._has_other_endings,
        )
        self._cache, self.position = cache, match.cached_tokens

    def _is_commit_due(self) -> bool:
        """Ranks commit at the same positions, or they would have no checkpoint in common."""
        return any(self.runner.ranks.gather(self._saver.is_commit_due()))

    def _close(self) -> None:
        self._saver.close()
        self._read_lent_cache = self._checkpoint_here = None

    def _fed_tokens(self) -> Tokens:
        return np.concatenate([self.tokens, np.array(self._reply, np.int64)])[: self.position]

    def _reasons(self, restored: Restored) -> Sequence[Reason]:
        schedule, length, limit = self.runner.schedule, len(self.tokens), None
        if self._max_skipped < length - 1:  # nothing beyond it is a cause of anything
            length, match = self._max_skipped + 1, restored.match
            if match.cached_tokens == self._max_skipped:
                return [Cause.CAPPED.of(self._max_skipped)]
            matched = min(match.matched_tokens, self._max_skipped)
            restored = replace(restored, match=replace(match, matched_tokens=matched))
        if self.keys.spans[-1].fixed_splits:
            limit = Cause.SPLIT_DEPENDENT.of(schedule.split_limit, self.runner.split_cause)
        elif schedule.quantize_from is not None and schedule.quantize_from < length:
            limit = Cause.QUANTIZED.of()
        reasons, matched = reasons_for(restored, length, limit), restored.match.matched_tokens
        if reasons and matched < length - 1 and not restored.fault:
            chains, model = self.keys.readable_chains(), label_name(self.runner.name)
            if other := other_origin(self._store, chains, matched, model, self.keys.origin):
                # It takes the place of saying that nothing is stored, unless it is only a hint.
                is_hint = other.cause is Cause.EARLIER_ORIGIN or reasons[0].cause is Cause.EVICTED
                reasons = [*reasons, other] if is_hint else [other, *reasons[1:]]
        return reasons

    def _report_progress(self, on_step: OnStep, done: int) -> None:
        try:
            if on_step:
                on_step(done, len(self.tokens))
        except BaseException:  # the caller cancels, and all that has run is sound
            self.end_early()
            raise

    def _end_step(self, *, commit: bool) -> None:
        saver = self._saver
        saver.set_aside_if_span_ends(self._cache)
        try:
            self.runner.end_step(self._cache)
        except Exception:  # mlx-lm refuses an option only now, and a mistake stores nothing
            saver.close()
            raise
        if commit and (self.position in saver.plan.checkpoints or not saver.is_capturing):
            saver.commit_prefill(self.current_cache)
