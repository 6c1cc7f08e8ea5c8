"""Prefilling once what several prompts have in common."""

import copy
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from mlx_cache.reuse.request import CachedRequest
from mlx_cache.reuse.runner import Cache
from mlx_cache.store.tiers.entry import TOKEN_NBYTES, common_prefix

_WORTH_SHARING = 8  # fewer tokens cost less to repeat in the batch than to run apart
_MAX_HELD = 8  # older prefixes are found in the store


class SharedPrefixes:
    """The first prompt to need a shared prefix prefills it alone, and later ones go on from it."""

    def __init__(self, requests: Sequence[CachedRequest[Any]], batch_size: int) -> None:
        """Beside a batch of that size it holds few caches, so the peak stays near mlx-lm's."""
        lengths = shared_lengths([request.tokens[:-1].tobytes() for request in requests])
        self._lengths = dict(zip(requests, lengths, strict=True))
        max_held = min(max(1, batch_size // 4), _MAX_HELD)
        self._held: deque[tuple[bytes, Cache]] = deque(maxlen=max_held)

    def share(self, request: CachedRequest[Any]) -> None:
        """Call it for each request in order, just after its ``restore``."""
        head = request.tokens[:-1].tobytes()
        usable = [item for item in self._held if head.startswith(item[0])]
        prefix, cache = max(usable, key=lambda item: len(item[0]), default=(b"", None))
        if (length := len(prefix) // TOKEN_NBYTES) >= request.position + _WORTH_SHARING:
            request.skip_to(length, copy.deepcopy(cache))  # MLX copies no buffer for this
        for length in self._lengths.pop(request):
            if length >= request.position + _WORTH_SHARING:
                request.prefill(length)
                request.commit_as_fork()
                self._held.append((head[: length * TOKEN_NBYTES], copy.deepcopy(request.cache)))


def shareable_length(lender: CachedRequest[Any], borrower: CachedRequest[Any]) -> int:
    """The deepest position at which a cold run of the borrower has the lender's state."""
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
    """Whether the lender's live cache at that shareable position is the borrower's too. It is not
    if just one of the two quantizes there."""
    cuts = [each.runner.schedule.quantization_cut(len(each.tokens)) for each in (lender, borrower)]
    return cuts.count(position) != 1


def _has_same_namespace(a: CachedRequest[Any], b: CachedRequest[Any], position: int) -> bool:
    first, second = (
        span and each.keys.chain(span, each.tokens[:1]).namespace
        for each in (a, b)
        for span in [each.keys.span_at(position)]
    )
    return first is not None and first == second


def shared_lengths(prompts: Sequence[bytes]) -> list[list[int]]:
    """For each prompt, in ascending order, the lengths of prefixes that a later one needs too."""
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    common = [common_prefix(prompts[a], prompts[b]) for a, b in pairwise(order)]
    lengths: list[list[int]] = [[] for _ in prompts]
    # In sorted order, the prompts that share a prefix are neighbours, and such groups nest.
    groups: list[tuple[int, int]] = []  # each open group's prefix length and first member
    for at, length in enumerate([*common, 0]):
        first = at
        while groups and groups[-1][0] > length:
            shared, first = groups.pop()
            for member in sorted(order[first : at + 1])[:-1]:
                lengths[member].append(shared)
        if length > (groups[-1][0] if groups else 0):
            groups.append((length, first))
    return [each[::-1] for each in lengths]
