"""The few array operations that the store needs. Each backend imports only its own library."""

from mlx_cache.store.backends.base import Array, Arrays, Backend, Staging

__all__ = ["Array", "Arrays", "Backend", "Staging"]
