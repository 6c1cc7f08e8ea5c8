"""From a turn to its compiled grammar. All of it runs on worker threads."""

import functools
import json
import threading
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from mlx_cache.chat.dialect import dialect_of
from mlx_cache.chat.errors import refusal
from mlx_cache.chat.formats import CallFormat
from mlx_cache.chat.replies.grammars import replies
from mlx_cache.chat.replies.grammars.arguments import PairsWriter
from mlx_cache.chat.replies.grammars.rules import Rules
from mlx_cache.chat.replies.grammars.text_formats import as_lark
from mlx_cache.chat.replies.grammars.vocabulary import Vocabulary
from mlx_cache.chat.replies.parsing.offered import Enforced, schemas_of
from mlx_cache.chat.replies.schemas import enforceable as schemas
from mlx_cache.chat.replies.schemas.fitting import Deadline, patterns_of, why_uncheckable
from mlx_cache.chat.replies.schemas.patterns import require_small
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.turn import OutputFormat, Turn
from mlx_cache.engine.grammar import Grammar, GrammarError

MAX_TOOLS_CHARACTERS = 1_000_000
_NUM_KEPT = 32
_ANY_OBJECT = {"type": "object"}
_OF_NO_ARGUMENTS = {"type", "properties", "required", "title", "description", "$schema"}


class _Tool(NamedTuple):
    name: str
    schema: str  # as JSON
    is_strict: bool


class _Wanted(NamedTuple):
    """Holds all that decides a grammar, for one model."""

    output: OutputFormat | None  # with its rule as JSON text, which can be hashed
    offered: tuple[str, ...]  # the names of all the tools
    tools: tuple[_Tool, ...]  # that may be called
    must_call: bool
    is_single_call: bool
    is_chat: bool
    has_begun: bool  # the client has written the start of the answer
    thinking: Literal["begun", "allowed", "off"]


class Constraint(NamedTuple):
    grammar: Grammar | None  # None if the model may write anything
    enforced: Enforced  # the parser holds back any other strict call, until it has checked it


_UNCONSTRAINED = Constraint(None, {})


def _wanted_by(turn: Turn, *, begins_thinking: bool) -> _Wanted | None:
    choice, output, chat = turn.tool_choice, turn.output_format, turn.chat
    offered = {name: schema or {"properties": {}} for name, schema in schemas_of(turn).items()}
    names = list(offered if choice.names is None else dict.fromkeys(choice.names))
    if (unknown := next((name for name in names if name not in offered), None)) is not None:
        raise refusal("tool_choice", f"names {unknown!r:.100}, which is not among the tools")
    if choice.is_required and not names:
        raise refusal("tool_choice", "requires a call, but there is no tool to call")
    names = [] if turn.max_calls == 0 else names
    if names and output and output.kind != "json":
        raise refusal(output.param, "cannot be obeyed beside tools, unless tool_choice is none")
    is_free = len(names) == len(offered) and choice.strict_names.isdisjoint(names)
    if is_free and not (output or choice.is_required):
        return None
    tools = []
    for name in names:
        is_strict = name in choice.strict_names
        schema = offered[name] if is_strict or choice.is_required or output else _ANY_OBJECT
        tools.append(_Tool(name, json.dumps(schema), is_strict))
    if (size := sum(len(tool.name + tool.schema) for tool in tools)) > MAX_TOOLS_CHARACTERS:
        why = f"have schemas of {size:,} characters, and the most is {MAX_TOOLS_CHARACTERS:,}"
        raise refusal("tools", why)
    try:
        require_small(patterns_of([offered[tool.name] for tool in tools if tool.is_strict]))
    except ValueError as error:
        raise refusal("tools", f"has a strict tool that cannot be enforced: {error}") from None
    may_think = turn.template_settings.get("enable_thinking") is not False
    return _Wanted(
        output=output and replace(output, rule=json.dumps(output.rule)),
        offered=tuple(offered),
        tools=tuple(tools),
        must_call=choice.is_required,
        is_single_call=turn.max_calls == 1,
        is_chat=chat is not None,
        has_begun=bool(turn.begun and turn.begun.text),
        thinking="begun" if begins_thinking else "allowed" if may_think else "off",
    )


