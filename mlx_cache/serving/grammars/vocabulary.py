"""A model's tokens, as llguidance knows them."""

import re
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper
from llguidance.hf import from_tokenizer


class Vocabulary:
    """It takes about a second to make. A special token matches no text in a grammar, only its id.
    Every added token of the form <...> counts as special."""

    def __init__(self, tokenizer: Any) -> None:
        self.end_tokens = sorted(tokenizer.eos_token_ids)
        # mlx-lm's wrapper forwards a method, and this is the public way to the object inside.
        inner = tokenizer.get_vocab.__self__
        try:
            self.tokenizer = from_tokenizer(inner, eos_token=self.end_tokens)
        except ValueError:
            wrapper = TokenizerWrapper(_DecodedTokens(inner, self.end_tokens))
            self.tokenizer = LLTokenizer(wrapper, eos_token=self.end_tokens)
        self.special: dict[str, int] = {
            text: token
            for text, token in inner.get_added_vocab().items()
            if self.tokenizer.is_special_token(token)
        }
        self.end_texts = [str(inner.decode([token])) for token in self.end_tokens]
        longest_first = sorted(self.special, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """Plain text, which may be empty, and special tokens by turns."""
        return self._special.split(text)


class _DecodedTokens:
    """For a tokenizer whose file llguidance cannot read. A token that is only a part of a
    character is never allowed."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, end_tokens: list[int]) -> None:
        self.eos_token_id = end_tokens[0]
        marked = [
            t for text, t in tokenizer.get_added_vocab().items() if text[0] + text[-1] == "<>"
        ]
        self.special_token_ids = sorted({*marked, *tokenizer.all_special_ids, *end_tokens})
        # Some tokenizers drop the space that begins a text, so each token is decoded after another.
        anchor = tokenizer.encode("a", add_special_tokens=False)
        texts = tokenizer.batch_decode([[*anchor, token] for token in range(len(tokenizer))])
        self.tokens = [b"" if "\ufffd" in t else t.removeprefix("a").encode() for t in texts]

    def __call__(self, text: str | bytes) -> list[int]:
        """llguidance would force the tokens that this gives, and none is to be forced."""
        return []
