"""The default benchmark's races. All but the misses are chats about one long document."""

import argparse
import json
import subprocess
from dataclasses import replace
from functools import partial
from typing import Any

from mlx_cache.bench.contestants import (
    APC,
    LRU,
    BenchRequest,
    Document,
    Live,
    NoCache,
    Ours,
    setting,
)
from mlx_cache.bench.prompts import prompt_of
from mlx_cache.bench.racing import Runner
from mlx_cache.bench.report import Cell, Progress, Spread, Table, in_turn
from mlx_cache.bench.subject import cache_nbytes, on_our_blas
from mlx_cache.bench.workloads import WORKLOADS, WorkloadTurn, play, prose

_REPEATS = 3
_SUBJECT = ("tiny", "model", "dtype", "tokenizer", "chat_template")


class ChatRaces:
    def __init__(
        self, args: argparse.Namespace, model: Any, tokenizer: Any, progress: Progress
    ) -> None:
        self._args, self._model, self._tokenizer, self._progress = args, model, tokenizer, progress
        self._name = args.tiny or args.model.rpartition("/")[2]
        length = args.prompt_tokens
        tokens = tokenizer.encode(prose(length // 5 + 1, 6), add_special_tokens=False)
        text = tokenizer.decode(tokens[:length])
        self._workloads = {name: partial(w, lambda *_: text) for name, w in WORKLOADS.items()}
        self._first = prompt_of(tokenizer, next(self._workloads["document"]()))
        opening = self._first.tokens[: self._first.segment_ends[0]]
        progress(f"Prefilling {len(opening):,} tokens on {self._name}")
        self._document = Document(model, opening)

    def workloads(self) -> Table:
        table = Table(
            f"Workloads on {self._name}",
            note=f"Each chat opens with {len(self._document.tokens):,} tokens, prefilled "
            f"once in {self._document.prefill_ms:,.0f} ms; a miss is charged that time. First "
            "tokens are medians (and extremes) over the requests that could hit.",
        )
        for name in WORKLOADS:
            self._progress(f"{self._name}: {name}")
            table.rows += [{"workload": name, **row} for row in self._race(name)]
        return table

    def repeated(self) -> Table:
        self._progress("A repeated prompt")
        prompt = replace(self._first, max_tokens=1)
        with setting(self._model, self._tokenizer, document=self._document) as place:
            cold, ours = Runner(NoCache(place)), Runner(Ours(place))
            cold.serve(prompt)
            for repeat in range(1 + _REPEATS):
                ours.serve(prompt, measured=repeat > 0)
            ours.contestant.stop()
            job = {name: getattr(self._args, name) for name in _SUBJECT} | {"tokens": prompt.tokens}
            command = [*on_our_blas("mlx_cache.bench.restarted"), str(place.folder)]
            restarts = [
                json.loads(subprocess.check_output(command, input=json.dumps(job).encode()))
                for _ in range(_REPEATS)
            ]
        runs: dict[str, Any] = {
            "no cache": (cold.first_token_ms, cold.replies),
            "memory": (ours.first_token_ms, ours.replies),
            "disk, in a new process": tuple(zip(*restarts, strict=True)),
        }
        table = Table(
            f"The same {len(prompt.tokens):,}-token prompt again",
            note="The cold run is timed once. Making the engine is timed, and loading is not.",
        )
        for source, (times, replies) in runs.items():
            spread, same = Spread.of(times), all(reply == cold.replies[0] for reply in replies)
            sooner = cold.first_token_ms[0] / spread.median
            table.rows.append(
                {"from": source, "first token ms": spread, "× sooner": sooner, "same tokens": same}
            )
        return table

    def misses(self) -> Table:
        self._progress("Misses")
        with setting(self._model, self._tokenizer) as place:
            plain, ours = Runner(NoCache(place)), Runner(Ours(place))

            def miss(runner: Runner, idx: int) -> None:
                text = self._tokenizer.encode(prose(12, idx))
                runner.serve(BenchRequest([10 + idx % 200, *text], 10))

            in_turn([ours, plain], miss, self._args.misses)
            ours.contestant.stop()
        table = Table(
            "A miss, with the disk on",
            note="Each ratio is mlx-cache's to plain mlx-lm's, on the same prompt.",
        )
        for what, field in (
            ("first token ms", "first_token_ms"),
            ("decode tok/s", "tokens_per_s"),
            ("whole call ms", "whole_ms"),
        ):
            theirs, mine = getattr(plain, field), getattr(ours, field)
            figures = {"mlx-lm": Spread.of(theirs), "mlx-cache": Spread.of(mine)}
            table.rows.append({"what": what, **figures, "ratio": Spread.of_ratios(mine, theirs)})
        return table

    def _race(self, name: str) -> list[dict[str, Cell]]:
        """Run a workload on each contestant. A salt keeps its conversations apart."""
        model, tokenizer, document = self._model, self._tokenizer, self._document
        room = cache_nbytes(model, len(document.tokens)) * 5 // 2  # for two chats of the three
        budget = room if name == "interleaved" else None
        with setting(model, tokenizer, budget_nbytes=budget, document=document) as place:
            kinds = [NoCache, Ours, LRU, Live, *[APC] * APC.serves(model)]
            runners = [Runner(kind(place)) for kind in kinds]

            def answer(turn: WorkloadTurn) -> str:
                prompt = replace(prompt_of(tokenizer, turn), salt=turn.conversation)
                for runner in runners:
                    if turn.restarts:
                        runner.restart()
                    runner.serve(prompt, measured=turn.measured)
                return str(tokenizer.decode(runners[0].replies[-1]))

            play(self._workloads[name](), answer)
            return [runner.finish(runners[0].replies) for runner in runners]
