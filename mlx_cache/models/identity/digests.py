"""An MLX model's identity: a digest of its content, checked again at every request."""

import copy
import functools
import operator
import threading
import weakref
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import xxhash

from mlx_cache.models.identity.derived import FreshModel, derived_arrays, frequencies_on_cpu
from mlx_cache.models.identity.outline import Outline
from mlx_cache.models.identity.weights import hash_whole, sample
from mlx_cache.store.backends import Backend


class Digests(NamedTuple):
    whole: str
    # What earlier releases had in its place. They hashed a sample, so another model may share it.
    sampled: tuple[str, ...] = ()


class Identity:
    """Hashes each weight once, and again only when it has changed.

    A weight that was replaced is a new Python object. One that was changed in place is not, so
    a second handle on each is kept: MLX must then give the changed weight a new buffer.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._digests = Digests("")
        self.changes = 0  # how often the digest has been seen to change
        self._settings: list[Any] = []
        self._weights: list[weakref.ref[mx.array]] = []
        self._handles: dict[int, mx.array] = {}
        self._hashes: dict[int, bytes] = {}  # by the id of a weight that has a handle
        self.nbytes = 0

    def digest(self, model: Any) -> str:
        return self.digests(Outline(model)).whole

    def digests(self, outline: Outline) -> Digests:
        watched = outline.private if FreshModel.exists(outline.model) else outline.unprobed_private
        private = [value for *_, value in watched]
        weights = outline.weights + [value for value in private if type(value) is mx.array]
        settings = outline.settings + [value for value in private if type(value) is not mx.array]
        settings += list(map(type, settings))  # 1, 1.0 and True are equal
        mx.eval(weights)
        with self._lock:
            if settings != self._settings or not self._has_same(weights):
                self._hashes = {id(w): self._hashes[id(w)] for w in weights if self._is_hashed(w)}
                digests = self._hash(outline)
                self.changes += digests.whole != self._digests.whole
                self._digests = digests
                self._watch(settings, weights)
            return self._digests

    def forget_hashes(self) -> None:
        """Call when a weight may have been written behind MLX's back, as through NumPy."""
        with self._lock:
            self._hashes, self._settings = {}, []

    def _has_same(self, weights: list[mx.array]) -> bool:
        return (
            len(weights) == len(self._weights)
            and all(map(operator.is_, weights, map(operator.call, self._weights)))
            and mx.get_array_buffer_size(weights) == self.nbytes
            and mx.get_array_buffer_size(weights, list(self._handles.values())) == self.nbytes
        )

    def _is_hashed(self, weight: mx.array) -> bool:
        handle, size = self._handles.get(id(weight)), mx.get_array_buffer_size
        return (
            handle is not None
            and id(weight) in self._hashes
            and size([weight, handle]) == size([weight]) == size([handle])
        )

    def _watch(self, settings: list[Any], weights: list[mx.array]) -> None:
        handles = {id(weight): copy.copy(weight) for weight in weights}
        # A handle goes when its weight does, so replaced weights are freed at once.
        self._weights = [
            weakref.ref(weight, functools.partial(handles.pop, id(weight))) for weight in weights
        ]
        self._settings, self._handles = settings, handles
        self.nbytes = mx.get_array_buffer_size(weights)

    def _hash(self, outline: Outline) -> Digests:
        """Compute the digests. Only version 0.1's depends on the device."""
        fresh, settings, weights = (
            FreshModel(outline.model),
            [*outline.settings],
            [*outline.weights],
        )
        for path, value in fresh.changed(outline.private):
            settings.append(path)
            (weights if type(value) is mx.array else settings).append(value)
        stand_ins: dict[int, Any] = {**derived_arrays(fresh, weights)}
        on_device = [*settings]
        # mlx-vlm fuses its RoPE wherever there is Metal, which changes only the rounding.
        for rope, idx in outline.rotaries:
            settings[idx] = False
            stand_ins |= frequencies_on_cpu(rope)
        if settings == on_device and not stand_ins:  # then read what a Mac has stored
            for rope, idx in outline.rotaries:
                on_device[idx] = rope.position_selector is not None
        portable = [stand_ins.get(id(weight), weight) for weight in weights]
        sampled = [self._sampled(settings, portable)]
        if stand_ins or settings != on_device:
            sampled.append(self._sampled(on_device, weights))
        private = [value for *_, value in outline.unprobed_private]
        whole = self._whole([*settings, *private, *portable])
        return Digests(whole, () if outline.is_patched else tuple(sampled))  # they saw no patch

    def _whole(self, values: list[Any]) -> str:
        new = {id(v): v for v in values if isinstance(v, mx.array) and id(v) not in self._hashes}
        self._hashes |= zip(new, hash_whole(self._on_host(list(new.values()))), strict=True)
        parts = [
            (str(self._backend.spec(v)), self._hashes[id(v)]) if isinstance(v, mx.array) else v
            for v in values
        ]
        return xxhash.xxh3_128_hexdigest(repr(parts).encode())

    def _sampled(self, settings: list[Any], weights: list[mx.array | str]) -> str:
        digest = xxhash.xxh3_128(repr(settings).encode())
        on_host = iter(self._on_host([each for each in weights if not isinstance(each, str)]))
        for weight in weights:
            digest.update(
                (weight if isinstance(weight, str) else str(self._backend.spec(weight))).encode()
            )
            for part in () if isinstance(weight, str) else sample(next(on_host)):
                digest.update(np.ascontiguousarray(part).reshape(-1).data)
        return digest.hexdigest()

    def _on_host(self, weights: list[mx.array]) -> list[Any]:
        return list(self._backend.to_host({str(idx): w for idx, w in enumerate(weights)}).values())
