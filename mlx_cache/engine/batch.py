"""Batches: mlx-lm's ``BatchGenerator``, with each prompt resumed from its own match."""

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, BatchResponse, generation_stream
from mlx_lm.generate import batch_generate as uncached_batch_generate

from mlx_cache.engine.binding import Binding
from mlx_cache.engine.core import Salt
from mlx_cache.engine.options import Options
from mlx_cache.engine.planner import plan_steps
from mlx_cache.engine.request import feed, plan_cuts
from mlx_cache.engine.reuse import Reuse
from mlx_cache.engine.route import Route
from mlx_cache.engine.tokens import as_tokens
from mlx_cache.errors import InputError
from mlx_cache.layers import state
from mlx_cache.layers.batches import unwind_rings
from mlx_cache.tiers.entry import common_prefix

_WORTH_SHARING = 8  # fewer tokens cost less to repeat in the batch than to run apart


@dataclass
class CachedBatchResponse(BatchResponse):
    """mlx-lm's response, with one ``Reuse`` a prompt."""

    reuse: list[Reuse] = field(default_factory=list)


@dataclass
class _Sequence:
    route: Route
    cache: state.Cache
    reuse: Reuse
    position: int
    reply: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Batcher(BatchGenerator):
    """mlx-lm's generator, made safe for segments of one token, which cuts and hits can leave."""

    def _next(self) -> Any:
        unwind_rings(self._prompt_batch.prompt_cache)
        return super()._next()


def batch_refusal(route: Route) -> str | None:
    """Why a batch cannot use the cache, if it cannot."""
    if route.split_limit is not None:
        return f"a batch splits the prefill, and this model minds where: {route.split_limit.cause}"
    if (refusal := route.refusal()) or not route.binding.target.padding_leaks(route.target):
        return refusal
    return "in mlx-lm, a batch's padding changes this model's state"


def segments(tokens: list[int], start: int, cuts: Sequence[int]) -> list[list[int]]:
    """The tokens from ``start`` on, in the pieces at whose ends a ``BatchGenerator`` reports."""
    edges = [start, *cuts, len(tokens)]
    return [tokens[a:b] for a, b in pairwise(edges)]


