"""A prompt and its continuations as tokens, by the rule of lm-evaluation-harness."""

from collections.abc import Sequence
from typing import Any

from mlx_cache.errors import InputError
from mlx_cache.inputs.tokens import Tokens, as_tokens


def encode_pairs(prompt: Any, continuations: Any, tokenizer: Any) -> list[tuple[Tokens, Tokens]]:
    """For each continuation, the prompt's tokens and its own.

    If both are text, the spaces at the prompt's end move to the continuation. Its tokens are then
    those by which the joined text is longer than the prompt alone.
    """
    is_list = isinstance(continuations, Sequence) or len(getattr(continuations, "shape", ())) == 2
    if not is_list or isinstance(continuations, str | bytes):
        raise InputError(f"continuations must be a list, not a {type(continuations).__name__}")
    whole = stripped = as_tokens(prompt, tokenizer)
    is_text = isinstance(prompt, str)
    if is_text and prompt.rstrip() not in ("", prompt):
        stripped = as_tokens(prompt.rstrip(), tokenizer)
    pairs = []
    for idx, ending in enumerate(continuations):
        if isinstance(ending, str) and not ending:
            raise InputError(f"continuation {idx} is empty")
        if isinstance(ending, str) and is_text:
            tokens = as_tokens(prompt + ending, tokenizer)[len(stripped) :]
            if not len(tokens):
                raise InputError(
                    f"continuation {idx} has no token of its own, since it joins the prompt's "
                    "last one: end the prompt where a word ends"
                )
            pairs.append((stripped, tokens))
        else:
            pairs.append((whole, _encode_alone(ending, tokenizer, f"continuation {idx}")))
    return pairs


def _encode_alone(ending: Any, tokenizer: Any, name: str) -> Tokens:
    if isinstance(ending, str):
        if tokenizer is None:
            raise InputError(f"{name} is text, so the engine needs a tokenizer")
        ending = tokenizer.encode(ending, add_special_tokens=False)
    try:
        return as_tokens(ending)
    except InputError as error:
        raise InputError(f"{name} must be text or a list of one or more token ids") from error
