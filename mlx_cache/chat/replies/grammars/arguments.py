"""The grammar of a call's arguments, for models that do not write them as JSON."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import regex_to_lark

from mlx_cache.chat.replies.grammars.call_format import Pairs
from mlx_cache.chat.replies.grammars.rules import ANY_TEXT, EMPTY, Rules, plain, quoted
from mlx_cache.chat.replies.grammars.schemas import moved, with_options, with_separators
from mlx_cache.chat.replies.grammars.string_formats import PATTERNS
from mlx_cache.chat.replies.grammars.tagged_text import TaggedText
from mlx_cache.chat.replies.parsing.fitting import resolved
from mlx_cache.chat.requests.chat import Json
from mlx_cache.engine.grammar import GrammarError

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_NOTES = {"title", "description", "default", "examples", "$defs", "definitions", "x-guidance"}
_OF_SCALARS = {"type", "enum", "multipleOf", "minimum", "maximum"}
_OF_SCALARS |= {"exclusiveMinimum", "exclusiveMaximum"}
_MAX_MEMBERS = 400  # their rules form a chain, along which llguidance recurses
_LEAST_STEPS = 500  # through references and unions, which can multiply one another
_KEY = r'/[^\s<>:,{}\[\]"]+/'  # of an object whose schema lists none


class PairsWriter:
    """Writes the grammar of one tool's arguments, whose schema llguidance has found valid."""

    def __init__(self, rules: Rules, pairs: Pairs, schema: Json) -> None:
        self._rules, self._pairs, self._root = rules, pairs, schema
        self._nested_rules: dict[str, str] = {}  # by schema, since one may hold itself
        self._num_members = 0
        self._steps_left = _LEAST_STEPS + len(json.dumps(schema))
        self._text = TaggedText(rules, pairs.tags, pairs.around_string[1]) if pairs.tags else None

    def arguments(self) -> str:
        rules, pairs = self._rules, self._pairs
        first, later = rules.markup(pairs.before_first_key), rules.markup(pairs.before_later_key)
        objects = [each for each in self._choices(self._root) if each["type"] == "object"]
        last = rules.markup(pairs.after_last)
        return self._any([self._members(o, first, later, self._argument, last) for o in objects])

    def _argument(self, schema: Any, then: str) -> str:
        """Return the grammar of an argument from the end of its key. ``then`` is the rest of the
        arguments."""
        rules, pairs, found = self._rules, self._pairs, []
        before, after = map(rules.markup, pairs.around_other)
        for choice in self._choices(schema):
            if choice["type"] == "string":
                found.append(f"{rules.markup(pairs.around_string[0])} {self._string(choice, then)}")
                continue
            values = [self._nested(choice) if pairs.quote else self._json(choice)]
            if choice["type"] == "boolean" and pairs.capitalizes_booleans:
                values += [plain(str(each)) for each in choice.get("enum", (True, False))]
            found.append(f"{before} {rules.either(values)} {after} {then}")
        return self._any(found)

    def _string(self, schema: Json, then: str) -> str:
        pattern, text = _string_pattern(schema), self._text
        if text is None:
            return f"{self._rules.until(pattern, self._pairs.around_string[1])} {then}"
        if pattern != ANY_TEXT:
            return f"{text.matching(pattern)} {then}"
        return self._rules.either(filter(None, [f"{text.free()} {then}", text.in_doubt()]))

    def _json(self, schema: Json) -> str:
        if schema["type"] not in ("array", "object"):
            schema = {key: value for key, value in schema.items() if key in _OF_SCALARS}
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
        rules, quote = self._rules, self._pairs.quote
        if schema["type"] == "string":
            return f"{rules.markup(quote)} {rules.until(_string_pattern(schema), quote)}"
        if schema["type"] == "object":
            members = self._members(
                schema, "", '","', lambda each, then: f'":" {self._nested(each)} {then}'
            )
            return f'"{{" {members} "}}"'
        return f'"[" {self._items(schema)} "]"' if schema["type"] == "array" else self._json(schema)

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
        self, schema: Json, first: str, later: str, value: Callable[[Any, str], str], last: str = ""
    ) -> str:
        """``first`` and ``later`` stand before the keys, and ``last`` after all members."""
        self._refuse(schema, "enum", "patternProperties", "minProperties", "maxProperties")
        rules, required = self._rules, schema.get("required", [])
        other = schema.get("additionalProperties", True)
        listed = dict(schema.get("properties", {}))
        listed |= {name: other for name in required if name not in listed}
        if not listed and other is not False:
            more = rules.reserve()
            member = rules.rule(f"{_KEY} {value(other, more)}")
            rules.define(more, f"{later} {member} | {last or EMPTY}")
            return rules.either([f"{first} {member}", last])
        self._count(len(listed))
        names = sorted(listed, key=str.lower) if self._pairs.is_sorted else list(listed)
        as_first = as_later = last or EMPTY  # the members from here on, if none or some came before
        for name in reversed([name for name in names if listed[name] is not False]):
            rest = rules.rule(f"{plain(name)} {value(listed[name], as_later)}")
            may_skip = name not in required
            as_first = rules.either([f"{first} {rest}", *[as_first] * may_skip])
            as_later = rules.either([f"{later} {rest}", *[as_later] * may_skip])
        return as_first

    def _choices(self, schema: Any, depth: int = 0) -> Iterator[Json]:
        """Schemas of one type each, with no reference or union at their tops."""
        if depth > 16:
            raise GrammarError("its references and unions lie more than 16 deep")
        self._steps_left -= 1
        if self._steps_left < 0:
            raise GrammarError("its unions have too many choices for this model's calls")
        if schema is False:
            return
        node: Json = {} if schema is True else {k: v for k, v in schema.items() if k not in _NOTES}
        if key := next((k for k in ("$ref", "anyOf", "oneOf", "allOf") if k in node), None):
            parts = [self._resolved(node.pop(key))] if key == "$ref" else node.pop(key)
            if key == "allOf":
                parts = [functools.reduce(_merged, (self._only(p, depth) for p in parts))]
            parts = {json.dumps(part): part for part in parts}.values()
            for choice in (each for part in parts for each in self._choices(part, depth + 1)):
                yield from self._choices(_merged(choice, node), depth + 1)
            return
        if "const" in node:
            node["enum"] = [node.pop("const")]
        types = node.get("type", _TYPES)
        for kind in [types] if isinstance(types, str) else types:
            if "enum" not in node:
                yield node | {"type": kind}
            elif values := [each for each in node["enum"] if _is_of(each, kind)]:
                yield node | {"type": kind, "enum": values}

    def _only(self, schema: Any, depth: int) -> Json:
        """Return one part of an ``allOf``, with a reference at its top followed."""
        while isinstance(schema, dict) and "$ref" in schema and (depth := depth + 1) <= 16:
            rest = {key: value for key, value in schema.items() if key != "$ref"}
            schema = _merged(self._resolved(schema["$ref"]), rest)
        return schema if isinstance(schema, dict) else {}

    def _resolved(self, reference: str) -> Any:
        try:
            return resolved(reference, self._root)
        except LookupError as error:
            raise GrammarError(str(error)) from None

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


def _merged(one: Json, other: Json) -> Json:
    """Return a schema for the values that fit both."""
    both = one | other
    if "required" in one and "required" in other:
        both["required"] = [*one["required"], *other["required"]]
    if "type" in one and "type" in other:
        shared = _types(one) & _types(other)
        both["type"] = sorted(shared - {"integer"} if "number" in shared else shared)
    for key in (one.keys() & other.keys()) - _NOTES - {"required", "type"}:
        if one[key] != other[key]:
            raise GrammarError(f"{key} from two subschemas does not suit this model's calls")
    return both


def _types(schema: Json) -> set[str]:
    types = {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])
    return types | {"integer"} if "number" in types else types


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
