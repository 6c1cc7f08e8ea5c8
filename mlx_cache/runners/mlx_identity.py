"""An MLX model's identity: a digest of its content, checked again at every request."""

import copy
import dataclasses
import functools
import json
import operator
import re
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import xxhash

from mlx_cache.backends import Backend
from mlx_cache.layers.probe import DROPOUTS
from mlx_cache.runners.mlx_derived import derived_arrays
from mlx_cache.runners.weights import sample, without_paths

_PLAIN = frozenset({int, float, bool, str, type(None)})
_BRANCHES = (dict, list, tuple)
# By id: each object, kept so that its id is not used again, and what stands for it on a next visit.
_Seen = dict[int, tuple[Any, int | str]]
_Containers = tuple[list[dict[Any, Any]], list[list[Any]]]


class Outline:
    """A model's settings and weights, from one walk through it. It keeps them alive, so it should
    last no longer than a request."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._walk()

    def refresh(self) -> None:
        """Walk the model again, unless each of its containers holds the very objects that it did.
        That comparison runs no Python for a module, and so costs a fraction of a walk."""
        then, now = _contents(self._copies), _contents(self._containers)
        if not (
            then[0] == now[0]
            and all(map(operator.is_, then[1], now[1]))
            and list(map(type, self._containers[0])) == self._types
            and all(_describe(v) == text and not _captured(v) for v, text in self._described)
        ):
            self._walk()

    def _walk(self) -> None:
        self.settings: list[Any] = []
        self.weights: list[mx.array] = []
        self._containers: _Containers = [], []
        self._copies: _Containers = [], []
        self._types: list[type] = []
        seen: _Seen = {}
        _walk(self.model, self.settings, self.weights, seen, self._note)
        self._described = [item for item in seen.values() if isinstance(item[1], str)]

    def _note(self, node: Any) -> None:
        """Called before the node is read, so that no later change can go unnoticed."""
        if isinstance(node, list):
            self._containers[1].append(node)
            self._copies[1].append(list.copy(node))
            return
        for each in (node, node.__dict__) if isinstance(node, nn.Module) else (node,):
            self._containers[0].append(each)
            self._copies[0].append(dict(dict.items(each)))
            self._types.append(type(each))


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
        """The digest, and the first release's if that was another."""
        settings, weights = outline.settings, outline.weights
        mx.eval(weights)
        with self._lock:
            if settings != self._settings or not self._has_same(weights):
                digests = self._hash(settings, weights, derived_arrays(outline.model, weights))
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

    def _hash(
        self, settings: list[Any], weights: list[mx.array], derived: dict[int, str]
    ) -> tuple[str, str | None]:
        """A derived array counts by its description. The first release hashed its bits."""
        digest, earlier = (xxhash.xxh3_128(repr(settings).encode()) for _ in range(2))
        on_host = self._backend.to_host({str(idx): weight for idx, weight in enumerate(weights)})
        for weight, bits in zip(weights, on_host.values(), strict=True):
            parts: list[Any] = [str(self._backend.spec(weight)).encode()]
            parts += (np.ascontiguousarray(part).reshape(-1).data for part in sample(bits))
            for part in parts if derived else ():
                earlier.update(part)
            for part in [derived[id(weight)].encode()] if id(weight) in derived else parts:
                digest.update(part)
        return digest.hexdigest(), earlier.hexdigest() if derived else None


def _contents(containers: _Containers) -> tuple[list[int], Iterable[Any]]:
    """Each one's length, and all their keys and values in a row."""
    dicts, lists = containers
    everything: Iterable[Any] = chain(map(dict.keys, dicts), map(dict.values, dicts), lists)
    return list(map(len, chain(dicts, lists))), chain.from_iterable(everything)


def _walk(
    node: Any,
    settings: list[Any],
    weights: list[mx.array],
    seen: _Seen,
    note: Callable[[Any], None],
) -> None:
    """Flatten a tree of modules. It runs before every request, so it builds no paths."""
    if id(node) in seen:
        settings.append(seen[id(node)][1])
        return
    if not isinstance(node, tuple):  # whether equal tuples are one object is Python's choice
        seen[id(node)] = node, len(settings)
        note(node)
    items: Iterable[tuple[Any, Any]]
    if isinstance(node, nn.Module):
        owner: type = type(node)
        settings.append(owner.__name__)
        fields = node | node.__dict__
        items = [(key, fields[key]) for key in _hashed_fields(owner, tuple(fields))]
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
            _walk(value, settings, weights, seen, note)
        else:
            if id(value) not in seen:
                seen[id(value)] = value, _describe(value)
                _walk(_captured(value), settings, weights, seen, note)
            settings += key, seen[id(value)][1]
    settings.append(())


@functools.lru_cache(maxsize=1024)
def _hashed_fields(kind: type, fields: tuple[str, ...]) -> list[str]:
    """In MLX's own libraries, private fields are memos of public ones, except a RoPE's
    frequencies and scale, and a dropout's. In anyone else's class they may be anything."""
    wants_all = issubclass(kind, DROPOUTS) or not _is_stock(kind)
    # On Metal, mlx-vlm's RoPE adds kernels to the second as it runs.
    memos = ("_no_grad", "_compiled_apply") if _is_stock(kind) else ("_no_grad",)
    return [
        field
        for field in fields
        if field not in memos
        and (
            wants_all
            or field[0] != "_"
            or (
                field != "_training"
                and re.search("rope|rotary|freq", f"{kind.__name__} {field}".lower())
            )
        )
    ]


def _captured(value: Any) -> list[Any]:
    """What a function that someone has put into a model computes with, short of globals."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), value.co_consts, value.co_names]
    if not isinstance(value, types.FunctionType) or _is_stock(value):
        return []
    cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
    return [value.__code__, value.__defaults__, value.__kwdefaults__, cells]


def _is_stock(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] in ("mlx", "mlx_lm", "mlx_vlm")


def _is_filled(cell: types.CellType) -> bool:
    return types.CellType() != cell  # an empty cell is compared without a look at the other's value


def _describe(value: Any) -> str:
    """The same text for the same thing in any process, so never an address."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        slots = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
        return json.dumps(without_paths(getattr(value, "__dict__", slots)), default=_describe)
    if isinstance(value, mx.Dtype | np.generic):
        return str(value)
    if isinstance(value, set | frozenset):
        return str(sorted(map(str, value)))
    if isinstance(value, mx.distributed.Group):
        return f"rank {value.rank()} of {value.size()}"
    return str(getattr(value, "__qualname__", type(value).__qualname__))
