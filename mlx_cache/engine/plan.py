"""Where a prefill is cut, and which of its states may be shared. Pure functions of integers."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from mlx_cache.store import REWRITE_TOKENS, ladder
from mlx_cache.tiers.entry import TOKEN_NBYTES

# A reply keeps checkpoints at the last two multiples of this, for a rewrite that reaches into it.
REPLY_STRIDE = REWRITE_TOKENS // 2
# A clock or a counter makes prompts part a few tokens earlier next time.
DRIFT_TOKENS = 24
_RUNG_TOKENS = 512
_KEPT_WINDOW_TOKENS = 2048  # of a longer prefill, earlier window rows are kept only where planned
_ENDING_MARKS = 5  # the last lies 512 tokens before the end
_SHARED_TOKENS = 64  # fewer are not worth a checkpoint that is only a guess
UNBOUNDED = 1 << 62


@dataclass(frozen=True)
class Schedule:
    """How stock mlx-lm would run a request. Such a "cold run" cuts the prefill at each multiple
    of ``step`` and before the last token."""

    step: int
    split_limit: int | None = None  # past this position, the state depends on the cuts
    quantize_from: int | None = None  # it quantizes at its first cut at or after this position
    lookahead: int = 0  # how many tokens a draft model runs ahead

    def quantization_cut(self, num_tokens: int, resumed: int = 0) -> int | None:
        """Where a prefill that counts its steps from ``resumed`` quantizes, if it does."""
        if self.quantize_from is None or num_tokens - 1 < max(self.quantize_from, 1):
            return None
        num_steps = max(1, -(-(self.quantize_from - resumed) // self.step))
        return min(resumed + num_steps * self.step, num_tokens - 1)

    @property
    def rung_tokens(self) -> int:
        """How many tokens an edit may lose, however near the end it is."""
        return min(self.step, _RUNG_TOKENS)

    def is_cold_cut(self, position: int, num_tokens: int) -> bool:
        return position % self.step == 0 or position == num_tokens - 1


@dataclass(frozen=True)
class Stage:
    """The positions in ``(start, end]``, whose states share a namespace.

    Most requests have one. A new one begins where a cold run's state stops being a function of
    the tokens alone, so that nothing is ever served that a cold run would not have computed.
    """

    start: int
    end: int
    quantized_at: int | None = None  # where the rows were quantized
    fixed_splits: bool = False  # the state is right only if cut where a cold run cuts


@dataclass(frozen=True)
class Boundaries:
    """Positions in a chat's tokens at which a later prompt is likely to part from it."""

    system_ends: set[int] = field(default_factory=set)  # where a system prompt may end
    think_starts: set[int] = field(default_factory=set)  # blocks that the next turn will drop
    message_starts: set[int] = field(default_factory=set)  # of the last few messages
    user_end: int | None = None  # many templates rewrite all that follows the last user message


@dataclass(frozen=True)
class Plan:
    """What one request does between the position that it resumes at and its last token."""

    steps: tuple[int, ...]  # the passes that stock mlx-lm would make, by where each ends
    cuts: tuple[int, ...]  # those, and a pass for each checkpoint that cannot be taken inside one
    checkpoints: frozenset[int] = frozenset()  # where a later request should be able to resume
    forks: frozenset[int] = frozenset()  # those at which other conversations may part
    memory_only: frozenset[int] = frozenset()  # those that are not worth a write
    keep: frozenset[int] = frozenset()  # positions, earlier ones too, that must stay resumable
    cheap_rungs: frozenset[int] = frozenset()  # see ``has_cheap_checkpoints``
    user_end: int | None = None
    window_start: int = 0  # every window row from here on is kept


