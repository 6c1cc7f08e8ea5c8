"""Arrays that a model's constructor computes from its arguments, such as RoPE's frequencies.

Their last bits depend on the device, so a digest of them would too. Rounding each would not do: of
so many, one often lies at an edge. Instead the model is built once more, which MLX does without
computing any weight. An array that agrees with the twin's says nothing that the arguments do not.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

_TOLERANCE = 1e-6  # relative: a few units in the last place of a float32


def derived_arrays(model: Any, among: list[mx.array]) -> dict[int, str]:
    """By id, what stands for each such array in a digest. Only mlx-lm's constructors are run."""
    wanted = set(map(id, among))
    is_stock = type(model).__module__.startswith("mlx_lm.models.")
    if not (is_stock and dataclasses.is_dataclass(getattr(model, "args", None))):
        return {}
    ours = {path: array for path, array in _private_arrays(model) if id(array) in wanted}
    if not ours:
        return {}
    try:
        with _keeping_random_state():
            twins = dict(_private_arrays(type(model)(copy.deepcopy(model.args))))
    except Exception:  # it was not built from its arguments alone, so its bits are hashed
        return {}
    agree = {
        path: mx.allclose(array, twins[path], rtol=_TOLERANCE, atol=0)
        for path, array in sorted(ours.items())
        if path in twins and (array.shape, array.dtype) == (twins[path].shape, twins[path].dtype)
    }
    mx.eval(agree)
    return {id(ours[p]): f"{p} {_magnitude(ours[p])}" for p, agrees in agree.items() if agrees}


def _magnitude(array: mx.array) -> int:
    """The mean logarithm, in hundredths. It tells a constructor that someone has patched from the
    stock one. As one coarse number, it lies at an edge for about one model in 100,000."""
    values = np.abs(np.array(array.astype(mx.float32), np.float64))
    logarithms = np.log(values[np.isfinite(values) & (values > 0)])
    return round(100 * float(logarithms.sum()) / max(1, logarithms.size))


def _private_arrays(model: Any) -> Iterator[tuple[str, mx.array]]:
    """No file of weights sets these."""
    for path, module in model.named_modules():
        for name, value in module.items():
            if name[0] == "_" and isinstance(value, mx.array):
                yield f"{path}.{name}", value


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    """A constructor draws initial weights, which would change what the caller's seed samples."""
    high, low = mx.random.state[0].tolist()  # type: ignore[index]
    try:
        yield
    finally:
        mx.random.seed(high << 32 | low)
