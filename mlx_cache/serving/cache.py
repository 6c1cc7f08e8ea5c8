"""Stand-ins for the server's cache, its ``BatchGenerator`` and ``stream_generate``."""

import contextlib
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from mlx_cache.engine.keys import Images, Salt
from mlx_cache.engine.request import CachedRequest
from mlx_cache.engine.reuse import Explanation, Reuse
from mlx_cache.frontends import generation
from mlx_cache.frontends.batching import CachedBatch
from mlx_cache.frontends.prompt_cache import PromptCache
from mlx_cache.inputs.tokens import as_tokens
from mlx_cache.mlx_lm_compat import server as compat
from mlx_cache.runners.mlx_runner import MLXRunner
from mlx_cache.serving.speed import PrefillSpeed
from mlx_cache.store import Cause, PrefixStore, Reason


class ServedRequest(CachedRequest[MLXRunner]):
    """It notes what the server reports of a restore."""

    speed: PrefillSpeed
    restore_s = restored_at = 0.0
    shows_text = False
    parting: Explanation | None = None  # where it left a stored prompt, if it may show text

    def restore(self) -> None:
        started = time.perf_counter()
        super().restore()
        if self.shows_text and any(reason.cause is Cause.PARTED for reason in self.reasons):
            self.parting = self.explain()
        self.restored_at = time.perf_counter()
        self.restore_s = self.restored_at - started


class UncountedRequest(CachedRequest[MLXRunner]):
    """A prefill for which no client waits, and which is therefore neither a hit nor a miss."""

    def report(self, *reasons: Reason, reuse: Reuse | None = None) -> None:
        self.reasons, self.reuse = list(reasons), (reuse or self.reuse).because(reasons)


class ServerCache(PromptCache):
    """The server starts requests one at a time. ``open_request`` makes each, and the call that
    starts it takes it from here, so a call that has no request of its own fails."""

    is_stopping = False  # work that is not batched then ends at its next step
    speed: PrefillSpeed  # the loaded model's
    _opened: tuple[CachedRequest[MLXRunner], bool] | None = None
    _batch: "weakref.ref[_ServerBatch] | None" = None

    @property
    def store(self) -> PrefixStore:
        return self._manager.store

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return compat.server_generating_with(self._new_batch, self._stream_generate)

    def on_load(self) -> bool:
        """Get ready for the provider's new model. False if a batch would change its state."""
        runner = self._runner(self._provider.model_key)
        runner.tracked.is_private = True
        self._manager.fit_memory(runner.weights_nbytes)
        self.speed = PrefillSpeed(runner)
        return runner.batch_refusal() is None

    def require_running(self, *progress: int) -> None:
        """Call on the generation thread. If the server is stopping, the batch's work is stored."""
        if self.is_stopping:
            if batch := self._batch and self._batch():
                batch.remove_all()
            raise compat.ServerStoppingError

    def open_request(
        self, prompt: list[int], key: list[int], *, alone: bool, num_draft_tokens: int, **how: Any
    ) -> ServedRequest:
        """``key`` is the prompt itself, or has a negative id in place of each image token."""
        self._opened = None
        runner = self._runner(
            self._provider.model_key, not alone, num_draft_tokens=num_draft_tokens
        )
        images = None if key is prompt else Images.BY_CONTENT
        request = ServedRequest(self._manager, runner, as_tokens(key), images=images, **how)
        if images:
            request.inputs = as_tokens(prompt)
            request.bypass_if("a draft model cannot see images" if runner.draft else None)
        request.require_feedable()
        request.speed, self._opened = self.speed, (request, alone)
        return request

    def open_uncounted(self, prompt: list[int], salt: Salt) -> UncountedRequest:
        drafted = self._provider.cli_args.num_draft_tokens
        runner = self._runner(self._provider.model_key, num_draft_tokens=drafted)
        return UncountedRequest(self._manager, runner, as_tokens(prompt), salt=salt)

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
            batch.on_reply_sent()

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
            self.require_running()
            report(done, total)

        keywords["prompt_progress_callback"] = on_step
        with contextlib.closing(
            generation.resumed_responses(request, tokenizer, keywords)
        ) as items:
            for response in items:
                yield response
                self.require_running()


class _ServerBatch(CachedBatch):
    """With the rest of the methods that the server calls."""

    prompt_cache_nbytes = 0  # read only to call trim_to
    hurries_first_tokens = True
    _num_unsent = 0  # of the replies that ended in the last step

    def __init__(self, cache: ServerCache, model: Any, **keywords: Any) -> None:
        super().__init__(model, **keywords)
        self._cache = cache

    def next(self) -> tuple[list[Any], list[Any]]:
        self._cache.require_running()
        try:
            reports = super().next()
        except BaseException:  # any array may hold garbage now, so nothing of it is stored
            self._running.clear()
            self._finished.clear()
            raise
        self._num_unsent = len(self._finished)
        return reports

    def on_reply_sent(self) -> None:
        """Commit after the step's last, so that no client waits for another's commit."""
        self._num_unsent -= 1
        if self._num_unsent <= 0:
            self.commit_finished()

    def remove_all(self) -> None:
        self.commit_finished()
        self.remove([sequence.uid for sequence in self._running.values()])

    def insert_segments(self, segments: Any, caches: Any, all_tokens: Any, **settings: Any) -> Any:
        return [self.add(self._cache.take_request(), **settings)]

    def extract_cache(self, uids: Sequence[int]) -> dict[int, Any]:
        return {}
