"""Replaying a trace, and how much of what an unlimited cache would skip each contestant skips."""

import argparse
import bisect
import statistics
from typing import Any

import numpy as np

from mlx_cache.bench.contestants import APC, LRU, BenchRequest, NoCache, Ours, OursInMemory, setting
from mlx_cache.bench.prompts import prompt_of
from mlx_cache.bench.racing import Runner
from mlx_cache.bench.report import Progress, Table
from mlx_cache.bench.subject import cache_nbytes
from mlx_cache.bench.workloads import WorkloadTurn
from mlx_cache.errors import InputError
from mlx_cache.store.tiers.entry import common_prefix


def replay(
    args: argparse.Namespace,
    turns: list[WorkloadTurn],
    model: Any,
    tokenizer: Any,
    progress: Progress,
) -> Table:
    prompts = []
    for number, turn in enumerate(turns, 1):  # now, and not after a long run
        try:
            prompts.append(prompt_of(tokenizer, turn))
        except InputError as error:
            raise InputError(f"{args.trace}, request {number}: {error}") from None
    budget = args.room and int(args.room * _conversation_nbytes(model, prompts))
    checked = set(np.linspace(0, len(prompts) - 1, args.sample, dtype=int).tolist())
    ideal, seen = 0, list[bytes]()
    with setting(model, tokenizer, budget_nbytes=budget) as place:
        kinds = [OursInMemory if budget else Ours, LRU, *[APC] * APC.serves(model)]
        oracle = Runner(NoCache(place))
        runners = [Runner(kind(place)) for kind in kinds]
        for idx, prompt in enumerate(prompts):
            if idx % 50 == 0:
                progress(f"Request {idx + 1:,} of {len(prompts):,}")
            replies = [each.serve(prompt) for each in (*runners, *[oracle] * (idx in checked))]
            ideal += _longest_match(seen, prompt.tokens[:-1])
            bisect.insort(seen, np.array(prompt.tokens + replies[0], np.int64).tobytes())
        rows = [oracle.finish(oracle.replies)]
        for runner in runners:
            rows.append(runner.finish(oracle.replies, sorted(checked)))
            rows[-1]["% of unlimited"] = 100 * runner.skipped / ideal if ideal else None
    total = sum(len(prompt.tokens) for prompt in prompts)
    note = (
        f"An unlimited cache would skip {ideal:,} of {total:,} tokens. No cache ran {len(checked)} "
        "of the requests, and the tokens are compared on those."
    )
    if budget:
        note += f" Memory is limited to {budget / 1e6:,.1f} MB, and mlx-cache has no disk."
    title = f"{len(prompts):,} requests on {args.tiny or args.model}"
    return Table(title, [{"workload": "trace", **row} for row in rows], note)


def _conversation_nbytes(model: Any, prompts: list[BenchRequest]) -> int:
    """Return the median size of a conversation's live cache at its longest."""
    longest: dict[int, int] = {}
    for prompt in prompts:
        longest[prompt.conversation] = max(longest.get(prompt.conversation, 0), len(prompt.tokens))
    return cache_nbytes(model, statistics.median_low(longest.values()))


def _longest_match(seen: list[bytes], tokens: list[int]) -> int:
    wanted = np.array(tokens, np.int64).tobytes()
    at = bisect.bisect_left(seen, wanted)
    return max((common_prefix(wanted, each) for each in seen[max(0, at - 1) : at + 1]), default=0)
