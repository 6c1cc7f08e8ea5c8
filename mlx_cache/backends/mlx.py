"""The MLX backend."""

import copy
import functools
import itertools
import math
import os
import threading
from collections.abc import Iterable

import mlx.core as mx
import numpy as np

from mlx_cache.backends.base import Array, Arrays, Backend, Staging
from mlx_cache.backends.tensors import Bits, Spec, Specs

_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}
_PARALLEL_NBYTES = 8 << 20
_streams_lock = threading.Lock()


class MLXBackend(Backend):
    """Fills arrays where they lie, since the CPU and Metal both keep them in host memory.

    With ``in_place=False`` it fills NumPy arrays and lets MLX copy them: the plain path, which
    is also taken on a device that does not see what the host writes.
    """

    def __init__(self, *, in_place: bool = True) -> None:
        self._in_place = in_place and _device_sees_host_writes()

    def spec(self, array: Array) -> Spec:
        return Spec(str(array.dtype).rpartition(".")[2], tuple(array.shape))

    def to_host(self, arrays: Arrays, rows: slice | None = None) -> dict[str, Bits]:
        unsigned = {name: a.view(_UNSIGNED[a.itemsize]) for name, a in arrays.items()}
        mx.eval(unsigned)  # here a failure is an exception; inside the buffer protocol, an abort
        bits = {name: np.asarray(array) for name, array in unsigned.items()}
        return bits if rows is None else {name: b[..., rows, :] for name, b in bits.items()}

    def allocate(self, specs: Specs) -> Staging:
        if not self._in_place:
            plain = {name: np.empty(s.shape, f"u{s.itemsize}") for name, s in specs.items()}
            return Staging(dict(plain), lambda: _typed(map(mx.array, plain.values()), specs))
        raw = _new_bytes([spec.nbytes for spec in specs.values()])
        views = {name: specs[name].view(np.asarray(a)) for name, a in zip(specs, raw, strict=True)}
        return Staging(views, lambda: _typed((raw.pop(0) for _ in specs), specs))

    def retain(self, arrays: Arrays) -> tuple[dict[str, Array], int]:
        # A second handle costs nothing: MLX copies a buffer when someone writes to a shared one.
        handles = {name: copy.copy(array) for name, array in arrays.items()}
        mx.eval(handles)
        return handles, mx.get_array_buffer_size(handles)

    def working_set_nbytes(self) -> int:
        # Generation wires memory, and overrunning this much has been seen to panic macOS.
        recommended = mx.device_info().get("max_recommended_working_set_size")
        return super().working_set_nbytes() if recommended is None else int(recommended)


def _new_bytes(sizes: list[int]) -> list[mx.array]:
    """MLX has no array that it leaves unfilled. Bytes fill fastest, and on a CPU the time goes
    to page faults, so there the arrays are shared out among streams."""
    shapes = [(size // (row := math.gcd(size, 4096)), row) for size in sizes]  # an axis is 32-bit
    is_large = len(sizes) > 1 and sum(sizes) > _PARALLEL_NBYTES
    if not is_large or mx.default_device() != mx.Device(mx.cpu):
        arrays = [mx.zeros(shape, mx.uint8) for shape in shapes]
        mx.eval(arrays)
        return arrays
    with _streams_lock:
        streams = itertools.cycle(_cpu_streams())
        arrays = [mx.zeros(shape, mx.uint8, stream=next(streams)) for shape in shapes]
        mx.eval(arrays)
    return arrays


@functools.cache
def _cpu_streams() -> list[mx.Stream]:
    """One set for the process, because MLX never frees a stream. Use them under the lock."""
    return [
        mx.new_thread_unsafe_stream(mx.Device(mx.cpu)) for _ in range(min(os.cpu_count() or 1, 4))
    ]


def _typed(raw: Iterable[mx.array], specs: Specs) -> dict[str, Array]:
    """The same buffers, as the arrays that the specs describe."""
    arrays = {
        name: array.view(_dtype(spec)).reshape(spec.shape)
        if array.size
        else mx.zeros(spec.shape, _dtype(spec))
        for array, (name, spec) in zip(raw, specs.items(), strict=True)
    }
    mx.eval(arrays)
    return arrays


def _dtype(spec: Spec) -> mx.Dtype:
    dtype: mx.Dtype = getattr(mx, "bool_" if spec.dtype == "bool" else spec.dtype)
    return dtype


def _device_sees_host_writes() -> bool:
    array = mx.zeros((64,), mx.uint32)
    mx.eval(array)
    view = np.asarray(array)
    if view.flags.writeable:
        view[:] = 1
    return bool(array.sum().item() == array.size)
