"""What a chat template accepts and shows, learnt by rendering short trial chats."""

import functools
import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from mlx_cache import templates
from mlx_cache.chat.requests.chat import THINKING_FIELDS, Chat, Json, function_tool, tool_call
from mlx_cache.chat.requests.parts import text_part
from mlx_cache.chat.templates.variables import OWN_THINKING, as_keywords, date_variables
from mlx_cache.templates import PROBE

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
PICTURE = {"type": "image"}  # the one form of a part that every template knows
CALL_ID = "call00001"  # Mistral's templates want nine characters

_EFFORT_VARIABLES = ("reasoning_effort", "reasoning_strength")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_KEEPING_SWITCHES = {
    **dict.fromkeys(("preserve_thinking", "keep_past_thinking"), True),
    **dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), False),
}
_ARGUMENTS = {"object": {"x": PROBE}, "list": [PROBE], "text": json.dumps({"x": PROBE})}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "b"}}}
_TOOL = function_tool(PROBE, "c", _SCHEMA | {"required": ["x"]})
_THINKS = {"enable_thinking": True}

_T = TypeVar("_T")


def _remembered(trial: Callable[..., _T]) -> Callable[..., _T]:
    """Cache a method in its own object. ``functools.cache`` would keep every object alive."""

    @functools.wraps(trial)
    def recall(self: "Traits", *arguments: str) -> Any:
        if (key := (trial, arguments)) not in self.results:
            self.results[key] = trial(self, *arguments)
        return self.results[key]

    return recall


