"""The loop that runs many sequences on one model: ``add`` a sequence, and ``step``.

It has no thread. ``offline`` steps it on the caller's, and ``EngineThread`` on one of its own.
"""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx

from mlx_cache.engine import policy
from mlx_cache.engine.decoding import BatchDecoder
from mlx_cache.engine.drafts.drafter import MAX_DRAFT_TOKENS
from mlx_cache.engine.drafts.lookup import LookupDrafter
from mlx_cache.engine.drafts.trial import DraftVerdict, draft_verdict
from mlx_cache.engine.jobs import Job, Progress, Stored
from mlx_cache.engine.memory import MemoryBound
from mlx_cache.engine.pace import Pace
from mlx_cache.engine.policy import (
    Admit,
    CommitCaptures,
    Decode,
    Phase,
    Prefill,
    PrefillTogether,
    Priority,
    Suspend,
)
from mlx_cache.engine.rank_channel import RankChannel, step_as_data, step_from_data
from mlx_cache.engine.sequence import LiveSequence
from mlx_cache.models import measuring, shards
from mlx_cache.models.batching.batches import Batching
from mlx_cache.models.batching.prefills import new_shared_prefill
from mlx_cache.models.footprint import Footprint, tightest
from mlx_cache.models.runner import MLXRunner
from mlx_cache.reuse.manager import StoreManager

if TYPE_CHECKING:
    from mlx_cache.models.vision.prompt import VisionPrompt
    from mlx_cache.models.vision.runner import VLMRunner

logger = logging.getLogger("mlx_cache")

_OVERLAP_S = 60.0  # for this long after requests have overlapped, another is expected at any time
_NO_LIMIT_S = 1e9
_PIPELINE_STEP_S = 2.5  # Metal kills a command buffer that has waited 5 s for another stage


@dataclass(frozen=True)
class Limits:
    total_nbytes: int
    step_s: float | None = 0.5  # the longest pause of a reply; None for an offline batch
    max_running: int = 32
    max_prefilling: int = 8
    batching: Batching | None = None  # None for the best exact way
    owns_device: bool = True  # if not, MLX's limit on its pool and its count of the peak are left
    owns_process: bool = True  # no other thread uses MLX


class Measured(NamedTuple):
    """What a core has found out about the memory and the speed of the model with that digest."""

    digest: str
    footprint: Footprint
    pace: Pace


