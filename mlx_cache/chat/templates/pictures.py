"""Making the prompt of a chat that has pictures."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import numpy as np
import xxhash

from mlx_cache.chat.dialect import dialect_of
from mlx_cache.chat.requests.chat import Chat, Json, text_part
from mlx_cache.chat.requests.parts import defused
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.chat.templates.picture_files import decode
from mlx_cache.chat.templates.traits import PICTURE
from mlx_cache.engine.jobs import PixelInput, Prompt
from mlx_cache.engine.policy import MIN_STEP_TOKENS
from mlx_cache.engine.thread import EngineThread
from mlx_cache.errors import InputError
from mlx_cache.models.loading.served import ModelInfo
from mlx_cache.sizes import format_size
from mlx_cache.tokens import as_tokens, encode_as_is

if TYPE_CHECKING:
    from mlx_cache.models.vision.loading import VisionProcessor

_NO_PLACE = "the model's chat template does not give each image a place of its own"


class Pictures(ABC):
    """Makes one loaded model's prompts with pictures, on its callers' threads."""

    def __init__(self, tokenizer: Any, mark: str, reserved: Collection[str]) -> None:
        """``mark`` is what the template writes for a picture. No text may hold a reserved one."""
        self._template, self._mark = dialect_of(tokenizer).template, mark
        self._reserved = re.compile("|".join(map(re.escape, reserved)))

    def prompt(self, turn: Turn) -> Prompt | Chat:
        """Return the prompt of a turn, or its chat as text if none of its pictures is left."""
        assert turn.chat is not None
        chat, readings = self._read_all(turn.chat, turn)
        if not readings:
            return chat
        messages = list(map(self._showing_pictures, defused(chat.messages, self._reserved)))
        chat = replace(chat, messages=messages, tools=defused(chat.tools, self._reserved))
        text = self._template.render(self._template.adapt(chat), turn.template_settings)
        if text.count(self._mark) != len(readings):
            raise InputError(_NO_PLACE)
        return self._prompt(text, readings)

    @abstractmethod
    def _read(self, file: bytes, salt: str | None) -> Any: ...

    @abstractmethod
    def _prompt(self, text: str, readings: list[Any]) -> Prompt: ...

    def _read_all(self, chat: Chat, turn: Turn) -> tuple[Chat, list[Any]]:
        """Read the chat's pictures. A tool's picture that cannot be read gets a note. It stays in
        the agent's history, so refusing it would end the conversation."""
        readings = []

        def read(part: Json, role: str) -> Json:
            if part["type"] == "text":
                return part
            try:
                if isinstance(file := turn.downloads[_address_of(part)], InputError):
                    raise file
                readings.append(self._read(file, turn.salt))
            except InputError as error:
                if role not in ("tool", "function"):
                    raise
                return text_part(f"[image omitted: {error}]")
            return PICTURE

        messages = [
            m | {"content": [read(p, m["role"]) for p in m["content"]]} for m in chat.messages
        ]
        return replace(chat, messages=messages), readings

    def _showing_pictures(self, message: Json) -> Json:
        """Write the mark into a message's text, where the template would not show a picture."""
        role, traits = message["role"], self._template.traits
        if role == "user" or (role == "tool" and traits.shows_pictures_in_results(self._mark)):
            return message
        placeholder = text_part(traits.picture_placeholder(self._mark))
        return message | {
            "content": [placeholder if p == PICTURE else p for p in message["content"]]
        }


class _ByMlxVlm(Pictures):
    def __init__(self, vision_processor: "VisionProcessor") -> None:
        super().__init__(
            vision_processor.tokenizer,
            vision_processor.reader.mark,
            vision_processor.reader.reserved,
        )
        self._reader = vision_processor.reader

    def _read(self, file: bytes, salt: str | None) -> Any:
        return self._reader.read(file, decode, salt)

    def _prompt(self, text: str, readings: list[Any]) -> Prompt:
        vision = self._reader.prompt(text, readings)
        return Prompt(vision.ids, vision=vision)


class _ByMlxLm(Pictures):
    """Reads pictures for the models to which mlx-lm itself gives a processor."""

    def __init__(self, info: ModelInfo, engine: EngineThread) -> None:
        mark = info.processor.image_token
        super().__init__(info.tokenizer, mark, [mark])
        self._info, self._engine = info, engine

    def _read(self, file: bytes, salt: str | None) -> Any:
        return np.asarray(decode(file).convert("RGB"))

    def _prompt(self, text: str, readings: list[Any]) -> Prompt:
        info = self._info
        if info.key.draft:
            raise InputError("the request has an image, and a draft model cannot see images")

        def process() -> tuple[str, list[mx.array], list[int]]:
            try:
                expanded, pixel_values = info.processor(text, images=readings)
            except ValueError as error:
                raise InputError(f"the model cannot take these images: {error}") from error
            mx.eval(pixel_values)
            return expanded, pixel_values, list(map(_token_for, pixel_values))

        expanded, pixel_values, ids = self._engine.call(process)
        tokens = as_tokens(encode_as_is(expanded, info.tokenizer))
        is_patch = tokens == info.tokenizer.convert_tokens_to_ids(self._mark)
        starts = np.flatnonzero(is_patch & ~np.append(False, is_patch[:-1])).tolist()
        if len(starts) != len(ids) or is_patch[-1]:
            raise InputError(_NO_PLACE)
        return Prompt(tokens, pictures=tuple(map(PixelInput, starts, pixel_values, ids)))


def pictures_of(info: ModelInfo, engine: EngineThread) -> Pictures | None:
    """Return the model's way with pictures, or None if it takes only text."""
    if info.vision_processor:
        return _ByMlxVlm(info.vision_processor)
    if info.processor is not None and info.tokenizer.has_chat_template:
        return _ByMlxLm(info, engine)
    return None


def addresses(chat: Chat) -> list[str]:
    """Return the URL of each of the chat's pictures."""
    parts = (part for message in chat.messages for part in message["content"])
    return [_address_of(part) for part in parts if part["type"] != "text"]


def require_room(prompt: Prompt, engine: EngineThread) -> None:
    """Refuse a prompt whose vision tower has no room beside the prompt's own state."""
    nbytes = prompt.vision.scratch_nbytes(0, MIN_STEP_TOKENS) if prompt.vision else 0
    if nbytes and len(prompt.tokens) >= engine.fitting_length(prompt.vision):
        total = format_size(engine.limits.total_nbytes)
        raise InputError(
            f"the request's images need {format_size(nbytes)} beside the model and the prompt, "
            f"and --total-memory is {total}: send smaller images"
        )


def _address_of(part: Json) -> str:
    address = part["image" if "image" in part else "image_url"]
    return str(address["url"] if isinstance(address, dict) else address)


def _token_for(pixels: mx.array) -> int:
    """Return the id by which the store knows a picture: a hash of its processed pixels."""
    digest = xxhash.xxh3_64(str(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels.astype(mx.float32)).data)
    return -1 - (digest.intdigest() >> 1)
