"""What fits under a server's ``--total-memory``."""

import argparse
from concurrent.futures import ThreadPoolExecutor

from mlx_cache.bench.report import Cell, Progress, Table
from mlx_cache.bench.serve.layouts import LayoutModel
from mlx_cache.bench.serve.servers import ServerProcess, running
from mlx_cache.bench.subject import cache_nbytes

_CHATS = 8
_ANY_LENGTH = 1 << 20
_SHORT_REPLY_TOKENS = 24
_PROMPT_TOKENS = 3000
_REPLY_TOKENS = 128  # enough for each cache to outgrow its first allocation


def add_arguments(group: argparse._ArgumentGroup) -> None:
    about = "the server's bound (default: %(default)s)"
    group.add_argument("--total-memory", default="250MB", metavar="SIZE", help=about)
    group.add_argument("--kv-bits", type=int, help="the server's, with --only longest")


def under_bound(args: argparse.Namespace, layout: LayoutModel, progress: Progress) -> Table:
    progress(f"{layout.name}: all chats at once")
    chats = [layout.chat(_PROMPT_TOKENS, seed) for seed in range(_CHATS)]
    flags = ["--total-memory", args.total_memory]
    server = ServerProcess(layout.saved, layout.folder / "bounded", flags)
    with running(server), ThreadPoolExecutor(_CHATS) as pool:
        answers = list(pool.map(server.chat, chats, [layout.reply_tokens(_REPLY_TOKENS)] * _CHATS))
        stats = server.stats()
    progress(f"{layout.name}: each chat alone")
    row: dict[str, Cell] = {
        "same text": all(answer.text == layout.cold_text(answer) for answer in answers),
        "bound MB": stats["total_memory_limit"] / 1e6,
        "peak MB": stats["measured_peak_bytes"] / 1e6,
    }
    return Table(
        f"{_CHATS} chats of {_PROMPT_TOKENS // args.shrink:,} tokens at once on {layout.name}",
        [row],
        "The peak is the server's own. Each text is held to stock mlx-lm's.",
    )


def longest_prompt(args: argparse.Namespace, layout: LayoutModel, progress: Progress) -> Table:
    flags = ["--total-memory", args.total_memory, "--context-length", str(_ANY_LENGTH)]
    if args.kv_bits:
        flags += ["--kv-bits", str(args.kv_bits), "--quantized-kv-start", "0"]
    server = ServerProcess(layout.saved, layout.folder / "longest", flags)
    with running(server):
        # Each start measures the model anew, and may find room for a few tokens less.
        length = server.stats()["fitting_tokens"] * 98 // 100
        chat = layout.chat(length - _SHORT_REPLY_TOKENS, 0)
        progress(f"{layout.name}: {length:,} tokens")
        cold, stats = server.chat(chat, _SHORT_REPLY_TOKENS), server.stats()
        server.restart()
        hit, later = server.chat(chat, _SHORT_REPLY_TOKENS), server.stats()
    expected = cold.text if args.kv_bits else layout.cold_text(cold)
    rows_nbytes = cache_nbytes(layout.model, cold.prompt_tokens) - cache_nbytes(layout.model, 0)
    row: dict[str, Cell] = {
        "tokens": cold.prompt_tokens,
        "plain rows / bound": rows_nbytes / stats["total_memory_limit"],
        "cached": hit.cached_tokens or 0,
        "same text": cold.text == hit.text == expected,
        "bound MB": stats["total_memory_limit"] / 1e6,
        "cold peak MB": stats["measured_peak_bytes"] / 1e6,
        "hit's peak MB": later["measured_peak_bytes"] / 1e6,
    }
    return Table(
        f"The longest prompt that fits on {layout.name}, cold and as a hit after a restart",
        [row],
        "The peaks are the server's own. The text is held to stock mlx-lm's, except under "
        "--kv-bits, where the hit's is held to the cold run's.",
    )
