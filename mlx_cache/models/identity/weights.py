"""Hashing the weights of a model of any library."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from mlx_cache.store.backends.tensors import Bits
from mlx_cache.store.copying import in_parallel

_PIECE_NBYTES = 16 << 20
_WHOLE_NBYTES = 4 << 20
_MAX_ROWS = 1 << 18
_WHOLE_ROWS = 64
_PATH_KEYS = ("_name_or_path", "name_or_path", "model_path")


def hash_whole(weights: Sequence[Bits]) -> list[bytes]:
    """Return a hash of every byte of each array. A few threads share the work, in pieces."""
    flat = [np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in weights]
    hashes = [[b""] * -(-len(each) // _PIECE_NBYTES) for each in flat]

    def hash_piece(place: tuple[int, int]) -> None:
        idx, piece = place
        data = flat[idx][piece * _PIECE_NBYTES :][:_PIECE_NBYTES].data
        hashes[idx][piece] = xxhash.xxh3_128_digest(data)

    places = [(idx, piece) for idx, pieces in enumerate(hashes) for piece in range(len(pieces))]
    in_parallel(hash_piece, places, sum(map(len, flat)))
    return [xxhash.xxh3_128_digest(b"".join(pieces)) for pieces in hashes]


def sample(weight: Any) -> list[Any]:
    """Return the slices of a weight that releases up to 0.3 hashed, to find what they stored."""
    if weight.nbytes <= _WHOLE_NBYTES or weight.ndim < 2:
        return [weight]
    rows = weight.reshape(-1, weight.shape[-1])
    return [rows[:: 1 + len(rows) // _MAX_ROWS, :4], rows[:: 1 + len(rows) // _WHOLE_ROWS]]


def without_paths(settings: Any) -> Any:
    """A model's settings, less where it was loaded from."""
    if isinstance(settings, dict):
        return {str(k): without_paths(v) for k, v in settings.items() if k not in _PATH_KEYS}
    return settings
