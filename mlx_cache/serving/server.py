"""Starting and stopping the server."""

import functools
import logging
import signal
import sys
from typing import Any

from mlx_lm.server import run as run_stock_server

from mlx_cache.errors import InputError
from mlx_cache.inputs.sizes import format_size
from mlx_cache.mlx_lm_compat import server as compat
from mlx_cache.serving import steering
from mlx_cache.serving.cache import ServerCache
from mlx_cache.serving.generator import Generator
from mlx_cache.serving.handler import Handler, Settings
from mlx_cache.serving.provider import Provider

logger = logging.getLogger("mlx_cache")


def serve(
    args: Any, settings: Settings, system_prompt: str | None, cache_options: dict[str, Any]
) -> None:
    """Serve until Ctrl-C or SIGTERM. ``args`` has all the flags of ``mlx_lm.server``."""
    provider = Provider(args, args.dtype)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if provider.is_distributed:
            logger.warning("every rank must skip the same tokens, so this is mlx-lm's own server")
            with compat.stock_server_checking(refuse_cache_fields):
                run_stock_server(args.host, args.port, provider)
            return
        with ServerCache(provider, **cache_options) as cache, cache.installed():
            generator = Generator(provider, cache)
            try:
                provider.await_default()
                _say(_whereabouts(cache.stats(), cache_options["cache_dir"]))
                if system_prompt is not None:
                    messages = [{"role": "system", "content": system_prompt}]
                    done = steering.warm(generator, {"messages": messages, "pin": True})
                    _say(f"pinned the system prompt, {done['prompt_tokens']:,} tokens")
                handler = functools.partial(Handler, settings)
                compat.serve_http(args.host, args.port, generator, handler)
            except OSError as error:
                address = f"{args.host}:{args.port}"
                raise InputError(f"cannot listen on {address}: {error.strerror}") from error
            finally:
                generator.stop_and_join()
    finally:
        signal.signal(signal.SIGTERM, previous)


def refuse_cache_fields(body: dict[str, Any]) -> None:
    for name, default in (("cache_salt", None), ("cache_store", True)):
        if body.get(name) not in (None, default):
            raise ValueError(f"a distributed server shares one cache, and cannot honour {name}")


def _whereabouts(stats: dict[str, int], cache_dir: str | None) -> str:
    memory = f"keeping up to {format_size(stats['memory_limit'])} in memory"
    if cache_dir is None:
        return f"{memory}, and nothing on disk"
    disk = f", up to {format_size(stats['disk_limit'])}" if "disk_limit" in stats else ""
    return f"{memory}, and writing chats to {cache_dir}{disk} (--no-disk turns that off)"


def _say(text: str) -> None:
    """At any log level."""
    print(f"mlx-cache: {text}", file=sys.stderr, flush=True)
