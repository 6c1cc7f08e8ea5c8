"""Driving a request through one of mlx-lm's generators for a single sequence."""

import contextlib
import weakref
from collections.abc import Callable, Generator
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generation_stream, wired_limit

from mlx_cache.api import own_cache
from mlx_cache.api.drafting import DraftingModel
from mlx_cache.decode.compiled import compiled_decoding, why_not_compiled
from mlx_cache.decode.compression import compressing
from mlx_cache.engine.drafts.speculation import Speculation
from mlx_cache.models.runner import MLXRunner, as_array
from mlx_cache.reuse.passes import UNBOUNDED
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.store import Cause

# Starts one of mlx-lm's generators from a model, a prompt and keywords.
Start = Callable[..., Generator[Any, None, None]]


class _Sentinel:
    """Anything that can have a weak reference."""


def resume(
    request: CachedRequest[MLXRunner],
    keywords: dict[str, Any],
    start: Start,
    on_prefilled: Callable[[], object] = bool,
) -> Generator[Any, None, None]:
    """Yield what ``start`` would for the whole prompt, from a request that has been restored."""
    stream = keywords.get("stream", generation_stream)
    # The cycle collector clears this reference before it closes an abandoned generator. It can
    # do that on any thread, and under any lock, so such a generator must not commit.
    sentinel = _Sentinel()
    is_reachable = weakref.ref(sentinel, lambda _: None)
    held_back, num_tokens, has_ended = None, 0, False
    with request.ending_early_on_error(), contextlib.ExitStack() as stack:
        with mx.stream(stream):
            model, cache = _prefill(request, keywords, stream, stack)
            on_prefilled()
            if model is request.runner.target.model and (
                drafting := _drafting(request, keywords, stack)
            ):
                model = drafting
        keywords = _resumed(request, keywords) | {"prompt_cache": cache}
        model, keywords = quantizing(model, request.runner, keywords)
        items = start(model, as_array(request.inputs[request.position :]), **keywords)
        stack.callback(_on_stream, stream, items.close)
        with contextlib.suppress(GeneratorExit):  # the reader stopped; what it saw has been fed
            while True:
                # mlx-lm leaves its stream as the default while suspended; this puts ours back.
                with mx.stream(stream):
                    request.before_step()
                    item = next(items, None)
                if item is None:
                    break
                finish_reason, num_tokens = getattr(item, "finish_reason", None), num_tokens + 1
                token = item[0] if isinstance(item, tuple) else item.token
                request.on_token(token, is_end_token=finish_reason == "stop")
                if finish_reason and num_tokens > 1:
                    held_back = item  # commit first, since many readers stop at this one
                    break
                yield item
            has_ended = True  # a reader that stops early may do so on one rank only
    if has_ended:
        _on_stream(stream, request.confirm_reply)
    if is_reachable() is not None:
        _on_stream(stream, request.finish if num_tokens else request.end_early)
    request.release_cache()
    if held_back is not None:
        yield held_back


def _prefill(
    request: CachedRequest[MLXRunner],
    keywords: dict[str, Any],
    stream: Any,
    stack: contextlib.ExitStack,
) -> tuple[Any, Any]:
    """Prefill all but the last token, and give the model and cache that mlx-lm goes on with."""
    runner = request.runner
    options, model, digest = runner.options, runner.target.model, runner.target.digest
    on_step = keywords.get("prompt_progress_callback")
    if options.compressor is not None:
        rest = as_array(request.inputs[request.position :])
        return stack.enter_context(compressing(model, request.cache, options.compressor, rest))
    # Held to the reply's end, so that mlx-lm finds the weights wired and leaves them so.
    stack.enter_context(wired_limit(model, [stream]))
    if (callers_cache := keywords.get("prompt_cache")) is not None:
        own_cache.move_into(callers_cache, request)
    request.prefill(len(request.tokens) - 1, on_step)
    if callers_cache is not None:
        request.end_early()  # store it now: from the first token on, its owner may change it
    if options.compiled:
        why = "the model is shared out among several processes" if runner.ranks.size > 1 else None
        if (why := why or why_not_compiled(model, request.cache, digest)) is None:
            step, cache = stack.enter_context(compiled_decoding(model, request.cache, digest))
            request.hide_cache(step.runtime.export_state)
            return step, cache
        runner.tracked.warn_once(f"decoding without compilation: {why}")
        request.report(*request.reasons, Cause.NOT_COMPILED.of(why))
    return model, request.cache


def _drafting(
    request: CachedRequest[MLXRunner], keywords: dict[str, Any], stack: contextlib.ExitStack
) -> DraftingModel | None:
    """Return a stand-in for the model that drafts, until the stack closes. The owner of a
    ``prompt_cache`` may read it after any token, and ranks that sample apart might draft apart."""
    runner, cache, options = request.runner, request.cache, request.runner.options
    is_apart = keywords.get("prompt_cache") is not None or runner.ranks.size > 1
    if is_apart or not (options.drafts or runner.has_drafter):
        return None
    limit = keywords.get("max_tokens", 256)
    speculation = Speculation(
        *(request, runner, cache, int(limit) if limit and 0 < limit < UNBOUNDED else UNBOUNDED),
        looks_up=options.drafts,
        max_model_tokens=options.num_draft_tokens,
        is_repeatable=keywords.get("sampler") is None,
    )
    if runner.has_drafter:
        speculation.verdict.measure(runner)
    request.lend_cache(speculation.settled_copy)
    stack.callback(request.adopt_cache, cache)
    stack.callback(_on_stream, keywords.get("stream", generation_stream), speculation.settle)
    return DraftingModel(runner, speculation)


def _resumed(request: CachedRequest[MLXRunner], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords for the rest of the prompt, with callbacks that still see all of it."""
    options, skipped, keywords = request.runner.options, request.position, dict(keywords)
    if request.embeddings is not None:
        keywords["input_embeddings"] = request.embeddings[skipped - len(request.tokens) :]
    for name in ("draft_model", "num_draft_tokens"):
        keywords.pop(name, None)
    if report := keywords.get("prompt_progress_callback"):
        reported = options.compressor is None  # by the prefill, up to here

        def on_step(done: int, total: int) -> None:
            if done or not reported:
                report(skipped + done, skipped + total)

        keywords["prompt_progress_callback"] = on_step
    if skipped and (processors := keywords.get("logits_processors")):
        prefix = as_array(request.inputs[:skipped])

        def process(tokens: mx.array, logits: mx.array) -> mx.array:
            tokens = mx.concatenate([prefix, tokens])
            for processor in processors:
                logits = processor(tokens, logits)
            return logits

        keywords["logits_processors"] = [process]
    return keywords


def quantizing(
    model: Any, runner: MLXRunner, keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the model and the keywords for mlx-lm. Where it would refuse ``kv_bits``, a stand-in
    for the model quantizes after each step."""
    if not runner.quantizes_beside_windows:
        return model, keywords
    cache = keywords.get("prompt_cache") or runner.new_cache()
    return _Quantizing(model, runner), keywords | {"kv_bits": None, "prompt_cache": cache}


class _Quantizing:
    def __init__(self, model: Any, runner: MLXRunner) -> None:
        self._model, self._runner, self.layers = model, runner, runner.target.model.layers

    def __call__(self, tokens: mx.array, cache: Any, input_embeddings: Any = None) -> mx.array:
        more = {} if input_embeddings is None else {"input_embeddings": input_embeddings}
        logits: mx.array = self._model(tokens, cache=cache, **more)
        self._runner.end_step(cache)
        return logits


def _on_stream(stream: Any, call: Callable[[], Any]) -> None:
    with mx.stream(stream):
        call()
