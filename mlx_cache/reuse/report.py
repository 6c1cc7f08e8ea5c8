"""What a request reused, and why not more."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from mlx_cache.reuse.parting import parting_texts
from mlx_cache.store import Cause, Reason, Restored


@dataclass(frozen=True)
class Reuse:
    prompt_tokens: int
    matched_tokens: int = 0  # leading tokens that the store knows
    cached_tokens: int = 0  # tokens really skipped; the last token is always run
    tier: str | None = None  # "memory", "disk" or "remote": the slowest that was read
    reason: str | None = None  # why the others were not skipped
    drafted_tokens: int = 0  # those of the reply that were drafted, and kept

    @classmethod
    def bypassed(cls, prompt_tokens: int, why: str) -> Self:
        return cls(prompt_tokens).because([Cause.BYPASSED.of(why)])

    @classmethod
    def of(cls, restored: Restored, prompt_tokens: int) -> Self:
        match = restored.match
        return cls(prompt_tokens, match.matched_tokens, match.cached_tokens, restored.tier)

    def because(self, reasons: Sequence[Reason]) -> Self:
        return replace(self, reason="; ".join(map(str, reasons)) or None)


@dataclass(frozen=True)
class Hit:
    """What ``fetch`` found. ``cache`` holds ``reuse.cached_tokens`` tokens, and is the caller's.
    ``stops`` are the later positions at which to commit it, for other prompts to resume there."""

    cache: Any
    reuse: Reuse
    stops: tuple[int, ...] = ()


@dataclass(frozen=True)
class Explanation:
    """What a prompt would reuse, and a few tokens on each side of where its match ends."""

    reuse: Reuse
    shared: list[int]
    prompt_after: list[int]
    stored_after: list[int]  # how the stored prompt that is most like it goes on

    def texts(self, tokenizer: Any) -> dict[str, str | None]:
        """Return the three lists as text, cut between whole characters, and ``difference``: what
        differs where the eye might not tell, such as the two sides' code points."""
        return parting_texts(tokenizer, self.shared, self.prompt_after, self.stored_after)


def reasons_for(restored: Restored, prompt_tokens: int, limit: Reason | None) -> list[Reason]:
    """List why not more was reused. ``limit`` is what keeps it from all that matches."""
    match = restored.match
    matched, cached = match.matched_tokens, match.cached_tokens
    if cached >= max(prompt_tokens - 1, 1):
        return []
    if restored.fault:
        return [restored.fault]
    reasons = []
    if match.evicted:
        reasons.append(Cause.EVICTED.of(matched))
    elif not matched:
        reasons.append(Cause.NOTHING_STORED.of())
    elif prompt_tokens == 1:
        reasons.append(Cause.LAST_TOKEN.of())
    elif matched < prompt_tokens - 1:
        reasons.append((Cause.PARTED if match.departure else Cause.NOTHING_BEYOND).of(matched))
    if limit:
        reasons.append(limit)
    elif cached < min(matched, prompt_tokens - 1):
        reasons.append(Cause.NO_CHECKPOINT.of(matched, cached))
    return reasons
