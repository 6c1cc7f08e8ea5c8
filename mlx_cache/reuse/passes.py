"""Where a prefill is cut, and which of its states may be shared."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

UNBOUNDED = 1 << 62
# The most rows that a cache has beyond those in use. mlx-lm grows one by 256 rows at a time, and
# each growth copies all of it.
SPARE_TOKENS = 512


@dataclass(frozen=True)
class Schedule:
    """How stock mlx-lm would run a request. Such a "cold run" cuts the prefill at each multiple
    of ``step`` and before the last token."""

    step: int
    split_limit: int | None = None  # past this position, the state depends on the cuts
    quantize_from: int | None = None  # it quantizes at its first cut at or after this position
    stores_quantized_reply: bool = False  # that is a multiple of ``step``, so the same cut for all

    def quantization_cut(self, num_tokens: int, resumed: int = 0) -> int | None:
        """Return where a prefill that counts its steps from ``resumed`` quantizes, if it does."""
        if self.quantize_from is None or num_tokens - 1 < max(self.quantize_from, 1):
            return None
        num_steps = max(1, -(-(self.quantize_from - resumed) // self.step))
        return min(resumed + num_steps * self.step, num_tokens - 1)

    def is_cold_cut(self, position: int, num_tokens: int) -> bool:
        return position % self.step == 0 or position == num_tokens - 1


@dataclass(frozen=True)
class Span:
    """The positions in ``(start, end]``, whose states share a namespace.

    Most requests have one. A new one begins where a cold run's state stops being a function of
    the tokens alone, so that nothing is ever served that a cold run would not have computed.
    """

    start: int
    end: int
    quantized_at: int | None = None  # where the rows were quantized
    fixed_splits: bool = False  # the state is right only if cut where a cold run cuts


@dataclass(frozen=True)
class Plan:
    """What one request does between the position that it resumes at and its last token."""

    steps: tuple[int, ...]  # the passes that stock mlx-lm would make, by where each ends
    cuts: tuple[int, ...]  # the steps, and a pass for each checkpoint not taken inside one
    checkpoints: frozenset[int] = frozenset()  # where a later request should be able to resume
    forks: frozenset[int] = frozenset()  # checkpoints at which other conversations may part
    memory_only: frozenset[int] = frozenset()  # checkpoints that are not worth a write
    expendable: frozenset[int] = frozenset()  # checkpoints that are the first to be evicted
    keep: frozenset[int] = frozenset()  # positions, earlier ones too, that must stay resumable
    cheap_checkpoints: frozenset[int] = frozenset()  # inside passes, if they cost little
    user_end: int | None = None
    window_start: int = 0  # every window row from here on is kept


def plan_spans(num_tokens: int, schedule: Schedule, *, sees_prefill: bool = True) -> list[Span]:
    """Return the spans of a prompt. The last one reaches as far into the reply as may be stored.

    Rows that are quantized at the prompt's last cut are stored as they were just before, which
    serves more prompts. A caller that runs the prefill itself hands over only quantized ones.
    """
    last, split_limit = num_tokens - 1, schedule.split_limit
    end, quantized_at, fixed_from = UNBOUNDED, UNBOUNDED, UNBOUNDED
    if schedule.quantize_from is not None:
        cut = schedule.quantization_cut(num_tokens)
        if cut == last and not sees_prefill:
            return [Span(0, last - 1), Span(last - 1, UNBOUNDED, quantized_at=last)]
        if cut is not None and cut < last:
            quantized_at = cut
        else:
            end = max(last, schedule.quantize_from - 1)
    if split_limit is not None:
        end = min(end, max(last, split_limit))
        if last > split_limit:
            fixed_from = split_limit // schedule.step * schedule.step
    edges = sorted({0, *(edge for edge in (quantized_at, fixed_from) if edge < last)})
    return [
        Span(start, stop, quantized_at if start >= quantized_at else None, start >= fixed_from)
        for start, stop in itertools.pairwise([*edges, end])
    ]


def reply_spans(last: Span, schedule: Schedule) -> list[Span]:
    """Return the span that a reply enters by being quantized after the prompt's ``last`` span, if
    a longer prompt would be quantized at the same token."""
    start = schedule.quantize_from
    if start is None or not schedule.stores_quantized_reply or schedule.split_limit is not None:
        return []
    return [Span(start, UNBOUNDED, quantized_at=start)] if last.quantized_at is None else []


def plan_steps(num_tokens: int, resumed: int, step: int) -> list[int]:
    """Return a cold run's own cuts, from where the request resumes."""
    last = num_tokens - 1
    return [*range((resumed // step + 1) * step, last, step), last] if resumed < last else []


def plan_passes(num_tokens: int, resumed: int, schedule: Schedule) -> Plan:
    """Plan a request that captures nothing. Its steps count from where it resumes, as mlx-lm's
    would, unless the state depends on where they fall."""
    origin = resumed if schedule.split_limit is None and schedule.quantize_from is None else 0
    shifted = plan_steps(num_tokens - origin, resumed - origin, schedule.step)
    steps = tuple(origin + cut for cut in shifted)
    return Plan(steps, steps)


def spaced_cuts(wanted: Iterable[tuple[int, int]], step_tokens: int) -> list[tuple[int, int]]:
    """Each cut with its row of a batch, moved a token earlier if it would leave a segment of one
    token. On Metal, mlx-lm runs those through decode kernels, which ignore a batch's padding."""
    spaced, last = set(), 0
    for cut, row in sorted(wanted):
        cut = min(cut, step_tokens - 2)
        last = cut if cut - last >= 2 else last
        spaced |= {(last, row)} if last else set()
    return sorted(spaced)
