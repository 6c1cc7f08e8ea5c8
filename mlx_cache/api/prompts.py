"""Opening and warming one prompt of an MLX model, for ``CacheEngine`` and the commands."""

from typing import Any

import mlx.core as mx
from mlx_lm.generate import generation_stream, wired_limit

from mlx_cache.chat.dated_pins import predecessors, take_over
from mlx_cache.chat.dialect import dialect_of
from mlx_cache.chat.templates import dates
from mlx_cache.errors import InputError
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse import warming
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.passes import UNBOUNDED
from mlx_cache.reuse.request import CachedRequest, OnStep
from mlx_cache.tokens import as_tokens


def open_prompt(
    manager: StoreManager,
    tracked: TrackedModel,
    prompt: Any,
    given: dict[str, Any],
    max_skipped: int = UNBOUNDED,
) -> CachedRequest[MLXRunner]:
    """Return a request for text or tokens, under the options ``given``. It has read nothing yet."""
    for name in ("input_embeddings", "prompt_cache"):
        if given.get(name) is not None:
            raise InputError(f"{name} is only for generating: what it holds has no key")
    tokens, options = as_tokens(prompt, tracked.tokenizer), Options.split(given)[0]
    runner = MLXRunner(tracked, options)
    return CachedRequest(
        manager, runner, tokens, salt=options.salt, store=options.store, max_skipped=max_skipped
    )


def replace_earlier_days(
    manager: StoreManager, request: CachedRequest[Any], *, is_pinned: bool
) -> bool:
    """Release the pins that hold the request's chat under an earlier date, and tell whether there
    were any. If the request ``is_pinned``, its own pin can then be found on a later day."""
    if not dialect_of(request.runner.tokenizer).template.traits.prints_date:
        return False
    earlier = (take_over if is_pinned else predecessors)(manager.store, request, dates.now(), None)
    for pin in earlier:
        manager.store.unpin(pin.chain)
    return bool(earlier)


def warm(
    manager: StoreManager, request: CachedRequest[Any], on_step: OnStep, *, pin: bool = False
) -> None:
    """Store the whole prompt, on the stream and with the wired memory that mlx-lm would use."""
    with (
        wired_limit(request.runner.target.model, [generation_stream]),
        mx.stream(generation_stream),
    ):
        warming.warm(manager, request, pin=pin, on_step=on_step)
