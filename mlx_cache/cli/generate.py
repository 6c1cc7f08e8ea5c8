"""``mlx-cache generate``."""

import argparse
import sys
import time
from dataclasses import asdict
from typing import Any

import mlx.core as mx

from mlx_cache.api.generation import responses
from mlx_cache.cli import flags, generate_diffusion
from mlx_cache.cli.output import describe, prefill_bar, print_json
from mlx_cache.decode import ImportanceCompressor
from mlx_cache.models.options import Options


def run_generate(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "--no-drafts", action="store_true", help="draft nothing from the prompt or a stored reply"
    )
    parser.add_argument("--compiled", action="store_true", help="decode with a compiled step")
    parser.add_argument(
        "--kv-budget", type=int, metavar="TOKENS", help="compress attention to this many (lossy)"
    )
    generate_diffusion.add_flags(parser)
    default_prompt = parser.get_default("prompt")
    parser.set_defaults(prompt=None)
    args = parser.parse_args(argv)
    if args.prompt is None and args.messages is None:
        args.prompt = default_prompt

    if args.seed is not None:
        mx.random.seed(args.seed)  # before loading, which draws numbers too, as in mlx-lm
    flags.cache_options(args)  # a slip in these is reported before the Hub is asked
    if generate_diffusion.is_for(args):
        with flags.naming_refusals():
            generate_diffusion.run(args, lambda tokenizer: _sampler(args, tokenizer))
        return

    options = flags.state_options(args) | {"compiled": args.compiled, "max_tokens": args.max_tokens}
    options["drafts"] = not args.no_drafts
    if args.kv_budget is not None:
        options["compressor"] = ImportanceCompressor(budget=args.kv_budget)
    Options.split(options | {"draft_model": args.draft_model})  # a conflict needs no model to show
    model, tokenizer, tokens = flags.load_with_prompt(args)
    with flags.open_cache(args, model, tokenizer) as (manager, tracked), prefill_bar() as on_step:
        text, ttft_s = "", 0.0
        options["sampler"] = _sampler(args, tokenizer)
        options |= flags.draft_options(args, model, tokenizer)
        flags.require_usable_sampler(options["sampler"], tracked)
        options["prompt_progress_callback"] = on_step
        started = time.perf_counter()
        for response in responses(manager, tracked, tokenizer, tokens, options):
            ttft_s = ttft_s or time.perf_counter() - started
            text += response.text
            if not args.json:
                print(response.text, end="", flush=True)
    assert response.reuse is not None
    if args.json:
        print_json({"text": text, **asdict(response.reuse), "ttft_s": ttft_s})
        return
    print(flush=True)
    if args.verbose:
        print(
            f"mlx-cache: first token in {ttft_s:.2f} s; {describe(response.reuse)}", file=sys.stderr
        )


def _sampler(args: argparse.Namespace, tokenizer: Any) -> Any:
    for token in args.extra_eos_token:
        tokenizer.add_eos_token(token)
    return flags.sampler(args, tokenizer)
