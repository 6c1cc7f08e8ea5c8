"""What KV compression costs in quality: passkey retrieval and perplexity.

Every method starts from the same exact prefill, and then runs as it would in a request. Answers
are fed a token at a time; one counts as retrieved if greedy decoding would have given all of it.
``max_kv_size`` changes the prefill itself, so it does its own. The text is Python's reference
manual, which comes with the interpreter.
"""

from __future__ import annotations

import argparse
import copy
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from mlx_cache.bench.report import Cell, Progress, Table
from mlx_cache.errors import InputError
from mlx_cache.loading.models import DTYPE_CHOICES, load_model

if TYPE_CHECKING:
    import mlx.core as mx

PERCENTS = (50, 25, 10)
HIDDEN_PERCENT = 25  # the one share at which the question is also kept from the compressor
FULL, RING = "full cache", "max_kv_size"
_BATCH_SIZE = 10
_NUM_QUERIES = 16  # tokens left out of the shared prefill, so that a compressor sees their queries

Trial = tuple[str, int, bool]  # method, percent kept, whether the question was hidden


@dataclass(frozen=True)
class Task:
    """Prompts of one length, each ending in ``question_tokens``, and what should follow them."""

    prompts: list[list[int]]
    answers: list[list[int]]
    question_tokens: int = 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=DTYPE_CHOICES, default="auto")
    parser.add_argument("--prompt-tokens", type=int, default=400, help="length of each prompt")
    parser.add_argument("--passkeys", type=int, default=30, help="number of passkey prompts")
    parser.add_argument("--texts", type=int, default=8, help="number of texts for perplexity")
    parser.add_argument("--scored-tokens", type=int, default=32, help="tokens scored in each text")


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    least = {"prompt_tokens": 210, "passkeys": 1, "texts": 1, "scored_tokens": 1}
    for name, bound in least.items():
        if (value := getattr(args, name)) < bound:
            raise InputError(f"--{name.replace('_', '-')} must be at least {bound}, not {value}")
    model, tokenizer = load_model(args.model, args.dtype)
    return measure(model, tokenizer, args, progress)


def measure(
    model: Any, tokenizer: Any, args: argparse.Namespace, progress: Progress
) -> list[Table]:
    from mlx_lm.models.cache import make_prompt_cache

    from mlx_cache.decode import ImportanceCompressor
    from mlx_cache.decode.compression import check_compressible

    check_compressible(model, make_prompt_cache(model), ImportanceCompressor(args.prompt_tokens))
    length = args.prompt_tokens
    passages = _passages(tokenizer, length + args.scored_tokens)
    passkeys = _passkeys(tokenizer, passages, args.passkeys, length)
    prose = [next(passages) for _ in range(args.texts)]
    texts = Task([text[:length] for text in prose], [text[length:] for text in prose])

    retrieved: dict[Trial, int] = defaultdict(int)
    for trial, right, _ in _outcomes(model, passkeys, lambda now: progress(f"passkeys {now}")):
        retrieved[trial] += right
    loss: dict[Trial, float] = defaultdict(float)
    for trial, _, nats in _outcomes(model, texts, lambda now: progress(f"texts {now}")):
        loss[trial] += nats / (args.texts * args.scored_tokens)

    rows: list[dict[str, Cell]] = [
        {
            "method": method,
            "kept %": percent,
            "rows": length * percent // 100,
            "passkeys, question visible": retrieved[method, percent, False],
            "passkeys, question hidden": retrieved.get((method, percent, True)),
            "perplexity": math.exp(nats),
        }
        for (method, percent, _), nats in loss.items()
    ]
    note = (
        f"{args.passkeys} passkey prompts, and {args.texts} texts with {args.scored_tokens} "
        f"tokens scored; each prompt has {length} tokens. Visible: the prompt was compressed with "
        "its question. Hidden: it was compressed first, and asked afterwards."
    )
    return [Table(f"KV compression: {args.model}", rows, note)]


def _passages(tokenizer: Any, num_tokens: int) -> Iterator[list[int]]:
    words = " ".join(dict.fromkeys(topics[name] for name in sorted(topics))).split()
    chance = random.Random(0)
    if num_tokens >= len(words):
        raise InputError(f"the sample text is too short for passages of {num_tokens} tokens")
    while True:
        start = chance.randrange(len(words) - num_tokens)
        yield _encode(tokenizer, " ".join(words[start : start + num_tokens]))[:num_tokens]


