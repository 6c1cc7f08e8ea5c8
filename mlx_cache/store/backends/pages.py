"""Cheaper first writes to large new buffers."""

import ctypes
import mmap
import sys

from mlx_cache.store.backends.tensors import Bits

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def prefer_huge_pages(fresh: Bits) -> Bits:
    """Ask Linux for huge pages: faulting in small ones costs more than the copy that fills them."""
    if _libc is not None and fresh.nbytes >= 2 * _HUGE_PAGE:
        slack = fresh.ctypes.data % mmap.PAGESIZE
        start, length = fresh.ctypes.data - slack, fresh.nbytes + slack
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_HUGEPAGE)
    return fresh
