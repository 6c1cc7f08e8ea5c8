"""``mlx-cache serve``."""

import argparse
import logging
import os
import sys
import time
from typing import Any

from mlx_cache.cli import flags
from mlx_cache.errors import InputError
from mlx_cache.inputs.sizes import parse_size
from mlx_cache.inputs.textfile import read_text
from mlx_cache.loading.models import start_mlx
from mlx_cache.tiers.disk import limit_warning

_PAUSE_S = 10


def run_serve(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    flags.add_cache(parser)
    add = parser.add_argument
    add("--no-disk", action="store_true", help="write nothing to the cache folder")
    add("--system-prompt-file", metavar="FILE", help="warm and pin this system prompt at the start")
    add("--prefill-ahead", action="store_true", help="when idle, prefill what the next turn needs")
    add("--record", metavar="FILE", help="add each chat request to a file for bench --trace")
    add(
        "--admin-key",
        metavar="KEY",
        default=os.environ.get("MLX_CACHE_ADMIN_KEY") or None,
        help="for the /cache routes, which need one off loopback (default: MLX_CACHE_ADMIN_KEY)",
    )
    start_mlx()
    from mlx_cache.mlx_lm_compat.server import run_server_main

    if {"-h", "--help"} & set(argv):
        run_server_main(parser, ["--help"], print)  # one usage, with mlx-lm's flags after ours
    # Apart from mlx-lm's flags, so that ours make none of their abbreviations ambiguous.
    parser.allow_abbrev = False
    ours, others = parser.parse_known_args(argv)

    def run(host: str, port: int, provider: Any) -> None:
        vars(provider.cli_args).update(vars(ours))
        _serve(provider.cli_args, any(word.startswith("--max") for word in others))

    run_server_main(type(parser)(prog=parser.prog), others, run)


def _serve(args: Any, has_token_limit: bool) -> None:
    from mlx_cache.serving.handler import Settings
    from mlx_cache.serving.recording import Recording
    from mlx_cache.serving.server import serve

    if args.no_disk and args.disk_limit is not None:
        raise InputError("--no-disk cannot be combined with --disk-limit")
    if args.admin_key is not None and not args.admin_key.strip():
        raise InputError("--admin-key is empty")
    options = flags.cache_options(args) | ({"cache_dir": None} if args.no_disk else {})
    if options["memory_limit"] is None:
        options["memory_limit"] = args.prompt_cache_bytes
    system_prompt = None if args.system_prompt_file is None else read_text(args.system_prompt_file)
    if system_prompt is not None and not system_prompt.strip():
        raise InputError(f"{args.system_prompt_file} is empty")
    settings = Settings(
        args.admin_key,
        None if args.record is None else Recording(args.record),
        args.prefill_ahead,
        args.max_tokens if has_token_limit else Settings.max_tokens,
    )
    if args.disk_limit is not None:
        _warn_of_removal(args.cache_dir, parse_size(args.disk_limit))
    serve(args, settings, system_prompt, options)


def _warn_of_removal(cache_dir: str, limit_nbytes: int) -> None:
    """Opening the folder logs this too, but at a level that may be hidden, and with no pause."""
    is_watched = sys.stderr.isatty()
    is_logged = logging.getLogger("mlx_cache").isEnabledFor(logging.WARNING)
    if (is_watched or not is_logged) and (warning := limit_warning(cache_dir, limit_nbytes)):
        print(f"mlx-cache: {warning}", file=sys.stderr)
        if is_watched:
            print(f"To keep them, press Ctrl-C within {_PAUSE_S} seconds.", file=sys.stderr)
            time.sleep(_PAUSE_S)
