"""All that is taken from mlx-vlm, and every use of a private name of its.

The functions are bound at import, so they stay mlx-vlm's own whatever is put in their place later.
"""

import inspect
import types
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

from mlx_cache.dependencies import require
from mlx_cache.errors import UnsupportedError

require("mlx_vlm", extra="vlm", purpose="a vision model")
VERSION = metadata.version("mlx-vlm")
if not VERSION.startswith("0.8."):
    raise UnsupportedError(
        f"mlx-cache works with mlx-vlm 0.8, but {VERSION} is installed. "
        "Run: pip install 'mlx-vlm>=0.8.6,<0.9'"
    )

import mlx.core as mx  # noqa: E402
from mlx_vlm._generation_stream import on_generation_stream  # noqa: E402
from mlx_vlm.generate import ar, dispatch  # noqa: E402
from mlx_vlm.generate.common import generation_stream, maybe_quantize_kv_cache  # noqa: E402
from mlx_vlm.models.base import InputEmbeddingsFeatures  # noqa: E402
from mlx_vlm.models.cache import make_prompt_cache  # noqa: E402
from mlx_vlm.models.rope_utils import compute_inv_freq  # noqa: E402
from mlx_vlm.utils import load, load_model  # noqa: E402

from mlx_cache.models.segments import shallow_copy  # noqa: E402

__all__ = [
    "InputEmbeddingsFeatures",
    "compute_inv_freq",
    "generate_step",
    "generation_stream",
    "load",
    "load_model",
    "make_prompt_cache",
    "maybe_quantize_kv_cache",
]

_POSITIONS = ("_rope_deltas", "_position_ids")


def _is_stock(function: Any) -> bool:
    return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith("mlx_vlm."))


# ``install`` may have wrapped them before this module is imported. mlx-vlm's own wrappers stay.
generate = inspect.unwrap(dispatch.generate, stop=_is_stock)
stream_generate = inspect.unwrap(dispatch.stream_generate, stop=_is_stock)
generate_step = inspect.unwrap(ar.generate_step, stop=_is_stock)
_stream_body = stream_generate.__wrapped__


def generate_over(stream: Callable[..., Iterator[Any]]) -> Callable[..., Any]:
    """Return a copy of mlx-vlm's ``generate`` that calls this in place of ``stream_generate``."""
    return _calling(generate, stream_generate=stream)


def stock_stream(*args: Any, **keywords: Any) -> Any:
    """Call mlx-vlm's ``stream_generate`` over its own ``generate_step``, which a program may have
    replaced by ours."""
    stream = on_generation_stream(_calling(_stream_body, generate_step=generate_step))
    return stream(*args, **keywords)


def _calling(function: Any, **names: Any) -> Callable[..., Any]:
    names = function.__globals__ | names
    copy = types.FunctionType(function.__code__, names, argdefs=function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def prepare(
    model: Any, processor: Any, prompt: Any, image: Any, options: dict[str, Any]
) -> dict[str, Any]:
    """Return the options, with what the processor makes of the prompt and its pictures.
    ``stream_generate`` takes the result in their place, and does not run the processor again."""
    options = dict(options)
    ids, pixels, mask, _ = dispatch._prepare_generation_inputs(
        model, processor, prompt, image, None, None, options
    )
    return options | {"input_ids": ids, "pixel_values": pixels, "mask": mask}


def forget_positions(language_model: Any) -> None:
    """Clear the latest prompt's positions, which the Qwen family keeps on the module."""
    for name in _POSITIONS:
        if hasattr(language_model, name):
            delattr(language_model, name)  # so that the fields' order tells nothing either
            setattr(language_model, name, None)


def let_pictures_follow_a_prefix(language_model: Any) -> None:
    """Make this copy of Gemma 4's language model let a picture's tokens see each other in any pass.
    By itself it does so only in a pass that begins with an empty cache."""
    language_model.model = inner = shallow_copy(language_model.model)
    overlay = inner._apply_blockwise_bidirectional_overlay

    def after_prefix(mask: mx.array, token_types: mx.array) -> mx.array:
        width, length = mask.shape[-2:]
        within = overlay(mx.zeros((width, width), mx.bool_), token_types)
        return mask | mx.pad(within, [(0, 0)] * 3 + [(length - width, 0)])

    inner._apply_blockwise_bidirectional_overlay = after_prefix
