"""From a turn to its compiled grammar. All of it runs on worker threads."""

import functools
import json
import threading
from typing import Any, Literal, NamedTuple

from mlx_cache.chat.errors import refusal
from mlx_cache.chat.replies.grammars import replies, schemas
from mlx_cache.chat.replies.grammars.arguments import PairsWriter
from mlx_cache.chat.replies.grammars.call_format import Pairs, Probe
from mlx_cache.chat.replies.grammars.rules import Rules
from mlx_cache.chat.replies.grammars.vocabulary import Vocabulary
from mlx_cache.chat.replies.parsing.call_formats import has_channels
from mlx_cache.chat.replies.parsing.fitting import Deadline, patterns_of, why_uncheckable
from mlx_cache.chat.replies.parsing.offered import Enforced
from mlx_cache.chat.replies.parsing.patterns import require_small
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.turn import Turn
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

    schema: str | None  # as JSON
    schema_param: str
    offered: tuple[str, ...]  # the names of all the tools
    tools: tuple[_Tool, ...]  # that may be called
    must_call: bool
    is_single_call: bool
    is_chat: bool
    thinking: Literal["begun", "allowed", "off"]


class Constraint(NamedTuple):
    grammar: Grammar | None  # None if the model may write anything
    enforced: Enforced  # the parser holds back any other strict call, until it has checked it


_UNCONSTRAINED = Constraint(None, {})


class Grammars:
    """The recent grammars of one model. Its vocabulary is read when the first is needed."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._compiler: Compiler | None = None

    def of(self, turn: Turn, *, begins_thinking: bool) -> Constraint:
        if (wanted := wanted_by(turn, begins_thinking=begins_thinking)) is None:
            return _UNCONSTRAINED
        with self._lock:
            compiler = self._compiler = self._compiler or Compiler(self._tokenizer)
        return compiler.constraint(wanted)


def wanted_by(turn: Turn, *, begins_thinking: bool) -> _Wanted | None:
    choice, output, chat = turn.tool_choice, turn.output_format, turn.chat
    functions = (tool.get("function", tool) for tool in (chat.callable_tools if chat else ()))
    offered = {
        each["name"]: each.get("parameters") or {"properties": {}}
        for each in functions
        if isinstance(each, dict) and isinstance(each.get("name"), str)
    }
    names = list(offered if choice.names is None else dict.fromkeys(choice.names))
    if (unknown := next((name for name in names if name not in offered), None)) is not None:
        raise refusal("tool_choice", f"names {unknown!r:.100}, which is not among the tools")
    if choice.is_required and not names:
        raise refusal("tool_choice", "requires a call, but there is no tool to call")
    names = [] if turn.max_calls == 0 else names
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
        schema=json.dumps(output.schema) if output else None,
        schema_param=output.param if output else "",
        offered=tuple(offered),
        tools=tuple(tools),
        must_call=choice.is_required,
        is_single_call=turn.max_calls == 1,
        is_chat=chat is not None,
        thinking="begun" if begins_thinking else "allowed" if may_think else "off",
    )


class Compiler:
    """Compiles and remembers the grammars of one model."""

    def __init__(self, tokenizer: Any) -> None:
        self._vocabulary = Vocabulary(tokenizer)
        self._markup = replies.Markup()
        if tokenizer.has_chat_template:
            probe, thinks = Probe(tokenizer, self._vocabulary), tokenizer.has_thinking
            self._markup = replies.Markup(
                probe.call_format(),
                tokenizer.tool_call_start,
                (tokenizer.think_start, tokenizer.think_end) if thinks else None,
                shows_thinking=thinks and probe.renders(tokenizer.think_end),
                has_channels=has_channels(tokenizer),
            )
        self.constraint = functools.lru_cache(_NUM_KEPT)(self._compile)

    def _compile(self, wanted: _Wanted) -> Constraint:
        markup = self._markup if wanted.is_chat else replies.Markup()
        rules, tools, deadline = Rules(self._vocabulary), wanted.tools, Deadline()
        for tool in tools:
            if tool.is_strict and (fault := why_uncheckable(json.loads(tool.schema), deadline)):
                raise _refusal_of(tool, fault)
        if tools and not (markup.calls or markup.has_channels):
            why = "the format in which this model writes calls is not one that can be enforced"
            if wanted.must_call:
                raise refusal("tool_choice", f"as given cannot be obeyed: {why}")
            if wanted.schema:
                raise refusal("tools", f"beside a format cannot be obeyed: {why}")
            return _UNCONSTRAINED
        answer: Json | Literal["text"] | None = "text"
        try:
            if wanted.schema is not None:
                answer = schemas.enforceable(json.loads(wanted.schema))
        except GrammarError as error:
            raise refusal(wanted.schema_param, f"cannot be enforced: {error}") from None
        allowed = [self._tool(rules, tool, must_call=wanted.must_call) for tool in tools]
        shape = replies.Shape(
            None if wanted.must_call else answer,
            allowed,
            wanted.offered,
            wanted.is_single_call,
            wanted.thinking,
        )
        try:
            grammar = self._compiled(rules, replies.reply(rules, markup, shape))
        except GrammarError as error:
            if tools and not (wanted.must_call or wanted.schema):
                return _UNCONSTRAINED
            param = "tools" if tools else wanted.schema_param or "tool_choice"
            raise refusal(param, f"cannot be enforced: {error}") from None
        strict = (tool.name for tool in allowed if tool.is_strict)
        return Constraint(grammar, {name: replies.call_heads(markup, name) for name in strict})

    def _tool(self, rules: Rules, tool: _Tool, *, must_call: bool) -> replies.ToolRule:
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
            if self._markup.calls and isinstance(self._markup.calls.arguments, Pairs):
                trial = Rules(self._vocabulary)  # a fault must not get into the reply's rules
                self._compiled(trial, self._arguments(trial, schema))
        except GrammarError as error:
            if tool.is_strict and must_call:
                raise _refusal_of(tool, str(error)) from None
            schema, is_enforced = schemas.enforceable(_ANY_OBJECT), False
        return replies.ToolRule(tool.name, schema, self._arguments(rules, schema), is_enforced)

    def _arguments(self, rules: Rules, schema: Json) -> str:
        """Return the grammar of a call's arguments, spaced as the template will show them, so that
        the next turn hits the cache."""
        style = self._markup.calls.arguments if self._markup.calls else (", ", ": ")
        if isinstance(style, Pairs):
            return PairsWriter(rules, style, schema).arguments()
        return rules.json(schemas.with_separators(schema, *style))

    def _compiled(self, rules: Rules, start: str) -> Grammar:
        return Grammar(self._vocabulary.tokenizer, rules.lark(start))


def _refusal_of(tool: _Tool, why: str) -> Exception:
    return refusal(
        "tools", f"has the strict tool {tool.name!r:.100}, which cannot be enforced: {why}"
    )