class EngineCore:
    """A model with its sequences. Rank 0 calls ``step``, which decides. The other ranks ``add`` the
    same sequences, and ``obey`` what it sends them."""

    def __init__(
        self,
        runner: MLXRunner,
        limits: Limits,
        manager: StoreManager | None,
        channel: RankChannel,
        counts: Counter[str],
        max_tokens: int = 1 << 20,
        vision: "VLMRunner | None" = None,
        measured: Measured | None = None,
    ) -> None:
        """``manager`` must be set before the first sequence. ``max_tokens`` is the model's context
        length, which the passes that measure its costs stay within. They are left out if an earlier
        core has ``measured`` the same model under the same limits."""
        self.runner, self.manager, self.channel = runner, manager, channel
        self.bound = MemoryBound(limits.total_nbytes, runner.weights_nbytes)
        self.sequences: dict[int, LiveSequence] = {}  # by id
        self.prefill_s, self.decode_s, self.num_decode_steps = 0.0, 0.0, 0  # in all
        self._limits, self._counts, self._ids = limits, counts, itertools.count()
        self._ranks, self._step_s = runner.ranks, limits.step_s or _NO_LIMIT_S
        self._is_pipeline = shards.is_pipeline(runner.target.model)
        room_nbytes, digest = self.bound.shared_nbytes, runner.target.digest
        if measured is None or measured.digest != digest:
            footprint = _footprint(runner, limits, max_tokens, room_nbytes, pace := Pace())
            measured = Measured(digest, footprint, pace)
        self.measured, self._pace, runner.footprint = measured, measured.pace, measured.footprint
        self.footprint, self._tower = runner.footprint, vision and vision.tower
        if vision:
            vision.footprint = measuring.after_trial(vision, runner.footprint)
        gathered = self._ranks.gather([dataclasses.astuple(self.footprint), room_nbytes])
        if self._ranks.rank == 0:
            self.footprint = tightest([(Footprint(*own), room) for own, room in gathered])
        self._draft_verdict = None if limits.step_s is None else _tried_drafts(runner, room_nbytes)
        self._decoder = self._new_decoder()
        self._shared_prefill = new_shared_prefill(runner, limits.batching)
        self._overlap_until, self._step_ended = 0.0, time.perf_counter()
        self.state = policy.SchedulerState(
            *(self.footprint, room_nbytes, round(1000 * self._step_s)),
            *(limits.max_running, limits.max_prefilling),
            pads=self._decoder.pads,
            shared_pass_tokens=self._shared_prefill.max_tokens if self._shared_prefill else 0,
            is_offline=limits.step_s is None,
            max_width=1 + MAX_DRAFT_TOKENS * bool(self._draft_verdict),
        )

    def fitting_length(self, pictured: "VisionPrompt | None" = None) -> int:
        """Return the most tokens of prompt and reply that fit in memory, on any thread, with that
        prompt's pictures if one is given."""
        schedule, room, footprint = self.runner.schedule, self._room_nbytes(), self.footprint
        if pictured:
            room -= pictured.scratch_nbytes(0, policy.MIN_STEP_TOKENS)
            room -= self._tower.nbytes if self._tower else 0
            footprint = footprint.quantized_late() if pictured.is_bidirectional else footprint
        length = footprint.longest(room, policy.MIN_STEP_TOKENS)
        if schedule.split_limit is not None:
            widest = self.footprint.longest(room, schedule.step)
            length = max(min(length, schedule.split_limit), widest)
        return length

    def unforeseen_share(self) -> float:
        """Return the part of this rank's room that pins and unpredicted bytes have taken."""
        shared_nbytes, statuses = self.bound.shared_nbytes, list(self.state.sequences.values())
        more = sum(each.surplus_nbytes + each.captured_nbytes for each in statuses)
        return (shared_nbytes - self.bound.room_nbytes(self.manager) + more) / max(1, shared_nbytes)

    def _room_nbytes(self) -> int:
        """Return the bytes for sequences, reduced to match the rank with the least free."""
        theirs = self.channel.unforeseen_share
        lost = max(0.0, theirs - self.unforeseen_share()) if theirs else 0
        return self.bound.room_nbytes(self.manager) - int(lost * self.bound.shared_nbytes)

    def add(self, sequence: LiveSequence) -> None:
        status = sequence.status
        status.id = next(self._ids)
        others = list(self.sequences.values())
        if status.priority is Priority.REPLY and any(
            o.job.priority is Priority.REPLY and o.job.family != sequence.job.family for o in others
        ):
            self._overlap_until = time.monotonic() + _OVERLAP_S
        self.sequences[status.id], self.state.sequences[status.id] = sequence, status
        for each in (sequence, *others[:1]) if others else ():  # one that is alone needs no rank
            if each.status.phase is Phase.WAITING and self._ranks.rank == 0:
                with self._failing([each]):
                    each.status.position = each.request.stored_tokens()
                self._note_pace(each)
        self._find_lenders([sequence], others)

    def step(self, has_mail: Callable[[], bool] = bool) -> bool:
        """Take one step, or return False if there is none. ``has_mail`` ends a decode step."""
        state = self.state
        self._release_finished()
        claimed_nbytes = self.manager.claimed_by_others(self.bound) if self.manager else 0
        state.room_nbytes = self._room_nbytes() - claimed_nbytes
        state.expects_overlap = time.monotonic() < self._overlap_until
        now = time.perf_counter()
        policy.record_delay(state, round(1000 * (now - self._step_ended)))
        self._step_ended = now
        if (step := policy.next_step(state)) is None:
            return False
        if not isinstance(step, Decode) and self._replies():
            self.channel.give("catch_up")
            self._catch_up()
            if self._release_finished():  # what they have stored may change the next step
                return True
        self.channel.give("step", *step_as_data(step))
        self._take(step, has_mail)
        self._release_finished()
        return True

    def obey(self, name: str, *values: Any) -> None:
        """On any rank but the first, do what its ``step`` has sent."""
        match name:
            case "catch_up":
                self._catch_up()
            case "step":
                self._take(step_from_data(*values))
            case "release":
                self.release(*values)

    def _catch_up(self) -> None:
        with self._failing_replies():
            self._decoder.catch_up()

    def _take(self, step: policy.Step, has_mail: Callable[[], bool] = bool) -> None:
        state, manager, owns_device = self.state, self.manager, self._limits.owns_device
        assert manager is not None
        needed_nbytes = self._needed_nbytes(step, manager)
        is_short = manager.store.memory.nbytes + needed_nbytes > self.bound.shared_nbytes
        if is_short and isinstance(step, Admit):  # a resident that is taken over needs no new room
            admitted = self.sequences[step.id]
            held_nbytes = policy.held_nbytes(state, [admitted.status])
            needed_nbytes -= min(held_nbytes, admitted.request.resident_nbytes())
        if owns_device:
            scratch_nbytes = needed_nbytes - policy.held_nbytes(state, state.running)
            self.bound.before_step(manager, needed_nbytes, max(0, scratch_nbytes))
        else:
            self.bound.leave_room(manager, needed_nbytes)
        if isinstance(step, Decode):
            with self._failing_replies():
                self._decode(step, has_mail)
        elif isinstance(step, PrefillTogether):
            with self._failing(sequences := [self.sequences[key] for key in step.ids]):
                self._prefill_together(sequences)
        else:
            with self._failing([self.sequences[step.id]]):
                self._carry_out(step, self.sequences[step.id])
        started, self._step_ended = self._step_ended, time.perf_counter()
        policy.record(state, step, round(1000 * (seconds := self._step_ended - started)))
        self.decode_s += seconds * isinstance(step, Decode)
        self.prefill_s += seconds * isinstance(step, Prefill | PrefillTogether)
        if owns_device:
            self.bound.after_step(manager, needed_nbytes)
        self._let_store_grow()

    def _needed_nbytes(self, step: policy.Step, manager: StoreManager) -> int:
        """Return what the step needs. A tower that no picture needs stays only if it displaces
        nothing."""
        nbytes, tower = policy.needed_nbytes(self.state, step), self._tower
        if not (tower and tower.is_loaded):
            return nbytes
        admitted = [self.state.sequences[step.id]] if isinstance(step, Admit) else []
        if any(each.tower_nbytes for each in (*self.state.running, *admitted)):
            return nbytes
        if nbytes + tower.nbytes + manager.store.memory.nbytes <= self.bound.shared_nbytes:
            return nbytes + tower.nbytes
        tower.release()
        return nbytes

    def _release_finished(self) -> bool:
        """Release the sequences whose jobs are over, and tell whether there were any."""
        if finished := [key for key, each in self.sequences.items() if each.job.is_over]:
            self.channel.give("release", finished)  # which fails if their last collective did
            self.release(finished)
        return bool(finished)

    def release(self, ids: list[int]) -> None:
        """Store those sequences, and forget them."""
        for key in ids:
            if (sequence := self.sequences.get(key)) is None:  # it has failed with another
                continue
            with self._failing([sequence]):
                if sequence.status.phase is Phase.DECODING:
                    self._decoder.leave(sequence)
                if sequence.status.phase is not Phase.WAITING:
                    sequence.store()
                self._forget(sequence)
            if self.runner.needs_checkpoint:  # its checkpoints would stay in the pool
                mx.clear_cache()
        self._let_store_grow()

    def abandon(self) -> None:
        """Forget every sequence, and store nothing of any."""
        for sequence in list(self.sequences.values()):
            sequence.request.abandon()
            self._forget(sequence)

    def _let_store_grow(self) -> None:
        """Give the store the room of a prefill's scratch, which is not held between steps."""
        if self.manager:
            self.bound.leave_room(self.manager, self._needed_nbytes(Decode(), self.manager))

    def _carry_out(
        self, step: Admit | Prefill | CommitCaptures | Suspend, sequence: LiveSequence
    ) -> None:
        status = sequence.status
        match step:
            case Admit(lender=lender, shared_tokens=length):
                lending = None if lender is None else self.sequences[lender]
                self._counts["shared_tokens"] += sequence.admit(lending, length, self._pace.saved_s)
                self._find_lenders(self.sequences.values(), [sequence])
                if lending:
                    self._note_captures(lending)
                self._after_prefill(sequence)
            case Prefill() if sequence.see_next_picture(step.num_tokens, self._step_s / 2):
                self._after_prefill(sequence)  # the tower has had a step of its own
            case Prefill():
                self._prefill(sequence, step)
                self._after_prefill(sequence)
            case CommitCaptures():
                sequence.request.economize()
                status.captured_nbytes = 0
            case Suspend():
                if status.phase is Phase.DECODING:
                    self._decoder.leave(sequence)
                sequence.suspend()
                self._replace_lender(sequence)
                self._find_lenders([sequence], self.sequences.values())
                mx.clear_cache()
                self._counts["suspensions"] += status.priority is not Priority.IDLE

    def _prefill(self, sequence: LiveSequence, step: Prefill) -> None:
        status, started, before = sequence.status, time.perf_counter(), mx.get_active_memory()
        # Beside other requests, one large commit after the first token would stall the others.
        commits_steps = len(self.sequences) > 1 or not sequence.job.max_tokens
        step = dataclasses.replace(step, num_tokens=sequence.step_tokens(step.num_tokens))
        sequence.prefill(step.num_tokens, is_fork=step.ends_at_fork, commits_steps=commits_steps)
        self._pace.observe(step.num_tokens, status.position, time.perf_counter() - started)
        scratch_nbytes = mx.get_peak_memory() - max(before, mx.get_active_memory())
        if self._limits.owns_device:
            self._learn(step.num_tokens, status.position, scratch_nbytes)
        if status.position < status.prefill_end:
            sequence.job.tell(Progress(status.position, len(sequence.request.tokens)))

    def _learn(self, width: int, end: int, scratch_nbytes: int) -> None:
        """Make the next steps narrower if this one took more than was predicted. What is added for
        that fades, so that one odd step does not narrow all later ones."""
        measured = self.footprint
        missed_nbytes = scratch_nbytes - measured.scratch(width, end)
        earlier = self.state.footprint.width_nbytes - measured.width_nbytes
        added = max(-(-missed_nbytes // max(width, policy.MIN_STEP_TOKENS)), earlier * 3 // 4)
        self.state.footprint = dataclasses.replace(
            measured, width_nbytes=measured.width_nbytes + added
        )

    def _prefill_together(self, sequences: list[LiveSequence]) -> None:
        rows = [each.remaining_prefill() for each in sequences]
        assert self._shared_prefill is not None
        self._shared_prefill(rows)
        for sequence, row in zip(sequences, rows, strict=True):
            sequence.on_shared_pass(row)
            self._after_prefill(sequence)

    def _after_prefill(self, sequence: LiveSequence) -> None:
        status, request = sequence.status, sequence.request
        self._note_bytes(sequence, measuring.cache_nbytes(request.cache))
        if status.position < status.prefill_end:
            self._note_pace(sequence)
        elif sequence.job.max_tokens:
            self._decoder.join(sequence)
            status.phase = Phase.DECODING
            self._note_captures(sequence)
        else:
            sequence.store()
            self._forget(sequence)
            sequence.job.tell(Stored())

    def _decode(self, step: Decode, has_mail: Callable[[], bool]) -> None:
        replies = self._replies()
        first = [each for each in replies if each.status.position == each.status.prefill_end]
        ends = {each.status: each.status.position + step.max_tokens for each in replies}
        while all(status.position < end for status, end in ends.items()):
            self._decoder.step(step.max_width)
            self.num_decode_steps += 1
            if self._decoder.agree_to_pause(has_mail() or any(j.is_over for j in self.jobs())):
                break
        for sequence in first if self.runner.needs_checkpoint else ():
            cache = sequence.request.current_cache()  # a ring has dropped its last step's rows
            self._note_bytes(sequence, measuring.cache_nbytes(cache, is_evaluated=False))
        for sequence in replies if self.runner.needs_checkpoint else ():
            self._note_captures(sequence)

    def _note_bytes(self, sequence: LiveSequence, cache_nbytes: int) -> None:
        status, embeddings = sequence.status, sequence.request.embeddings
        cache_nbytes += 0 if embeddings is None else embeddings.nbytes
        predicted = self.footprint.held(status.reserved_tokens)
        sequence.note_surplus(max(0, cache_nbytes - predicted))
        self._note_captures(sequence)

    def _note_captures(self, sequence: LiveSequence) -> None:
        """The footprint has room for the latest recurrent checkpoint of a prefill."""
        status, runner = sequence.status, self.runner
        is_replying = status.phase is Phase.DECODING
        is_spare = not runner.window and status.position <= status.prefill_end
        captured_nbytes = sequence.request.captured_nbytes(is_replying=is_replying)
        status.captured_nbytes = max(0, captured_nbytes - is_spare * runner.checkpoint_nbytes)

    def _note_pace(self, sequence: LiveSequence) -> None:
        status = sequence.status
        status.tokens_per_s = self._pace.tokens_per_s(status.position, self._step_s)
        if self._is_pipeline and status.fixed_width is None:
            width = _PIPELINE_STEP_S * self._pace.tokens_per_s(status.position, _PIPELINE_STEP_S)
            end = status.position + max(policy.MIN_STEP_TOKENS, int(width))
            status.next_cut = min(status.next_cut, end)

    def _find_lenders(
        self, borrowers: Iterable[LiveSequence], lenders: Iterable[LiveSequence]
    ) -> None:
        """Give each waiting borrower the best running lender. Of equal ones, the furthest wins."""
        running = [
            each
            for each in (lenders if self._ranks.rank == 0 else ())
            if each.status.phase is not Phase.WAITING and each.job.priority is not Priority.IDLE
        ]
        running.sort(key=lambda each: -each.status.position)
        num_waiting = len(self.sequences) - len(self.state.running)
        for borrower in borrowers:
            status = borrower.status
            for lender in running if status.phase is Phase.WAITING else ():
                least = status.least_useful_loan(num_waiting)
                if (length := borrower.can_borrow(lender, least)) >= least:
                    status.lender, status.borrowable_tokens = lender.status, length

    def _replace_lender(self, sequence: LiveSequence) -> None:
        """Let the borrowers of a sequence that no longer runs go on from what it has stored."""
        borrowers = [s for s in self.sequences.values() if s.status.lender is sequence.status]
        for each in borrowers:
            each.status.lender, each.status.borrowable_tokens = None, 0
            each.status.position = each.request.stored_tokens()
        self._find_lenders(borrowers, self.sequences.values())

    def _forget(self, sequence: LiveSequence) -> None:
        key = sequence.status.id
        del self.sequences[key], self.state.sequences[key]
        self._replace_lender(sequence)
        sequence.job.is_over = True
        sequence.job.released.set()

    def _replies(self) -> list[LiveSequence]:
        return [each for each in self.sequences.values() if each.status.phase is Phase.DECODING]

    def _failing_replies(self) -> contextlib.AbstractContextManager[None]:
        return self._failing(self._replies())

    @contextlib.contextmanager
    def _failing(self, sequences: list[LiveSequence]) -> Iterator[None]:
        """Fail these sequences if the block raises, and store nothing of them, since their arrays
        may hold garbage. One reply takes the others with it, since they share the batch. An offline
        batch fails whole, and so do several ranks, which cannot tell which collective is next."""
        try:
            yield
        except Exception as error:
            if self._ranks.size > 1 or self.state.is_offline:
                raise
            logger.exception("the model failed")
            if any(each.status.phase is Phase.DECODING for each in sequences):
                sequences = list(dict.fromkeys([*sequences, *self._replies()]))
                self._decoder = self._new_decoder()
            for sequence in (each for each in sequences if each.status.id in self.sequences):
                sequence.request.abandon()
                self._forget(sequence)
                sequence.job.tell(error.with_traceback(None))
            mx.clear_cache()

    def _new_decoder(self) -> BatchDecoder:
        return BatchDecoder(self.runner, self._limits.batching, self._draft_verdict)

    def jobs(self) -> list[Job]:
        """List the jobs that have not been released. Any thread may call this."""
        return [sequence.job for sequence in list(self.sequences.values())]


def _tried_drafts(runner: MLXRunner, room_nbytes: int) -> DraftVerdict | None:
    """Try the model's drafts and time them. Return None if the decoder need not think of drafts."""
    if not all(runner.ranks.gather(runner.options.drafts or runner.has_drafter)):
        return None
    (verdict := draft_verdict(runner)).measure(runner, room_nbytes)
    logger.info("drafts are %s", verdict.describe())
    return None if verdict.refusal and not runner.draft else verdict


def _footprint(
    runner: MLXRunner, limits: Limits, max_tokens: int, room_nbytes: int, pace: Pace
) -> Footprint:
    """Measure the model, unless only a batch is awaited. After a restart every request may be a
    hit, so these passes also give the first pace."""
    if limits.step_s is None:
        found = measuring.estimate(runner.layouts, runner.options, room_nbytes)
        found = measuring.after_trial(runner, found)
    else:
        measure = measuring.measure if limits.owns_process else measuring.measure_beside_others
        found = measure(runner, max_tokens, room_nbytes, pace.observe)
    return with_lookup(found) if runner.options.drafts else found


def with_lookup(found: Footprint) -> Footprint:
    """Add the index of a sequence's own text, from which its drafts come."""
    fixed_nbytes = LookupDrafter.nbytes_for(0)
    token_nbytes = LookupDrafter.nbytes_for(1) - fixed_nbytes
    return dataclasses.replace(
        found,
        state_nbytes=found.state_nbytes + fixed_nbytes,
        token_nbytes=found.token_nbytes + token_nbytes,
        quantized_token_nbytes=found.quantized_token_nbytes
        and found.quantized_token_nbytes + token_nbytes,
    )
