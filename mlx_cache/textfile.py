"""Text files, however they were saved."""

import codecs
import sys
from pathlib import Path

from mlx_cache.errors import InputError

MAX_TEXT_NBYTES = 1 << 26

_MARKS = (  # UTF-32's begins like UTF-16's, so it comes first
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(path: str) -> str:
    """The file, or standard input for "-", with no byte-order mark and Unix line ends."""
    name = "standard input" if path == "-" else path
    too_long = InputError(f"{name} is over the limit of {MAX_TEXT_NBYTES:,} bytes")
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_TEXT_NBYTES + 1)
        elif (file := Path(path).expanduser()).stat().st_size > MAX_TEXT_NBYTES:
            raise too_long
        else:
            with file.open("rb") as stream:
                data = stream.read(MAX_TEXT_NBYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    if len(data) > MAX_TEXT_NBYTES:
        raise too_long
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is neither UTF-8 nor UTF-16 text (at byte {error.start}). Save it as UTF-8"
        ) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return encoding
    # With no mark, UTF-16 shows by the zero byte beside each space, digit and Latin letter.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > len(data) // 32:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
