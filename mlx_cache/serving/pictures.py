"""A chat's pictures, for the models that mlx-lm gives a processor."""

import io
from typing import Any
from urllib.request import urlopen

import mlx.core as mx
import numpy as np
import xxhash

from mlx_cache.chats.chat import Chat
from mlx_cache.errors import InputError, first_line
from mlx_cache.inputs.tokens import as_tokens
from mlx_cache.scheduling.jobs import Picture, Prompt
from mlx_cache.scheduling.models import ModelInfo
from mlx_cache.scheduling.scheduler import Scheduler

_MAX_NBYTES = 64 << 20
_TIMEOUT_S = 30


def decoded(chat: Chat) -> list[Any]:
    """Each picture as an array of RGB bytes."""
    parts = (p for message in chat.messages for p in message["content"] if p["type"] != "text")
    addresses = (part.get("image_url", part.get("image")) for part in parts)
    return [_decode(each["url"] if isinstance(each, dict) else each) for each in addresses]


def prompt_with(text: str, images: list[Any], info: ModelInfo, scheduler: Scheduler) -> Prompt:
    """The store knows each picture by its processed pixels, wherever they came from."""
    if info.key.draft:
        raise InputError("the request has an image, and a draft model cannot see images")

    def process() -> tuple[str, list[mx.array], list[int]]:
        try:
            expanded, pixel_values = info.processor(text, images=images)
        except ValueError as error:
            raise InputError(f"the model cannot take these images: {error}") from error
        mx.eval(pixel_values)
        return expanded, pixel_values, list(map(_token_for, pixel_values))

    expanded, pixel_values, ids = scheduler.call(process)
    tokens = as_tokens(info.tokenizer.encode(expanded, add_special_tokens=False))
    is_patch = tokens == info.tokenizer.convert_tokens_to_ids(info.processor.image_token)
    starts = np.flatnonzero(is_patch & ~np.append(False, is_patch[:-1])).tolist()
    if len(starts) != len(ids) or is_patch[-1]:
        raise InputError("the model's chat template does not give each image a place of its own")
    return Prompt(tokens, pictures=tuple(map(Picture, starts, pixel_values, ids)))


def _token_for(pixels: mx.array) -> int:
    digest = xxhash.xxh3_64(str(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels.astype(mx.float32)).data)
    return -1 - (digest.intdigest() >> 1)


def _decode(url: str) -> Any:
    from PIL import Image  # mlx-lm's processor has imported it

    if not url.startswith(("data:", "http://", "https://")):  # never a file of this machine's
        raise InputError("an image must be a data URL or an http(s) URL")
    try:
        with urlopen(url, timeout=_TIMEOUT_S) as response:
            data = response.read(_MAX_NBYTES)
        return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    except Exception as error:  # the network and each file format raise their own kinds
        raise InputError(f"cannot read an image: {first_line(error):.200}") from error
