"""A model on two ranks on loopback: our server beside mlx-lm's, and beside ours on one rank."""

import argparse
import contextlib
import json
import socket
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlx_cache.bench.report import Cell, Progress, Spread, Table, in_turn
from mlx_cache.bench.serve.layouts import LayoutModel
from mlx_cache.bench.serve.servers import Answer, ServerProcess

_RANKS = 2
_TURNS = 6
_PROMPT_TOKENS, _REPLY_TOKENS = 1500, 64
_SETTLE_S = 0.3
_STOCK, _OURS = "mlx_lm.server", "mlx-cache serve"


def compare(args: argparse.Namespace, layout: LayoutModel, progress: Progress) -> Table:
    title = f"A chat of {_PROMPT_TOKENS // args.shrink:,} tokens on {_RANKS} ranks of {layout.name}"
    if not hasattr(layout.model, "shard"):
        return Table(title, note="Skipped: mlx-lm cannot share out this model.")

    def folders(round_idx: int) -> list[Path]:
        return [layout.folder / f"round-{round_idx}-rank-{rank}" for rank in range(_RANKS)]

    def chat(name: str, round_idx: int) -> list[Answer]:
        progress(f"{layout.name}: {name}, round {round_idx + 1}")
        with _serving(layout, folders(round_idx) if name == _OURS else [None] * _RANKS) as server:
            return _chat(server, layout, round_idx)

    stock, ours = in_turn([_STOCK, _OURS], chat, args.repeats)
    progress(f"{layout.name}: one rank")
    with _serving(layout, [layout.folder / "whole"]) as server:
        whole = _chat(server, layout, 0)
    whole_nbytes = _nbytes(layout.folder / "whole")
    shares = ", ".join(f"{_nbytes(folder) / whole_nbytes:.2f}" for folder in folders(0))
    rows = [_row(_STOCK, stock, stock), _row(_OURS, ours, stock)]
    return Table(
        title,
        [*rows, _row(f"{_OURS}, one rank", [whole], stock[:1])],
        "The servers run one after the other, since mlx-lm's idle ranks spin. A round's figure is "
        "the median of the turns after the first, and a ratio is to mlx_lm.server's in that round. "
        f"One rank ran the first round only, in which the ranks wrote {shares} of its bytes.",
    )


def _row(name: str, rounds: list[list[Answer]], stock: list[list[Answer]]) -> dict[str, Cell]:
    row: dict[str, Cell] = {"cache": name}
    for column, field in (("first token ms", "first_token_ms"), ("decode tok/s", "tokens_per_s")):
        own, theirs = (
            [statistics.median(getattr(answer, field) for answer in chat) for chat in each]
            for each in (rounds, stock)
        )
        row |= {column: Spread.of(own), f"{column}, ratio": Spread.of_ratios(own, theirs)}
    texts = [[answer.text for chat in each for answer in chat] for each in (rounds, stock)]
    skipped = sum(answer.cached_tokens or 0 for answer in rounds[0])
    return row | {"skipped in the first round": skipped, "same text": texts[0] == texts[1]}


def _chat(server: ServerProcess, layout: LayoutModel, seed: int) -> list[Answer]:
    messages, answers = layout.chat(_PROMPT_TOKENS, seed), []
    for _ in range(1 + _TURNS):
        answers.append(answer := server.chat(messages, layout.reply_tokens(_REPLY_TOKENS)))
        said = {"role": "assistant", "content": answer.text}
        messages = [*messages, said, {"role": "user", "content": "And then?"}]
        time.sleep(_SETTLE_S)
    return answers[1:]


@contextlib.contextmanager
def _serving(layout: LayoutModel, cache_dirs: Sequence[Path | None]) -> Iterator[ServerProcess]:
    """Start a rank for each folder, with one BLAS thread each, so that they share the cores."""
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in cache_dirs]
        addresses = [[f"127.0.0.1:{probe.getsockname()[1]}"] for probe in probes]
    (hosts := layout.folder / "hosts.json").write_text(json.dumps(addresses))
    servers = [ServerProcess(layout.saved, cache_dir) for cache_dir in cache_dirs]
    with contextlib.ExitStack() as stack:
        for rank, server in reversed(list(enumerate(servers))):
            ring = {"MLX_HOSTFILE": str(hosts), "MLX_RANK": str(rank)} if len(servers) > 1 else {}
            server.start(ring | {"OPENBLAS_NUM_THREADS": "1"})
            stack.callback(server.stop)
        servers[0].await_ready()
        yield servers[0]


def _nbytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
