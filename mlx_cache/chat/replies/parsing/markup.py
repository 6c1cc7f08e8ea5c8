"""Reading a format's markup, and the names in it."""

import functools
import re
from collections.abc import Iterable

from mlx_cache.chat.replies.parsing.source import Reading, Source

MAX_NAME_CHARACTERS = 256
_AFTER_NAME = r"\s<>{}\[\]()\"'"


def read_markup(
    source: Source, markup: str, slots: dict[str, str] | None = None, *, may_end: bool = False
) -> Reading[bool]:
    """Read the markup with any white space before and in it, or else read nothing. What stands in
    its slots goes into ``slots``. If it ``may_end``, the reply may end between two of its parts."""
    mark, found = source.mark(), {}
    for part in _parts(markup):
        yield from source.space()
        while part[0] == "<" and (yield from source.take("\\n")):  # a line break, spelled out
            yield from source.space()
        if part == '"':  # around a name, so it may be another quote or none
            yield from source.take('"', "'")
            continue
        reading = (
            source.span(r"[\w-]", MAX_NAME_CHARACTERS) if part[0] == "$" else source.take(part)
        )
        found[part] = yield from reading
        if not found[part] and not (may_end and not (yield from source.peek())):
            source.rewind(mark)
            return False
    if slots is not None:
        slots |= found
    return True


def read_name(source: Source, offered: Iterable[str] = (), follower: str = "") -> Reading[str]:
    """Read a tool's name, which ``follower`` also ends. An offered name may hold any character."""
    ends = _AFTER_NAME + re.escape(follower)
    odd = [name for name in offered if re.search(f"[{ends}]", name)]
    if name := (yield from source.take_name(odd, f"[{ends}]")):
        return name
    yield from source.space()
    return (yield from source.span(f"[^{ends}]", MAX_NAME_CHARACTERS))


@functools.cache
def _parts(markup: str) -> list[str]:
    return re.findall(r'\$[a-z]+|<[^\s<>"$]+>?|\w+|\S', markup)
