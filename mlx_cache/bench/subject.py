"""The model that a benchmark runs: a real one, or a tiny one that needs no download."""

import argparse
from typing import Any

from mlx_cache.bench.tiny import CONFIGS, tiny_model, tiny_tokenizer
from mlx_cache.bench.workloads import interleaved
from mlx_cache.loading.models import DTYPE_CHOICES, load_model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    parser.add_argument(
        "--tiny", choices=CONFIGS, metavar="ARCH", help="random weights, of: %(choices)s"
    )
    parser.add_argument("--dtype", choices=DTYPE_CHOICES, default="auto", help="as for generate")


def load_subject(args: argparse.Namespace) -> tuple[Any, Any]:
    if not args.tiny:
        return load_model(args.model, args.dtype)
    model = tiny_model(args.tiny)
    from mlx_lm.tokenizer_utils import TokenizerWrapper

    return model, TokenizerWrapper(tiny_tokenizer())


def tight_budget(model: Any, tokenizer: Any, scale: int) -> int:
    """Room for the live caches of two of the three interleaved conversations."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache

    cache = make_prompt_cache(model)
    tokens = tokenizer.apply_chat_template(next(interleaved(scale)).messages)
    model(mx.array(tokens)[None], cache=cache)  # never evaluated
    return 2 * sum(layer.nbytes for layer in cache)
