"""Rendering messages with a tokenizer's chat template, for a prompt or to learn what it does.

``settings`` are the keywords of ``apply_chat_template``, so they must never be a client's own."""

from collections.abc import Mapping
from typing import Any

from mlx_cache.errors import InputError, first_line

PROBE = "Xq7probe"  # a text that no template holds, so its place in a rendering can be found
# This text goes before a template that reads only lists of parts, and would drop plain text.
_TEXT_AS_PARTS = (
    "{%- set as_parts = namespace(messages=[]) %}{%- for m in messages %}"
    "{%- set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}"
    "{%- set as_parts.messages = as_parts.messages + [dict(m, content=parts)] %}"
    "{%- endfor %}{%- set messages = as_parts.messages %}"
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


def _in_place_of_template(tokenizer: Any) -> dict[str, str]:
    """Return the setting that makes the chat template take plain text, if it needs one."""
    if not isinstance(own := getattr(tokenizer, "chat_template", None), str):
        return {}
    if own not in _taking_text:
        messages, forms = [{"role": "user", "content": PROBE}], (own, _TEXT_AS_PARTS + own)
        taking = (each for each in forms if PROBE in probe(tokenizer, messages, chat_template=each))
        _taking_text[own] = next(taking, own)
    return {} if _taking_text[own] == own else {"chat_template": _taking_text[own]}


def _apply(tokenizer: Any, messages: list[Any], settings: dict[str, Any], tokenize: bool) -> Any:
    if "chat_template" not in settings:
        settings = settings | _in_place_of_template(tokenizer)
    try:
        return tokenizer.apply_chat_template(messages, tokenize=tokenize, **settings)
    except Exception as error:  # a template raises whatever it likes
        cause = first_line(error)
        raise InputError(f"the model's chat template refuses the chat: {cause}") from error
