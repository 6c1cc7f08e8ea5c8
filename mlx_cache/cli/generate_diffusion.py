"""``mlx-cache generate`` on LLaDA and Dream, which fill in masks and keep no prompt cache."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from rich.console import Console

from mlx_cache.cli import prompt_forms
from mlx_cache.cli.flags import flag
from mlx_cache.cli.output import print_json
from mlx_cache.diffusion import FeatureCache, generate, load
from mlx_cache.diffusion.checkpoints import is_diffusion_model
from mlx_cache.errors import InputError
from mlx_cache.models.loading.models import hide_unwatched_progress, set_dtype

# Each is the argument of that name: of `generate`, and of `FeatureCache`.
_SAMPLER_FLAGS = {
    "block_length": (int, "tokens in a block (default: 32)"),
    "tokens_per_step": (int, "predictions committed in each step (default: 1)"),
    "threshold": (float, "also commit every prediction that is more probable than this"),
    "cfg_scale": (float, "strength of classifier-free guidance (default: 0)"),
}
_CACHE_FLAGS = {
    "prompt_interval": (int, "steps between refreshes of the prompt (default: 100)"),
    "gen_interval": (int, "steps between refreshes of the response (default: 7)"),
    "cfg_interval": (int, "steps between refreshes of the guidance (default: 1)"),
    "transfer_ratio": (float, "share of the response recomputed in between (default: 0.25)"),
}
_AUTOREGRESSIVE_FLAGS = (
    *("adapter_path", "quantize_activations", "draft_model", "compiled"),
    *("kv_budget", "kv_bits", "max_kv_size"),
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("diffusion models (LLaDA, Dream)").add_argument
    add(
        "--feature-cache",
        action="store_true",
        help="reuse features across steps (lossy); an interval or ratio turns it on too",
    )
    for name, (kind, summary) in (_CACHE_FLAGS | _SAMPLER_FLAGS).items():
        add(flag(name), type=kind, metavar="N" if kind is int else "X", help=summary)


def is_for(args: argparse.Namespace) -> bool:
    """Tell whether the model is LLaDA or Dream. Any other would ignore these flags, so they
    raise."""
    hide_unwatched_progress()
    given = _given(args, ["feature_cache", *_CACHE_FLAGS, *_SAMPLER_FLAGS])
    if args.model and is_diffusion_model(args.model, must_exist=bool(given)):
        return True
    for name in given:
        raise InputError(f"{flag(name)} is for LLaDA and Dream, and the model is neither")
    return False


def run(args: argparse.Namespace, make_sampler: Callable[[Any], Any]) -> None:
    """Generate, and print the reply. ``make_sampler`` takes the tokenizer."""
    for name in _given(args, _AUTOREGRESSIVE_FLAGS):
        raise InputError(f"{flag(name)} does not apply to a diffusion model")
    settings = _given(args, _CACHE_FLAGS)
    cache = FeatureCache(**settings) if settings or args.feature_cache else None
    tokenize = prompt_forms.read_prompt(args, open_ended=False)
    model, tokenizer = load(args.model)
    set_dtype(model.network, args.dtype)
    prompt, sampler = tokenize(tokenizer), make_sampler(tokenizer)

    started = time.perf_counter()
    with Console(stderr=True, quiet=not sys.stderr.isatty()).status("Denoising"):
        [response] = generate(
            model,
            [prompt],
            max_tokens=args.max_tokens,
            cache=cache,
            sampler=sampler,
            stop_tokens=tokenizer.eos_token_ids,
            **_given(args, _SAMPLER_FLAGS),
        )
    seconds = time.perf_counter() - started
    text = tokenizer.decode(response)
    share = cache.rows_computed / cache.rows_total if cache else 1.0
    if args.json:
        counts = {"prompt_tokens": len(prompt), "generation_tokens": len(response)}
        print_json({"text": text, **counts, "recomputed_share": share, "time_s": seconds})
        return
    print(text, flush=True)
    if args.verbose:
        print(
            f"mlx-cache: {len(response):,} tokens in {seconds:.2f} s; "
            f"recomputed {share:.0%} of rows",
            file=sys.stderr,
        )


def _given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in names}
    return {name: v for name, v in values.items() if v is not None and v is not False}
