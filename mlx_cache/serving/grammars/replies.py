"""The grammar of a whole reply: any thinking, and then text, JSON or calls."""

import json
import re
from dataclasses import dataclass
from typing import Literal

from mlx_cache.chats.chat import Json
from mlx_cache.serving.grammars.call_format import CallFormat
from mlx_cache.serving.grammars.rules import ANY_TEXT, Rules, plain, quoted, without
from mlx_cache.serving.grammars.schemas import FREE_SPACING, moved, with_options

_NEWLINES = r"/\n{1,2}/?"
_FIRST_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_BARE_OPENING = r'/\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*/'  # Llama 3's
_PYTHON_TAG = "<|python_tag|>"  # which it may write first
CHANNELS = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>", "<|call|>")


@dataclass(frozen=True)
class Markup:
    """How one model lays out a reply."""

    calls: CallFormat | None = None
    call_start: str | None = None  # as mlx-lm knows it, for calls whose format is not understood
    thinking: tuple[str, str] | None = None  # its start and its end
    shows_thinking: bool = False  # in its template; many a model has the tokens and never thinks
    has_channels: bool = False  # as gpt-oss has


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Json
    arguments: str  # an expression of the grammar


@dataclass(frozen=True)
class Shape:
    """What one reply may be."""

    answer: Json | Literal["text"] | None  # a schema, any text, or None if it must make a call
    tools: list[Tool]  # that it may call
    offered: tuple[str, ...]  # the names of those, and of the ones that it may not call
    is_single_call: bool
    thinking: Literal["begun", "allowed", "off"]


def reply(rules: Rules, markup: Markup, shape: Shape) -> str:
    if markup.has_channels:
        return _in_channels(rules, shape)
    if shape.answer == "text":
        return _text_and_calls(rules, markup, shape)
    form, choices = markup.calls, []
    if form and shape.tools and shape.answer is not None and _is_bare(form):
        choices.append(_json_or_bare_call(rules, form, shape.answer, shape.tools))
    else:
        if shape.answer is not None:
            choices.append(rules.json(with_options(shape.answer, FREE_SPACING)))
        if form and shape.tools:
            newlines = _NEWLINES * (form.is_after_newline and not markup.thinking)
            choices.append(f"{newlines} {rules.markup(form.opening)} {_calls(rules, form, shape)}")
    return f"{_thinking(rules, markup, shape)} {rules.either(choices)}"


def _thinking(rules: Rules, markup: Markup, shape: Shape) -> str:
    if markup.thinking is None:
        return ""
    start, end = markup.thinking
    call_starts = [trigger for trigger, _ in _triggers(markup)]
    rest = f"{_prose(rules, [end, *call_starts], until=end)} {_NEWLINES}"
    if shape.thinking == "begun":
        return rest
    if shape.thinking == "allowed" and markup.shows_thinking:
        return f"{_NEWLINES} {rules.optional(f'{rules.markup(start)} {rest}')}"
    return _NEWLINES


def _text_and_calls(rules: Rules, markup: Markup, shape: Shape) -> str:
    """The model writes what it likes, until it begins a call. Thinking is such text too."""
    form, triggers = markup.calls, _triggers(markup)
    if form and _is_bare(form):
        return _text_or_bare_call(rules, form, shape)
    calls = _calls(rules, form, shape) if form and shape.tools else None
    markers = [trigger for trigger, _ in triggers]
    choices = [_prose(rules, markers)]
    for trigger, rest in triggers if calls else ():
        choices.append(f"{_prose(rules, markers, until=trigger)} {rules.markup(rest)} {calls}")
    return rules.either(choices)


def _triggers(markup: Markup) -> list[tuple[str, str]]:
    """Each marker that begins a call, with the rest of the markup before the tool's name."""
    if markup.calls is None:
        return [(markup.call_start, "")] if markup.call_start else []
    opening = markup.calls.opening
    if _is_bare(markup.calls):
        return []
    trigger = tag[0] if (tag := _FIRST_TAG.match(opening)) else opening
    rest = opening.removeprefix(trigger)
    # Qwen3-Coder often leaves out the outer tag, and that is still read as a call.
    return [(trigger, rest), *([(rest.strip(), "")] if rest.strip() == "<function=" else [])]


