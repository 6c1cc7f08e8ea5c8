"""Generation by masked diffusion, with low-confidence remasking (LLaDA)."""

import math
from collections.abc import Callable, Iterable
from itertools import groupby, takewhile
from typing import Any

import mlx.core as mx

from mlx_cache import checks
from mlx_cache.diffusion.feature_cache import FeatureCache
from mlx_cache.diffusion.masked_denoiser import Batch, MaskedDenoiser, adapt, token_rows
from mlx_cache.errors import InputError

Sampler = Callable[[mx.array], mx.array]  # mlx-lm's: log-probabilities (N, vocabulary) to (N,)


def generate(
    model: Any,
    prompts: Batch,
    *,
    max_tokens: int | None = None,
    templates: Batch | None = None,
    cache: FeatureCache | None = None,
    block_length: int = 32,
    tokens_per_step: int = 1,
    cfg_scale: float = 0.0,
    sampler: Sampler | None = None,
    threshold: float | None = None,
    stop_tokens: Iterable[int] = (),
) -> list[list[int]]:
    """Generate ``max_tokens`` new tokens for each prompt, or fill its template's masks.

    Blocks are finished from the left. Each step commits a block's ``tokens_per_step`` most
    confident predictions, and any others more probable than ``threshold``. They are greedy without
    a ``sampler``. A response ends before its first stop token. The model is left as it was.
    """
    model = adapt(model)
    tokens_per_step = checks.whole("tokens_per_step", tokens_per_step)
    certain = 1.0 if threshold is None else checks.non_negative("threshold", threshold, maximum=1)
    if not isinstance(stop_tokens, Iterable):
        raise InputError(f"stop_tokens must be a list of token ids, not {stop_tokens!r}")
    stops = {checks.whole("a token in stop_tokens", token, 0) for token in stop_tokens}
    stops.discard(model.mask_id)
    prompts = token_rows("prompts", prompts, model.vocab_size)
    if (max_tokens is None) == (templates is None):
        raise InputError("pass either max_tokens, to generate, or templates, to fill their masks")
    if templates is None:
        templates = [[model.mask_id] * checks.whole("max_tokens", max_tokens)] * len(prompts)
    responses = token_rows("templates", templates, model.vocab_size)
    if len(responses) != len(prompts):
        raise InputError(f"there are {len(prompts)} prompts but {len(responses)} templates")
    denoiser = MaskedDenoiser(
        model, prompts, cache=cache, cfg_scale=cfg_scale, block_length=block_length
    )

    # A block-causal model's blocks start with the prompt, and the sampler's must be the same ones.
    pending = [
        _masks_by_block(response, model.mask_id, len(prompt) * model.block_causal, block_length)
        for prompt, response in zip(prompts, responses, strict=True)
    ]
    while any(pending):
        blocks = [left[0] if left else [] for left in pending]
        # Pad with a row that is wanted anyway: any other might make the model run another block.
        widest = max(blocks, key=len)
        rows = mx.array(
            [block + (block or widest)[:1] * (len(widest) - len(block)) for block in blocks]
        )
        tokens, confidences = _predict(denoiser(responses, rows), model.mask_id, sampler)
        for i, block in enumerate(blocks):
            ranked = sorted(
                zip(confidences[i], block, tokens[i], strict=False), key=lambda p: -p[0]
            )
            num_certain = sum(math.exp(logprob) > certain for logprob, _, _ in ranked)
            for _, row, token in ranked[: max(tokens_per_step, num_certain)]:
                responses[i][row] = token
                block.remove(row)
            pending[i] = [block for block in pending[i] if block]
            if pending[i] and not stops.isdisjoint(responses[i][: pending[i][0][0]]):
                pending[i] = []  # every mask before a stop token is filled
    return [list(takewhile(lambda token: token not in stops, row)) for row in responses]


def _masks_by_block(response: list[int], mask_id: int, offset: int, length: int) -> list[list[int]]:
    masks = (row for row, token in enumerate(response) if token == mask_id)
    return [list(rows) for _, rows in groupby(masks, lambda row: (offset + row) // length)]


def _predict(logits: mx.array, mask_id: int, sampler: Sampler | None) -> tuple[Any, Any]:
    """Return a token other than the mask for each row, and its log-probability, as nested lists."""
    logprobs = logits.astype(mx.float32).flatten(0, 1)
    logprobs[:, mask_id] = -mx.inf
    logprobs -= mx.logsumexp(logprobs, axis=-1, keepdims=True)
    tokens = sampler(logprobs) if sampler else logprobs.argmax(axis=-1)
    confidences = mx.take_along_axis(logprobs, tokens[:, None], axis=-1)
    return tokens.reshape(logits.shape[:2]).tolist(), confidences.reshape(logits.shape[:2]).tolist()
