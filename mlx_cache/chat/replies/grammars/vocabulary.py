"""A model's tokens, as llguidance knows them."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper
from llguidance.hf import from_tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mlx_cache.errors import InputError
from mlx_cache.tokens import encode_as_is


class Vocabulary:
    """A model's tokens for llguidance, which take a second or two to read. A special token matches
    no text in a grammar, only its id. Every added token of the form <...> counts as special."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.eos_token_ids:
            raise InputError("a reply cannot be constrained, since the model has no end token")
        self.end_tokens = sorted(tokenizer.eos_token_ids)
        self.end_texts = [str(tokenizer.decode([token])) for token in self.end_tokens]
        self.special: dict[str, int] = {
            added.content: token
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.special or re.fullmatch("<.*>", added.content)
        }
        # mlx-lm's wrapper forwards a method, and this is the public way to the object inside.
        inner, special = tokenizer.get_vocab.__self__, {*self.special.values(), *self.end_tokens}
        tokens = TokenizerWrapper(_Tokens(inner, special, self.end_tokens[0]))
        self.tokenizer = LLTokenizer(tokens, eos_token=self.end_tokens)
        longest_first = sorted(self.special, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """Plain text, which may be empty, and special tokens by turns."""
        return self._special.split(text)


class _Tokens:
    """What llguidance asks of a tokenizer. Its own reading of one would answer a schema that
    holds a special token's text with that token, and then fail on it."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, special: set[int], end_token: int) -> None:
        self.eos_token_id, self.special_token_ids = end_token, sorted(special)
        self._reading: LLTokenizer | None = None
        try:
            self._reading = read = from_tokenizer(tokenizer, eos_token=end_token, slices=[])
            self.tokens = [read.decode_bytes([token]) for token in range(read.vocab_size)]
        except ValueError:  # llguidance cannot read its file
            self.tokens = _decoded(tokenizer)
        self._ids = {raw: token for token, raw in enumerate(self.tokens) if token not in special}
        self._special, self._longest = special, max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """Return the tokens of text that a grammar forces."""
        if self._reading is not None:
            usual = self._reading.tokenize_bytes(text)
            if self._special.isdisjoint(usual) and self._reading.decode_bytes(usual) == text:
                return usual
        return list(self._longest_first(text))

    def _longest_first(self, text: bytes) -> Iterator[int]:
        at = 0
        while at < len(text):
            starts = (text[at : at + length] for length in range(self._longest, 0, -1))
            if (start := next((each for each in starts if each in self._ids), None)) is None:
                return
            yield self._ids[start]
            at += len(start)


def _decoded(tokenizer: Any) -> list[bytes]:
    """Return each token's bytes. A token that gets none is never allowed."""
    # Some tokenizers drop the space that begins a text, so each token is decoded after another.
    anchor = encode_as_is("a", tokenizer)
    before = tokenizer.decode(anchor)
    texts = tokenizer.batch_decode([[*anchor, token] for token in range(len(tokenizer))])
    return [bytes_of(at, text.removeprefix(before), tokenizer) for at, text in enumerate(texts)]


def bytes_of(token: int, text: str, tokenizer: Any) -> bytes:
    """Return the bytes of a token that decodes to that text, though it may be a part of a
    character. Return none if they are not known."""
    if "\ufffd" not in text:
        return text.encode()
    piece, byte_of = tokenizer.convert_ids_to_tokens(token) or "", _byte_of_character()
    if re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return bytes(map(byte_of.__getitem__, piece)) if set(piece) <= byte_of.keys() else b""


@functools.cache
def _byte_of_character() -> dict[str, int]:
    return {character: byte for byte, character in bytes_to_unicode().items()}
