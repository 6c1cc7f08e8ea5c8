"""``generate_step``, ``stream_generate`` and ``generate``, in the shapes that mlx-lm gives them."""

import contextlib
import functools
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import (
    GenerationResponse,
    generate_step,
    generation_stream,
    stream_generate,
)
from mlx_lm.models.cache import KVCache

from mlx_cache.api import own_cache
from mlx_cache.api.entry_points import uncached
from mlx_cache.api.resuming import Start, quantizing, resume
from mlx_cache.decode.compression import check_compressible
from mlx_cache.errors import InputError, UnsupportedError
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner, as_array
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.overlap import after_overlapping_prefills
from mlx_cache.reuse.report import Reuse
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.store import Cause
from mlx_cache.tokens import as_tokens

# What one of mlx-lm's generators yields, each with the request's reuse.
Items = Generator[tuple[Any, Reuse], None, None]


@dataclass
class CachedResponse(GenerationResponse):
    """mlx-lm's response. Its prompt figures count the skipped tokens too."""

    reuse: Reuse | None = None


def steps(
    manager: StoreManager, tracked: TrackedModel, prompt: Any, given: dict[str, Any]
) -> Generator[Any, None, None]:
    for name in ("draft_model", "num_draft_tokens"):
        if given.get(name) is not None:
            raise InputError(f"generate_step takes no {name}: use stream_generate")
    given = {k: v for k, v in given.items() if k not in ("draft_model", "num_draft_tokens")}
    given.setdefault("drafts", False)  # its callers often watch the model step by step
    return _bare(_generate(manager, tracked, tracked.tokenizer, prompt, given, _start_steps))


def responses(
    manager: StoreManager, tracked: TrackedModel, tokenizer: Any, prompt: Any, given: dict[str, Any]
) -> Generator[CachedResponse, None, None]:
    if tokenizer is None:
        raise InputError(
            "generating text needs a tokenizer: give the engine one, or use generate_step"
        )
    if given.get("max_tokens") == 0:
        raise InputError("max_tokens cannot be 0 (use -1 for no limit)")
    start = functools.partial(_start_responses, tokenizer)
    return _stamped(
        _generate(manager, tracked, tokenizer, prompt, given, start),
        given.get("draft_model") is not None,
    )


def collect(stream: Iterator[CachedResponse], verbose: bool) -> str:
    """Return the whole text. With ``verbose``, print it as it comes, and then mlx-lm's figures."""

    def say(text: str, end: str = "\n") -> None:
        if verbose:
            print(text, end=end, flush=True)

    rule = "=" * 10
    say(rule)
    pieces = []
    for last in stream:
        pieces.append(last.text)
        say(last.text, end="")
    cached = last.reuse.cached_tokens if last.reuse else 0
    say(
        f"\n{rule}\nPrompt: {last.prompt_tokens} tokens, {last.prompt_tps:.3f} tokens-per-sec, "
        f"{cached} cached\nGeneration: {last.generation_tokens} tokens, "
        f"{last.generation_tps:.3f} tokens-per-sec\nPeak memory: {last.peak_memory:.3f} GB"
    )
    return "".join(pieces)


def _start_steps(model: Any, rest: mx.array, **keywords: Any) -> Any:
    return uncached(generate_step, rest, model, **keywords)


def _start_responses(tokenizer: Any, model: Any, rest: mx.array, **keywords: Any) -> Any:
    return uncached(stream_generate, model, tokenizer, rest, **keywords)


def _generate(
    manager: StoreManager,
    tracked: TrackedModel,
    tokenizer: Any,
    prompt: Any,
    given: dict[str, Any],
    start: Start,
) -> Items:
    """Check the input at once. The store is consulted when the first item is asked for."""
    options, keywords = Options.split(given)
    embeddings = keywords.get("input_embeddings")
    has_no_tokens = embeddings is not None and len(prompt) == 0
    tokens = np.empty(0, np.int64) if has_no_tokens else as_tokens(prompt, tokenizer)
    model = tracked.model()  # kept alive from here on, as mlx-lm's generators keep it

    def run() -> Items:
        runner = MLXRunner(tracked, options, tokenizer)
        if options.kv_bits is not None:
            runner.spare_tokens = KVCache.step  # they may be restored only to be quantized
        stores = options.store and options.compressor is None
        request = CachedRequest(manager, runner, tokens, salt=options.salt, store=stores)
        if embeddings is None:
            request.require_feedable()
        if options.compressor is not None:
            check_compressible(model, runner.new_cache(), options.compressor)
            if runner.target.layout.group:
                raise UnsupportedError("cannot compress the cache of a model on several ranks")
            if refusal := runner.refusal(len(tokens)):
                raise UnsupportedError(f"cannot compress this model's cache: {refusal}")
        if embeddings is not None:
            request.bypass_if("input_embeddings are not tokens, so they have no key")
        elif keywords.get("prompt_cache") is not None and not request.refusal:
            request.bypass_if(own_cache.why_unusable(keywords["prompt_cache"], runner))
        if request.refusal:
            also = [Cause.NOT_COMPILED.of("the cache is bypassed")] if options.compiled else []
            count = len(tokens if embeddings is None else embeddings)
            request.report(request.refusal, *also, reuse=Reuse(count))
        with contextlib.ExitStack() as prefilling:
            if not request.refusal:
                prefilling.enter_context(after_overlapping_prefills(manager, request))
                with mx.stream(keywords.get("stream", generation_stream)):
                    request.restore()
            if request.is_bypassed:
                prefilling.close()
                own_model, own_keywords = quantizing(runner.target.model, runner, keywords)
                items = start(own_model, as_array(request.inputs), **own_keywords)
            else:
                items = resume(request, keywords, start, prefilling.close)
            with contextlib.closing(items):
                for item in items:
                    yield item, request.reuse

    return run()


def _bare(items: Items) -> Generator[Any, None, None]:
    with contextlib.closing(items):
        for item, _ in items:
            yield item


def _stamped(items: Items, has_draft_model: bool) -> Generator[CachedResponse, None, None]:
    started, prompt_tps, num_drafted = time.perf_counter(), 0.0, 0
    with contextlib.closing(items):
        for response, reuse in items:
            prompt_tps = prompt_tps or reuse.prompt_tokens / (time.perf_counter() - started)
            whole = {"prompt_tokens": reuse.prompt_tokens, "prompt_tps": prompt_tps}
            if has_draft_model and reuse.drafted_tokens > num_drafted:
                response.from_draft, num_drafted = True, reuse.drafted_tokens
            yield CachedResponse(**vars(response) | whole, reuse=reuse)
