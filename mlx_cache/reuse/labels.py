"""The words by which a stored prompt is shown to people."""

from typing import Any

from mlx_cache.store.tiers.base import LABEL_TOKENS, Label, Origin
from mlx_cache.tokens import Tokens


def label(model_name: str, tokenizer: Any, tokens: Tokens, origin: Origin) -> Label:
    """Return what ``mlx-cache ls`` shows of a prompt: its end, where prompts differ, and its
    beginning."""
    preview = _as_line(tokenizer, tokens[-LABEL_TOKENS:])[-200:]
    opening = _as_line(tokenizer, tokens[:LABEL_TOKENS])[:200]
    return Label(label_name(model_name), preview, opening, origin, len(tokens))


def label_name(model_name: str) -> str:
    return model_name.encode(errors="replace").decode()[:200]


def _as_line(tokenizer: Any, tokens: Tokens) -> str:
    ids = [token for token in tokens.tolist() if token >= 0]
    try:
        text = str(tokenizer.decode(ids))
    except Exception:  # no tokenizer, or tokens that are not its own
        text = " ".join(map(str, ids))
    return " ".join(text.encode(errors="replace").decode().split())
