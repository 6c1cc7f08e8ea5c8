"""The flags of ``mlx-cache serve``."""

import argparse
import json
import os
from typing import Any

from mlx_cache.cli import flags


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    parser.allow_abbrev = False
    _add_own(parser)
    _add_mlx_lms(parser.add_argument_group("as in mlx_lm.server"))
    return parser.parse_args(argv)


def _add_own(parser: argparse.ArgumentParser) -> None:
    flags.add_cache(parser)
    add = parser.add_argument
    add("--no-disk", action="store_true", help="write nothing to the cache folder")
    add("--system-prompt-file", metavar="FILE", help="warm and pin this system prompt at the start")
    add("--prefill-ahead", action="store_true", help="when idle, prefill what the next turn needs")
    add("--keep-thinking", action="store_true", help="of earlier turns, if the template can")
    about = "the most tokens of thinking, for a request that gives no budget"
    add("--thinking-budget", type=int, metavar="TOKENS", help=about)
    add("--no-picture-urls", action="store_true", help="take pictures only as data, and fetch none")
    add("--record", metavar="FILE", help="add each chat request to a file for bench --trace")
    for name, purpose in (
        ("api", "which every client must give"),
        ("admin", "for the /cache routes, which need one off loopback"),
    ):
        variable = f"MLX_CACHE_{name.upper()}_KEY"
        about = f"{purpose} (default: {variable})"
        add(f"--{name}-key", metavar="KEY", default=os.environ.get(variable) or None, help=about)
    add(
        "--allow-anyone-on-network",
        action="store_true",
        help="listen beyond loopback with no --api-key, so that anyone can recover your chats",
    )
    add(
        "--context-length",
        type=int,
        metavar="TOKENS",
        help="of a prompt and its reply; 0 for as many as fit in memory (default: the model's)",
    )
    add(
        "--total-memory",
        metavar="SIZE",
        help="for weights, running requests and the cache together "
        "(default: what the GPU may use, less a reserve)",
    )
    add("--no-wired-memory", action="store_true", help="let macOS page the model's memory out")
    about = "release memory after this long without a request; 0 for never (default: %(default)s)"
    add("--idle-minutes", type=float, default=5, metavar="MINUTES", help=about)
    add("--unload-when-idle", action="store_true", help="release the weights then, too")
    add(
        "--max-stall",
        type=float,
        default=0.5,
        metavar="SECONDS",
        help="the longest that one step keeps other requests waiting (default: %(default)s)",
    )
    add(
        "--max-queued",
        type=int,
        default=256,
        metavar="REQUESTS",
        help="with this many waiting, more get a 503 (default: %(default)s)",
    )
    add(
        "--batching",
        choices=("auto", "unpadded", "padded", "separate"),
        default="auto",
        help="how replies decode together; doctor times the ways on your device",
    )


def _add_mlx_lms(parser: Any) -> None:
    def add(name: str, about: str, default: Any = None, **how: Any) -> None:
        if default not in (None, ""):
            about, how = f"{about} (default: %(default)s)", {"type": type(default)} | how
        parser.add_argument(name, default=default, help=about, **how)

    def switch(name: str, about: str) -> None:
        parser.add_argument(name, action="store_true", help=about)

    add("--model", "the folder or Hugging Face repository of the model to serve")
    add("--adapter-path", "the folder of its adapter")
    add("--host", "the address to listen on", "127.0.0.1")
    add("--port", "the port to listen on", 8080)
    parser.add_argument(
        "--allowed-origins",
        default=[],
        type=lambda text: text.split(","),
        help="other sites whose pages may use the server, with commas between; * is a wildcard",
    )
    add("--draft-model", "a small model that drafts, or the model's multi-token head")
    add("--num-draft-tokens", "the most tokens that it drafts at a time", 3)
    switch("--no-drafts", "draft nothing from a request's own text or from stored replies")
    switch("--trust-remote-code", "run code that comes with a model")
    levels = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
    add("--log-level", "the least level that is logged", "INFO", choices=levels)
    add("--chat-template", "a Jinja template in place of the model's", "")
    switch("--use-default-chat-template", "use the tokenizer's default if the model has none")
    for name, usual in (("--temp", 0.0), ("--top-p", 1.0), ("--top-k", 0), ("--min-p", 0.0)):
        about = f"for a request that gives none (default: the model's own, or else {usual:g})"
        add(name, about, type=type(usual))
    add("--max-tokens", "for a request that gives no limit (32,768; text: 512)", type=int)
    add("--chat-template-args", "a JSON object for the template", "{}", type=json.loads)
    add("--decode-concurrency", "the most requests that run at a time", 32)
    add("--prompt-concurrency", "the most long prompts that are part of the way through", 8)
    add("--prefill-step-size", "the most tokens of one pass through the model", 2048)
    add("--prompt-cache-size", "has no effect", 10)
    add("--prompt-cache-bytes", "another name for --memory-limit")
    add("--kv-bits", "quantize keys and values to this many bits", type=int)
    add("--kv-group-size", "in groups of this size", 64)
    add("--quantized-kv-start", "once a request has this many tokens", 5000)
    switch("--pipeline", "under mlx.launch, divide the model by layers")
