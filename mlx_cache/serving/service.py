"""What all the routes of one server share."""

import time

from mlx_cache.scheduling.scheduler import Scheduler
from mlx_cache.serving.activity import Activity
from mlx_cache.serving.ahead import PrefillAhead
from mlx_cache.serving.grammars.compiling import Grammars
from mlx_cache.serving.model_names import ModelNames
from mlx_cache.serving.protocols.base import Context
from mlx_cache.serving.recent_items import RecentItems
from mlx_cache.serving.settings import Settings
from mlx_cache.serving.switching import Models


class Service:
    def __init__(self, settings: Settings, scheduler: Scheduler, names: ModelNames) -> None:
        self.settings, self.scheduler = settings, scheduler
        self.models = Models(scheduler, names, settings.context_length)
        self.activity, self.ahead = Activity(), PrefillAhead(scheduler)
        self.grammars = Grammars()
        self.context = Context(settings.defaults, RecentItems())
        self.created = int(time.time())
        self.num_replies = 0  # requests for a reply that have not been answered yet

    def stats(self) -> dict[str, int]:
        """It may read the disk's index, so it is not for the event loop."""
        self.scheduler.await_commits()
        return self.scheduler.stats_with_store()
