"""The ways in which a request asks the model to go on with its last message."""

from dataclasses import replace

from mlx_cache.chat.errors import refusal
from mlx_cache.chat.requests.chat import thinking_of
from mlx_cache.chat.requests.fields import Fields
from mlx_cache.chat.requests.turn import BegunReply, Turn


class Continuation(Fields):
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True

    def of(self, turn: Turn, *, is_implied: bool) -> Turn:
        """Return the turn with its last message taken out of the chat, if that is to be continued.
        ``is_implied`` says that the protocol continues any last message of the assistant's."""
        chat, asked = turn.chat, self.continue_final_message
        last = chat.messages[-1] if chat and chat.messages else {}
        is_reply = last.get("role") == "assistant"
        if not (asked or (is_reply and (last.get("prefix") or (is_implied and asked is None)))):
            if chat and not self.add_generation_prompt:
                raise refusal("add_generation_prompt", "may be false only to continue a reply")
            return turn
        if not (chat and is_reply):
            raise refusal("continue_final_message", "needs a last message that is the assistant's")
        if last.get("tool_calls") or any(part["type"] != "text" for part in last["content"]):
            why = "end with a reply that has tool calls or pictures, which cannot be continued"
            raise refusal("messages", why)
        begun = BegunReply(thinking_of(last), "".join(part["text"] for part in last["content"]))
        return replace(turn, chat=replace(chat, messages=chat.messages[:-1]), begun=begun)
