"""Giving memory back to the system while no request comes."""

import asyncio
import logging
import time

from mlx_cache.engine.jobs import StoppingError
from mlx_cache.server.service import Service
from mlx_cache.sizes import format_size

logger = logging.getLogger("mlx_cache")

_LOOKS_A_PERIOD = 10
_SHORTEST_SLEEP_S = 0.01


async def release_when_idle(service: Service) -> None:
    """Release memory once in each spell without requests. This runs until it is cancelled."""
    settings, models = service.settings, service.models
    while settings.idle_s:
        await asyncio.sleep(max(_SHORTEST_SLEEP_S, settings.idle_s / _LOOKS_A_PERIOD))
        since_s = models.unused_since_s()
        if (
            since_s is None
            or service.scheduler.is_idle
            or time.monotonic() < since_s + settings.idle_s
        ):
            continue
        try:
            nbytes = await models.release_memory(unloads=settings.unloads_when_idle)
        except StoppingError:
            return
        if nbytes is not None:
            weights = "the weights, and " if settings.unloads_when_idle else ""
            logger.info("idle: released %s%s of the cache", weights, format_size(nbytes))
