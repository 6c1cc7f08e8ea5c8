"""What a vision tower embeds on its own: a picture, or one tile of it."""

import copy
import hashlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import mlx.core as mx
import numpy as np

Inputs = dict[str, Any]  # the keywords of a model's ``get_input_embeddings``


class Picture:
    """One picture's inputs, as MLX's or NumPy's arrays. With NumPy's, any thread may use it."""

    def __init__(self, inputs: Inputs, num_tokens: int, num_patches: int) -> None:
        self.num_tokens, self.num_patches = num_tokens, num_patches
        self.grid = np.array(inputs["image_grid_thw"]) if "image_grid_thw" in inputs else None
        self._inputs = inputs
        self._read: Callable[[], Future[list[Picture]]] | None = None
        self._index = 0
        self._keys: dict[tuple[int, int, bool], int] = {}

    def without_pixels(
        self, read: "Callable[[], Future[list[Picture]]] | None" = None, index: int = 0
    ) -> "Picture":
        """Return a small copy that shares this one's keys. If it needs its pixels, it takes those
        of the picture at that index of what ``read`` gives."""
        other = copy.copy(self)
        other._inputs, other._read, other._index = {}, read, index
        return other

    def inputs(self) -> Inputs:
        return self._read().result()[self._index].inputs() if self._read else self._inputs

    def prefetch(self) -> None:
        """Have another thread begin to read the pixels."""
        if self._read:
            self._read()

    def key(self, start: int, is_bidirectional: bool) -> int:
        """Return the negative id that stands for its tokens in the store. It covers the position,
        so that a request can resume between two equal pictures."""
        place = start, start + self.num_tokens, is_bidirectional
        if place not in self._keys:
            digest = hashlib.sha256(repr(place).encode())
            for name, array in self.inputs().items():
                is_mlx = isinstance(array, mx.array)
                dtype = str(array.dtype) if is_mlx else f"mlx.core.{array.dtype}"
                digest.update(repr((name, dtype, array.shape)).encode())
                digest.update(np.ascontiguousarray(array.view(mx.uint8) if is_mlx else array).data)
            self._keys[place] = -1 - (int.from_bytes(digest.digest()[:8], "little") >> 1)
        return self._keys[place]
