"""Tokenizers of each kind give their tokens' true bytes."""

import numpy as np
import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from mlx_cache.chat.replies.grammars.vocabulary import Vocabulary
from mlx_cache.engine.grammar import Grammar, Matcher


@pytest.mark.parametrize("is_readable", [True, False])
def test_sentencepiece_adds_no_space_and_either_end_token_ends(is_readable, monkeypatch):
    def refuse(*arguments, **options):
        raise ValueError("Only fast tokenizers are supported")

    if not is_readable:
        monkeypatch.setattr("mlx_cache.chat.replies.grammars.vocabulary.from_tokenizer", refuse)
    pieces = ["<eos>", "<end>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁b"]
    ids = {piece: at for at, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(ids, [("▁", "b")], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps)
    core.add_special_tokens(pieces[:2])
    inner = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    vocabulary = Vocabulary(TokenizerWrapper(inner, eos_token_ids=[1]))
    matcher = Matcher(Grammar(vocabulary.tokenizer, 'start: "a bé"'))
    reply = [ids[piece] for piece in ("a", "▁b", "<0xC3>", "<0xA9>")]
    allowed = [np.flatnonzero(matcher.allowed(reply[:at], 300)).tolist() for at in range(5)]
    assert allowed == [*([token] for token in reply), [0, 1]]
