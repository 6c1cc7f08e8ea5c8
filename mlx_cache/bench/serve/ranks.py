"""A model on two ranks on loopback: our server beside mlx-lm's, and beside ours on one rank."""

import argparse
import contextlib
import json
import socket
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from mlx_cache.bench.report import Cell, Progress, Spread, Table
from mlx_cache.bench.serve.layouts import LayoutModel
from mlx_cache.bench.serve.servers import Answer, ServerProcess

_RANKS = 2
_ROUNDS, _TURNS = 2, 6
_PROMPT_TOKENS, _REPLY_TOKENS = 1500, 64
_SETTLE_S = 0.3


def compare(args: argparse.Namespace, layouts: Iterable[LayoutModel], progress: Progress) -> Table:
    table = Table(
        f"A chat of {_PROMPT_TOKENS // args.shrink:,} tokens on {_RANKS} ranks",
        note="The servers run one after the other, since mlx-lm's idle ranks spin. The figures are "
        "of the turns after the first. Bytes are each rank's, as a share of one machine's.",
    )
    for layout in layouts:
        if hasattr(layout.model, "shard"):
            table.rows += _rows(layout, progress)
    return table


def _rows(layout: LayoutModel, progress: Progress) -> Iterator[dict[str, Cell]]:
    folders = [layout.folder / f"rank-{rank}" for rank in range(_RANKS)]
    setups: dict[str, list[Path | None]] = {
        "mlx_lm.server": [None] * _RANKS,
        "mlx-cache serve": [*folders],
        "mlx-cache serve, one rank": [layout.folder / "whole"],
    }
    answers: dict[str, list[Answer]] = {name: [] for name in setups}
    for seed in range(_ROUNDS):
        for name, cache_dirs in setups.items():
            progress(f"{layout.name}: {name}, run {seed + 1}")
            with _serving(layout, cache_dirs) as server:
                answers[name] += _chat(server, layout, seed)
    whole_nbytes = _nbytes(layout.folder / "whole")
    shares = ", ".join(f"{_nbytes(folder) / whole_nbytes:.2f}" for folder in folders)
    texts = [[answer.text for answer in each] for each in answers.values()]
    for (name, own), text in zip(answers.items(), texts, strict=True):
        speeds = ((a.tokens - 1) / (a.arrivals_s[-1] - a.arrivals_s[0]) for a in own)
        yield {
            "model": layout.name,
            "cache": name,
            "first token ms": Spread.of(answer.first_token_ms for answer in own),
            "decode tokens/s": Spread.of(speeds),
            "cached tokens": sum(answer.cached_tokens or 0 for answer in own),
            "bytes": shares if name == "mlx-cache serve" else None,
            "same text": text == texts[0],
        }


def _chat(server: ServerProcess, layout: LayoutModel, seed: int) -> list[Answer]:
    messages, answers = layout.chat(_PROMPT_TOKENS, seed), []
    for _ in range(1 + _TURNS):
        answers.append(answer := server.chat(messages, layout.reply_tokens(_REPLY_TOKENS)))
        said = {"role": "assistant", "content": answer.text}
        messages = [*messages, said, {"role": "user", "content": "And then?"}]
        time.sleep(_SETTLE_S)
    return answers[1:]


@contextlib.contextmanager
def _serving(layout: LayoutModel, cache_dirs: list[Path | None]) -> Iterator[ServerProcess]:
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
