"""Closing a reply's thinking when it has used up its budget of tokens."""

import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_cache.chat.dialect import dialect_of
from mlx_cache.tokens import encode_after

_MAX_CHARACTER_TOKENS = 4  # a character has at most four bytes


class ThinkingBudget:
    """Limits the thinking with which one reply begins. A later marker is left alone, since it may
    be a part of a file that the model is writing. The model must have markers for thinking."""

    def __init__(self, tokenizer: Any, num_tokens: int, *, begins_thinking: bool) -> None:
        dialect = dialect_of(tokenizer)
        assert dialect.thinking
        self._tokenizer, self._num_tokens = tokenizer, num_tokens
        self._start, end = dialect.thinking.start.strip(), dialect.thinking.end
        self._opened_by_prompt = self._start * begins_thinking
        self._closed = re.compile(rf"(\s*{re.escape(self._start)}.*?{re.escape(end)})*", re.DOTALL)
        self._padding = dialect.thinking.padding[1]
        self._line_break, self._end = self._encode("\n")[0], self._encode(end)
        # The first token by which new thinking differs from an answer, and those before it.
        start = self._encode(dialect.thinking.start)
        answers = [dialect.channels.answer] if dialect.channels else dialect.silent_markers
        shared = (os.path.commonprefix([start, self._encode(each)]) for each in answers)  # noqa: RUF071
        self._header = max(shared, key=len, default=start[:0])
        reopener = start[len(self._header)]
        is_own = answers or reopener in tokenizer.added_tokens_decoder
        self._reopener = reopener if is_own else None  # a plain < may also begin a call
        self.is_active = True

    def allowed(self, reply: list[int], width: int) -> NDArray[np.bool_] | None:
        """Say which of ``width`` tokens may follow the reply, or return None if all may."""
        if len(reply) < self._num_tokens:
            return None
        text = self._opened_by_prompt + self._tokenizer.decode(reply)
        closed = self._closed.match(text)
        rest = text[closed.end() if closed else 0 :].lstrip()
        if rest.startswith(self._start):
            if text.endswith("\ufffd") and len(reply) < self._num_tokens + _MAX_CHARACTER_TOKENS:
                return None
            return np.equal(np.arange(width), self._closer(reply, text))
        self.is_active = self._start.startswith(rest)
        may_reopen = rest == self._tokenizer.decode(self._header).strip() and text.strip() != rest
        if may_reopen and self._reopener is not None:
            return np.not_equal(np.arange(width), self._reopener)
        return None

    def _closer(self, reply: list[int], text: str) -> int:
        """Return the next token of the closing marker, which the model may have begun itself."""
        end = self._end
        begun = next((n for n in range(len(end) - 1, 0, -1) if reply[-n:] == end[:n]), 0)
        return end[begun] if begun or text.endswith(self._padding) else self._line_break

    def _encode(self, text: str) -> list[int]:
        return encode_after("0", text, self._tokenizer)
