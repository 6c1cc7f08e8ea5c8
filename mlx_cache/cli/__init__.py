"""The ``mlx-cache`` command. It loads OpenBLAS before a command imports MLX."""

import argparse
import importlib
import io
import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from mlx_cache import __version__
from mlx_cache.errors import CacheError
from mlx_cache.models.loading.models import start_mlx

# Each command is a function of that name, given its parser and its arguments.
COMMANDS = {
    "generate": ("generate", "generate text as mlx_lm.generate does, through the cache"),
    "chat": ("chat", "chat as mlx_lm.chat does, and go on with it another day"),
    "run": ("run", "run a Python program with the cache behind its calls of mlx-lm"),
    "serve": ("serve", "serve a model to OpenAI's and Anthropic's clients, through the cache"),
    "launch": ("launch", "run Claude Code, Codex or opencode on a local model, with its server"),
    "warm": ("prompts", "prefill a prompt or file into the cache"),
    "unpin": ("prompts", "let a prompt that warm pinned be evicted again"),
    "explain": ("prompts", "show how much of a prompt would be reused, and where it parts"),
    "inspect": ("prompts", "show a model's cache layers, and what they cost"),
    "export": ("transfer", "write a prompt's state as a bundle, or as mlx-lm's cache file"),
    "import": ("transfer", "store the state in a bundle, or in mlx-lm's cache file"),
    "ls": ("folder", "list the models and prompts in the cache folder"),
    "stats": ("folder", "show the cache folder's totals"),
    "verify": ("folder", "check every file and the index against each other"),
    "prune": ("folder", "remove entries by size, age or model"),
    "clear": ("folder", "remove every entry"),
    "doctor": ("doctor.command", "check the cache against mlx-lm, on your model and device"),
    "bench": ("bench", "measure the cache beside its peers"),
}
# These modules start MLX themselves, if at all. Any other may import it at its top.
_WITHOUT_MLX = ("run", "serve", "launch", "folder", "bench")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(re.sub(r"://\S*@", "://***@", message))  # a URL may hold a password


def main(argv: Sequence[str] | None = None) -> int:
    listing = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = _Parser(
        prog="mlx-cache",
        description="The cache engine for MLX: never prefill the same prompt twice.",
        epilog=f"commands:\n{listing}\n\nEach has a --help of its own.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"mlx-cache {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="command", help="one of those below")
    arguments = list(sys.argv[1:] if argv is None else argv)
    name = parser.parse_args(arguments[:1] or ["--help"]).command
    module, summary = COMMANDS[name]
    own = _Parser(prog=f"mlx-cache {name}", description=f"{summary[0].upper()}{summary[1:]}.")

    if isinstance(sys.stdout, io.TextIOWrapper) and name != "run":
        sys.stdout.reconfigure(errors="replace")  # a reply may not fit the terminal's encoding
    logger, handler = logging.getLogger("mlx_cache"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("mlx-cache: %(message)s"))
    if name != "serve":  # which logs with times and levels
        logger.addHandler(handler)
    try:
        if module not in _WITHOUT_MLX:
            start_mlx()
        command = getattr(importlib.import_module(f"mlx_cache.cli.{module}"), f"run_{name}")
        return int(command(own, arguments[1:]) or 0)
    except CacheError as error:
        print(f"mlx-cache: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        logger.removeHandler(handler)