class Traits:
    """Each trait is learnt when it is first asked for. Several threads may ask at once."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, source = tokenizer, getattr(tokenizer, "chat_template", None)
        self._source = source if isinstance(source, str) else ""
        self.results: dict[Any, Any] = {}

    def render(self, messages: list[Json], *tools: Json, settings: Json = _THINKS) -> str:
        """Return the text of a trial chat, or no text if the template refuses it."""
        keywords = self.keywords(Chat(messages, list(tools)), settings)
        return templates.probe(self._tokenizer, **keywords)

    def keywords(self, chat: Chat, settings: Json) -> Json:
        """Return the keywords of ``apply_chat_template`` for the chat."""
        keywords = as_keywords(self._tokenizer, chat, settings)
        return _with_nulls(keywords) if self._shows_empty_text else keywords

    # Roles and calls

    @_remembered
    def shows_in_order(self, *kinds: str) -> bool:
        """Tell whether the template takes messages of these kinds, and shows each in its place.
        A kind is a role, or ``call`` for a reply that makes one."""
        texts = [f"{PROBE}{idx}" for idx in range(len(kinds))]
        found = self.render(list(map(self.message, kinds, texts)))
        places = [found.find(text) for text in texts]
        return min(places) >= 0 and places == sorted(places)

    def message(self, kind: str, text: str = "a") -> Json:
        """Return a trial message of that kind."""
        if kind == "call":
            arguments = "{}" if self.takes_only_text_arguments else {}
            call = tool_call(CALL_ID, text, arguments)
            return {"role": "assistant", "content": [], "tool_calls": [call]}
        of_result = {"tool_call_id": CALL_ID, "name": "f"} if kind == "tool" else {}
        return {"role": kind, "content": [text_part(text)], **of_result}

    @functools.cached_property
    def describes_tools(self) -> bool:
        """Tell whether the template has no place for tools, so that they must be described in the
        system prompt, and calls asked for in the form of ``plain_tools``."""
        question = self.message("user")
        return self.shows_in_order("user") and PROBE not in self.render([question], _TOOL)

    @_remembered
    def shows_arguments(self, form: str) -> bool:
        """Tell whether a call's arguments may be an ``object``, a ``list`` or ``text``."""
        return PROBE in self.render(self._with_calls([_ARGUMENTS[form]]))

    @property
    def shows_calls(self) -> bool:
        return any(map(self.shows_arguments, _ARGUMENTS))

    @property
    def takes_only_text_arguments(self) -> bool:
        return self.shows_arguments("text") and not self.shows_arguments("object")

    @functools.cached_property
    def takes_one_call(self) -> bool:
        """Tell whether a message may have only one call. Of two, gpt-oss's template drops one, and
        Llama 3's refuses both."""
        shown = self.render(self._with_calls([{}, _ARGUMENTS["object"]]))
        return self.shows_arguments("object") and PROBE not in shown

    @functools.cached_property
    def _shows_empty_text(self) -> bool:
        """Tell whether a call with empty content comes after markup for that text, which the model
        never wrote. Inkling's template leaves the markup out if the content is null."""
        chat = Chat(self._with_calls([_ARGUMENTS["object"]]), [])
        given = as_keywords(self._tokenizer, chat, _THINKS)
        usual, shown = (templates.probe(self._tokenizer, **k) for k in (given, _with_nulls(given)))
        is_call_intact = PROBE in shown and shown.partition(PROBE)[2] == usual.partition(PROBE)[2]
        return is_call_intact and len(shown) < len(usual)

    @functools.cached_property
    def takes_any_call_id(self) -> bool:
        question, calling, result = map(self.message, ("user", "call", "tool"))
        calling["tool_calls"][0]["id"] = result["tool_call_id"] = f"{CALL_ID}-longer"
        return bool(self.render([question, calling, result])) or not self.shows_calls

    # Thinking

    @_remembered
    def shows_thinking(self, field: str, content: str) -> bool:
        """Tell whether the template shows that field of a tool call's message. That of gpt-oss
        takes it only if the message has no content."""
        fields: Json = {"content": [text_part(content)], field: PROBE}
        return PROBE in self.render(self._with_calls([{}], **fields))

    @functools.cached_property
    def thinking_field(self) -> str | None:
        return next((name for name in THINKING_FIELDS if self.shows_thinking(name, "")), None)

    @functools.cached_property
    def around_thinking(self) -> tuple[str, str]:
        """Return the line breaks that the template puts around thinking. The model wrote them too,
        and Gemma 4's template would show them twice."""
        shown = self.render(self._with_calls([{}], **{str(self.thinking_field): PROBE}))
        before, _, after = shown.partition(PROBE)
        return "\n" * before.endswith("\n"), "\n" * after.startswith("\n")

    @functools.cached_property
    def thinking_switch(self) -> str | None:
        """Return the variable that turns thinking on and off, if there is one."""
        named = (name for name in _THINKING_SWITCHES if name in self._source)
        return next((n for n in named if self._asked({n: True}) != self._asked({n: False})), None)

    @functools.cached_property
    def thinks_by_default(self) -> bool | None:
        """Return what the template assumes of ``enable_thinking``, or None if it reads no such
        variable. mlx-lm never leaves it to the template, and goes by the vocabulary."""
        if self.thinking_switch != "enable_thinking":
            return None
        return self._asked({OWN_THINKING: True}) != self._asked({"enable_thinking": False})

    @functools.cached_property
    def efforts(self) -> dict[str, Json]:
        """Return the template's own levels of effort, each with the variables that choose it."""
        for name in (name for name in _EFFORT_VARIABLES if name in self._source):
            if PROBE in self._asked({name: PROBE}):  # it prints any word, and so names no levels
                return {level: {name: level} for level in ("low", "medium", "high")}
            named = [e for e in EFFORTS if f'"{e}"' in self._source.replace("'", '"')]
            if levels := {e: {name: e} for e in named if self._asked({name: e})}:
                return levels
        # Nemotron's has a switch for each level below its highest.
        lower = {e: {f"{e}_effort": True} for e in EFFORTS if f"{e}_effort" in self._source}
        return lower and lower | {"high": {}}

    @functools.cached_property
    def has_no_effort_by_default(self) -> bool:
        return "none" in self.efforts and self._asked(self.efforts["none"]) == self._asked({})

    @functools.cached_property
    def keeping_thinking(self) -> Json:
        """Return the variables with which earlier turns keep their thinking, if there are any."""
        thinking = dict.fromkeys(THINKING_FIELDS, PROBE)
        question, calling, result = self._with_calls([{}], **thinking)
        messages = [question, calling, result, self.message("assistant") | thinking, question]

        def num_kept(switch: Json) -> int:
            return self.render(messages, settings=_THINKS | switch).count(PROBE)

        named = ({name: on} for name, on in _KEEPING_SWITCHES.items() if name in self._source)
        return next((switch for switch in named if num_kept(switch) > num_kept({})), {})

    # Dates

    def date_variables(self, moment: datetime) -> Json:
        return date_variables(self._source, moment)

    def dated_lines(self, moment: datetime) -> list[str]:
        """Return the lines of a trial prompt, as they are at that moment. LFM2's template prints
        the date only with tools, and Mistral's only with no system prompt."""
        settings = self.date_variables(moment)
        return self.render([self.message("user")], _TOOL, settings=settings).splitlines()

    @functools.cached_property
    def prints_date(self) -> bool:
        one, another = datetime(2001, 2, 3), datetime(2004, 5, 6)
        return "strftime_now" in self._source and self.dated_lines(one) != self.dated_lines(another)

    # Pictures

    @_remembered
    def picture_placeholder(self, mark: str) -> str:
        """Return a picture's mark, with what the template puts around it in a user's message."""
        parts = [text_part(PROBE), PICTURE, text_part(PROBE)]
        pieces = self.render([{"role": "user", "content": parts}]).split(PROBE)
        return pieces[1] if len(pieces) == 3 and mark in pieces[1] else mark

    @_remembered
    def shows_pictures_in_results(self, mark: str) -> bool:
        if self.describes_tools and not self.shows_calls:  # a result becomes the user's words
            return True
        result = self.message("tool") | {"content": [text_part(PROBE), PICTURE]}
        text = self.render([self.message("user"), self.message("call"), result])
        return text.count(mark) == text.count(PROBE) == 1

    def _asked(self, settings: Json) -> str:
        return self.render([self.message("user")], settings=_THINKS | settings)

    def _with_calls(self, arguments: list[Any], **fields: Any) -> list[Json]:
        """Return a chat in which a reply with these fields makes a call for each item."""
        calls = [tool_call(f"call0000{at}", "f", each) for at, each in enumerate(arguments, 1)]
        reply = {"role": "assistant", "content": [], "tool_calls": calls, **fields}
        results = [self.message("tool") | {"tool_call_id": call["id"]} for call in calls]
        return [self.message("user"), reply, *results]


def _with_nulls(keywords: Json) -> Json:
    """Give null as the content of each message that has calls and no text."""
    messages = [
        message | {"content": message["content"] or None} if message.get("tool_calls") else message
        for message in keywords["messages"]
    ]
    return keywords | {"messages": messages}
