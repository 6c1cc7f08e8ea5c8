"""mlx-vlm's generating functions, cached. It needs the ``vlm`` extra."""

import importlib
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, cast

from mlx_cache.api import passthrough
from mlx_cache.dependencies import require
from mlx_cache.errors import InputError

if TYPE_CHECKING:
    from mlx_cache.api.cache_engine import CacheEngine
    from mlx_cache.api.vlm import VisionCall

_mlx_vlm = require("mlx_vlm", extra="vlm", purpose="mlx_cache.vlm")
# If this is set, the functions only pass their calls on, and nothing that they import may load.
_WHY_UNAVAILABLE = passthrough.why_unavailable("mlx_cache.api.vlm")

__all__ = ["generate", "generate_step", "stream_generate"]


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
    """Call ``mlx_vlm.generate`` through the cache. The result has a ``reuse``."""
    if _WHY_UNAVAILABLE:
        media = {"image": image, "audio": audio, "video": video}
        return _stock("generate", (model, processor, prompt), media, kwargs | {"verbose": verbose})
    from mlx_cache.models.vision import compat

    _require_vlm(model)
    reuse = None

    def stream(*args: Any, **options: Any) -> Iterator[Any]:
        nonlocal reuse
        for each in stream_generate(*args, **options):
            reuse = each.reuse
            yield each

    stock = compat.generate_over(stream)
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
    engine: "CacheEngine | None" = None,
    **kwargs: Any,
) -> Generator[Any, None, None]:
    """Call ``mlx_vlm.stream_generate``, cached in memory, and on disk under ``MLX_CACHE_DIR``. Each
    result has a ``reuse``."""
    media = {"image": image, "audio": audio, "video": video}
    if _WHY_UNAVAILABLE:
        results = _stock("stream_generate", (model, processor, prompt), media, kwargs)
        return cast(Generator[Any, None, None], results)
    return _call(model, processor, prompt, engine, kwargs | media).results()


def generate_step(
    input_ids: Any,
    model: Any,
    pixel_values: Any,
    mask: Any,
    *,
    engine: "CacheEngine | None" = None,
    **kwargs: Any,
) -> Generator[Any, None, None]:
    """Call ``mlx_vlm.generate.generate_step`` through the cache."""
    if _WHY_UNAVAILABLE:
        steps = _stock("generate_step", (input_ids, model, pixel_values, mask), {}, kwargs)
        return cast(Generator[Any, None, None], steps)
    arrays = {"input_ids": input_ids, "pixel_values": pixel_values, "mask": mask}
    return _call(model, None, None, engine, kwargs | arrays).steps()


def _call(
    model: Any, processor: Any, prompt: Any, engine: "CacheEngine | None", given: dict[str, Any]
) -> "VisionCall":
    from mlx_cache.api.dropin import engine_parts
    from mlx_cache.api.vlm import VisionCall
    from mlx_cache.models.vision.tracked import TrackedVLM

    _require_vlm(model)
    manager, tracked = engine_parts(model, processor, engine, TrackedVLM)
    assert isinstance(tracked, TrackedVLM)
    return VisionCall(manager, tracked, processor, prompt, given)


def _stock(name: str, args: tuple[Any, ...], media: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    keywords = kwargs | {kind: given for kind, given in media.items() if given is not None}
    owner = importlib.import_module("mlx_vlm.generate") if name == "generate_step" else _mlx_vlm
    return passthrough.call_stock(getattr(owner, name), str(_WHY_UNAVAILABLE), args, keywords)


def _require_vlm(model: Any) -> None:
    from mlx_cache.models.libraries import is_vlm

    if not is_vlm(model):
        raise InputError(
            f"mlx_cache.vlm takes a model from mlx_vlm.load, not {type(model).__name__} of "
            f"{type(model).__module__}. For mlx-lm's models, use mlx_cache.generate"
        )
