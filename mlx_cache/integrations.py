"""The cache behind other libraries' interfaces. ``PromptCache`` is for servers."""

from mlx_cache.api.prompt_cache import PromptCache

__all__ = ["PromptCache"]
