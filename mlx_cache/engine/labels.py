"""What ``mlx-cache ls`` shows of a prompt."""

from typing import Any

from mlx_cache.engine.tokens import Tokens
from mlx_cache.tiers.base import Label

_PREVIEW_TOKENS = 40


def label(model_name: str, tokenizer: Any, tokens: Tokens) -> Label:
    """The prompt's end, since that is where prompts differ."""
    tail = [token for token in tokens[-_PREVIEW_TOKENS:].tolist() if token >= 0]
    try:
        text = tokenizer.decode(tail)
    except Exception:  # no tokenizer, or tokens that are not its own
        text = " ".join(map(str, tail[-12:]))
    name, preview = (t.encode(errors="replace").decode() for t in (model_name, str(text)))
    return Label(name[:200], " ".join(preview.split())[-200:])
