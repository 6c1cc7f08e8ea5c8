"""Moving bytes between live arrays, payloads and files, on a few threads."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from mlx_cache.store.backends import Arrays, Backend
from mlx_cache.store.backends.tensors import Bits, Payload, Specs, total_nbytes, with_rows

T = TypeVar("T")

_MAX_THREADS = min(os.cpu_count() or 1, 6)
_NBYTES_A_THREAD = 4 << 20
_pool = ThreadPoolExecutor(_MAX_THREADS, "mlx-cache-copy")


def in_parallel(work: Callable[[T], None], items: Sequence[T], nbytes: int) -> None:
    """Run ``work``, which must touch only host memory, on every item. NumPy frees the GIL."""
    remaining = iter(items)

    def drain() -> None:
        for item in remaining:
            work(item)

    helpers = []
    with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
        for _ in range(min(_MAX_THREADS, len(items), nbytes // _NBYTES_A_THREAD) - 1):
            helpers.append(_pool.submit(drain))
    try:
        drain()
    finally:
        # This thread has done the share of any helper that has not started, as after a fork.
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def new_payload(specs: Specs, meta: Mapping[str, Any]) -> Payload:
    """Allocate a payload, which the caller fills through its ``views``."""
    specs = dict(sorted(specs.items(), key=lambda item: -item[1].itemsize))  # keeps each aligned
    return Payload(specs, np.empty(total_nbytes(specs), np.uint8), meta)


def filled_payload(
    specs: Specs, meta: Mapping[str, Any], tensors: Iterable[tuple[str, Bits]]
) -> Payload:
    payload = new_payload(specs, meta)
    views = payload.views()
    for name, tensor in tensors:
        views[name][...] = tensor
    return payload


def pack(
    backend: Backend, arrays: Arrays, meta: Mapping[str, Any], rows: slice | None = None
) -> Payload:
    """Return a compact copy of the arrays, or of those rows of each."""
    specs = backend.specs(arrays)
    if rows is not None:
        specs = with_rows(specs, rows.stop - rows.start)
    payload = new_payload(specs, meta)
    sources, views = backend.to_host(arrays, rows), payload.views()
    in_parallel(lambda name: np.copyto(views[name], sources[name]), list(specs), payload.nbytes)
    return payload


def place_rows(
    tensors: Iterable[tuple[str, Bits]], into: Mapping[str, Bits], rows: slice, first: int = 0
) -> None:
    """Copy a block's rows, from its row ``first`` on, to their place in whole layers."""
    for name, tensor in tensors:
        into[name][..., rows, :] = tensor[..., first : first + rows.stop - rows.start, :]
