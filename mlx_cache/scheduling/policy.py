"""What the model does next. Pure functions of integers, so they are tested without a model."""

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
    borrowable: dict[int, int] = field(default_factory=dict)  # tokens, by the lender's id

    @property
    def tokens_left(self) -> int:
        return self.prefill_end - self.position

    @property
    def reserved_tokens(self) -> int:
        return max(self.position, self.prefill_end) + 1 if self.can_suspend else self.max_length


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
    stall_ms: int = 0  # since the replies last got a token
    decode_debt_ms: int = 0
    passed_over_ms: int = 0  # since the oldest request with prefill left last made progress

    @property
    def running(self) -> list[Standing]:
        return [each for each in self.sequences.values() if each.phase is not Phase.WAITING]


@dataclass(frozen=True)
class Admit:
    """Restore a waiting sequence, with the help of a lender that has prefilled more of it."""

    id: int
    lender: int | None = None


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
    chosen = _next_to_prefill(board, running)
    if chosen is None:
        return Decode(_RUN_STEPS if _fits(board, running, _RUN_STEPS) else 1) if decoding else None
    if decoding and _is_decode_due(board, chosen, decoding):
        return Decode()
    if chosen.phase is Phase.WAITING:
        lender = _lender(board, chosen)
        return Admit(chosen.id, lender.id if lender else None)
    return _together(board, chosen, running) or _prefill(board, chosen, running)


def record(board: Board, step: Step, elapsed_ms: int) -> None:
    """Note the time that a step took, once the board shows what it did."""
    elapsed_ms = max(1, elapsed_ms)
    ids = step.ids if isinstance(step, PrefillTogether) else ()
    ids = (step.id,) if isinstance(step, Admit | Prefill) else ids
    moved = [board.sequences[key] for key in ids if key in board.sequences]
    others = (each for each in board.sequences.values() if each not in moved)
    if not any(each.phase is Phase.DECODING for each in others):
        board.stall_ms = board.decode_debt_ms = 0
    elif isinstance(step, Decode):
        board.stall_ms, board.decode_debt_ms = 0, max(0, board.decode_debt_ms - elapsed_ms)
    else:
        board.stall_ms += elapsed_ms
        debt_ms = board.decode_debt_ms + elapsed_ms // _DECODE_DIVISOR
        board.decode_debt_ms = min(debt_ms, max(board.step_ms, elapsed_ms) // _DECODE_DIVISOR)
    oldest = _oldest(board)
    is_served = oldest is None or any(
        (isinstance(step, Prefill) or each.phase is Phase.DECODING)
        and (each.id <= oldest.id or each is _lender(board, oldest))
        for each in moved
    )
    board.passed_over_ms = 0 if is_served else board.passed_over_ms + elapsed_ms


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
    held = [
        board.footprint.held(min(each.reserved_tokens + headroom_tokens, each.max_length))
        for each in sequences
    ]
    if board.pads and len(held) > 1:  # and all of it is copied when one joins or leaves
        held = [2 * max(held)] * len(held)
    return sum(held) + sum(each.surplus_nbytes + each.captured_nbytes for each in sequences)


def _awaited_nbytes(board: Board) -> int:
    """Of the longest prefix that a waiting sequence counts on finding in the store."""
    waiting = [each for each in board.sequences.values() if each.phase is Phase.WAITING]
    lengths = [each.position for each in waiting]
    lengths += [each.borrowable.get(lender.id, 0) for lender in board.running for each in waiting]
    longest = max(lengths, default=0)
    return board.footprint.stored(longest) if longest >= WORTH_SHARING else 0


def _least_scratch(board: Board, running: list[Standing]) -> int:
    """Enough for a decode step, and for the narrowest prefill step of any of them."""
    narrowest = max(MIN_STEP_TOKENS, len(running))
    scratch = board.footprint.scratch
    return max((scratch(s.fixed_width or narrowest, s.reserved_tokens) for s in running), default=0)


def _fits(
    board: Board, sequences: list[Standing], headroom_tokens: int = 0, beside: int = 0
) -> bool:
    held = held_nbytes(board, sequences, headroom_tokens) + beside
    return held + _least_scratch(board, sequences) <= board.room_nbytes


def _give_way(board: Board, running: list[Standing]) -> Step | None:
    """Work for which nobody waits yields to any request, and warming to one that lacks room.
    Replies that have outgrown the room commit what they have captured, and then the newest is
    suspended."""
    idle = next((each for each in running if each.priority is Priority.IDLE), None)
    if idle and any(each.priority is not Priority.IDLE for each in board.sequences.values()):
        return Suspend(idle.id)
    if warm := next((each for each in running if each.priority is Priority.WARM), None):
        blocked = _blocked_replies(board, running)
        if any(_lender(board, each) is not warm for each in blocked):
            return Suspend(warm.id)
    if not running or _fits(board, running):
        return None
    if (fullest := max(running, key=lambda each: each.captured_nbytes)).captured_nbytes:
        return Commit(fullest.id)
    movable = [each for each in running if each.can_suspend]
    return Suspend(movable[-1].id) if movable and len(running) > 1 else None


def _blocked_replies(board: Board, running: list[Standing]) -> list[Standing]:
    """The requests for a reply that wait, and that there is no room to admit."""
    awaited_nbytes = _awaited_nbytes(board)
    return [
        each
        for each in board.sequences.values()
        if (each.phase, each.priority) == (Phase.WAITING, Priority.REPLY)
        and not _has_room_for(board, each, running, awaited_nbytes)
    ]


def _oldest(board: Board) -> Standing | None:
    """Of the requests for a reply that have prefill left."""
    for each in board.sequences.values():
        if each.phase is not Phase.DECODING and each.priority is Priority.REPLY:
            return each
    return None


def _is_overdue(board: Board) -> bool:
    return board.passed_over_ms >= _PATIENCE_STEPS * board.step_ms


def _lender(board: Board, waiting: Standing) -> Standing | None:
    """The running sequence that has prefilled, or will, the most of what this one lacks."""
    best, most = None, waiting.position
    for lender_id, length in waiting.borrowable.items() if waiting.phase is Phase.WAITING else ():
        lender = board.sequences.get(lender_id)
        is_worth = length - waiting.position >= WORTH_SHARING or length == waiting.prefill_end
        if lender and lender.phase is not Phase.WAITING and is_worth:
            is_further = best is not None and length == most and lender.position > best.position
            if length > most or is_further:
                best, most = lender, length
    return best


def _next_to_prefill(board: Board, running: list[Standing]) -> Standing | None:
    """The one whose work brings some request soonest to its first token, unless the oldest request
    has waited too long. A request that waits for a lender counts as that lender's work."""
    sequences = board.sequences.values()
    if len(running) >= board.max_running and all(s.phase is Phase.DECODING for s in running):
        return None
    waiting = (each.priority for each in sequences if each.phase is Phase.WAITING)
    most_urgent, awaited_nbytes = min(waiting, default=Priority.IDLE), _awaited_nbytes(board)
    is_idle = all(each.priority is Priority.IDLE for each in sequences)
    oldest, is_overdue = _oldest(board), _is_overdue(board)
    ranked: list[tuple[tuple[int, ...], Standing]] = []
    for each in sequences:
        if each.phase is Phase.DECODING or (each.priority is Priority.IDLE and not is_idle):
            continue
        worker, left, can_wait = each, each.tokens_left, True
        if lender := _lender(board, each):
            length = each.borrowable[lender.id]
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
        and not _has_room_for(board, oldest, running, awaited_nbytes)
    )
    for _, worker in sorted(ranked, key=lambda item: item[0]):
        if worker.phase is Phase.PREFILLING:
            return worker
        may_enter = worker.priority is most_urgent and not is_reserved
        if may_enter and _has_room_for(board, worker, running, awaited_nbytes):
            return worker
    return None


