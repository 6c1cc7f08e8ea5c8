"""The caller's model, on the thread that runs the library's chats."""

import functools
import itertools
import threading
import weakref

import mlx.core as mx

from mlx_cache.chat.templates.rendering import Renderer
from mlx_cache.chat.templates.tool_order import ToolOrders
from mlx_cache.engine.core import Limits
from mlx_cache.engine.thread import EngineThread
from mlx_cache.errors import CacheError, UnsupportedError
from mlx_cache.models.loading.given import described_as_given
from mlx_cache.models.measuring import default_total_nbytes
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.manager import StoreManager


class ChatModel:
    """Starts the thread at the first chat, and follows the changes that the caller makes to the
    model between chats. The thread ends at ``close``, or when this object is collected."""

    def __init__(self, model: object, tracked: TrackedModel, manager: StoreManager) -> None:
        self._model, self._tracked, self._manager = model, tracked, manager
        self._lock, self._is_closed = threading.Lock(), False
        self._engine: EngineThread | None = None
        self._renderer: Renderer | None = None
        self._template: object = None  # the tokenizer's, when the renderer was made
        self._tool_orders = ToolOrders()
        self._moments, self._looked_at = itertools.count(), -1

    def evaluate_weights(self) -> None:
        """Call this on the caller's thread, since no other can evaluate its lazy arrays."""
        mx.eval(self._model)

    def renderer(self) -> Renderer:
        """Return the renderer of the model as it is now. This waits for the model's thread."""
        engine = self._running_engine()
        return engine.call(functools.partial(self._look, engine, next(self._moments)))

    def await_commits(self) -> None:
        if engine := self._engine:
            engine.await_commits(timeout_s=None)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._engine:
            self._engine.finish()
        self._renderer = None  # it holds the text of chats

    def _running_engine(self) -> EngineThread:
        with self._lock:
            if self._is_closed:
                raise CacheError("the engine is closed")
            if not (self._engine and self._engine.is_running):
                total_nbytes = self._manager.total_nbytes
                owns_device = total_nbytes is not None
                limits = Limits(
                    total_nbytes or default_total_nbytes(),
                    owns_device=owns_device,
                    owns_process=False,
                )
                self._engine = EngineThread(limits, self._manager, wires_memory=owns_device)
                weakref.finalize(self, self._engine.stop)
            return self._engine

    def _look(self, engine: EngineThread, asked_at: int) -> Renderer:
        """Examine the model on its thread. One look serves all the chats that came before it."""
        renderer = self._renderer
        if renderer and renderer.info is not engine.info:
            renderer = None
        if renderer and asked_at < self._looked_at:
            return renderer
        engine.forget_peaks()
        looked_at = next(self._moments)
        template = getattr(self._tracked.tokenizer, "chat_template", None)
        if not (renderer and template == self._template and self._is_unchanged(engine)):
            if self._tracked.snapshot().layout.group:
                raise UnsupportedError("chats do not run on several ranks: use mlx-cache serve")
            engine.take_model(loaded := described_as_given(self._tracked, self._model))
            renderer = Renderer(
                loaded.info, engine, self._tool_orders, None, allows_picture_urls=True
            )
        self._renderer, self._template, self._looked_at = renderer, template, looked_at
        return renderer

    def _is_unchanged(self, engine: EngineThread) -> bool:
        known, now = engine.runner.target, self._tracked.snapshot()
        is_same = (now.digest, now.unidentified) == (known.digest, known.unidentified)
        return is_same and known.is_current()
