"""What the model does next. Pure functions of integers, so they are tested without a model."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum

from mlx_cache.models.footprint import Footprint
from mlx_cache.reuse.sharing import WORTH_SHARING

MIN_STEP_TOKENS = 16  # a narrower pass takes about as long
_MOST_BORROWERS = 4  # that are counted on, to make a shorter prefix worth sharing
SHORT_TOKENS = 64  # a prefill that may go ahead of another request's first token
_HEADROOM_TOKENS = 256  # each reply must be able to grow by this much before another is admitted
_PATIENCE_STEPS = 2  # for how many steps' time the oldest request lets others go first
_DECODE_DIVISOR = 4  # replies are owed a quarter of the time that each prefill step has taken
_IDLE_STEP_MS = 200
_RUN_TOKENS = 32  # the most of a reply between two decisions
_NARROW_DRAFT_WIDTH = 8  # where memory is too short for the widest
_EFFICIENT_TOKENS = 512  # in a narrower step, experts get too few rows for their fast kernel
_LEAST_SCRATCH_DIVISOR = 8  # a prefill step may always use this part of the free room


class Phase(Enum):
    WAITING = "waiting"  # it holds no memory
    PREFILLING = "prefilling"
    DECODING = "decoding"


class Priority(IntEnum):
    REPLY = 0
    WARM = 1  # a client waits, but for no reply
    IDLE = 2  # nobody waits


@dataclass(eq=False)
class SequenceStatus:
    """All that the policy knows of one sequence."""

    id: int  # counts up in the order of arrival
    prefill_end: int  # the position at which its prefill is complete
    max_length: int  # of the prompt and the reply
    priority: Priority = Priority.REPLY
    phase: Phase = Phase.WAITING
    position: int = 0  # the tokens that its cache holds; while it waits, that the store holds
    next_cut: int = 0  # where its next pass ends if it is alone
    checkpoints: Sequence[int] = ()  # where that pass takes one on its way
    fixed_width: int | None = None  # the width of its passes, if its state depends on the cuts
    can_suspend: bool = True  # if not, room for ``max_length`` is set aside when it is admitted
    awaits_first_token: bool = True
    can_share_pass: bool = False  # all that it has left can be prefilled in a pass with others
    tokens_per_s: int = 1  # of a prefill step from its position
    surplus_nbytes: int = 0  # what its cache was seen to hold beyond the prediction
    tower_nbytes: int = 0  # the vision tower's weights, while it has pictures left to embed
    captured_nbytes: int = 0  # state that it has set aside, and not yet committed
    # While it waits: the running sequence that has prefilled, or will, the most of what it lacks.
    lender: "SequenceStatus | None" = None
    borrowable_tokens: int = 0

    @property
    def tokens_left(self) -> int:
        return self.prefill_end - self.position

    @property
    def reserved_tokens(self) -> int:
        return max(self.position, self.prefill_end) + 1 if self.can_suspend else self.max_length

    def least_useful_loan(self, num_waiting: int) -> int:
        """Return how many of its tokens another lender must have, to be worth waiting for. One
        extra pass may serve several of the waiting sequences, so fewer will do in a crowd."""
        worth = self.position + WORTH_SHARING // max(1, min(num_waiting, _MOST_BORROWERS))
        return max(min(worth, self.prefill_end), self.position + 1, self.borrowable_tokens + 1)


@dataclass
class SchedulerState:
    """All that the policy knows of the engine."""

    footprint: Footprint
    room_nbytes: int  # for sequences and scratch, once the store has given up all that it can
    step_ms: int  # the longest that one step should keep other requests waiting
    max_running: int
    max_prefilling: int
    sequences: dict[int, SequenceStatus] = field(default_factory=dict)  # by id, the oldest first
    pads: bool = False  # in a batch, every cache is as long as the longest
    shared_pass_tokens: int = 0  # the longest prefill that can share its pass with others
    is_offline: bool = False  # only the whole batch is awaited, so no reply's pause matters
    max_width: int = 1  # of a pass over a token and its draft
    expects_overlap: bool = False  # requests have overlapped lately
    # ``record`` keeps these.
    stall_ms: int = 0  # in steps, since the replies last got a token
    delay_ms: int = 0  # between those steps
    decode_debt_ms: int = 0
    passed_over_ms: int = 0  # since the oldest request with prefill left last made progress

    @property
    def spare_ms(self) -> int:
        """How much longer the replies can wait, with a fifth left for their own next step."""
        return self.step_ms * 4 // 5 - self.stall_ms - self.delay_ms

    @property
    def running(self) -> list[SequenceStatus]:
        return [each for each in self.sequences.values() if each.phase is not Phase.WAITING]


@dataclass(frozen=True)
class Admit:
    """Restore a waiting sequence, with the help of a lender that has prefilled more of it."""

    id: int
    lender: int | None = None
    shared_tokens: int = 0


@dataclass(frozen=True)
class Prefill:
    id: int
    num_tokens: int
    ends_at_fork: bool = False  # a waiting sequence will go on from there


@dataclass(frozen=True)
class PrefillTogether:
    """Finish several short prefills in one pass, which reads the weights once."""

    ids: tuple[int, ...]


@dataclass(frozen=True)
class Decode:
    """Give each reply its next tokens, until one ends or a request arrives."""

    max_tokens: int = 1  # of any one reply, though its last draft may go past that
    max_width: int = 1  # of a pass over a token and its draft


@dataclass(frozen=True)
class CommitCaptures:
    """Move the state that a sequence has captured into the store, which can evict it. From then
    on it captures less."""

    id: int


@dataclass(frozen=True)
class Suspend:
    """Store a sequence's state, free its memory, and let it wait."""

    id: int


