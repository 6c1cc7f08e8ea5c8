"""Writing a grammar in llguidance's dialect of Lark.

Its lexer takes the longest match and never goes back, so of two terminals that begin alike, the
shorter can become unreachable. Fixed text is therefore written one character to a terminal."""

import json
from collections.abc import Iterable

from mlx_cache.chat.replies.grammars.vocabulary import Vocabulary
from mlx_cache.chat.requests.chat import Json

ANY_TEXT = "/(?s:.*)/"
# llguidance sees at once that nothing lies outside this. For ANY_TEXT it must search, and can fail.
ANY_BYTES = r"(~/[^\s\S]/)"
EMPTY = '""'


class Rules:
    """Collects the rules of one grammar. Each method returns an expression, for use in further
    rules."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._lines: list[str] = []
        self._nested: list[Json] = []
        self._names: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> str:
        """Return all the rules, in the form that llguidance compiles."""
        own = {"lark_grammar": "\n".join([f"start: {start}", *self._lines])}
        return json.dumps({"grammars": [own, *self._nested]})

    def nested(self, lark: str) -> str:
        """Match a whole grammar, whose names and options are apart from those of these rules."""
        self._nested.append({"name": f"g{len(self._nested)}", "lark_grammar": lark})
        return self.rule(f"@{self._nested[-1]['name']}")

    def reserve(self) -> str:
        """Return a name for a rule that refers to itself. ``define`` must follow."""
        self._lines.append("")
        return f"r{len(self._lines)}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self._lines.append(f"{name}{options}: {body.strip() or EMPTY}")
        return name

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            self._names[body, options] = self.define(self.reserve(), body, options)
        return self._names[body, options]

    def either(self, choices: Iterable[str]) -> str:
        return self.rule(" | ".join(choice.strip() or EMPTY for choice in choices))

    def optional(self, body: str) -> str:
        return self.either([body, EMPTY])

    def json(self, schema: Json) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def markup(self, text: str) -> str:
        """Match text of the template's, in which special tokens stand for themselves."""
        pieces, special = self.vocabulary.split(text), self.vocabulary.special
        parts = (f"<[{special[p]}]>" if at % 2 else plain(p) for at, p in enumerate(pieces))
        return self.rule(" ".join(parts)) if text else ""

    def terminal(self, pattern: str) -> str:
        if (pattern, "terminal") not in self._names:
            self._names[pattern, "terminal"] = self.define(self.reserve().upper(), pattern)
        return self._names[pattern, "terminal"]

    def until(self, pattern: str, end: str) -> str:
        """Allow text that matches the pattern and does not hold ``end``, and then that markup."""
        before, *rest = self.vocabulary.split(end)
        text = self.terminal(f"({pattern} & {without([end])}) {quoted(before)}")
        return f"{text} {self.markup(''.join(rest))}" if rest else self.rule(text, "[lazy]")

    def special_except(self, markers: Iterable[str]) -> str | None:
        """Allow any special token that neither ends the reply nor is in one of the markers."""
        vocabulary = self.vocabulary
        taken = {piece for marker in markers for piece in vocabulary.split(marker)}
        tokens = {token for text, token in vocabulary.special.items() if text not in taken}
        tokens -= set(vocabulary.end_tokens)
        firsts = sorted(token for token in tokens if token - 1 not in tokens)
        lasts = sorted(token for token in tokens if token + 1 not in tokens)
        ranges = ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
        return f"<[{ranges}]>" if ranges else None


def quoted(text: str) -> str:
    """Return the text as one terminal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def plain(text: str) -> str:
    """Match text of the client's, which is never a special token."""
    return " ".join(map(quoted, text))


def without(markers: Iterable[str]) -> str:
    """Return a pattern for any text that holds none of them."""
    choices = " | ".join(map(quoted, markers))
    return not_starting(f"{ANY_BYTES} ({choices})") if choices else ANY_TEXT


def not_starting(pattern: str) -> str:
    """Return a pattern for any text of which no beginning matches that one."""
    return f"({ANY_TEXT} & ~({pattern} {ANY_BYTES}))"
