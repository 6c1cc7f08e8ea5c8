"""How many bytes a sequence holds, and how many more a step needs. Integers only."""

import bisect
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from mlx_cache.reuse.passes import SPARE_TOKENS, UNBOUNDED
from mlx_cache.tokens import MAX_PROMPT_TOKENS

MIN_SEGMENT_TOKENS = 16  # of attention's queries
SEGMENTS_IN_FLIGHT = 2  # the next is allocated before the last is freed


@dataclass(frozen=True)
class Footprint:
    token_nbytes: int  # of one token's rows
    state_nbytes: int = 0  # what a sequence holds whatever its length
    step_nbytes: int = 0  # scratch of any step
    width_nbytes: int = 0  # scratch for each token of a step
    score_nbytes: int = 0  # attention's scratch for each pair of a query and a key
    key_nbytes: int = 0  # and for each key, as when latent attention expands its rows
    segments_nbytes: int = UNBOUNDED  # attention that would take more runs in segments within this
    segment_key_nbytes: int = 0  # what even the least segment takes for each key
    growth_nbytes: int = 0  # scratch for each token, while one array of a cache is copied to grow
    logits_nbytes: int = 0  # of one token
    checkpoint_nbytes: int = 0  # of each that is taken inside a step
    mask_nbytes: int = 1  # for each query and key, since some models make the whole step's mask
    plain_tokens: int = MAX_PROMPT_TOKENS  # a longer sequence has been quantized
    quantized_token_nbytes: int = 0

    @property
    def segment_pairs(self) -> int:
        """The most queries × keys that attention's segments may score at one time."""
        return self.segments_nbytes // SEGMENTS_IN_FLIGHT // max(1, self.score_nbytes)

    def needs_segments(self, width: int, end: int) -> bool:
        return self._attention(width, end) > self._segments(end)

    def _segments(self, end: int) -> int:
        return self.segments_nbytes + self.segment_key_nbytes * end

    def _attention(self, width: int, end: int) -> int:
        return (width * self.score_nbytes + self.key_nbytes) * end

    def held(self, length: int) -> int:
        rows = length + SPARE_TOKENS
        plain = self.token_nbytes * min(rows, self.plain_tokens + SPARE_TOKENS)
        return self.state_nbytes + max(plain, self.quantized_token_nbytes * rows)

    def quantized_late(self) -> "Footprint":
        """Return the footprint of a prompt that is quantized only when it has been prefilled."""
        both_nbytes = self.quantized_token_nbytes + self.token_nbytes
        return replace(self, quantized_token_nbytes=self.quantized_token_nbytes and both_nbytes)

    def stored(self, length: int) -> int:
        """Estimate what the store needs for a prefix of that length."""
        return self.held(length - SPARE_TOKENS // 2)

    def scratch(self, width: int, end: int, *, in_segments: bool = True) -> int:
        """Return the scratch of a step of that many tokens, after which the sequence has ``end``.
        Only one sequence's own prefill step can run ``in_segments``."""
        attention = self._attention(width, end)
        if in_segments:
            attention = min(attention, self._segments(end))
        by_token = self.width_nbytes + self.mask_nbytes * end
        return max(self.step_nbytes + width * by_token + attention, self.growth_nbytes * end)

    def widest(self, nbytes: int, position: int, most: int) -> int:
        """Return the widest step from that position, up to ``most``, whose scratch fits in those
        bytes."""
        widths = range(1, most + 1)
        return bisect.bisect(widths, nbytes, key=lambda w: self.scratch(w, position + w))

    def longest(self, nbytes: int, width: int) -> int:
        """Return the longest sequence that fits in those bytes with steps of that width."""
        lengths = range(1, MAX_PROMPT_TOKENS + 1)
        return bisect.bisect(lengths, nbytes, key=lambda n: self.held(n) + self.scratch(width, n))


def tightest(ranks: Sequence[tuple[Footprint, int]]) -> Footprint:
    """Combine the ranks' footprints into one, which fits in rank 0's room only if each rank's own
    fits in that rank's."""
    first, first_room = ranks[0]
    sizes = {
        name: max(-(-getattr(own, name) * first_room // max(1, room)) for own, room in ranks)
        for name in asdict(first)
        if name.endswith("_nbytes")
    }
    return replace(first, **sizes)
