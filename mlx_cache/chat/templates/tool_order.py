"""Some clients list the same tools in another order each time, which would change the prompt."""

import json
import threading
from collections import OrderedDict
from dataclasses import replace

import xxhash

from mlx_cache.chat.requests.chat import Chat, Json
from mlx_cache.chat.requests.parts import MARK, unmarked

_MAX_SETS, _MAX_SET_CHARACTERS = 64, 1 << 20


class ToolOrders:
    """Keeps each set of tools in the order, and the order of keys, in which it first came. Sorting
    would need no memory, but would change the prompt of every client whose order is stable."""

    def __init__(self) -> None:
        self._known: OrderedDict[tuple[str | None, str], list[tuple[str, Json]]] = OrderedDict()
        self._lock = threading.Lock()

    def stable(self, chat: Chat, salt: str | None, *, remember: bool) -> Chat:
        if not chat.tools:
            return chat
        texts = [json.dumps(unmarked(tool), sort_keys=True) for tool in chat.tools]
        key = salt, xxhash.xxh3_128_hexdigest("".join(sorted(texts)).encode())
        given = list(zip(texts, map(unmarked, chat.tools), strict=True))
        marks = {
            t: {MARK: tool[MARK]} for t, tool in zip(texts, chat.tools, strict=True) if MARK in tool
        }
        with self._lock:
            first = self._known.get(key, given)
            if remember and sum(map(len, texts)) <= _MAX_SET_CHARACTERS:
                self._known[key] = first
                self._known.move_to_end(key)
                if len(self._known) > _MAX_SETS:
                    self._known.popitem(last=False)
        return replace(chat, tools=[tool | marks.get(text, {}) for text, tool in first])

    def clear(self) -> None:
        with self._lock:
            self._known.clear()
