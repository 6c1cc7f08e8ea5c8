"""Putting a chat into the form that a model's template reads, and making its prompt."""

import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from mlx_cache import templates
from mlx_cache.chat.families import FAMILIES, named_family
from mlx_cache.chat.requests.chat import (
    LEGACY_CALL_ID,
    THINKING_FIELDS,
    Chat,
    Json,
    function_of,
    thinking_of,
)
from mlx_cache.chat.requests.parts import add_paragraph, text_part
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.chat.templates.marks import locate, with_probes
from mlx_cache.chat.templates.plain_tools import json_text, with_plain_tools, with_python_calls
from mlx_cache.chat.templates.repairs import repaired
from mlx_cache.chat.templates.traits import EFFORTS, Traits
from mlx_cache.errors import InputError
from mlx_cache.tokens import Encode, Tokens, array_as_is, as_tokens, shared_length

_T = TypeVar("_T")


class ChatTemplate:
    """Renders chats with a model's template. ``settings`` are the template's variables, such as
    ``enable_thinking``. ``encode`` is a faster way from a chat's text to its tokens, if there is
    one. Several threads may call it at once."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.traits = tokenizer, Traits(tokenizer)
        # A tokenizer's first call switches off the padding and truncation that its file asks for,
        # which fails while another thread encodes. Later calls change nothing, and need no lock.
        self._encode("")

    def settings(self, turn: Turn) -> Json:
        """Return the turn's variables, with those by which this template thinks as it asks."""
        traits, given = self.traits, turn.template_settings
        implied = dict(traits.keeping_thinking) if turn.keeps_thinking else {}
        implied |= traits.date_variables(turn.date) if turn.date else {}
        thinks = given.get("enable_thinking", traits.thinks_by_default)
        if thinks is not None and traits.thinking_switch:
            implied[traits.thinking_switch] = thinks
        if given.get("enable_thinking") is False:
            return implied | self._nearest_effort("none") | given
        if thinks and traits.has_no_effort_by_default:
            implied |= self._nearest_effort("medium")
        return implied | given | (self._nearest_effort(turn.effort) if turn.effort else {})

    def adapt(self, chat: Chat) -> Chat:
        """Reshape a chat for the template, so that each turn's tokens begin with the last
        turn's."""
        if not self.traits.shows_in_order("user"):  # there is no template
            return chat
        if self._needs_plain_tools(chat):
            messages = list(map(_without_space_before_calls, chat.messages))
            chat = with_plain_tools(replace(chat, messages=messages))
        messages = [self._as_generated(self._as_result(message)) for message in chat.messages]
        if named_family(self.tokenizer) is FAMILIES["pythonic"] and not self.traits.shows_calls:
            messages = list(map(with_python_calls, messages))
        if any(len(m.get("tool_calls") or ()) > 1 for m in messages) and self.traits.takes_one_call:
            messages = _one_call_each(messages)
        return replace(chat, messages=self._place_system_messages(messages))

    def render(self, chat: Chat, settings: Json) -> str:
        """Return the text of the prompt for a chat that has been adapted."""
        return self._applied(templates.render, chat, settings)

    def probe(self, chat: Chat, settings: Json) -> str:
        """Render a trial chat, or return no text if the template refuses it."""
        return self.traits.render(chat.messages, *chat.tools, settings=settings)

    def prompt(
        self, chat: Chat, settings: Json, encode: Encode | None = None, *, is_open: bool = False
    ) -> Tokens:
        """Return the tokens of the prompt for a chat that has been adapted. If it ``is_open``, they
        end inside its last message."""
        options = (
            {"continue_final_message": True, "add_generation_prompt": False} if is_open else {}
        )
        if encode:
            with contextlib.suppress(TypeError):  # half of a surrogate pair, which is refused below
                return as_tokens(encode(self._applied(templates.render, chat, settings, **options)))
        return as_tokens(self._applied(templates.tokenize, chat, settings, **options))

    def tokens(self, chat: Chat, settings: Json, encode: Encode | None = None) -> Tokens:
        """Return the adapted prompt of a chat that awaits a reply. For any other chat, such as a
        system prompt alone, return the tokens with which every continuation begins."""
        last: Json = next((m for m in reversed(chat.messages) if m["role"] != "system"), {})
        if last.get("role") not in (None, "assistant"):
            return self.prompt(self.adapt(chat), settings, encode)

        def continued(text: str) -> Tokens:
            said = {"content": [text_part(text)]}
            results = [
                {"role": "tool", "tool_call_id": call.get("id"), **said}
                | {"name": function_of(call).get("name")}
                for call in last.get("tool_calls") or ()
            ]
            messages = [*chat.messages, *(results or [{"role": "user", **said}])]
            return self.prompt(self.adapt(replace(chat, messages=messages)), settings, encode)

        one = continued("A")
        return one[: shared_length(one, continued("z"))]

    def marks(
        self, chat: Chat, prompt: Tokens, settings: Json, encode: Encode | None = None
    ) -> list[int]:
        """Return the positions in the chat's prompt of its first few marks. The chat must
        have been adapted. This renders it once, and encodes no text twice."""
        probed, probes = with_probes(chat)
        with contextlib.suppress(InputError):
            if probes:
                return locate(self.render(probed, settings), probes, prompt, encode or self._encode)
        return []

    def _needs_plain_tools(self, chat: Chat) -> bool:
        if chat.tools or chat.changed_tools:
            return self.traits.describes_tools
        has_calls = any(message.get("tool_calls") for message in chat.messages)
        return has_calls and self.traits.describes_tools and not self.traits.shows_calls

    def _as_result(self, message: Json) -> Json:
        """Turn the older role ``function``, which few templates know, into ``tool``."""
        role = message["role"]
        if role != "function" or self.traits.shows_in_order("user", "assistant", role):
            return message
        return message | {"role": "tool", "tool_call_id": LEGACY_CALL_ID}

    def _as_generated(self, message: Json) -> Json:
        """Return a reply that the client hands back, as the model had produced it."""
        if message["role"] != "assistant":
            return message
        if message.get("tool_calls"):
            message = message | {"tool_calls": list(map(self._as_readable, message["tool_calls"]))}
        parts, thinking = _without_space_before_calls(message)["content"], thinking_of(message)
        if not thinking or (field := self.traits.thinking_field) is None:
            return message | {"content": parts}
        before, after = self.traits.around_thinking
        thinking = thinking.removeprefix(before).removesuffix(after)
        if message.get("tool_calls") and not self.traits.shows_thinking(field, "text"):
            thinking, parts = thinking + "".join(part.get("text", "") for part in parts), []
        given = filter(message.get, THINKING_FIELDS)
        return message | {"content": parts} | dict.fromkeys([field, *given], thinking)

    def _as_readable(self, call: Json) -> Json:
        """Give a call's arguments the form that the template reads. Most take them as an object,
        some take any value, and DeepSeek's take only text."""
        if "function" not in call:
            return call
        arguments = call["function"]["arguments"]
        if self.traits.takes_only_text_arguments:
            is_text = isinstance(arguments, str)
            arguments = arguments if is_text else json_text(arguments)
        elif not isinstance(arguments, dict) and not self.traits.shows_arguments("list"):
            arguments = {"input": arguments}
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _place_system_messages(self, messages: list[Json]) -> list[Json]:
        """Join to a neighbour each system message that the template would refuse, drop or move."""
        shows = self.traits.shows_in_order
        if shows("system", "user", "assistant", "system", "user"):
            return messages
        placed: list[Json] = []
        is_open = False  # the last message was a system message, and a user's may join it
        for message in messages:
            role, parts = message["role"], message["content"]
            last_role = placed[-1]["role"] if placed else "system"
            if role == "system" and not (last_role == role and shows(role, "user")):
                parts = [text_part("<system>\n"), *parts, text_part("\n</system>")]
                joins = last_role in ("user", "tool")
                message, is_open = {"role": "user", "content": parts}, is_open or not joins
            else:
                joins = bool(placed) and role == last_role and (role == "system" or is_open)
                is_open = False
            if joins:
                add_paragraph(placed[-1]["content"], parts)
            else:
                placed.append(message | {"content": list(parts)})
        return placed

    def _nearest_effort(self, wanted: str) -> Json:
        """Return the variables of the template's nearest level, and of the higher one in a tie.
        A request for little thinking never gets none."""
        own, rank = self.traits.efforts, EFFORTS.index
        if wanted not in EFFORTS:
            return {}
        levels = [
            each for each in reversed(EFFORTS) if each in own and each in (wanted, *EFFORTS[1:])
        ]
        return own[min(levels, key=lambda each: abs(rank(each) - rank(wanted)))] if levels else {}

    def _applied(self, apply: Callable[..., _T], chat: Chat, settings: Json, **options: bool) -> _T:
        """Apply the template to the chat, or if it refuses, to the first repair that it takes."""
        refusals = []
        for each in itertools.chain([chat], repaired(chat, self.traits)):
            try:
                return apply(self.tokenizer, **self.traits.keywords(each, settings) | options)
            except InputError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _encode(self, text: str) -> Tokens:
        return array_as_is(text, self.tokenizer)


