"""How many bytes a sequence holds, and how many more a step needs. Integers only."""

import bisect
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from mlx_cache.reuse.passes import SPARE_TOKENS
from mlx_cache.tokens import MAX_PROMPT_TOKENS


@dataclass(frozen=True)
class Footprint:
    token_nbytes: int  # of one token's rows
    state_nbytes: int = 0  # what a sequence holds whatever its length
    step_nbytes: int = 0  # scratch of any step
    width_nbytes: int = 0  # scratch for each token of a step
    score_nbytes: int = 0  # scratch for each pair of a step's token and a token that it attends to
    growth_nbytes: int = 0  # scratch for each token of the context, while a cache is copied to grow
    logits_nbytes: int = 0  # of one token
    plain_tokens: int = MAX_PROMPT_TOKENS  # a longer sequence has been quantized
    quantized_token_nbytes: int = 0

    def held(self, length: int) -> int:
        rows = length + SPARE_TOKENS
        plain = self.token_nbytes * min(rows, self.plain_tokens + SPARE_TOKENS)
        return self.state_nbytes + max(plain, self.quantized_token_nbytes * rows)

    def stored(self, length: int) -> int:
        """Estimate what the store needs for a prefix of that length."""
        return self.held(length - SPARE_TOKENS // 2)

    def scratch(self, width: int, end: int) -> int:
        """Return the scratch of a step of that many tokens, after which the sequence has
        ``end``."""
        by_token = self.width_nbytes + self.score_nbytes * end
        return self.step_nbytes + self.growth_nbytes * end + width * by_token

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
    return Footprint(**sizes, plain_tokens=first.plain_tokens)
