"""Prompts that hide a fact in a long text, and ask for it at the end.

The compressor's defaults were chosen on the forms "passkey" and "long code".
"""

import random
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from mlx_cache.tokens import encode_as_is

FORMS = ("passkey", "chat", "name", "one of three", "long code")
_PLACES = ("Salamanca", "Trondheim", "Valparaiso", "Ljubljana", "Mombasa", "Antwerp", "Sapporo")
_COLOURS = ("red", "green", "blue")
_SPLIT = "\0"


class Needle(NamedTuple):
    form: str
    text: list[int]
    question: list[int]
    answer: str


def _paragraphs(tokenizer: Any, num_tokens: int, chance: random.Random) -> list[int]:
    """Return the tokens of twenty model-written paragraphs, shuffled, and repeated if need be."""
    texts = Path(__file__).with_name("texts.txt").read_text(encoding="utf-8").splitlines()
    tokens: list[int] = []
    while len(tokens) < num_tokens:
        tokens += encode_as_is("\n\n".join(chance.sample(texts, len(texts))) + "\n\n", tokenizer)
    return tokens[:num_tokens]


def needles(tokenizer: Any, count: int, num_tokens: int) -> Iterator[Needle]:
    """Yield each form in turn, with the fact ever deeper in the text's first two thirds."""
    chance = random.Random(0)
    for index in range(count):
        form = FORMS[index % len(FORMS)]
        opening, facts, question, answer = _wording(form, tokenizer, chance)
        text, asked = encode_as_is(opening, tokenizer), encode_as_is(question, tokenizer)
        hidden = [encode_as_is(f" {fact} ", tokenizer) for fact in facts]
        room = num_tokens - len(text) - len(asked) - sum(map(len, hidden))
        filler = (_manual if form == "passkey" else _paragraphs)(tokenizer, room, chance)
        depths = [
            room * (2 * index + 1) // (3 * count),
            *chance.sample(range(room), len(facts) - 1),
        ]
        for depth, fact in sorted(zip(depths, hidden, strict=True), reverse=True):
            filler[depth:depth] = fact
        yield Needle(form, text + filler, asked, answer)


def _wording(form: str, tokenizer: Any, chance: random.Random) -> tuple[str, list[str], str, str]:
    """Return the opening, the facts with the wanted one first, the question and the answer."""
    number, *others = map(str, chance.sample(range(10_000, 100_000), 3))
    if form == "passkey":
        question = "\n\nWhat is the pass key? The pass key is"
        return "", [f"The pass key is {number}. Remember it."], question, number
    if form == "chat":
        asking = f"{_SPLIT}\n\nHow many tickets did the orchestra sell?"
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": asking}], tokenize=False, add_generation_prompt=True
        )
        opening, question = chat.split(_SPLIT)
        return opening, [f"The orchestra sold {number[:3]} tickets."], question, number[:3]
    if form == "name":
        place = chance.choice(_PLACES)
        question = "\n\nQ: Where did the beekeeper retire?\nA: The beekeeper retired to"
        return "", [f"The beekeeper retired to {place}."], question, place
    if form == "one of three":
        colours = chance.sample(_COLOURS, 3)
        facts = [
            f"The {colour} locker opens with {code}."
            for colour, code in zip(colours, (number, *others), strict=True)
        ]
        return "", facts, f"\n\nAs was said above, the {colours[0]} locker opens with", number
    code = f"XK-{number}-QM-{others[0]}"
    question = "\n\nTo trace the parcel, quote its label in full. The parcel's label reads"
    return "", [f"The parcel's label reads {code}."], question, code


def _manual(tokenizer: Any, num_tokens: int, chance: random.Random) -> list[int]:
    words = " ".join(dict.fromkeys(topics[name] for name in sorted(topics))).split()
    words = words[chance.randrange(len(words)) :] + words
    return encode_as_is(" ".join(words[:num_tokens]), tokenizer)[:num_tokens]
