"""Learning how a model writes tool calls, from what its template renders for a few."""

import json
import re
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from mlx_cache.chat.dialect import dialect_of
from mlx_cache.chat.replies.grammars.vocabulary import Vocabulary
from mlx_cache.chat.replies.parsing.call_formats import has_own_calls
from mlx_cache.chat.requests.chat import Chat, function_tool, text_part, tool_call

_QUESTION, _RESULT, _THOUGHT, _NAME, _CALL_ID = "Qzq", "Rzq", "Tzq", "nzq", "callzq00"
_KEYS = ("zzq", "azq")  # not in the alphabet's order
_TAG = re.compile(r"\s*<[^<>]+>")


@dataclass(frozen=True)
class ValueTags:
    """The tags around a value, without white space. Some formats have tags only before a key and
    after its value."""

    before_name: tuple[str, ...]
    before_key: str
    before_value: tuple[str, ...]
    after_value: str
    after_last: tuple[str, ...]  # any of them ends a call


@dataclass(frozen=True)
class Pairs:
    """Arguments that are not JSON, as in ``<parameter=KEY>VALUE</parameter>`` or ``KEY:VALUE``."""

    before_first_key: str
    before_later_key: str
    around_string: tuple[str, str]  # from the key to a string's bare text, and after that text
    around_other: tuple[str, str]
    quote: str  # of strings inside arrays and objects, whose keys are then bare; empty for JSON
    is_sorted: bool
    capitalizes_booleans: bool
    after_last: str = ""  # it ends the arguments
    tags: "ValueTags | None" = None  # if a string stands between tags, and nothing is escaped


@dataclass(frozen=True)
class CallTemplate:
    """Calls are ``opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing``."""

    opening: str
    middle: str
    between: str | None  # None if a reply has at most one call
    closing: str
    arguments: Pairs | tuple[str, str]  # JSON's two separators, if they are JSON
    is_after_newline: bool


