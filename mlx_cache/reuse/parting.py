"""The text on both sides of the place where two prompts part."""

import itertools
from typing import Any

import regex  # type: ignore[import-untyped]

_BROKEN = "\ufffd"  # what a tokenizer decodes part of a character to
_MAX_PART_TOKENS = 3  # a character has at most four bytes


def parting_texts(
    tokenizer: Any, shared: list[int], prompt_after: list[int], stored_after: list[int]
) -> dict[str, str | None]:
    """Decode each side together with the shared tokens, since tokens can end inside a character. A
    character here is what a reader sees as one: a letter with its accents, or a whole emoji."""
    head, ours, theirs = (
        _characters(tokenizer, shared + after) for after in ([], prompt_after, stored_after)
    )
    columns = zip(head, ours, theirs, strict=False)
    cut = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
    ours, theirs, difference = ours[cut:], theirs[cut:], None
    if prompt_after and stored_after:
        is_picture = min(prompt_after[0], stored_after[0]) < 0
        difference = "a picture" if is_picture else _hidden_difference(ours, theirs)
    return {
        "shared": "".join(head[:cut]),
        "prompt_after": "".join(ours),
        "stored_after": "".join(theirs),
        "difference": difference,
    }


def _characters(tokenizer: Any, tokens: list[int]) -> list[str]:
    """Decode to characters, without pictures and without the broken characters at either end."""
    ids = [token for token in tokens if token >= 0]
    text = tokenizer.decode(ids)
    if _BROKEN in text:  # with SentencePiece, one stray byte spoils all the bytes beside it
        trims = itertools.product(range(min(_MAX_PART_TOKENS, len(ids)) + 1), repeat=2)
        texts = (tokenizer.decode(ids[start : len(ids) - end]) for start, end in trims)
        text = max(texts, key=lambda each: len(each) - each.count(_BROKEN)).strip(_BROKEN)
    return list(regex.findall(r"\X", text))


def _hidden_difference(ours: list[str], theirs: list[str]) -> str | None:
    """Describe a difference that the eye may miss, such as the code points of look-alikes."""
    pair = next(((a, b) for a, b in zip(ours, theirs, strict=False) if a != b), None)
    if pair is None:
        return "the same text, in other tokens" if ours and theirs else None
    if "".join(pair).isascii():
        return None
    here, there = (" ".join(f"U+{ord(c):04X}" for c in character) for character in pair)
    return f"{here} in this prompt, and {there} in the stored one"
