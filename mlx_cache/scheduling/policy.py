"""What the model does next. Pure functions of integers, so they are tested without a model."""

import functools
from dataclasses import dataclass, field
from enum import Enum, IntEnum

from mlx_cache.scheduling.footprint import Footprint

MIN_STEP_TOKENS = 16  # a narrower pass takes about as long
WORTH_SHARING = 32  # fewer tokens cost less to repeat than the extra pass that would share them
_SHORT_TOKENS = 64  # a prefill that may go ahead of another request's first token
_HEADROOM_TOKENS = 256  # each reply must be able to grow by this much before another is admitted
_PATIENCE_STEPS = 2  # for how many steps' time the oldest request lets others go first
_DECODE_DIVISOR = 4  # replies are owed a quarter of the time that each prefill step has taken
_IDLE_STEP_MS = 200
_RUN_STEPS = 32  # the most decode steps between two decisions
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
class Standing:
    """All that the policy knows of one sequence."""

    id: int  # counts up in the order of arrival
    prefill_end: int  # the position at which its prefill is complete
    max_length: int  # of the prompt and the reply
    priority: Priority = Priority.REPLY
    phase: Phase = Phase.WAITING
    position: int = 0  # the tokens that its cache holds; while it waits, that the store holds
    next_cut: int = 0  # where its next pass ends if it is alone
    fixed_width: int | None = None  # the width of its passes, if its state depends on the cuts
    can_suspend: bool = True  # if not, room for ``max_length`` is set aside when it is admitted
    awaits_first_token: bool = True
    can_share_pass: bool = False  # all that it has left can be prefilled in a pass with others
    tokens_per_s: int = 1  # of a prefill step from its position
    surplus_nbytes: int = 0  # what its cache was seen to hold beyond the prediction
    captured_nbytes: int = 0  # state that it has set aside, and not yet committed
    # While it waits: the running sequence that has prefilled, or will, the most of what it lacks.
    lender: "Standing | None" = None
    borrowable_tokens: int = 0

    @property
    def tokens_left(self) -> int:
        return self.prefill_end - self.position

    @property
    def reserved_tokens(self) -> int:
        return max(self.position, self.prefill_end) + 1 if self.can_suspend else self.max_length

    @property
    def least_useful_loan(self) -> int:
        """How many of its tokens another lender must have, to be worth waiting for."""
        worth = min(self.position + WORTH_SHARING, self.prefill_end)
        return max(worth, self.position + 1, self.borrowable_tokens + 1)


@dataclass
class Board:
    """All that the policy knows."""

    footprint: Footprint
    room_nbytes: int  # for sequences and scratch, once the store has given up all that it can
    step_ms: int  # the longest that one step should keep other requests waiting
    max_running: int
    max_prefilling: int
    sequences: dict[int, Standing] = field(default_factory=dict)  # by id, the oldest first
    pads: bool = False  # in a batch, every cache is as long as the longest
    shares_passes: bool = False  # the model can prefill several sequences in one pass
    expects_company: bool = False  # requests have overlapped lately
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
    def running(self) -> list[Standing]:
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

    max_steps: int = 1


@dataclass(frozen=True)
class Commit:
    """Move the state that a sequence has captured into the store, which can evict it."""

    id: int


@dataclass(frozen=True)
class Suspend:
    """Store a sequence's state, free its memory, and let it wait."""

    id: int


Step = Admit | Prefill | PrefillTogether | Decode | Commit | Suspend


def next_step(board: Board) -> Step | None:
    """None if there is nothing to do."""
    running = board.running
    if step := _give_way(board, running):
        return step
    decoding = [each for each in running if each.phase is Phase.DECODING]
    admission = _Admission(board, running)
    chosen = _next_to_prefill(board, running, admission)
    if chosen is None:
        return Decode(_RUN_STEPS if _fits(board, running, _RUN_STEPS) else 1) if decoding else None
    if decoding and _is_decode_due(board, chosen, decoding):
        return Decode()
    if chosen.phase is Phase.WAITING:
        lender_id = chosen.lender.id if chosen.lender else None
        return Admit(chosen.id, lender_id, chosen.borrowable_tokens)
    return _together(board, chosen, running, admission) or _prefill(board, chosen, running)


