"""Where the messages of a chat begin, found in its tokens."""

import re
from typing import Any, NamedTuple

import numpy as np

from mlx_cache.engine.planner import REWRITE_TOKENS
from mlx_cache.engine.tokens import Tokens

# Of each marker, the first few end a system prompt and the last few precede what is edited.
# Those between would cost a checkpoint each, and the prefill steps' own are near enough.
_FEW = 2
_CONTENT = "Xq7content"


class Found(NamedTuple):
    forks: set[int]  # where a system prompt may end
    rewrites: set[int]  # where a think block begins that the next turn will drop
    recent: set[int]  # where the last messages begin


class Boundaries:
    """Learns what the chat template puts between messages by rendering a short chat."""

    def __init__(self, tokenizer: Any) -> None:
        separators = _separators(tokenizer)
        self._markers = {m for text in separators if (m := _marker(tokenizer, text))}
        # Some templates join the system prompt to the first question with nothing but blank lines.
        self._joints = {_marker(tokenizer, text) for text in separators if text.isspace()}
        self._think = tuple(getattr(tokenizer, "think_start_tokens", None) or ())

    def find(self, tokens: Tokens) -> Found:
        found = Found(set(), set(), set())
        for marker in self._markers:
            ends = [at + len(marker) for at in _occurrences(tokens, marker) if at > 1]
            found.forks.update(ends[:_FEW])
            (found.forks if marker in self._joints else found.recent).update(ends[-_FEW:])
        if self._think:
            tail = len(tokens) - REWRITE_TOKENS
            found.rewrites.update(at for at in _occurrences(tokens, self._think) if at > tail)
        return found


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
