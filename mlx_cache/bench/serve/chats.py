"""The library's workloads, and four clients at once, on our server and on mlx_lm.server."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.bench.report import Progress, Table, in_turn
from mlx_cache.bench.serve.layouts import LayoutModel
from mlx_cache.bench.serve.servers import Answer, ServerProcess, figures, running
from mlx_cache.bench.workloads import WORKLOADS, WorkloadTurn, interleaved, play, prose

_ROUNDS, _BURSTS = 4, 7
_SETTLE_S = 0.5  # a server finishes one step more after it has answered

_Run = list[tuple[list[Answer], float]]  # answers that were awaited together, and their seconds


def compare(args: argparse.Namespace, layout: LayoutModel, progress: Progress) -> Table:
    table = Table(
        f"Serving {layout.name}",
        note="Throughput is generated tokens over the measured requests' whole time. The agent "
        "replaces each reply, but only the model's own template can add a think block.",
    )
    groups = {
        (): ["chat", "document", "agent", "concurrent", "restart"],
        ("--prompt-cache-bytes", str(_tight_budget(layout))): ["interleaved"],
    }
    for flags, names in groups.items():
        folders = None, layout.folder / names[0]
        with running(*(ServerProcess(layout.saved, each, flags) for each in folders)) as pair:
            for name in names:
                progress(f"Serving: {name}")
                runs = in_turn(pair, _burst, _BURSTS) if name == "concurrent" else _play(pair, name)
                answers = [[answer for group, _ in run for answer in group] for run in runs]
                for server, own, run in zip(pair, answers, runs, strict=True):
                    rate = sum(answer.tokens for answer in own) / sum(seconds for _, seconds in run)
                    row = {"workload": name, "cache": server.name, **figures(own, answers[0])}
                    table.rows.append(row | {"tok/s": rate})
    return table


def _tight_budget(layout: LayoutModel) -> int:
    """Return the bytes of the live caches of two of the three interleaved conversations."""
    cache, turn = make_prompt_cache(layout.model), next(interleaved(partial(_system_prompt, 0)))
    prompt = mx.array(layout.tokenizer.apply_chat_template(turn.messages))
    layout.model(prompt[None], cache=cache)  # not evaluated
    return 2 * sum(layer.nbytes for layer in cache)


def _system_prompt(round_idx: int, sentences: int, seed: int) -> str:
    """Return a system prompt that no other round uses."""
    return f"{round_idx}{prose(sentences, seed)}"


def _play(servers: tuple[ServerProcess, ...], name: str) -> list[_Run]:
    runs: list[_Run] = [[] for _ in servers]

    def answer(turn: WorkloadTurn) -> str:
        for server, run in zip(servers, runs, strict=True):
            if turn.restarts:
                server.restart()
            reply = server.chat(turn.messages, 4)
            if turn.measured:
                run.append(([reply], time.perf_counter() - reply.sent_s))
            time.sleep(_SETTLE_S)
        return reply.text

    for round_idx in range(_ROUNDS):
        play(WORKLOADS[name](partial(_system_prompt, round_idx)), answer)
    return runs


def _burst(server: ServerProcess, round_idx: int) -> tuple[list[Answer], float]:
    """Send four questions at once, on a document that the server has seen."""
    system = {"role": "system", "content": prose(12, 20 + round_idx)}
    chats = [[system, {"role": "user", "content": f"{idx} things?"}] for idx in range(5)]
    server.chat(chats[0], 4)
    time.sleep(_SETTLE_S)
    started = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(server.chat, chats[1:], [4] * 4))
    seconds = time.perf_counter() - started
    time.sleep(_SETTLE_S)
    return answers, seconds
