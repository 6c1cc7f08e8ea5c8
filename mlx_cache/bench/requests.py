"""Time to the first token on chat workloads, beside no cache and the peers."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_cache.bench.report import Progress, Spread, Table
from mlx_cache.bench.subject import add_model_arguments, load_subject, positive, tight_budget
from mlx_cache.bench.workloads import WORKLOADS, Turn, Workload, play, prose, read_trace, replayed
from mlx_cache.errors import InputError

if TYPE_CHECKING:
    from mlx_cache.bench.contestants import Prompt, Setting

_REPEATS = 3
_REPLY_TOKENS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--trace", metavar="FILE", help="replay your own JSONL of chat requests, and nothing else")
    add("--scale", type=positive, default=1, help="make the workloads' documents this much longer")
    add("--prompt-tokens", type=positive, default=2000, help="the repeated prompt's length")
    add("--misses", type=positive, default=4, help="how many misses to time")


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    trace = read_trace(args.trace) if args.trace else None
    model, tokenizer = load_subject(args)
    if not tokenizer.has_chat_template:
        raise InputError("the workloads are chats, and this model has no chat template")
    from mlx_cache.bench.contestants import NoCache, Prompt

    for number, turn in enumerate(trace or (), 1):  # now, and not after a long run
        try:
            _prompt(tokenizer, turn)
        except InputError as error:
            raise InputError(f"{args.trace}, request {number}: {error}") from None
    with _setting(model, tokenizer) as setting:
        list(NoCache(setting).stream(Prompt([5, 6, 7], 2)))  # MLX compiles its kernels once
    table = Table(
        f"Workloads on {args.tiny or args.model}",
        note="First tokens are medians (and extremes) over the requests that could hit, or all "
        "of a trace's; the other figures cover every request. Held is each cache's own count, and "
        "peak is MLX's, less the model. Written leaves out indexes. mlx-vlm's APC runs with the "
        "vlm extra, on plain attention.",
    )
    replay: dict[str, Workload] = {name: make(args.scale) for name, make in WORKLOADS.items()}
    for name, workload in ({"trace": replayed(trace)} if trace else replay).items():
        progress(f"Workload: {name}")
        budget = tight_budget(model, tokenizer, args.scale) if name == "interleaved" else None
        with _setting(model, tokenizer, budget) as setting:
            table.rows += [{"workload": name, **row} for row in _race(setting, workload)]
    if trace:
        return [table]
    progress(f"A repeated prompt of {args.prompt_tokens:,} tokens")
    repeated = _repeated(args, model, tokenizer)
    progress("Misses")
    return [repeated, _misses(args, model, tokenizer), table]


@contextmanager
def _setting(model: Any, tokenizer: Any, budget_nbytes: int | None = None) -> Iterator["Setting"]:
    from mlx_cache.bench.contestants import Setting

    with tempfile.TemporaryDirectory() as folder:
        yield Setting(model, tokenizer, Path(folder), budget_nbytes)


def _race(setting: "Setting", workload: Workload) -> list[dict[str, Any]]:
    from mlx_cache.bench.contestants import APC, LRU, Live, NoCache, Ours, OursInMemory
    from mlx_cache.bench.racing import Runner

    kinds = [NoCache, Ours, LRU, Live, *([APC] if APC.serves(setting.model) else [])]
    kinds += [OursInMemory] if setting.budget_nbytes else []
    runners = [Runner(kind(setting)) for kind in kinds]

    def answer(turn: Turn) -> str:
        prompt = _prompt(setting.tokenizer, turn)
        for runner in runners:
            if turn.restarts:
                runner.contestant.stop()
                runner.contestant.start()
            runner.serve(prompt, measured=turn.measured)
        return str(setting.tokenizer.decode(runners[0].replies[-1]))

    play(workload, answer)
    rows = [runner.figures(runners[0]) for runner in runners]
    for runner in runners:
        runner.contestant.stop()
    return rows


def _prompt(tokenizer: Any, turn: Turn) -> "Prompt":
    from mlx_cache.bench.contestants import Prompt

    def render(messages: Any, **how: Any) -> list[int]:
        try:
            return list(tokenizer.apply_chat_template(messages, tools=turn.tools, **how))
        except Exception as error:  # a template raises whatever it likes
            raise InputError(f"the model's chat template refuses a request: {error}") from error

    tokens, ends = render(turn.messages, add_generation_prompt=True), []
    if turn.messages[0]["role"] == "system":
        blank = render([turn.messages[0], {"role": "user", "content": ""}])
        ends.append(
            next((at for at, (a, b) in enumerate(zip(blank, tokens, strict=False)) if a != b), 0)
        )
    tokens += tokenizer.encode(turn.suffix, add_special_tokens=False)
    if tokenizer.has_thinking:
        ends.append(tokenizer.rfind_think_start(tokens, start=len(tokens) - 11))
    return Prompt(tokens, _REPLY_TOKENS, turn.conversation, tuple(ends))


def _repeated(args: argparse.Namespace, model: Any, tokenizer: Any) -> Table:
    from mlx_cache.bench.contestants import NoCache, Ours, Prompt
    from mlx_cache.bench.racing import Runner

    prompt = Prompt(
        tokenizer.encode(prose(args.prompt_tokens // 5 + 1, 6))[: args.prompt_tokens], 1
    )
    with _setting(model, tokenizer) as setting:
        cold, ours = Runner(NoCache(setting)), Runner(Ours(setting))
        cold.serve(prompt)
        for repeat in range(1 + _REPEATS):
            ours.serve(prompt, measured=repeat > 0)
        ours.contestant.stop()
        job = {"tiny": args.tiny, "model": args.model, "dtype": args.dtype, "tokens": prompt.tokens}
        command = [sys.executable, "-m", "mlx_cache.bench.restarted", str(setting.folder)]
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
    return table


def _misses(args: argparse.Namespace, model: Any, tokenizer: Any) -> Table:
    from mlx_cache.bench.contestants import NoCache, Ours, Prompt
    from mlx_cache.bench.racing import Runner

    with _setting(model, tokenizer) as setting:
        plain, ours = Runner(NoCache(setting)), Runner(Ours(setting))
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
