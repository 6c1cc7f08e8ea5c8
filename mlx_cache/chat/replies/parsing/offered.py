"""The tools that a reply may call, and which calls of them are let through."""

import json
from collections.abc import Mapping
from typing import Any

from mlx_cache.chat.replies.parsing.argument_types import Parameters
from mlx_cache.chat.replies.schemas.fitting import fits
from mlx_cache.chat.requests.chat import function_of
from mlx_cache.chat.requests.turn import Turn

# By a strict tool's name, the ways to begin its call after which a grammar holds the arguments.
Enforced = Mapping[str, tuple[str, ...]]


def schemas_of(turn: Turn) -> dict[str, Any]:
    """Return the schema of each tool's arguments, by the tool's name."""
    functions = map(function_of, turn.chat.callable_tools if turn.chat else [])
    return {f["name"]: f.get("parameters") for f in functions if isinstance(f.get("name"), str)}


class OfferedTools:
    def __init__(self, turn: Turn, enforced: Enforced) -> None:
        self.schemas = schemas_of(turn)
        self.parameters = {name: Parameters(schema) for name, schema in self.schemas.items()}
        self._choice, self._enforced = turn.tool_choice, enforced
        self._is_typed = turn.output_format is not None

    def may_stream(self, name: str, written: str) -> bool:
        """Tell whether the client may hear of a call that begins so, before it has been checked."""
        if not self._is_chosen(name) or self._may_be_answer(written):
            return False
        is_strict = name in self._choice.strict_names
        return not is_strict or written.startswith(self._enforced.get(name, ()))

    def accepts(self, name: str, arguments: str, written: str) -> bool:
        if not self._is_chosen(name):
            return False
        if name not in self._choice.strict_names and not self._may_be_answer(written):
            return True
        try:
            value = json.loads(arguments, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError):
            return False
        schema = self.schemas.get(name) or True
        return isinstance(value, dict) and fits(value, schema, schema)

    def _is_chosen(self, name: str) -> bool:
        return self._choice.names is None or name in self._choice.names

    def _may_be_answer(self, written: str) -> bool:
        """Llama 3's calls are bare JSON, as a typed answer is."""
        return self._is_typed and not self._choice.is_required and written.lstrip()[:1] == "{"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found
