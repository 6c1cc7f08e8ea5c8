"""A prompt and its continuations as tokens, by the rule of lm-evaluation-harness."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlx_cache.errors import InputError
from mlx_cache.tokens import Tokens, as_tokens, encode_as_is

_MERGED = (
    "a token spans the prompt's end and a continuation's start. As in lm-eval, the score leaves "
    "that token out, so it is not fit for ranking: end the prompt where a word ends"
)


def encode_pairs(prompt: Any, continuations: Any, tokenizer: Any) -> list[tuple[Tokens, Tokens]]:
    """Return the prompt's tokens and the continuation's, for each continuation.

    If both are text, the spaces at the prompt's end move to the continuation. Its tokens are then
    those by which the joined text is longer than the prompt alone.
    """
    if isinstance(continuations, np.ndarray) and continuations.dtype.kind in "UO":
        continuations = continuations.tolist()
    is_list = isinstance(continuations, Sequence) or len(getattr(continuations, "shape", ())) == 2
    if not is_list or isinstance(continuations, str | bytes):
        raise InputError(f"continuations must be a list, not {type(continuations).__name__}")
    whole = stripped = as_tokens(prompt, tokenizer)
    is_text = isinstance(prompt, str)
    if is_text and prompt.rstrip() not in ("", prompt):
        stripped = as_tokens(prompt.rstrip(), tokenizer)
    pairs = []
    for idx, ending in enumerate(continuations):
        if isinstance(ending, str) and not ending:
            raise InputError(f"continuation {idx} is empty")
        if isinstance(ending, str) and is_text:
            joined = as_tokens(prompt + ending, tokenizer)
            tokens = joined[len(stripped) :].copy()  # a view would keep all of the prompt alive
            if not len(tokens):
                raise InputError(
                    f"continuation {idx} has no token of its own, since it joins the prompt's "
                    "last one: end the prompt where a word ends"
                )
            if not np.array_equal(joined[: len(stripped)], stripped):
                warnings.warn(_MERGED, stacklevel=4)
            pairs.append((stripped, tokens))
        else:
            pairs.append((whole, _encode_alone(ending, tokenizer, f"continuation {idx}")))
    return pairs


def _encode_alone(ending: Any, tokenizer: Any, name: str) -> Tokens:
    if isinstance(ending, str):
        if tokenizer is None:
            raise InputError(f"{name} is text, so the engine needs a tokenizer")
        ending = encode_as_is(ending, tokenizer)
    try:
        return as_tokens(ending)
    except InputError as error:
        raise InputError(f"{name} must be text or a list of one or more token ids") from error
