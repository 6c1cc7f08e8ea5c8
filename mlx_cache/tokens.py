"""Prompts as the engine holds them."""

import array
from collections.abc import Callable
from typing import Any

import numpy as np

from mlx_cache.errors import InputError

Tokens = np.ndarray[Any, np.dtype[np.int64]]
Encode = Callable[[str], Tokens]

TOKEN_DTYPE = np.dtype("<i8")
MAX_PROMPT_TOKENS = 1 << 24
MAX_PROMPT_NBYTES = 1 << 26


def as_tokens(prompt: Any, tokenizer: Any = None) -> Tokens:
    """Convert a list or array of integers, or text, which is encoded as mlx-lm encodes it."""
    if isinstance(prompt, str):
        prompt = encode_prompt(prompt, tokenizer)
    if shape := getattr(prompt, "shape", None):
        if len(shape) == 2 and shape[0] > 1:
            raise InputError(f"the prompt is a batch of {shape[0]}: give one sequence")
        prompt = prompt[0] if len(shape) == 2 and shape[0] else prompt
    try:
        if len(prompt) > MAX_PROMPT_TOKENS:
            raise InputError(f"the prompt has more than {MAX_PROMPT_TOKENS:,} tokens")
        if isinstance(prompt, bytes | bytearray | dict | set):
            raise TypeError(f"it is a {type(prompt).__name__}")
        if len(prompt) and isinstance(prompt[0], dict):
            raise InputError("this call takes text or token ids, and no chat: apply its template")
        is_ours = isinstance(prompt, np.ndarray) and (prompt.dtype, prompt.ndim) == (np.int64, 1)
        values = prompt.tobytes() if is_ours else prompt.tolist() if shape else prompt
        tokens = array.array("q", values)
    except (TypeError, OverflowError) as error:
        raise InputError(f"a prompt is text or a sequence of 64-bit integers: {error}") from None
    if not tokens:
        raise InputError("the prompt is empty")
    return np.frombuffer(tokens, np.int64).astype(TOKEN_DTYPE, copy=False)


def shared_length(a: Tokens | list[int], b: Tokens | list[int]) -> int:
    """Return how many leading tokens two sequences share."""
    length = min(len(a), len(b))
    differs = np.not_equal(a[:length], b[:length])
    return int(differs.argmax()) if differs.any() else length


def require_in_vocabulary(tokens: Tokens, vocab_size: int | None, name: str = "the prompt") -> None:
    """Raise for an id outside the embeddings, which would be misread or crash the process."""
    limit = vocab_size or 1 << 31
    if (outside := np.flatnonzero((tokens < 0) | (tokens >= limit))).size:
        raise InputError(
            f"token {outside[0]} of {name} has the id {tokens[outside[0]]}, and the model's "
            f"ids run from 0 to {limit - 1}"
        )


def encode_prompt(text: str, tokenizer: Any) -> list[int]:
    """Encode a plain prompt, with the tokenizer's opening token unless it has one already."""
    if tokenizer is None:
        raise InputError("a text prompt needs a tokenizer: give the engine one, or pass token ids")
    if not text:
        raise InputError("the prompt is empty")
    if len(text) > MAX_PROMPT_NBYTES:
        raise InputError(f"the prompt has more than {MAX_PROMPT_NBYTES:,} characters")
    has_bos = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
    return list(tokenizer.encode(text, add_special_tokens=not has_bos))


def encode_as_is(text: str, tokenizer: Any) -> list[int]:
    """Encode a rendered chat, or a piece of a prompt, and add no special token."""
    return list(tokenizer.encode(text, add_special_tokens=False))


def array_as_is(text: str, tokenizer: Any) -> Tokens:
    """Return ``encode_as_is`` as an array, which may be empty."""
    return np.array(encode_as_is(text, tokenizer), TOKEN_DTYPE)


def encode_after(before: str, text: str, tokenizer: Any) -> list[int]:
    """Encode a text as it follows another, since some tokenizers put a space before the first."""
    opening, both = encode_as_is(before, tokenizer), encode_as_is(before + text, tokenizer)
    return (
        both[len(opening) :] if both[: len(opening)] == opening else encode_as_is(text, tokenizer)
    )


def checked_tokenizer(tokenizer: Any) -> Any:
    if tokenizer is not None and not (
        hasattr(tokenizer, "encode") and hasattr(tokenizer, "decode")
    ):
        raise InputError(f"the tokenizer must be a tokenizer or None, not {tokenizer!r:.80}")
    return tokenizer


def spared_by_xtc(tokenizer: Any) -> list[int]:
    """Return the tokens that mlx-lm's commands never let the XTC sampler exclude."""
    return [*tokenizer.encode("\n"), *tokenizer.eos_token_ids]