def plan_stages(num_tokens: int, schedule: Schedule, *, sees_prefill: bool = True) -> list[Stage]:
    """The stages of a prompt. The last one reaches as far into the reply as may be stored.

    Rows that are quantized at the prompt's last cut are stored as they were just before, which
    serves more prompts. A caller that runs the prefill itself hands over only quantized ones.
    """
    last, split_limit = num_tokens - 1, schedule.split_limit
    end, quantized_at, fixed_from = UNBOUNDED, UNBOUNDED, UNBOUNDED
    if schedule.quantize_from is not None:
        cut = schedule.quantization_cut(num_tokens)
        if cut == last and not sees_prefill:
            return [Stage(0, last - 1), Stage(last - 1, UNBOUNDED, quantized_at=last)]
        if cut is not None and cut < last:
            quantized_at = cut
        else:
            end = max(last, schedule.quantize_from - 1 - schedule.lookahead)
    if split_limit is not None:
        end = min(end, max(last, split_limit - schedule.lookahead))
        if last > split_limit:
            fixed_from = split_limit // schedule.step * schedule.step
    edges = sorted({0, *(edge for edge in (quantized_at, fixed_from) if edge < last)})
    return [
        Stage(start, stop, quantized_at if start >= quantized_at else None, start >= fixed_from)
        for start, stop in itertools.pairwise([*edges, end])
    ]


