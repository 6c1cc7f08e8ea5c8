"""Checks of a caller's arguments."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from mlx_cache.errors import InputError


def whole(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        kind = "a positive integer" if minimum == 1 else f"an integer of at least {minimum}"
        raise InputError(f"{name} must be {kind}, not {value!r}")
    return int(value)


def plain_integers(options: dict[str, Any]) -> dict[str, Any]:
    """Replace NumPy's integers, which neither MLX nor JSON takes, by Python's."""
    return {k: int(v) if isinstance(v, np.integer) else v for k, v in options.items()}


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return value


def non_negative(name: str, value: object, maximum: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= maximum:
        bounds = "of at least 0" if maximum == math.inf else f"from 0 to {maximum:g}"
        raise InputError(f"{name} must be a number {bounds}, not {value!r}")
    return float(value)
