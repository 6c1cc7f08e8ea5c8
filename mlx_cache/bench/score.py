"""Multiple-choice questions behind five examples, beside stock mlx_lm.evaluate."""

import argparse
import copy
import random
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cache.api.installing import Installation
from mlx_cache.bench.report import Progress, Table, milliseconds
from mlx_cache.bench.subject import add_model_arguments, load_subject, positive
from mlx_cache.dependencies import require
from mlx_cache.models.compat import replaced, wrapping_evaluation

_SHOTS = 5
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.5  # of a summed log-probability
_NAMES = ("Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jun")
_THINGS = ("lamp", "kettle", "violin", "map", "ladder", "basket", "clock", "hammer")
_PLACES = ("attic", "garden", "kitchen", "cellar", "barn", "library", "garage", "hall")


class Question(NamedTuple):
    prompt: str
    choices: list[str]
    answer: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--questions", type=positive, default=50, help="default: %(default)s")
    add("--prefix-tokens", type=positive, default=600, help="of the examples (default: 600)")
    add("--whole", action="store_true", help="let stock prefill the examples for every question")


def run(args: argparse.Namespace, progress: Progress) -> list[Table]:
    require("lm_eval", extra="eval", purpose="this benchmark")
    model, tokenizer = load_subject(args)
    prefix, questions = make_questions(tokenizer, args.questions, args.prefix_tokens)
    return [_race(args, model, tokenizer, prefix, questions, progress)]


def make_questions(tokenizer: Any, count: int, prefix_tokens: int) -> tuple[str, list[Question]]:
    """Return the examples' text, of about that many tokens, and questions that each begin with
    it."""
    draw = random.Random(0)

    def question(num_facts: int) -> Question:
        names = draw.sample(_NAMES, len(_NAMES))
        facts = [
            (names[n % len(names)], draw.choice(_THINGS), draw.choice(_PLACES))
            for n in range(num_facts)
        ]
        story = " ".join(f"{who} left the {what} in the {where}." for who, what, where in facts)
        who, what, where = draw.choice(facts[-len(names) :])
        places = [where, *draw.sample([place for place in _PLACES if place != where], 3)]
        draw.shuffle(places)
        text = f"{story}\nQuestion: Where did {who} leave the {what}?\nAnswer:"
        return Question(text, [f" in the {place}" for place in places], places.index(where))

    prefix, num_facts = "", _SHOTS
    while not prefix or len(tokenizer.encode(prefix)) < prefix_tokens:
        shots = [question((num_facts + n) // _SHOTS) for n in range(_SHOTS)]
        prefix = "".join(f"{shot.prompt}{shot.choices[shot.answer]}\n\n" for shot in shots)
        num_facts += 1
    asked = (question(2) for _ in range(count))
    return prefix, [each._replace(prompt=prefix + each.prompt) for each in asked]


def _evaluation(model: Any, tokenizer: Any) -> Callable[[Sequence[Question]], Any]:
    """Return a function that scores questions with mlx_lm.evaluate. It gives a row for each."""
    from mlx_lm import evaluate

    with replaced(evaluate, "load", lambda *_, **__: (model, tokenizer)):
        harness = evaluate.MLXLM("", use_chat_template=False)

    def scores(questions: Sequence[Question]) -> Any:
        asked = [SimpleNamespace(args=(q.prompt, each)) for q in questions for each in q.choices]
        with replaced(evaluate, "tqdm", lambda items, **_: items):
            logprobs = [logprob for logprob, _ in harness.loglikelihood(asked)]
        return np.reshape(logprobs, (len(questions), -1))

    return scores


class _ChargedPrefix:
    """Stock would prefill the same examples for every question. This does so once, gives each
    question a copy of that state, and adds up the time that it has been spared."""

    def __init__(self, prefix: Sequence[int]) -> None:
        self._prefix, self._cache = list(prefix), None
        self.prefill_s = self.spared_s = 0.0

    def wrap(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def process(model: Any, tokenizer: Any, tokens: Any, step_tokens: int) -> Any:
            if list(tokens[: len(self._prefix)]) != self._prefix:  # cut to the context's length
                return stock(model, tokenizer, tokens, step_tokens)
            if self._cache is None:
                started = time.perf_counter()
                logprobs, self._cache = stock(model, tokenizer, self._prefix, step_tokens)
                mx.eval(logprobs)
                self.prefill_s = time.perf_counter() - started
            else:
                self.spared_s += self.prefill_s
            cache = copy.deepcopy(self._cache)
            logits = model(mx.array(tokens[len(self._prefix) :])[None], cache=cache)
            return nn.log_softmax(logits[:, -1].astype(mx.float32)), cache

        return process


def _race(
    args: argparse.Namespace,
    model: Any,
    tokenizer: Any,
    prefix: str,
    questions: list[Question],
    progress: Progress,
) -> Table:
    from mlx_lm import evaluate

    scores_of, found = _evaluation(model, tokenizer), []
    scores_of([questions[0]._replace(prompt="To warm up:")])
    shared = tokenizer.encode(prefix.rstrip())
    charged = _ChargedPrefix(shared)
    progress("Stock mlx_lm.evaluate")
    with wrapping_evaluation(evaluate, (lambda stock: stock) if args.whole else charged.wrap):
        stock_s = milliseconds(lambda: found.append(scores_of(questions))) / 1e3 + charged.spared_s
    progress("mlx_lm.evaluate with mlx-cache")
    with Installation():
        ours_s = milliseconds(lambda: found.append(scores_of(questions))) / 1e3
    tolerance = _FLOAT32_TOLERANCE if _is_float32(model) else _HALF_TOLERANCE
    table = Table(f"{len(questions)} questions of 4 choices behind {len(shared):,} tokens")
    for name, seconds, scores in zip(("none", "mlx-cache"), (stock_s, ours_s), found, strict=True):
        difference = float(np.abs(scores - found[0]).max())
        table.rows.append(
            {
                "cache": name,
                "s": seconds,
                "× stock's time": seconds / stock_s,
                "accuracy": float(np.mean(scores.argmax(axis=1) == [q.answer for q in questions])),
                "largest difference": difference,
                "same scores": difference <= tolerance,
            }
        )
    table.note = "mlx-cache starts empty." + (
        f" Stock prefilled the examples once, in {charged.prefill_s:.3g} s, and is charged that "
        "time for every question."
    ) * bool(charged.spared_s)
    return table


def _is_float32(model: Any) -> bool:
    return bool(model(mx.array([[0]])).dtype == mx.float32)
