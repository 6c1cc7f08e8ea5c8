"""All that is known of a model's way of talking. Rendering, parsing and grammars read it."""

import weakref
from dataclasses import dataclass
from typing import Any

from mlx_cache.chat.templates.template import ChatTemplate


@dataclass(frozen=True)
class Dialect:
    template: ChatTemplate  # with what it accepts, which it learns by trial


_known: weakref.WeakKeyDictionary[Any, tuple[str, Dialect]] = weakref.WeakKeyDictionary()


def dialect_of(tokenizer: Any) -> Dialect:
    """Return a tokenizer's dialect, which is made once, and again if its template is replaced.
    The caller must keep the tokenizer, since the dialect does not keep it alive."""
    source = str(getattr(tokenizer, "chat_template", None))
    if tokenizer not in _known or _known[tokenizer][0] != source:
        _known[tokenizer] = source, Dialect(ChatTemplate(weakref.proxy(tokenizer)))
    return _known[tokenizer][1]
