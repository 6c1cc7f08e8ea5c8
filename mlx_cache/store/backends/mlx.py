"""The MLX backend."""

import copy
import io
import math
from collections.abc import Iterable
from importlib import metadata
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.lib import format as npy

from mlx_cache.store.backends.base import Array, Arrays, Backend, Staging
from mlx_cache.store.backends.pages import prefer_huge_pages
from mlx_cache.store.backends.tensors import Bits, Spec, Specs

_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}
_LARGE_NBYTES = 1 << 20


class MLXBackend(Backend):
    """Fills arrays where they lie, since the CPU and Metal both keep them in host memory.

    On a device that does not see what the host writes, it fills NumPy arrays for MLX to copy.
    """

    def __init__(self) -> None:
        self._in_place = _device_sees_host_writes()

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
        views = {
            name: specs[name].view(prefer_huge_pages(np.asarray(a)))
            for name, a in zip(specs, raw, strict=True)
        }
        return Staging(views, lambda: _typed((raw.pop(0) for _ in specs), specs))

    def retain(self, arrays: Arrays) -> tuple[dict[str, Array], int]:
        # A second handle costs nothing: MLX copies a buffer when someone writes to a shared one.
        handles = {name: copy.copy(array) for name, array in arrays.items()}
        mx.eval(handles)
        return handles, mx.get_array_buffer_size(handles)

    def release_freed_memory(self) -> None:
        mx.clear_cache()  # on Metal, the buffers in MLX's pool stay wired

    def describe_device(self) -> str:
        return f"{metadata.version('mlx')} {mx.device_info().get('device_name')}"

    def working_set_nbytes(self) -> int:
        # Generation wires memory, and overrunning this much has been seen to panic macOS.
        recommended = mx.device_info().get("max_recommended_working_set_size")
        return super().working_set_nbytes() if recommended is None else int(recommended)


def _new_bytes(sizes: list[int]) -> list[mx.array]:
    """Allocate byte arrays. A large one on a CPU is not zeroed, which would outlast the copy."""
    is_cpu = mx.default_device() == mx.Device(mx.cpu)
    shapes = [(size // (row := math.gcd(size, 4096)), row) for size in sizes]  # an axis is 32-bit
    arrays = [
        _unfilled(shape) if is_cpu and size >= _LARGE_NBYTES else mx.zeros(shape, mx.uint8)
        for shape, size in zip(shapes, sizes, strict=True)
    ]
    mx.eval(arrays)
    return arrays


class _HeaderOnly(io.BytesIO):
    """A file that reports every read as complete, and leaves the buffer alone past its end."""

    def readinto(self, buffer: Any, /) -> int:
        super().readinto(buffer)
        return len(buffer)


def _unfilled(shape: tuple[int, int]) -> mx.array:
    """Allocate without writing, by loading a .npy file with no data. ``mx.empty`` writes."""
    file = _HeaderOnly()
    npy.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    file.seek(0)
    return cast(mx.array, mx.load(file, format="npy"))


def _typed(raw: Iterable[mx.array], specs: Specs) -> dict[str, Array]:
    """View the buffers as the arrays that the specs describe."""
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
