"""The header of a safetensors file, whether mlx-cache or mlx-lm wrote it."""

import json
import os
from typing import Any, BinaryIO, NamedTuple

MAX_HEADER_NBYTES = 4 << 20
MAX_NESTING = 32


class RawHeader(NamedTuple):
    text: bytes  # as it lies in the file, after the 8 bytes of its length
    metadata: dict[str, Any]
    tensors: dict[str, Any]  # each tensor's dtype, shape and data_offsets, unchecked
    data_nbytes: int  # how much of the file follows the header


def read_header(stream: BinaryIO) -> RawHeader:
    """Read up to the first tensor. Raise ``ValueError`` if there is no valid header."""
    file_nbytes = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    length = int.from_bytes(stream.read(8), "little")
    if length > MAX_HEADER_NBYTES:
        raise ValueError(f"its header is missing, or over {MAX_HEADER_NBYTES:,} bytes")
    if 8 + length > file_nbytes:
        raise ValueError("it is cut short")
    text = stream.read(length)
    tensors = load_json(text)
    if not isinstance(tensors, dict):
        raise ValueError("its header is not a JSON object")
    return RawHeader(
        text, tensors.pop("__metadata__", None) or {}, tensors, file_nbytes - 8 - length
    )


def load_json(text: bytes) -> Any:
    """Parse JSON. Too deep a nesting is a ``ValueError``, like any other fault."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(f"it nests deeper than {MAX_NESTING} levels") from None
    level = [value]
    for _ in range(MAX_NESTING):
        groups = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        if not (level := [item for group in groups for item in group]):
            return value
    raise ValueError(f"it nests deeper than {MAX_NESTING} levels")
