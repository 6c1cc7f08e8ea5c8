"""The feature cache on the RoBERTa stand-in, beside no cache and rows picked at random."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_cache.bench.report import Progress, Table
from mlx_cache.diffusion import FeatureCache, ModelAdapter, generate

RESPONSE_TOKENS = 40  # infilling: the end of each text, in which ...
INFILL_MASKS = 10  # ... this many are masked at random
FREE_TOKENS = 16  # free generation: the end of the text, all masked


@dataclass(frozen=True)
class Case:
    prompt: list[int]
    template: list[int]
    truth: list[int]


class RandomRows(FeatureCache):
    """The baseline: as many rows, picked without looking."""

    def reset(self) -> None:
        super().reset()
        self._key = mx.random.key(0)

    def select(self, values: mx.array, cached: mx.array, count: int) -> mx.array:
        self._key, key = mx.random.split(self._key)
        scores = mx.random.uniform(shape=(values.shape[0], values.shape[2]), key=key)
        return mx.argsort(scores, axis=-1)[:, :count]


def make_case(tokens: list[int], mask_id: int, num_response: int, num_masks: int) -> Case:
    """Mask some of a text's last tokens, never the end marker. The text seeds the choice."""
    truth = tokens[-num_response:]
    masks = random.Random(sum(tokens)).sample(range(num_response - 1), num_masks)
    template = [mask_id if row in masks else token for row, token in enumerate(truth)]
    return Case(tokens[:-num_response], template, truth)


def measure(model: ModelAdapter, tokenizer: Any, texts: list[str], progress: Progress) -> Table:
    encoded = [tokenizer.encode(text) for text in texts]
    infill = [make_case(text, model.mask_id, RESPONSE_TOKENS, INFILL_MASKS) for text in encoded]
    free = [make_case(text, model.mask_id, FREE_TOKENS + 1, FREE_TOKENS) for text in encoded[::4]]
    table = Table(
        "Feature cache: RoBERTa-base as a stand-in denoiser",
        note="FeatureCache(100, 7, 1, 0.25), one text at a time, one token a step. Unchanged "
        "compares the masked tokens with the uncached run's, correct with the original text's.",
    )
    generate(model, [infill[0].prompt], max_tokens=2, cache=FeatureCache())  # warm up
    _compare(table, "infilling", model, infill, progress)
    _compare(table, "free generation", model, free, progress)
    return table


def _compare(
    table: Table, task: str, model: ModelAdapter, cases: Sequence[Case], progress: Progress
) -> None:
    caches = {"no cache": None, "V similarity": FeatureCache(), "random rows": RandomRows()}
    tallies = {name: _Tally() for name in caches}
    for index, case in enumerate(cases):
        progress(f"{task}, text {index + 1} of {len(cases)}")
        for name, cache in caches.items():  # by turns, so that drift meets all alike
            tallies[name].run(model, case, cache)
    plain = tallies["no cache"]
    for name, tally in tallies.items():
        table.rows.append(
            {
                "task": task,
                "method": name,
                "texts": len(cases),
                "masks": len(tally.filled),
                "rows recomputed %": 100 * tally.rows_computed / tally.rows_total,
                "unchanged %": _percent_equal(tally.filled, plain.filled),
                "correct %": _percent_equal(tally.filled, tally.truth),
                "time s": tally.seconds,
                "speedup": plain.seconds / tally.seconds,
            }
        )


class _Tally:
    def __init__(self) -> None:
        self.filled: list[int] = []
        self.truth: list[int] = []
        self.rows_computed = self.rows_total = 0
        self.seconds = 0.0

    def run(self, model: ModelAdapter, case: Case, cache: FeatureCache | None) -> None:
        started = time.perf_counter()
        (response,) = generate(
            model,
            [case.prompt],
            templates=[case.template],
            cache=cache,
            block_length=len(case.template),
        )
        self.seconds += time.perf_counter() - started
        masks = [row for row, token in enumerate(case.template) if token == model.mask_id]
        self.filled += [response[row] for row in masks]
        self.truth += [case.truth[row] for row in masks]
        every_row = len(masks) * len(model.layers) * (len(case.prompt) + len(response))
        self.rows_computed += cache.rows_computed if cache else every_row
        self.rows_total += every_row


def _percent_equal(tokens: list[int], others: list[int]) -> float:
    return 100 * sum(a == b for a, b in zip(tokens, others, strict=True)) / len(tokens)
