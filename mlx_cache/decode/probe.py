"""Finding out, by running it, whether a model can work with a stand-in for its cache."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlx_cache.errors import UnsupportedError, first_line


class Uncounted(mx.array):
    """Rows whose number is not the number of tokens, for a model that must not rely on it.

    One that does (for a position, or a sparse pattern) may go wrong only in a long context,
    where no short trial would see it.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        raise UnsupportedError("its attention depends on the number of rows in its cache")


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Report whatever a model's own code raises as an ``UnsupportedError``."""
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:
        cause = first_line(error)
        raise UnsupportedError(f"{problem} ({type(error).__name__}: {cause})") from error
