"""The whole text of pinned prompts, of which the store's list has only the beginning."""

from typing import Any

import numpy as np

from mlx_cache.reuse.labels import label
from mlx_cache.store import PrefixStore
from mlx_cache.store.tiers.base import Origin, prompt_id
from mlx_cache.tokens import TOKEN_DTYPE


def whole_texts(store: PrefixStore, tokenizer: Any) -> dict[str, str]:
    """Return by id the text of each pin that has no salt, and that this tokenizer can read."""
    token_bytes = {prompt_id(chain.key): chain.tokens for chain in store.pinned_chains()}
    texts = {}
    for pin in store.pins():
        tokens = np.frombuffer(token_bytes.get(pin.id, b""), TOKEN_DTYPE)
        # Another model's tokenizer gives another beginning, and a salted pin has none.
        if pin.text and label("", tokenizer, tokens, Origin()).opening == pin.text:
            texts[pin.id] = tokenizer.decode(tokens[tokens >= 0].tolist())  # without pictures
    return texts
