"""``CacheEngine``: the public face of the cache for one model."""

import logging
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_cache import checks
from mlx_cache.api import exchange, generation, scoring
from mlx_cache.api.batch_generate import CachedBatchResponse, generate_batch
from mlx_cache.api.chat_model import ChatModel
from mlx_cache.api.chats import ChatEngine
from mlx_cache.api.prompts import open_prompt, replace_earlier_days, warm
from mlx_cache.chat.prompts import is_chat, without_chat
from mlx_cache.errors import InputError
from mlx_cache.layers import ModelCacheConfig
from mlx_cache.models.libraries import is_vlm, require_text_model
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.keys import Salt
from mlx_cache.reuse.manager import PathLike, StoreManager
from mlx_cache.reuse.passes import UNBOUNDED
from mlx_cache.reuse.report import Explanation, Hit, Reuse
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.sizes import Size, format_size, parse_size
from mlx_cache.store.backends.mlx import MLXBackend

logger = logging.getLogger("mlx_cache")

PromptLike = str | Sequence[int] | mx.array
# A chat is a list of messages, the body of a request, or a file that holds either.
ChatLike = Sequence[dict[str, Any]] | dict[str, Any] | Path


class CacheEngine(ChatEngine):
    """Generates as mlx-lm does, without computing again what it has computed before.

    It keeps state in memory, and also in ``cache_dir`` and on the ``remote`` server if they are
    given. Limits are bytes, or text such as "4GB". ``total_memory`` bounds the weights, the running
    chats and the cache together. ``model_id`` stands for the model's content, on the caller's word.
    ``options`` are mlx-lm's, and ``salt``, ``store``, ``compiled`` and ``compressor``. Threads may
    share an engine.

    An engine for one of mlx-vlm's models takes its processor for a tokenizer, and generates through
    ``mlx_cache.vlm``. Its ``prefill``, ``unpin`` and ``explain`` take ``image=``.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        cache_dir: PathLike | None = None,
        total_memory: Size | None = None,
        memory_limit: Size | None = None,
        disk_limit: Size | None = None,
        remote: str | None = None,
        block_size: int = 256,
        model_id: str | None = None,
    ) -> None:
        self._model = model  # a TrackedModel does not keep it alive
        track: type[TrackedModel] = TrackedModel
        if is_vlm(model):
            from mlx_cache.models.vision.tracked import TrackedVLM

            track = TrackedVLM
        self._tracked = track(model, MLXBackend(), tokenizer, model_id)
        total_nbytes = None if total_memory is None else parse_size(total_memory, "total_memory")
        weights_nbytes = self._tracked.snapshot().nbytes if total_nbytes is not None else 0
        if total_nbytes is not None and total_nbytes <= weights_nbytes:
            weights, total = format_size(weights_nbytes), format_size(total_nbytes)
            raise InputError(f"the model's weights take {weights}, and total_memory is {total}")
        self._manager = StoreManager(  # last, since opening a folder evicts down to the limit
            self._tracked.backend,
            cache_dir=cache_dir,
            memory_limit=memory_limit,
            disk_limit=disk_limit,
            remote=remote,
            block_size=block_size,
        )
        if total_nbytes is not None:
            self._manager.total_nbytes = total_nbytes
            self._manager.cap_memory(self, total_nbytes - weights_nbytes)
        self._chat_model = ChatModel(model, self._tracked, self._manager)

    @property
    def config(self) -> ModelCacheConfig:
        return self._tracked.snapshot().layout.config

    def generate(self, prompt: PromptLike | ChatLike, verbose: bool = False, **options: Any) -> str:
        return generation.collect(self.stream_generate(prompt, **options), verbose)

    def stream_generate(
        self, prompt: PromptLike | ChatLike, **options: Any
    ) -> Generator[generation.CachedResponse, None, None]:
        tokenizer, notes = self._tracked.tokenizer, self._manager.store.notes
        prompt, options = without_chat(prompt, options, tokenizer, notes, wants_reply=True)
        return generation.responses(self._manager, self._text_model, tokenizer, prompt, options)

    def generate_step(
        self, prompt: PromptLike, **options: Any
    ) -> Generator[tuple[int, mx.array], None, None]:
        """Yield each token with its log-probabilities. This needs no tokenizer."""
        return generation.steps(self._manager, self._text_model, prompt, options)

    def batch_generate(self, prompts: Sequence[PromptLike], **options: Any) -> CachedBatchResponse:
        return generate_batch(
            self._manager, self._text_model, self._tracked.tokenizer, prompts, **options
        )

    def score(
        self, prompt: PromptLike, continuations: Sequence[PromptLike], **options: Any
    ) -> list[scoring.Score]:
        """Say how likely each continuation is after the prompt. Only the prompt is stored, and
        nothing is for a model that is bypassed or whose state depends on how a prefill is split."""
        return scoring.score(self._manager, self._text_model, prompt, continuations, options)

    def prefill(self, prompt: PromptLike | ChatLike, pin: bool = False, **options: Any) -> Reuse:
        """Warm the cache with the whole prompt. A pinned prompt is never evicted."""
        request = self._open_any(prompt, options)
        warm(self._manager, request, options.get("prompt_progress_callback"), pin=pin)
        if pin and is_chat(prompt):
            replace_earlier_days(self._manager, request, is_pinned=True)
        return request.reuse

    def unpin(self, prompt: PromptLike | ChatLike, **options: Any) -> bool:
        """Let a pinned prompt be evicted again. False if it was not pinned."""
        request = self._open_any(prompt, options)
        earlier = is_chat(prompt) and replace_earlier_days(self._manager, request, is_pinned=False)
        return request.unpin() or earlier

    def explain(self, prompt: PromptLike | ChatLike, **options: Any) -> Explanation:
        """Say what the prompt would reuse. This reads no state, and changes nothing."""
        return self._open_any(prompt, options).explain_on_all_ranks()

    def fetch(
        self,
        tokens: PromptLike,
        *,
        max_skipped: int | None = None,
        salt: Salt = None,
        max_kv_size: int | None = None,
    ) -> Hit:
        """Stock mlx-lm cache objects that hold the longest usable prefix, of at most
        ``max_skipped`` tokens; empty on a miss."""
        limit = UNBOUNDED
        if max_skipped is not None:
            limit = checks.whole("max_skipped", max_skipped, minimum=0)
        request = self._open(tokens, {"salt": salt, "max_kv_size": max_kv_size}, limit)
        request.expect_other_endings()
        request.restore()
        return Hit(request.cache, request.reuse, request.stops())

    def commit(
        self,
        tokens: PromptLike,
        cache: Sequence[Any],
        *,
        salt: Salt = None,
        max_kv_size: int | None = None,
    ) -> None:
        """Store a cache that holds exactly those tokens. It stays the caller's."""
        request = self._open(tokens, {"salt": salt, "max_kv_size": max_kv_size})
        if not request.refusal and request.has_same_tokens_on_all_ranks(request.tokens):
            exchange.require_fit(request, cache, "the cache")
            if not request.commit_cache(request.tokens, list(cache), resident=True):
                logger.info("not stored, since this model's state depends on how it was prefilled")

    def export_bundle(self, path: PathLike, prompt: PromptLike | ChatLike, **options: Any) -> None:
        """Warm the prompt, and write its entries to one file for ``import_bundle``."""
        request, on_step = self._open_any(prompt, options), options.get("prompt_progress_callback")
        exchange.export_bundle(self._manager, request, path, on_step)

    def export_prompt_cache(
        self,
        path: PathLike,
        prompt: PromptLike,
        *,
        metadata: dict[str, str] | None = None,
        **options: Any,
    ) -> None:
        """Write exactly that prompt's state as a file that mlx-lm's ``load_prompt_cache`` reads."""
        if not all(isinstance(text, str) for item in (metadata or {}).items() for text in item):
            raise InputError(f"metadata's keys and values must be text: {metadata!r}")
        request, on_step = self._open(prompt, options), options.get("prompt_progress_callback")
        exchange.export_file(self._manager, request, path, metadata or {}, on_step)

    def import_prompt_cache(
        self,
        path: PathLike,
        prompt: PromptLike,
        *,
        salt: Salt = None,
        max_kv_size: int | None = None,
    ) -> None:
        """Store the state in a file that mlx-lm's ``save_prompt_cache`` wrote for that prompt."""
        exchange.import_file(self._open(prompt, {"salt": salt, "max_kv_size": max_kv_size}), path)

    @property
    def _text_model(self) -> TrackedModel:
        require_text_model(self._model)
        return self._tracked

    def _open_any(self, prompt: Any, given: dict[str, Any]) -> CachedRequest[Any]:
        prompt, given = without_chat(
            prompt, given, self._tracked.tokenizer, self._manager.store.notes
        )
        if not is_vlm(self._model):
            return self._open(prompt, given)
        from mlx_cache.api.vlm import open_request

        return open_request(self._manager, self._tracked, prompt, given)

    def _open(
        self, prompt: PromptLike, given: dict[str, Any], max_skipped: int = UNBOUNDED
    ) -> CachedRequest[MLXRunner]:
        return open_prompt(self._manager, self._text_model, prompt, given, max_skipped)