def _has_room_for(
    board: Board, waiting: Standing, running: list[Standing], awaited_nbytes: int
) -> bool:
    if not running:  # its length was checked when it came
        return True
    num_prefilling = sum(each.phase is Phase.PREFILLING for each in running)
    is_short = waiting.tokens_left <= _SHORT_TOKENS
    return (
        len(running) < board.max_running
        and (is_short or num_prefilling < board.max_prefilling)
        and _fits(board, [*running, waiting], _HEADROOM_TOKENS, awaited_nbytes)
    )


def _is_decode_due(board: Board, chosen: Standing, decoding: list[Standing]) -> bool:
    """A prefill that ends within the replies' allowed stall goes first, so that they all decode
    together. A longer one lets them have their share of the time."""
    left, budget_ms = chosen.tokens_left, board.step_ms - board.stall_ms
    if (lender := _lender(board, chosen)) is not None:
        left = chosen.prefill_end - chosen.borrowable[lender.id]
        if lender in decoding and lender.position == chosen.borrowable[lender.id]:
            return False  # a decode step would take the lender past the fork
    is_awaited = any(each.awaits_first_token for each in decoding)
    is_repaying = board.stall_ms == 0 and board.decode_debt_ms > 0
    is_brief = left * 1000 < chosen.tokens_per_s * budget_ms and not is_repaying
    if is_brief and (left <= _SHORT_TOKENS or not is_awaited):
        return False
    return is_awaited or board.stall_ms > 0 or board.decode_debt_ms > 0


def _forks(board: Board, lender: Standing) -> set[int]:
    """The positions at which waiting sequences will go on from that one."""
    return {
        each.borrowable[lender.id]
        for each in board.sequences.values()
        if lender.id in each.borrowable and _lender(board, each) is lender
    }


def _together(
    board: Board, chosen: Standing, running: list[Standing]
) -> Admit | PrefillTogether | None:
    """A short prefill takes about as long as several in one pass. So the others that would fit in
    its pass are admitted first, unless a request is overdue."""

    def is_short(each: Standing) -> bool:
        return (
            each.can_share_pass
            and each.phase is not Phase.DECODING
            and 0 < each.tokens_left <= _SHORT_TOKENS
            and not (_lender(board, each) or _forks(board, each))
        )

    if not (board.shares_passes and is_short(chosen)):
        return None
    most_ms = board.step_ms - board.stall_ms
    most_nbytes, group = _scratch_budget(board, chosen, running), [chosen]
    others = [each for each in board.sequences.values() if each is not chosen and is_short(each)]
    for each in sorted(others, key=lambda each: (each.phase is Phase.WAITING, each.tokens_left)):
        larger = [*group, each]
        width = max(member.tokens_left for member in larger)  # to which every row is filled up
        is_dense = len(larger) * width <= 2 * sum(member.tokens_left for member in larger)
        time_ms = sum(1000 * width // member.tokens_per_s for member in larger)
        fits = time_ms <= most_ms and _scratch_together(board, larger) <= most_nbytes
        if not (is_dense and fits):
            continue
        if each.phase is Phase.PREFILLING:
            group = larger
        elif not _is_overdue(board) and _has_room_for(board, each, running, _awaited_nbytes(board)):
            return Admit(each.id)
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
            step_ms = board.step_ms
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
