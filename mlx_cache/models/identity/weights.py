"""Hashing the weights of a model of any library."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from mlx_cache.reuse.runner import Sampled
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
    if not _is_sampled(weight):
        return [weight]
    rows = weight.reshape(-1, weight.shape[-1])
    return [rows[:: 1 + len(rows) // _MAX_ROWS, :4], rows[:: 1 + len(rows) // _WHOLE_ROWS]]


def sampled_among(weights: Iterable[tuple[str, Any, bool]]) -> Sampled:
    """Tell which weights ``sample`` reads only in part. Each comes with its module's path, and
    with whether that module is a table of embeddings."""
    large = [each for each in weights if _is_sampled(each[1])]
    tables = {path for path, _, is_table in large if is_table}
    has_experts = any(w.ndim > 2 or re.search(r"experts\.\d", path) for path, w, _ in large)
    if has_experts or len(tables) > 1:  # a second table may feed any layer
        return Sampled.EXPERTS
    return Sampled.EMBEDDINGS if tables else Sampled.DENSE if large else Sampled.NOTHING


def _is_sampled(weight: Any) -> bool:
    return bool(weight.nbytes > _WHOLE_NBYTES and weight.ndim > 1)


def without_paths(settings: Any) -> Any:
    """Return a model's settings without the path that it was loaded from."""
    if isinstance(settings, dict):
        return {str(k): without_paths(v) for k, v in settings.items() if k not in _PATH_KEYS}
    return settings
