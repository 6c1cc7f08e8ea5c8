"""Tokenizing only what is new in a long chat.

The tokenizers library first cuts a text at its added tokens, and then tokenizes each part alone. So
a rendered chat that is cut just before such tokens gives the same tokens piece by piece, and the
pieces of earlier turns can be looked up. A piece begins with its added token, which leaves the text
after it at a later position than the first, as Llama's and Mistral's tokenizers need.
"""

import functools
import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers import PreTrainedTokenizerFast

from mlx_cache.tokens import Encode, Tokens, array_as_is

MIN_PIECE_CHARACTERS = 2048
MAX_NBYTES = 32_000_000  # of text and tokens, which is about ten chats of 200,000 tokens
_OPENERS = "<["  # a neighbour of a token that begins so sees neither white space nor a letter
_STOCK_METHODS = ("apply_chat_template", "encode", "__call__", "_encode_plus")


class PieceCache:
    """Keeps the tokens of the latest pieces of one tokenizer's chats. A hit shows in a request's
    time, so each salt has its own. Several threads may use it at once."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._known: OrderedDict[tuple[str | None, str], Tokens] = OrderedDict()  # oldest first
        self._rules: object = None  # the tokenizer's, by which the known pieces were made
        self._cuts = re.compile("(?!)")
        self.nbytes = 0

    def encoder(self, salt: str | None, *, stores: bool) -> Encode | None:
        """Return a function that gives the tokens of a rendered chat. Return None if the tokenizer
        may have its own way from a chat to its tokens."""
        return functools.partial(self._encode, salt, stores) if _is_stock(self._tokenizer) else None

    def clear(self) -> None:
        with self._lock:
            self._known.clear()
            self.nbytes = 0

    def _encode(self, salt: str | None, stores: bool, text: str) -> Tokens:
        if len(text) < MIN_PIECE_CHARACTERS or not self._follow_tokenizer():
            return array_as_is(text, self._tokenizer)
        pieces = _pieces(text, self._cuts)
        return np.concatenate([self._tokens_of(piece, salt, stores) for piece in pieces])

    def _tokens_of(self, piece: str, salt: str | None, stores: bool) -> Tokens:
        with self._lock:
            if (tokens := self._known.get(key := (salt, piece))) is not None:
                self._known.move_to_end(key)
                return tokens
        tokens = array_as_is(piece, self._tokenizer)
        with self._lock:
            if stores and len(piece) >= MIN_PIECE_CHARACTERS and key not in self._known:
                self._known[key] = tokens
                self.nbytes += _nbytes(key, tokens)
                while self.nbytes > MAX_NBYTES:
                    self.nbytes -= _nbytes(*self._known.popitem(last=False))
        return tokens

    def _follow_tokenizer(self) -> bool:
        """Begin afresh if the caller has changed the tokenizer, as by adding a token. Return False
        if its rules cannot be read."""
        tokenizer, backend = self._tokenizer, self._tokenizer.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        try:
            rules = added, repr(backend.normalizer), repr(backend.pre_tokenizer)
        except Exception:  # what the library raises for one that is written in Python
            return False
        if rules != self._rules:
            self.clear()
            markup = f"{tokenizer.chat_template} {tokenizer.eos_token}"
            self._cuts, self._rules = _sure_cuts(list(added.values()), markup), rules
        return True


def _is_stock(tokenizer: Any) -> bool:
    """Tell whether a chat's tokens are those that the tokenizers library makes of its text."""
    inner = getattr(tokenizer.encode, "__self__", None)  # mlx-lm's wrapper forwards the method
    options = (getattr(inner, n, None) for n in ("sanitize_control_tokens", "split_special_tokens"))
    return (
        _has_method(tokenizer, "apply_chat_template", TokenizerWrapper)
        and all(_has_method(inner, name, PreTrainedTokenizerFast) for name in _STOCK_METHODS)
        and not any(options)
    )


def _has_method(instance: Any, name: str, stock: type) -> bool:
    return getattr(getattr(instance, name, None), "__func__", None) is getattr(stock, name, False)


def _sure_cuts(added: list[Any], markup: str) -> re.Pattern[str]:
    """Return a pattern for the added tokens in the markup before which the tokenizer always cuts,
    whatever the text around them is."""
    tokens = [token for token in added if not token.normalized]  # the others are looked for later
    # Another token could begin before the cut and go on after it, or depend on what precedes it.
    texts = [token.content for token in tokens]
    rivals = {text[at:] for text in texts for at in range(1, len(text)) if text[at] in _OPENERS}
    rivals |= {token.content for token in tokens if token.lstrip or token.single_word}
    sure = [
        text
        for text in texts
        if text[0] in _OPENERS and text in markup
        if not any(text.startswith(rival) or rival.startswith(text) for rival in rivals)
    ]
    return re.compile("|".join(map(re.escape, sure)) or "(?!)")


def _pieces(text: str, cuts: re.Pattern[str]) -> Iterator[str]:
    """Yield the text in pieces, of which only the last may be short."""
    start = 0
    while cut := cuts.search(text, start + MIN_PIECE_CHARACTERS):
        yield text[start : (start := cut.start())]
    yield text[start:]


def _nbytes(key: tuple[str | None, str], tokens: Tokens) -> int:
    return sum(map(sys.getsizeof, (*key, tokens)))
