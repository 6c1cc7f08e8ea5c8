"""The grammar of a whole reply: any thinking, and then text, JSON or calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mlx_cache.chat.replies.grammars.call_format import CallTemplate
from mlx_cache.chat.replies.grammars.rules import (
    ANY_BYTES,
    ANY_TEXT,
    EMPTY,
    Rules,
    not_starting,
    plain,
    quoted,
    without,
)
from mlx_cache.chat.replies.grammars.schemas import FREE_SPACING, moved, with_options
from mlx_cache.chat.replies.parsing.channels import MESSAGE
from mlx_cache.chat.requests.chat import Json

_NEWLINES = r"/\n{1,2}/?"
_FIRST_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_FUNCTION = "<function="
_BEFORE_MENTION = r"""/(?s:.*)[ `"'(]/"""
_NOT_BEFORE_MENTION = r"""/((?s:.*)[^ `"'(])?/"""
_LINE_START = r"/((?s:.*)\n)?[ \t]*/"
_BARE_OPENING = r'/\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*/'  # Llama 3's
_PYTHON_TAG = "<|python_tag|>"  # which it may write first
CHANNELS = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>", "<|call|>")


@dataclass(frozen=True)
class Markup:
    """Describes how one model lays out a reply."""

    calls: CallTemplate | None = None
    call_start: str | None = None  # as mlx-lm knows it, for calls whose format is not understood
    thinking: tuple[str, str] | None = None  # its start and its end
    shows_thinking: bool = False  # in its template; many a model has the tokens and never thinks
    has_channels: bool = False  # as gpt-oss has


@dataclass(frozen=True)
class ToolRule:
    name: str
    schema: Json
    arguments: str  # an expression of the grammar
    is_strict: bool  # and the expression holds it to all of its schema


@dataclass(frozen=True)
class Shape:
    """What one reply may be."""

    answer: Json | Literal["text"] | None  # a schema, any text, or None if it must make a call
    tools: list[ToolRule]  # that it may call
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


def call_heads(markup: Markup, name: str) -> tuple[str, ...]:
    """Return the ways to begin a call of the tool, after which the grammar holds its arguments."""
    if markup.has_channels or markup.calls is None:
        return (MESSAGE,)
    head = markup.calls.opening + _spelled(markup.calls, name) + markup.calls.middle
    return (head, _PYTHON_TAG + head) if _is_bare(markup.calls) else (head,)


def _thinking(rules: Rules, markup: Markup, shape: Shape) -> str:
    if markup.thinking is None:
        return ""
    start, end = markup.thinking
    call_starts = [trigger for trigger, _ in _triggers(markup)]
    rest = f"{_prose(rules, [end], until=end, mentioned=call_starts)} {_NEWLINES}"
    if shape.thinking == "begun":
        return rest
    if shape.thinking == "allowed" and markup.shows_thinking:
        return f"{_NEWLINES} {rules.optional(f'{rules.markup(start)} {rest}')}"
    return _NEWLINES


def _text_and_calls(rules: Rules, markup: Markup, shape: Shape) -> str:
    """Let the model write what it likes, until it begins a call outside its thinking."""
    form, special = markup.calls, rules.vocabulary.special
    if form and _is_bare(form):
        return _text_or_bare_call(rules, form, shape)
    if not (form and shape.tools):
        return _prose(rules, [], mentioned=[trigger for trigger, _ in _triggers(markup)])
    (marker, rest), *inner = _triggers(markup)
    calls, term = _calls(rules, form, shape), rules.terminal
    follower = _follower(rest, shape.offered)
    spelled = (
        {} if marker in special else {f"{ANY_BYTES} {quoted(marker)} {follower}": marker + rest}
    )
    signs = [*spelled, *[f"{_LINE_START} {quoted(_FUNCTION)}"] * len(inner)]
    text = not_starting(f"({' | '.join(signs)})") if signs else ANY_TEXT
    starts = [f"({text} {quoted(opening)})" for opening in spelled.values()]
    starts += [f"(({text} & {_LINE_START}) {quoted(_FUNCTION)})"] * len(inner)
    start = f"({' | '.join(starts)})"
    tokens = [marker] if marker in special else []
    think_token = rules.vocabulary.split(markup.thinking[0])[1:2] if markup.thinking else []
    other = rules.special_except([*tokens, *think_token])

    # Each place is a rule for all that comes before some text, with a pattern for that text:
    # ``free`` ends in no marker, ``marked`` in one inside a line, and ``leading`` in one that
    # begins a line, which is seldom a mention.
    free, marked, leading = rules.reserve(), rules.reserve(), rules.reserve()
    places = {free: ANY_TEXT}
    if tokens:
        places[marked] = not_starting(follower)
        places[leading] = f'({places[marked]} & (" " {ANY_BYTES}))'

    def prose(ending: str = ANY_TEXT) -> str:
        return rules.either(f"{p} {term(f'{text} & {r} & {ending}')}" for p, r in places.items())

    to_free, choices = [f"{prose()} {other}"] if other else [], [prose()]
    for place, rule in places.items() if starts else ():
        choices.append(f"{place} {rules.rule(term(f'{start} & {rule}'), '[lazy]')} {calls}")
    if tokens:
        rules.define(marked, f"{prose(f'~{_LINE_START}')} {rules.markup(marker)}")
        rules.define(leading, f"{prose(_LINE_START)} {rules.markup(marker)}")
        # One terminal, which outlasts the text that begins in the same way.
        is_plain = rest and len(rules.vocabulary.split(rest)) == 1
        opening = quoted(rest) if is_plain else rules.markup(rest)
        choices.append(f"({marked} | {leading}) {opening} {calls}")
    beginning = EMPTY
    if markup.thinking and think_token:
        end, token = markup.thinking[1], rules.markup(think_token[0])
        thought, endless = _prose(rules, [end], until=end), _prose(rules, [end])
        opened = f"{prose(_LINE_START)} {token}"
        to_free += [f"{opened} {thought}", f"{prose(f'~{_LINE_START}')} {token}"]
        choices.append(f"{opened} {endless}")
        if shape.thinking == "begun":
            beginning = thought
            choices.append(endless)
    rules.define(free, " | ".join([beginning, *to_free]))
    return rules.either(choices)


def _follower(rest: str, names: Sequence[str]) -> str:
    """Return a pattern for what tells a call's marker from a mention of it. ``rest`` is the markup
    between the marker and a tool's name."""
    if first := re.match(r"<?\w+:?|.", rest.lstrip()):
        return rf"(/[ \n]*/ {quoted(first[0])})"
    initials = (quoted(name[0]) for name in names if name)
    return f"({quoted(rest)} ({' | '.join(['/[a-zA-Z_]/', *initials])}))"


def _triggers(markup: Markup) -> list[tuple[str, str]]:
    """Return each marker that begins a call, with the rest of the markup before the tool's name."""
    if markup.calls is None:
        return [(markup.call_start, "")] if markup.call_start else []
    opening = markup.calls.opening
    if _is_bare(markup.calls):
        return []
    trigger = tag[0] if (tag := _FIRST_TAG.match(opening)) else opening
    rest = opening.removeprefix(trigger)
    # Qwen3-Coder often leaves out the outer tag, and that is still read as a call.
    return [(trigger, rest), *([(rest.strip(), "")] if rest.strip() == _FUNCTION else [])]


def _prose(
    rules: Rules, markers: list[str], until: str | None = None, mentioned: Sequence[str] = ()
) -> str:
    """Allow any text and special tokens but the markers, and then ``until``, which is one of them.
    The ``mentioned`` markers may come only after a space, a quote or a bracket."""
    rule, vocabulary = ANY_TEXT, rules.vocabulary
    if mentioned:
        marker = f"({' | '.join(map(quoted, mentioned))})"
        rule = not_starting(f"{_NOT_BEFORE_MENTION} {marker}")
    text = f"{without(markers)} & {rule}"
    last = rules.terminal(text)
    if until:
        last = rules.until(f"{without([m for m in markers if m != until])} & {rule}", until)
    special = rules.special_except([*markers, *mentioned])
    steps = [f"{rules.terminal(text)} {special}"] if special else []
    for token in (each for each in mentioned if each in vocabulary.special):
        steps.append(f"{rules.terminal(f'{text} & {_BEFORE_MENTION}')} {rules.markup(token)}")
    return f"{rules.rule(f'{rules.either(steps)}*')} {last}" if steps else last


def _spelled(form: CallTemplate, name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1] if form.opening.endswith('"') else name


def _calls(rules: Rules, form: CallTemplate, shape: Shape) -> str:
    """Return the grammar of a reply's calls, from the name of the first."""
    middle = rules.markup(form.middle)
    call = rules.either(
        f"{plain(_spelled(form, tool.name))} {middle} {tool.arguments}" for tool in shape.tools
    )
    is_single = shape.is_single_call or form.between is None
    more = "" if is_single else f"({rules.markup(form.between or '')} {call})*"
    return rules.rule(f"{call} {more} {rules.markup(form.closing)}")


def _is_bare(form: CallTemplate) -> bool:
    """Tell whether a call is a JSON object with no tag around it, and is the whole reply."""
    return form.opening.startswith("{") and form.closing == "}"


def _text_or_bare_call(rules: Rules, form: CallTemplate, shape: Shape) -> str:
    """JSON is text, unless it begins with a tool's name."""
    names = " | ".join(quoted(f'"{name}"') for name in shape.offered)
    choices = [
        rules.terminal(f"{without([_PYTHON_TAG])} & ~({_BARE_OPENING} ({names}) {ANY_TEXT})")
    ]
    tag = rules.optional(rules.markup(_PYTHON_TAG)) * (_PYTHON_TAG in rules.vocabulary.special)
    for tool in shape.tools:
        # One terminal, which outlasts the text that begins in the same way.
        head = quoted(form.opening + _spelled(form, tool.name) + form.middle)
        choices.append(f"{tag} {head} {tool.arguments} {rules.markup(form.closing)}")
    return rules.either(choices)


def _json_or_bare_call(
    rules: Rules, form: CallTemplate, answer: Json, tools: list[ToolRule]
) -> str:
    """Allow an answer or a bare call as one schema, since the lexer could not tell two that begin
    alike apart."""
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
