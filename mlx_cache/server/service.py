"""What all the routes of one server share."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from mlx_cache.engine.served import ServedEngine
from mlx_cache.server.activity import Activity
from mlx_cache.server.ahead import PrefillAhead
from mlx_cache.server.model_names import ModelNames
from mlx_cache.server.pin_keeper import PinKeeper
from mlx_cache.server.recent_items import RecentItems
from mlx_cache.server.settings import Settings
from mlx_cache.server.switching import Models

_T = TypeVar("_T")
_HEAVY_NBYTES = 2 << 20  # of a body; half a million tokens of text take about that
_HEAVY_WORKERS = 2


class Service:
    def __init__(self, settings: Settings, scheduler: ServedEngine, names: ModelNames) -> None:
        self.settings, self.scheduler = settings, scheduler
        self.models = Models(scheduler, names, settings)
        self.activity, self.ahead = Activity(scheduler), PrefillAhead(scheduler)
        self.recent_items = RecentItems()
        self.pins = PinKeeper(scheduler)
        self.created = int(time.time())
        self._heavy_work = ThreadPoolExecutor(_HEAVY_WORKERS)

    async def work(self, task: Callable[[], _T], nbytes: int, *, is_heavy: bool = False) -> _T:
        """Run a task for a request of that size on a worker thread. Heavy requests take turns on a
        few threads, so that they leave the others, and most of the memory, to ordinary ones."""
        pool = self._heavy_work if is_heavy or nbytes > _HEAVY_NBYTES else None
        return await asyncio.get_running_loop().run_in_executor(pool, task)

    def stats(self) -> dict[str, int]:
        """Return all counts. This may read the disk's index, so it is not for the event loop."""
        self.scheduler.await_commits()
        stats = self.scheduler.stats_with_store()
        stats["waiting_requests"] += self.activity.num_waiting_outside_engine()
        writers = self.scheduler.manager.store.writers
        return stats | {f"{each.name}_pending_bytes": each.pending_nbytes() for each in writers}
