"""The processes among which one model is shared out, and how they tell each other things."""

import contextlib
from collections.abc import Iterator
from typing import Any

from mlx_cache.errors import CacheError


class Ranks:
    """This class itself is a process that has the whole model.

    Every rank must call ``gather`` at the same points of its program. A call that only some make
    is answered by another rank's next collective, and the results are garbage.
    """

    rank, size = 0, 1

    def gather(self, value: Any) -> list[Any]:
        """Return each rank's value, in the order of the ranks. It must be what JSON can hold."""
        return [value]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises a ``CacheError`` on one rank, every rank raises one."""
        try:
            yield
        except CacheError as error:
            self.gather(str(error))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise CacheError(f"on rank {rank}: {failure}")