def _without_space_before_calls(message: Json) -> Json:
    """Drop the white space before a reply's first call, which the template adds again."""
    if not message.get("tool_calls"):
        return message
    parts = message["content"]
    stripped = list(parts)
    for at in reversed(range(len(parts))):
        if parts[at]["type"] != "text":
            break
        stripped[at] = parts[at] | {"text": parts[at]["text"].rstrip()}
        if stripped[at]["text"]:
            break
    return message | {"content": stripped}


def _one_call_each(messages: list[Json]) -> list[Json]:
    """Make each call of a reply a reply of its own, followed by its result."""
    groups: list[list[Json]] = []
    unanswered: defaultdict[str, deque[list[Json]]] = defaultdict(deque)  # by the call's id
    for message in messages:
        if message["role"] == "tool" and (waiting := unanswered[str(message.get("tool_call_id"))]):
            waiting.popleft().append(message)
        elif len(calls := message.get("tool_calls") or ()) > 1:
            unanswered.clear()
            for at, call in enumerate(calls):
                reply = {"role": "assistant", "content": []} if at else message
                groups.append([reply | {"tool_calls": [call]}])
                unanswered[str(call.get("id"))].append(groups[-1])
        else:
            groups.append([message])
            if message["role"] == "assistant":
                unanswered.clear()
    return [message for group in groups for message in group]
