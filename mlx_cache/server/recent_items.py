"""The latest output items of Responses, to which some clients refer by id in the next turn."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterable

from mlx_cache.chat.requests.chat import Json

_MAX_NBYTES = 16 << 20


class RecentItems:
    """An item is found only under the salt of the request that made it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items: OrderedDict[tuple[str | None, str], str] = OrderedDict()  # the oldest first
        self._nbytes = 0

    def add(self, items: Iterable[Json], salt: str | None) -> None:
        with self._lock:
            for item in items:
                text = self._items[salt, item["id"]] = json.dumps(item)
                self._nbytes += len(text) + len(salt or "")
            while self._nbytes > _MAX_NBYTES:
                (old_salt, _), text = self._items.popitem(last=False)
                self._nbytes -= len(text) + len(old_salt or "")

    def get(self, item_id: str, salt: str | None) -> Json | None:
        with self._lock:
            if (text := self._items.get((salt, item_id))) is None:
                return None
            self._items.move_to_end((salt, item_id))
        return dict(json.loads(text))

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self._nbytes = 0
