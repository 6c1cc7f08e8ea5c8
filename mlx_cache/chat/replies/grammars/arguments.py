"""The grammar of a call's arguments, for models that do not write them as JSON."""

import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import regex_to_lark

from mlx_cache.chat.formats import CallFormat
from mlx_cache.chat.replies.grammars.rules import ANY_TEXT, EMPTY, Rules, plain, quoted
from mlx_cache.chat.replies.grammars.tagged_text import TaggedText
from mlx_cache.chat.replies.schemas.enforceable import moved, with_options, with_separators
from mlx_cache.chat.replies.schemas.string_formats import PATTERNS
from mlx_cache.chat.replies.schemas.walking import CONFLICT, Choices, type_names
from mlx_cache.chat.requests.chat import Json
from mlx_cache.engine.grammar import GrammarError

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_OF_SCALARS = {"type", "enum", "multipleOf", "minimum", "maximum"}
_OF_SCALARS |= {"exclusiveMinimum", "exclusiveMaximum"}
_OF_STRINGS = {"pattern", "format", "minLength", "maxLength"}
_MAX_MEMBERS = 400  # their rules form a chain, along which llguidance recurses
_KEY = r"""/[^\s<>:=,{}()\[\]"']+/"""  # of an object whose schema lists none
_SINGLE_QUOTED = r"""/'([^'\\\n]|\\['\\nrt])*'/"""


