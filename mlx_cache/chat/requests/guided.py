"""The fields by which the clients of vLLM, llama.cpp and SGLang constrain a reply."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field

from mlx_cache.chat.errors import refusal
from mlx_cache.chat.requests.fields import Fields, Json
from mlx_cache.chat.requests.options import List
from mlx_cache.chat.requests.parts import encodable
from mlx_cache.chat.requests.turn import FormatKind, OutputFormat, Turn

_Choices = Annotated[List[str], Field(min_length=1)]
_KINDS: dict[str, FormatKind] = {
    **dict.fromkeys(("json", "json_object", "guided_json", "json_schema"), "json"),
    **dict.fromkeys(("regex", "guided_regex"), "regex"),
    **dict.fromkeys(("choice", "guided_choice"), "choice"),
    **dict.fromkeys(("grammar", "guided_grammar", "ebnf"), "grammar"),
}


class _StructuredOutputs(Fields):
    model_config = ConfigDict(extra="allow")  # so that an unknown field can be refused by name
    may_be_empty: ClassVar[tuple[str, ...]] = ("json_object",)

    given_json: str | Json | None = Field(default=None, alias="json")  # a method has that name
    json_object: bool | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False  # which is how every schema is read here


class GuidedFields(Fields):
    may_be_empty: ClassVar[tuple[str, ...]] = (
        *("grammar", "guided_grammar", "ebnf", "regex", "guided_regex"),
    )
    refused: ClassVar[tuple[str, ...]] = ("structural_tag", "grammar_lazy", "grammar_triggers")

    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    grammar: str | None = None
    json_schema: str | Json | None = None
    regex: str | None = None
    ebnf: str | None = None

    def with_format(self, turn: Turn) -> Turn:
        """Return the turn with the format that these fields ask for, if they ask for one."""
        nested = self.structured_outputs
        if unknown := [name for name, value in (nested.model_extra or {}).items() if value]:
            raise refusal(f"structured_outputs.{unknown[0]:.100}")
        formats = [turn.output_format] if turn.output_format else []
        for prefix, fields in (("", self), ("structured_outputs.", nested)):
            given = fields.model_dump(by_alias=True, exclude_none=True)
            formats += [_format(prefix + n, _KINDS[n], given[n]) for n in given if n in _KINDS]
        if len(formats) > 1:
            raise refusal(formats[1].param, f"and {formats[0].param} cannot both be obeyed")
        if not formats:
            return turn
        spacing = nested.whitespace_pattern or self.guided_whitespace_pattern
        spacing = "" if nested.disable_any_whitespace else encodable(spacing)
        return replace(turn, output_format=replace(formats[0], spacing=spacing))


def _format(param: str, kind: FormatKind, rule: Any) -> OutputFormat:
    if kind == "json" and isinstance(rule, str):
        try:
            rule = json.loads(rule)
        except (ValueError, RecursionError) as error:
            raise refusal(param, f"is not JSON: {error}") from None
        if not isinstance(rule, dict):
            raise refusal(param, "must be a schema, which is an object")
    return OutputFormat({"type": "object"} if rule is True else encodable(rule), param, kind)
