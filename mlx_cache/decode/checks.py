"""Checks of the numbers that callers give."""

from mlx_cache.errors import InputError


def check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        kind = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise InputError(f"{name} must be {kind}, not {value!r}")
