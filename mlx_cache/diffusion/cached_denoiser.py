"""An ``OutputCache`` around any denoiser."""

from collections.abc import Callable, Hashable
from typing import Any

import mlx.core as mx

from mlx_cache.diffusion.output_cache import OutputCache
from mlx_cache.errors import InputError


class CachedDenoiser:
    """Calls ``denoiser(x, ...)`` only when ``cache`` will not reuse its last output.

    The cache watches ``embed(x)``, or ``x`` itself. Deciding reads a value back, so compile the
    denoiser, not this. The denoiser is left as it was.
    """

    def __init__(
        self,
        denoiser: Callable[..., mx.array],
        cache: OutputCache | None,
        embed: Callable[[mx.array], mx.array] | None = None,
    ) -> None:
        if not isinstance(cache, OutputCache | None):
            raise InputError(f"cache must be an OutputCache or None, not {type(cache).__name__}")
        self._denoiser, self._cache, self._embed = denoiser, cache, embed

    def __call__(
        self,
        x: mx.array,
        /,
        *args: Any,
        step: int,
        chunk: Hashable = 0,
        branch: Hashable = 0,
        **kwargs: Any,
    ) -> mx.array:
        """Return the output at a chunk's own ``step``. The cache knows it as ``(chunk,
        branch)``."""
        cache, chunk_id = self._cache, (chunk, branch)
        if cache is None or not cache.enabled:
            return self._denoiser(x, *args, **kwargs)
        features = x if self._embed is None else self._embed(x)
        reuse = cache.should_reuse(chunk_id, step, features)
        if reuse and (residual := cache.get_residual(chunk_id)) is not None:
            return residual
        output = self._denoiser(x, *args, **kwargs)
        if not isinstance(output, mx.array):
            raise InputError(f"the denoiser must return one array, not a {type(output).__name__}")
        cache.update_residual(chunk_id, output)
        return output
