"""``generate_step``, ``stream_generate`` and ``generate``, in the shapes that mlx-lm gives them."""

import contextlib
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.generate import GenerationResponse, generate_step, stream_generate

from mlx_cache.engine.binding import Binding
from mlx_cache.engine.request import Request
from mlx_cache.engine.resuming import Items, resume
from mlx_cache.engine.reuse import Reuse
from mlx_cache.errors import InputError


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

    return _bare(resume(binding, binding.tokenizer, prompt, given, start))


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

    return _stamped(resume(binding, tokenizer, prompt, given, start, request))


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


def _bare(items: Items) -> Generator[Any, None, None]:
    with contextlib.closing(items):
        for item, _ in items:
            yield item


def _stamped(items: Items) -> Generator[CachedResponse, None, None]:
    started, prompt_tps = time.perf_counter(), 0.0
    with contextlib.closing(items):
        for response, reuse in items:
            prompt_tps = prompt_tps or reuse.prompt_tokens / (time.perf_counter() - started)
            whole = {"prompt_tokens": reuse.prompt_tokens, "prompt_tps": prompt_tps}
            yield CachedResponse(**vars(response) | whole, reuse=reuse)
