"""Carrying out the policy's steps on one loaded model. All of it runs on the model's thread."""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import mlx.core as mx

from mlx_cache.engine import costs, policy
from mlx_cache.engine.decoding import BatchDecoder, Decoder, DraftDecoder
from mlx_cache.engine.footprint import Footprint, tightest
from mlx_cache.engine.jobs import Job, Progress, Stored
from mlx_cache.engine.memory import MemoryBound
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
from mlx_cache.engine.rank_channel import RankChannel, job_as_data, step_as_data
from mlx_cache.engine.sequence import LiveSequence
from mlx_cache.models.batching.batches import Batching, new_shared_prefill
from mlx_cache.models.loading.models import LoadError
from mlx_cache.models.loading.served import Loaded
from mlx_cache.models.runner import MLXRunner
from mlx_cache.reuse.manager import StoreManager

logger = logging.getLogger("mlx_cache")

_OVERLAP_S = 60.0  # for this long after requests have overlapped, another is expected at any time


@dataclass(frozen=True)
class Limits:
    total_nbytes: int
    step_s: float = 0.5
    max_running: int = 32
    max_prefilling: int = 8
    batching: Batching | None = None  # None for the best exact way


class EngineCore:
    """A loaded model, with its sequences. Rank 0 calls ``step``, which decides. The other ranks
    call ``add``, ``release``, ``catch_up`` and ``carry_out`` as its orders say."""

    def __init__(
        self, loaded: Loaded, limits: Limits, counts: Counter[str], orders: RankChannel
    ) -> None:
        self._orders, self._ranks = orders, loaded.runner.ranks
        self.info, self.runner, self.vision = loaded.info, loaded.runner, loaded.vision
        self.bound = MemoryBound(limits.total_nbytes, self.runner.weights_nbytes)
        self.sequences: dict[int, LiveSequence] = {}  # by id
        self._limits, self._counts, self._ids = limits, counts, itertools.count()
        self._overlap_until, self._step_ended = 0.0, time.perf_counter()
        room_nbytes = self.bound.shared_nbytes
        mx.set_cache_limit(self.bound.pool_nbytes)
        self.footprint, self._pace = costs.measure(
            self.runner, loaded.num_heads, self.info.context_length or 1 << 20, room_nbytes
        )
        gathered = self._ranks.gather([dataclasses.astuple(self.footprint), room_nbytes])
        if self._ranks.rank == 0:
            self.footprint = tightest([(Footprint(*own), room) for own, room in gathered])
        self._decoder, self._longest_tokens = self._new_decoder(), _quantizable_length(self.runner)
        self._shared_prefill = new_shared_prefill(self.runner, limits.batching)
        self.state = policy.SchedulerState(
            *(self.footprint, room_nbytes, round(1000 * limits.step_s)),
            *(limits.max_running, limits.max_prefilling),
            pads=self._decoder.pads,
            shares_passes=self._shared_prefill is not None,
        )

    def fitting_length(self, manager: StoreManager | None, beside_nbytes: int = 0) -> int:
        """Of the longest prompt and reply that fit in memory alone. On any thread."""
        schedule, room = self.runner.schedule, self._room_nbytes(manager) - beside_nbytes
        length = self.footprint.longest(room, policy.MIN_STEP_TOKENS)
        if schedule.split_limit is not None:
            widest = self.footprint.longest(room, schedule.step)
            length = max(min(length, schedule.split_limit), widest)
        return min(length, self._longest_tokens or length)

    def unforeseen_share(self, manager: StoreManager | None) -> float:
        """The part of this rank's room that holds pins, and more than its footprint says."""
        shared_nbytes, statuses = self.bound.shared_nbytes, list(self.state.sequences.values())
        more = sum(each.surplus_nbytes + each.captured_nbytes for each in statuses)
        return (shared_nbytes - self.bound.room_nbytes(manager) + more) / max(1, shared_nbytes)

    def _room_nbytes(self, manager: StoreManager | None) -> int:
        """Less what the fullest other rank has lost beyond this one."""
        theirs = self._orders.unforeseen_share
        lost = max(0.0, theirs - self.unforeseen_share(manager)) if theirs else 0
        return self.bound.room_nbytes(manager) - int(lost * self.bound.shared_nbytes)

    def add(self, sequence: LiveSequence) -> None:
        status = sequence.status
        status.id = next(self._ids)
        if self._ranks.size > 1:
            self._orders.note("add", job_as_data(sequence.job))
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

    def step(self, manager: StoreManager, has_mail: Callable[[], bool]) -> bool:
        """False if there is nothing to do. ``has_mail`` cuts a run of decode steps short."""
        state = self.state
        self.release_finished(manager)
        state.room_nbytes = self._room_nbytes(manager)
        state.expects_overlap = time.monotonic() < self._overlap_until
        now = time.perf_counter()
        policy.record_delay(state, round(1000 * (now - self._step_ended)))
        self._step_ended = now
        if (step := policy.next_step(state)) is None:
            return False
        if not isinstance(step, Decode) and self._replies():
            self._orders.give("catch_up")
            self.catch_up()
            if self.release_finished(manager):  # what they have stored may change the next step
                return True
        self._orders.give("step", *step_as_data(step))
        self.carry_out(step, manager, has_mail)
        self.release_finished(manager)
        return True

    def catch_up(self) -> None:
        with self._failing_replies():
            self._decoder.catch_up()

    def carry_out(
        self, step: policy.Step, manager: StoreManager, has_mail: Callable[[], bool] = bool
    ) -> None:
        state = self.state
        needed_nbytes = policy.needed_nbytes(state, step)
        is_short = manager.store.memory.nbytes + needed_nbytes > self.bound.shared_nbytes
        if is_short and isinstance(step, Admit):  # a resident that is taken over needs no new room
            admitted = self.sequences[step.id]
            held_nbytes = policy.held_nbytes(state, [admitted.status])
            needed_nbytes -= min(held_nbytes, admitted.request.resident_nbytes())
        self.bound.before_step(manager, needed_nbytes)
        if isinstance(step, Decode):
            with self._failing_replies():
                self._decode(step.max_steps, has_mail)
        elif isinstance(step, PrefillTogether):
            with self._failing(sequences := [self.sequences[key] for key in step.ids]):
                self._prefill_together(sequences)
        else:
            with self._failing([self.sequences[step.id]]):
                self._carry_out(step, self.sequences[step.id])
        started, self._step_ended = self._step_ended, time.perf_counter()
        policy.record(state, step, round(1000 * (self._step_ended - started)))
        self.bound.after_step(manager, needed_nbytes)
        self._let_store_grow(manager)

    def release_finished(self, manager: StoreManager) -> bool:
        """Release the sequences whose jobs are over. False if there was none."""
        if finished := [key for key, each in self.sequences.items() if each.job.is_over]:
            self._orders.give("release", finished)  # which fails if their last collective did
            self.release(finished, manager)
        return bool(finished)

    def release(self, ids: list[int], manager: StoreManager) -> None:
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
        self._let_store_grow(manager)

    def abandon(self) -> None:
        """Forget every sequence, and store nothing of any."""
        for sequence in list(self.sequences.values()):
            sequence.request.abandon()
            self._forget(sequence)

    def _let_store_grow(self, manager: StoreManager) -> None:
        """Between steps, no prefill's scratch is held."""
        manager.cap_memory(self.bound.shared_nbytes - policy.needed_nbytes(self.state, Decode()))

    def _carry_out(
        self, step: Admit | Prefill | CommitCaptures | Suspend, sequence: LiveSequence
    ) -> None:
        status = sequence.status
        match step:
            case Admit(lender=lender, shared_tokens=length):
                lending = None if lender is None else self.sequences[lender]
                self._counts["shared_tokens"] += sequence.admit(
                    lending, length, self._pace.seconds_per_token
                )
                self._find_lenders(self.sequences.values(), [sequence])
                if lending:
                    self._note_captures(lending)
                self._after_prefill(sequence)
            case Prefill() if sequence.see_next_picture(step.num_tokens):
                self._after_prefill(sequence)  # the tower has had a step of its own
            case Prefill():
                self._prefill(sequence, step)
                self._after_prefill(sequence)
            case CommitCaptures():
                sequence.request.commit_so_far()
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
        # With company, one large commit after the first token would stall the others.
        commits_steps = len(self.sequences) > 1 or not sequence.job.max_tokens
        step = dataclasses.replace(step, num_tokens=sequence.step_tokens(step.num_tokens))
        sequence.prefill(step.num_tokens, is_fork=step.ends_at_fork, commits_steps=commits_steps)
        self._pace.observe(step.num_tokens, status.position, time.perf_counter() - started)
        scratch_nbytes = mx.get_peak_memory() - max(before, mx.get_active_memory())
        footprint = self.state.footprint
        if (missed := scratch_nbytes - footprint.scratch(step.num_tokens, status.position)) > 0:
            # The prediction was too low for this device, so later steps are narrower.
            more = -(-missed // max(step.num_tokens, policy.MIN_STEP_TOKENS))
            self.state.footprint = dataclasses.replace(
                footprint, width_nbytes=footprint.width_nbytes + more
            )
        if status.position < status.prefill_end:
            sequence.job.tell(Progress(status.position, len(sequence.request.tokens)))

    def _prefill_together(self, sequences: list[LiveSequence]) -> None:
        inputs = [each.remaining_inputs() for each in sequences]
        assert self._shared_prefill is not None
        self._shared_prefill(inputs, [each.request.cache for each in sequences])
        for sequence in sequences:
            sequence.on_shared_pass()
            self._after_prefill(sequence)

    def _after_prefill(self, sequence: LiveSequence) -> None:
        status, request = sequence.status, sequence.request
        self._note_bytes(sequence, costs.cache_nbytes(request.cache))
        is_left_to_mlx_lm = self.runner.draft and request.is_bypassed and sequence.job.max_tokens
        if status.position < status.prefill_end and not is_left_to_mlx_lm:
            self._note_pace(sequence)
        elif sequence.job.max_tokens:
            self._decoder.join(sequence)
            status.phase = Phase.DECODING
        else:
            sequence.store()
            self._forget(sequence)
            sequence.job.tell(Stored())

    def _decode(self, max_steps: int, has_mail: Callable[[], bool]) -> None:
        replies = self._replies()
        first = [each for each in replies if each.status.position == each.status.prefill_end]
        for _ in range(max_steps):
            self._decoder.step()
            if self._decoder.agree_to_pause(has_mail() or any(j.is_over for j in self.jobs())):
                break
        for sequence in first:  # a ring has dropped the rows of its last prefill step
            cache = sequence.request.current_cache()
            self._note_bytes(sequence, costs.cache_nbytes(cache, is_evaluated=False))
        for sequence in replies if self.runner.needs_checkpoint else ():
            self._note_captures(sequence)

    def _note_bytes(self, sequence: LiveSequence, cache_nbytes: int) -> None:
        status, embeddings = sequence.status, sequence.request.embeddings
        cache_nbytes += 0 if embeddings is None else embeddings.nbytes
        predicted = self.footprint.held(status.reserved_tokens)
        status.surplus_nbytes = max(0, cache_nbytes - predicted) + sequence.picture_nbytes()
        self._note_captures(sequence)

    def _note_captures(self, sequence: LiveSequence) -> None:
        foreseen = (
            0 if self.runner.window else costs.CHECKPOINTS_HELD * self.runner.checkpoint_nbytes
        )
        sequence.status.captured_nbytes = max(0, sequence.request.captured_nbytes() - foreseen)

    def _note_pace(self, sequence: LiveSequence) -> None:
        status = sequence.status
        status.tokens_per_s = self._pace.tokens_per_s(status.position, self._limits.step_s)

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
        for borrower in borrowers:
            status = borrower.status
            for lender in running if status.phase is Phase.WAITING else ():
                if (length := borrower.can_borrow(lender)) >= status.least_useful_loan:
                    status.lender, status.borrowable_tokens = lender.status, length

    def _replace_lender(self, sequence: LiveSequence) -> None:
        """Those that waited for a sequence that no longer runs go on from what it has stored."""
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
        """After an exception any of their arrays may hold garbage, so nothing of them is stored.
        One reply takes the others with it, since they share the batch. Several ranks cannot tell
        any more which collective comes next, so there it ends the scheduler."""
        try:
            yield
        except Exception as error:
            if self._ranks.size > 1:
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

    def _new_decoder(self) -> Decoder:
        if self.runner.draft:
            return DraftDecoder()
        return BatchDecoder(self.runner, self._limits.batching)

    def jobs(self) -> list[Job]:
        """On any thread."""
        return [sequence.job for sequence in list(self.sequences.values())]


def _quantizable_length(runner: MLXRunner) -> int | None:
    """mlx-lm cannot quantize some caches, and would fail a whole batch when one reply got there."""
    can_quantize, start = True, runner.options.quantized_kv_start
    try:
        runner.new_cache(quantized=runner.options.kv_bits is not None)
    except NotImplementedError:
        can_quantize = False
    if all(runner.ranks.gather(can_quantize)):
        return None
    if start <= 2:
        raise LoadError(runner.name, "mlx-lm cannot apply --kv-bits to its cache")
    logger.warning(
        "mlx-lm cannot apply --kv-bits to this model's cache, so a prompt and its reply "
        "must stay under --quantized-kv-start, %d tokens",
        start,
    )
    return start - 1
