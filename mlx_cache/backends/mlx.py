"""The MLX backend."""

import copy

import mlx.core as mx
import numpy as np

from mlx_cache.backends.base import Array, Arrays, Backend, Staging
from mlx_cache.backends.pages import prefer_huge_pages
from mlx_cache.tensors import Bits, Spec, Specs

_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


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
        if self._in_place:
            raw = {name: mx.empty(s.shape, _UNSIGNED[s.itemsize]) for name, s in specs.items()}
            mx.eval(raw)
            views = {name: prefer_huge_pages(np.asarray(array)) for name, array in raw.items()}
        else:
            views = {name: np.empty(s.shape, f"u{s.itemsize}") for name, s in specs.items()}
            raw = dict(views)  # type: ignore[arg-type]

        def finish() -> dict[str, Array]:
            convert = (lambda array: array) if self._in_place else mx.array
            arrays = {name: convert(raw.pop(name)).view(_dtype(s)) for name, s in specs.items()}
            mx.eval(arrays)
            return arrays

        return Staging(views, finish)

    def new_buffer(self, nbytes: int) -> tuple[Bits, int]:
        if not self._in_place or not nbytes:
            return np.empty(nbytes, np.uint8), nbytes
        words = mx.empty((-(-nbytes // 8),), mx.uint64)  # an axis cannot count 2 GB of bytes
        mx.eval(words)
        buffer = np.asarray(words).view(np.uint8)[:nbytes]
        return prefer_huge_pages(buffer), mx.get_array_buffer_size(words)

    def retain(self, arrays: Arrays) -> tuple[dict[str, Array], int]:
        # A second handle costs nothing: MLX copies a buffer when someone writes to a shared one.
        handles = {name: copy.copy(array) for name, array in arrays.items()}
        mx.eval(handles)
        return handles, mx.get_array_buffer_size(handles)

    def spare_nbytes(self) -> int:
        # Generation wires memory, and overrunning this much has been seen to panic macOS.
        working_set = mx.device_info().get("max_recommended_working_set_size")
        if working_set is None:
            return super().spare_nbytes()
        return max(0, int(working_set) - mx.get_active_memory())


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
