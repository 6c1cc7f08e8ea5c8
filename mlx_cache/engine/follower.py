"""The scheduler of any rank but the first. It decides nothing, and carries out rank 0's orders."""

import time
from pathlib import Path
from typing import Any

from mlx_cache.engine.core import Limits
from mlx_cache.engine.jobs import Prompt
from mlx_cache.engine.prompt_actions import PromptAction, act_on_prompt
from mlx_cache.engine.rank_channel import job_from_data
from mlx_cache.engine.sequence import LiveSequence
from mlx_cache.engine.served import ServedEngine
from mlx_cache.errors import CacheError
from mlx_cache.models.loading.models import LoadSettings
from mlx_cache.models.loading.served import ModelKey
from mlx_cache.models.ranks import RankLostError
from mlx_cache.reuse.ranks import Ranks
from mlx_cache.tokens import as_tokens


class Follower(ServedEngine):
    """The engine of a rank that obeys rank 0. Its ``stop`` asks rank 0 to stop every rank."""

    def __init__(
        self,
        settings: LoadSettings,
        limits: Limits,
        ranks: Ranks,
        store_options: dict[str, Any],
        *,
        wires_memory: bool,
    ) -> None:
        self._store_options = store_options
        super().__init__(settings, limits, ranks, wires_memory=wires_memory)

    def _work(self) -> None:
        while True:
            share = self._model.unforeseen_share() if self._model else 0.0
            orders = self._orders.receive(self._is_stopping, share)
            for name, *values in orders:
                if name == "stop":
                    self.has_left_ranks = True
                    self._unload()
                    return
                self._obey(name, values)

    def _obey(self, name: str, values: list[Any]) -> None:
        match name:
            case "sleep":
                time.sleep(*values)
            case "add":
                job = job_from_data(*values)
                self._set_idle(is_idle=False)
                self._loaded().add(LiveSequence(job, self.manager, self.runner))
            case "catch_up" | "step" | "release":
                self._loaded().obey(name, *values)
            case _:
                try:
                    self._do_task(name, values)
                except RankLostError:
                    raise
                except CacheError:  # rank 0 has the same error, and tells its client
                    return

    def _do_task(self, name: str, values: list[Any]) -> None:
        match name:
            case "load":
                self._load(ModelKey(values[0], Path(values[0])))
            case "open_store":
                self._open_store(self._store_options)
            case "release_memory":
                self._release_memory(*values)
            case "on_store":
                self._on_store(*values)
            case "on_prompt":
                action, tokens, salt = values
                request = self._open(Prompt(as_tokens(tokens)), salt)
                act_on_prompt(PromptAction(action), self.manager, request)
