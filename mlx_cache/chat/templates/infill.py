"""Prompts that ask a code model to fill in the text between a prefix and a suffix."""

import re
from typing import Any

from mlx_cache.chat.errors import refusal
from mlx_cache.chat.requests.parts import defused
from mlx_cache.engine.jobs import Prompt
from mlx_cache.tokens import as_tokens, encode_prompt, shared_length

_LAYOUTS = (
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",  # Qwen, CodeGemma
    "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",  # StarCoder, Granite
    "<fim-prefix>{prefix}<fim-suffix>{suffix}<fim-middle>",  # SantaCoder
    "<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>",  # GLM
    # DeepSeek
    "<\uff5cfim▁begin\uff5c>{prefix}<\uff5cfim▁hole\uff5c>{suffix}<\uff5cfim▁end\uff5c>",
    "▁<PRE>{prefix}▁<SUF>{suffix}▁<MID>",  # Code Llama
    "[SUFFIX]{suffix}[PREFIX]{prefix}",  # Codestral
)
# An instruct model's own end token may be only that of a chat's turn.
_END_TOKENS = (
    *("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    *("<fim_pad>", "<file_sep>", "▁<EOT>"),
)


class Infill:
    """One model's way to fill in the middle. It refuses a model that has none."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, added = tokenizer, tokenizer.get_added_vocab()
        for layout in _LAYOUTS:
            markers = list(filter(None, re.split(r"\{\w+}", layout)))
            if all(marker in added for marker in markers):
                break
        else:
            raise refusal("suffix", "needs a model with tokens for filling in the middle")
        ends = [each for each in (*markers, *_END_TOKENS) if each in added]
        self.end_tokens = frozenset(added[each] for each in ends)
        self._layout, self._markers = layout, re.compile("|".join(map(re.escape, ends)))

    def prompt(self, prefix: str, suffix: str) -> Prompt:
        """Return the prompt, with a mark before the line that is being typed."""
        prefix, suffix = defused([prefix, suffix], self._markers)
        tokens = encode_prompt(self._layout.format(prefix=prefix, suffix=suffix), self._tokenizer)
        opening = self._layout.partition("{prefix}")[0].format(suffix=suffix)
        settled = encode_prompt(opening + prefix.rpartition("\n")[0].rstrip(), self._tokenizer)
        return Prompt(as_tokens(tokens), (shared_length(settled[:-1], tokens),))
