"""What the fast paths assume of MLX and the device, each tried through the code that assumes it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cache.cli.doctor.finding import Finding, Result
from mlx_cache.models.identity.digests import Identity
from mlx_cache.store.backends.mlx import MLXBackend
from mlx_cache.store.backends.tensors import Bits, Spec

_SHAPE = (1, 8, 1031, 128)  # large enough to be filled in parallel, and no multiple of a page


def _host_writes_reach_the_device() -> Finding:
    """Write as a restore does: from other threads, into buffers that MLX has used before."""
    backend, draw = MLXBackend(), np.random.default_rng(0)
    specs = {dtype: Spec(dtype, _SHAPE) for dtype in ("float32", "float16", "bfloat16", "uint32")}
    agreements = []
    for _ in range(3):
        staging = backend.allocate(specs)
        bits: dict[str, Bits] = {
            name: draw.integers(1 << 14, size=_SHAPE, dtype=view.dtype)
            for name, view in staging.views.items()
        }
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(np.copyto, staging.views.values(), bits.values()))
        for name, array in staging.finish().items():
            expected = mx.array(bits[name])
            agreements.append(bool(mx.array_equal(array.view(expected.dtype), expected)))
    return Finding.of(all(agreements))


def _device_writes_reach_the_host() -> Finding:
    """Read an array that is still being computed, and whose rows are not adjacent."""
    numbers = np.arange(np.prod(_SHAPE), dtype=np.uint32).reshape(_SHAPE)
    array = (mx.array(numbers) * 3).swapaxes(1, 2)
    mx.async_eval(array)
    bits = MLXBackend().to_host({"rows": array}, slice(2, 7))["rows"]
    return Finding.of(np.array_equal(bits, (numbers * 3).swapaxes(1, 2)[..., 2:7, :]))


def _shared_buffers_are_copied_on_write() -> Finding:
    live = mx.ones(_SHAPE)
    kept = MLXBackend().retain({"rows": live})[0]["rows"]
    mx.synchronize()
    live[..., 5:6, :] = 2
    mx.eval(live)
    return Finding.of(kept.max().item() == 1 and live.max().item() == 2)


def _buffer_sizes_are_true() -> Finding:
    """Check that a slice counts as its parent, two handles as one, and a copy as itself."""
    backend, whole = MLXBackend(), mx.contiguous(mx.ones(_SHAPE))
    part = whole[:, :1]
    sliced = backend.retain({"part": part})[1]
    both = backend.retain({"part": part, "whole": whole})[1]
    copied = backend.retain({"part": mx.contiguous(part)})[1]
    return Finding.of(part.nbytes <= copied < whole.nbytes <= sliced == both)


def _changed_weights_are_noticed() -> Finding:
    layer, identity = nn.Linear(256, 256), Identity(MLXBackend())
    before = identity.digest(layer), identity.digest(layer)
    mx.synchronize()
    layer.weight[3, 4] = 9.0
    return Finding.of(before[0] == before[1] != identity.digest(layer))


def _arrays_cross_threads() -> Finding:
    """Check that a thread can use the arrays that another thread has left."""
    with ThreadPoolExecutor(1) as pool:
        kept, _ = pool.submit(lambda: MLXBackend().retain({"rows": mx.arange(9) * 2})).result()
    return Finding.of(kept["rows"].sum().item() == 72)


def _the_working_set_is_known() -> Finding:
    if not mx.metal.is_available():
        return Finding(Result.SKIPPED, "only Metal wires memory")
    return Finding.of(mx.device_info().get("max_recommended_working_set_size"))


def _restored_arrays_are_never_copied() -> Finding:
    """Check that neither handing an array to MLX nor appending a row to it copies it."""
    backend = MLXBackend()
    staging = backend.allocate({"rows": Spec("float16", _SHAPE)})
    address = staging.views["rows"].ctypes.data
    arrays = staging.finish()
    mx.synchronize()
    arrays["rows"][..., 5:6, :] = mx.ones((1, 8, 1, 128), mx.float16)
    return Finding.of(backend.to_host(arrays)["rows"].ctypes.data == address, Result.SLOW)


CHECKS: dict[str, Callable[[], Finding]] = {
    "host writes reach the device": _host_writes_reach_the_device,
    "device writes reach the host": _device_writes_reach_the_host,
    "shared buffers are copied on write": _shared_buffers_are_copied_on_write,
    "buffer sizes are true": _buffer_sizes_are_true,
    "changed weights are noticed": _changed_weights_are_noticed,
    "arrays cross threads": _arrays_cross_threads,
    "the working set is known": _the_working_set_is_known,
    "restored arrays are never copied": _restored_arrays_are_never_copied,
}
