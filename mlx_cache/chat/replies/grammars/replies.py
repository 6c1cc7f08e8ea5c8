"""The grammar of a whole reply: any thinking, and then text, JSON or calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mlx_cache.chat.formats import SLOT, TAG, CallFormat, ThinkingMarkers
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
from mlx_cache.chat.replies.schemas.enforceable import moved, with_options
from mlx_cache.chat.requests.chat import Json

_NEWLINES = r"/\n{1,2}/?"
_GAP = r"/ |\n{1,2}/?"  # between the prompt and a call
_BEFORE_MENTION = r"""/(?s:.*)[ `"'(]/"""
_NOT_BEFORE_MENTION = r"""/((?s:.*)[^ `"'(])?/"""
_LINE_START = r"/((?s:.*)\n)?[ \t]*/"
_BARE_OPENING = r'/\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*/'  # Llama 3's
_SLOTS = {"$id": "/[A-Za-z0-9]{9}/", "$index": "/[0-9]{1,3}/"}


@dataclass(frozen=True)
class ToolRule:
    name: str
    schema: Json
    arguments: str  # an expression for all that follows ``call_head``, up to the next call
    is_strict: bool  # and the expression holds it to all of its schema


@dataclass(frozen=True)
class TextRule:
    lark: str  # a whole grammar


Answer = Json | TextRule | Literal["text"]  # a schema, a grammar, or any text


@dataclass(frozen=True)
class Shape:
    """What one reply may be."""

    answer: Answer | None  # None if it must make a call
    tools: list[ToolRule]  # that it may call
    offered: tuple[str, ...]  # the names of those, and of the ones that it may not call
    is_single_call: bool
    thinking: Literal["begun", "allowed", "off"]
    markers: ThinkingMarkers | None
    formats: Sequence[CallFormat]  # the first is enforced
    opening: str  # the template's markup before an answer that the client has begun
    closing: str  # the template's markup after an answer


def reply(rules: Rules, shape: Shape) -> str:
    form, choices = next(iter(shape.formats), None), []
    if form and form.channels:
        return _in_channels(rules, form, shape)
    if shape.answer == "text":
        return _text_and_calls(rules, shape)
    if form and shape.tools and isinstance(shape.answer, dict) and form.is_bare:
        choices.append(_json_or_bare_call(rules, form, shape.answer, shape.tools))
    else:
        if shape.answer is not None:
            opening = rules.optional(rules.markup(shape.opening))
            choices.append(f"{opening} {_typed(rules, shape.answer, shape.closing)}")
        if form and shape.tools:
            gap = _GAP * (not shape.markers and not form.is_bare)
            choices.append(f"{gap} {rules.markup(form.opening)} {_calls(rules, form, shape)}")
    return f"{_thinking(rules, shape)} {rules.either(choices)}"


def call_heads(formats: Sequence[CallFormat], name: str) -> tuple[str, ...]:
    """Return the ways to begin a call of the tool, after which the grammar holds its arguments."""
    if (form := formats[0]).channels:
        return ("",)
    head = form.opening + _spelled(form, name) + _after_name(form).partition("$")[0]
    return (head, *(each.marker + head for each in formats[1:] if form.is_bare))


def _after_name(form: CallFormat) -> str:
    """Return the markup before a tool's own rule, which for JSON includes the first brace."""
    return form.after_name.rstrip()[:-1] if form.syntax == "json" else form.after_name


def filled(rules: Rules, markup: str, name: str = "") -> str:
    """Match markup that may have slots."""
    slots = _SLOTS | {"$name": plain(name)}
    return " ".join(slots.get(piece) or rules.markup(piece) for piece in SLOT.split(markup))


def _typed(rules: Rules, answer: Json | TextRule, closing: str) -> str:
    if isinstance(answer, TextRule):  # without the closing, the answer's end could pass for it
        return f"{rules.nested(answer.lark)} {rules.markup(closing)}"
    return f"{rules.json(answer)} {rules.optional(rules.markup(closing))}"


def _thinking(rules: Rules, shape: Shape) -> str:
    """Allow the thinking and the line breaks before a typed answer or a forced call."""
    if (markers := shape.markers) is None:
        return ""
    call_starts = [trigger for trigger, _ in _triggers(rules, shape)]
    # In an answer that is not JSON every line break counts, so the template's own are fixed.
    is_exact = isinstance(shape.answer, TextRule)
    after, instead = (plain(markers.padding[2]), "") if is_exact else (_NEWLINES, _NEWLINES)
    rest = f"{_prose(rules, [markers.end], until=markers.end, mentioned=call_starts)} {after}"
    if shape.thinking == "begun":
        return rest
    if shape.thinking == "allowed" and markers.is_rendered:
        return rules.either([f"{_NEWLINES} {rules.markup(markers.start)} {rest}", instead])
    return instead


def _text_and_calls(rules: Rules, shape: Shape) -> str:
    """Let the model write what it likes, until it begins a call outside its thinking."""
    form, markers, vocabulary = next(iter(shape.formats), None), shape.markers, rules.vocabulary
    if form and form.is_bare:
        return _text_or_bare_call(rules, form, shape)
    if not (form and shape.tools):
        return _prose(rules, [], mentioned=[trigger for trigger, _ in _triggers(rules, shape)])
    (marker, rest), *inner = _triggers(rules, shape)
    calls, term = _calls(rules, form, shape), rules.terminal
    follower = _follower(rest, shape.offered)
    spelled = (
        {}
        if marker in vocabulary.special
        else {f"{ANY_BYTES} {quoted(marker)} {follower}": marker + rest}
    )
    signs = [*spelled, *(f"{_LINE_START} {quoted(each)}" for each, _ in inner)]
    text = not_starting(f"({' | '.join(signs)})") if signs else ANY_TEXT
    starts = [f"({text} {quoted(opening)})" for opening in spelled.values()]
    starts += [f"(({text} & {_LINE_START}) {quoted(each)})" for each, _ in inner]
    start = f"({' | '.join(starts)})"
    tokens = [marker] if marker in vocabulary.special else []
    think_token = vocabulary.split(markers.start)[1:2] if markers else []
    first, *further = vocabulary.split(rest)
    other = rules.special_except([*tokens, *think_token, *further[: not first.strip()]])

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
        opening = f"{quoted(first) * bool(first)} {rules.markup(''.join(further))}"
        choices.append(f"({marked} | {leading}) {opening} {calls}")
    beginning = EMPTY
    if markers:
        thought, endless = (_prose(rules, [markers.end], until) for until in (markers.end, None))
        for token in map(rules.markup, think_token):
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


def _triggers(rules: Rules, shape: Shape) -> list[tuple[str, str]]:
    """Return each marker that begins a call, with the rest of the markup before the tool's name."""
    if not shape.formats or (form := shape.formats[0]).is_bare:
        return []
    # If a special token is a part of the marker, the grammar can wait for nothing else.
    trigger = (rules.vocabulary.split(form.marker)[1:] or [form.marker])[0]
    inner = [each.marker for each in shape.formats if each.marker == form.before_name.strip()]
    return [(trigger, form.opening.partition(trigger)[2])] + [
        (each, "") for each in inner if each != form.marker
    ]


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


def _spelled(form: CallFormat, name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1] if form.is_envelope else name


def _call(rules: Rules, form: CallFormat, tool: ToolRule) -> str:
    """Return the grammar of a call, from its name if the format has one."""
    name = plain(_spelled(form, tool.name)) if form.opening else ""
    return f"{name} {filled(rules, _after_name(form))} {tool.arguments}"


def _calls(rules: Rules, form: CallFormat, shape: Shape) -> str:
    """Return the grammar of a reply's calls, from the name of the first."""
    call = rules.either(_call(rules, form, tool) for tool in shape.tools)
    between = rules.markup((form.between_calls or "") + form.before_name)
    more = "" if shape.is_single_call or form.between_calls is None else f"({between} {call})*"
    closing = rules.optional(rules.markup(shape.closing))
    return rules.rule(f"{call} {more} {rules.markup(form.end)} {closing}")


def _text_or_bare_call(rules: Rules, form: CallFormat, shape: Shape) -> str:
    """JSON is text, unless it begins with a tool's name."""
    names = " | ".join(quoted(f'"{name}"') for name in shape.offered)
    tags = [each.marker for each in shape.formats if each.marker]  # which may come first
    choices = [rules.terminal(f"{without(tags)} & ~({_BARE_OPENING} ({names}) {ANY_TEXT})")]
    tag = rules.either([EMPTY, *(rules.markup(t) for t in tags if t in rules.vocabulary.special)])
    for tool in shape.tools:
        # One terminal, which outlasts the text that begins in the same way.
        head = quoted(call_heads([form], tool.name)[0])
        choices.append(f"{tag} {head} {tool.arguments}")
    return rules.either(choices)


def _json_or_bare_call(rules: Rules, form: CallFormat, answer: Json, tools: list[ToolRule]) -> str:
    """Allow an answer or a bare call as one schema, since the lexer could not tell two that begin
    alike apart."""
    name_key, arguments_key = json.loads(form.opening + form.after_name + form.after_arguments)
    schemas = [answer, *(tool.schema for tool in tools)]
    choices: list[Json] = [{"$ref": "#/$defs/0"}]
    for at, tool in enumerate(tools, 1):
        fields = {name_key: {"const": tool.name}, arguments_key: {"$ref": f"#/$defs/{at}"}}
        closed = {"required": list(fields), "additionalProperties": False}
        choices.append({"type": "object", "properties": fields, **closed})
    defined = {str(at): moved(each, f"#/$defs/{at}") for at, each in enumerate(schemas)}
    # Each strict schema has been checked by itself, so leniency loosens only the others.
    options = answer["x-guidance"] | {"lenient": True}
    return rules.json(with_options({"anyOf": choices, "$defs": defined}, options))


def _in_channels(rules: Rules, form: CallFormat, shape: Shape) -> str:
    """Allow messages of thinking or of text, and then an answer or calls."""
    assert form.channels
    markup, channels, is_text = rules.markup, form.channels, shape.answer == "text"
    headers = [channels.thinking, channels.answer, *channels.calls]
    tags = [*form.message_ends, *TAG.findall("".join(headers))]
    end, between = tags[0], markup(channels.between.removeprefix(tags[0]))
    asides = [channels.thinking, *[channels.aside] * is_text]
    aside = f"{rules.either(map(markup, asides))} {_prose(rules, tags, until=end)} {between}"
    choices, may_close = [], rules.optional(markup(shape.closing))
    if shape.answer == "text":
        choices.append(f"{markup(channels.answer)} {_prose(rules, tags)} {may_close}")
    elif shape.answer is not None:
        choices.append(f"{markup(channels.answer)} {_typed(rules, shape.answer, shape.closing)}")
    if shape.tools:
        call = rules.either(
            f"{rules.either(filled(rules, header, tool.name) for header in channels.calls)} "
            f"{markup(form.opening)} {_call(rules, form, tool)} {markup(form.end)}"
            for tool in shape.tools
        )
        is_single = shape.is_single_call or not channels.has_several_calls
        more = "" if is_single else f"({markup(channels.between)} {call})*"
        last = channels.last_tags[0]  # which not every checkpoint lists as an end token
        closing = markup(last) * (last not in rules.vocabulary.end_texts)
        choices.append(f"{call} {more} {may_close} {closing}")
    return f"({aside}){'*' if is_text else '?'} {rules.either(choices)}"
