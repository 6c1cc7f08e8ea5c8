"""``batch_generate``, in the shape that mlx-lm gives it."""

import contextlib
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlx_lm.generate import BatchGenerator, BatchResponse
from mlx_lm.generate import batch_generate as stock_batch_generate
from mlx_lm.generate_utils import BatchStats

from mlx_cache import checks
from mlx_cache.api import own_cache
from mlx_cache.api.entry_points import uncached
from mlx_cache.api.padded_batch import CachedBatch
from mlx_cache.api.unpadded_batch import UnpaddedGeneration
from mlx_cache.errors import InputError
from mlx_cache.models.batching.batches import batching_verdict
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.keys import Salt
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.report import Reuse
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.reuse.sharing import SharedPrefixes
from mlx_cache.store import Cause
from mlx_cache.tokens import as_tokens


@dataclass
class CachedBatchResponse(BatchResponse):
    """mlx-lm's response, with one ``Reuse`` a prompt."""

    reuse: list[Reuse] = field(default_factory=list)


# Beyond either, padding and merging cost more than a kernel for each sequence and layer does.
# They are near where the two ways are equally fast on a CPU.
_MEAN_PADDING = 128
_MEAN_LENGTH = 512

_Request = CachedRequest[MLXRunner]
_Run = tuple[Iterator[Any], BatchStats]  # mlx-lm's responses, and the figures once they have ended


def generate_batch(
    manager: StoreManager,
    tracked: TrackedModel,
    tokenizer: Any,
    prompts: Sequence[Any],
    prompt_caches: Any = None,
    max_tokens: int | list[int] = 128,
    verbose: bool = False,
    return_prompt_caches: bool = False,
    return_token_ids: bool = False,
    return_logprobs: bool = False,
    *,
    salt: Salt = None,
    store: bool = True,
    **keywords: Any,
) -> CachedBatchResponse:
    if tokenizer is None:
        raise InputError("batch_generate needs a tokenizer: give the engine one")
    if isinstance(prompts, str):
        raise InputError("batch_generate takes a list of prompts, not one text")
    for name in ("compiled", "compressor"):
        if keywords.pop(name, None):
            raise InputError(f"{name} cannot be combined with a batch")
    keywords = checks.plain_integers(keywords)
    for name in keywords.keys() & {"prefill_batch_size", "completion_batch_size"}:
        checks.whole(name, keywords[name])
    shaping = {k: keywords[k] for k in ("prefill_step_size", "max_kv_size") if k in keywords}
    options = Options(salt=salt, store=store, **shaping)
    runner = MLXRunner(tracked, options, tokenizer)
    tokens = [as_tokens(prompt, tokenizer) for prompt in prompts]
    refusal = _why_unusable(prompt_caches, len(tokens), runner) or _refusal(runner)
    is_padded = bool(tokens) and not refusal and _pads(runner, list(map(len, tokens)))
    if is_padded:
        runner.prepare_for_padding()
    requests = [CachedRequest(manager, runner, each, salt=salt, store=store) for each in tokens]
    for request in requests:
        request.require_feedable()
    is_list = isinstance(max_tokens, Iterable) and not isinstance(max_tokens, str)
    given = list(max_tokens) if is_list else [max_tokens] * len(requests)  # type: ignore[arg-type]
    limits = [checks.whole("max_tokens", limit) for limit in given]
    if len(limits) != len(requests):
        raise InputError(f"max_tokens must be one number for all, or one a prompt: {max_tokens}")
    model = runner.target.model

    if refusal or not requests:
        lists = [request.tokens.tolist() for request in requests]
        flags = (verbose, return_prompt_caches, return_token_ids, return_logprobs)
        plain = uncached(
            stock_batch_generate, model, tokenizer, lists, prompt_caches, limits, *flags, **keywords
        )
        for request in requests:
            request.report(Cause.BYPASSED.of(refusal))
        return CachedBatchResponse(**vars(plain), reuse=[request.reuse for request in requests])

    replies: list[list[int]] = [[] for _ in requests]
    logprobs: list[list[float]] = [[] for _ in requests]
    caches: list[Any] = [None] * len(requests)
    run = _padded if is_padded else _unpadded
    with run(requests, limits, set(tokenizer.eos_token_ids), keywords) as (responses, stats):
        for response in responses:
            if response.finish_reason != "stop":
                replies[response.uid].append(response.token)
                if return_logprobs:
                    logprobs[response.uid].append(response.logprobs[response.token].item())
            if return_prompt_caches:
                caches[response.uid] = response.prompt_cache
    reuse = [request.reuse for request in requests]
    if verbose:
        print(
            f"[batch_generate] Prompt: {stats.prompt_tokens} tokens, {stats.prompt_tps:.3f} "
            f"tokens-per-sec, {sum(r.cached_tokens for r in reuse)} more cached\n[batch_generate] "
            f"Generation: {stats.generation_tokens} tokens, {stats.generation_tps:.3f} "
            "tokens-per-sec"
        )
    return CachedBatchResponse(
        [tokenizer.decode(reply) for reply in replies],
        stats,
        caches if return_prompt_caches else None,
        replies if return_token_ids else None,
        logprobs if return_logprobs else None,
        reuse,
    )