def batch_generate(
    binding: Binding,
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
    shaping = {k: keywords[k] for k in ("prefill_step_size", "max_kv_size") if k in keywords}
    options = Options(salt=salt, store=store, **shaping)
    routes = [Route(binding, as_tokens(prompt, tokenizer), options) for prompt in prompts]
    lists = [route.tokens.tolist() for route in routes]
    limits = [max_tokens] * len(lists) if isinstance(max_tokens, int) else list(max_tokens)
    if len(limits) != len(lists) or min(limits, default=1) < 1:
        raise InputError(f"max_tokens must be positive, one for all or one a prompt: {max_tokens}")
    model = binding.target.model()

    refusal = "the caller gave prompt_caches of their own" if prompt_caches else None
    if not routes or (refusal := refusal or batch_refusal(routes[0])):
        flags = (verbose, return_prompt_caches, return_token_ids, return_logprobs)
        plain = uncached_batch_generate(
            model, tokenizer, lists, prompt_caches, limits, *flags, **keywords
        )
        reuse = [
            binding.core.record(Reuse.bypassed(len(tokens), refusal or "")) for tokens in lists
        ]
        return CachedBatchResponse(**vars(plain), reuse=reuse)

    stops = [[token] for token in tokenizer.eos_token_ids]
    with contextlib.closing(Batcher(model, stop_tokens=stops, **keywords)) as generator:
        with mx.stream(keywords.get("stream") or generation_stream):
            sequences = _resume(routes)
        pieces = []
        for tokens, each in zip(lists, sequences, strict=True):
            cuts, _ = plan_cuts(each.route, each.position, each.reuse.matched_tokens, tokenizer)
            pieces.append(segments(tokens, each.position, cuts if store else ()))
        uids = generator.insert_segments(
            pieces,
            limits,
            caches=[each.cache for each in sequences],
            all_tokens=[
                tokens[: each.position] for tokens, each in zip(lists, sequences, strict=True)
            ],
        )
        for each in sequences:
            each.cache = []
        with generator.stats() as stats:
            _run(
                generator,
                dict(zip(uids, sequences, strict=True)),
                return_prompt_caches,
                return_logprobs,
            )
    reuse = [each.reuse for each in sequences]
    if verbose:
        print(
            f"[batch_generate] Prompt: {stats.prompt_tokens} tokens, {stats.prompt_tps:.3f} "
            f"tokens-per-sec, {sum(r.cached_tokens for r in reuse)} more cached\n[batch_generate] "
            f"Generation: {stats.generation_tokens} tokens, {stats.generation_tps:.3f} "
            "tokens-per-sec"
        )
    return CachedBatchResponse(
        [tokenizer.decode(each.reply) for each in sequences],
        stats,
        [each.cache for each in sequences] if return_prompt_caches else None,
        [each.reply for each in sequences] if return_token_ids else None,
        [each.logprobs for each in sequences] if return_logprobs else None,
        reuse,
    )


def _resume(routes: list[Route]) -> list[_Sequence]:
    """Fetch each prompt, and prefill once what several share beyond their matches."""
    sequences = []
    for route in routes:
        hit, _ = route.fetch(take_resident=route.options.store)
        sequences.append(_Sequence(route, hit.cache, hit.reuse, hit.reuse.cached_tokens))
    _share(sorted(sequences, key=lambda each: each.route.tokens.tobytes()))
    for each in sequences:
        each.route.binding.core.record(each.reuse)
    return sequences


def _share(ordered: list[_Sequence]) -> None:
    """In sorted order, the prompts that share a prefix are neighbours. Shortest prefixes first."""
    heads = [each.route.tokens[:-1].tobytes() for each in ordered]
    shared = [common_prefix(a, b) for a, b in pairwise(heads)]
    for length, idx in sorted((length, idx) for idx, length in enumerate(shared)):
        prefix = heads[idx][: length * ordered[idx].route.tokens.itemsize]
        group = [
            each
            for each, head in zip(ordered, heads, strict=True)
            if each.position <= length - _WORTH_SHARING and head.startswith(prefix)
        ]
        if len(group) < 2:
            continue
        first = max(group, key=lambda each: each.position)
        _advance(first, length)
        for each in group:
            if each is not first:
                each.cache = copy.deepcopy(first.cache)  # MLX copies no buffer for this
                skipped = each.reuse.cached_tokens + length - each.position
                reason = f"shared its first {length} tokens with another prompt of the batch"
                matched, tier = max(length, each.reuse.matched_tokens), each.reuse.tier or "memory"
                each.reuse = Reuse(each.reuse.prompt_tokens, matched, skipped, tier, reason)
            each.position = length


def _advance(each: _Sequence, end: int) -> None:
    route, position = each.route, each.position
    for cut in plan_steps(end + 1, position, route.options.prefill_step_size):
        feed(route.target.model, each.cache, route.tokens[position:cut])
        position = cut
        if route.options.store:
            route.offer(route.tokens[:cut], each.cache, promote=False)


def _run(
    generator: Any, sequences: dict[int, _Sequence], keep_caches: bool, keep_logprobs: bool
) -> None:
    def commit(each: _Sequence, tokens: Any, cache: state.Cache, **details: Any) -> None:
        if each.route.options.store:
            with mx.stream(generator.stream):
                each.route.offer(as_tokens(tokens), cache, **details)

    while any(reports := generator.next()):
        prefilled, generated = reports
        # Extracting copies a sequence's whole cache, so rows alone wait for the end.
        due = [r.uid for r in prefilled if r.end_of_segment and not r.end_of_prompt]
        due = [uid for uid in due if sequences[uid].route.needs_checkpoint]
        for uid, (cache, tokens) in generator.extract_cache(due).items():
            commit(sequences[uid], tokens, cache, promote=False)
        for response in generated:
            each = sequences[response.uid]
            if response.finish_reason != "stop":
                each.reply.append(response.token)
                if keep_logprobs:
                    each.logprobs.append(response.logprobs[response.token].item())
            if response.finish_reason is not None:
                commit(each, response.all_tokens, response.prompt_cache)
                each.cache = response.prompt_cache if keep_caches else []
