"""The models that overlapping requests run on, and chats of a given length for them."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import generate
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlx_cache.bench.serve.servers import Answer
from mlx_cache.bench.subject import load_subject
from mlx_cache.bench.tiny import CHATML, CONFIGS
from mlx_cache.bench.workloads import Messages, prose


@dataclass(frozen=True)
class LayoutModel:
    name: str
    model: Any
    tokenizer: Any
    folder: Path  # for the saved model and the servers' own files
    shrink: int

    @property
    def saved(self) -> Path:
        return self.folder / "model"

    def chat(self, num_tokens: int, seed: int) -> Messages:
        """Return a system prompt and a question, of that length together, before ``--shrink``."""
        system = {"role": "system", "content": ""}
        messages = [system, {"role": "user", "content": "Why?"}]
        room = max(num_tokens // self.shrink - len(self.tokens(messages)), 8)
        document = self.tokenizer.encode(prose(room // 4, seed), add_special_tokens=False)
        system["content"] = self.tokenizer.decode(document[:room]).strip()
        return messages

    def reply_tokens(self, num_tokens: int) -> int:
        """Divide a reply's length by ``--shrink``, but leave enough tokens to time."""
        return max(num_tokens // self.shrink, min(num_tokens, 24))

    def tokens(self, messages: Messages) -> list[int]:
        return list(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True))

    def cold_text(self, answer: Answer) -> str:
        """Return what stock mlx-lm replies to that answer's request, alone and with no cache. Its
        steps are narrow, since wide ones would take many GB at a long context."""
        options = {"max_tokens": answer.max_tokens, "prefill_step_size": 256}
        return str(generate(self.model, self.tokenizer, self.tokens(answer.messages), **options))


def layouts(args: argparse.Namespace, folder: Path) -> Iterator[LayoutModel]:
    life_size = [name for name in CONFIGS if name.endswith("+life")]
    for idx, tiny in enumerate(life_size if args.all_layouts else [args.tiny]):
        subject = argparse.Namespace(**vars(args) | {"tiny": tiny})
        if tiny and not args.tokenizer:
            subject.tokenizer = _save_byte_tokenizer(folder / "tokenizer")
        model, tokenizer = load_subject(subject)
        if tiny:
            _make_talkative(model, tokenizer)
        layout = LayoutModel(tiny or args.model, model, tokenizer, folder / str(idx), args.shrink)
        _save_model(model, tokenizer, layout.saved)
        yield layout


def _save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """Save a copy for every server to load, so that all run in the same dtype."""
    tokenizer.save_pretrained(folder)
    model.save_weights(str(folder / "model.safetensors"))
    config = {name: value for name, value in asdict(model.args).items() if value is not None}
    for module in model.modules():
        if hasattr(module, "bits"):
            config["quantization"] = {"bits": module.bits, "group_size": module.group_size}
    (folder / "config.json").write_text(json.dumps(config))


def _save_byte_tokenizer(folder: Path) -> str:
    """Save a tokenizer of bytes as BPE, the form that transformers forces on Qwen3.5."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: idx for idx, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=CHATML
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def _make_talkative(model: Any, tokenizer: Any) -> None:
    """Change random weights so that a reply depends on its prompt and never ends early.

    Every token but letters and digits gets a logit of zero, which the best of those beats. So
    no end token is chosen, nor anything that a server might strip or hold back. Attention gets
    more weight, since a model with tied embeddings would otherwise only repeat its last token.
    """
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer.get_vocab()))])
    unwanted = mx.array([token for token, text in enumerate(pieces) if not text.strip().isalnum()])
    for name, module in model.named_modules():
        if name.endswith(("embed_tokens", "lm_head")):
            module.weight[unwanted] = 0
        elif name.endswith(("q_proj", "o_proj")):
            module.weight *= 8
    mx.eval(model.parameters())
