"""Making a prompt from its text and the files of its pictures, away from the model's thread.

A chat sends all its pictures again with every turn. So mlx-vlm's processor is given one picture
at a time, and what it made of a file is remembered: the text that takes the picture's place, and
its keys. The pixels are large, and are made again if the tower needs them after all.
"""

import copy
import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from mlx_cache.errors import InputError, first_line
from mlx_cache.models.vision import compat
from mlx_cache.models.vision.families import TOKEN_TYPES, Family
from mlx_cache.models.vision.options import refusal
from mlx_cache.models.vision.picture import Picture
from mlx_cache.models.vision.prompt import NoKeyError, VisionPrompt
from mlx_cache.tokens import as_tokens

_MAX_FILES = 4096
_MAX_PIXEL_NBYTES = 256 << 20


class Reading(NamedTuple):
    """What the processor has made of one file."""

    text: str  # it takes the place of the picture's mark
    pictures: list[Picture]  # its tiles
    has_token_types: bool
    tokenizer_options: dict[str, Any]


class PictureReader:
    """Reads pictures for one model, which it does not keep alive. Any thread may call it."""

    def __init__(self, family: Family, processor: Any) -> None:
        self._family, self._processor = family, processor
        self.mark = family.mark(processor)  # what a template writes for a picture
        if processor.tokenizer.pad_token is None:  # as mlx-vlm would, on its first prompt
            processor.tokenizer.pad_token = processor.tokenizer.eos_token
        known = processor.tokenizer.added_tokens_decoder
        # Text that holds one of these would be taken for a picture, a video or a sound.
        self.reserved = {self.mark, *(str(known[id]) for id in family.reserved_ids() & set(known))}
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1, "mlx-cache-pictures")  # a processor is for one thread
        self._readings: OrderedDict[bytes, Reading] = OrderedDict()  # without their pixels
        self._pixels: OrderedDict[bytes, Future[list[Picture]]] = OrderedDict()

    def read(self, file: bytes, decode: Callable[[bytes], Any], salt: str | None) -> Reading:
        """Process a file, which ``decode`` makes a PIL image of. Other salts share nothing."""
        digest = hashlib.sha256(repr(salt).encode())
        digest.update(file)
        name = digest.digest()
        read_pixels = functools.partial(self._read_pixels, name, functools.partial(decode, file))
        while True:
            with self._lock:
                if known := self._readings.get(name):
                    self._readings.move_to_end(name)
                    break
            read_pixels().result()
        pictures = [each.without_pixels(read_pixels, i) for i, each in enumerate(known.pictures)]
        return known._replace(pictures=pictures)

    def prompt(self, text: str, readings: Sequence[Reading]) -> VisionPrompt:
        """Build the prompt from a text that has one mark for each reading."""
        first, *rest = text.split(self.mark)
        text = first + "".join(r.text + after for r, after in zip(readings, rest, strict=True))
        encoded = self._processor.tokenizer([text], **readings[0].tokenizer_options)
        ids = as_tokens(encoded["input_ids"][0])
        pictures = [picture for reading in readings for picture in reading.pictures]
        try:
            if ids[-1] == self._family.image_token:
                raise NoKeyError("the prompt ends with a picture")
            return VisionPrompt(
                self._family, ids, pictures, has_token_types=readings[0].has_token_types
            )
        except NoKeyError as error:
            raise InputError(f"the model cannot take these images: {error}") from None

    def _read_pixels(self, name: bytes, decode: Callable[[], Any]) -> Future[list[Picture]]:
        with self._lock:
            if name not in self._pixels:
                self._pixels[name] = self._worker.submit(self._remember, name, decode)
            self._pixels.move_to_end(name)
            return self._pixels[name]

    def _remember(self, name: bytes, decode: Callable[[], Any]) -> list[Picture]:
        try:
            reading = self._process(decode())
        except Exception:
            with self._lock:
                self._pixels.pop(name, None)
            raise
        small = reading._replace(pictures=[each.without_pixels() for each in reading.pictures])
        with self._lock:
            self._readings.setdefault(name, small)
            if len(self._readings) > _MAX_FILES:
                self._pixels.pop(self._readings.popitem(last=False)[0], None)
            nbytes = _nbytes(reading.pictures)
            for other, future in reversed(list(self._pixels.items())):
                if (
                    future.done()
                    and (nbytes := nbytes + _nbytes(future.result())) > _MAX_PIXEL_NBYTES
                ):
                    del self._pixels[other]
        return reading.pictures

    def _process(self, image: Any) -> Reading:
        family, processor = self._family, copy.copy(self._processor)
        processor.tokenizer = listener = _Listener(processor.tokenizer)
        try:
            model = SimpleNamespace(config=family.config)
            prepared = compat.prepare(model, processor, self.mark, [image], {})
        except ValueError as error:
            raise InputError(f"the model cannot take an image: {first_line(error)}") from error
        if why := refusal(prepared, (*family.picture_inputs, *TOKEN_TYPES)):
            raise InputError(f"the model cannot take an image: its processor's {why}")
        arrays = {name: _on_host(value) for name, value in prepared.items() if value is not None}
        has_token_types = family.token_types(arrays) is not None
        return Reading(listener.text, family.pictures(arrays), has_token_types, listener.options)


class _Listener:
    """A tokenizer that notes what the processor gives it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: list[str], **options: Any) -> Any:
        (self.text,), self.options = text, options
        return self._tokenizer(text, **options)


def _on_host(value: Any) -> Any:
    """Convert to NumPy. The processor filled MLX's arrays from NumPy's, so nothing is run."""
    return list(map(np.array, value)) if isinstance(value, list) else np.array(value)


def _nbytes(pictures: list[Picture]) -> int:
    return sum(array.nbytes for picture in pictures for array in picture.inputs().values())