def _prose(rules: Rules, markers: list[str], until: str | None = None) -> str:
    """Any text and special tokens but the markers, and then ``until``, which is one of them."""
    text = rules.terminal(without(markers))
    others = [marker for marker in markers if marker != until]
    last = rules.until(without(others) if others else ANY_TEXT, until) if until else text
    special = rules.special_except(markers)
    return f"{rules.rule(f'({text} {special})*')} {last}" if special else last


def _calls(rules: Rules, form: CallFormat, shape: Shape) -> str:
    """From the first one's name."""
    middle = rules.markup(form.middle)
    call = rules.either(f"{plain(tool.name)} {middle} {tool.arguments}" for tool in shape.tools)
    is_single = shape.is_single_call or form.between is None
    more = "" if is_single else f"({rules.markup(form.between or '')} {call})*"
    return rules.rule(f"{call} {more} {rules.markup(form.closing)}")


def _is_bare(form: CallFormat) -> bool:
    """A call is a JSON object with no tag around it, and is the whole reply."""
    return form.opening.startswith("{") and form.closing == "}"


def _text_or_bare_call(rules: Rules, form: CallFormat, shape: Shape) -> str:
    """JSON is text, unless it begins with a tool's name."""
    names = " | ".join(quoted(f'"{name}"') for name in shape.offered)
    choices = [
        rules.terminal(f"{without([_PYTHON_TAG])} & ~({_BARE_OPENING} ({names}) {ANY_TEXT})")
    ]
    tag = rules.optional(rules.markup(_PYTHON_TAG)) * (_PYTHON_TAG in rules.vocabulary.special)
    for tool in shape.tools:
        # One terminal, which outlasts the text that begins in the same way.
        head = quoted(form.opening + tool.name + form.middle)
        choices.append(f"{tag} {head} {tool.arguments} {rules.markup(form.closing)}")
    return rules.either(choices)


def _json_or_bare_call(rules: Rules, form: CallFormat, answer: Json, tools: list[Tool]) -> str:
    """As one schema, since the lexer could not tell two that begin alike apart."""
    name_key, arguments_key = json.loads(f"{form.opening}{form.middle}0{form.closing}")
    schemas = [answer, *(tool.schema for tool in tools)]
    choices: list[Json] = [{"$ref": "#/$defs/0"}]
    for at, tool in enumerate(tools, 1):
        fields = {name_key: {"const": tool.name}, arguments_key: {"$ref": f"#/$defs/{at}"}}
        closed = {"required": list(fields), "additionalProperties": False}
        choices.append({"type": "object", "properties": fields, **closed})
    defined = {str(at): moved(each, f"#/$defs/{at}") for at, each in enumerate(schemas)}
    # Each strict schema has been checked by itself, so leniency loosens only the others.
    options = FREE_SPACING | {"lenient": True}
    return rules.json(with_options({"anyOf": choices, "$defs": defined}, options))


def _in_channels(rules: Rules, shape: Shape) -> str:
    """OpenAI's harmony format. The template names a call's tool before the channel, and the model
    mostly names it after, so both are allowed."""
    markup, markers = rules.markup, list(CHANNELS)
    is_text = shape.answer == "text"
    asides = rules.either(map(plain, ["analysis", *["commentary"] * is_text]))
    aside = f"{markup('<|channel|>')} {asides} {markup('<|message|>')}"
    aside += f" {_prose(rules, markers, until='<|end|>')} {markup('<|start|>assistant')}"
    choices = []
    if shape.answer is not None:
        answer = _prose(rules, markers)
        if isinstance(shape.answer, dict):
            answer = rules.json(with_options(shape.answer, FREE_SPACING))
        choices.append(f"{markup('<|channel|>final<|message|>')} {answer}")
    channel, to = markup("<|channel|>commentary"), rules.rule(plain(" to=functions."))
    kinds = rules.either(map(markup, ["", " json", " <|constrain|>json", "<|constrain|>json"]))
    end = "" if "<|call|>" in rules.vocabulary.end_texts else markup("<|call|>")
    for tool in shape.tools:
        name = plain(tool.name)
        header = rules.either([f"{to} {name} {channel}", f"{channel} {to} {name}"])
        choices.append(f"{header} {kinds} {markup('<|message|>')} {tool.arguments} {end}")
    return f"({aside}){'*' if is_text else '?'} {rules.either(choices)}"
