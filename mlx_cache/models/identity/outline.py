"""One walk through an MLX model: its settings and its weights."""

import dataclasses
import functools
import gc
import json
import operator
import re
import sys
import types
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cache.models.identity.contents import PLAIN, Flattener, Items, Place, fields_of
from mlx_cache.models.identity.patches import patches
from mlx_cache.models.identity.weights import sampled_among, without_paths
from mlx_cache.models.probe import DROPOUTS, EMBEDDINGS
from mlx_cache.reuse.runner import Sampled

_STOCK = frozenset({"mlx", "mlx_lm", "mlx_vlm"})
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
        last = self._last
        then, now = _contents(last.copies), _contents(last.containers)
        if last.has_objects or not (
            then[0] == now[0]
            and not patches(last.types, "mlx")
            and all(map(operator.is_, then[1], now[1]))
            and list(map(type, last.containers[0])) == last.types
            and all(_describe(value) == text for value, text in last.described)
        ):
            self._walk()

    def _walk(self) -> None:
        walk = _ModelFlattener()
        walk.flatten(self.model)
        if found := patches(walk.types, "mlx"):
            walk.add_extras(found)
        if walk.has_foreign_code:  # which may read any module's private fields
            private, walk.private = walk.private, []
            walk.add_extras([(f"{type(m).__name__}.{name}", value) for m, name, value in private])
        self.is_patched, self.refusal = bool(found), walk.refusal
        self.settings, self.weights, self._last = walk.settings, walk.weights, walk
        # The private numbers and arrays of stock modules: each with its module and its name.
        self.private = [p for p in walk.private if type(p[2]) in PLAIN or type(p[2]) is mx.array]
        self.rotaries = walk.rotaries
        # A vision tower is never probed, and of embeddings and experts only a few are.
        tower: list[Any] = getattr(self.model, "unprobed_modules", list)()
        ids = set(map(id, tower))
        self.unprobed_private = [each for each in self.private if id(each[0]) in ids]
        held = (v for m in (*tower, *walk.embeddings) for v in m.values() if type(v) is mx.array)
        unprobed = (*held, *(weight for weight in walk.weights if weight.ndim > 2))
        self.unprobed_weights = list({id(each): each for each in unprobed if each.size}.values())
        self._tables = {id(each): each for each in walk.embeddings if id(each) not in ids}

    def sampled(self) -> Sampled:
        """Tell which weights earlier releases hashed only in part."""
        paths = {id(module): path for path, module in self.model.named_modules()}
        owners = {id(v): m for m in self._last.containers[0] for v in m.values() if id(m) in paths}
        return sampled_among(
            (paths.get(owner, ""), weight, owner in self._tables)
            for weight in self.weights
            for owner in [id(owners.get(id(weight)))]
        )


class _Fields(NamedTuple):
    """How the fields of one class's modules are treated."""

    hashed: list[str]
    private: list[str]
    is_foreign: bool
    is_multimodal_rope: bool


