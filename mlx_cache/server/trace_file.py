"""``--record``: chat requests, a line each, as ``mlx-cache bench --trace`` reads them."""

import json
import logging
import os
import threading
from pathlib import Path

from mlx_cache.chat.requests.turn import Turn
from mlx_cache.errors import InputError

logger = logging.getLogger("mlx_cache")


class TraceFile:
    """Records requests, after those that the file holds already."""

    def __init__(self, path: str) -> None:
        self._path, self._lock = Path(path).expanduser(), threading.Lock()
        try:
            self._append("")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error

    def add(self, turn: Turn) -> None:
        if turn.chat is not None and not turn.is_private:
            try:
                self._append(json.dumps(turn.chat.request()) + "\n")
            except OSError as error:
                logger.warning("could not record a request: %s", error)

    def _append(self, line: str) -> None:
        with self._lock, open(self._path, "a", opener=lambda p, f: os.open(p, f, 0o600)) as file:
            file.write(line)
