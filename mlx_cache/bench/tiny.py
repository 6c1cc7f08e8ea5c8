"""Tiny random-weight instances of mlx-lm's model classes, for runs that download nothing."""

import importlib
import json
from pathlib import Path
from typing import Any

from mlx_cache.models.loading.models import start_mlx

CONFIGS: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_name("tiny.json").read_text())
# A few layers of a popular model, with its real cache widths and a tiny hidden size.
_LIFE_SIZE = json.loads(Path(__file__).with_name("life_size.json").read_text())
CONFIGS |= {f"{arch}+life": entry["config"] for arch, entry in _LIFE_SIZE.items()}
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tiny_model(arch: str, **changes: Any) -> Any:
    """Build the architecture from its entry of ``CONFIGS``, with the same weights every time."""
    start_mlx()
    import mlx.core as mx

    module = importlib.import_module(f"mlx_lm.models.{arch.removesuffix('+life')}")
    mx.random.seed(0)
    config = CONFIGS[arch] | changes
    if "text_config" in config:
        config["text_config"] = config["text_config"] | changes
    model = module.Model(module.ModelArgs.from_dict(config))
    model.eval()
    mx.eval(model.parameters())
    return model


def tiny_tokenizer(template: str = CHATML) -> Any:
    """Return a transformers tokenizer with one token a character, in a vocabulary of 256."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = ["<unk>", "<|start|>", "<|end|>"]
    letters = ["\n", *map(chr, range(32, 127)), *map(chr, range(0x400, 0x500))]
    vocab = {piece: idx for idx, piece in enumerate([*special, *letters][:256])}
    core = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=template
    )
