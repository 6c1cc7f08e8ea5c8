"""mlx-vlm's ``generate`` and ``stream_generate``, cached. It needs the ``vlm`` extra."""

from collections.abc import Generator, Iterator
from typing import Any

from mlx_cache.errors import InputError
from mlx_cache.frontends.cache_engine import CacheEngine
from mlx_cache.frontends.dropin import _engine_parts
from mlx_cache.frontends.vlm import VisionCall
from mlx_cache.layers.libraries import is_vlm
from mlx_cache.runners import vlm_compat
from mlx_cache.runners.vlm_model import TrackedVLM

__all__ = ["generate", "stream_generate"]


def generate(
    model: Any,
    processor: Any,
    prompt: str,
    image: Any = None,
    audio: Any = None,
    video: Any = None,
    verbose: bool = False,
    **kwargs: Any,
) -> Any:
    """``mlx_vlm.generate``, cached. The result has a ``reuse``."""
    _require_vlm(model)
    reuse = None

    def stream(*args: Any, **options: Any) -> Iterator[Any]:
        nonlocal reuse
        for each in stream_generate(*args, **options):
            reuse = each.reuse
            yield each

    stock = vlm_compat.generate_over(stream)
    result = stock(model, processor, prompt, image, audio, video, verbose, **kwargs)
    result.reuse = reuse
    return result


def stream_generate(
    model: Any,
    processor: Any,
    prompt: str,
    image: Any = None,
    audio: Any = None,
    video: Any = None,
    *,
    engine: CacheEngine | None = None,
    **kwargs: Any,
) -> Generator[Any, None, None]:
    """``mlx_vlm.stream_generate``, cached in memory, and on disk if ``MLX_CACHE_DIR`` is set.
    Each result has a ``reuse``."""
    _require_vlm(model)
    manager, tracked = _engine_parts(model, processor, engine, TrackedVLM)
    assert isinstance(tracked, TrackedVLM)
    given = kwargs | {"image": image, "audio": audio, "video": video}
    return VisionCall(manager, tracked, processor, prompt, given).results()


def _require_vlm(model: Any) -> None:
    if not is_vlm(model):
        raise InputError(
            f"mlx_cache.vlm takes a model from mlx_vlm.load, not {type(model).__name__} of "
            f"{type(model).__module__}. For mlx-lm's models, use mlx_cache.generate"
        )
