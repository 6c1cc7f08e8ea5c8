"""Letting requests use the loaded model, and switching it when none does."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from mlx_cache.chat.requests.turn import ModelChoice
from mlx_cache.chat.templates.rendering import Renderer
from mlx_cache.chat.templates.tool_order import ToolOrders
from mlx_cache.engine.served import ServedEngine
from mlx_cache.models.loading.served import ModelInfo, ModelKey
from mlx_cache.server.model_names import ModelNames


class Models:
    """Lends out the loaded model. A request for another model waits for those that are running, and
    later ones wait for it."""

    def __init__(
        self, scheduler: ServedEngine, names: ModelNames, context_length: int | None
    ) -> None:
        self.names, self.tool_orders = names, ToolOrders()
        self._scheduler, self._context_length = scheduler, context_length
        self.allows_picture_urls = False
        self._renderer: Renderer | None = None
        self._queue, self._is_unused = asyncio.Lock(), asyncio.Event()
        self._num_users = 0
        self._loading: asyncio.Future[ModelInfo] | None = None

    @property
    def is_loading(self) -> bool:
        return self._loading is not None and not self._loading.done()

    def loaded(self) -> Renderer | None:
        info, renderer = self._scheduler.info, self._renderer
        if info is None:
            return None
        if renderer is None or renderer.info is not info:
            renderer = Renderer(
                info,
                self._scheduler,
                self.tool_orders,
                self._context_length,
                allows_picture_urls=self.allows_picture_urls,
            )
        self._renderer = renderer
        return renderer

    async def whichever(self) -> Renderer:
        """Return the loaded model's renderer, and wait only if no model is loaded just now."""
        if renderer := self.loaded():
            return renderer
        await self._await_load()
        return self.loaded() or await self._load(await self.resolve(ModelChoice()))

    async def resolve(self, choice: ModelChoice) -> ModelKey:
        info = self._scheduler.info
        return await asyncio.to_thread(self.names.resolve, choice, info.key if info else None)

    @contextlib.asynccontextmanager
    async def using(self, key: ModelKey) -> AsyncIterator[Renderer]:
        """Load that model, and keep it loaded until the block ends."""
        renderer = await self._load(key)
        self._num_users += 1
        try:
            yield renderer
        finally:
            self._num_users -= 1
            self._is_unused.set()

    async def _load(self, key: ModelKey) -> Renderer:
        """Files that were only deleted leave the loaded model as the best that there is."""
        stamps = await asyncio.to_thread(key.file_stamps)
        async with self._queue:
            await self._await_load()  # its own client may have gone
            while True:
                renderer = self.loaded()
                if renderer and renderer.info.key == key:
                    loaded = renderer.info.file_stamps
                    if stamps <= loaded or key.file_stamps() <= loaded:
                        return renderer
                if self._num_users:
                    self._is_unused.clear()
                    await self._is_unused.wait()
                    continue
                self._loading = asyncio.ensure_future(asyncio.to_thread(self._scheduler.load, key))
                await asyncio.shield(self._loading)
                stamps = key.file_stamps()

    async def _await_load(self) -> None:
        if self._loading is not None and not self._loading.done():
            await asyncio.wait([self._loading])