class PairsWriter:
    """Writes the grammar of one tool's arguments, whose schema llguidance has found valid. It
    includes the markup after the last of them."""

    def __init__(self, rules: Rules, form: CallFormat, schema: Json) -> None:
        self._rules, self._form, self._root = rules, form, schema
        self._all_choices, self._num_members = Choices(schema), 0
        self._nested_rules: dict[str, str] = {}  # by schema, since one may hold itself
        self._quote = form.after_string if form.syntax == "quoted" else ""
        # A value's terminator is extended into the next tag, as far as that tag is always the same,
        # so that a value may contain its own closing tag.
        self._shared, split = "", rules.vocabulary.split
        if form.syntax == "tags" and form.after_string.strip() not in rules.vocabulary.special:
            sequels = form.between_arguments + form.before_key, form.after_arguments
            self._shared = os.path.commonprefix([split(each)[0] for each in sequels])  # noqa: RUF071
        self._text = TaggedText(rules, form, form.after_string + self._shared)

    def arguments(self) -> str:
        rules, form = self._rules, self._form
        later = (form.between_arguments + form.before_key).removeprefix(self._shared)
        markup = (form.before_key, later, form.after_arguments.removeprefix(self._shared))
        first, later, last, only = map(rules.markup, (*markup, form.after_arguments))
        objects = [each for each in self._choices(self._root) if each["type"] == "object"]
        return self._any(
            [self._members(o, self._argument, first, later, last, only) for o in objects]
        )

    def _argument(self, schema: Any, then: str) -> str:
        """Return the grammar of an argument from the end of its key. ``then`` is the rest of the
        arguments."""
        rules, form, found = self._rules, self._form, []
        before, after = map(rules.markup, (form.before_other, form.after_other + self._shared))
        for choice in self._choices(schema):
            if choice["type"] == "string" and form.syntax == "tags":
                found.append(f"{rules.markup(form.before_string)} {self._tagged(choice, then)}")
                continue
            values = [self._nested(choice) if self._quote else self._json(choice)]
            if choice["type"] == "string" and form.syntax == "python":
                values += self._python_strings(choice)
            found.append(f"{before} {rules.either([*values, *_as_python(choice)])} {after} {then}")
        return self._any(found)

    def _tagged(self, schema: Json, then: str) -> str:
        if (pattern := _string_pattern(schema)) != ANY_TEXT:
            return f"{self._text.matching(pattern)} {then}"
        choices = [f"{self._text.free()} {then}", self._text.in_doubt()]
        return self._rules.either(filter(None, choices))

    def _python_strings(self, schema: Json) -> Iterator[str]:
        """Allow the spellings of a string that JSON lacks: single quotes, and real line breaks if
        the template writes them. A schema can only be held where nothing is escaped."""
        pattern, line_break = _string_pattern(schema), r"\n" * self._form.is_escaped
        if pattern == ANY_TEXT:
            yield self._rules.terminal(_SINGLE_QUOTED)
        for quote in "'\"":
            text = rf"({pattern} & /[^{quote}\\{line_break}]*/)"
            yield self._rules.terminal(f"{quoted(quote)} {text} {quoted(quote)}")

    def _json(self, schema: Json) -> str:
        if schema["type"] not in ("array", "object"):
            schema = {
                key: value for key, value in schema.items() if key in _OF_SCALARS | _OF_STRINGS
            }
        if '"$ref"' in json.dumps(schema):
            root = moved(self._root, "#/$defs/root")
            schema = moved(schema, "#/$defs/root") | {"$defs": {"root": root}}
        schema = with_options(schema, self._root["x-guidance"])
        return self._rules.json(with_separators(schema, ", ", ": "))

    def _nested(self, schema: Any) -> str:
        """Return the grammar of a value with bare keys, and the model's own quotes."""
        key = json.dumps(schema)
        if key not in self._nested_rules:
            name = self._nested_rules[key] = self._rules.reserve()
            self._rules.define(name, self._any(list(map(self._value, self._choices(schema)))))
        return self._nested_rules[key]

    def _value(self, schema: Json) -> str:
        rules, quote = self._rules, self._quote
        if schema["type"] == "string":
            return f"{rules.markup(quote)} {rules.until(_string_pattern(schema), quote)}"
        if schema["type"] == "object":
            members = self._members(
                schema, lambda s, then: f'":" {self._nested(s)} {then}', "", '","'
            )
            return f'"{{" {members} "}}"'
        if schema["type"] == "array":
            return f'"[" {self._items(schema)} "]"'
        return rules.either([self._json(schema), *_as_python(schema)])

    def _items(self, schema: Json) -> str:
        self._refuse(schema, "enum")
        leading, other = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(other, list):  # as before 2020
            leading, other = other, schema.get("additionalItems", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        most = len(leading) if other is False and most is None else most
        leading = (leading or ([] if other is False else [other]))[:most]
        self._count(len(leading))
        rest = ""
        if other is not False and (most is None or most > len(leading)):
            counts = f"{max(0, least - len(leading))},{'' if most is None else most - len(leading)}"
            rest = f'("," {self._nested(other)}){{{counts}}}'
        for at, item in reversed(list(enumerate(leading))):
            rest = f"{quoted(',') if at else ''} {self._nested(item)} {rest}"
            rest = self._rules.optional(rest) if at >= least else rest
        return rest

    def _members(
        self,
        schema: Json,
        value: Callable[[Any, str], str],
        first: str,
        later: str,
        last: str = "",
        only: str = "",
    ) -> str:
        """``first`` and ``later`` stand before the keys, and ``last`` after all members. If there
        is no member, there is ``only``."""
        self._refuse(schema, "enum", "patternProperties", "minProperties", "maxProperties")
        rules, required = self._rules, schema.get("required", [])
        other = schema.get("additionalProperties", True)
        listed = dict(schema.get("properties", {}))
        listed |= {name: other for name in required if name not in listed}
        if not listed and other is not False:
            more = rules.reserve()
            member = rules.rule(f"{_KEY} {value(other, more)}")
            rules.define(more, f"{later} {member} | {last or EMPTY}")
            return rules.either([f"{first} {member}", only])
        self._count(len(listed))
        as_first, as_later = only, last  # the members from here on, if none or some came before
        for name in reversed([name for name in listed if listed[name] is not False]):
            rest = rules.rule(f"{plain(name)} {value(listed[name], as_later)}")
            may_skip = name not in required
            as_first = rules.either([f"{first} {rest}", *[as_first] * may_skip])
            as_later = rules.either([f"{later} {rest}", *[as_later] * may_skip])
        return as_first

    def _choices(self, schema: Any) -> Iterator[Json]:
        """Yield schemas of one type each, with no reference or union at their tops."""
        try:
            choices = self._all_choices.of(schema)
        except LookupError as error:
            raise GrammarError(str(error)) from None
        for node in choices:
            if key := node.get(CONFLICT):
                raise GrammarError(f"{key} from two subschemas does not suit this model's calls")
            listed = [node["const"]] if "const" in node else node.get("enum")
            for kind in type_names(node) or _TYPES:
                if listed is None:
                    yield node | {"type": kind}
                elif values := [each for each in listed if _is_of(each, kind)]:
                    yield node | {"type": kind, "enum": values}

    def _count(self, num_members: int) -> None:
        self._num_members += num_members
        if self._num_members > _MAX_MEMBERS:
            raise GrammarError(f"for this model's calls it may have {_MAX_MEMBERS} properties")

    def _any(self, choices: list[str]) -> str:
        if not choices:
            raise GrammarError("no value fits a part of it")
        return self._rules.either(choices)

    def _refuse(self, schema: Json, *keywords: str) -> None:
        if found := next((each for each in keywords if each in schema), None):
            raise GrammarError(f"{found} on an {schema['type']} does not suit this model's calls")


def _as_python(schema: Json) -> list[str]:
    """Return Python's spellings of truth values and null, which many templates write."""
    values = {"boolean": (True, False), "null": (None,)}.get(schema["type"], ())
    return [plain(str(each)) for each in values if each in schema.get("enum", values)]


def _is_of(value: Any, kind: str) -> bool:
    kinds = {str: "string", bool: "boolean", list: "array", dict: "object", float: "number"}
    if type(value) is int:
        return kind in ("integer", "number")
    return kinds.get(type(value), "null") == kind


def _string_pattern(schema: Json) -> str:
    patterns = []
    if "enum" in schema:
        patterns.append(f"({' | '.join(map(quoted, schema['enum']))})")
    if schema.keys() & {"minLength", "maxLength"}:
        patterns.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if "format" in schema:
        if schema["format"] not in PATTERNS:
            raise GrammarError(f"the format {schema['format']} does not suit this model's calls")
        patterns.append(f"/{regex_to_lark(PATTERNS[schema['format']], 'dw')}/")
    if pattern := schema.get("pattern"):  # it may match anywhere, unless it is anchored
        has_end = pattern.endswith("$") and not pattern.endswith("\\$")
        inner = regex_to_lark(pattern[: -1 if has_end else None].removeprefix("^"), "dw")
        before, after = ANY_TEXT * (pattern[0] != "^"), ANY_TEXT * (not has_end)
        patterns.append(f"({before} /({inner})/ {after})")
    return " & ".join(patterns) or ANY_TEXT
