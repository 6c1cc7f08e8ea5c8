"""Going on with a reply that the client has begun, or that was cut short.

The reply so far follows the prompt just as the model would have written it, which is the state
that the cache holds. A template would trim it, drop its thinking, or open it in another way.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from mlx_cache.chat.dialect import dialect_of
from mlx_cache.chat.requests.turn import BegunReply
from mlx_cache.engine.jobs import Prompt
from mlx_cache.tokens import TOKEN_DTYPE, Tokens, encode_after

_END_TOKENS = 32  # enough for any marker, even at a token a byte


def continued(prompt: Prompt, begun: BegunReply | None, tokenizer: Any) -> Prompt:
    """Return the prompt of a chat that awaits a reply, with the beginning of that reply."""
    if begun is None:
        return prompt
    text, last = _written(begun, prompt.tokens, tokenizer), _decoded(prompt.tokens[-1:], tokenizer)
    added = encode_after(last, text, tokenizer)
    tokens = np.append(prompt.tokens, np.array(added, TOKEN_DTYPE))
    return replace(prompt, tokens=tokens, num_reply_tokens=len(added))


def outline(begun: BegunReply, before: Tokens, tokenizer: Any) -> str:
    """Return a short text that leaves a parser where the reply so far does: inside the thinking or
    inside the answer. The client's own text could end in something that a parser holds back."""
    return _written(BegunReply(begun.thinking and "a", begun.text and "a"), before, tokenizer)


def _written(begun: BegunReply, before: Tokens, tokenizer: Any) -> str:
    """Return the reply so far with its markers, as it follows those tokens."""
    dialect, end = dialect_of(tokenizer), _decoded(before[-_END_TOKENS:], tokenizer)
    if not tokenizer.has_chat_template:
        return " " * bool(begun.text and not begun.text[0].isspace()) + begun.text
    opening = dialect.opening
    is_opened = end.endswith(opening) or begun.text.startswith(opening)
    answer = begun.text and ("" if is_opened else opening) + begun.text
    markers = dialect.thinking
    if markers is None or (not dialect.channels and end.rstrip().endswith(markers.end)):
        return answer  # the prompt may have closed the thinking, to turn it off
    after_start, before_end, after_end = markers.padding
    is_open = end.rstrip().endswith(markers.start)
    if not (begun.thinking or (is_open and answer)):
        return answer
    start = "" if is_open else dialect.before_thinking + markers.start
    start += "" if is_open and end.endswith(after_start) else after_start
    return start + begun.thinking + (answer and before_end + markers.end + after_end + answer)


def _decoded(tokens: Tokens, tokenizer: Any) -> str:
    return str(tokenizer.decode(tokens[tokens >= 0].tolist()))  # without pictures
