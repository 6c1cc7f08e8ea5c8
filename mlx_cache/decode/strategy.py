"""The base of every opt-in cache that lives inside one request."""

from abc import ABC, abstractmethod


class CacheStrategy(ABC):
    """A way to save work or memory. A disabled one gives exactly the uncached result."""

    enabled: bool = True

    @abstractmethod
    def reset(self) -> None:
        """Forget the last request."""

    def reset_if_enabled(self) -> None:
        if self.enabled:
            self.reset()
