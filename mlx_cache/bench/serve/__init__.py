"""mlx-cache serve beside plain mlx_lm.server, with the same clients, and then under load."""

import argparse
import functools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mlx_cache.bench.report import Progress, Spread, Table
from mlx_cache.bench.serve import agents
from mlx_cache.bench.serve.servers import Answer, Server, running, save_model
from mlx_cache.bench.subject import (
    add_model_arguments,
    add_template_arguments,
    load_subject,
    positive,
    tight_budget,
)
from mlx_cache.bench.tiny import tiny_model, tiny_tokenizer
from mlx_cache.bench.workloads import WORKLOADS, Turn, play, prose
from mlx_cache.errors import CacheError
from mlx_cache.loading.packages import require

_ROUNDS = 4
_BURSTS = 7
_SETTLE_S = 0.5  # a server finishes one step more after it has answered
_CLIENTS = 8
_LOAD_LIMIT = 4_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--scale", type=positive, default=1, help="make the documents this much longer"
    )
    parser.add_argument("--requests", type=positive, default=1000, help="in the load test")
    parser.add_argument("--only", choices=["workloads", "ahead", "load"])
    parser.add_argument("--trace", metavar="FILE", help="only replay it, through each protocol")
    add_template_arguments(parser)


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    require("prometheus_client", extra="serve", purpose="This benchmark")
    parts = {"workloads": _workloads, "ahead": agents.prefill_ahead, "load": _load}
    with tempfile.TemporaryDirectory() as folder:
        if args.trace:
            return [agents.replay_trace(args, Path(folder), progress)]
        return [
            part(args, Path(folder, name), progress)
            for name, part in parts.items()
            if args.only in (None, name)
        ]


def _workloads(args: argparse.Namespace, folder: Path, progress: Progress) -> Table:
    model, tokenizer = load_subject(args)
    saved = save_model(model, tokenizer, folder / "model")
    table = Table(
        f"Serving {args.tiny or args.model}",
        note="Throughput is generated tokens over the measured requests' whole time. The agent "
        "replaces each reply, but only the model's own template can add a think block.",
    )
    groups = {
        None: ["chat", "document", "agent", "concurrent", "restart"],
        tight_budget(model, tokenizer, args.scale): ["interleaved"],
    }
    for budget, names in groups.items():
        with running(
            Server(saved, None, budget), Server(saved, folder / f"cache-{budget}", budget)
        ) as servers:
            for name in names:
                progress(f"Serving: {name}")
                runs = (
                    _concurrent(servers, args.scale)
                    if name == "concurrent"
                    else _replay(servers, name, args.scale)
                )
                for server, (answers, seconds) in zip(servers, runs, strict=True):
                    table.rows.append(
                        {
                            "workload": name,
                            "server": server.name,
                            "first token ms": Spread.of(a.first_token_ms for a in answers),
                            "tok/s": sum(a.tokens for a in answers) / sum(seconds),
                            "cached": sum(a.cached_tokens for a in answers),
                            "same text": [a.text for a in answers] == [a.text for a in runs[0][0]],
                        }
                    )
    return table


_Run = tuple[list[Answer], list[float]]


def _replay(servers: tuple[Server, ...], name: str, scale: int) -> list[_Run]:
    runs: list[_Run] = [([], []) for _ in servers]

    def answer(round_idx: int, turn: Turn) -> str:
        system, *rest = turn.messages  # each round has a text of its own
        messages = [system | {"content": f"{round_idx}{system['content']}"}, *rest]
        for server, (answers, seconds) in zip(servers, runs, strict=True):
            if turn.restarts:
                server.stop()
                server.start()
                server.await_ready()
            started = time.perf_counter()
            reply = server.chat(messages, 4)
            if turn.measured:
                answers.append(reply)
                seconds.append(time.perf_counter() - started)
            time.sleep(_SETTLE_S)
        return reply.text

    for round_idx in range(_ROUNDS):
        play(WORKLOADS[name](scale), functools.partial(answer, round_idx))
    return runs


def _concurrent(servers: tuple[Server, ...], scale: int) -> list[_Run]:
    """Four clients at once, each with a question on a document that the server has seen."""
    runs: list[_Run] = [([], []) for _ in servers]
    for burst in range(_BURSTS):
        chats = [_chat(prose(12 * scale, 20 + burst), idx) for idx in range(5)]
        for server, (answers, seconds) in zip(servers, runs, strict=True):
            server.chat(chats[0], 4)
            time.sleep(_SETTLE_S)
            started = time.perf_counter()
            with ThreadPoolExecutor(4) as pool:
                answers += pool.map(server.chat, chats[1:], [4] * 4)
            seconds.append(time.perf_counter() - started)
            time.sleep(_SETTLE_S)
    return runs


def _load(args: argparse.Namespace, folder: Path, progress: Progress) -> Table:
    saved = save_model(tiny_model("llama"), tiny_tokenizer(), folder / "model")
    table = Table(
        f"{args.requests:,} requests from {_CLIENTS} clients on a tiny llama",
        note=f"The memory limit is {_LOAD_LIMIT / 1e6:.0f} MB.",
    )
    with (
        running(Server(saved, folder / "cache", _LOAD_LIMIT)) as (server,),
        ThreadPoolExecutor(_CLIENTS) as pool,
    ):

        def fails(idx: int) -> bool:
            try:
                server.chat(_chat(prose(8, idx % 50), idx), 4)
            except (OSError, CacheError):
                return True
            return False

        quarter = -(-args.requests // 4)
        for start in range(0, args.requests, quarter):
            end = min(start + quarter, args.requests)
            progress(f"Load: requests {start} to {end}")
            errors = sum(pool.map(fails, range(start, end)))
            time.sleep(_SETTLE_S)  # the limit holds between requests, and a commit follows a reply
            held, rss = server.metric("mlx_cache_memory_bytes"), server.rss_nbytes()
            table.rows.append(
                {"requests": end, "errors": errors, "held MB": held / 1e6, "process MB": rss / 1e6}
            )
    return table


def _chat(document: str, idx: int) -> list[dict[str, str]]:
    return [{"role": "system", "content": document}, {"role": "user", "content": f"{idx} things?"}]
