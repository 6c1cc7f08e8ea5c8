"""A fast BLAS for MLX on Linux, whose CPU wheel bundles an unoptimised one."""

import ctypes
import ctypes.util
import sys


def load_openblas() -> bool:
    """Put the system's OpenBLAS ahead of MLX's own, and say whether there is one.

    It changes the whole process, so only commands call it, before they import ``mlx.core``.
    """
    name = ctypes.util.find_library("openblas") if sys.platform == "linux" else None
    if name is None:
        return False
    try:
        ctypes.CDLL(name, mode=ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    return True