def _pads(runner: MLXRunner, lengths: Sequence[int]) -> bool:
    """Whether mlx-lm's padded batch is the faster way for prompts of these lengths, and exact."""
    mean = statistics.fmean(lengths)
    is_faster = max(lengths) - mean <= _MEAN_PADDING and mean <= _MEAN_LENGTH
    return is_faster and runner.ranks.size == 1 and batching_verdict(runner).allows_padding


@contextlib.contextmanager
def _padded(
    requests: Sequence[_Request], limits: Sequence[int], stops: set[int], keywords: dict[str, Any]
) -> Iterator[_Run]:
    def responses() -> Iterator[Any]:
        while any(reports := batch.next()):
            yield from reports[1]

    model = requests[0].runner.target.model
    batch = CachedBatch(model, requests, stop_tokens=[[token] for token in stops], **keywords)
    with contextlib.closing(batch), batch.generator.stats() as stats:
        for request, limit in zip(requests, limits, strict=True):
            batch.add(request, max_tokens=[limit])
        yield responses(), stats


@contextlib.contextmanager
def _unpadded(
    requests: Sequence[_Request], limits: Sequence[int], stops: set[int], keywords: dict[str, Any]
) -> Iterator[_Run]:
    runner = requests[0].runner
    # Until it is closed, the generator keeps the weights wired.
    generator = BatchGenerator(runner.target.model, stop_tokens=None, **keywords)
    with contextlib.closing(generator):
        prefixes = None  # sharing cuts a prefill where prompts part, which some models mind
        if runner.schedule.split_limit is None:
            prefixes = SharedPrefixes(requests, generator.completion_batch_size)
        generation = UnpaddedGeneration(runner, generator, stops, prefixes)
        with generation.stats() as stats:
            yield generation.responses(requests, limits), stats


def _refusal(runner: MLXRunner) -> str | None:
    """Why the batch must be plain mlx-lm's. Under ``max_kv_size``, mlx-lm's batch drops the first
    tokens, which its single requests keep."""
    is_limited = runner.options.max_kv_size is not None and runner.schedule.split_limit is not None
    return runner.batch_refusal() if is_limited else runner.refusal(1)


def _why_unusable(caches: Any, num_prompts: int, runner: MLXRunner) -> str | None:
    """mlx-lm never writes to a batch's ``prompt_caches``, so empty ones are as good as none."""
    if caches and len(caches) != num_prompts:
        return "there is not one of the caller's prompt_caches a prompt"
    causes = (own_cache.why_unusable(cache, runner) for cache in caches or () if cache is not None)
    return next(filter(None, causes), None)
