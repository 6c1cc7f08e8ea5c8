"""Which tokens a grammar allows next."""

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from mlx_cache.errors import InputError

LIMITS = LLParserLimits(verbose_errors=False)  # a verbose one would quote the reply


class GrammarError(InputError):
    """The grammar is invalid, or more complex than llguidance's limits allow."""


class Grammar:
    """Compiling takes long, so it is not for the model's thread. Replies can share one."""

    def __init__(self, tokenizer: LLTokenizer, lark: str) -> None:
        self.end_tokens = frozenset(tokenizer.eos_tokens)
        self.start = LLMatcher(tokenizer, lark, log_level=0, limits=LIMITS)
        self.start.compute_bitmask()  # some faults show only now
        if self.start.is_error():
            raise GrammarError(self.start.get_error().partition("\n")[0])


class Matcher:
    """One reply's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._matcher, self._end_tokens = grammar.start.deep_copy(), grammar.end_tokens
        self._consumed: list[int] = []

    def allowed(self, reply: list[int], width: int) -> NDArray[np.bool_]:
        """Which of ``width`` tokens may follow. ``reply`` need not extend the last one that was
        given, since a draft model's tokens can be taken back."""
        matcher, consumed = self._matcher, self._consumed
        kept = min(len(reply), len(consumed))
        while reply[:kept] != consumed[:kept]:
            kept -= 1
        if not self._end_tokens.isdisjoint(reply[kept:]):  # a draft has run on past the end
            return np.ones(width, np.bool_)
        if kept < len(consumed):
            matcher.rollback(len(consumed) - kept)
        matcher.consume_tokens(reply[kept:])
        consumed[kept:] = reply[kept:]
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            raise GrammarError(f"the reply could not be held to its schema: {cause}")
        # Logits beyond the tokenizer's last token get zeros.
        return np.unpackbits(bits, count=width, bitorder="little").view(np.bool_)
