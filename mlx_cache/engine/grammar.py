"""Which tokens a grammar allows next."""

import copy

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from mlx_cache.errors import InputError

LIMITS = LLParserLimits(verbose_errors=False)  # a verbose one would quote the reply


class GrammarError(InputError):
    """The grammar is invalid, or more complex than llguidance's limits allow."""


class Grammar:
    """Compiling takes long, so it is not for the model's thread. Replies can share one."""

    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        self.start = LLMatcher(tokenizer, source, log_level=0, limits=LIMITS)
        self.start.compute_bitmask()  # some faults show only now
        if self.start.is_error():
            cause = self.start.get_error().replace("<non-verbose/>", "")
            raise GrammarError(" ".join(cause.split())[:300])

    def after(self, tokens: list[int]) -> "Grammar":
        """Return the grammar of what may follow those tokens."""
        rest = copy.copy(self)
        rest.start = self.start.deep_copy()
        if not rest.start.consume_tokens(tokens):
            raise GrammarError("the reply that is to be continued does not fit its format")
        return rest


class Matcher:
    """One reply's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._matcher, self._num_consumed = grammar.start.deep_copy(), 0

    def allowed(self, reply: list[int], width: int) -> NDArray[np.bool_]:
        """Say which of ``width`` tokens may follow the reply, which extends the last one given."""
        matcher = self._matcher
        matcher.consume_tokens(reply[self._num_consumed :])
        self._num_consumed = len(reply)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            raise GrammarError(f"the reply could not be held to its schema: {cause}")
        # Logits beyond the tokenizer's last token get zeros.
        return np.unpackbits(bits, count=width, bitorder="little").view(np.bool_)
