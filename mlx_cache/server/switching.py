"""Letting requests use the loaded model, and switching it when none does."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

from mlx_cache.chat.requests.turn import ModelChoice
from mlx_cache.chat.templates.rendering import Renderer
from mlx_cache.chat.templates.tool_order import ToolOrders
from mlx_cache.engine.served import ServedEngine
from mlx_cache.models.loading.served import ModelInfo, ModelKey
from mlx_cache.server.model_names import ModelNames
from mlx_cache.server.settings import Settings

logger = logging.getLogger("mlx_cache")


@dataclass(eq=False)
class _Claim:
    """One request's claim on a model."""

    key: ModelKey
    file_stamps: frozenset[Any]  # when it arrived
    arrival: int  # counts up
    granted: asyncio.Future[Renderer]


class Models:
    """Lends out the loaded model. Models take turns, in the order of their oldest waiting request.

    A model's turn serves all the requests that wait for it. While another model is waited for, new
    requests join the turn only as long as an earlier one still runs, so that a long reply holds up
    nobody behind the switch, and a steady stream of requests cannot put the switch off for ever.
    """

    def __init__(self, scheduler: ServedEngine, names: ModelNames, settings: Settings) -> None:
        self.names, self._tool_orders = names, ToolOrders()
        self._scheduler, self._settings = scheduler, settings
        self._renderer: Renderer | None = None
        self._arrivals, self._turn_began = itertools.count(), 0
        self._claims: list[_Claim] = []  # waiting or granted, the oldest first
        self._loading: asyncio.Future[None] | None = None
        self._releasing: asyncio.Future[int | None] | None = None
        self._used_s = time.monotonic()

    @property
    def is_loading(self) -> bool:
        return self._loading is not None

    def unused_since_s(self) -> float | None:
        """Return when a request last used a model, or None if one does now."""
        return None if self._claims or self._loading else self._used_s

    async def release_memory(self, *, unloads: bool) -> int | None:
        """Have the engine release its memory, while no model is in use. New requests wait."""
        self.latest()  # while its model is still there
        release = asyncio.to_thread(self._scheduler.release_memory, unloads=unloads)
        self._releasing = asyncio.ensure_future(release)
        try:
            return await self._releasing
        finally:
            self._releasing = None
            self._grant()

    def latest(self) -> Renderer | None:
        """Return the renderer of the loaded model, or else of the one that was unloaded last."""
        info, previous = self._scheduler.info, self._renderer
        if info is None or (previous and previous.info is info):
            return previous
        renderer = Renderer(
            info,
            self._scheduler,
            self._tool_orders,
            self._settings.context_length,
            allows_picture_urls=self._settings.allows_picture_urls,
        )
        if previous and previous.tokenizer is info.tokenizer:  # whose vocabulary is slow to read
            renderer.grammars = previous.grammars
        self._renderer = renderer
        return renderer

    def forget_chats(self) -> None:
        """Forget what rendering has kept of earlier requests. Any thread may call this."""
        self._tool_orders.clear()
        if renderer := self._renderer:
            renderer.pieces.clear()

    def loaded(self) -> Renderer | None:
        renderer = self.latest()
        return renderer if renderer and renderer.info is self._scheduler.info else None

    async def whichever(self) -> Renderer:
        """Return the loaded model's renderer. This waits for a load, but for no request."""
        self._used_s = time.monotonic()
        if self._releasing:
            await asyncio.wait([self._releasing])
        if self._loading:
            await asyncio.wait([self._loading])
        if renderer := self.loaded():
            return renderer
        key = latest.info.key if (latest := self.latest()) else await self.resolve(ModelChoice())
        async with self.using(key) as renderer:
            return renderer

    @contextlib.asynccontextmanager
    async def using_briefly(self) -> AsyncIterator[Renderer]:
        """Keep the loaded model loaded for a moment's work, ahead of any switch that waits."""
        renderer = await self.whichever()
        while self._loading or self._releasing or renderer is not self.loaded():
            renderer = await self.whichever()
        with self._claiming(renderer.info.key, renderer.info.file_stamps) as claim:
            claim.granted.set_result(renderer)
            yield renderer

    async def resolve(self, choice: ModelChoice) -> ModelKey:
        key = latest.info.key if (latest := self.latest()) else None
        return await asyncio.to_thread(self.names.resolve, choice, key)

    @contextlib.asynccontextmanager
    async def using(self, key: ModelKey) -> AsyncIterator[Renderer]:
        """Load that model, and keep it loaded until the block ends."""
        with self._claiming(key, await asyncio.to_thread(key.file_stamps)) as claim:
            self._grant()
            yield await claim.granted

    @contextlib.contextmanager
    def _claiming(self, key: ModelKey, file_stamps: frozenset[Any]) -> Iterator[_Claim]:
        claim = _Claim(key, file_stamps, next(self._arrivals), asyncio.Future())
        self._claims.append(claim)
        try:
            yield claim
        finally:
            self._claims.remove(claim)
            self._used_s = time.monotonic()
            self._grant()

    def _grant(self) -> None:
        """Let in the requests that may use the loaded model now, or else begin the next turn."""
        if self._loading or self._releasing:
            return
        renderer = self.loaded()
        waiting = [each for each in self._claims if not each.granted.done()]
        others = [each for each in waiting if not (renderer and _serves(renderer.info, each))]
        cutoff = max(others[0].arrival, self._turn_began) if others else math.inf
        own = [each for each in self._claims if each not in others]
        if renderer and any(each.arrival < cutoff for each in own):
            for claim in (each for each in own if not each.granted.done()):
                claim.granted.set_result(renderer)
        elif others and len(waiting) == len(self._claims):
            self._loading = asyncio.ensure_future(self._load(others[0]))

    async def _load(self, claim: _Claim) -> None:
        began_s, previous = time.perf_counter(), self._scheduler.info
        replaced = f" in place of {_named(previous.key)}" if previous else ""
        logger.info("loading %s%s", _named(claim.key), replaced)
        try:
            await asyncio.to_thread(self._scheduler.load, claim.key)
            logger.info("loaded %s in %.1f s", _named(claim.key), time.perf_counter() - began_s)
            self._turn_began = next(self._arrivals)
        except Exception as error:
            if not claim.granted.done():  # its client may have gone
                claim.granted.set_exception(error)
        finally:
            self._loading, self._used_s = None, time.monotonic()
        self._grant()


def _serves(loaded: ModelInfo, claim: _Claim) -> bool:
    """Tell whether the loaded model is the claimed one, as its files are now. Files that were only
    deleted leave the loaded model as the best that there is."""
    stamps = loaded.file_stamps
    return loaded.key == claim.key and (
        claim.file_stamps <= stamps or claim.key.file_stamps() <= stamps
    )


def _named(key: ModelKey) -> str:
    parts = {" with the adapter": key.adapter, " drafted by": key.draft}
    return repr(key.name) + "".join(f"{how} {str(path)!r}" for how, path in parts.items() if path)