class Grammars:
    """Compiles and remembers the grammars of one model. Its vocabulary is read for the first."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._remembered = functools.lru_cache(_NUM_KEPT)(self._compile)

    def of(self, turn: Turn, *, begins_thinking: bool) -> Constraint:
        if (wanted := _wanted_by(turn, begins_thinking=begins_thinking)) is None:
            return _UNCONSTRAINED
        with self._lock:
            _ = self._vocabulary  # which is slow to read, so only one thread does
        return self._remembered(wanted)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer)

    def _compile(self, wanted: _Wanted) -> Constraint:
        dialect = dialect_of(self._tokenizer)
        is_chat = wanted.is_chat and self._tokenizer.has_chat_template
        formats = dialect.call_formats(has_tools=bool(wanted.offered)) if is_chat else []
        formats = [_with_spaced_arguments(form) for form in formats]
        rules, tools, deadline = Rules(self._vocabulary), wanted.tools, Deadline()
        for tool in tools:
            if tool.is_strict and (fault := why_uncheckable(json.loads(tool.schema), deadline)):
                raise _refusal_of(tool, fault)
        if tools and not (formats and formats[0].can_be_forced):
            why = "the format in which this model writes calls is not one that can be enforced"
            if wanted.must_call:
                raise refusal("tool_choice", f"as given cannot be obeyed: {why}")
            if wanted.output:
                raise refusal("tools", f"beside a format cannot be obeyed: {why}")
            return _UNCONSTRAINED
        answer: replies.Answer = _answer(wanted.output) if wanted.output else "text"
        allowed = [
            self._tool(rules, formats[0], tool, must_call=wanted.must_call) for tool in tools
        ]
        shape = replies.Shape(
            None if wanted.must_call else answer,
            allowed,
            wanted.offered,
            wanted.is_single_call,
            wanted.thinking,
            dialect.thinking if is_chat else None,
            formats,
            (dialect.opening if is_chat else " ") * wanted.has_begun,
            dialect.closing if is_chat else "",
        )
        try:
            grammar = self._compiled(rules, replies.reply(rules, shape))
        except GrammarError as error:
            if tools and not (wanted.must_call or wanted.output):
                return _UNCONSTRAINED
            param = "tools" if tools else wanted.output.param if wanted.output else "tool_choice"
            raise refusal(param, f"cannot be enforced: {error}") from None
        strict = (tool.name for tool in allowed if tool.is_strict)
        return Constraint(grammar, {name: replies.call_heads(formats, name) for name in strict})

    def _tool(
        self, rules: Rules, form: CallFormat, tool: _Tool, *, must_call: bool
    ) -> replies.ToolRule:
        """Return a tool's rule. A tool that is not strict is held to as much of its schema as can
        be enforced."""
        is_enforced = tool.is_strict
        try:
            given = json.loads(tool.schema)
            if not isinstance(given, dict) or given.get("type", "object") != "object":
                raise GrammarError("its parameters must be of the type object")
            if given.get("properties") == {} and given.keys() <= _OF_NO_ARGUMENTS:
                given["additionalProperties"] = bool(given.get("required"))
            schema = schemas.enforceable(given | _ANY_OBJECT, is_strict=tool.is_strict)
            schema = schemas.with_sorted_keys(schema) if form.is_sorted else schema
            if form.syntax != "json":
                trial = Rules(self._vocabulary)  # a fault must not get into the reply's rules
                self._compiled(trial, _arguments(trial, form, schema))
        except GrammarError as error:
            if tool.is_strict and must_call:
                raise _refusal_of(tool, str(error)) from None
            schema, is_enforced = schemas.enforceable(_ANY_OBJECT), False
        return replies.ToolRule(tool.name, schema, _arguments(rules, form, schema), is_enforced)

    def _compiled(self, rules: Rules, start: str) -> Grammar:
        return Grammar(self._vocabulary.tokenizer, rules.grammar(start))


def _answer(output: OutputFormat) -> Json | replies.TextRule:
    rule = json.loads(output.rule)
    try:
        if output.kind != "json":
            return replies.TextRule(as_lark(output.kind, rule))
        return schemas.with_spacing(schemas.enforceable(rule), output.spacing)
    except GrammarError as error:
        raise refusal(output.param, f"cannot be enforced: {error}") from None


def _with_spaced_arguments(form: CallFormat) -> CallFormat:
    """Move the white space before the end of the calls into the arguments. Where a grammar lets a
    string go, only a special token can end it."""
    space, between = form.end.removesuffix(form.end.lstrip()), form.between_calls
    sequel = space if between is None else between + form.before_name
    if form.syntax != "tags" or not sequel.startswith(space):
        return form
    if between == "":  # the space begins the next call's markup
        form = replace(form, start=form.start + space, before_name=sequel.removeprefix(space))
    after, between = form.after_arguments + space, between and between.removeprefix(space)
    return replace(form, after_arguments=after, between_calls=between, end=form.end.lstrip())


def _arguments(rules: Rules, form: CallFormat, schema: Json) -> str:
    """Return the grammar of a call's arguments, spaced as the template will show them, so that the
    next turn hits the cache."""
    if form.syntax != "json":
        return PairsWriter(rules, form, schema).arguments()
    spaced = schemas.with_separators(schema, form.between_arguments, form.before_other[1:])
    return f"{rules.json(spaced)} {replies.filled(rules, form.after_arguments.lstrip()[1:])}"


def _refusal_of(tool: _Tool, why: str) -> Exception:
    return refusal(
        "tools", f"has the strict tool {tool.name!r:.100}, which cannot be enforced: {why}"
    )
