"""Building a chat's messages from a protocol's blocks or items, one at a time."""

from collections import defaultdict

from mlx_cache.chat.requests.fields import Json
from mlx_cache.chat.requests.parts import add_paragraph, encodable, text_part

_BREAK = text_part("\n")


class Transcript:
    """Collects a chat's messages. Pieces of one role that follow each other become one message,
    since templates want turns to alternate. Adding a piece costs the same however long the chat
    is."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._thoughts: dict[int, list[str]] = defaultdict(list)  # by a message's index
        self._calls: dict[str, tuple[int, str]] = {}  # by id: the message's index, and the name

    def say(self, role: str, parts: list[Json]) -> None:
        content = self._open(role)["content"]
        if role == "assistant":  # whose pieces are those of one generated text
            content.extend(parts)
        else:
            add_paragraph(content, parts)

    def note(self, role: str, parts: list[Json]) -> None:
        """Add what the speaker did not write, set apart from the rest. It may be nothing."""
        if parts:
            self.say(role, [_BREAK, *parts, _BREAK] if role == "assistant" else parts)

    def think(self, role: str, text: str) -> None:
        self._open(role)
        self._thoughts[len(self._messages) - 1].append(encodable(text))

    def call(self, role: str, call: Json) -> None:
        self._open(role).setdefault("tool_calls", []).append(call)
        at = len(self._messages) - 1
        if not self.has_call(call["id"]) or self._calls[call["id"]][0] != at:
            self._calls[call["id"]] = at, call["function"]["name"]

    def has_call(self, call_id: str) -> bool:
        return call_id in self._calls

    def answer(self, call_id: str, parts: list[Json]) -> None:
        """Add a tool's result, with the name of the tool that was called."""
        name = {"name": self._calls[call_id][1]} if self.has_call(call_id) else {}
        self._messages.append({"role": "tool", "content": parts, "tool_call_id": call_id} | name)

    def messages(self) -> list[Json]:
        for at, texts in self._thoughts.items():
            self._messages[at]["reasoning"] = "".join(texts)
        return self._messages

    def _open(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]
