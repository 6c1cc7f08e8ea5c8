"""The grammar of an answer that is not JSON: one of some choices, a pattern, or a client's own."""

import json
import re
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from mlx_cache.chat.replies.grammars.rules import quoted
from mlx_cache.chat.requests.turn import FormatKind
from mlx_cache.engine.grammar import GrammarError

_MAX_CHARACTERS = 200_000
_MAX_PARTS = 1_000  # llguidance recurses along rules and groups, and can overflow its stack
# A literal that is never closed matches too, or each quote in it would start another search.
_LITERAL_OR_COMMENT = re.compile(r'"(\\.|[^"\\\n])*"?|(//|#).*|/(\\.|[^/\\])+/?')
# These would bring in a schema that has not been checked, or need more of us than a mask.
_UNSUPPORTED = re.compile(r"%(json|lark)|@\w+|\b(stop|suffix|max_tokens|temperature)(?=\s*=)")


def as_lark(kind: FormatKind, rule: Any) -> str:
    """Return a whole grammar for the rule, in llguidance's dialect of Lark."""
    if (size := len(json.dumps(rule, ensure_ascii=False))) > _MAX_CHARACTERS:
        raise GrammarError(f"it has {size:,} characters, and the most is {_MAX_CHARACTERS:,}")
    if kind == "choice":
        return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, rule))}"
    if kind == "regex":
        return f"start: /{regex_to_lark(rule, 'd')}/"
    _require_few_parts(rule.count("::="))  # converting takes time by the square of the rules
    try:
        lark = any_to_lark(rule)
    except Exception as error:  # llguidance raises no narrower class
        raise GrammarError(f"it is neither GBNF nor Lark: {error!s:.200}") from None
    syntax = _LITERAL_OR_COMMENT.sub("", lark)
    if found := _UNSUPPORTED.search(syntax):
        raise GrammarError(f"{found[0]:.100} is not supported")
    _require_few_parts(sum(map(syntax.count, ":([")))
    return lark


def _require_few_parts(count: int) -> None:
    if count > _MAX_PARTS:
        raise GrammarError(f"it has {count:,} rules and groups, and the most is {_MAX_PARTS:,}")
