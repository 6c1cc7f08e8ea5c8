"""The model that a benchmark runs: a real one, or a tiny one that needs no download."""

import argparse
import re
import sys
from collections.abc import Callable
from typing import Any

from mlx_cache.bench.tiny import CONFIGS, tiny_model, tiny_tokenizer
from mlx_cache.errors import InputError, first_line
from mlx_cache.models.loading.models import DTYPE_CHOICES, load_model, start_mlx
from mlx_cache.textfile import read_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MARKUP = re.compile(r"<\|[\w./]+\|?>|<\w+\|>|</?[a-z_]{4,}>|\[/?[A-Z_]{4,}\]")


def at_least(bound: int) -> Callable[[str], int]:
    """Return an argparse type for a count of at least ``bound``."""

    def count(text: str) -> int:
        if int(text) < bound:
            raise argparse.ArgumentTypeError(f"must be at least {bound}")
        return int(text)

    return count


positive = at_least(1)


def add_model_arguments(
    parser: argparse.ArgumentParser, default: str = DEFAULT_MODEL, *, with_tiny: bool = True
) -> None:
    parser.add_argument("--model", default=default, help="default: %(default)s")
    if with_tiny:
        about = "random weights, of: %(choices)s"
        parser.add_argument("--tiny", choices=CONFIGS, metavar="ARCH", help=about)
    parser.add_argument("--dtype", choices=DTYPE_CHOICES, default="auto", help="as for generate")


def add_template_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--chat-template", metavar="FILE", help="a Jinja template in place of the model's")
    add("--tokenizer", metavar="NAME", help="with --tiny: a real tokenizer, for real lengths")


def load_subject(args: argparse.Namespace) -> tuple[Any, Any]:
    name = getattr(args, "tokenizer", None)
    if name and not args.tiny:
        raise InputError("--tokenizer needs --tiny, since a real model has its own")
    path = getattr(args, "chat_template", None)
    template = read_text(path) if path else None
    if not args.tiny:
        config = {"chat_template": template} if template else {}
        return load_model(args.model, args.dtype, tokenizer_config=config)
    start_mlx()
    from mlx_lm.tokenizer_utils import TokenizerWrapper

    tokenizer = _real_tokenizer(name) if name else tiny_tokenizer()
    if template:  # its own tokenizer would have each of these as one token
        tokenizer.chat_template = template
        tokenizer.add_tokens(sorted(set(_MARKUP.findall(template))), special_tokens=True)
        tokenizer.bos_token = tokenizer.bos_token or tokenizer.eos_token
    return tiny_model(args.tiny, vocab_size=len(tokenizer)), TokenizerWrapper(tokenizer)


def on_our_blas(module: str) -> list[str]:
    """Return a command that runs a module's ``main`` on the BLAS that our own commands have."""
    start = "from mlx_cache.models.loading.models import start_mlx; start_mlx()"
    return [sys.executable, "-c", f"{start}; from {module} import main; main()"]


def cache_nbytes(model: Any, num_tokens: int) -> int:
    """Return the bytes of the state after that many tokens, with no spare rows."""
    from mlx_cache.models.probe import probe
    from mlx_cache.store.backends.mlx import MLXBackend
    from mlx_cache.store.backends.tensors import total_nbytes

    layout = probe(model, None, MLXBackend())
    return num_tokens * total_nbytes(layout.rows or {}) + layout.checkpoint_nbytes


def _real_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except Exception as error:  # the hub and transformers each raise their own kinds
        cause = first_line(error)
        raise InputError(f"cannot load the tokenizer {name!r}: {cause}") from error
