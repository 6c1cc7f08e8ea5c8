"""The date that a template prints. A conversation keeps the one on which it began."""

import contextlib
from datetime import datetime

from mlx_cache.chat.requests.chat import Json, function_of
from mlx_cache.store.notes import Notes, note_key


def now() -> datetime:
    return datetime.now()


def beginning(
    messages: list[Json], begun: Json | None, salt: str | None, notes: Notes
) -> datetime | None:
    """Return when the conversation began, or None if it goes on from no turn that was answered.
    A request that only repeats an earlier first one is a new conversation. So is one with a
    ``begun`` reply, unless the model wrote that."""
    is_reply = [message["role"] == "assistant" for message in messages]
    if not (begun or any(is_reply)):
        return None
    keys = _keys([*messages, begun] if begun else messages, salt)
    earlier = [keys[at] for at in range(1, len(messages)) if is_reply[at - 1] or is_reply[at]]
    earlier += keys[-1:] if begun else []
    found = notes.read(earlier)
    with contextlib.suppress(TypeError, ValueError):  # a damaged note
        return next((datetime.fromisoformat(found[k]) for k in earlier[::-1] if k in found), None)
    return None


def note_beginning(messages: list[Json], salt: str | None, began: datetime, notes: Notes) -> None:
    """Note the date for the chats that will go on from this one."""
    notes.write(_keys(messages, salt)[-1], began.isoformat())


def _keys(messages: list[Json], salt: str | None) -> list[bytes]:
    """Return a key for each of the chat's beginnings, from the empty one. Thinking is left out,
    since clients drop it."""
    keys = [note_key("date", salt)]
    for message in messages:
        text = "".join(part.get("text", "") for part in message["content"]).strip()
        names = [function_of(call).get("name") for call in message.get("tool_calls", ())]
        keys.append(note_key(keys[-1].hex(), message["role"], text, names))
    return keys
