"""mlx-cache serve beside plain mlx_lm.server, with the same clients, and then under load."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.bench.report import Progress, Table
from mlx_cache.bench.serve import agents, drafts, memory, overlap, ranks, schema
from mlx_cache.bench.serve.layouts import layouts
from mlx_cache.bench.serve.servers import Answer, ServerProcess, figures, running, save_model
from mlx_cache.bench.subject import (
    add_model_arguments,
    add_template_arguments,
    load_subject,
    positive,
)
from mlx_cache.bench.tiny import tiny_model, tiny_tokenizer
from mlx_cache.bench.workloads import WORKLOADS, WorkloadTurn, interleaved, play, prose
from mlx_cache.errors import CacheError, InputError

_ROUNDS = 4
_BURSTS = 7
_SETTLE_S = 0.5  # a server finishes one step more after it has answered
_CLIENTS = 8
_LOAD_LIMIT = 4_000_000

_Run = tuple[list[Answer], list[float]]  # a server's answers, and the seconds that they took


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--scale", type=positive, default=1, help="make the documents this much longer")
    add("--requests", type=positive, default=1000, help="in the load test")
    add(
        "--only",
        choices=[
            "workloads",
            "ahead",
            "load",
            "overlap",
            "drafts",
            "memory",
            "longest",
            "schema",
            "ranks",
        ],
        help="overlap and those after it run only when named here",
    )
    add("--trace", metavar="FILE", help="only replay it, through each protocol")
    add_template_arguments(parser)
    add = parser.add_argument_group(
        "with --only overlap, drafts, memory, longest, schema or ranks"
    ).add_argument
    add(
        "--all-layouts",
        action="store_true",
        help="run on each of the life-size layouts (not schema)",
    )
    add(
        "--shrink",
        type=positive,
        default=1,
        metavar="N",
        help="make prompts and replies N× shorter",
    )
    overlap.add_arguments(parser.add_argument_group("with --only overlap"))
    memory.add_arguments(parser.add_argument_group("with --only memory or longest"))


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    parts = {"workloads": _workloads, "ahead": agents.prefill_ahead, "load": _load}
    if (args.peer or args.library) and args.only != "overlap":
        raise InputError(f"{'--peer' if args.peer else '--library'} needs --only overlap")
    with tempfile.TemporaryDirectory() as folder:
        if args.trace:
            return [agents.replay_trace(args, Path(folder), progress)]
        if args.only == "overlap":
            return [
                overlap.compare(args, layout, progress) for layout in layouts(args, Path(folder))
            ]
        if args.only == "drafts":
            return [drafts.compare(args, each, progress) for each in layouts(args, Path(folder))]
        if args.only == "schema":
            return [schema.decode_speed(args, Path(folder), progress)]
        if args.only == "ranks":
            return [ranks.compare(args, layouts(args, Path(folder)), progress)]
        if args.only == "longest":
            return [memory.longest_prompt(args, layouts(args, Path(folder)), progress)]
        if args.only == "memory":
            return [memory.under_bound(args, layouts(args, Path(folder)), progress)]
        return [
            part(args, Path(folder, name), progress)
            for name, part in parts.items()
            if args.only in (None, name)
        ]


def _workloads(args: argparse.Namespace, folder: Path, progress: Progress) -> Table:
    model, tokenizer = load_subject(args)
    saved, scale = save_model(model, tokenizer, folder / "model"), args.scale
    table = Table(
        f"Serving {args.tiny or args.model}",
        note="Throughput is generated tokens over the measured requests' whole time. The agent "
        "replaces each reply, but only the model's own template can add a think block.",
    )
    groups = {
        None: ["chat", "document", "agent", "concurrent", "restart"],
        _tight_budget(model, tokenizer, scale): ["interleaved"],
    }
    for budget, names in groups.items():
        ours = ServerProcess(saved, folder / f"cache-{budget}", budget)
        with running(ServerProcess(saved, None, budget), ours) as pair:
            for name in names:
                progress(f"Serving: {name}")
                runs = (
                    _concurrent(pair, scale) if name == "concurrent" else _replay(pair, name, scale)
                )
                for server, (answers, seconds) in zip(pair, runs, strict=True):
                    row = {"workload": name, "server": server.name, **figures(answers, runs[0][0])}
                    table.rows.append(
                        row | {"tok/s": sum(a.tokens for a in answers) / sum(seconds)}
                    )
    return table


def _tight_budget(model: Any, tokenizer: Any, scale: int) -> int:
    """Return the bytes of the live caches of two of the three interleaved conversations."""
    cache, turn = make_prompt_cache(model), next(interleaved(partial(_system_prompt, scale, 0)))
    prompt = mx.array(tokenizer.apply_chat_template(turn.messages))
    model(prompt[None], cache=cache)  # not evaluated
    return 2 * sum(layer.nbytes for layer in cache)


def _system_prompt(scale: int, round_idx: int, sentences: int, seed: int) -> str:
    """Return a system prompt that no other round uses."""
    return f"{round_idx}{prose(sentences * scale, seed)}"


def _replay(servers: tuple[ServerProcess, ...], name: str, scale: int) -> list[_Run]:
    runs: list[_Run] = [([], []) for _ in servers]

    def answer(turn: WorkloadTurn) -> str:
        for server, (answers, seconds) in zip(servers, runs, strict=True):
            if turn.restarts:
                server.restart()
            started = time.perf_counter()
            reply = server.chat(turn.messages, 4)
            if turn.measured:
                answers.append(reply)
                seconds.append(time.perf_counter() - started)
            time.sleep(_SETTLE_S)
        return reply.text

    for round_idx in range(_ROUNDS):
        play(WORKLOADS[name](partial(_system_prompt, scale, round_idx)), answer)
    return runs


def _concurrent(servers: tuple[ServerProcess, ...], scale: int) -> list[_Run]:
    """Send four questions at once, on a document that the server has seen."""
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
        running(ServerProcess(saved, folder / "cache", _LOAD_LIMIT)) as (server,),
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
            held, rss = server.stats()["memory_bytes"], server.rss_nbytes()
            table.rows.append(
                {"requests": end, "errors": errors, "held MB": held / 1e6, "process MB": rss / 1e6}
            )
    return table


def _chat(document: str, idx: int) -> list[dict[str, str]]:
    return [{"role": "system", "content": document}, {"role": "user", "content": f"{idx} things?"}]