def _passkeys(tokenizer: Any, passages: Iterator[list[int]], count: int, length: int) -> Task:
    """A five-digit key in each prompt, at depths spread evenly from the start to the end."""
    chance = random.Random(0)
    opening = _encode(tokenizer, "There is a pass key hidden in this text. Remember it.\n\n")
    question = _encode(tokenizer, "\n\nWhat is the pass key? The pass key is")
    task = Task([], [], len(question))
    for index in range(count):
        key = chance.randrange(10_000, 100_000)
        needle = _encode(tokenizer, f"\nThe pass key is {key}. Remember it.\n")
        filler = next(passages)[: length - len(opening) - len(needle) - len(question)]
        depth = len(filler) * (2 * index + 1) // (2 * count)
        task.prompts.append(opening + filler[:depth] + needle + filler[depth:] + question)
        task.answers.append(_encode(tokenizer, f" {key}"))
    return task


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False))


def _outcomes(model: Any, task: Task, progress: Progress) -> Iterator[tuple[Trial, int, float]]:
    """For each batch and trial: the answers that were right, and their loss in nats."""
    import mlx.core as mx

    for start in range(0, len(task.prompts), _BATCH_SIZE):
        prompts = mx.array(task.prompts[start : start + _BATCH_SIZE])
        answers = task.answers[start : start + _BATCH_SIZE]
        for trial, step, cache in _prefilled(model, prompts, task.question_tokens):
            progress(f"from {start + 1} of {len(task.prompts)}: {trial[0]}, {trial[1]}% kept")
            yield trial, *_score(step, cache, prompts[:, -1:], answers)


def _prefilled(
    model: Any, prompts: mx.array, question_tokens: int
) -> Iterator[tuple[Trial, Any, list[Any]]]:
    """Each trial's model, and its cache after all but the prompts' last token."""
    from mlx_lm.models.cache import make_prompt_cache

    from mlx_cache import decode
    from mlx_cache.decode.compression import compressing

    scorers: dict[str, decode.Scorer] = {
        "importance and redundancy": decode.RedundancyScorer(),
        "attention only": decode.AttentionScorer(),
        "first and recent": decode.RecencyScorer(),
        "random": decode.RandomScorer(),
    }
    length = prompts.shape[1]
    exact, done = make_prompt_cache(model), 0

    def compressed(percent: int, *cuts: int) -> Iterator[tuple[Trial, Any, list[Any]]]:
        for method, scorer in scorers.items():
            compressor = decode.ImportanceCompressor(length * percent // 100, scorer=scorer)
            with compressing(model, copy.deepcopy(exact), compressor) as (step, cache):
                _feed(step, cache, prompts, done, *cuts)
                yield (method, percent, len(cuts) > 1), step, cache

    if question_tokens:
        asked = length - question_tokens
        done = _feed(model, exact, prompts, done, asked - _NUM_QUERIES)
        yield from compressed(HIDDEN_PERCENT, asked, length - 1)
    done = _feed(model, exact, prompts, done, length - 1 - _NUM_QUERIES)
    full = copy.deepcopy(exact)
    _feed(model, full, prompts, done, length - 1)
    yield (FULL, 100, False), model, full
    for percent in PERCENTS:
        yield from compressed(percent, length - 1)
        # mlx-lm ignores max_kv_size for a model that has make_cache, so that is hidden from it.
        ring = make_prompt_cache(SimpleNamespace(layers=model.layers), length * percent // 100)
        _feed(model, ring, prompts, 0, length - 1)
        yield (RING, percent, False), model, ring


def _feed(step: Any, cache: list[Any], prompts: mx.array, start: int, *cuts: int) -> int:
    import mlx.core as mx

    for end in cuts:
        step(prompts[:, start:end], cache=cache)
        mx.eval([layer.state for layer in cache])
        start = end
    return start


def _score(
    step: Any, cache: list[Any], tokens: mx.array, answers: Sequence[list[int]]
) -> tuple[int, float]:
    import mlx.core as mx

    right, nats = mx.ones(len(answers), mx.bool_), mx.array(0.0)
    for index in range(max(map(len, answers))):
        logits = step(tokens, cache=cache)[:, -1].astype(mx.float32)
        over = mx.array([index >= len(answer) for answer in answers])
        tokens = mx.array([[answer[min(index, len(answer) - 1)]] for answer in answers])
        right &= over | (logits.argmax(-1) == tokens[:, 0])
        losses = mx.logsumexp(logits, -1) - mx.take_along_axis(logits, tokens, -1)[:, 0]
        nats += mx.where(over, 0, losses).sum()
        mx.eval(right, nats)
    return int(right.sum()), float(nats)
