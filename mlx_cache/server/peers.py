"""Ending this rank's server when another rank has gone.

MLX reports a lost rank only to the collective that meets the loss. One that was started ahead
takes that report with it, and the next then waits for ever. So the sockets are watched too.
"""

import os
import sys
import threading
import time
from typing import Any, NoReturn

import psutil

from mlx_cache.engine.served import ServedEngine

_LOOK_INTERVAL_S = 1.0
_REPLY_S = 0.5  # for the 503s to go out


class Peers:
    """Make it when the only connections of this process are MLX's to the other ranks."""

    def __init__(self) -> None:
        self._connections = _established()

    def watch(self, scheduler: ServedEngine) -> None:
        threading.Thread(target=self._watch, args=[scheduler], daemon=True).start()

    def _watch(self, scheduler: ServedEngine) -> None:
        while self._connections <= _established():
            time.sleep(_LOOK_INTERVAL_S)
        time.sleep(_LOOK_INTERVAL_S)  # the scheduler may have had the order to stop just now
        if not scheduler.has_left_ranks:
            exit_without_ranks(scheduler, scheduler.failure or "another rank has gone")


def exit_without_ranks(scheduler: ServedEngine, cause: str) -> NoReturn:
    """Flush and end the process. An ordinary exit might wait for MLX's threads for ever."""
    scheduler.stop()
    scheduler.flush()
    time.sleep(_REPLY_S)
    rank = scheduler.ranks.rank
    print(
        f"mlx-cache: error: rank {rank} has flushed and stopped: {cause}",
        file=sys.stderr,
        flush=True,
    )
    os._exit(2)


def _established() -> set[Any]:
    connections = psutil.Process().net_connections("tcp")
    return {(c.laddr, c.raddr) for c in connections if c.status == psutil.CONN_ESTABLISHED}
