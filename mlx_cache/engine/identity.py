"""An MLX model's identity: a digest of its content, checked again at every request."""

import copy
import dataclasses
import functools
import json
import operator
import re
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import xxhash

from mlx_cache.backends import Backend
from mlx_cache.engine.weights import sample, without_paths

_PLAIN = frozenset({int, float, bool, str, type(None)})
_BRANCHES = (dict, list, tuple)


class Identity:
    """Sampling the weights takes a while, so it is done again only when one has changed.

    A weight that was replaced is a new Python object. One that was changed in place is not, so
    a second handle on each is kept: MLX must then give the changed weight a new buffer.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._digest = ""
        self.changes = 0  # how often the digest has been seen to change
        self._settings: list[Any] = []
        self._weights: list[weakref.ref[mx.array]] = []
        self._handles: dict[int, mx.array] = {}
        self._nbytes = 0

    def digest(self, model: Any) -> str:
        settings: list[Any] = []
        weights: list[mx.array] = []
        _walk(model, settings, weights, {})
        mx.eval(weights)
        with self._lock:
            if settings != self._settings or not self._has_same(weights):
                digest = self._hash(settings, weights)
                self.changes += digest != self._digest
                self._digest = digest
                self._watch(settings, weights)
            return self._digest

    def _has_same(self, weights: list[mx.array]) -> bool:
        return (
            len(weights) == len(self._weights)
            and all(map(operator.is_, weights, map(operator.call, self._weights)))
            and mx.get_array_buffer_size(weights) == self._nbytes
            and mx.get_array_buffer_size(weights, list(self._handles.values())) == self._nbytes
        )

    def _watch(self, settings: list[Any], weights: list[mx.array]) -> None:
        handles = {id(weight): copy.copy(weight) for weight in weights}
        # A handle goes when its weight does, so replaced weights are freed at once.
        self._weights = [
            weakref.ref(weight, functools.partial(handles.pop, id(weight))) for weight in weights
        ]
        self._settings, self._handles = settings, handles
        self._nbytes = mx.get_array_buffer_size(weights)

    def _hash(self, settings: list[Any], weights: list[mx.array]) -> str:
        digest = xxhash.xxh3_128(repr(settings).encode())
        for weight in weights:
            digest.update(str(self._backend.spec(weight)).encode())
            for part in sample(self._backend.to_host({"": weight})[""]):
                digest.update(np.ascontiguousarray(part).reshape(-1).data)
        return digest.hexdigest()


def _walk(node: Any, settings: list[Any], weights: list[mx.array], seen: dict[int, str]) -> None:
    """Flatten a tree of modules. It runs before every request, so it builds no paths."""
    items: Iterable[tuple[Any, Any]]
    if isinstance(node, nn.Module):
        name = type(node).__name__
        settings.append(name)
        fields = node | node.__dict__
        items = [(key, fields[key]) for key in _telling(name, tuple(fields))]
    else:
        items = node.items() if isinstance(node, dict) else enumerate(node)
    for key, value in items:
        kind = type(value)
        if kind is mx.array:
            settings.append(key)
            weights.append(value)
        elif kind in _PLAIN:
            if key != "_name_or_path":
                settings += key, value
        elif isinstance(value, _BRANCHES):
            settings.append(key)
            _walk(value, settings, weights, seen)
        else:
            if id(value) not in seen:
                seen[id(value)] = _describe(value)
            settings += key, seen[id(value)]
    settings.append(())


@functools.lru_cache(maxsize=1024)
def _telling(class_name: str, fields: tuple[str, ...]) -> list[str]:
    """Private fields are memos of public ones, except a RoPE's frequencies and scale."""
    return [
        field
        for field in fields
        if field not in ("_no_grad", "_training")
        and (field[0] != "_" or re.search("rope|rotary|freq", f"{class_name} {field}".lower()))
    ]


def _describe(value: Any) -> str:
    """The same text for the same thing in any process, so never an address."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return json.dumps(without_paths(vars(value)), default=_describe)
    if isinstance(value, mx.Dtype | np.generic):
        return str(value)
    if isinstance(value, set | frozenset):
        return str(sorted(map(str, value)))
    if isinstance(value, mx.distributed.Group):
        return f"rank {value.rank()} of {value.size()}"
    return str(getattr(value, "__qualname__", type(value).__qualname__))
