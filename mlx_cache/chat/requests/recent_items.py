"""The latest output items of Responses, to which some clients refer by id in the next turn."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from mlx_cache.chat.errors import refusal
from mlx_cache.chat.requests.fields import Json, field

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

    def resolve(self, body: Json) -> Json:
        """Return a request's body with each item in place of a reference to it."""
        if not isinstance(items := body.get("input"), list):
            return body
        salt = field(body, "cache_salt", str, None)
        return body | {"input": [self._resolved(item, salt) for item in items]}

    def _resolved(self, item: Any, salt: str | None) -> Any:
        given = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
        if given.get("type") != "item_reference" and given.keys() != {"id"}:  # it may have no type
            return item
        with self._lock:
            if (key := (salt, str(given.get("id")))) in self._items:
                self._items.move_to_end(key)
                return json.loads(self._items[key])
        raise refusal(
            "input",
            f"has an item_reference to {given.get('id')!r:.100}, which this server does not "
            "have, since it keeps only recent items. Set store: false, and send whole items",
        )

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self._nbytes = 0
