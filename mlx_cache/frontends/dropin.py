"""mlx-lm's three functions, each model with an engine of its own that dies with it."""

import os
import threading
import weakref
from collections.abc import Generator, Sequence
from typing import Any

from mlx_lm.generate import generation_stream

from mlx_cache.backends.mlx import MLXBackend
from mlx_cache.engine.manager import StoreManager
from mlx_cache.errors import InputError
from mlx_cache.frontends import batch, generation
from mlx_cache.frontends.cache_engine import CacheEngine, Prompt
from mlx_cache.runners.mlx_model import TrackedModel

# By id, because a module is a dict and cannot be a key. Neither part keeps its model alive.
_defaults: dict[int, tuple[StoreManager, TrackedModel]] = {}
_lock = threading.Lock()


def generate(
    model: Any, tokenizer: Any, prompt: Prompt, verbose: bool = False, **options: Any
) -> str:
    """``mlx_lm.generate``, cached in memory, and on disk if ``MLX_CACHE_DIR`` is set."""
    return generation.collect(stream_generate(model, tokenizer, prompt, **options), verbose)


def stream_generate(
    model: Any,
    tokenizer: Any,
    prompt: Prompt,
    max_tokens: int = 256,
    draft_model: Any = None,
    stream: Any = generation_stream,
    *,
    engine: CacheEngine | None = None,
    **options: Any,
) -> Generator[generation.CachedResponse, None, None]:
    """``mlx_lm.stream_generate``, cached. Each response has a ``reuse``."""
    options |= {"max_tokens": max_tokens, "draft_model": draft_model, "stream": stream}
    return generation.responses(
        *_engine_parts(model, tokenizer, engine), tokenizer, prompt, options
    )


def batch_generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    *args: Any,
    engine: CacheEngine | None = None,
    **options: Any,
) -> batch.CachedBatchResponse:
    """``mlx_lm.batch_generate``, cached. The response has a ``reuse`` for each prompt."""
    return batch.batch_generate(
        *_engine_parts(model, tokenizer, engine), tokenizer, prompts, *args, **options
    )


def _engine_parts(
    model: Any, tokenizer: Any, engine: CacheEngine | None
) -> tuple[StoreManager, TrackedModel]:
    if engine is not None:
        if not isinstance(engine, CacheEngine) or engine._model is not model:
            raise InputError("engine= must be a CacheEngine made for this very model")
        return engine._manager, engine._tracked
    with _lock:
        if id(model) not in _defaults:
            manager = StoreManager(MLXBackend(), cache_dir=os.environ.get("MLX_CACHE_DIR") or None)
            _defaults[id(model)] = manager, TrackedModel(model, manager.store.backend, tokenizer)
            weakref.finalize(model, _defaults.pop, id(model), None)
        return _defaults[id(model)]
