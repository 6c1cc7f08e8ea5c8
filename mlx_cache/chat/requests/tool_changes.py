"""Tools that come and go in the middle of a conversation."""

import json
from collections.abc import Iterable

from mlx_cache.chat.requests.fields import Json
from mlx_cache.chat.requests.parts import text_part, unmarked


class ToolChanges:
    """Tracks the tools on offer. Templates put the tools first, so changing that list would change
    the whole prompt. Each change is told to the model where it happens instead: the methods return
    the parts to show. ``deferred`` tools are declared, but are not offered until they are added."""

    def __init__(self, opening: list[Json], deferred: Iterable[Json] = ()) -> None:
        self._offered = {_name(tool): unmarked(tool) for tool in opening}
        self._shown = dict(self._offered)  # the definitions that the model has seen
        self._defined = {_name(tool): unmarked(tool) for tool in deferred} | self._offered
        self._has_changed = False

    def offered(self) -> list[Json] | None:
        """Return the tools that are on offer, or None if they are still the opening ones."""
        return list(self._offered.values()) if self._has_changed else None

    def is_deferred(self, name: str) -> bool:
        return name in self._defined and name not in self._shown

    def define(self, tool: Json) -> list[Json]:
        self._defined[_name(tool)] = unmarked(tool)
        return self.add(_name(tool))

    def add(self, name: str) -> list[Json]:
        if (tool := self._defined.get(name)) is None:
            return []
        is_known = self._shown.get(name) == tool
        self._offered[name] = self._shown[name] = tool
        self._has_changed = True
        if is_known:
            return [text_part(f"The tool {name} is now available.")]
        definition = json.dumps(tool["function"], ensure_ascii=False, sort_keys=True)
        return [text_part(f"The tool {name} is now available: {definition}")]

    def remove(self, name: str) -> list[Json]:
        self._offered.pop(name, None)
        self._has_changed = True
        return [text_part(f"The tool {name} is no longer available. Do not call it.")]

    def remove_all(self) -> list[Json]:
        self._offered, self._has_changed = {}, True
        return [text_part("None of the tools above is available any longer.")]


def _name(tool: Json) -> str:
    return str(tool["function"]["name"])