def plan_steps(num_tokens: int, resumed: int, step: int) -> list[int]:
    """A cold run's own cuts, from where the request resumes."""
    last = num_tokens - 1
    return [*range((resumed // step + 1) * step, last, step), last] if resumed < last else []


def plan_checkpoints(
    num_tokens: int, resumed: int, exactly: Iterable[int], about: Iterable[int] = ()
) -> list[int]:
    """Positions at which a later prompt is likely to part from this one. One that is wanted only
    ``about`` there is left out if there is another just before it."""
    cuts = {resumed, *exactly, num_tokens - REWRITE_TOKENS}
    for position in sorted(about):
        if not any(0 <= position - cut <= REWRITE_TOKENS for cut in cuts):
            cuts.add(position)
    return sorted(cut for cut in cuts if resumed < cut < num_tokens - 1)


def plan_passes(num_tokens: int, resumed: int, schedule: Schedule) -> Plan:
    """For a request that captures nothing. Its steps count from where it resumes, as mlx-lm's
    would, unless the state depends on where they fall."""
    origin = resumed if schedule.split_limit is None and schedule.quantize_from is None else 0
    shifted = plan_steps(num_tokens - origin, resumed - origin, schedule.step)
    steps = tuple(origin + cut for cut in shifted)
    return Plan(steps, steps)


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
    """For a model with layers that cannot be sliced. ``fork`` is where the prompt parted from
    another conversation's, and ``fitting`` where it stops fitting within a limit."""
    steps, rewrite = plan_passes(num_tokens, resumed, schedule).steps, num_tokens - REWRITE_TOKENS
    forks, extras = (
        {*found.system_ends, *(at for at in fitting if 0 < at < rewrite)},
        set(found.think_starts),
    )
    is_turn = resumed > 0
    if fork is not None and fork >= REWRITE_TOKENS:
        if not resumed or fork - resumed > DRIFT_TOKENS:
            forks, is_turn = forks | {fork, fork - DRIFT_TOKENS}, False
        else:  # a checkpoint just before it has served already
            extras.add(fork)
    exactly = forks | extras
    if found.user_end is not None and found.user_end < rewrite:
        exactly.add(found.user_end)
        extras |= {rewrite} if rewrite - found.user_end <= REWRITE_TOKENS else set()
    # The turn before has left a checkpoint that serves an edit of a message soon after it.
    starts = {at for at in found.message_starts if not is_turn or at > resumed + _RUNG_TOKENS // 2}
    free = [stage for stage in plan_stages(num_tokens, schedule) if not stage.fixed_splits]
    wanted = {
        position
        for position in plan_checkpoints(num_tokens, resumed, exactly, starts)
        if any(stage.start < position <= stage.end for stage in free)
    }
    if is_turn:
        extras |= starts - {rewrite, found.user_end}
    anchors = wanted | set(steps[-1:])
    checkpoints = ladder(sorted(anchors | set(steps)), num_tokens, schedule.rung_tokens, anchors)
    grid = range((resumed // _RUNG_TOKENS + 1) * _RUNG_TOKENS, rewrite, _RUNG_TOKENS)
    rungs = ladder(grid, num_tokens, _RUNG_TOKENS) if is_cheap and in_one_pass else []
    extras |= set(rungs) - wanted if is_turn else set()
    keep = {rewrite, *forks, *filter(None, [found.user_end, fork and resumed])}
    return Plan(
        steps,
        steps if in_one_pass else tuple(sorted({*steps, *wanted})),
        frozenset(checkpoints),
        frozenset(forks & wanted),
        frozenset(extras - set(steps)),
        frozenset(keep),
        frozenset(rungs),
        found.user_end,
        max(resumed, num_tokens - _KEPT_WINDOW_TOKENS),
    )


def with_marks(
    plan: Plan,
    marks: Iterable[int],
    num_tokens: int,
    resumed: int,
    schedule: Schedule,
    *,
    in_one_pass: bool = True,
) -> Plan:
    """The plan with a checkpoint at, or just before, each position where the client expects to
    resume. A mark is no fork: its checkpoint stays for as long as each turn sends it again."""
    free = [stage for stage in plan_stages(num_tokens, schedule) if not stage.fixed_splits]
    known = {resumed, *plan.checkpoints, *plan.cheap_rungs}
    added, keep = set[int](), set[int]()
    for mark in sorted(int(at) for at in marks if 0 < at <= num_tokens):
        near = [at for at in known | added if 0 <= mark - at <= REWRITE_TOKENS]
        keep |= {mark, max(near, default=mark)}
        is_free = any(stage.start < mark <= stage.end for stage in free)
        if not near and is_free and resumed < mark < num_tokens:
            added.add(mark)
    return replace(
        plan,
        cuts=plan.cuts if in_one_pass else tuple(sorted({*plan.cuts, *added})),
        checkpoints=plan.checkpoints | added,
        memory_only=plan.memory_only - keep,
        keep=plan.keep | keep,
    )


def ending_marks(num_tokens: int) -> list[int]:
    """For a prompt whose ending, of unknown length, the next prompt will replace. With checkpoints
    there, that prompt loses at most as many tokens as the ending has, or 32."""
    distances = (2 * REWRITE_TOKENS << doublings for doublings in range(_ENDING_MARKS))
    return [
        num_tokens - distance for distance in distances if num_tokens - distance >= _SHARED_TOKENS
    ]


def has_cheap_checkpoints(token_nbytes: int, checkpoint_nbytes: int) -> bool:
    """Whether a rung of the ladder costs at most an eighth of the rows that it makes usable. Then
    there are rungs inside a pass too, and a prompt that is partly evicted still resumes."""
    return 8 * checkpoint_nbytes <= _RUNG_TOKENS * token_nbytes


def fitting_position(
    nbytes: int, token_nbytes: int, checkpoint_nbytes: int, window: int, block_size: int
) -> int:
    """The last block boundary whose rows fit in that many bytes, with the state to resume there."""
    state_nbytes = 2 * checkpoint_nbytes
    if window:  # its rows come in whole blocks
        state_nbytes += 2 * block_size * checkpoint_nbytes // window
    return (nbytes - state_nbytes) // (token_nbytes + TOKEN_NBYTES) // block_size * block_size


def window_ranges(plan: Plan, position: int, window: int, block_size: int) -> list[tuple[int, int]]:
    """The window rows to hold when the prefill is at that position, in whole blocks: those behind
    it and behind each planned checkpoint, and those of the prompt's end."""
    spans = [(at - window, at) for at in (*plan.checkpoints, position)]
    merged: list[tuple[int, int]] = []
    for start, end in sorted([*spans, (plan.window_start, UNBOUNDED)]):
        start, end = max(0, start) // block_size * block_size, -(-end // block_size) * block_size
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


def spaced_cuts(wanted: Iterable[tuple[int, int]], step_tokens: int) -> list[tuple[int, int]]:
    """Each cut with its row of a batch, moved a token earlier if it would leave a segment of one
    token. On Metal, mlx-lm runs those through decode kernels, which ignore a batch's padding."""
    spaced, last = set(), 0
    for cut, row in sorted(wanted):
        cut = min(cut, step_tokens - 2)
        last = cut if cut - last >= 2 else last
        spaced |= {(last, row)} if last else set()
    return sorted(spaced)
