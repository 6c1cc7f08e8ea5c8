"""``mlx-cache serve``."""

import argparse
import logging
import sys
import time
from typing import TYPE_CHECKING, Any

from mlx_cache import checks
from mlx_cache.cli import flags, serve_flags
from mlx_cache.cli.flags import flag
from mlx_cache.errors import InputError
from mlx_cache.models.loading.models import hide_unwatched_progress, start_mlx
from mlx_cache.sizes import parse_size
from mlx_cache.store.tiers.disk import limit_warning
from mlx_cache.textfile import read_text

if TYPE_CHECKING:
    from mlx_cache.server.settings import Settings

_PAUSE_S = 10
_SAMPLING = ("top_p", "top_k", "min_p", "num_draft_tokens")
_LEAST = {
    **dict.fromkeys(("max_tokens", "decode_concurrency", "prompt_concurrency", "max_queued"), 1),
    **dict.fromkeys(("context_length", "num_draft_tokens", "top_k", "thinking_budget"), 0),
}


def run_serve(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model MODEL")
    args = serve_flags.parse(parser, argv)
    if args.model and args.named_model:
        raise InputError(f"give one model, and not both {args.named_model!r} and {args.model!r}")
    args.model = args.model or args.named_model
    start_mlx()
    hide_unwatched_progress()
    from mlx_cache.models.ranks import launched_ranks
    from mlx_cache.server.lifecycle import serve

    logging.basicConfig(level=args.log_level, format="%(asctime)s - %(levelname)s - %(message)s")
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # or it would log each picture's URL
    settings = read_settings(args)
    if args.disk_limit is not None:
        warn_of_removal(args.cache_dir, parse_size(args.disk_limit))
    serve(settings, launched_ranks())


def read_settings(args: argparse.Namespace) -> "Settings":
    """Check every flag and build the server's settings, before a model loads."""
    from mlx_cache.chat.requests.options import Defaults
    from mlx_cache.engine.core import Limits
    from mlx_cache.models.batching.batches import Batching
    from mlx_cache.models.loading.models import LoadSettings
    from mlx_cache.models.measuring import default_total_nbytes
    from mlx_cache.models.options import Options
    from mlx_cache.server.settings import Settings
    from mlx_cache.server.trace_file import TraceFile

    _check(args)
    options = {name: getattr(args, name) for name in flags.PREFILL_FLAGS}
    options["drafts"] = not args.no_drafts
    Options(**options)
    total = args.total_memory and parse_size(args.total_memory, "--total-memory")
    system_prompt = None if args.system_prompt_file is None else read_text(args.system_prompt_file)
    if system_prompt is not None and not system_prompt.strip():
        raise InputError(f"{args.system_prompt_file} is empty")
    sampling = {name: getattr(args, name) for name in _SAMPLING}
    sampling |= {"temperature": args.temp, "drafts": not args.no_drafts}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    return Settings(
        model=args.model,
        adapter=args.adapter_path,
        draft_model=args.draft_model,
        loading=LoadSettings(
            args.dtype,
            args.trust_remote_code,
            args.chat_template,
            args.use_default_chat_template,
            options,
            args.pipeline,
        ),
        limits=Limits(
            default_total_nbytes() if total is None else total,
            args.max_stall,
            args.decode_concurrency,
            args.prompt_concurrency,
            None if args.batching == "auto" else Batching(args.batching),
        ),
        defaults=Defaults(
            sampling,
            args.max_tokens,
            args.chat_template_args,
            args.thinking_budget,
            args.keep_thinking,
        ),
        store_options=_store_options(args),
        host=args.host,
        port=args.port,
        allowed_origins=args.allowed_origins,
        allows_anyone=args.allow_anyone_on_network,
        api_key=args.api_key,
        admin_key=args.admin_key,
        context_length=args.context_length,
        max_queued=args.max_queued,
        wires_memory=not args.no_wired_memory,
        idle_s=60 * args.idle_minutes,
        unloads_when_idle=args.unload_when_idle,
        system_prompt=system_prompt,
        system_prompt_file=args.system_prompt_file,
        prefills_ahead=args.prefill_ahead,
        allows_picture_urls=not args.no_picture_urls,
        trace_file=None if args.record is None else TraceFile(args.record),
    )


def _check(args: argparse.Namespace) -> None:
    if args.adapter_path and not args.model:
        raise InputError("--adapter-path needs --model")
    if args.no_disk and args.disk_limit is not None:
        raise InputError("--no-disk cannot be combined with --disk-limit")
    for name in ("admin_key", "api_key", "total_memory"):
        if getattr(args, name) is not None and not getattr(args, name).strip():
            raise InputError(f"{flag(name)} is empty")
    for name, least in _LEAST.items():
        if getattr(args, name) is not None:
            checks.whole(flag(name), getattr(args, name), minimum=least)
    for name, most in (("temp", 1e9), ("top_p", 1), ("min_p", 1)):
        if not 0 <= (getattr(args, name) or 0) <= most:
            raise InputError(f"{flag(name)} must be from 0 to {most:g}")
    if not 0.001 <= args.max_stall <= 3600:
        raise InputError("--max-stall must be from 0.001 to 3600 seconds")
    if not checks.non_negative("--idle-minutes", args.idle_minutes) and args.unload_when_idle:
        raise InputError("--unload-when-idle cannot be combined with --idle-minutes 0")
    if not isinstance(args.chat_template_args, dict):
        raise InputError("--chat-template-args must be a JSON object")


def _store_options(args: argparse.Namespace) -> dict[str, Any]:
    options = flags.cache_options(args) | ({"cache_dir": None} if args.no_disk else {})
    if options["memory_limit"] is None and args.prompt_cache_bytes is not None:
        options["memory_limit"] = parse_size(args.prompt_cache_bytes, "--prompt-cache-bytes")
    return options


def warn_of_removal(cache_dir: str, limit_nbytes: int) -> None:
    """Warn that a low --disk-limit will evict, and give a user at a terminal time to stop."""
    is_watched = sys.stderr.isatty()
    is_logged = logging.getLogger("mlx_cache").isEnabledFor(logging.WARNING)
    if (is_watched or not is_logged) and (warning := limit_warning(cache_dir, limit_nbytes)):
        print(f"mlx-cache: {warning}", file=sys.stderr)
        if is_watched:
            print(f"To keep them, press Ctrl-C within {_PAUSE_S} seconds.", file=sys.stderr)
            time.sleep(_PAUSE_S)
