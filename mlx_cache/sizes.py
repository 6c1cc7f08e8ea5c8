"""Sizes in bytes, as people write and read them."""

import re
from decimal import Decimal
from numbers import Real

from mlx_cache.errors import InputError

Size = int | float | str

_EMPTY_FOLDER_NBYTES = 60_000  # the index
_NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?|\.\d+"
_SIZE = re.compile(rf"({_NUMBER})(e\+?\d{{1,2}})?\s*(?:([kmgt])(i?))?(?:b|bytes?)?")


def parse_size(size: Size, what: str = "the size") -> int:
    """Read a number of bytes, or text such as "4GB" (powers of 1000) or "512MiB" (of 1024)."""
    if isinstance(size, Real) and not isinstance(size, bool) and 0 <= float(size) < float("inf"):
        return _whole_bytes(float(size) if float(size) < 1 else int(size), what)
    found = _SIZE.fullmatch(size.strip().lower()) if isinstance(size, str) else None
    if found is None:
        raise InputError(f"{what} is no size: {size!r}. Give bytes, or text like '4GB' or '512MiB'")
    number, exponent, prefix, binary = found.groups("")
    unit = (1024 if binary else 1000) ** (" kmgt".index(prefix) if prefix else 0)
    return _whole_bytes(Decimal(number.replace(",", "") + exponent) * unit, what)


def _whole_bytes(nbytes: float | Decimal, what: str) -> int:
    if 0 < nbytes < 1:
        raise InputError(f"{what} is less than a byte. Give it a unit, as in '{nbytes}GB'")
    return int(nbytes)


def parse_disk_size(size: Size, what: str) -> int:
    """Read a folder's limit, and refuse one so small that its unit must have been forgotten."""
    nbytes = parse_size(size, what)
    if 0 < nbytes < _EMPTY_FOLDER_NBYTES and not str(size).strip()[-1].isalpha():
        raise InputError(f"{what} is only {nbytes} bytes. Give it a unit, as in '{nbytes}GB'")
    return nbytes


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"
