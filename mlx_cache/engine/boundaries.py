"""Where the messages of a chat begin, found in its tokens."""

import re
from typing import Any

import numpy as np

from mlx_cache.engine.tokens import Tokens

# Of each marker, the first few end a system prompt and the last few precede what is edited.
# Those between would cost a checkpoint each, and the prefill steps' own are near enough.
_FEW = 3
_CONTENT = "Xq7content"


class Boundaries:
    """Learns what the chat template puts between messages by rendering a short chat."""

    def __init__(self, tokenizer: Any) -> None:
        self._markers = {m for text in _separators(tokenizer) if (m := _marker(tokenizer, text))}
        self._think = tuple(getattr(tokenizer, "think_start_tokens", None) or ())

    def find(self, tokens: Tokens) -> tuple[set[int], set[int]]:
        """The boundaries near the prompt's start, and those near its end."""
        early: set[int] = set()
        late: set[int] = set()
        for marker in self._markers:
            ends = [at + len(marker) for at in _occurrences(tokens, marker) if at > 1]
            early.update(ends[:_FEW])
            late.update(ends[-_FEW:])
        if self._think:
            late.update(_occurrences(tokens, self._think)[-1:])
        return early, late


def _separators(tokenizer: Any) -> list[str]:
    for roles in (["system", "user", "assistant", "user"], ["user", "assistant", "user"]):
        messages = [{"role": role, "content": _CONTENT} for role in roles]
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # no tokenizer, no template, or one that refuses a system message
            continue
        return re.split(_CONTENT, text)[1:-1] if isinstance(text, str) else []
    return []


def _marker(tokenizer: Any, separator: str) -> tuple[int, ...]:
    """The part of a separator that is tokenized alike whatever text lies around it."""
    tokens = tokenizer.encode(separator, add_special_tokens=False)
    special = {
        *getattr(tokenizer, "added_tokens_decoder", ()),
        *getattr(tokenizer, "all_special_ids", ()),
    }
    if marks := [token for token in tokens if token in special]:
        return (marks[-1],)
    return tuple(tokens[1:-1] if len(tokens) > 2 else tokens)


def _occurrences(tokens: Tokens, marker: tuple[int, ...]) -> list[int]:
    starts = np.flatnonzero(tokens[: max(0, len(tokens) - len(marker) + 1)] == marker[0])
    for offset, token in enumerate(marker[1:], 1):
        starts = starts[tokens[starts + offset] == token]
    return [int(start) for start in starts]