Step = Admit | Prefill | PrefillTogether | Decode | CommitCaptures | Suspend


def next_step(state: SchedulerState) -> Step | None:
    """Return the step to take now, or None if there is nothing to do."""
    running = state.running
    if step := _give_way(state, running):
        return step
    decoding = [each for each in running if each.phase is Phase.DECODING]
    admission = _Admission(state, running)
    chosen = _next_to_prefill(state, running, admission)
    if chosen is None:
        max_tokens = _RUN_TOKENS if _fits(state, running, _RUN_TOKENS) else 1
        return Decode(max_tokens, _draft_width(state, running)) if decoding else None
    if decoding and not state.is_offline and _is_decode_due(state, chosen, decoding):
        return Decode(1, _draft_width(state, running))
    if chosen.phase is Phase.WAITING:
        lender_id = chosen.lender.id if chosen.lender else None
        return Admit(chosen.id, lender_id, chosen.borrowable_tokens)
    return _together(state, chosen, running, admission) or _prefill(state, chosen, running)


def record(state: SchedulerState, step: Step, elapsed_ms: int) -> None:
    """Note the time that a step took, once the board shows what it did."""
    elapsed_ms = max(1, elapsed_ms)
    ids = step.ids if isinstance(step, PrefillTogether) else ()
    ids = (step.id,) if isinstance(step, Admit | Prefill) else ids
    moved = [state.sequences[key] for key in ids if key in state.sequences]
    others = (each for each in state.sequences.values() if each not in moved)
    if not any(each.phase is Phase.DECODING for each in others):
        state.stall_ms = state.delay_ms = state.decode_debt_ms = 0
    elif isinstance(step, Decode):
        state.stall_ms = state.delay_ms = 0
        state.decode_debt_ms = max(0, state.decode_debt_ms - elapsed_ms)
    else:
        state.stall_ms += elapsed_ms
        debt_ms = state.decode_debt_ms + elapsed_ms // _DECODE_DIVISOR
        state.decode_debt_ms = min(debt_ms, max(state.step_ms, elapsed_ms) // _DECODE_DIVISOR)
    oldest = _oldest(state)
    is_served = oldest is None or any(
        (isinstance(step, Prefill) or each.phase is Phase.DECODING)
        and (each.id <= oldest.id or each is oldest.lender)
        for each in moved
    )
    state.passed_over_ms = 0 if is_served else state.passed_over_ms + elapsed_ms


def record_delay(state: SchedulerState, elapsed_ms: int) -> None:
    """Note time that passed between two steps, in taking requests in and storing finished ones."""
    if any(each.phase is Phase.DECODING for each in state.sequences.values()):
        state.delay_ms += elapsed_ms


def needed_nbytes(state: SchedulerState, step: Step) -> int:
    """Return the most that sequences and scratch hold while the step runs."""
    running = state.running
    if isinstance(step, Admit):
        running.append(state.sequences[step.id])
    scratch = _least_scratch(state, running)
    if isinstance(step, Prefill):
        scratch = _prefill_scratch(state, state.sequences[step.id], step.num_tokens)
    if isinstance(step, Decode) and step.max_width > 1:
        scratch = max(scratch, _draft_scratch(state, running, step.max_width))
    if isinstance(step, PrefillTogether):
        scratch = _scratch_together(state, [state.sequences[key] for key in step.ids])
    return held_nbytes(state, running) + scratch


def held_nbytes(
    state: SchedulerState, sequences: list[SequenceStatus], headroom_tokens: int = 0
) -> int:
    held = [_cache_nbytes(state, each, headroom_tokens) for each in sequences]
    if state.pads and len(held) > 1:  # and all of it is copied when one joins or leaves
        held = [2 * max(held)] * len(held)
    others = sum(each.surplus_nbytes + each.captured_nbytes for each in sequences)
    return sum(held) + others + _tower_nbytes(sequences)


def _tower_nbytes(sequences: list[SequenceStatus]) -> int:
    return max((each.tower_nbytes for each in sequences), default=0)


def _cache_nbytes(state: SchedulerState, sequence: SequenceStatus, headroom_tokens: int) -> int:
    return state.footprint.held(
        min(sequence.reserved_tokens + headroom_tokens, sequence.max_length)
    )


def _awaited_nbytes(state: SchedulerState) -> int:
    """Return the size of the longest prefix that a waiting sequence counts on finding stored."""
    waiting = (each for each in state.sequences.values() if each.phase is Phase.WAITING)
    longest = max((each.borrowable_tokens or each.position for each in waiting), default=0)
    return state.footprint.stored(longest) if longest >= WORTH_SHARING else 0


def _least_scratch(
    state: SchedulerState, running: list[SequenceStatus], batch_size: int = 0
) -> int:
    """Return scratch enough for a decode step, and for each one's narrowest prefill step."""
    narrowest = max(MIN_STEP_TOKENS, batch_size or len(running))
    scratch = state.footprint.scratch
    return max((scratch(s.fixed_width or narrowest, s.reserved_tokens) for s in running), default=0)


def _prefill_scratch(state: SchedulerState, sequence: SequenceStatus, width: int) -> int:
    """Return the scratch of a prefill step, with the checkpoints that it takes before its end."""
    end, footprint = sequence.position + width, state.footprint
    num_inside = bisect.bisect_left(sequence.checkpoints, end)
    return footprint.scratch(width, end) + num_inside * footprint.checkpoint_nbytes


def _draft_scratch(state: SchedulerState, running: list[SequenceStatus], width: int) -> int:
    """Return the scratch of one pass of that width, with the logits of one for each reply."""
    ends = [each.position + width for each in running if each.phase is Phase.DECODING]
    logits_nbytes = len(ends) * width * state.footprint.logits_nbytes
    return state.footprint.scratch(width, max(ends, default=0), in_segments=False) + logits_nbytes


def _draft_width(state: SchedulerState, running: list[SequenceStatus]) -> int:
    """Return the widest pass over a draft for which there is room to spare."""
    if state.max_width == 1:
        return 1
    held = held_nbytes(state, running, _RUN_TOKENS + state.max_width) + _awaited_nbytes(state)
    widths = (state.max_width, _NARROW_DRAFT_WIDTH)
    fitting = (w for w in widths if held + _draft_scratch(state, running, w) <= state.room_nbytes)
    return next(fitting, 1)


def _fits(state: SchedulerState, sequences: list[SequenceStatus], headroom_tokens: int = 0) -> bool:
    held = held_nbytes(state, sequences, headroom_tokens)
    return held + _least_scratch(state, sequences) <= state.room_nbytes


class _Admission:
    """Tells which waiting sequences could join the running ones. It adds those up only once, since
    hundreds may be waiting."""

    def __init__(self, state: SchedulerState, running: list[SequenceStatus]) -> None:
        self._board, self._running = state, running

    def allows(self, waiting: SequenceStatus) -> bool:
        state, running = self._board, self._running
        if not running:  # its length was checked when it came
            return True
        is_long = waiting.tokens_left > SHORT_TOKENS
        if len(running) >= state.max_running or (is_long and self._has_enough_prefills):
            return False
        if state.pads or waiting.tower_nbytes:  # its bytes then depend on the others
            held = held_nbytes(state, [*running, waiting], _HEADROOM_TOKENS)
        else:
            held = self._held_nbytes + held_nbytes(state, [waiting], _HEADROOM_TOKENS)
        scratch = max(self._scratch_nbytes, _least_scratch(state, [waiting], len(running) + 1))
        return held + scratch + self._awaited_nbytes <= state.room_nbytes

    @functools.cached_property
    def _has_enough_prefills(self) -> bool:
        num_prefilling = sum(each.phase is Phase.PREFILLING for each in self._running)
        return num_prefilling >= self._board.max_prefilling

    @functools.cached_property
    def _held_nbytes(self) -> int:
        return held_nbytes(self._board, self._running, _HEADROOM_TOKENS)

    @functools.cached_property
    def _scratch_nbytes(self) -> int:
        return _least_scratch(self._board, self._running, len(self._running) + 1)

    @functools.cached_property
    def _awaited_nbytes(self) -> int:
        return _awaited_nbytes(self._board)


def _give_way(state: SchedulerState, running: list[SequenceStatus]) -> Step | None:
    """Work for which nobody waits yields to any request, and warming to one that lacks room.
    Sequences commit what they have captured if that lets another in, or if they have outgrown the
    room. After that, the newest is suspended."""
    idle = next((each for each in running if each.priority is Priority.IDLE), None)
    if idle and any(each.priority is not Priority.IDLE for each in state.sequences.values()):
        return Suspend(idle.id)
    if warm := next((each for each in running if each.priority is Priority.WARM), None):
        blocked = _blocked_replies(state, running)
        if any(each.lender is not warm for each in blocked):
            return Suspend(warm.id)
    if not running:
        return None
    fits, fullest = _fits(state, running), max(running, key=lambda each: each.captured_nbytes)
    if fullest.captured_nbytes and (not fits or _do_captures_block(state, running)):
        return CommitCaptures(fullest.id)
    movable = [] if fits else [each for each in running if each.can_suspend]
    return Suspend(movable[-1].id) if movable and len(running) > 1 else None


def _do_captures_block(state: SchedulerState, running: list[SequenceStatus]) -> bool:
    """Tell whether the oldest request waits only for the room that captured state takes."""
    oldest = _oldest(state)
    if oldest is None or oldest.phase is not Phase.WAITING:
        return False
    room_nbytes = state.room_nbytes + sum(each.captured_nbytes for each in running)
    without = _Admission(replace(state, room_nbytes=room_nbytes), running)
    return without.allows(oldest) and not _Admission(state, running).allows(oldest)


def _blocked_replies(state: SchedulerState, running: list[SequenceStatus]) -> list[SequenceStatus]:
    """List the requests for a reply that wait because there is no room to admit them."""
    admission = _Admission(state, running)
    return [
        each
        for each in state.sequences.values()
        if (each.phase, each.priority) == (Phase.WAITING, Priority.REPLY)
        and not admission.allows(each)
    ]


def _oldest(state: SchedulerState) -> SequenceStatus | None:
    """Return the oldest request for a reply that has prefill left."""
    for each in state.sequences.values():
        if each.phase is not Phase.DECODING and each.priority is Priority.REPLY:
            return each
    return None


def _is_overdue(state: SchedulerState) -> bool:
    return state.passed_over_ms >= _PATIENCE_STEPS * state.step_ms


def _next_to_prefill(
    state: SchedulerState, running: list[SequenceStatus], admission: _Admission
) -> SequenceStatus | None:
    """Return the sequence whose work brings some request soonest to its first token, unless the
    oldest has waited too long. A request that waits for a lender counts as that lender's work."""
    sequences = state.sequences.values()
    if len(running) >= state.max_running and all(s.phase is Phase.DECODING for s in running):
        return None
    waiting = (each.priority for each in sequences if each.phase is Phase.WAITING)
    most_urgent = min(waiting, default=Priority.IDLE)
    is_idle = all(each.priority is Priority.IDLE for each in sequences)
    oldest, is_overdue = _oldest(state), _is_overdue(state)
    ranked: list[tuple[tuple[int, ...], SequenceStatus]] = []
    for each in sequences:
        if each.phase is Phase.DECODING or (each.priority is Priority.IDLE and not is_idle):
            continue
        worker, left, can_wait = each, each.tokens_left, True
        if lender := each.lender:
            length = each.borrowable_tokens
            left = each.prefill_end - min(length, lender.position)
            worker = lender if lender.position < length else each
            can_wait = lender.position != length  # the lender's next step would pass the fork
        is_due = is_overdue and each is oldest
        ranked.append(((can_wait, not is_due, each.priority, left, each.id), worker))
    # Nobody is admitted past an overdue request that waits for room.
    is_reserved = (
        is_overdue
        and oldest is not None
        and oldest.phase is Phase.WAITING
        and not admission.allows(oldest)
    )
    for _, worker in sorted(ranked, key=lambda item: item[0]):
        if worker.phase is Phase.PREFILLING:
            return worker
        may_enter = worker.priority is most_urgent and not is_reserved
        if may_enter and admission.allows(worker):
            return worker
    return None


def _is_decode_due(
    state: SchedulerState, chosen: SequenceStatus, decoding: list[SequenceStatus]
) -> bool:
    """A prefill that ends within the replies' allowed stall goes first, so that they all decode
    together. A longer one lets them have their share of the time."""
    left, budget_ms = chosen.tokens_left, state.spare_ms
    if lender := chosen.lender:
        left = chosen.prefill_end - chosen.borrowable_tokens
        if lender in decoding and lender.position == chosen.borrowable_tokens:
            return False  # a decode step would take the lender past the fork
    is_awaited = any(each.awaits_first_token for each in decoding)
    is_repaying = state.stall_ms == 0 and state.decode_debt_ms > 0
    is_brief = left * 1000 < chosen.tokens_per_s * budget_ms and not is_repaying
    if is_brief and (left <= SHORT_TOKENS or not is_awaited):
        return False
    return is_awaited or state.stall_ms > 0 or state.decode_debt_ms > 0


def _forks(state: SchedulerState, lender: SequenceStatus) -> set[int]:
    """Return the positions at which waiting sequences will go on from the lender."""
    return {each.borrowable_tokens for each in state.sequences.values() if each.lender is lender}


def _together(
    state: SchedulerState,
    chosen: SequenceStatus,
    running: list[SequenceStatus],
    admission: _Admission,
) -> Admit | PrefillTogether | None:
    """A short prefill takes about as long as several in one pass. So the others that would fit in
    its pass are admitted first, unless a request is overdue."""
    lenders = {each.lender for each in state.sequences.values()}

    def is_short(each: SequenceStatus) -> bool:
        return (
            each.can_share_pass
            and each.phase is not Phase.DECODING
            and 0 < each.tokens_left <= state.shared_pass_tokens
            and not (each.lender or each in lenders)
        )

    if not is_short(chosen):
        return None
    most_ms = state.spare_ms
    most_nbytes, group = _scratch_budget(state, chosen, running), [chosen]
    others = [each for each in state.sequences.values() if each is not chosen and is_short(each)]
    for each in sorted(others, key=lambda each: (each.phase is Phase.WAITING, each.tokens_left)):
        if each.phase is Phase.WAITING and (_is_overdue(state) or not admission.allows(each)):
            continue
        if state.is_offline and len(group) == state.max_prefilling:
            break
        larger = [*group, each]
        width = max(member.tokens_left for member in larger)  # to which every row is filled up
        is_dense = len(larger) * width <= 2 * sum(member.tokens_left for member in larger)
        time_ms = sum(1000 * width // member.tokens_per_s for member in larger)
        if is_dense and time_ms <= most_ms and _scratch_together(state, larger) <= most_nbytes:
            if each.phase is Phase.WAITING:
                return Admit(each.id)
            group = larger
        elif each.phase is Phase.WAITING and time_ms > most_ms:
            break  # those that follow are no shorter
    return PrefillTogether(tuple(each.id for each in group)) if len(group) > 1 else None


def _scratch_together(state: SchedulerState, group: list[SequenceStatus]) -> int:
    """Count for each sequence what a pass of its own would take."""
    width = max(each.tokens_left for each in group)
    footprint = state.footprint
    return sum(
        footprint.scratch(width, each.prefill_end, in_segments=False)
        + len(each.checkpoints) * footprint.checkpoint_nbytes
        for each in group
    )


def _prefill(
    state: SchedulerState, chosen: SequenceStatus, running: list[SequenceStatus]
) -> Prefill:
    position, forks = chosen.position, _forks(state, chosen)
    width = min(at for at in (chosen.next_cut, *forks) if at > position) - position
    if chosen.fixed_width is None:
        scratch = functools.partial(_prefill_scratch, state, chosen)
        most = bisect.bisect(
            range(1, width + 1), _scratch_budget(state, chosen, running), key=scratch
        )
        if most in (at - position for at in chosen.checkpoints):  # there is no room to pass it
            width = most
        is_alone = len(state.sequences) == 1 and not state.expects_overlap
        if not is_alone or chosen.priority is not Priority.REPLY:
            step_ms = max(state.step_ms - state.delay_ms, state.step_ms // 4)
            step_ms = min(step_ms, _IDLE_STEP_MS) if chosen.priority is Priority.IDLE else step_ms
            most = min(most, chosen.tokens_per_s * step_ms // 1000)
        width = min(width, max(most, MIN_STEP_TOKENS))
    return Prefill(chosen.id, width, position + width in forks)


def _scratch_budget(
    state: SchedulerState, chosen: SequenceStatus, running: list[SequenceStatus]
) -> int:
    """A step must not push out of the store what a waiting prompt needs there. Nor may it push out
    this prompt's own prefix, to be wider than it takes to be efficient."""
    least = state.footprint.scratch(MIN_STEP_TOKENS, chosen.position + MIN_STEP_TOKENS)
    spare = state.room_nbytes - held_nbytes(state, running) - least
    efficient = state.footprint.scratch(_EFFICIENT_TOKENS, chosen.position + _EFFICIENT_TOKENS)
    wanted = max(spare - state.footprint.stored(chosen.prefill_end), efficient - least)
    return least + max(min(wanted, spare - _awaited_nbytes(state)), spare // _LEAST_SCRATCH_DIVISOR)
