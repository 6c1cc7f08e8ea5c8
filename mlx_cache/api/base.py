"""The public methods that every engine has."""

from typing import Self

from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.report import Reuse


class Engine:
    _manager: StoreManager

    @property
    def last_reuse(self) -> Reuse | None:
        """The reuse of this thread's latest request, or of any thread's if this one made none."""
        return self._manager.last_reuse()

    def stats(self) -> dict[str, int]:
        """Return the counts since the engine was made, and what each tier holds now."""
        return self._manager.stats()

    def check(self) -> list[str]:
        """Check that the tree, the index and the files agree. Returns what is wrong."""
        return self._manager.store.check()

    def flush(self) -> None:
        """Wait until everything committed so far is written."""
        if not self._manager.is_closed:
            self._manager.store.flush()

    def close(self) -> None:
        """Flush, and free the memory. A normal exit flushes without it."""
        self._manager.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
