"""batch_generate on many short prompts that nothing has stored, beside mlx-lm's."""

import argparse
import random
from typing import Any

import mlx_lm

import mlx_cache
from mlx_cache.bench.report import Cell, Progress, Spread, Table, in_turn, milliseconds
from mlx_cache.bench.subject import add_model_arguments, load_subject, positive

# How many tokens all prompts share, and the range of each one's own.
WORKLOADS = {"short": (0, 8, 32), "one opening": (24, 8, 32), "longer": (0, 64, 192)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--prompts", type=positive, default=64)
    parser.add_argument("--max-tokens", type=positive, default=16)
    parser.add_argument("--repeats", type=positive, default=5)


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    model, tokenizer = load_subject(args)
    note = f"{args.prompts} prompts, {args.max_tokens} tokens each; {args.repeats} runs."
    table, draw = Table("Batches", note=note), random.Random(0)
    for name, (shared, least, most) in WORKLOADS.items():
        progress(name)
        opening, lengths = draw.choices(range(8, 200), k=shared), range(least, most)
        prompts = [
            opening + draw.choices(range(8, 200), k=draw.choice(lengths))
            for _ in range(args.prompts)
        ]
        table.rows.append({"prompts": name} | _measure(model, tokenizer, prompts, args))
    return [table]


def _measure(
    model: Any, tokenizer: Any, prompts: list[list[int]], args: argparse.Namespace
) -> dict[str, Cell]:
    answers = set()

    def generate(library: Any) -> None:
        # A new salt each time, so that nothing is stored for these prompts.
        salted = {"salt": random.randbytes(8)} if library is mlx_cache else {}
        found = library.batch_generate(
            model, tokenizer, prompts, max_tokens=args.max_tokens, **salted
        )
        answers.add(tuple(found.texts))

    generate(mlx_cache)  # which makes the trials
    theirs, ours = in_turn(
        [mlx_lm, mlx_cache], lambda library, _: milliseconds(generate, library), args.repeats
    )
    return {
        "mlx-lm, ms": Spread.of(theirs),
        "mlx-cache, ms": Spread.of(ours),
        "ratio": Spread.of_ratios(ours, theirs),
        "same text": len(answers) == 1,
    }
