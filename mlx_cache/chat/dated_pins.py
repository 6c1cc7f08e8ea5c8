"""Finding the pins that a newer one replaces: those of an earlier day, or of an edited file."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from mlx_cache.chat.dialect import dialect_of
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.store import Chain, PrefixStore
from mlx_cache.tokens import TOKEN_DTYPE, Tokens, as_tokens, encode_as_is


@dataclass(frozen=True)
class NotedPin:
    chain: Chain
    tokens: Tokens
    date: datetime | None  # that its template was given; None if it is not to follow the date
    origin: str | None  # a hash of the path of the file that the server pinned it from

    def as_of(self, moment: datetime | None, tokenizer: Any) -> Tokens:
        """Return the tokens that the pin's chat has at another moment."""
        if not (self.date and moment) or self.tokens.min() < 0:
            return self.tokens
        lines_at = dialect_of(tokenizer).template.traits.dated_lines
        text = original = tokenizer.decode(self.tokens.tolist())
        for old, new in zip(lines_at(self.date), lines_at(moment), strict=False):
            text = text.replace(old, new, 1)
        if text == original or encode_as_is(original, tokenizer) != self.tokens.tolist():
            return self.tokens
        return as_tokens(encode_as_is(text, tokenizer))


def noted_pins(store: PrefixStore) -> Iterator[NotedPin]:
    for chain in store.pinned_chains():
        with contextlib.suppress(LookupError, TypeError, ValueError):  # no note, or a damaged one
            unstored, day, origin = store.notes.read([chain.key])[chain.key]
            stored = np.frombuffer(chain.tokens, TOKEN_DTYPE)
            tokens = np.append(stored, np.array(unstored, TOKEN_DTYPE))
            yield NotedPin(chain, tokens, day and datetime.fromisoformat(day), origin)


def predecessors(
    store: PrefixStore, request: CachedRequest[Any], date: datetime | None, origin: str | None
) -> list[NotedPin]:
    """Return the pins, of the request's model and salt, that hold its prompt under another date or
    that came from the same file."""
    if not (date or origin) or request.refusal:
        return []
    own, tokenizer = request.keys.prompt_chain(), request.runner.tokenizer
    return [
        pin
        for pin in noted_pins(store)
        if pin.chain.namespace == own.namespace and pin.chain.key != own.key
        if (origin and pin.origin == origin)
        or np.array_equal(pin.as_of(date, tokenizer), request.tokens)
    ]


def take_over(
    store: PrefixStore, request: CachedRequest[Any], date: datetime | None, origin: str | None
) -> list[NotedPin]:
    """Note the request's new pin, and return its predecessors for the caller to release. Some
    options store all but a prompt's last token, so that one is in the note."""
    earlier, chain = predecessors(store, request, date, origin), request.keys.prompt_chain()
    origin = origin or next((pin.origin for pin in earlier if pin.origin), None)
    if (date or origin) and len(unstored := request.tokens[chain.num_tokens :].tolist()) <= 1:
        store.notes.write(chain.key, [unstored, date and date.isoformat(), origin], is_lasting=True)
    return earlier
