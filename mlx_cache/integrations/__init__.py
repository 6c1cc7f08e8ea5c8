"""The cache behind other libraries' interfaces. ``PromptCache`` is for servers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlx_cache.integrations.prompt_cache import PromptCache

__all__ = ["PromptCache"]


def __getattr__(name: str) -> Any:
    """On first use, so that ``TorchEngine``, which lives here too, never imports MLX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mlx_cache.integrations.prompt_cache import PromptCache

    return PromptCache
