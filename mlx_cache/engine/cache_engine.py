"""``CacheEngine``: the public face of the cache for one mlx-lm model."""

import logging
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generation_stream, wired_limit

from mlx_cache.backends.mlx import MLXBackend
from mlx_cache.engine import batch, exchange, generation
from mlx_cache.engine.base import Engine
from mlx_cache.engine.binding import Binding
from mlx_cache.engine.core import Core, PathLike, Salt
from mlx_cache.engine.options import Options
from mlx_cache.engine.request import Request
from mlx_cache.engine.reuse import Explanation, Hit, Reuse, refusal_in
from mlx_cache.engine.route import Route
from mlx_cache.engine.tokens import as_tokens
from mlx_cache.errors import CacheError, InputError, UnsupportedError
from mlx_cache.inputs.sizes import Size
from mlx_cache.layers import ModelCacheConfig

logger = logging.getLogger("mlx_cache")

Prompt = str | Sequence[int] | mx.array


class CacheEngine(Engine):
    """Generates as mlx-lm does, without computing again what it has computed before.

    It keeps state in memory, and also in ``cache_dir`` and on the ``remote`` server if they are
    given. Limits are bytes, or text such as "4GB". ``model_id`` stands for the model's content, on
    the caller's word. ``options`` are mlx-lm's, and ``salt``, ``store``, ``compiled`` and
    ``compressor``. Threads may share an engine.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        cache_dir: PathLike | None = None,
        memory_limit: Size | None = None,
        disk_limit: Size | None = None,
        remote: str | None = None,
        block_size: int = 256,
        model_id: str | None = None,
    ) -> None:
        self._model = model  # the binding does not keep it alive
        self._core = Core(
            MLXBackend(),
            cache_dir=cache_dir,
            memory_limit=memory_limit,
            disk_limit=disk_limit,
            remote=remote,
            block_size=block_size,
        )
        self._binding = Binding(self._core, model, tokenizer, model_id)

    @property
    def config(self) -> ModelCacheConfig:
        return self._binding.target.snapshot().layout.config

    def generate(self, prompt: Prompt, verbose: bool = False, **options: Any) -> str:
        return generation.collect(self.stream_generate(prompt, **options), verbose)

    def stream_generate(
        self, prompt: Prompt, **options: Any
    ) -> Generator[generation.CachedResponse, None, None]:
        return generation.responses(self._binding, self._binding.tokenizer, prompt, options)

    def generate_step(
        self, prompt: Prompt, **options: Any
    ) -> Generator[tuple[int, mx.array], None, None]:
        """Each token with its log-probabilities. It needs no tokenizer."""
        return generation.steps(self._binding, prompt, options)

    def batch_generate(
        self, prompts: Sequence[Prompt], **options: Any
    ) -> batch.CachedBatchResponse:
        return batch.batch_generate(self._binding, self._binding.tokenizer, prompts, **options)

    def prefill(self, prompt: Prompt, pin: bool = False, **options: Any) -> Reuse:
        """Warm the cache with the whole prompt. A pinned prompt is never evicted."""
        route = self._route(prompt, options)
        if pin and not route.options.store:
            raise InputError("pin cannot be combined with store=False")
        if refusal := route.refusal():
            if pin:
                raise UnsupportedError(f"cannot pin the prompt: {refusal}")
            return self._core.record(Reuse.bypassed(len(route.tokens), refusal))
        request = self._prefill(route, options.get("prompt_progress_callback"))
        if pin and not route.pin():
            why = refusal_in(request.reuse) or (
                f"its {len(route.tokens)} tokens do not fit within memory_limit or disk_limit, "
                "beside what is pinned already"
            )
            raise CacheError(f"cannot pin the prompt: {why}")
        return request.reuse

    def unpin(self, prompt: Prompt, **options: Any) -> bool:
        """Let a pinned prompt be evicted again. False if it was not pinned."""
        return self._route(prompt, options).unpin()

    def explain(self, prompt: Prompt, **options: Any) -> Explanation:
        """What the prompt would reuse. It reads no state, and changes nothing."""
        return self._route(prompt, options).explain()

    def fetch(self, tokens: Prompt, *, salt: Salt = None, max_kv_size: int | None = None) -> Hit:
        """Stock mlx-lm cache objects that hold the longest usable prefix; empty on a miss."""
        route = self._route(tokens, {"salt": salt, "max_kv_size": max_kv_size})
        if refusal := route.refusal():
            hit = Hit(route.new_cache(), Reuse.bypassed(len(route.tokens), refusal))
        else:
            hit, _ = route.fetch()
        self._core.record(hit.reuse)
        return hit

    def commit(
        self,
        tokens: Prompt,
        cache: Sequence[Any],
        *,
        salt: Salt = None,
        max_kv_size: int | None = None,
    ) -> None:
        """Store a cache that holds exactly those tokens. It stays the caller's."""
        route = self._route(tokens, {"salt": salt, "max_kv_size": max_kv_size})
        if route.refusal() is None:
            exchange.require_fit(route, cache, "the cache")
            if not route.commit(route.tokens, list(cache), resident=True):
                logger.info("not stored, since this model's state depends on how it was prefilled")

    def export_prompt_cache(
        self,
        path: PathLike,
        prompt: Prompt,
        *,
        metadata: dict[str, str] | None = None,
        **options: Any,
    ) -> None:
        """Write exactly that prompt's state as a file that mlx-lm's ``load_prompt_cache`` reads."""
        if not all(isinstance(text, str) for item in (metadata or {}).items() for text in item):
            raise InputError(f"metadata's keys and values must be text: {metadata!r}")
        route = self._supported_route(prompt, options)
        request = self._prefill(route, options.get("prompt_progress_callback"))
        exchange.export_file(route, request.cache, Path(path).expanduser(), metadata or {})

    def import_prompt_cache(
        self, path: PathLike, prompt: Prompt, *, salt: Salt = None, max_kv_size: int | None = None
    ) -> None:
        """Store the state in a file that mlx-lm's ``save_prompt_cache`` wrote for that prompt."""
        route = self._supported_route(prompt, {"salt": salt, "max_kv_size": max_kv_size})
        cache = exchange.import_file(route, Path(path).expanduser())
        if not route.commit(route.tokens, cache):
            raise UnsupportedError(
                f"cannot import {path}: this model's state depends on how it was prefilled"
            )

    def _route(self, prompt: Prompt, options: dict[str, Any]) -> Route:
        for name in ("input_embeddings", "prompt_cache"):
            if options.get(name) is not None:
                raise InputError(f"{name} is only for generating: what it holds has no key")
        tokens = as_tokens(prompt, self._binding.tokenizer)
        return Route(self._binding, tokens, Options.split(options)[0])

    def _supported_route(self, prompt: Prompt, options: dict[str, Any]) -> Route:
        route = self._route(prompt, options)
        if refusal := route.refusal():
            raise UnsupportedError(refusal)
        return route

    def _prefill(self, route: Route, on_step: Callable[[int, int], None] | None) -> Request:
        request, length = Request(route, self._binding.tokenizer), len(route.tokens)
        with wired_limit(route.target.model, [generation_stream]), mx.stream(generation_stream):
            request.prefill(on_step)
            request.feed(route.tokens[-1:])
            request.finish(())
            route.quantize(request.cache, route.options.quantized_kv_start)
        if on_step:
            on_step(length, length)
        return request
