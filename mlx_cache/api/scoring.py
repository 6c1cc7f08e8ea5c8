"""Scoring continuations of a prompt. The prompt is cached, and the continuations are not."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generation_stream, wired_limit

from mlx_cache.api.continuations import encode_pairs
from mlx_cache.errors import InputError, UnsupportedError
from mlx_cache.layers.state import Cache
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner, as_array
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.tokens import Tokens, require_in_vocabulary

_OPTIONS = ("salt", "store", "prefill_step_size")
# Up to this many uncached tokens run in one pass with the prompt's last. That saves a pass, and
# costs logits for each of them.
_JOINED_TOKENS = 128

Request = CachedRequest[MLXRunner]


@dataclass(frozen=True)
class Score:
    """How likely one continuation is after its prompt. Logarithms are natural."""

    logprob: float  # the sum of ``token_logprobs``
    token_logprobs: list[float]
    is_greedy: bool  # each of its tokens is the likeliest one at its place
    tokens: list[int]


def score(
    manager: StoreManager,
    tracked: TrackedModel,
    prompt: Any,
    continuations: Sequence[Any],
    given: dict[str, Any],
) -> list[Score]:
    options = Options.split(given)[0]
    if unfit := [name for name, value in given.items() if name not in _OPTIONS and _is_set(value)]:
        raise InputError(
            f"score takes no {unfit[0]}: a score is that of one plain pass through the model"
        )
    pairs = encode_pairs(prompt, continuations, tracked.tokenizer)
    runner = MLXRunner(tracked, options)
    # Text takes over the spaces at its prompt's end and ids do not, so there may be two prompts.
    by_prompt: dict[bytes, list[int]] = {}
    for idx, (tokens, ending) in enumerate(pairs):
        require_in_vocabulary(ending, runner.vocab_size, f"continuation {idx}")
        by_prompt.setdefault(tokens.tobytes(), []).append(idx)
    scores: dict[int, Score] = {}
    with wired_limit(runner.target.model, [generation_stream]), mx.stream(generation_stream):
        for indices in by_prompt.values():
            tokens, endings = pairs[indices[0]][0], [pairs[idx][1] for idx in indices]
            request = CachedRequest(manager, runner, tokens, salt=options.salt, store=options.store)
            scores.update(zip(indices, _score_all(request, endings), strict=True))
    return [scores[idx] for idx in range(len(pairs))]


def process_prompt(
    manager: StoreManager, tracked: TrackedModel, tokens: Tokens, step_tokens: int
) -> tuple[mx.array, Cache]:
    """Return the next token's log-probabilities, (1, vocabulary), and a cache that holds the whole
    prompt. Raises ``UnsupportedError`` if it must go without the cache."""
    runner = MLXRunner(tracked, Options(prefill_step_size=step_tokens))
    if why := runner.refusal(len(tokens)) or _why_split_matters(runner, len(tokens)):
        raise UnsupportedError(why)
    request = CachedRequest(manager, runner, tokens)
    _restore(request)
    return _prefill(request), request.cache


def _is_set(option: Any) -> bool:
    return option is not None and option is not False


def _score_all(request: Request, endings: list[Tokens]) -> list[Score]:
    runner, length = request.runner, len(request.tokens)
    if not request.refusal:
        request.bypass_if(_why_split_matters(runner, length + max(map(len, endings)) - 1))
    _restore(request)
    if request.is_bypassed:
        return [_score_in_one_pass(request, ending) for ending in endings]
    first = _prefill(request)
    return [_score_from_state(request, first, ending) for ending in endings]


def _why_split_matters(runner: MLXRunner, num_tokens: int) -> str | None:
    limit = runner.schedule.split_limit
    if limit is None or num_tokens <= limit:
        return None
    return f"past token {limit} this model minds where a pass is split: {runner.split_cause}"


def _restore(request: Request) -> None:
    request.require_feedable()
    request.expect_other_endings()
    request.restore()


def _prefill(request: Request) -> mx.array:
    """Run the rest of the prompt and store it. Gives the log-probabilities of the next token."""
    runner, tokens, length = request.runner, request.tokens, len(request.tokens)
    is_short = length - request.position <= min(_JOINED_TOKENS, runner.schedule.step)
    # In a pipeline, another rank may have layers that need a checkpoint before the last token.
    if is_short and not runner.needs_checkpoint and runner.ranks.size == 1:
        logprobs = _logprobs(runner, request.cache, tokens[request.position :], last=1)
        request.on_prefill(length, {})
        request.finish(resident=False)
        return logprobs
    with request.ending_early_on_error():
        request.prefill(length - 1)
    request.finish(resident=False)
    return _logprobs(runner, request.cache, tokens[-1:])


def _score_from_state(request: Request, first: mx.array, ending: Tokens) -> Score:
    """Score one continuation on its own copy of the state, which is freed before the next."""
    runner, step = request.runner, request.runner.schedule.step
    inputs, targets, picks = ending[:-1], ending[1:], [_pick(first, ending[:1])]
    cache = copy.deepcopy(request.cache) if len(inputs) else []
    for start in range(0, len(inputs), step):
        logprobs = _logprobs(runner, cache, inputs[start : start + step])
        picks.append(_pick(logprobs, targets[start : start + step]))
    return _joined(picks, ending)


def _score_in_one_pass(request: Request, ending: Tokens) -> Score:
    runner, inputs = request.runner, np.concatenate([request.tokens, ending[:-1]])
    logprobs = _logprobs(runner, runner.new_cache(), inputs, last=len(ending))
    return _joined([_pick(logprobs, ending)], ending)


def _logprobs(runner: MLXRunner, cache: Cache, tokens: Tokens, last: int = 0) -> mx.array:
    """Run one pass. Return float32 log-probabilities for each token, or the ``last`` few."""
    logits = runner.target.model(as_array(tokens)[None], cache=cache)[0, -last:].astype(mx.float32)
    logprobs: mx.array = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    mx.eval(logprobs)
    mx.clear_cache()
    return logprobs


def _pick(logprobs: mx.array, targets: Tokens) -> tuple[list[float], bool]:
    """Return each target's log-probability, and whether all of them are the likeliest."""
    ids = as_array(targets)
    picked = mx.take_along_axis(logprobs, ids[:, None], axis=-1)[:, 0]
    return np.array(picked).tolist(), bool(mx.array_equal(mx.argmax(logprobs, axis=-1), ids))


def _joined(picks: list[tuple[list[float], bool]], ending: Tokens) -> Score:
    logprobs = [logprob for part, _ in picks for logprob in part]
    return Score(sum(logprobs), logprobs, all(greedy for _, greedy in picks), ending.tolist())
