"""Where the messages of a chat begin, found in its tokens."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from mlx_cache.reuse.checkpoints import RECENT_MESSAGES, SYSTEM_PARAGRAPHS, Boundaries
from mlx_cache.store.retention import REWRITE_TOKENS
from mlx_cache.templates import PROBE, probe
from mlx_cache.tokens import Tokens, encode_as_is


class ChatMarkers:
    """Learns what the chat template puts between messages by rendering a short chat."""

    def __init__(self, tokenizer: Any) -> None:
        opening, separators = _render(tokenizer)
        head = np.array(encode_as_is(opening, tokenizer) if opening else [])
        markers = {_marker(tokenizer, text) for text in separators if text.strip()} - {()}
        # How many of each come before the first question: some templates add a turn of their own.
        self._markers = {marker: len(_occurrences(head, marker)) for marker in markers}
        # And some join the system prompt to that question with nothing but a blank line.
        self._joints = {_marker(tokenizer, text) for text in separators if text.isspace()} - {()}
        self._think = tuple(getattr(tokenizer, "think_start_tokens", None) or ())
        self._to_reply, self._from_tool = _reply_openings(tokenizer)

    def find(self, tokens: Tokens) -> Boundaries:
        found, every = Boundaries(), []
        for marker, before in self._markers.items():
            ends = [at + len(marker) for at in _occurrences(tokens, marker)]
            found.system_ends.update(end for end in ends[int(before > 1) : before + 1] if end > 2)
            found.message_starts.update(ends[-RECENT_MESSAGES:])
            every += ends
        for joint in self._joints:
            if ends := [at + len(joint) for at in _occurrences(tokens, joint)]:
                turn_end = min((end for end in every if end > ends[0]), default=len(tokens))
                found.system_ends.update(
                    [end for end in ends if end <= turn_end][-SYSTEM_PARAGRAPHS:]
                )
        if self._think:
            tail = len(tokens) - REWRITE_TOKENS
            found.think_starts.update(at for at in _occurrences(tokens, self._think) if at > tail)
        return replace(found, user_end=self._user_end(tokens))

    def _user_end(self, tokens: Tokens) -> int | None:
        """Return where the reply to the last user message begins. Many templates make a tool's
        result look like a user message, so a reply to one of those does not count."""
        if not self._to_reply:
            return None
        ends = {at + len(self._to_reply) for at in _occurrences(tokens, self._to_reply)}
        if len(self._from_tool) > len(self._to_reply):
            ends -= {at + len(self._from_tool) for at in _occurrences(tokens, self._from_tool)}
        return max(ends, default=None)


def _render(tokenizer: Any) -> tuple[str, list[str]]:
    """Return a short chat's text up to its first question, and the texts between its messages."""
    for roles in (["system", "user", "assistant", "user"], ["user", "assistant", "user"]):
        messages = [{"role": role, "content": PROBE} for role in roles]
        if text := probe(tokenizer, messages):
            pieces = text.split(PROBE)
            return PROBE.join(pieces[: roles.index("user") + 1]), pieces[1:-1]
    return "", []


def _reply_openings(tokenizer: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the tokens between a user's text and the reply, and between a tool's result and the
    reply."""
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
    user, said = ({"role": role, "content": PROBE} for role in ("user", "assistant"))
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": PROBE, "tool_call_id": call["id"], "name": "f"}

    def after_last_text(messages: list[Any], piece: int = -1, **how: Any) -> tuple[int, ...]:
        pieces = probe(tokenizer, messages, **how).split(PROBE)
        return tuple(encode_as_is(pieces[piece], tokenizer)) if len(pieces) > 1 else ()

    # A reply that is asked for and one in the history begin alike only up to a point.
    asked = after_last_text([user], add_generation_prompt=True)
    pairs = zip(asked, after_last_text([user, said, user], 1), strict=False)
    to_reply = tuple(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    from_tool = after_last_text([user, calling, result], add_generation_prompt=True)
    starts = _occurrences(np.array(from_tool), to_reply) if to_reply else []
    if not starts:
        return to_reply, ()
    # Its first token may merge with the result's own text, so it is left out if others remain.
    return to_reply, from_tool[int(starts[-1] > 1) : starts[-1] + len(to_reply)]


def _marker(tokenizer: Any, separator: str) -> tuple[int, ...]:
    """Return the part of a separator that is tokenized alike whatever text lies around it."""
    tokens = encode_as_is(separator, tokenizer)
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