def record(board: Board, step: Step, elapsed_ms: int) -> None:
    """Note the time that a step took, once the board shows what it did."""
    elapsed_ms = max(1, elapsed_ms)
    ids = step.ids if isinstance(step, PrefillTogether) else ()
    ids = (step.id,) if isinstance(step, Admit | Prefill) else ids
    moved = [board.sequences[key] for key in ids if key in board.sequences]
    others = (each for each in board.sequences.values() if each not in moved)
    if not any(each.phase is Phase.DECODING for each in others):
        board.stall_ms = board.delay_ms = board.decode_debt_ms = 0
    elif isinstance(step, Decode):
        board.stall_ms = board.delay_ms = 0
        board.decode_debt_ms = max(0, board.decode_debt_ms - elapsed_ms)
    else:
        board.stall_ms += elapsed_ms
        debt_ms = board.decode_debt_ms + elapsed_ms // _DECODE_DIVISOR
        board.decode_debt_ms = min(debt_ms, max(board.step_ms, elapsed_ms) // _DECODE_DIVISOR)
    oldest = _oldest(board)
    is_served = oldest is None or any(
        (isinstance(step, Prefill) or each.phase is Phase.DECODING)
        and (each.id <= oldest.id or each is oldest.lender)
        for each in moved
    )
    board.passed_over_ms = 0 if is_served else board.passed_over_ms + elapsed_ms


def record_delay(board: Board, elapsed_ms: int) -> None:
    """Note time that passed between two steps, in taking requests in and storing finished ones."""
    if any(each.phase is Phase.DECODING for each in board.sequences.values()):
        board.delay_ms += elapsed_ms


def needed_nbytes(board: Board, step: Step) -> int:
    """The most that sequences and scratch hold while the step runs."""
    running = board.running
    if isinstance(step, Admit):
        running.append(board.sequences[step.id])
    scratch = _least_scratch(board, running)
    if isinstance(step, Prefill):
        end = board.sequences[step.id].position + step.num_tokens
        scratch = board.footprint.scratch(step.num_tokens, end)
    if isinstance(step, PrefillTogether):
        scratch = _scratch_together(board, [board.sequences[key] for key in step.ids])
    return held_nbytes(board, running) + scratch


def held_nbytes(board: Board, sequences: list[Standing], headroom_tokens: int = 0) -> int:
    held = [_cache_nbytes(board, each, headroom_tokens) for each in sequences]
    if board.pads and len(held) > 1:  # and all of it is copied when one joins or leaves
        held = [2 * max(held)] * len(held)
    return sum(held) + sum(each.surplus_nbytes + each.captured_nbytes for each in sequences)


def _cache_nbytes(board: Board, sequence: Standing, headroom_tokens: int) -> int:
    return board.footprint.held(
        min(sequence.reserved_tokens + headroom_tokens, sequence.max_length)
    )


def _awaited_nbytes(board: Board) -> int:
    """Return the size of the longest prefix that a waiting sequence counts on finding stored."""
    waiting = (each for each in board.sequences.values() if each.phase is Phase.WAITING)
    longest = max((each.borrowable_tokens or each.position for each in waiting), default=0)
    return board.footprint.stored(longest) if longest >= WORTH_SHARING else 0


def _least_scratch(board: Board, running: list[Standing], batch_size: int = 0) -> int:
    """Enough for a decode step, and for the narrowest prefill step of any of them."""
    narrowest = max(MIN_STEP_TOKENS, batch_size or len(running))
    scratch = board.footprint.scratch
    return max((scratch(s.fixed_width or narrowest, s.reserved_tokens) for s in running), default=0)


def _fits(board: Board, sequences: list[Standing], headroom_tokens: int = 0) -> bool:
    held = held_nbytes(board, sequences, headroom_tokens)
    return held + _least_scratch(board, sequences) <= board.room_nbytes


class _Admission:
    """Tells which waiting sequences could join the running ones. It adds those up only once, since
    hundreds may be waiting."""

    def __init__(self, board: Board, running: list[Standing]) -> None:
        self._board, self._running = board, running

    def allows(self, waiting: Standing) -> bool:
        board, running = self._board, self._running
        if not running:  # its length was checked when it came
            return True
        is_long = waiting.tokens_left > _SHORT_TOKENS
        if len(running) >= board.max_running or (is_long and self._has_enough_prefills):
            return False
        if board.pads:  # each cache's size then depends on the others
            held = held_nbytes(board, [*running, waiting], _HEADROOM_TOKENS)
        else:
            held = self._held_nbytes + held_nbytes(board, [waiting], _HEADROOM_TOKENS)
        scratch = max(self._scratch_nbytes, _least_scratch(board, [waiting], len(running) + 1))
        return held + scratch + self._awaited_nbytes <= board.room_nbytes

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


def _give_way(board: Board, running: list[Standing]) -> Step | None:
    """Work for which nobody waits yields to any request, and warming to one that lacks room.
    Replies that have outgrown the room commit what they have captured, and then the newest is
    suspended."""
    idle = next((each for each in running if each.priority is Priority.IDLE), None)
    if idle and any(each.priority is not Priority.IDLE for each in board.sequences.values()):
        return Suspend(idle.id)
    if warm := next((each for each in running if each.priority is Priority.WARM), None):
        blocked = _blocked_replies(board, running)
        if any(each.lender is not warm for each in blocked):
            return Suspend(warm.id)
    if not running or _fits(board, running):
        return None
    if (fullest := max(running, key=lambda each: each.captured_nbytes)).captured_nbytes:
        return Commit(fullest.id)
    movable = [each for each in running if each.can_suspend]
    return Suspend(movable[-1].id) if movable and len(running) > 1 else None


def _blocked_replies(board: Board, running: list[Standing]) -> list[Standing]:
    """The requests for a reply that wait, and that there is no room to admit."""
    admission = _Admission(board, running)
    return [
        each
        for each in board.sequences.values()
        if (each.phase, each.priority) == (Phase.WAITING, Priority.REPLY)
        and not admission.allows(each)
    ]


def _oldest(board: Board) -> Standing | None:
    """Of the requests for a reply that have prefill left."""
    for each in board.sequences.values():
        if each.phase is not Phase.DECODING and each.priority is Priority.REPLY:
            return each
    return None


def _is_overdue(board: Board) -> bool:
    return board.passed_over_ms >= _PATIENCE_STEPS * board.step_ms


def _next_to_prefill(
    board: Board, running: list[Standing], admission: _Admission
) -> Standing | None:
    """The one whose work brings some request soonest to its first token, unless the oldest request
    has waited too long. A request that waits for a lender counts as that lender's work."""
    sequences = board.sequences.values()
    if len(running) >= board.max_running and all(s.phase is Phase.DECODING for s in running):
        return None
    waiting = (each.priority for each in sequences if each.phase is Phase.WAITING)
    most_urgent = min(waiting, default=Priority.IDLE)
    is_idle = all(each.priority is Priority.IDLE for each in sequences)
    oldest, is_overdue = _oldest(board), _is_overdue(board)
    ranked: list[tuple[tuple[int, ...], Standing]] = []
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


def _is_decode_due(board: Board, chosen: Standing, decoding: list[Standing]) -> bool:
    """A prefill that ends within the replies' allowed stall goes first, so that they all decode
    together. A longer one lets them have their share of the time."""
    left, budget_ms = chosen.tokens_left, board.spare_ms
    if lender := chosen.lender:
        left = chosen.prefill_end - chosen.borrowable_tokens
        if lender in decoding and lender.position == chosen.borrowable_tokens:
            return False  # a decode step would take the lender past the fork
    is_awaited = any(each.awaits_first_token for each in decoding)
    is_repaying = board.stall_ms == 0 and board.decode_debt_ms > 0
    is_brief = left * 1000 < chosen.tokens_per_s * budget_ms and not is_repaying
    if is_brief and (left <= _SHORT_TOKENS or not is_awaited):
        return False
    return is_awaited or board.stall_ms > 0 or board.decode_debt_ms > 0


def _forks(board: Board, lender: Standing) -> set[int]:
    """The positions at which waiting sequences will go on from that one."""
    return {each.borrowable_tokens for each in board.sequences.values() if each.lender is lender}


def _together(
    board: Board, chosen: Standing, running: list[Standing], admission: _Admission
) -> Admit | PrefillTogether | None:
    """A short prefill takes about as long as several in one pass. So the others that would fit in
    its pass are admitted first, unless a request is overdue."""
    lenders = {each.lender for each in board.sequences.values()}

    def is_short(each: Standing) -> bool:
        return (
            each.can_share_pass
            and each.phase is not Phase.DECODING
            and 0 < each.tokens_left <= _SHORT_TOKENS
            and not (each.lender or each in lenders)
        )

    if not (board.shares_passes and is_short(chosen)):
        return None
    most_ms = board.spare_ms
    most_nbytes, group = _scratch_budget(board, chosen, running), [chosen]
    others = [each for each in board.sequences.values() if each is not chosen and is_short(each)]
    for each in sorted(others, key=lambda each: (each.phase is Phase.WAITING, each.tokens_left)):
        if each.phase is Phase.WAITING and (_is_overdue(board) or not admission.allows(each)):
            continue
        larger = [*group, each]
        width = max(member.tokens_left for member in larger)  # to which every row is filled up
        is_dense = len(larger) * width <= 2 * sum(member.tokens_left for member in larger)
        time_ms = sum(1000 * width // member.tokens_per_s for member in larger)
        if is_dense and time_ms <= most_ms and _scratch_together(board, larger) <= most_nbytes:
            if each.phase is Phase.WAITING:
                return Admit(each.id)
            group = larger
        elif each.phase is Phase.WAITING and time_ms > most_ms:
            break  # those that follow are no shorter
    return PrefillTogether(tuple(each.id for each in group)) if len(group) > 1 else None


def _scratch_together(board: Board, group: list[Standing]) -> int:
    """Each cache may be copied to grow, as in a pass of its own."""
    width = max(each.tokens_left for each in group)
    return sum(board.footprint.scratch(width, each.prefill_end) for each in group)


def _prefill(board: Board, chosen: Standing, running: list[Standing]) -> Prefill:
    position, forks = chosen.position, _forks(board, chosen)
    width = min(at for at in (chosen.next_cut, *forks) if at > position) - position
    if chosen.fixed_width is None:
        most = board.footprint.widest(_scratch_budget(board, chosen, running), position, width)
        is_alone = len(board.sequences) == 1 and not board.expects_company
        if not is_alone or chosen.priority is not Priority.REPLY:
            step_ms = max(board.step_ms - board.delay_ms, board.step_ms // 4)
            step_ms = min(step_ms, _IDLE_STEP_MS) if chosen.priority is Priority.IDLE else step_ms
            most = min(most, chosen.tokens_per_s * step_ms // 1000)
        width = min(width, max(most, MIN_STEP_TOKENS))
    return Prefill(chosen.id, width, position + width in forks)


def _scratch_budget(board: Board, chosen: Standing, running: list[Standing]) -> int:
    """A wide step must not push out of the store what this prompt or a waiting one needs there."""
    least = board.footprint.scratch(MIN_STEP_TOKENS, chosen.position + MIN_STEP_TOKENS)
    spare = board.room_nbytes - held_nbytes(board, running) - least
    kept = max(_awaited_nbytes(board), board.footprint.stored(chosen.prefill_end))
    return least + max(spare - kept, spare // _LEAST_SCRATCH_DIVISOR)
