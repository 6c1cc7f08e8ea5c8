"""Stand-ins for the server's cache, its ``BatchGenerator`` and ``stream_generate``."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from mlx_cache.engine.keys import Images, Salt
from mlx_cache.engine.request import CachedRequest
from mlx_cache.engine.tokens import as_tokens
from mlx_cache.errors import CacheError
from mlx_cache.frontends import generation
from mlx_cache.frontends.batching import CachedBatch
from mlx_cache.frontends.prompt_cache import PromptCache
from mlx_cache.mlx_lm_compat import server as compat
from mlx_cache.runners.mlx_runner import MLXRunner


class ServerCache(PromptCache):
    """The server starts requests one at a time. ``open_request`` makes each, and the call that
    starts it takes it from here, so a call that has no request of its own fails."""

    is_stopping = False  # a request that is served alone then ends at its next step
    _opened: tuple[CachedRequest[MLXRunner], bool] | None = None
    _batch: "weakref.ref[CachedBatch] | None" = None

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return compat.server_generating_with(self._new_batch, self._stream_generate)

    def can_batch(self) -> bool:
        return self._runner(self._provider.model_key).batch_refusal() is None

    def open_request(
        self, prompt: list[int], key: list[int], salt: Salt, num_draft_tokens: int, *, alone: bool
    ) -> CachedRequest[MLXRunner]:
        self._opened = None
        runner = self._runner(
            self._provider.model_key, not alone, num_draft_tokens=num_draft_tokens
        )
        images = None if key is prompt else Images.BY_URL
        request = CachedRequest(self._manager, runner, as_tokens(key), salt=salt, images=images)
        if key is not prompt:
            request.inputs = as_tokens(prompt)
            request.bypass_if("a draft model cannot see images" if runner.draft else None)
        request.require_feedable()
        self._opened = request, alone
        return request

    def take_request(self) -> CachedRequest[MLXRunner]:
        opened, self._opened = self._opened, None
        assert opened is not None, "the server started a request that it had not tokenized"
        return opened[0]

    def fetch_nearest_cache(
        self, model: Any, tokens: Sequence[int], *, salt: Salt = None
    ) -> tuple[Any, Sequence[int]]:
        assert self._opened is not None, "the server fetched a prompt that it had not tokenized"
        request, alone = self._opened
        if alone:  # a batch restores a request when it admits it
            request.restore()
        return request.cache, tokens[request.position :]

    def insert_cache(self, *state: Any, **keywords: Any) -> None:
        """The server calls this when a reply has been sent. Each request stores its own state."""
        if batch := self._batch and self._batch():
            batch.commit_finished()

    def trim_to(self, **limits: Any) -> None:
        """``--prompt-cache-bytes`` is the memory limit already."""

    def _new_batch(self, model: Any, **keywords: Any) -> CachedBatch:
        batch = _ServerBatch(self, model, **keywords)
        self._batch = weakref.ref(batch)
        return batch

    def _stream_generate(
        self, tokenizer: Any, input_embeddings: Any, **given: Any
    ) -> Iterator[Any]:
        request = self.take_request()
        request.embeddings = input_embeddings
        keywords = {k: v for k, v in given.items() if k not in ("model", "prompt", "prompt_cache")}
        report = keywords["prompt_progress_callback"]

        def on_step(done: int, total: int) -> None:
            if self.is_stopping:
                raise CacheError("the server is stopping")
            report(done, total)

        keywords["prompt_progress_callback"] = on_step
        with contextlib.closing(
            generation.resumed_responses(request, tokenizer, keywords)
        ) as items:
            for response in items:
                yield response
                if self.is_stopping:
                    raise CacheError("the server is stopping")


class _ServerBatch(CachedBatch):
    """With the rest of the methods that the server calls."""

    prompt_cache_nbytes = 0  # read only to call trim_to

    def __init__(self, cache: ServerCache, model: Any, **keywords: Any) -> None:
        super().__init__(model, **keywords)
        self._cache = cache

    def insert_segments(self, segments: Any, caches: Any, all_tokens: Any, **settings: Any) -> Any:
        return [self.add(self._cache.take_request(), **settings)]

    def extract_cache(self, uids: Sequence[int]) -> dict[int, Any]:
        return {}
