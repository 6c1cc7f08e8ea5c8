"""An MLX model's identity: a digest of its content, checked again at every request."""

import copy
import functools
import operator
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
import xxhash

from mlx_cache.backends import Backend
from mlx_cache.runners.mlx_derived import Twin, derived_arrays, frequencies_on_cpu
from mlx_cache.runners.mlx_outline import Outline
from mlx_cache.runners.weights import sample


class Identity:
    """Sampling the weights takes a while, so it is done again only when one has changed.

    A weight that was replaced is a new Python object. One that was changed in place is not, so
    a second handle on each is kept: MLX must then give the changed weight a new buffer.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._digests: tuple[str, str | None] = "", None
        self.changes = 0  # how often the digest has been seen to change
        self._settings: list[Any] = []
        self._weights: list[weakref.ref[mx.array]] = []
        self._handles: dict[int, mx.array] = {}
        self.nbytes = 0

    def digest(self, model: Any) -> str:
        return self.digests(Outline(model))[0]

    def digests(self, outline: Outline) -> tuple[str, str | None]:
        """The digest, and an earlier release's if that was another."""
        private = [value for *_, value in outline.private] if Twin.exists(outline.model) else []
        weights = outline.weights + [value for value in private if type(value) is mx.array]
        settings = outline.settings + [value for value in private if type(value) is not mx.array]
        settings += list(map(type, settings))  # 1, 1.0 and True are equal
        mx.eval(weights)
        with self._lock:
            if settings != self._settings or not self._has_same(weights):
                digests = self._hash(outline)
                self.changes += digests[0] != self._digests[0]
                self._digests = digests
                self._watch(settings, weights)
            return self._digests

    def _has_same(self, weights: list[mx.array]) -> bool:
        return (
            len(weights) == len(self._weights)
            and all(map(operator.is_, weights, map(operator.call, self._weights)))
            and mx.get_array_buffer_size(weights) == self.nbytes
            and mx.get_array_buffer_size(weights, list(self._handles.values())) == self.nbytes
        )

    def _watch(self, settings: list[Any], weights: list[mx.array]) -> None:
        handles = {id(weight): copy.copy(weight) for weight in weights}
        # A handle goes when its weight does, so replaced weights are freed at once.
        self._weights = [
            weakref.ref(weight, functools.partial(handles.pop, id(weight))) for weight in weights
        ]
        self._settings, self._handles = settings, handles
        self.nbytes = mx.get_array_buffer_size(weights)

    def _hash(self, outline: Outline) -> tuple[str, str | None]:
        """Nothing that depends on the device enters the digest. It did enter earlier releases'."""
        twin, settings, weights = Twin(outline.model), [*outline.settings], [*outline.weights]
        for path, value in twin.changed(outline.private):
            settings.append(path)
            (weights if type(value) is mx.array else settings).append(value)
        stand_ins: dict[int, Any] = {**derived_arrays(twin, weights)}
        earlier_settings = [*settings]
        # mlx-vlm fuses its RoPE wherever there is Metal, which changes only the rounding.
        for rope, idx in outline.rotaries:
            settings[idx] = False
            stand_ins |= frequencies_on_cpu(rope)
        if settings == earlier_settings and not stand_ins:  # then read what a Mac has stored
            for rope, idx in outline.rotaries:
                earlier_settings[idx] = rope.position_selector is not None
        has_earlier = bool(stand_ins) or settings != earlier_settings
        digest, earlier = (xxhash.xxh3_128(repr(s).encode()) for s in (settings, earlier_settings))
        for weight, parts in zip(weights, self._parts(weights), strict=True):
            for part in parts if has_earlier else ():
                earlier.update(part)
            if (stand_in := stand_ins.get(id(weight))) is not None:
                is_text = isinstance(stand_in, str)
                parts = [stand_in.encode()] if is_text else next(self._parts([stand_in]))
            for part in parts:
                digest.update(part)
        return digest.hexdigest(), earlier.hexdigest() if has_earlier else None

    def _parts(self, weights: list[mx.array]) -> Iterator[list[Any]]:
        """For each weight, the buffers that are hashed."""
        on_host = self._backend.to_host({str(idx): weight for idx, weight in enumerate(weights)})
        for weight, bits in zip(weights, on_host.values(), strict=True):
            samples = (np.ascontiguousarray(part).reshape(-1).data for part in sample(bits))
            yield [str(self._backend.spec(weight)).encode(), *samples]
