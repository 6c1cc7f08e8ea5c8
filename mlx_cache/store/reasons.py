"""Why a request reused less than its whole prompt. Code looks at the cause, people at the text."""

from enum import Enum
from typing import NamedTuple


class Cause(Enum):
    """A cause of a miss. Each value is the wording, with a place for each detail."""

    NOTHING_STORED = "nothing stored begins like this prompt"
    OTHER_ORIGIN = "its first {} tokens are stored, but {}"
    EARLIER_ORIGIN = "an earlier mlx-cache stored prompts for this model {}"
    UNVERIFIED = "an earlier mlx-cache stored its first {} tokens, but {}"
    NOTHING_BEYOND = "nothing stored beyond token {}"
    PARTED = "parted at token {} from the nearest stored prompt"
    LAST_TOKEN = "the last token is always run"
    NO_CHECKPOINT = "no checkpoint near token {}, so resumed at {}"
    CAPPED = "asked to skip at most {} tokens"
    EVICTED = "evicted: what was stored from token {} on did not fit the limits"
    DAMAGED = "damaged: {}: {}"
    UNREADABLE = "unreadable: {}: {}"
    REFUSED = "refused: {} does not fit this model: {}"
    BYPASSED = "bypassed: {}"
    SPLIT_DEPENDENT = "past token {} this model's state depends on where the prefill is split ({})"
    QUANTIZED = "with kv_bits, only state that a cold run would quantize alike is shared"
    SHARED = "shared its first {} tokens with a request that was running"
    OTHER_RANK = "rank {} limits the hit to {} tokens: {}"
    NOT_COMPILED = "not compiled: {}"

    def of(self, *details: object) -> "Reason":
        return Reason(self, details)


class Reason(NamedTuple):
    cause: Cause
    details: tuple[object, ...]

    def __str__(self) -> str:
        return self.cause.value.format(*self.details)
