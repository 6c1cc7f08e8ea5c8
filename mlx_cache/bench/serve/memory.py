"""A server's memory: its peak as the system sees it, and what fits under ``--total-memory``."""

import argparse
import contextlib
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from mlx_cache.bench.report import Cell, Progress, Table
from mlx_cache.bench.serve.layouts import LayoutModel
from mlx_cache.bench.serve.servers import FAILURES, ServerProcess, running
from mlx_cache.bench.workloads import Messages
from mlx_cache.errors import CacheError
from mlx_cache.models.probe import probe
from mlx_cache.sizes import parse_size
from mlx_cache.store.backends.mlx import MLXBackend
from mlx_cache.store.backends.tensors import total_nbytes

# glibc keeps freed buffers of up to 32 MB and reuses them, which would hide later growth. With
# this it returns them at once. That costs page faults, so no timed server runs with it.
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}
RSS_NOTE = "RSS is sampled every 2 ms, and does not show Metal's buffers."
_SAMPLE_S = 0.002
_CHATS = 8
_ANY_LENGTH = 1 << 20
_SHORT_REPLY_TOKENS = 24
_PROMPT_TOKENS = 3000
_REPLY_TOKENS = 128  # enough for each cache to outgrow its first allocation


def add_arguments(group: argparse._ArgumentGroup) -> None:
    about = "the server's bound (default: %(default)s)"
    group.add_argument("--total-memory", default="250MB", metavar="SIZE", help=about)
    group.add_argument("--kv-bits", type=int, help="the server's, with --only longest")


@contextlib.contextmanager
def rss_growth(server: ServerProcess) -> Iterator[list[int]]:
    """Sample how many bytes the server's processes hold over their idle level."""
    server.await_idle()
    processes, before = server.processes(), server.rss_nbytes()
    samples, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_S):
            samples.append(sum(process.memory_info().rss for process in processes) - before)

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample)
        try:
            yield samples
        finally:
            done.set()
        sampling.result()


def under_bound(
    args: argparse.Namespace, layouts: Iterable[LayoutModel], progress: Progress
) -> Table:
    bound_nbytes = parse_size(args.total_memory, "--total-memory")
    return Table(
        f"{_CHATS} chats of {_PROMPT_TOKENS // args.shrink:,} tokens at once, under --total-memory",
        [_row(layout, bound_nbytes, progress) for layout in layouts],
        "Each text is compared with that chat's alone, on a server with no such bound. The "
        f"predicted and the measured peak are the server's own. {RSS_NOTE}",
    )


def longest_prompt(
    args: argparse.Namespace, layouts: Iterable[LayoutModel], progress: Progress
) -> Table:
    return Table(
        "The longest prompt that --total-memory admits, cold and as a hit after a restart",
        [_longest_row(args, layout, progress) for layout in layouts],
        "The peaks are the server's own. The text is held to stock mlx-lm's, except under "
        "--kv-bits, where the hit's is held to the cold run's.",
    )


def _longest_row(
    args: argparse.Namespace, layout: LayoutModel, progress: Progress
) -> dict[str, Cell]:
    flags = ["--total-memory", args.total_memory, "--context-length", str(_ANY_LENGTH)]
    if args.kv_bits:
        flags += ["--kv-bits", str(args.kv_bits), "--quantized-kv-start", "0"]
    server = ServerProcess(layout.saved, layout.folder / "longest", flags=flags)
    with running(server):
        # Each start measures the model anew, and may find room for a few tokens less.
        length = server.stats()["fitting_tokens"] * 98 // 100
        chat = layout.chat(length - _SHORT_REPLY_TOKENS, 0)
        progress(f"{layout.name}: {length:,} tokens")
        cold, stats = server.chat(chat, _SHORT_REPLY_TOKENS), server.stats()
        server.restart()
        hit, later = server.chat(chat, _SHORT_REPLY_TOKENS), server.stats()
    expected = cold.text if args.kv_bits else layout.cold_text(cold)
    return {
        "model": layout.name,
        "tokens": cold.prompt_tokens,
        "plain rows / bound": cold.prompt_tokens
        * _token_nbytes(layout)
        / stats["total_memory_limit"],
        "cached": hit.cached_tokens or 0,
        "same text": cold.text == hit.text == expected,
        "bound MB": stats["total_memory_limit"] / 1e6,
        "cold peak MB": stats["measured_peak_bytes"] / 1e6,
        "hit's peak MB": later["measured_peak_bytes"] / 1e6,
    }


def _token_nbytes(layout: LayoutModel) -> int:
    return total_nbytes(probe(layout.model, None, MLXBackend()).rows or {})


def _row(layout: LayoutModel, bound_nbytes: int, progress: Progress) -> dict[str, Cell]:
    chats = [layout.chat(_PROMPT_TOKENS, seed) for seed in range(_CHATS)]
    max_tokens = layout.reply_tokens(_REPLY_TOKENS)
    progress(f"{layout.name}: all chats at once")
    flags = ["--total-memory", str(bound_nbytes)]
    bounded = ServerProcess(layout.saved, layout.folder / "bounded", flags=flags)
    errors = []

    def text(messages: Messages) -> str | None:
        try:
            return bounded.chat(messages, max_tokens).text
        except FAILURES as error:
            errors.append(str(error))
            return None

    with running(bounded, environment=RETURN_FREED_MEMORY):
        with rss_growth(bounded) as growth, ThreadPoolExecutor(_CHATS) as pool:
            texts = list(pool.map(text, chats))
        if not bounded.is_running:
            raise CacheError(f"{bounded.name} died under --total-memory, on {layout.name}")
        stats = bounded.stats()
    progress(f"{layout.name}: each chat alone")
    with running(ServerProcess(layout.saved, layout.folder / "unbounded")) as (unbounded,):
        expected = [unbounded.chat(messages, max_tokens).text for messages in chats]
    return {
        "model": layout.name,
        "all finished": not errors,
        "same text": texts == expected,
        "bound MB": stats["total_memory_limit"] / 1e6,
        "predicted peak MB": stats["predicted_peak_bytes"] / 1e6,
        "measured peak MB": stats["measured_peak_bytes"] / 1e6,
        "RSS growth MB": max(growth) / 1e6,
        "suspensions": stats["suspensions"],
        **({"failed": errors[0]} if errors else {}),
    }
