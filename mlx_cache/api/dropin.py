"""mlx-lm's functions. Each model has an engine of its own that dies with it, unless ``install``
has given all of them one store."""

import os
import threading
import weakref
from collections.abc import Generator, Sequence
from typing import Any

from mlx_lm.generate import generation_stream

from mlx_cache.api import generation, scoring
from mlx_cache.api.batch_generate import CachedBatchResponse, generate_batch
from mlx_cache.api.cache_engine import CacheEngine, ChatLike, PromptLike
from mlx_cache.api.installing import installed_manager
from mlx_cache.chat.prompts import without_chat
from mlx_cache.errors import CacheError, InputError, UnsupportedError, first_line
from mlx_cache.models.libraries import require_text_model
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.store.backends.mlx import MLXBackend
from mlx_cache.tokens import as_tokens

# By id, because a module is a dict and cannot be a key. Neither keeps its model alive.
_managers: dict[int, StoreManager] = {}
_tracked: dict[int, TrackedModel] = {}
_lock = threading.Lock()


def generate(
    model: Any, tokenizer: Any, prompt: PromptLike | ChatLike, verbose: bool = False, **options: Any
) -> str:
    """Call ``mlx_lm.generate``, cached in memory, and on disk if ``MLX_CACHE_DIR`` is set."""
    return generation.collect(stream_generate(model, tokenizer, prompt, **options), verbose)


def stream_generate(
    model: Any,
    tokenizer: Any,
    prompt: PromptLike | ChatLike,
    max_tokens: int = 256,
    draft_model: Any = None,
    stream: Any = generation_stream,
    *,
    engine: CacheEngine | None = None,
    **options: Any,
) -> Generator[generation.CachedResponse, None, None]:
    """Call ``mlx_lm.stream_generate`` through the cache. Each response has a ``reuse``."""
    manager, tracked = engine_parts(model, tokenizer, engine)
    notes = manager.store.notes
    prompt, options = without_chat(prompt, options, tokenizer, notes, wants_reply=True)
    options |= {"max_tokens": max_tokens, "draft_model": draft_model, "stream": stream}
    return generation.responses(manager, tracked, tokenizer, prompt, options)


def generate_step(
    prompt: PromptLike,
    model: Any,
    stream: Any = generation_stream,
    *,
    engine: CacheEngine | None = None,
    **options: Any,
) -> Generator[tuple[int, Any], None, None]:
    """Call ``mlx_lm.generate.generate_step`` through the cache."""
    return generation.steps(
        *engine_parts(model, None, engine), prompt, options | {"stream": stream}
    )


def batch_generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[PromptLike],
    *args: Any,
    engine: CacheEngine | None = None,
    **options: Any,
) -> CachedBatchResponse:
    """Call ``mlx_lm.batch_generate`` through the cache. Each prompt gets a ``reuse``."""
    return generate_batch(
        *engine_parts(model, tokenizer, engine), tokenizer, prompts, *args, **options
    )


def process_prompt(model: Any, tokenizer: Any, prompt: PromptLike, step_tokens: int) -> Any:
    """Prefill a question through the cache, as ``mlx_lm.evaluate`` does before it scores."""
    parts = engine_parts(model, tokenizer, None)
    return scoring.process_prompt(*parts, as_tokens(prompt), step_tokens)


def engine_parts(
    model: Any, tokenizer: Any, engine: CacheEngine | None, kind: type[TrackedModel] = TrackedModel
) -> tuple[StoreManager, TrackedModel]:
    if kind is TrackedModel:
        require_text_model(model)
    if engine is not None:
        if not isinstance(engine, CacheEngine) or engine._model is not model:
            raise InputError("engine= must be a CacheEngine made for this very model")
        return engine._manager, engine._tracked
    key, manager = id(model), installed_manager()
    with _lock:
        if key not in _tracked:
            _tracked[key] = _track(kind, model, tokenizer)
            for table in (_tracked, _managers):
                weakref.finalize(model, table.pop, key, None)
        if manager is None and key not in _managers:
            folder = os.environ.get("MLX_CACHE_DIR") or None
            _managers[key] = StoreManager(MLXBackend(), cache_dir=folder)
        return manager or _managers[key], _tracked[key]


def _track(kind: type[TrackedModel], model: Any, tokenizer: Any) -> TrackedModel:
    try:
        return kind(model, MLXBackend(), tokenizer)
    except CacheError:
        raise
    except Exception as error:  # from the model's own code
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UnsupportedError(f"cannot learn what this model caches: {cause}") from error
