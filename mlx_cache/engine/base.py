"""The public methods that every engine has."""

from typing import Self

from mlx_cache.engine.core import Core
from mlx_cache.engine.reuse import Reuse


class Engine:
    _core: Core

    @property
    def last_reuse(self) -> Reuse | None:
        """That of this thread's latest request, or of any thread's if this one has made none."""
        return self._core.last_reuse()

    def stats(self) -> dict[str, int]:
        """Counts since the engine was made, and what each tier holds now."""
        return self._core.stats()

    def check(self) -> list[str]:
        """Hold the tree, the index and every file to each other. Returns what is wrong."""
        return self._core.store.check()

    def flush(self) -> None:
        """Wait until everything committed so far is written."""
        if not self._core.is_closed:
            self._core.store.flush()

    def close(self) -> None:
        """Flush, and free the memory. A normal exit flushes without it."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
