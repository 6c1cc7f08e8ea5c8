"""Time to the first token on chat workloads, beside no cache and the peers."""

import argparse
import json
import subprocess
import sys
from typing import TYPE_CHECKING, Any

from mlx_cache.bench.report import Progress, Spread, Table
from mlx_cache.bench.subject import (
    add_model_arguments,
    add_template_arguments,
    load_subject,
    positive,
    tight_budget,
)
from mlx_cache.bench.traces import read_trace
from mlx_cache.bench.workloads import WORKLOADS, Turn, Workload, play, prose
from mlx_cache.errors import InputError

if TYPE_CHECKING:
    from mlx_cache.bench.contestants import Setting

_REPEATS = 3
_SUBJECT = ("tiny", "model", "dtype", "tokenizer", "chat_template")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--trace", metavar="FILE", help="replay your own JSONL of requests, and nothing else")
    add("--block-tokens", type=positive, default=2, help="tokens for each of a trace's hash_ids")
    add("--room", type=positive, metavar="N", help="limit memory to N of a trace's conversations")
    add("--sample", type=positive, default=20, help="how many of a trace's requests to check")
    add_template_arguments(parser)
    add("--scale", type=positive, default=1, help="make the workloads' documents this much longer")
    add("--prompt-tokens", type=positive, default=2000, help="the repeated prompt's length")
    add("--misses", type=positive, default=4, help="how many misses to time")


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    if args.room and not args.trace:
        raise InputError("--room needs a --trace")
    trace = read_trace(args.trace, args.block_tokens) if args.trace else None
    model, tokenizer = load_subject(args)
    if not tokenizer.has_chat_template and not (trace and all(turn.tokens for turn in trace)):
        raise InputError("the workloads are chats, and this model has no chat template")
    from mlx_cache.bench.contestants import NoCache, Prompt, setting
    from mlx_cache.bench.long_chat import long_chat
    from mlx_cache.bench.replay import replay

    with setting(model, tokenizer) as place:
        list(NoCache(place).stream(Prompt([5, 6, 7], 2)))  # MLX compiles its kernels once
    if trace:
        return [replay(args, trace, model, tokenizer, progress)]
    table = Table(
        f"Workloads on {args.tiny or args.model}",
        note="First tokens are medians (and extremes) over the requests that could hit; the other "
        "figures cover every request. Passes are calls of the model for prompts. Held is each "
        "cache's own count, and peak is MLX's, less the model. Written leaves out indexes. "
        "mlx-vlm's APC runs with the vlm extra, on plain attention.",
    )
    for name, make in WORKLOADS.items():
        progress(f"Workload: {name}")
        budget = tight_budget(model, tokenizer, args.scale) if name == "interleaved" else None
        with setting(model, tokenizer, budget) as place:
            table.rows += [{"workload": name, **row} for row in _race(place, make(args.scale))]
    progress(f"A repeated prompt of {args.prompt_tokens:,} tokens")
    repeated = _repeated(args, model, tokenizer)
    progress("Misses")
    tables = [repeated, _misses(args, model, tokenizer), table]
    if str(args.tiny).endswith("+life"):
        progress("A long chat")
        tables.append(long_chat(model, tokenizer))
    return tables


def _race(setting: "Setting", workload: Workload) -> list[dict[str, Any]]:
    from mlx_cache.bench.contestants import APC, LRU, Live, NoCache, Ours, OursInMemory
    from mlx_cache.bench.prompts import prompt_of
    from mlx_cache.bench.racing import Runner

    kinds = [NoCache, Ours, LRU, Live, *([APC] if APC.serves(setting.model) else [])]
    kinds += [OursInMemory] if setting.budget_nbytes else []
    runners = [Runner(kind(setting)) for kind in kinds]

    def answer(turn: Turn) -> str:
        prompt = prompt_of(setting.tokenizer, turn)
        for runner in runners:
            if turn.restarts:
                runner.contestant.stop()
                runner.contestant.start()
            runner.serve(prompt, measured=turn.measured)
        return str(setting.tokenizer.decode(runners[0].replies[-1]))

    play(workload, answer)
    return [runner.figures(runners[0].replies) for runner in runners]


def _repeated(args: argparse.Namespace, model: Any, tokenizer: Any) -> Table:
    from mlx_cache.bench.contestants import NoCache, Ours, Prompt, setting
    from mlx_cache.bench.racing import Runner

    prompt = Prompt(
        tokenizer.encode(prose(args.prompt_tokens // 5 + 1, 6))[: args.prompt_tokens], 1
    )
    with setting(model, tokenizer) as place:
        cold, ours = Runner(NoCache(place)), Runner(Ours(place))
        cold.serve(prompt)
        for repeat in range(1 + _REPEATS):
            ours.serve(prompt, measured=repeat > 0)
        nbytes = ours.bytes_figures()
        job = {name: getattr(args, name) for name in _SUBJECT} | {"tokens": prompt.tokens}
        command = [sys.executable, "-m", "mlx_cache.bench.restarted", str(place.folder)]
        restarts = [
            json.loads(subprocess.check_output(command, input=json.dumps(job).encode()))
            for _ in range(_REPEATS)
        ]
    runs = {
        "no cache": (cold.first_token_ms, cold.replies),
        "memory": (ours.first_token_ms, ours.replies),
        "disk, in a new process": ([ms for ms, _ in restarts], [reply for _, reply in restarts]),
    }
    table = Table(
        f"The same {len(prompt.tokens):,}-token prompt again",
        note="The cold run is timed once. Loading the model is not timed; making the engine is.",
    )
    for source, (times, replies) in runs.items():
        spread, same = Spread.of(times), all(reply == cold.replies[0] for reply in replies)
        sooner = cold.first_token_ms[0] / spread.median
        table.rows.append(
            {"from": source, "first token ms": spread, "× sooner": sooner, "same tokens": same}
        )
    table.rows[1] |= nbytes
    return table


def _misses(args: argparse.Namespace, model: Any, tokenizer: Any) -> Table:
    from mlx_cache.bench.contestants import NoCache, Ours, Prompt, setting
    from mlx_cache.bench.racing import Runner

    with setting(model, tokenizer) as place:
        plain, ours = Runner(NoCache(place)), Runner(Ours(place))
        for idx in range(args.misses):
            prompt = Prompt([10 + idx % 200, *tokenizer.encode(prose(12 * args.scale, idx))], 10)
            for runner in (plain, ours) if idx % 2 else (ours, plain):
                runner.serve(prompt)
        ours.contestant.stop()
    table = Table(
        "A miss, with the disk on",
        note="Each ratio is mlx-cache's to plain mlx-lm's, on the same prompt.",
    )
    for what, field in (("first token ms", "first_token_ms"), ("decode tok/s", "tokens_per_s")):
        theirs, mine = getattr(plain, field), getattr(ours, field)
        ratio = Spread.of(a / b for a, b in zip(mine, theirs, strict=True))
        table.rows.append(
            {
                "what": what,
                "mlx-lm": Spread.of(theirs),
                "mlx-cache": Spread.of(mine),
                "ratio": ratio,
            }
        )
    return table
