"""The replies that are being generated, together in one batch."""

import functools
from collections import deque
from dataclasses import dataclass
from enum import IntFlag
from typing import Any

import mlx.core as mx

from mlx_cache.engine.drafts.following import FollowingDrafter
from mlx_cache.engine.drafts.speculation import Speculation
from mlx_cache.engine.drafts.trial import DraftVerdict
from mlx_cache.engine.sequence import LiveSequence
from mlx_cache.layers.state import Cache, make_room
from mlx_cache.models.batching.batches import Batching, MixedBatch, batching_verdict
from mlx_cache.models.ranks import MLXRanks
from mlx_cache.models.runner import MLXRunner, as_array
from mlx_cache.reuse.passes import SPARE_TOKENS

_CLEAR_POOL_STEPS = 256  # as in mlx-lm


class _Wish(IntFlag):
    """What rank 0 wants. It travels with a step's tokens, so that no rank has to wait for it."""

    NONE, PAUSE, DRAFTS = 0, 1, 2


@dataclass(eq=False)
class _Member:
    sequence: LiveSequence
    cache: Cache  # with a draft model's layers, which the batch does not see
    token: mx.array  # the next to feed, of shape (1,)
    logprobs: mx.array | None = None  # from which it was drawn; None for the prompt's last
    is_told: bool = False
    speculation: Speculation | None = None
    num_rows: int = 0  # that its cache is known to have room for


