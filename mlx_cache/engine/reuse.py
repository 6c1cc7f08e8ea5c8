"""What a request reused, and why not more."""

from dataclasses import dataclass
from typing import Any, Self

from mlx_cache.store import Restored


@dataclass(frozen=True)
class Reuse:
    prompt_tokens: int
    matched_tokens: int = 0  # those that the store knows
    cached_tokens: int = 0  # those really skipped; the last token is always run
    tier: str | None = None  # "memory", "disk" or "remote": the slowest that was read
    reason: str | None = None  # why the others were not skipped

    @classmethod
    def bypassed(cls, prompt_tokens: int, why: str) -> Self:
        return cls(prompt_tokens, reason=f"bypassed: {why}")

    @classmethod
    def of(cls, restored: Restored, prompt_tokens: int, limits: str | None = None) -> Self:
        """``limits`` says what, if anything, kept the request from using all that matched."""
        match = restored.match
        reason = None
        if match.cached_tokens < max(prompt_tokens - 1, 1):
            reason = restored.fault or "; ".join(_reasons(restored, prompt_tokens, limits))
        return cls(prompt_tokens, match.matched_tokens, match.cached_tokens, restored.tier, reason)


@dataclass(frozen=True)
class Hit:
    """``cache`` holds ``reuse.cached_tokens`` tokens, and is the caller's to change or drop."""

    cache: Any
    reuse: Reuse


@dataclass(frozen=True)
class Explanation:
    """What a prompt would reuse, and a few tokens on each side of where its match ends."""

    reuse: Reuse
    shared: list[int]
    prompt_after: list[int]
    stored_after: list[int]  # of the nearest stored prompt


def refusal_in(reuse: Reuse) -> str | None:
    """The reason, if it is one for which the request has stored nothing."""
    return reuse.reason if str(reuse.reason).startswith(("bypassed", "refused")) else None


def _reasons(restored: Restored, prompt_tokens: int, limits: str | None) -> list[str]:
    match = restored.match
    matched, cached = match.matched_tokens, match.cached_tokens
    reasons = []
    if match.evicted:
        reasons.append(f"evicted: what was stored from token {matched} on did not fit the limits")
    elif not matched:
        reasons.append("nothing stored begins like this prompt")
    elif prompt_tokens == 1:
        reasons.append("the last token is always run")
    elif matched < prompt_tokens - 1 and match.departure:
        reasons.append(f"parted at token {matched} from the nearest stored prompt")
    elif matched < prompt_tokens - 1:
        reasons.append(f"nothing stored beyond token {matched}")
    if limits:
        reasons.append(limits)
    elif cached < min(matched, prompt_tokens - 1):
        reasons.append(f"no checkpoint near token {matched}, so resumed at {cached}")
    return reasons
