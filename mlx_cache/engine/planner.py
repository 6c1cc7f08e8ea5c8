"""Where a prefill is cut, and which of its states may be shared. Pure functions of integers."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

# Chat templates drop think blocks, and BPE merges again, within this many tokens of the end.
REWRITE_TOKENS = 16
# A reply keeps checkpoints at the last two multiples of this, for a rewrite that reaches into it.
REPLY_STRIDE = REWRITE_TOKENS // 2
_UNBOUNDED = 1 << 62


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


def plan_stages(
    num_tokens: int,
    step: int,
    split_limit: int | None,
    quantize_from: int | None,
    lookahead: int = 0,
) -> list[Stage]:
    """The stages of a prompt. The last one reaches as far into the reply as may be stored.

    A cold run cuts at each multiple of ``step`` and before the last token, and quantizes at its
    first cut at or after ``quantize_from``. A draft model runs ``lookahead`` tokens ahead.
    """
    last = num_tokens - 1
    end, quantized_at, fixed_from = _UNBOUNDED, _UNBOUNDED, _UNBOUNDED
    if quantize_from is not None:
        first_cut = max(1, -(-quantize_from // step)) * step
        if first_cut < last:
            quantized_at = first_cut
        else:
            end = max(last, quantize_from - 1 - lookahead)
    if split_limit is not None:
        end = min(end, max(last, split_limit - lookahead))
        if last > split_limit:
            fixed_from = split_limit // step * step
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
    """Further cuts, at which a later prompt is likely to part from this one. Each costs a pass
    through the model, so one that is wanted only ``about`` there yields to another just before."""
    cuts = {resumed, *exactly, num_tokens - REWRITE_TOKENS}
    for position in sorted(about):
        if not any(0 <= position - cut <= REWRITE_TOKENS for cut in cuts):
            cuts.add(position)
    return sorted(cut for cut in cuts if resumed < cut < num_tokens - 1)
