"""Where checkpoints go, and when they are dropped. Every value is a position in the tokens.

A layer that cannot be sliced resumes only where its state was saved, so the policy guesses where a
later prompt will part from this one. A wrong guess costs time, and never changes an answer.

The sections follow a request: its prompt, its reply, and the end of its turn. ``reuse.captures``
takes the states that they name, and ``store.thinning`` drops them.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from mlx_cache.reuse.passes import UNBOUNDED, Plan, Schedule, plan_passes, plan_spans
from mlx_cache.store.retention import REWRITE_TOKENS, Retention, TurnRelation, sparser_further_back
from mlx_cache.store.tiers.entry import TOKEN_NBYTES

_REPLY_STRIDE = REWRITE_TOKENS // 2
STRIDES_HELD = 2
_DRIFT_TOKENS = 24  # a clock or a counter makes prompts part a few tokens earlier next time
_GAP_TOKENS = 512  # between checkpoints near the end
_KEPT_WINDOW_TOKENS = 2048  # window rows before a prompt's last so many stay only where planned
_ENDING_MARKS = 5  # the last lies 512 tokens before the end
_SHARED_TOKENS = 64  # fewer are not worth a checkpoint that is only a guess
RECENT_MESSAGES = 2  # this many of the last messages of each kind start at a checkpoint
SYSTEM_PARAGRAPHS = 6  # paragraphs that get one, where only a blank line ends the system prompt


@dataclass(frozen=True)
class Boundaries:
    """Positions in a chat's tokens at which a later prompt is likely to part from it."""

    system_ends: set[int] = field(default_factory=set)  # where a system prompt may end
    think_starts: set[int] = field(default_factory=set)  # blocks that the next turn will drop
    message_starts: set[int] = field(default_factory=set)  # of the last few messages
    user_end: int | None = None  # many templates rewrite all that follows the last user message


# Spacing


def has_cheap_checkpoints(token_nbytes: int, checkpoint_nbytes: int) -> bool:
    """Tell whether a checkpoint costs at most an eighth of the rows that it makes usable. Then
    there are some inside each pass too, and a prompt that is partly evicted still resumes."""
    return 8 * checkpoint_nbytes <= _GAP_TOKENS * token_nbytes


def _gap_tokens(schedule: Schedule) -> int:
    return min(schedule.step, _GAP_TOKENS)


# In the prompt


def fork_position(
    matched: int, num_tokens: int, *, parts: bool, relation: TurnRelation
) -> int | None:
    """Return where the prompt ``parts`` from a stored one, unless that is surely its own previous
    turn."""
    return (
        matched
        if parts and relation is not TurnRelation.NEXT_TURN and matched < num_tokens
        else None
    )


