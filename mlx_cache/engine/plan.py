"""Where a prefill is cut, and which of its states may be shared. Pure functions of integers."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

# Chat templates drop think blocks, and BPE merges again, within this many tokens of the end.
REWRITE_TOKENS = 16
# A reply keeps checkpoints at the last two multiples of this, for a rewrite that reaches into it.
REPLY_STRIDE = REWRITE_TOKENS // 2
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


@dataclass(frozen=True)
class Plan:
    """What one request does between the position that it resumes at and its last token."""

    cuts: tuple[int, ...]  # where each pass through the model ends
    checkpoints: frozenset[int] = frozenset()
    forks: frozenset[int] = frozenset()  # where other conversations may part from this one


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


def plan_request(
    num_tokens: int, resumed: int, matched: int, schedule: Schedule, found: Boundaries | None
) -> Plan:
    """``found`` is None if the request needs no checkpoints."""
    steps = plan_steps(num_tokens, resumed, schedule.step)
    if found is None:
        return Plan(tuple(steps))
    forks = {*found.system_ends, matched, resumed}
    wanted = plan_checkpoints(num_tokens, resumed, forks | found.think_starts, found.message_starts)
    free = [s for s in plan_stages(num_tokens, schedule) if not s.fixed_splits]
    cuts = {*steps, *(at for at in wanted if any(s.start < at <= s.end for s in free))}
    return Plan(tuple(sorted(cuts)), frozenset(cuts), frozenset(forks))
