"""Rendering messages with a tokenizer's chat template, for a prompt or to learn what it does.

``settings`` are the keywords of ``apply_chat_template``, so they must never be a client's own."""

from collections.abc import Mapping
from typing import Any

from mlx_cache.errors import InputError, first_line

PROBE = "Xq7probe"  # a text that no template holds, so its place in a rendering can be found
# This text goes before a template that reads only lists of parts, and would drop plain text.
# Jinja drops the line break after a tag, which must not be the template's own.
_TEXT_AS_PARTS = (
    "{%- set as_parts = namespace(messages=[]) %}{%- for m in messages %}"
    "{%- set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}"
    "{%- set as_parts.messages = as_parts.messages + [dict(m, content=parts)] %}"
    "{%- endfor %}{%- set messages = as_parts.messages %}\n"
)
_taking_text: dict[str, str] = {}  # by the template as it was written


def render(tokenizer: Any, /, messages: list[Any], **settings: Any) -> str:
    return str(_apply(tokenizer, messages, settings, tokenize=False))


def tokenize(tokenizer: Any, /, messages: list[Any], **settings: Any) -> list[int]:
    """Render to tokens, which for a tokenizer with its own renderer may not be the text's."""
    found = _apply(tokenizer, messages, settings, tokenize=True)
    return list(found["input_ids"] if isinstance(found, Mapping) else found)  # transformers'


def probe(tokenizer: Any, /, messages: list[Any], **settings: Any) -> str:
    """Render a trial chat. Return "" if there is no template, or if it refuses."""
    try:
        return render(tokenizer, messages, **settings)
    except InputError:
        return ""


def source_of(tokenizer: Any) -> str | None:
    """Return the chat template in a form that takes plain text, or None if it is no Jinja text. A
    ``chat_template`` among the settings must be built on this."""
    if not isinstance(own := getattr(tokenizer, "chat_template", None), str):
        return None
    if own not in _taking_text:
        messages, forms = [{"role": "user", "content": PROBE}], (own, _TEXT_AS_PARTS + own)
        taking = (each for each in forms if PROBE in probe(tokenizer, messages, chat_template=each))
        _taking_text[own] = next(taking, own)
    return _taking_text[own]


def _apply(tokenizer: Any, messages: list[Any], settings: dict[str, Any], tokenize: bool) -> Any:
    source = None if "chat_template" in settings else source_of(tokenizer)
    if source and source != tokenizer.chat_template:
        settings = settings | {"chat_template": source}
    try:
        return tokenizer.apply_chat_template(messages, tokenize=tokenize, **settings)
    except Exception as error:  # a template raises whatever it likes
        cause = first_line(error)
        raise InputError(f"the model's chat template refuses the chat: {cause}") from error
