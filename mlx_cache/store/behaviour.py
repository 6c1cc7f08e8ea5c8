"""Telling apart models whose content is the same, by the state that they compute for a probe.

A model's code can read a file or the environment, and a library can be patched. No hash of content
shows that. A hash of the probe's state would, but it also differs between machines that round
differently. So each entry carries a sketch of that state, which is compared within a tolerance.
On the kind of machine that made it, rounding explains nothing, and the tolerance is far smaller.
"""

import base64
import hashlib
import platform
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any, Self

import numpy as np
import xxhash

from mlx_cache.store.backends import Arrays, Backend
from mlx_cache.store.backends.tensors import as_floats, rounding_of

PROBE_TOKENS = (11, 5)  # the fewest that involve attention, positions and a mask
META_KEY = "behaviour"
_SKETCH_SIZE = 29  # with one number for the scales, a sketch has 160 characters
_MOST_VALUES = 1 << 14  # the most values of one array that enter the sketch
_SAME_MACHINE_TOLERANCE = 1e-4  # two CPUs of one kind may still have different BLAS libraries
_MAX_OWNERS = 4096
# Gives the ``meta`` of some entry of a namespace, if it has any.
_StoredMeta = Callable[[bytes], Mapping[str, Any] | None]


@dataclass(frozen=True)
class Behaviour:
    exact: str  # a hash of the probe's state, which only this machine reproduces
    sketch: str  # for each rank: its kind of machine, a colon, and a few numbers in base64
    tolerance: float  # the relative difference that rounding can cause

    @classmethod
    def of(cls, backend: Backend, state: Arrays, known: Self | None = None) -> Self:
        """Sketch the probe's state. Return ``known`` at once if it has the same state."""
        bits, specs, digest = backend.to_host(state), backend.specs(state), xxhash.xxh3_128()
        for each in bits.values():
            digest.update(np.ascontiguousarray(each).reshape(-1).data)
        if known and known.exact == digest.hexdigest():
            return known
        sketch = np.zeros(_SKETCH_SIZE + 1)
        for name, each in bits.items():
            some = each.reshape(-1)[:: each.size // _MOST_VALUES | 1]
            sketch += _sketch_of(name, as_floats(specs[name].dtype, some))
        system = repr([platform.platform(), backend.describe_device()]).encode()
        numbers = base64.b64encode(sketch.astype("<f4").tobytes()).decode()
        text = f"{xxhash.xxh32_hexdigest(system)}:{numbers}"
        return cls(digest.hexdigest(), text, rounding_of(specs))

    @classmethod
    def joined(cls, ranks: Sequence[Self]) -> Self:
        """Combine each rank's behaviour, since a rank's state depends on all of them."""
        exact = xxhash.xxh3_128_hexdigest("".join(each.exact for each in ranks).encode())
        return cls(exact, " ".join(e.sketch for e in ranks), max(e.tolerance for e in ranks))

    def made(self, meta: Mapping[str, Any]) -> bool:
        """Tell whether a model that behaves like this one stored the entry with that ``meta``."""
        if (theirs := meta.get(META_KEY)) == self.sketch:
            return True
        try:
            return all(
                starmap(self._is_near, zip(self.sketch.split(), str(theirs).split(), strict=True))
            )
        except ValueError:  # it is no sketch
            return False

    def _is_near(self, ours: str, theirs: str) -> bool:
        (machine, own), (other_machine, other) = _decoded(ours), _decoded(theirs)
        tolerance = _SAME_MACHINE_TOLERANCE if machine == other_machine else self.tolerance
        return bool(np.linalg.norm(own - other) <= tolerance * np.linalg.norm(own[:-1]))


class Variants:
    """Gives the plain namespace, which other machines share, to the behaviour that comes first, and
    a variant of it to any other. Nothing rounds differently within a process, so there any change
    makes another behaviour."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owners: dict[bytes, str] = {}  # the behaviour that owns each plain namespace here
        self._chosen: dict[tuple[bytes, str], str] = {}

    def choose(self, plain: bytes, behaviour: Behaviour, stored_meta: _StoredMeta) -> str:
        """Return the behaviour's variant, which is empty for the plain namespace."""
        exact = behaviour.exact
        if (chosen := self._chosen.get((plain, exact))) is not None:
            return chosen
        if (meta := stored_meta(plain)) is None:
            is_free = stored_meta(in_variant(plain, exact)) is None  # or those would be stranded
        else:
            is_free = behaviour.made(meta)
        with self._lock:
            if len(self._chosen) >= _MAX_OWNERS:
                self._chosen, self._owners = {}, {}
            is_ours = is_free and self._owners.setdefault(plain, exact) == exact
            return self._chosen.setdefault((plain, exact), "" if is_ours else exact)


def in_variant(namespace: bytes, variant: str) -> bytes:
    return hashlib.sha256(namespace + variant.encode()).digest() if variant else namespace


def _sketch_of(name: str, values: Any) -> Any:
    """Sum the values with random signs into a few numbers, which keeps relative distances. Each
    array counts alike, whatever its scale, and the scale itself enters by its logarithm."""
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    if not (norm := np.linalg.norm(values)):
        return 0
    scaled = np.pad(values / norm, (0, -len(values) % _SKETCH_SIZE))
    summed = (scaled * _signs(name, len(scaled))).reshape(-1, _SKETCH_SIZE).sum(axis=0)
    return np.append(summed, np.log(norm) * _signs(f"{name} scale", 1))


def _signs(seed: str, count: int) -> Any:
    """Draw signs that are the same in every release, as NumPy's random numbers need not be."""
    noise = hashlib.shake_128(seed.encode()).digest(-(-count // 8))
    return np.unpackbits(np.frombuffer(noise, np.uint8), count=count) * 2.0 - 1


def _decoded(sketch: str) -> tuple[str, Any]:
    machine, numbers = sketch.split(":")
    return machine, np.frombuffer(base64.b64decode(numbers), "<f4")
