"""``batch_generate``, in the shape that mlx-lm gives it."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, BatchResponse
from mlx_lm.generate import batch_generate as stock_batch_generate
from mlx_lm.generate_utils import BatchCountersSnapshot

from mlx_cache import checks
from mlx_cache.api import own_cache
from mlx_cache.api.entry_points import uncached
from mlx_cache.engine.core import Limits
from mlx_cache.engine.jobs import Job, Output, Prompt, Started, Token
from mlx_cache.engine.offline import fastest_batching, run_offline
from mlx_cache.engine.sampling import Sampling
from mlx_cache.errors import InputError
from mlx_cache.models.measuring import default_total_nbytes
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.agreement import digest_of
from mlx_cache.reuse.keys import Salt
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.report import Reuse
from mlx_cache.tokens import as_tokens, require_in_vocabulary


@dataclass
class CachedBatchResponse(BatchResponse):
    """mlx-lm's response, with one ``Reuse`` a prompt. ``stats`` counts only tokens that ran."""

    reuse: list[Reuse] = field(default_factory=list)


@dataclass
class _Reply:
    """Collects what the engine says of one prompt."""

    reuse: Reuse = field(init=False)
    drawn: list[Token] = field(default_factory=list)
    cache: Any = None

    def hear(self, output: Output) -> None:
        if isinstance(output, Token):
            self.drawn.append(output)
        elif isinstance(output, Started):
            self.reuse = output.reuse

    @property
    def tokens(self) -> list[Token]:
        """The reply without its end token, as mlx-lm gives it."""
        return [each for each in self.drawn if each.finish != "stop"]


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
    for each in tokens:
        require_in_vocabulary(each, runner.vocab_size)
    is_list = isinstance(max_tokens, Iterable) and not isinstance(max_tokens, str)
    given = list(max_tokens) if is_list else [max_tokens] * len(tokens)  # type: ignore[arg-type]
    lengths = [checks.whole("max_tokens", length) for length in given]
    if len(lengths) != len(tokens):
        raise InputError(f"max_tokens must be one number for all, or one a prompt: {max_tokens}")
    if len(set(runner.ranks.gather(repr([lengths, *map(digest_of, tokens)])))) > 1:
        raise InputError("the ranks were given different prompts")
    model = runner.target.model

    if (
        refusal := _why_unusable(prompt_caches, len(tokens), runner) or _refusal(runner)
    ) or not tokens:
        lists = [each.tolist() for each in tokens]
        flags = (verbose, return_prompt_caches, return_token_ids, return_logprobs)
        plain = uncached(
            stock_batch_generate,
            model,
            tokenizer,
            lists,
            prompt_caches,
            lengths,
            *flags,
            **keywords,
        )
        reuse = [Reuse.bypassed(len(each), str(refusal)) for each in tokens]
        for report in reuse:
            manager.count(report)
        return CachedBatchResponse(**vars(plain), reuse=reuse)

    replies, started = [_Reply() for _ in tokens], BatchCountersSnapshot()
    # It never runs: it reads the options as mlx-lm does, and keeps the weights wired until closed.
    with contextlib.closing(BatchGenerator(model, stop_tokens=None, **keywords)) as settings:
        sampling = Sampling(
            sampler=keywords.get("sampler"),
            logits_processors=settings.logits_processors,
            top_logprobs=0 if return_logprobs else None,
        )
        jobs: list[Job] = []
        for each, length, reply in zip(tokens, lengths, replies, strict=True):
            job = Job(Prompt(each), reply.hear, length, sampling, salt, store, family=id(replies))
            job.stays_resident = len(tokens) - len(jobs) <= settings.completion_batch_size
            if return_prompt_caches:
                job.take_cache = functools.partial(setattr, reply, "cache")
            jobs.append(job)
        limits = Limits(
            manager.total_nbytes or default_total_nbytes(),
            step_s=None,
            max_running=settings.completion_batch_size,
            max_prefilling=settings.prefill_batch_size,
            batching=fastest_batching(runner, tokens),
            owns_device=False,
        )
        with mx.stream(settings.stream):
            core = run_offline(runner, manager, limits, jobs)
    reuse = [reply.reuse for reply in replies]
    ended = BatchCountersSnapshot(
        prompt_tokens=sum(each.prompt_tokens - 1 - each.cached_tokens for each in reuse),
        prompt_time=core.prefill_s,
        generation_tokens=sum(len(reply.drawn) for reply in replies),
        generation_steps=core.num_decode_steps,
        decode_time=core.decode_s,
    )
    stats = BatchCountersSnapshot.between(started, ended)
    if verbose:
        print(
            f"[batch_generate] Prompt: {stats.prompt_tokens} tokens, {stats.prompt_tps:.3f} "
            f"tokens-per-sec, {sum(r.cached_tokens for r in reuse)} more cached\n[batch_generate] "
            f"Generation: {stats.generation_tokens} tokens, {stats.generation_tps:.3f} "
            "tokens-per-sec"
        )
    ids = [[token.id for token in reply.tokens] for reply in replies]
    return CachedBatchResponse(
        list(map(tokenizer.decode, ids)),
        stats,
        [reply.cache for reply in replies] if return_prompt_caches else None,
        ids if return_token_ids else None,
        [[token.logprob for token in r.tokens] for r in replies] if return_logprobs else None,
        reuse,
    )


def _refusal(runner: MLXRunner) -> str | None:
    """Say why the batch must be plain mlx-lm's. Under ``max_kv_size``, that batch drops the first
    tokens, which its single requests keep."""
    is_limited = runner.options.max_kv_size is not None and runner.schedule.split_limit is not None
    return runner.batch_refusal() if is_limited else runner.refusal(1)


def _why_unusable(caches: Any, num_prompts: int, runner: MLXRunner) -> str | None:
    """mlx-lm never writes to a batch's ``prompt_caches``, so empty ones are as good as none."""
    if caches and len(caches) != num_prompts:
        return "there is not one of the caller's prompt_caches a prompt"
    causes = (own_cache.why_unusable(cache, runner) for cache in caches or () if cache is not None)
    return next(filter(None, causes), None)