def plan_request(
    num_tokens: int,
    resumed: int,
    schedule: Schedule,
    found: Boundaries,
    *,
    fork: int | None = None,
    fitting: Iterable[int] = (),
    in_one_pass: bool = True,
    is_cheap: bool = False,
) -> Plan:
    """Plan for layers that cannot be sliced. ``fork`` is where the prompt parted from another
    conversation's, and ``fitting`` where it stops fitting within a limit."""
    steps, rewrite = plan_passes(num_tokens, resumed, schedule).steps, num_tokens - REWRITE_TOKENS
    forks = {*found.system_ends, *(at for at in fitting if 0 < at < rewrite)}
    memory_only, is_turn = set(found.think_starts), resumed > 0
    if fork is not None and fork >= REWRITE_TOKENS:
        if not resumed or fork - resumed > _DRIFT_TOKENS:
            forks, is_turn = forks | {fork, fork - _DRIFT_TOKENS}, False
        else:  # a checkpoint just before it has served already
            memory_only.add(fork)
    exactly = forks | memory_only
    if found.user_end is not None and found.user_end < rewrite:
        exactly.add(found.user_end)
        memory_only |= {rewrite} if rewrite - found.user_end <= REWRITE_TOKENS else set()
    # The turn before has left a checkpoint that serves an edit of a message soon after it.
    starts = {at for at in found.message_starts if not is_turn or at > resumed + _GAP_TOKENS // 2}
    likely = plan_checkpoints(num_tokens, resumed, exactly, starts)
    wanted = _free_to_cut(likely, num_tokens, schedule)
    if is_turn:
        memory_only |= starts - {rewrite, found.user_end}
    anchors = wanted | set(steps[-1:])
    candidates = sorted(anchors | set(steps))
    checkpoints = sparser_further_back(candidates, num_tokens, _gap_tokens(schedule), anchors)
    grid = range((resumed // _GAP_TOKENS + 1) * _GAP_TOKENS, rewrite, _GAP_TOKENS)
    cheap = sparser_further_back(grid, num_tokens, _GAP_TOKENS) if is_cheap and in_one_pass else []
    memory_only |= set(cheap) - wanted if is_turn else set()
    return Plan(
        steps,
        cuts=steps if in_one_pass else tuple(sorted({*steps, *wanted})),
        checkpoints=frozenset(checkpoints),
        forks=frozenset(forks & wanted),
        memory_only=frozenset(memory_only - set(steps)),
        keep=frozenset({rewrite, *forks, *filter(None, [found.user_end, fork and resumed])}),
        cheap_checkpoints=frozenset(cheap),
        user_end=found.user_end,
        window_start=max(resumed, num_tokens - _KEPT_WINDOW_TOKENS),
    )


def plan_checkpoints(
    num_tokens: int, resumed: int, exactly: Iterable[int], about: Iterable[int] = ()
) -> list[int]:
    """Return the positions at which a later prompt is likely to part from this one. One that is
    wanted only ``about`` there is left out if there is another just before it."""
    cuts = {resumed, *exactly, num_tokens - REWRITE_TOKENS}
    for position in sorted(about):
        if not any(0 <= position - cut <= REWRITE_TOKENS for cut in cuts):
            cuts.add(position)
    return sorted(cut for cut in cuts if resumed < cut < num_tokens - 1)


def with_marks(
    plan: Plan,
    marks: Iterable[int],
    num_tokens: int,
    resumed: int,
    schedule: Schedule,
    *,
    in_one_pass: bool = True,
) -> Plan:
    """Return the plan with a checkpoint at, or just before, each position where the client expects
    to resume. A mark is no fork: its checkpoint stays for as long as each turn sends it again."""
    marks = sorted(int(at) for at in marks if 0 < at <= num_tokens)
    free = _free_to_cut(marks, num_tokens, schedule)
    known = {resumed, *plan.checkpoints, *plan.cheap_checkpoints}
    added, keep = set[int](), set[int]()
    for mark in marks:
        near = [at for at in known | added if 0 <= mark - at <= REWRITE_TOKENS]
        keep |= {mark, max(near, default=mark)}
        if not near and mark in free and resumed < mark < num_tokens:
            added.add(mark)
    return replace(
        plan,
        cuts=plan.cuts if in_one_pass else tuple(sorted({*plan.cuts, *added})),
        checkpoints=plan.checkpoints | added,
        memory_only=plan.memory_only - keep,
        keep=plan.keep | keep,
    )


def ending_marks(num_tokens: int, stored_tokens: int) -> list[int]:
    """Return marks for a prompt whose ending, of unknown length, the next will replace. With
    checkpoints there, that prompt loses at most as many tokens as the ending has, or 32. Only the
    first such prompt, which is mostly new, has to guess where the others will part."""
    if 2 * stored_tokens >= num_tokens:
        return []
    distances = (2 * REWRITE_TOKENS << doublings for doublings in range(_ENDING_MARKS))
    return [
        num_tokens - distance for distance in distances if num_tokens - distance >= _SHARED_TOKENS
    ]


def as_one_question(plan: Plan, num_tokens: int, parted_at: int) -> Plan:
    """Adapt a plan to one of many short endings behind a stored prefix, as in an evaluation. Its
    own checkpoints serve only a repeat, and thousands of them must not push other prompts out."""
    if num_tokens - parted_at > min(_GAP_TOKENS, parted_at):
        return plan
    own = frozenset(at for at in plan.checkpoints - plan.forks if at > parted_at)
    return replace(plan, memory_only=plan.memory_only | (own - {num_tokens - 1}), expendable=own)


def fitting_position(
    nbytes: int, token_nbytes: int, checkpoint_nbytes: int, window: int, block_size: int
) -> int:
    """Return the last block boundary whose rows fit in that many bytes, with the state to resume
    there."""
    state_nbytes = 2 * checkpoint_nbytes
    if window:  # its rows come in whole blocks
        state_nbytes += 2 * block_size * checkpoint_nbytes // window
    return (nbytes - state_nbytes) // (token_nbytes + TOKEN_NBYTES) // block_size * block_size


def window_ranges(plan: Plan, position: int, window: int, block_size: int) -> list[tuple[int, int]]:
    """Return the window rows to hold when the prefill is at that position, in whole blocks: those
    behind it and behind each planned checkpoint, and those of the prompt's end."""
    behind = [(at - window, at) for at in (*plan.checkpoints, position)]
    merged: list[tuple[int, int]] = []
    for start, end in sorted([*behind, (plan.window_start, UNBOUNDED)]):
        start, end = max(0, start) // block_size * block_size, -(-end // block_size) * block_size
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


def pinned_variations(num_tokens: int, found: Boundaries) -> list[int]:
    """Return positions at or before which a pin also holds a checkpoint, for similar prompts."""
    return [at for at in (*found.system_ends, num_tokens - REWRITE_TOKENS) if at > 0]


def _free_to_cut(positions: Iterable[int], num_tokens: int, schedule: Schedule) -> set[int]:
    """Return the positions at which a cut would not change the state."""
    free = [span for span in plan_spans(num_tokens, schedule) if not span.fixed_splits]
    return {at for at in positions if any(span.start < at <= span.end for span in free)}


# In the reply


def is_reply_checkpoint(position: int, schedule: Schedule) -> bool:
    return position % schedule.step == 0


def is_stride(position: int, schedule: Schedule) -> bool:
    """Tell whether a reply keeps its state here for a while, between its checkpoints, for a rewrite
    that reaches into its last tokens."""
    return position % _REPLY_STRIDE == 0 and not is_reply_checkpoint(position, schedule)


def outdated_strides(strides: Sequence[int], end: int | None = None) -> set[int]:
    """Return the strides to drop. Two are held, and after the reply one that serves a rewrite."""
    near_the_end = [at for at in strides[-1:] if end and end - _REPLY_STRIDE <= at < end]
    return {*strides[:-STRIDES_HELD], *near_the_end}


# At the end of a turn


def is_next_turn_after_restart(shared: int, user_end: int) -> bool:
    """Tell whether a prompt goes on from a turn of which only the stored branch is known. It does
    if they part after that branch's last user message."""
    return user_end <= shared


def stored_on_purpose(end: int) -> Retention:
    """Return the retention for a cache that a caller commits, which no conversation drops."""
    return Retention(forks=[end])


def during_turn(plan: Plan, resumed: int, *, is_cheap: bool) -> Retention:
    """Return the retention for a commit in mid-turn, which drops nothing."""
    cheap = plan.cheap_checkpoints if is_cheap else None
    return Retention(
        plan.forks,
        plan.memory_only,
        plan.keep,
        plan.expendable,
        resumed=resumed,
        cheap_checkpoints=cheap,
    )


def after_turn(
    during: Retention,
    taken: Collection[int],
    prompt_end: int,
    end: int,
    schedule: Schedule,
    *,
    parts: bool,
    relation: TurnRelation,
) -> Retention:
    """Return the retention at a turn's end. ``taken`` are its new checkpoints. If its prompt
    ``parts`` from another conversation's, the checkpoint that it resumed from becomes a fork."""
    # Of a long reply's last checkpoints only the earliest is written. It serves a rewrite of
    # the reply's end too, and costs the next turn after a restart at most 16 tokens.
    tail = sorted(at for at in taken if at >= max(prompt_end + 1, end - REWRITE_TOKENS))
    unwritten = tail[1:] if end - prompt_end >= REWRITE_TOKENS else tail[:-1]
    resumed = during.resumed
    is_repeat = resumed >= prompt_end - 1
    is_branch = parts and relation is TurnRelation.OTHER and not (is_repeat or during.forks)
    return replace(
        during,
        forks={resumed} if is_branch else during.forks,
        memory_only={*during.memory_only, *unwritten},
        passed=0 if is_repeat or not resumed else resumed + 1,
        gap_tokens=_gap_tokens(schedule),
    )
