"""Saying that a prompt is stored, but by another library, dtype or number of ranks."""

import hashlib
import re
from collections.abc import Sequence

from mlx_cache.reuse.runner import ModelRunner
from mlx_cache.store import Cause, Chain, PrefixStore, Query, Reason
from mlx_cache.store.tiers.base import UNKNOWN, Origin


def origin_of(runner: ModelRunner, salt_digits: str | None) -> Origin:
    libraries = [] if runner.is_claimed else re.findall(r"\w[\w.-]* \d[\w.+!]*", runner.identity)
    salt_hash = "" if salt_digits is None else hashlib.sha256(salt_digits.encode()).hexdigest()
    shared = f" on {runner.ranks.size} ranks" if runner.ranks.size > 1 else ""
    return Origin(", ".join(libraries), runner.dtype + shared, salt_hash)


def other_origin(
    store: PrefixStore, chains: Sequence[Chain], matched_tokens: int, model: str, ours: Origin
) -> Reason | None:
    """Say why a prompt that is stored in none of its ``chains`` but elsewhere cannot hit.

    Only prompts with the request's own salt are looked at. Version 0.1's files do not
    show theirs, so a request without a salt learns just that the model has some.
    """
    chain, own_namespaces = chains[0], {each.namespace for each in chains}
    best, reason = matched_tokens, None
    for namespace, theirs in store.origins(model, ours.salt_hash).items():
        if namespace not in own_namespaces and (difference := _difference(theirs, ours)):
            there = Chain(namespace, chain.tokens, chain.block_size)
            found = store.peek(
                Query(there, there.num_tokens, asks_remote=False)
            ).match.matched_tokens
            if found > best:
                best, reason = found, Cause.OTHER_ORIGIN.of(found, difference)
    if reason or matched_tokens or ours.salt_hash:
        return reason
    earlier = store.origins(model, UNKNOWN)
    if not earlier or not earlier.keys().isdisjoint(own_namespaces):
        return None
    difference = max(_difference(theirs, ours) for theirs in earlier.values())
    if not difference and ours.library:
        difference = f"without recording whether it used {ours.library}"
    return Cause.EARLIER_ORIGIN.of(difference) if difference else None


def _difference(theirs: Origin, ours: Origin) -> str:
    pairs = {"with": (theirs.library, ours.library), "in": (theirs.dtype, ours.dtype)}
    return ", and ".join(
        f"{word} {other}, not {own}"
        for word, (other, own) in pairs.items()
        if own and other not in ("", UNKNOWN, own)
    )
