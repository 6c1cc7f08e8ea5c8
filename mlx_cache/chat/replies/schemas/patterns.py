"""Searching with a client's regular expressions, within bounds on memory and time."""

import time
from collections.abc import Iterable

import regex  # type: ignore[import-untyped]

MAX_SIZE = 100_000  # of the patterns of one request together, with their repeats written out
_TIME_LIMIT_S = 0.25  # for all the searches of one check
_PIECES = regex.compile(r"\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*+\]?|\{0*(\d+),?\d*\}|.", regex.S)
# These change how the rest is read, and JSON Schema has none of them.
_OTHER_SYNTAX = regex.compile(r"\(\?(?:#|[a-zA-Z01-]*[xV])")


def require_small(patterns: Iterable[str]) -> None:
    """Raise a ``ValueError`` if compiling would take much memory, since it writes out each
    counted repeat: ``((a{1000}){1000}){1000}`` has a billion parts."""
    total = 0
    for pattern in patterns:
        if _OTHER_SYNTAX.search(pattern):
            raise ValueError(f"the pattern {pattern!r:.100} has a comment or a flag")
        total += len(pattern) if len(pattern) > MAX_SIZE else _written_out_size(pattern)
        if total > MAX_SIZE:
            raise ValueError(f"its patterns have over {MAX_SIZE:,} parts, with repeats written out")


class Searcher:
    """Makes the searches of one check. It raises ``TimeoutError`` once they have taken too long."""

    def __init__(self) -> None:
        self._seconds_left = _TIME_LIMIT_S

    def finds(self, pattern: str, text: str) -> bool:
        if self._seconds_left <= 0:
            raise TimeoutError
        started = time.thread_time()
        require_small([pattern])
        found = regex.search(pattern, text, timeout=self._seconds_left)
        self._seconds_left -= time.thread_time() - started
        return found is not None


def _written_out_size(pattern: str) -> int:
    sizes, last = [0], 0  # of each open group, and of what a repeat would apply to
    for piece in _PIECES.finditer(pattern):
        if piece[0] == "(":
            sizes.append(0)
        elif piece[1]:
            sizes[-1] += (added := last * min(int(piece[1][:9]), MAX_SIZE))
            last += added
        else:
            last = 1 + (sizes.pop() if piece[0] == ")" and len(sizes) > 1 else 0)
            sizes[-1] += last
        if sizes[-1] > MAX_SIZE:
            break
    return sum(sizes)
