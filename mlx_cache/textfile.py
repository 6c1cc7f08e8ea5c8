"""Reading a user's text file, in UTF-8 or UTF-16 and with any line ends."""

import contextlib
import json
import sys
from pathlib import Path

from mlx_cache.errors import InputError

MAX_TEXT_NBYTES = 1 << 26


def read_text(path: str, max_nbytes: int = MAX_TEXT_NBYTES) -> str:
    """Read a file, or standard input for "-", with no byte-order mark and Unix line ends."""
    name = "standard input" if path == "-" else path
    try:
        stdin = contextlib.nullcontext(sys.stdin.buffer) if path == "-" else None
        with stdin or Path(path).expanduser().open("rb") as stream:
            data = stream.read(max_nbytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    if len(data) > max_nbytes:
        raise InputError(f"{name} is over the limit of {max_nbytes:,} bytes")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is neither UTF-8 nor UTF-16 text (at byte {error.start}). Save it as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{name} is not a text file. Save it as UTF-8")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
