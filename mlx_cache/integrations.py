"""The cache behind other libraries' interfaces. ``PromptCache`` is for servers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlx_cache.api.prompt_cache import PromptCache

__all__ = ["PromptCache"]


def __getattr__(name: str) -> Any:
    """Imported on first use, since it imports MLX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mlx_cache.api.prompt_cache import PromptCache

    return PromptCache