class BatchDecoder:
    """As mlx-lm does, it starts the pass that feeds a token before it waits for that token, so the
    device is never idle. A reply's last token is fed too, for the next turn to go on from.

    A member that drafts has a pass of its own, and takes no part in the batch's.
    """

    def __init__(
        self, runner: MLXRunner, batching: Batching | None, verdict: DraftVerdict | None
    ) -> None:
        """Without a ``verdict``, no reply drafts."""
        batching = None if runner.draft and batching is Batching.PADDED else batching
        self._batch, self._verdict = MixedBatch(runner, batching), verdict
        self.pads = batching is Batching.PADDED and batching_verdict(runner).allows_padding
        self._members: dict[LiveSequence, _Member] = {}
        self._num_steps, self._ranks = 0, runner.ranks
        self._wish = _Wish.NONE
        self._wishes = deque[mx.array](maxlen=2)  # as sent with the last two steps' tokens

    def join(self, sequence: LiveSequence) -> None:
        """Add a sequence whose cache holds all but the prompt's last token."""
        request, (cache, runner) = sequence.request, sequence.for_decoding()
        if sequence.sampler.processors:
            sequence.sampler.begin(as_array(request.inputs[:-1]))
        self._batch.add(sequence, runner.target_layers(cache), runner)
        member = self._members[sequence] = _Member(sequence, cache, as_array(request.inputs[-1:]))
        if self.pads and len(self._members) > 1:  # their caches are merged at the next step
            for each in self._members.values():
                self._stop_drafting(each)
        elif self._verdict:
            member.speculation = _new_speculation(sequence, runner, cache, self._verdict)
            request.lend_cache(member.speculation.settled_copy)
        else:
            self._stop_drafting(member)

    def leave(self, sequence: LiveSequence) -> None:
        """Give the request its cache back. A member whose job is over stays until this call."""
        member = self._members.pop(sequence)
        if member.speculation:
            member.speculation.settle()
        layers = self._batch.remove(sequence)
        request = sequence.request
        request.adopt_cache(request.current_cache() if sequence.runner.draft else layers)

    def step(self, max_width: int = 1) -> None:
        """Give every reply a token, and then the rest of its draft as far as the sampler agrees.
        No pass has more than ``max_width`` tokens of one reply."""
        members = list(self._members.values())
        is_first = any(member.logprobs is None for member in members)
        self._advance(members, max_width)
        self._num_steps += 1
        if self._num_steps % _CLEAR_POOL_STEPS == 0:
            mx.clear_cache()
        while not self._has_ended() and (members := list(filter(self._is_drafted, members))):
            self._advance(members, 1)
        if is_first and not self._has_ended():
            self.catch_up()  # a first token does not wait for the next pass to be built
        self._feed_last_tokens()

    def catch_up(self) -> None:
        """Tell each job the token that is being computed for it, before other work delays it."""
        for member in self._members.values():
            self._tell(member)
        self._feed_last_tokens()

    def _feed_last_tokens(self) -> None:
        """Feed the tokens that have ended their replies, and have only been told."""
        members = list(self._members.values())
        if any(each.is_told and each.sequence.has_ended for each in members):
            self._advance([m for m in members if m.is_told or not m.sequence.has_ended], 1)

    def agree_to_pause(self, is_wanted: bool) -> bool:
        """Tell whether a run of steps ends here. Every rank gets the same answer."""
        if self._ranks.size == 1 or self._has_ended():
            return is_wanted or self._has_ended()
        is_agreed = self._is_wished(_Wish.PAUSE)
        self._set_wish(_Wish.PAUSE, is_wanted and not is_agreed)
        return is_agreed

    def _advance(self, members: list[_Member], max_width: int) -> None:
        """Feed each of these members its token, and draw the next."""
        for member in members:
            self._make_room(member, max_width)
            member.sequence.follow_reader()
            is_behind = member.speculation is not None and member.speculation.has_backlog
            can_undo = not (self.pads or is_behind)
            member.sequence.request.before_step(can_undo=can_undo, can_lend=True)
        own = self._own_logits(members, max_width)
        shared = {member.sequence: member for member in members if member not in own}
        logits = [self._batch.step({key: m.token for key, m in shared.items()})] if shared else []
        for member in shared.values():
            if member.speculation:
                member.speculation.on_shared_step(member.token)
        members, logits = [*shared.values(), *own], [*logits, *own.values()]
        drawn = self._sample(members, mx.concatenate(logits) if own else logits[0])
        for member, (token, logprobs) in zip(members, drawn, strict=True):
            sequence = member.sequence
            sequence.status.position += 1
            if member.logprobs is not None:
                fed = self._tell(member)
                is_end = fed in sequence.runner.tokenizer.eos_token_ids
                is_cut = (
                    sequence.job.is_resumable and len(sequence.reply) == sequence.job.max_tokens
                )
                sequence.request.on_token(fed, is_end_token=is_end or is_cut)
            member.token, member.logprobs, member.is_told = token, logprobs, False

    def _make_room(self, member: _Member, width: int) -> None:
        """Grow a cache before the pass that would, so that only one array is held twice."""
        status, runner = member.sequence.status, member.sequence.runner
        needed = min(status.position + width, status.max_length)
        if needed > member.num_rows and not runner.target.layout.refusal:
            member.num_rows = make_room(member.cache, needed, needed + SPARE_TOKENS // 2)

    def _own_logits(self, members: list[_Member], max_width: int) -> dict[_Member, mx.array]:
        """Return the logits of the members that need no place in the batch's pass."""
        own: dict[_Member, mx.array] = {}
        free = {}  # those whose token is not in a pass already
        is_due = any(each.speculation and each.speculation.is_ahead for each in members)
        for member in members:
            if speculation := member.speculation:
                if self._is_drafted(member):
                    own[member] = speculation.take()
                else:
                    speculation.settle()
                    free[member] = speculation
        for member, draft in self._choose(free, max_width - 1, is_due=is_due).items():
            if own and self._ranks.size > 1:  # in order, so that the ranks pair their collectives
                mx.async_eval(*own.values())
            own[member] = free[member].verify(self._tell(member), draft)
        if own and self._ranks.size > 1:
            mx.async_eval(*own.values())
        if len(self._members) == 1 and free and not own:
            own = {member: each.step(member.token) for member, each in free.items()}
        return own

    def _choose(
        self, free: dict[_Member, Speculation], max_tokens: int, *, is_due: bool
    ) -> dict[_Member, list[int]]:
        """Rank 0 picks the drafts, if some are promising enough to wait for the tokens."""
        if not (free and max_tokens and self._verdict):
            return {}
        # A draft's pass is added to the batch's step, so it must beat the rate of the whole batch.
        count, costs, is_leading = len(self._members), self._verdict.costs, self._ranks.rank == 0
        least_rate = 1.0 if count == 1 else 1 + count / costs.of(count)
        if least_rate * costs.of(max_tokens + 1) > max_tokens + 1 and count > 1:
            is_leading = False  # not even a draft that is kept whole would
        is_promising = is_leading and any(each.is_promising(least_rate) for each in free.values())
        if self._ranks.size > 1:
            self._set_wish(_Wish.DRAFTS, is_promising)
            is_promising = self._is_wished(_Wish.DRAFTS)
        if not (is_due or is_promising):
            return {}
        drafts = []
        for member, speculation in free.items():
            token, may_draft = self._tell(member), is_leading and not member.sequence.has_ended
            drafts.append(speculation.choose(token, max_tokens, least_rate) if may_draft else [])
        agreed = zip(free, self._ranks.gather(drafts)[0], strict=True)
        return {member: draft for member, draft in agreed if draft}

    def _is_drafted(self, member: _Member) -> bool:
        speculation = member.speculation
        return bool(speculation and speculation.is_ahead and speculation.holds(self._tell(member)))

    def _stop_drafting(self, member: _Member) -> None:
        if member.speculation:
            member.speculation.settle()
        sequence, member.speculation = member.sequence, None
        if self.pads:
            member.cache = []  # or the rows would be held twice once they are merged
        sequence.request.lend_cache(functools.partial(self._batch.cache_of, sequence))

    def _has_ended(self) -> bool:
        return any(sequence.has_ended for sequence in self._members)

    def _sample(self, members: list[_Member], logits: mx.array) -> list[tuple[mx.array, mx.array]]:
        """Return each member's next token and the log-probabilities that it was drawn from."""
        if self._ranks.size > 1:  # before the samplers, which only rank 0 has, enter the graph
            mx.async_eval(logits)
        self._await_constrained(members, logits)
        plain = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        tokens = list(mx.split(mx.argmax(plain, axis=-1), len(members)))
        rows = list(mx.split(plain, len(members)))
        arrays: list[Any] = []
        for row, member in enumerate(members):
            sequence, sampler = member.sequence, member.sequence.sampler
            if sequence.runner.options.kv_bits is not None:
                sequence.runner.end_step(member.cache)
                layers = self._batch.cache_of(sequence)
                layers[:] = member.cache[: len(layers)]
            is_processed = sampler.processors or sampler.is_constrained
            if is_processed:
                processed = _processed(sequence, member.token, logits[row : row + 1])
                rows[row] = processed - mx.logsumexp(processed, keepdims=True)
            if is_processed or not sampler.is_greedy:
                tokens[row] = sampler(rows[row])
                arrays += sampler.state
            arrays += [] if sequence.job.sampling.top_logprobs is None else [rows[row]]
        _draw_with_callers_sampler([member.sequence for member in members], tokens, rows)
        if isinstance(self._ranks, MLXRanks):
            # Only rank 0 has the samplers. Other Macs might also round a near tie another way.
            own = mx.concatenate([*tokens, mx.array([self._wish], mx.uint32)])
            *tokens, wish = mx.split(self._ranks.of_first(own), len(own))
            self._wishes.append(wish)
        mx.async_eval(tokens, arrays, list(self._wishes))
        return list(zip(tokens, rows, strict=True))

    def _set_wish(self, wish: _Wish, is_wanted: bool) -> None:
        self._wish = self._wish | wish if is_wanted else self._wish & ~wish

    def _is_wished(self, wish: _Wish) -> bool:
        return len(self._wishes) == 2 and bool(int(self._wishes[0]) & wish)

    def _await_constrained(self, members: list[_Member], logits: mx.array) -> None:
        """Wait for the tokens that grammars need for their masks. The pass is started first, so
        that the masks are computed while the device runs."""
        constrained = [each for each in members if each.sequence.sampler.is_constrained]
        if constrained:
            mx.async_eval(logits)
        for member in constrained:
            self._tell(member)

    def _tell(self, member: _Member) -> int:
        """Wait for the member's token, tell its job if that has not been done, and return it."""
        token = int(member.token.item())  # type: ignore[arg-type]
        if not member.is_told and member.logprobs is not None:
            member.is_told = True
            is_drafted = bool(member.speculation and member.speculation.holds(token))
            member.sequence.tell_token(token, member.logprobs, is_drafted=is_drafted)
        return token


def _new_speculation(
    sequence: LiveSequence, runner: MLXRunner, cache: Cache, verdict: DraftVerdict
) -> Speculation:
    job, prediction = sequence.job, None
    if job.prediction is not None:
        prediction = FollowingDrafter(job.prediction)
        for token in sequence.reply:  # from before a suspension
            prediction.extend(token)
    speculation = Speculation(
        *(sequence.request, runner, cache, job.max_tokens - len(sequence.reply)),
        looks_up=runner.options.drafts and job.sampling.drafts,
        max_model_tokens=job.sampling.num_draft_tokens,
        is_repeatable=sequence.sampler.is_greedy or job.sampling.seed is not None,
        prediction=prediction,
    )
    speculation.verdict.try_out(runner)  # mlx-vlm's model, for pictures, has a verdict of its own
    speculation.verdict.costs = verdict.costs
    return speculation


def _draw_with_callers_sampler(
    sequences: list[LiveSequence], tokens: list[mx.array], logprobs: list[mx.array]
) -> None:
    """Replace the tokens. As in mlx-lm's batch, one call draws them all, in the prompts' order."""
    rows = [row for row, sequence in enumerate(sequences) if sequence.job.sampling.sampler]
    rows.sort(key=lambda row: sequences[row].status.id)
    if rows and (draw := sequences[rows[0]].job.sampling.sampler):
        drawn = draw(mx.concatenate([logprobs[row] for row in rows])).astype(mx.uint32)
        for row, token in zip(rows, drawn.reshape(-1, 1), strict=True):
            tokens[row] = token


def _processed(sequence: LiveSequence, fed: mx.array, logits: mx.array) -> mx.array:
    sampler, job = sequence.sampler, sequence.job
    if sampler.processors:
        logits = sampler.processed(fed, logits)
    if sampler.is_constrained and not job.is_over:
        logits = sampler.masked(sequence.reply, logits)
        if sampler.failure:  # its cache is sound, so it leaves as a cancelled job does
            job.is_over = True
            job.tell(sampler.failure.with_traceback(None))
    return logits
