"""All that is known of a model's way of talking. Rendering, parsing and grammars read it."""

import re
import weakref
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mlx_cache.chat.families import FAMILIES, PLAIN, THINKING_MARKERS, named_family
from mlx_cache.chat.formats import (
    TRIAL_ARGUMENTS,
    TRIAL_NAME,
    CallFormat,
    Channels,
    ThinkingMarkers,
)
from mlx_cache.chat.requests.chat import Chat, Json, function_tool, tool_call
from mlx_cache.chat.templates.template import ChatTemplate

_QUESTION, _THOUGHT, _ANSWER, _SEQUEL = "Qzq", "Tzq", "Azq", "Szq"


@dataclass(frozen=True)
class Dialect:
    """Each part is learned from a few trial chats when it is first read, which is too slow for an
    event loop."""

    template: ChatTemplate  # with what it accepts, which it learns by trial

    def call_formats(self, *, has_tools: bool) -> list[CallFormat]:
        """Return the formats to look for in a reply. The first is the one that the prompt asks
        for, which a grammar enforces."""
        is_described = has_tools and self.template.traits.describes_tools
        return [*self._described, *self.own_formats] if is_described else self.own_formats

    @cached_property
    def own_formats(self) -> list[CallFormat]:
        """Return the formats of the family whose calls the template renders, and of the one that
        mlx-lm has chosen a parser for."""
        # The calls inside channels do not tell their family, but the headers do.
        in_channels = [
            forms
            for forms in FAMILIES.values()
            if (channels := forms[0].channels) and channels.thinking.strip() in self._source
        ]
        families = in_channels or [forms for forms in FAMILIES.values() if not forms[0].channels]
        named = in_channels[0] if in_channels else named_family(self._tokenizer)
        is_described = self.template.traits.describes_tools
        text = self._with_calls([TRIAL_ARGUMENTS, {}], has_tools=not is_described)
        for forms in families:
            for form in forms:
                if (found := form.as_rendered(text)) and not (is_described and form is PLAIN):
                    others = dict.fromkeys(each for each in (*forms, *named) if each is not form)
                    return [self._with_escapes(found), *others]
        return list(named)

    @property
    def channels(self) -> Channels | None:
        return self.own_formats[0].channels if self.own_formats else None

    @cached_property
    def thinking(self) -> ThinkingMarkers | None:
        if channels := self.channels:
            return ThinkingMarkers(channels.thinking, channels.between, ("", "", ""), True)
        tokenizer, added = self._tokenizer, self._tokenizer.get_added_vocab()
        pairs = [pair for pair in THINKING_MARKERS if any(each in self._source for each in pair)]
        pairs += [(tokenizer.think_start, tokenizer.think_end)] * tokenizer.has_thinking
        pairs += [pair for pair in THINKING_MARKERS if all(each in added for each in pair)]
        if not pairs:
            return None
        # A template may name markers only to remove them, while the tokenizer has others.
        text = self._with_calls([{}], content=_ANSWER, reasoning_content=_THOUGHT)
        for start, end in pairs:
            if found := re.search(rf"(\n*){_THOUGHT}(\n*){re.escape(end)}(\n*)", text):
                return ThinkingMarkers(start, end, (found[1], found[2], found[3]), True)
        return ThinkingMarkers(*pairs[0])

    @cached_property
    def before_thinking(self) -> str:
        """Return the white space between the prompt and the marker that opens the thinking."""
        text = self._with_calls([{}], reasoning_content=_THOUGHT).removeprefix(self._rendered())
        before = text.partition(self.thinking.start)[0] if self.thinking else ""
        return before if before.isspace() else ""

    @cached_property
    def opening(self) -> str:
        """Return the markup between the prompt, or any thinking, and an answer."""
        if self.channels:
            return self.channels.answer
        before, prompt = self._answered.partition(_ANSWER)[0], self._rendered()
        if self.thinking and self.thinking.end in before:
            return before.rpartition(self.thinking.end)[2].lstrip("\n")
        return before[len(prompt) :] if before.startswith(prompt) else ""

    @cached_property
    def closing(self) -> str:
        """Return the markup between an answer and the model's end token, if there is any."""
        text = self._answered.partition(_ANSWER)[2].partition(_SEQUEL)[0]
        ends = (self._tokenizer.decode([token]) for token in self._tokenizer.eos_token_ids)
        return text[: min((text.index(end) for end in ends if end and end in text), default=0)]

    @property
    def silent_markers(self) -> tuple[str, ...]:
        """Return the markers around an answer that are no part of its text."""
        return tuple(self._tokenizer.structural_markers)

    @property
    def _tokenizer(self) -> Any:
        return self.template.tokenizer

    @property
    def _source(self) -> str:
        return str(self._tokenizer.chat_template)

    @cached_property
    def _answered(self) -> str:
        """Return the rendering of a plain answer, and of the user's next message."""
        sequel = {"role": "user", "content": _SEQUEL}
        return self._rendered({"role": "assistant", "content": _ANSWER}, sequel)

    @cached_property
    def _described(self) -> list[CallFormat]:
        return [PLAIN.as_rendered(self._with_calls([TRIAL_ARGUMENTS, {}])) or PLAIN]

    def _with_escapes(self, form: CallFormat) -> CallFormat:
        is_bare = form.syntax == "python" and "a\\b" in self._with_calls([{"azq": "a\\b"}])
        return replace(form, is_escaped=not is_bare)

    def _with_calls(self, arguments: list[Any], *, has_tools: bool = True, **fields: str) -> str:
        calls = [tool_call(f"callzq00{at}", TRIAL_NAME, each) for at, each in enumerate(arguments)]
        result = {"role": "tool", "name": TRIAL_NAME, "content": _SEQUEL}
        results = [result | {"tool_call_id": call["id"]} for call in calls]
        reply = {"role": "assistant", "tool_calls": calls, **fields}
        return self._rendered(reply, *results, has_tools=has_tools)

    def _rendered(self, *messages: Json, has_tools: bool = False) -> str:
        """Render a chat in which these messages follow a question, and return what follows it."""
        schema = {"type": "object", "properties": {"p": {"type": "string", "description": "P"}}}
        tools = [function_tool(TRIAL_NAME, "A tool.", schema)] * has_tools
        question = {"role": "user", "content": _QUESTION}
        chat = self.template.adapt(Chat.of({"messages": [question, *messages], "tools": tools}))
        return self.template.probe(chat, {"enable_thinking": True}).rpartition(_QUESTION)[2]


_known: weakref.WeakKeyDictionary[Any, tuple[str, Dialect]] = weakref.WeakKeyDictionary()


def dialect_of(tokenizer: Any) -> Dialect:
    """Return a tokenizer's dialect, which is made once, and again if its template is replaced.
    The caller must keep the tokenizer, since the dialect does not keep it alive."""
    source = str(getattr(tokenizer, "chat_template", None))
    if tokenizer not in _known or _known[tokenizer][0] != source:
        _known[tokenizer] = source, Dialect(ChatTemplate(weakref.proxy(tokenizer)))
    return _known[tokenizer][1]