class Probe:
    """Learns a model's format of calls from its template. Its methods render, so they are not for
    the event loop."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._template = dialect_of(tokenizer).template

    def renders(self, markup: str) -> bool:
        """Tell whether that markup is in a reply that thinks and then makes a call."""
        return markup in self._reply([{}], thinking=_THOUGHT)

    def call_format(self) -> CallTemplate | None:
        """Return the template's format of calls. It is None if calls are not shown, or are in a
        form that is not understood, or one that the reply's parser would give back as text."""
        if not (has_own_calls(self._tokenizer) or self._template.describes_tools):
            return None
        try:
            return self._learn()
        except ValueError:  # something was not found where it had to be
            return None

    def _learn(self) -> CallTemplate:
        strings = dict(zip(_KEYS, ("vzq", "wzq"), strict=True))
        head, body = self._reply([strings]).split(_NAME)[:2]
        arguments: Pairs | tuple[str, str]
        for arguments in ((", ", ": "), (",", ":")):
            if (last := json.dumps(strings, separators=arguments)) in body:
                middle, tail = body.split(last)
                break
        else:
            arguments, middle, last = self._pairs(strings, body)
            _, tail = body.split(last)
        opening, closing = self._opening(head), self._closing(tail)
        bodies = self._reply([strings, strings]).split(_NAME)[1:]
        has_two = len(bodies) > 1 and last in bodies[1]
        between = bodies[0].split(last)[1] if has_two else None
        if between and any(end in between for end in self._vocabulary.end_texts):
            between = None
        if not opening.strip() or _CALL_ID in f"{opening}{middle}{between}{closing}":
            raise ValueError
        form = CallTemplate(
            opening.lstrip(), middle, between, closing, arguments, opening[0] == "\n"
        )
        is_tagged = isinstance(arguments, Pairs) and not arguments.quote
        return self._with_value_tags(form) if is_tagged else form

    def _with_value_tags(self, form: CallTemplate) -> CallTemplate:
        """Extend each value's terminator into the next tag, as far as that tag is always the same,
        so that a value may contain its own closing tag. The arguments take all of the call's plain
        closing text."""
        pairs, split = form.arguments, self._vocabulary.split
        assert isinstance(pairs, Pairs)
        first, later, last = pairs.before_first_key, pairs.before_later_key, split(form.closing)[0]
        if not (form.between or last).startswith(last):
            return form
        tags = ValueTags(
            tuple(tag.strip() for tag in _TAG.findall(form.opening)),
            later.strip(),
            tuple(tag.strip() for tag in _TAG.findall(pairs.around_string[0])),
            pairs.around_string[1].strip(),
            tuple(tag.strip() for tag in _TAG.findall(form.closing)),
        )
        columns = zip(split(first)[0], split(later)[0], last, strict=False)
        shared = "".join(each[0] for each in takewhile(lambda each: len(set(each)) == 1, columns))
        shared = "" if tags.after_value in self._vocabulary.special else shared
        pairs = replace(
            pairs,
            before_first_key=first.removeprefix(shared),
            before_later_key=later.removeprefix(shared),
            around_string=(pairs.around_string[0], pairs.around_string[1] + shared),
            around_other=(pairs.around_other[0], pairs.around_other[1] + shared),
            after_last=last.removeprefix(shared),
            tags=tags,
        )
        return replace(
            form,
            middle=form.middle + shared,
            between=form.between and form.between.removeprefix(last),
            closing=form.closing.removeprefix(last),
            arguments=pairs,
        )

    def _pairs(self, strings: dict[str, str], body: str) -> tuple[Pairs, str, str]:
        """Return the format of key and value pairs, with the markup after a name, and the text with
        which the arguments end."""
        is_sorted = body.index(_KEYS[1]) < body.index(_KEYS[0])
        keys = sorted(_KEYS) if is_sorted else _KEYS
        numbers = dict(zip(_KEYS, (7001, 7002), strict=True))
        first, to_string, after_string, _, _ = _around(body, keys, strings)
        _, to_other, after_other, _, tail = _around(self._body(numbers), keys, numbers)
        quote = after_string.removesuffix(after_other)
        nested: Any = {"k": ["v", 1]}
        if quote in self._vocabulary.special:
            end, spellings = "", [f"{{k:[{quote}v{quote},1]}}"]
        elif after_string == after_other and (tag := _TAG.match(after_other)):
            end, spellings, quote = tag[0], [json.dumps(nested), str(nested)], ""
        else:
            raise ValueError
        shown = self._body({_KEYS[0]: nested})
        if not (tail.startswith(end) and any(each in shown for each in spellings)):
            raise ValueError
        middle = self._body({})
        middle = middle[: middle.index(self._closing(tail.removeprefix(end)))]
        if not first.startswith(middle):
            raise ValueError
        pairs = Pairs(
            before_first_key=first.removeprefix(middle),
            before_later_key=after_other.removeprefix(end),
            around_string=(to_string, quote or end),
            around_other=(to_other, end),
            quote=quote,
            is_sorted=is_sorted,
            capitalizes_booleans=f"{to_other}True" in self._body({_KEYS[0]: True}),
        )
        return pairs, middle, strings[keys[1]] + (quote or end)

    def _opening(self, head: str) -> str:
        """Return what stands before a name, without the prompt's end and any empty thinking."""
        tokenizer, prompt = self._tokenizer, self._reply([])
        if tokenizer.has_thinking:
            if tokenizer.think_end in head:
                return head.rpartition(tokenizer.think_end)[2]
            prompt = prompt.partition(tokenizer.think_start)[0]
        if not head.startswith(prompt):
            raise ValueError
        return head.removeprefix(prompt)

    def _closing(self, tail: str) -> str:
        """Return the text after a call, up to the token that ends the reply. A model's config may
        not list that token."""
        tail = tail.partition(_RESULT)[0]
        if ends := [tail.index(end) for end in self._vocabulary.end_texts if end in tail]:
            return tail[: min(ends)]
        before, token, *_ = self._vocabulary.split(tail)
        return before + token

    def _body(self, arguments: dict[str, Any]) -> str:
        _, body = self._reply([arguments]).split(_NAME)[:2]
        return body

    def _reply(self, calls: list[dict[str, Any]], thinking: str = "") -> str:
        """Render all that follows the user's words, if the reply makes calls with these
        arguments."""
        made = [tool_call(f"{_CALL_ID}{at}", _NAME, each) for at, each in enumerate(calls)]
        reply = {"role": "assistant", "content": [], "tool_calls": made}
        reply |= {"reasoning_content": thinking} if thinking else {}
        result = {"role": "tool", "name": _NAME, "content": [text_part(_RESULT)]}
        messages: list[Any] = [{"role": "user", "content": [text_part(_QUESTION)]}]
        messages += [reply, *(result | {"tool_call_id": c["id"]} for c in made)] if made else []
        parameters = {"type": "object", "properties": {"p": {"type": "string", "description": "P"}}}
        chat = Chat(messages, [function_tool(_NAME, "A tool.", parameters)])
        text = self._template.probe(self._template.adapt(chat), {"enable_thinking": True})
        return text.rpartition(_QUESTION)[2]


def _around(body: str, keys: Any, arguments: dict[str, Any]) -> list[str]:
    """Return the five pieces of markup around two keys and their values."""
    pieces = []
    for word in (str(each) for key in keys for each in (key, arguments[key])):
        before, body = body.split(word)
        pieces.append(before)
    return [*pieces, body]
