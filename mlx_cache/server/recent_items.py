"""The latest responses and their output items, to which clients of Responses refer by id."""

import hashlib
import json
import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal

from mlx_cache.chat.errors import refusal
from mlx_cache.chat.requests import responses
from mlx_cache.chat.requests.fields import Json, field
from mlx_cache.server.errors import HttpError
from mlx_cache.sizes import format_size

MAX_NBYTES = 64_000_000
_CONVERSATION_DIVISOR = 4  # so that one conversation cannot push out all the others
_BOOKKEEPING_NBYTES = 400  # for each id, and for each distinct item

_Key = tuple[Literal["item", "response"], bytes, str]  # with the hash of the salt, and the id


@dataclass(eq=False, slots=True)
class _Item:
    text: str  # JSON
    num_uses: int = 0


class RecentItems:
    """An id is found only under the salt of the request that made it. A response stands for its
    whole conversation, and an item that several responses have is held once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_id: OrderedDict[_Key, tuple[_Item, ...]] = OrderedDict()  # the oldest first
        self._by_text: dict[tuple[bytes, str], _Item] = {}  # with the hash of the salt
        self.nbytes = 0

    def add(self, response: Json, given: list[str], salt: str | None) -> None:
        """Keep a finished response. ``given`` holds the JSON of each item before its output."""
        output = {item["id"]: json.dumps(item) for item in response["output"]}
        with self._lock:
            for item_id, text in output.items():
                self._keep(("item", _scope(salt), item_id), [text])
            self._keep(("response", _scope(salt), response["id"]), [*given, *output.values()])
            while self.nbytes > MAX_NBYTES:
                self._drop_oldest()

    def resolve(self, body: Json) -> Json:
        """Return a request's body with the items of its previous response, and with each item in
        place of a reference to it."""
        scope = _scope(field(body, "cache_salt", str, None))
        if isinstance(items := body.get("input"), list):
            body = body | {"input": self._with_items(items, scope)}
        previous_id = field(body, "previous_response_id", str, "")
        previous = self._find(("response", scope, previous_id)) if previous_id else ()
        if previous is None:
            raise HttpError(
                HTTPStatus.BAD_REQUEST,
                f"Previous response with id {previous_id!r:.100} not found. This server keeps only "
                "recent responses, until it stops, so send the whole conversation.",
                param="previous_response_id",
                code="previous_response_not_found",
            )
        return body | {responses.PREVIOUS_ITEMS: [json.loads(item.text) for item in previous]}

    def clear(self) -> None:
        with self._lock:
            self._by_id, self._by_text, self.nbytes = OrderedDict(), {}, 0

    def _with_items(self, items: list[Any], scope: bytes) -> list[Any]:
        found = [self._referred_to(item, scope) for item in items]
        if sum(len(each.text) for each in found if each) > MAX_NBYTES:  # one may be named often
            raise refusal("input", f"refers to items of over {format_size(MAX_NBYTES)} in all")
        return [json.loads(f.text) if f else item for f, item in zip(found, items, strict=True)]

    def _referred_to(self, item: Any, scope: bytes) -> _Item | None:
        given = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
        if given.get("type") != "item_reference" and given.keys() != {"id"}:  # it may have no type
            return None
        if found := self._find(("item", scope, str(given.get("id")))):
            return found[0]
        raise refusal(
            "input",
            f"has an item_reference to {given.get('id')!r:.100}, which this server does not "
            "have, since it keeps only recent items. Set store: false, and send whole items",
        )

    def _find(self, key: _Key) -> tuple[_Item, ...] | None:
        with self._lock:
            if key in self._by_id:
                self._by_id.move_to_end(key)
            return self._by_id.get(key)

    def _keep(self, key: _Key, texts: list[str]) -> None:
        if sum(map(_item_nbytes, texts)) > MAX_NBYTES // _CONVERSATION_DIVISOR:
            return
        items = tuple(self._by_text.setdefault((key[1], text), _Item(text)) for text in texts)
        for item in items:
            self.nbytes += 0 if item.num_uses else _item_nbytes(item.text)
            item.num_uses += 1
        self._by_id[key] = items
        self.nbytes += sys.getsizeof(items) + _BOOKKEEPING_NBYTES

    def _drop_oldest(self) -> None:
        (_, scope, _), items = self._by_id.popitem(last=False)
        self.nbytes -= sys.getsizeof(items) + _BOOKKEEPING_NBYTES
        for item in items:
            item.num_uses -= 1
            if not item.num_uses:
                del self._by_text[scope, item.text]
                self.nbytes -= _item_nbytes(item.text)


def _scope(salt: str | None) -> bytes:
    return hashlib.sha256(json.dumps(salt).encode()).digest()


def _item_nbytes(text: str) -> int:
    return len(text) + _BOOKKEEPING_NBYTES
