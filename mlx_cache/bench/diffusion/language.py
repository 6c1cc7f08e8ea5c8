"""The feature cache on the RoBERTa stand-in, beside no cache and rows picked at random."""

import random
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_cache.bench.diffusion.comparing import Sample, compare_samplers, percent_equal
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
    caches = {"no cache": None, "V similarity": FeatureCache(), "random rows": RandomRows()}
    methods = {name: partial(_fill, model, cache) for name, cache in caches.items()}
    for task, cases in (("infilling", infill), ("free generation", free)):
        truth = [token for case in cases for token in _at_masks(model, case, case.truth)]
        for row, tokens in zip(*compare_samplers(methods, cases, progress), strict=True):
            correct = percent_equal(tokens, truth)
            table.rows.append({"task": task, "masks": len(truth), **row, "correct %": correct})
    return table


def _fill(model: ModelAdapter, cache: FeatureCache | None, case: Case) -> Sample:
    [response] = generate(
        model, [case.prompt], templates=[case.template], cache=cache, block_length=len(case.truth)
    )
    filled = _at_masks(model, case, response)
    every_row = len(filled) * len(model.layers) * (len(case.prompt) + len(response))
    return Sample(filled, cache.rows_computed if cache else every_row)


def _at_masks(model: ModelAdapter, case: Case, response: list[int]) -> list[int]:
    return [response[row] for row, token in enumerate(case.template) if token == model.mask_id]