class _ModelFlattener(Flattener):
    libraries = Flattener.libraries | _STOCK
    weight_type = mx.array

    def __init__(self) -> None:
        super().__init__()
        self.private: list[tuple[Any, str, Any]] = []
        self.embeddings: list[Any] = []
        # mlx-vlm's multimodal RoPEs, each with where its ``fused_apply`` is in the settings.
        self.rotaries: list[tuple[Any, int]] = []
        # For ``Outline.refresh``. A container is copied before it is read, so that no later
        # change can go unnoticed.
        self.containers: _Containers = [], []
        self.copies: _Containers = [], []
        self.types: list[type] = []
        self.described: list[tuple[Any, str]] = []

    def add_new(self, value: Any) -> Place | None:
        if isinstance(value, nn.Module):
            return self._add_module(value)
        kind = type(value)
        if kind is dict:
            self._watch(value)
        elif kind is list:
            self.containers[1].append(value)
            self.copies[1].append(value.copy())
        elif isinstance(value, mx.array):
            self.weights.append(value)
            return self.add_items([("__class__", kind), *fields_of(value).items()])
        elif kind is not tuple and (text := _describe(value)) is not None:
            self.seen[id(value)] = value, text
            self.described.append((value, text))
            self.settings.insert(-1, ())  # before its key: stored digests were made with it
            self.settings.append(text)
            return None
        return super().add_new(value)

    def parts(self, value: Any) -> Items:
        if not callable(value) or type(value).__module__ not in ("mlx.core", "nanobind"):
            return super().parts(value)
        if hasattr(value, "__self__"):
            return [("__name__", value.__name__), ("__self__", value.__self__)]
        if type(value).__name__ == "nb_func":  # MLX's own, under whose name a patch now stands
            return [(value.__module__, value.__name__)]
        # ``mx.compile`` goes on using the values that a closure had at the first call.
        (function,) = (each for each in gc.get_referents(value)[1:] if each is not None)
        if not isinstance(function, types.FunctionType) or function.__closure__:
            raise TypeError("it may have captured values that have changed since")
        return [("__wrapped__", function)]

    def _add_module(self, module: Any) -> Place | None:
        self._watch(module)
        self._watch(module.__dict__)
        owner: type = type(module)
        if isinstance(module, EMBEDDINGS):
            self.embeddings.append(module)
        start = len(self.settings)
        self.settings.append(owner.__name__)
        fields = module | module.__dict__
        plan = _plan(owner, tuple(fields))
        items = [(name, fields[name]) for name in plan.hashed]
        if plan.private:
            self.private += [(module, name, fields[name]) for name in plan.private]
        if plan.is_foreign:
            items += [item for item in fields_of(module).items() if item[0] not in fields]
            items.append(("__class__", owner))
        place = self.add_items(items)
        if plan.is_multimodal_rope and module.attention_scaling == 1:  # the fused one never scales
            self.rotaries.append((module, self.settings.index("fused_apply", start) + 1))
        return place

    def _watch(self, mapping: dict[Any, Any]) -> None:
        self.containers[0].append(mapping)
        self.copies[0].append(dict(dict.items(mapping)))
        self.types.append(type(mapping))


def _contents(containers: _Containers) -> tuple[list[int], Iterable[Any]]:
    """Return each container's length, and all their keys and values in one sequence."""
    dicts, lists = containers
    everything: Iterable[Any] = chain(map(dict.keys, dicts), map(dict.values, dicts), lists)
    return list(map(len, chain(dicts, lists))), chain.from_iterable(everything)


@functools.lru_cache(maxsize=1024)
def _plan(kind: type, fields: tuple[str, ...]) -> _Fields:
    """Sort a module class's fields into those that are hashed and those that are only watched.

    In MLX's own libraries, private fields follow from public ones, except a RoPE's frequencies and
    scale, and a dropout's. In anyone else's class they may be anything.
    """
    package = _package(kind)
    wants_all = issubclass(kind, DROPOUTS) or package not in _STOCK
    # On Metal, mlx-vlm's RoPE adds kernels to the second as it runs.
    memos = ("_no_grad", "_compiled_apply") if package in _STOCK else ("_no_grad",)
    hashed: list[str] = []
    private: list[str] = []
    for field in (field for field in fields if field not in memos):
        if wants_all or field[0] != "_":
            hashed.append(field)
        elif field != "_training":
            is_rope = re.search("rope|rotary|freq", f"{kind.__name__} {field}".lower())
            (hashed if is_rope else private).append(field)
    is_foreign = package not in _STOCK and package != "mlx_cache"
    is_multimodal_rope = package == "mlx_vlm" and {"fused_apply", "_inv_freq"} <= set(fields)
    return _Fields(hashed, private, is_foreign, is_multimodal_rope)


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _describe(value: Any) -> str | None:
    """Return a text that fully describes the value, or None if stock models hold no such kind."""
    try:
        return _text(value)
    except (TypeError, ValueError):
        return None


def _text(value: Any) -> str:
    kind = type(value)
    if dataclasses.is_dataclass(kind) and _package(kind) in _STOCK:
        return json.dumps(without_paths(fields_of(value)), default=_text)
    if isinstance(value, mx.Dtype | mx.Device | np.number | np.bool_):
        return str(value)
    if isinstance(value, mx.Stream):
        return f"a stream on {value.device}"
    if kind in (set, frozenset) and set(map(type, value)) in (set(), {int}, {str}):
        return str(sorted(map(str, value)))
    if isinstance(value, mx.distributed.Group):
        return f"rank {value.rank()} of {value.size()}"
    if callable(value) and _package(value) in _STOCK:
        name = getattr(value, "__qualname__", "")
        if getattr(sys.modules.get(value.__module__), name, None) is value:
            return name
    raise TypeError(f"a {kind.__name__} has no such text")
