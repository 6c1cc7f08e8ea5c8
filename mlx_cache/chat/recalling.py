"""Rendering each turn of a conversation as its earlier turns were, also after a restart."""

from dataclasses import replace

from mlx_cache.chat.requests.chat import Chat, Json, text_part
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.chat.templates import dates
from mlx_cache.chat.templates.template import ChatTemplate
from mlx_cache.chat.templates.written_calls import note_calls, with_calls_as_written
from mlx_cache.store.notes import Notes


def recalled(turn: Turn, template: ChatTemplate, notes: Notes) -> Turn:
    """Return the turn with its date, its template's variables, and its calls as the model wrote
    them."""
    assert turn.chat is not None
    chat = with_calls_as_written(turn.chat, turn.salt, notes)
    if template.traits.prints_date:
        begun = _reply(turn) if turn.begun else None
        began = dates.beginning(chat.messages, begun, turn.salt, notes)
        turn = replace(turn, date=began or dates.now(), keeps_date=began is not None)
    return replace(turn, chat=chat, template_settings=template.settings(turn))


def note_request(turn: Turn, notes: Notes) -> None:
    """Note the date of a turn that ``recalled`` has returned, and that is about to be answered."""
    if turn.chat and turn.date and turn.stores:
        dates.note_beginning(turn.chat.messages, turn.salt, turn.date, notes)


def note_reply(turn: Turn, reply: Json, notes: Notes) -> None:
    """Note a reply's calls, and the date once more, to tell apart conversations that open alike."""
    if turn.chat is None or not turn.stores or not (turn.date or reply.get("tool_calls")):
        return
    (message,) = Chat.of({"messages": [reply]}).messages
    note_calls(message.get("tool_calls", ()), turn.chat, turn.salt, notes)
    only_repeats = turn.begun and not (reply.get("content") or "").strip()
    if turn.date and not only_repeats:
        whole = message | _reply(turn, *message["content"])
        dates.note_beginning([*turn.chat.messages, whole], turn.salt, turn.date, notes)


def _reply(turn: Turn, *parts: Json) -> Json:
    """Return a message with the text that the client has begun, if any, and then these parts."""
    begun = text_part(turn.begun.text if turn.begun else "")
    return {"role": "assistant", "content": [begun, *parts]}
