"""mlx-lm's generators, started from a prefix hit."""

import contextlib
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import (
    GenerationResponse,
    generate_step,
    generation_stream,
    stream_generate,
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
from mlx_cache.errors import InputError, UnsupportedError

# Starts one of mlx-lm's generators from a model, a prompt and keywords.
Start = Callable[..., Generator[Any, None, None]]


@dataclass
class CachedResponse(GenerationResponse):
    """mlx-lm's response. Its prompt figures count the skipped tokens too."""

    reuse: Reuse | None = None


def steps(binding: Binding, prompt: Any, given: dict[str, Any]) -> Generator[Any, None, None]:
    for name in ("draft_model", "num_draft_tokens"):
        if given.get(name) is not None:
            raise InputError(f"generate_step takes no {name}: use stream_generate")
    given = {k: v for k, v in given.items() if k not in ("draft_model", "num_draft_tokens")}

    def start(model: Any, rest: mx.array, **keywords: Any) -> Any:
        return generate_step(rest, model, **keywords)

    items = _generate(binding, binding.tokenizer, prompt, given, start)
    return _each(items, lambda item, reuse: item)


def responses(
    binding: Binding,
    tokenizer: Any,
    prompt: Any,
    given: dict[str, Any],
    request: Request | None = None,
) -> Generator[CachedResponse, None, None]:
    if tokenizer is None:
        raise InputError(
            "generating text needs a tokenizer: give the engine one, or use generate_step"
        )
    if given.get("max_tokens") == 0:
        raise InputError("max_tokens cannot be 0 (use -1 for no limit)")

    def start(model: Any, rest: mx.array, **keywords: Any) -> Any:
        return stream_generate(model, tokenizer, rest, **keywords)

    clock = _PromptClock()
    return _each(
        _generate(binding, tokenizer, prompt, given, start, request), clock.stamp, clock.start
    )


def collect(stream: Iterator[CachedResponse], verbose: bool) -> str:
    """The whole text; with ``verbose``, printed as it comes and followed by mlx-lm's figures."""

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


class _PromptClock:
    _started = 0.0
    _prompt_tps = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def stamp(self, response: GenerationResponse, reuse: Reuse) -> CachedResponse:
        self._prompt_tps = self._prompt_tps or reuse.prompt_tokens / (
            time.perf_counter() - self._started
        )
        whole = {"prompt_tokens": reuse.prompt_tokens, "prompt_tps": self._prompt_tps}
        return CachedResponse(**vars(response) | whole, reuse=reuse)


def _each(
    items: Generator[tuple[Any, Reuse], None, None],
    convert: Callable[[Any, Reuse], Any],
    on_start: Callable[[], None] = lambda: None,
) -> Generator[Any, None, None]:
    on_start()
    with contextlib.closing(items):
        for item, reuse in items:
            yield convert(item, reuse)


def _generate(
    binding: Binding,
    tokenizer: Any,
    prompt: Any,
    given: dict[str, Any],
    start: Start,
    request: Request | None = None,
) -> Generator[tuple[Any, Reuse], None, None]:
    """Checks its input at once. The store is consulted when the first item is asked for."""
    options, keywords = Options.split(given)
    embeddings = keywords.get("input_embeddings")
    has_no_tokens = embeddings is not None and len(prompt) == 0
    tokens = np.empty(0, np.int64) if has_no_tokens else as_tokens(prompt, tokenizer)

    model = binding.target.model()  # kept alive from here on, as mlx-lm's generators keep it

    def run() -> Generator[tuple[Any, Reuse], None, None]:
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


def _cached(
    request: Request, keywords: dict[str, Any], start: Start
) -> Generator[tuple[Any, Reuse], None, None]:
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
