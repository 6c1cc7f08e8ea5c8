"""Tensors as plain bytes: the one form that the store, the tiers and every backend share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# A tensor's bits in host memory, as unsigned integers of its width: NumPy has no bfloat16.
Bits = np.ndarray[Any, np.dtype[Any]]

# Each dtype, by the name that MLX and torch both give it: its safetensors code and its width.
DTYPES = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "float32": ("F32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float64": ("F64", 8),
    "complex64": ("C64", 8),
}


# The bits of positive infinity. Those of any positive NaN are greater.
_INFINITIES = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}
# A bound on the relative difference between two kernels' or two machines' state, by its dtype.
_ROUNDING = {"bfloat16": 0.08, "float16": 0.02, "float32": 0.002}


class Spec(NamedTuple):
    """A tensor's dtype and shape. In rows, the last axis but one counts tokens."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def with_rows(self, num_tokens: int) -> "Spec":
        return Spec(self.dtype, (*self.shape[:-2], num_tokens, *self.shape[-1:]))

    def view(self, buffer: Any, offset: int = 0) -> Bits:
        return np.ndarray(self.shape, f"u{self.itemsize}", buffer, offset)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Specs = Mapping[str, Spec]


def with_rows(specs: Specs, num_tokens: int) -> dict[str, Spec]:
    return {name: spec.with_rows(num_tokens) for name, spec in specs.items()}


def total_nbytes(specs: Specs) -> int:
    return sum(spec.nbytes for spec in specs.values())


def rounding_of(specs: Specs) -> float:
    """Return the relative difference that rounding can cause in a model with this state."""
    return max((_ROUNDING.get(spec.dtype, 0) for spec in specs.values()), default=0)


def as_floats(dtype: str, bits: Bits) -> Bits:
    """Return a copy of a tensor's numbers. Any but a float counts by its bits."""
    if dtype == "bfloat16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return (bits.view(dtype) if dtype in _INFINITIES else bits).astype(np.float32)


def is_poisoned(dtype: str, bits: Bits, *, is_checkpoint: bool) -> bool:
    """Tell whether a tensor holds NaN or infinity, which attention spreads to the state of earlier
    tokens. A checkpoint may hold minus infinity: some layers mark empty slots with it."""
    if dtype == "complex64":
        dtype, bits = "float32", np.ascontiguousarray(bits).reshape(-1).view("u4")
    if dtype not in _INFINITIES or not bits.size:
        return False
    infinity, sign = _INFINITIES[dtype], 1 << 8 * bits.itemsize - 1
    highest_positive, highest_negative = int(bits.view(f"i{bits.itemsize}").max()), int(bits.max())
    return highest_positive >= infinity or highest_negative >= sign + infinity + is_checkpoint


class Misfit(NamedTuple):
    """How some state differs from the model's."""

    text: str
    is_dtype: bool = False  # casting the model would make it fit

    def __str__(self) -> str:
        return self.text


def difference(found: Specs, expected: Specs) -> Misfit | None:
    """Return the first way in which some state differs from the model's."""
    if found == expected:
        return None
    layers, model_layers = ({name.partition(".")[0] for name in s} for s in (found, expected))
    if len(layers) != len(model_layers):
        return Misfit(f"it has {len(layers)} layers with state, and the model {len(model_layers)}")
    name = next(name for name in (*expected, *found) if found.get(name) != expected.get(name))
    if name not in found or name not in expected:
        return Misfit(f"layer {name} is {'missing' if name in expected else 'not in the model'}")
    is_dtype = found[name].dtype != expected[name].dtype
    sides = f"it is {found[name]}, the model's {expected[name]}"
    return Misfit(
        f"the {'dtype' if is_dtype else 'shape'} of layer {name} differs: {sides}", is_dtype
    )


@dataclass(frozen=True)
class Payload:
    """The tensors of one block or checkpoint, end to end in one buffer. Never changed once filled.

    It is host memory, which macOS can page out. An MLX buffer would be wired during generation.
    """

    specs: Specs  # in the buffer's order
    buffer: Bits  # flat bytes
    meta: Mapping[str, Any]

    @property
    def nbytes(self) -> int:
        return self.buffer.nbytes

    def views(self) -> dict[str, Bits]:
        views, offset = {}, 0
        for name, spec in self.specs.items():
            views[name] = view = spec.view(self.buffer, offset)
            offset += view.nbytes
        return views
