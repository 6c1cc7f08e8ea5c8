"""Running one of mlx-lm's generators from a prefix hit, and committing what it adds."""

import contextlib
import weakref
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import (
    generation_stream,
    wired_limit,
)

from mlx_cache.decode.compiled import compiled_decoding, why_not_compiled
from mlx_cache.decode.compression import check_compressible, compressing
from mlx_cache.engine.binding import Binding
from mlx_cache.engine.options import Options
from mlx_cache.engine.reply import Reply
from mlx_cache.engine.request import Request
from mlx_cache.engine.reuse import Reuse
from mlx_cache.engine.route import Route
from mlx_cache.engine.tokens import Tokens, as_tokens
from mlx_cache.errors import UnsupportedError

# Starts one of mlx-lm's generators from a model, a prompt and keywords.
Start = Callable[..., Generator[Any, None, None]]
# What that generator yields, each with the request's reuse.
Items = Generator[tuple[Any, Reuse], None, None]


def resume(
    binding: Binding,
    tokenizer: Any,
    prompt: Any,
    given: dict[str, Any],
    start: Start,
    request: Request | None = None,
) -> Items:
    """Checks its input at once. The store is consulted when the first item is asked for."""
    options, keywords = Options.split(given)
    embeddings = keywords.get("input_embeddings")
    has_no_tokens = embeddings is not None and len(prompt) == 0
    tokens = np.empty(0, np.int64) if has_no_tokens else as_tokens(prompt, tokenizer)

    model = binding.target.model()  # kept alive from here on, as mlx-lm's generators keep it

    def run() -> Items:
        route = request.route if request else Route(binding, tokens, options)
        if options.compressor is not None:
            check_compressible(model, route.new_cache(), options.compressor)
        if embeddings is not None:
            refusal: str | None = "input_embeddings are not tokens, so they have no key"
        elif keywords.get("prompt_cache") is not None:
            refusal = "the caller gave a prompt_cache of their own"
        else:
            refusal = route.refusal()
        if refusal is None:
            yield from _cached(request or Request(route, tokenizer), keywords, start)
            return
        if options.compressor is not None:
            raise UnsupportedError(f"cannot compress this model's cache: {refusal}")
        refusal += ", so not compiled either" if options.compiled else ""
        count = len(tokens) if embeddings is None else len(embeddings)
        reuse = binding.core.record(Reuse.bypassed(count, refusal))
        with contextlib.closing(start(model, _array(tokens), **keywords)) as items:
            for item in items:
                yield item, reuse

    return run()


def _cached(request: Request, keywords: dict[str, Any], start: Start) -> Items:
    route = request.route
    stream = keywords.get("stream", generation_stream)
    reply = Reply(request)
    # The cycle collector clears this before it closes an abandoned generator. It can do that on
    # any thread, and under any lock, so such a generator must not commit.
    reply_ref = weakref.ref(reply, lambda _: None)
    with contextlib.ExitStack() as stack:
        with mx.stream(stream):
            model, cache = _prepare(request, keywords, stream, stack)
        keywords = _resumed(request, keywords) | {"prompt_cache": cache}
        items = start(model, _array(route.tokens[request.position :]), **keywords)
        stack.callback(_on_stream, stream, items.close)
        try:
            while True:
                # mlx-lm leaves its stream as the default while suspended; this puts ours back.
                with mx.stream(stream):
                    reply.before_step()
                    item = next(items, None)
                if item is None:
                    break
                finish_reason = getattr(item, "finish_reason", None)
                token = item[0] if isinstance(item, tuple) else item.token
                reply.add(token, is_end_token=finish_reason == "stop")
                if finish_reason:
                    break
                yield item, request.reuse
        except GeneratorExit:  # the reader stopped, with every token it saw fed already
            item = None
    if reply_ref() is not None:
        with mx.stream(stream):
            request.finish(reply.tokens, reply.checkpoints)
    if item is not None:
        yield item, request.reuse  # only now, since many readers stop at the last response


def _prepare(
    request: Request, keywords: dict[str, Any], stream: Any, stack: contextlib.ExitStack
) -> tuple[Any, Any]:
    """Prefill, and give the model and cache that mlx-lm is to go on with."""
    route, options = request.route, request.route.options
    model = route.target.model
    on_step = keywords.get("prompt_progress_callback") if options.draft_model is None else None
    if options.compressor is not None:
        return stack.enter_context(compressing(model, request.cache, options.compressor))
    if request.cuts or on_step:
        with wired_limit(model, [stream]):
            request.prefill(on_step)
    if options.compiled:
        if (why := why_not_compiled(model, request.cache, route.target.digest)) is None:
            decoding = compiled_decoding(model, request.cache, fingerprint=route.target.digest)
            return stack.enter_context(decoding)
        route.binding.warn_once(f"decoding without compilation: {why}")
        reason = "; ".join(filter(None, [request.reuse.reason, f"not compiled: {why}"]))
        request.reuse = route.binding.core.amend(replace(request.reuse, reason=reason))
    return model, request.cache


def _resumed(request: Request, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords, with callbacks that still see the whole prompt."""
    options, skipped = request.route.options, request.position
    if options.draft_model is not None:  # mlx-lm shows it to neither then
        return keywords
    keywords = dict(keywords)
    if report := keywords.get("prompt_progress_callback"):
        reported = options.compressor is None  # by the prefill, up to here

        def on_step(done: int, total: int) -> None:
            if done or not reported:
                report(skipped + done, skipped + total)

        keywords["prompt_progress_callback"] = on_step
    if skipped and (processors := keywords.get("logits_processors")):
        prefix = _array(request.route.tokens[:skipped])

        def process(tokens: mx.array, logits: mx.array) -> mx.array:
            tokens = mx.concatenate([prefix, tokens])
            for processor in processors:
                logits = processor(tokens, logits)
            return logits

        keywords["logits_processors"] = [process]
    return keywords


def _on_stream(stream: Any, call: Callable[[], Any]) -> Any:
    with mx.stream(stream):
        return call()


def _array(tokens: Tokens) -> mx.array:
    return mx.array(tokens.astype(np.int32))
