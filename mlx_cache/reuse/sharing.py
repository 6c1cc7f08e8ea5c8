"""Prefilling once what several prompts have in common."""

from typing import Any

from mlx_cache.reuse.request import CachedRequest
from mlx_cache.store.tiers.entry import common_prefix

WORTH_SHARING = 32  # fewer tokens cost less to repeat than the extra pass that would share them


def shareable_length(lender: CachedRequest[Any], borrower: CachedRequest[Any]) -> int:
    """Return the deepest position at which a cold run of the borrower has the lender's state."""
    if lender.refusal or borrower.refusal or not _has_same_namespace(lender, borrower, 1):
        return 0
    length = common_prefix(lender.tokens[:-1].tobytes(), borrower.tokens[:-1].tobytes())
    for span in reversed(borrower.keys.spans):
        theirs = lender.keys.span_at(span.start + 1)
        if span.start < length and theirs and _has_same_namespace(lender, borrower, span.start + 1):
            positions = range(min(length, span.end, theirs.end), span.start, -1)
            accepted = filter(borrower.keys.query(span).accepts, positions)
            if position := next(filter(lender.keys.query(theirs).accepts, accepted), 0):
                return position
    return 0


def can_fork(lender: CachedRequest[Any], borrower: CachedRequest[Any], position: int) -> bool:
    """Tell whether the lender's live cache at that shareable position is the borrower's too. It
    is not if just one of the two quantizes there."""
    cuts = [each.runner.schedule.quantization_cut(len(each.tokens)) for each in (lender, borrower)]
    return cuts.count(position) != 1


def _has_same_namespace(a: CachedRequest[Any], b: CachedRequest[Any], position: int) -> bool:
    first, second = (
        span and each.keys.chain(span, each.tokens[:1]).namespace
        for each in (a, b)
        for span in [each.keys.span_at(position)]
    )
    return first is not None and first == second
