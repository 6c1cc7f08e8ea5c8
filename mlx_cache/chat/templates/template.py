"""Putting a chat into the form that a model's template reads, and making its prompt."""

import functools
import json
from collections import defaultdict, deque
from dataclasses import replace
from typing import Any

from mlx_cache import templates
from mlx_cache.chat.requests.chat import LEGACY_CALL_ID, Chat, Json, function_tool, tool_call
from mlx_cache.chat.requests.parts import add_paragraph, text_part
from mlx_cache.chat.templates.marks import MAX_MARKS, locate, shared_length, with_probes
from mlx_cache.chat.templates.plain_tools import with_plain_tools
from mlx_cache.chat.templates.variables import as_variables
from mlx_cache.templates import PROBE
from mlx_cache.tokens import encode_as_is

_THINKING_NAMES = ("reasoning_content", "reasoning", "thinking")
_ARGUMENTS = {"object": {"x": PROBE}, "list": [PROBE], "text": json.dumps({"x": PROBE})}


class ChatTemplate:
    """Renders chats with a model's template, and learns what that accepts from a few short chats.
    ``settings`` are the template's variables, such as ``enable_thinking``. Several threads may call
    it at once."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # A tokenizer's first call switches off the padding and truncation that its file asks for,
        # which fails while another thread encodes. Later calls change nothing, and need no lock.
        self._encode("")
        self._shows_in_order = functools.cache(self._try_roles)
        self._shows_thinking = functools.cache(self._try_thinking)
        self._shows_arguments = functools.cache(self._try_arguments)
        # Marks in a system prompt lie after the same text in every request.
        self._encode_stretch = functools.lru_cache(2 * MAX_MARKS)(self._encode)

    @functools.cached_property
    def describes_tools(self) -> bool:
        """Tell whether the template has no place for tools, so that ``adapt`` describes them in the
        system prompt, and asks for calls in the form of ``plain_tools``."""
        argument = {"type": "string", "description": "b"}
        schema = {"type": "object", "properties": {"x": argument}, "required": ["x"]}
        question, tool = (
            {"role": "user", "content": [text_part("a")]},
            function_tool(PROBE, "c", schema),
        )
        return self._shows_in_order("user") and PROBE not in self._try([question], tool)

    def adapt(self, chat: Chat) -> Chat:
        """Reshape a chat for the template, so that each turn's tokens begin with the last
        turn's."""
        if not self._shows_in_order("user"):  # there is no template
            return chat
        if self._needs_plain_tools(chat):
            messages = list(map(_without_space_before_calls, chat.messages))
            chat = with_plain_tools(replace(chat, messages=messages))
        messages = [self._as_generated(self._as_result(message)) for message in chat.messages]
        if any(len(m.get("tool_calls") or ()) > 1 for m in messages) and self._takes_one_call:
            messages = _one_call_each(messages)
        return replace(chat, messages=self._place_system_messages(messages))

    def render(self, chat: Chat, settings: Json) -> str:
        """Return the text of the prompt for a chat that has been adapted."""
        return templates.render(self.tokenizer, **self._arguments(chat, settings))

    def probe(self, chat: Chat, settings: Json) -> str:
        """Render a trial chat, or return no text if the template refuses it."""
        return templates.probe(self.tokenizer, **self._arguments(chat, settings))

    def prompt(self, chat: Chat, settings: Json, *, is_open: bool = False) -> list[int]:
        """Return the tokens of the prompt for a chat that has been adapted. If it ``is_open``, they
        end inside its last message."""
        arguments = self._arguments(chat, settings)
        if is_open:
            arguments |= {"continue_final_message": True, "add_generation_prompt": False}
        return templates.tokenize(self.tokenizer, **arguments)

    def tokens(self, chat: Chat, settings: Json) -> list[int]:
        """Return the adapted prompt of a chat that awaits a reply. For any other chat, such as a
        system prompt alone, return the tokens with which every continuation begins."""
        last: Json = next((m for m in reversed(chat.messages) if m["role"] != "system"), {})
        if last.get("role") not in (None, "assistant"):
            return self.prompt(self.adapt(chat), settings)

        def continued(text: str) -> list[int]:
            said = {"content": [text_part(text)]}
            results = [
                {"role": "tool", "tool_call_id": call.get("id"), **_name_of(call), **said}
                for call in last.get("tool_calls") or ()
            ]
            messages = [*chat.messages, *(results or [{"role": "user", **said}])]
            return self.prompt(self.adapt(replace(chat, messages=messages)), settings)

        one = continued("A")
        return one[: shared_length(one, continued("z"))]

    def marks(self, chat: Chat, prompt: list[int], settings: Json) -> list[int]:
        """Return the positions in the chat's prompt of its first few marks. It renders the chat
        once, and encodes no text twice."""
        probed, probes = with_probes(self.adapt(chat))
        text = self.probe(probed, settings) if probes else ""
        return locate(text, probes, prompt, self._encode_stretch) if text else []

    def _needs_plain_tools(self, chat: Chat) -> bool:
        if chat.tools or chat.changed_tools:
            return self.describes_tools
        has_calls = any(message.get("tool_calls") for message in chat.messages)
        return (
            has_calls and self.describes_tools and not any(map(self._shows_arguments, _ARGUMENTS))
        )

    def _as_result(self, message: Json) -> Json:
        """Turn the older role ``function``, which few templates know, into ``tool``."""
        if message["role"] != "function" or self._shows_in_order("user", "assistant", "function"):
            return message
        return message | {"role": "tool", "tool_call_id": LEGACY_CALL_ID}

    def _as_generated(self, message: Json) -> Json:
        """Return a reply that the client hands back, as the model had produced it."""
        if message["role"] != "assistant":
            return message
        if message.get("tool_calls"):
            message = message | {"tool_calls": list(map(self._as_readable, message["tool_calls"]))}
        parts, names = _without_space_before_calls(message)["content"], _THINKING_NAMES
        thinking = next((t for t in map(message.get, names) if t and isinstance(t, str)), "")
        if not thinking or self._thinking_name is None:
            return message | {"content": parts}
        before, after = self._around_thinking
        thinking = thinking.removeprefix(before).removesuffix(after)
        if message.get("tool_calls") and not self._shows_thinking(self._thinking_name, "text"):
            thinking, parts = thinking + "".join(part.get("text", "") for part in parts), []
        given = filter(message.get, names)
        return message | {"content": parts} | dict.fromkeys([self._thinking_name, *given], thinking)

    def _as_readable(self, call: Json) -> Json:
        """Give a call's arguments the form that the template reads. Most take them as an object,
        some take any value, and DeepSeek's take only text."""
        if "function" not in call:
            return call
        arguments = call["function"]["arguments"]
        if self._shows_arguments("text") and not self._shows_arguments("object"):
            is_text = isinstance(arguments, str)
            arguments = arguments if is_text else json.dumps(arguments, ensure_ascii=False)
        elif not isinstance(arguments, dict) and not self._shows_arguments("list"):
            arguments = {"input": arguments}
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _place_system_messages(self, messages: list[Json]) -> list[Json]:
        """Join to a neighbour each system message that the template would refuse, drop or move."""
        if self._shows_in_order("system", "user", "assistant", "system", "user"):
            return messages
        placed: list[Json] = []
        is_open = False  # the last message was a system message, and a user's may join it
        for message in messages:
            role, parts = message["role"], message["content"]
            last_role = placed[-1]["role"] if placed else "system"
            if role == "system" and not (last_role == role and self._shows_in_order(role, "user")):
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

    @functools.cached_property
    def _thinking_name(self) -> str | None:
        return next((name for name in _THINKING_NAMES if self._shows_thinking(name, "")), None)

    @functools.cached_property
    def _around_thinking(self) -> tuple[str, str]:
        """Return the line breaks that the template puts around thinking. The model wrote them too,
        and Gemma 4's template would show them twice."""
        shown = self._with_calls([{}], {"content": [], str(self._thinking_name): PROBE})
        before, _, after = shown.partition(PROBE)
        return "\n" * before.endswith("\n"), "\n" * after.startswith("\n")

    @functools.cached_property
    def _takes_one_call(self) -> bool:
        """Tell whether a message may have only one call. Of two, gpt-oss's template drops one, and
        Llama 3's refuses both."""
        shown = self._with_calls([{}, _ARGUMENTS["object"]], {"content": []})
        return self._shows_arguments("object") and PROBE not in shown

    def _try_arguments(self, form: str) -> bool:
        return PROBE in self._with_calls([_ARGUMENTS[form]], {"content": []})

    def _try_thinking(self, name: str, content: str) -> bool:
        """Tell whether the template shows that field of a tool call's message. That of gpt-oss
        takes it only if the message has no content."""
        return PROBE in self._with_calls([{}], {"content": [text_part(content)], name: PROBE})

    def _with_calls(self, arguments: list[Any], fields: Json) -> str:
        """Render a chat in which a reply with these fields makes a call for each item."""
        calls = [tool_call(f"call0000{at}", "f", each) for at, each in enumerate(arguments, 1)]
        reply = {"role": "assistant", "tool_calls": calls, **fields}
        result = {"role": "tool", "content": [text_part("c")], "name": "f"}
        results = [result | {"tool_call_id": call["id"]} for call in calls]
        return self._try([{"role": "user", "content": [text_part("a")]}, reply, *results])

    def _try_roles(self, *roles: str) -> bool:
        """Tell whether the template takes messages of these roles, and shows each in its place."""
        texts = [f"{PROBE}{idx}" for idx in range(len(roles))]
        found = self._try(
            [{"role": r, "content": [text_part(t)]} for r, t in zip(roles, texts, strict=True)]
        )
        places = [found.find(text) for text in texts]
        return min(places) >= 0 and places == sorted(places)

    def _try(self, messages: list[Json], *tools: Json) -> str:
        return self.probe(Chat(messages, list(tools)), {"enable_thinking": True})

    def _encode(self, text: str) -> list[int]:
        return encode_as_is(text, self.tokenizer)

    def _arguments(self, chat: Chat, settings: Json) -> Json:
        variables = as_variables(self.tokenizer, settings)
        return variables | chat.request() | {"add_generation_prompt": True}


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


def _name_of(call: Json) -> Json:
    return {"name": call.get("function", call).get("name")}
