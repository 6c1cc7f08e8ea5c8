"""What the ranks of one model settle for a request: where it resumes, and which passes it makes.

Ranks that make different passes do not fail. They sum unrelated buffers, and give wrong tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import xxhash

from mlx_cache.reuse.keys import PromptKeys
from mlx_cache.reuse.passes import Plan
from mlx_cache.reuse.ranks import Ranks
from mlx_cache.store import Cause, PrefixStore, Reason, Restored
from mlx_cache.tokens import Tokens

Run = tuple[int, int]  # the first and the last of a run of positions


class Agreed(NamedTuple):
    position: int
    limit: Reason | None = None  # which rank kept the others from going further, and why


def digest_of(tokens: Tokens) -> str:
    return xxhash.xxh3_128_hexdigest(tokens.tobytes())


def agree_on_position(
    ranks: Ranks,
    keys: PromptKeys,
    store: PrefixStore,
    ceiling: int,
    why: Callable[[Restored], str],
) -> Agreed | None:
    """Return the deepest position up to the ceiling at which every rank can resume, or None if the
    ranks have different prompts. It takes one collective, and a second if their stores differ."""
    _, found = keys.deepest(store, lambda _, query: store.peek(query), ceiling)
    own = digest_of(keys.prompt), found.match.cached_tokens
    digests, deepest = zip(*ranks.gather(own), strict=True)
    if len(set(digests)) > 1:
        return None
    if (least := min(deepest)) == max(deepest):
        return Agreed(least)
    runs, causes = zip(*ranks.gather([_resumable(keys, store, least), why(found)]), strict=True)
    position, rank = deepest_in_all(runs), deepest.index(least)
    return Agreed(position, Cause.OTHER_RANK.of(rank, position, causes[rank]))


def agree_on_plan(ranks: Ranks, plan: Plan, position: int, why: str) -> Plan | Reason:
    """Return a plan with every rank's cuts and checkpoints, after the restore. If a rank could not
    read what it had found, the result says which, and ``why`` it could not."""
    own = [
        sorted(each) for each in (plan.cuts, plan.checkpoints, plan.cheap_checkpoints, plan.forks)
    ]
    positions, causes, *parts = zip(*ranks.gather([position, why[:200], *own]), strict=True)
    if (least := min(positions)) < max(positions):
        return Cause.OTHER_RANK.of(rank := positions.index(least), least, causes[rank])
    cuts, checkpoints, cheap, forks = (frozenset().union(*part) for part in parts)
    return replace(
        plan,
        cuts=tuple(sorted(cuts)),
        checkpoints=checkpoints,
        cheap_checkpoints=cheap,
        forks=forks,
    )


def deepest_in_all(by_rank: Sequence[Sequence[Run]]) -> int:
    """Return the deepest position that lies in a run of every rank, or 0."""
    ends = sorted({last for runs in by_rank for _, last in runs}, reverse=True)
    common = (at for at in ends if all(any(a <= at <= b for a, b in runs) for runs in by_rank))
    return next(common, 0)


def _resumable(keys: PromptKeys, store: PrefixStore, ceiling: int) -> list[Run]:
    """Return the runs of positions at which this rank can resume, the deepest first."""
    runs = []
    while ceiling > 0:
        span, found = keys.deepest(store, lambda _, query: store.peek(query), ceiling)
        match, first = found.match, span.start + 1
        if not (last := match.cached_tokens):
            break
        if match.checkpoint:
            first = last
        elif match.windows and (start := match.windows[0].entry.start):
            first = min(last, max(first, start + keys.query(span).window))
        runs.append((first, last))
        ceiling = first - 1
    return runs
