"""Finding where in a prompt's tokens the client's marks lie.

The chat is rendered once more, with a known text (a probe) at each mark. The stretches of text
between the probes are then looked for in the prompt. A position only says where to put a
checkpoint, so one that is a little off costs time, and never changes an answer.
"""

import difflib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mlx_cache.chat.requests.chat import Chat, Json, function_tool
from mlx_cache.chat.requests.parts import MARK, text_part
from mlx_cache.templates import PROBE
from mlx_cache.tokens import Encode, Tokens, shared_length

MAX_MARKS = 4  # Anthropic's own limit
# How much of a stretch's end is looked for, and how far from where it is expected. A probe moves
# what follows it: by the rest of a tool's definition, or by white space that is no longer trimmed.
_SEARCH_TOKENS = 128


def with_probes(chat: Chat) -> tuple[Chat, list[str]]:
    """Return the chat with a probe after each of its first few marks, and those probes. If
    none follows the first question, the chat ends there, since a long one is slow to render."""
    probes: list[str] = []

    def probed(items: list[Json], make: Callable[[str], Json], ends_chat: bool) -> list[Json]:
        found = []
        for end, item in enumerate(items, 1):
            found.append(item)
            is_needed = not ends_chat or end < len(items)  # the prompt's end has a checkpoint
            if MARK in item and is_needed and len(probes) < MAX_MARKS:
                probes.append(f"{PROBE}{len(probes)}")
                found.append(make(probes[-1]))
        return found

    no_parameters = {"type": "object", "properties": {}}
    tools = probed(chat.tools, lambda name: function_tool(name, "", no_parameters), False)
    messages = [
        message | {"content": probed(message["content"], text_part, end == len(chat.messages))}
        for end, message in enumerate(chat.messages, 1)
    ]
    opening = next((end for end, m in enumerate(messages, 1) if m["role"] == "user"), len(messages))
    if messages[opening:] == chat.messages[opening:]:
        del messages[opening:]
    return replace(chat, messages=messages, tools=tools), probes


def locate(text: str, probes: list[str], prompt: Tokens, encode: Encode) -> list[int]:
    """Return the position in ``prompt`` of each probe that ``text`` shows, in ascending order."""
    spans = sorted((at, at + len(probe)) for probe in probes if (at := text.find(probe)) >= 0)
    positions: list[int] = []
    begin = 0
    for end, after in spans:
        stretch = encode(text[begin:end])
        if positions:
            positions.append(_end_of(stretch, prompt, positions[-1]))
        else:
            positions.append(shared_length(stretch, prompt))
        begin = after
    return positions


def _end_of(stretch: Tokens, prompt: Tokens, start: int) -> int:
    """Return where the prompt stops agreeing with a stretch that begins at about ``start``."""
    expected = start + len(stretch)
    if np.array_equal(prompt[start:expected], stretch):
        return expected
    low = max(start, expected - 2 * _SEARCH_TOKENS)
    tail, window = stretch[-_SEARCH_TOKENS:], prompt[low : expected + _SEARCH_TOKENS]
    matcher = difflib.SequenceMatcher(None, tail.tolist(), window.tolist(), autojunk=False)
    match = matcher.find_longest_match()
    return low + match.b + match.size if match.size else start
