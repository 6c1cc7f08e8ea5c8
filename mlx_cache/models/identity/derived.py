"""Arrays that a model's constructor computes from its arguments, such as RoPE's frequencies.

Their last bits depend on the device, so a digest of them would too. Rounding each would not do: of
so many, one often lies at an edge. Instead the model is built once more, which MLX does without
computing any weight. An array that agrees with the new one adds nothing to the arguments.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

_TOLERANCE = 1e-6  # relative: a few units in the last place of a float32


class FreshModel:
    """Builds a second instance of one of mlx-lm's models, to compare the first one with."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    def exists(model: Any) -> bool:
        is_stock = type(model).__module__.startswith("mlx_lm.models.")
        return is_stock and dataclasses.is_dataclass(getattr(model, "args", None))

    @functools.cached_property
    def built(self) -> Any:
        """Return the new instance, or None if the model's arguments alone do not build one."""
        if self.exists(self.model):
            with contextlib.suppress(Exception), _keeping_random_state():
                return type(self.model)(copy.deepcopy(self.model.args))
        return None

    def changed(self, private: list[tuple[Any, str, Any]]) -> Iterator[tuple[str, Any]]:
        """Yield the path and value of each private field that differs from the new instance's."""
        if not private or self.built is None:
            return
        paths = {id(module): path for path, module in self.model.named_modules()}
        built = dict(self.built.named_modules())
        for module, name, value in private:
            fresh = built.get(path := paths.get(id(module)))
            if type(fresh) is not type(module) or _differs(value, getattr(fresh, name, None)):
                yield f"{path}.{name}", value


def _differs(value: Any, original: Any) -> bool:
    """Tell whether a field has changed. Memos, which begin as None, and empty arrays never have."""
    if original is None or getattr(value, "size", None) == 0:
        return False
    if isinstance(value, mx.array) and isinstance(original, mx.array):
        return value.shape != original.shape or not mx.allclose(value, original, _TOLERANCE, 0)
    return type(value) is not type(original) or value != original


def frequencies_on_cpu(rope: Any) -> dict[int, mx.array]:
    """Map the id of an mlx-vlm RoPE's frequencies to the CPU's version of them. The result is
    empty unless the two differ, and only in their last bits."""
    from mlx_cache.models.vision.compat import compute_inv_freq

    ours = rope.inv_freq
    with mx.stream(mx.cpu):
        theirs = compute_inv_freq(rope.dim, rope.base)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or mx.array_equal(ours, theirs):
        return {}
    return {id(ours): theirs} if mx.allclose(ours, theirs, rtol=_TOLERANCE, atol=0) else {}


def derived_arrays(fresh: FreshModel, among: list[mx.array]) -> dict[int, str]:
    """Map the id of each array that the constructor computes to its stand-in for a digest."""
    wanted = set(map(id, among))
    private = _private_arrays(fresh.model) if FreshModel.exists(fresh.model) else ()
    ours = {path: array for path, array in private if id(array) in wanted}
    if not ours or fresh.built is None:
        return {}
    built = dict(_private_arrays(fresh.built))
    agree = {
        path: mx.allclose(array, built[path], rtol=_TOLERANCE, atol=0)
        for path, array in sorted(ours.items())
        if path in built and (array.shape, array.dtype) == (built[path].shape, built[path].dtype)
    }
    mx.eval(agree)
    return {id(ours[p]): f"{p} {_magnitude(ours[p])}" for p, agrees in agree.items() if agrees}


def _magnitude(array: mx.array) -> int:
    """Return the array's mean logarithm in hundredths, which tells a patched constructor from the
    stock one. As one coarse number, it lies at an edge for about one model in 100,000."""
    values = np.abs(np.array(array.astype(mx.float32), np.float64))
    logarithms = np.log(values[np.isfinite(values) & (values > 0)])
    return round(100 * float(logarithms.sum()) / max(1, logarithms.size))


def _private_arrays(model: Any) -> Iterator[tuple[str, mx.array]]:
    """Yield the path and value of each private array. No file of weights sets those."""
    for path, module in model.named_modules():
        for name, value in module.items():
            if name[0] == "_" and isinstance(value, mx.array):
                yield f"{path}.{name}", value


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Restore MLX's random state afterwards, since a constructor draws initial weights from it."""
    high, low = mx.random.state[0].tolist()  # type: ignore[index]
    try:
        yield
    finally:
        mx.random.seed(high << 32 | low)
