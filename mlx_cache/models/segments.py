"""Capturing recurrent state in the middle of one pass through the model.

A recurrent layer keeps only its latest state. To get an earlier one, the innermost module that is
handed its ``ArraysCache`` runs on the step in segments. Attention, MLPs and experts still see the
whole step, so their weights are read once. The user's model is not changed: the wrappers go into a
shallow copy of it.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import CacheList

from mlx_cache.layers.handler import CacheType, LayerState
from mlx_cache.layers.registry import CacheTypeRegistry
from mlx_cache.layers.state import Cache

ModulePath = tuple[Any, ...]  # the keys and indices that lead from the model to one of its modules
Hook = Callable[[ModulePath, Any, tuple[Any, ...], dict[str, Any]], Any]  # makes a module's call


def recurrent_modules(model: Any, cache: Cache, tokens: mx.array) -> list[ModulePath]:
    """Find the innermost modules that are handed an ``ArraysCache``."""
    return innermost_modules(model, cache, tokens, lambda given, _: any(map(_is_recurrent, given)))


def innermost_modules(
    model: Any, cache: Cache, tokens: mx.array, fits: Callable[[Sequence[Any], Any], bool]
) -> list[ModulePath]:
    """Find the innermost modules whose arguments and output fit. Nothing is evaluated."""
    handed: list[ModulePath] = []

    def note(path: ModulePath, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = module(*args, **kwargs)
        if fits([*args, *kwargs.values()], output):
            handed.append(path)
        return output

    hooked(model, modules_with_cache(model), note)(tokens, cache=cache)
    outer = {path[:length] for path in handed for length in range(len(path))}
    return [path for path in dict.fromkeys(handed) if path not in outer]


class RecurrentCall:
    """One call of a recurrent module, which can be made again for some of its tokens."""

    def __init__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module = module
        self._given = named_arguments(module, args, kwargs)
        self.layer = next(filter(_is_recurrent, self._given.values()))
        self.step_shape = next(iter(self._given.values())).shape[:2]

    def segment(self, start: int, end: int, layer: Any = None) -> dict[str, Any]:
        """Return the keywords for those tokens alone, and for another cache object if given."""
        segment = {}
        for name, value in self._given.items():
            is_by_token = _shape(value) == self.step_shape
            is_replaced = layer is not None and value is self.layer
            segment[name] = value[:, start:end] if is_by_token else layer if is_replaced else value
        if "offset" in segment:  # a few modules rotate their queries by position
            segment["offset"] = segment["offset"] + start
        return segment


class Segmenter:
    """A hook that runs each recurrent module in segments, and collects its state at the cuts."""

    def __init__(self, cache: Cache, cuts: Iterable[int], *, in_order: bool = False) -> None:
        """``cuts`` count from the step's first token, and lie strictly inside the step.
        ``in_order`` makes each segment wait for the last one's output, and so its collectives."""
        self._in_order = in_order
        self.states = {cut: LayerState({}) for cut in sorted(cuts)}  # named as in a checkpoint
        self._names = dict(recurrent_layers(cache))

    def __call__(self, path: ModulePath, module: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        call = RecurrentCall(module, args, kwargs)
        layer, before = call.layer, list(call.layer.cache)
        outputs: list[Any] = []
        lengths = layer.lengths  # in a padded batch, how many of each row's tokens are real
        for start, end in pairwise([0, *self.states, call.step_shape[1]]):
            if lengths is not None:
                layer.lengths = mx.clip(lengths - start, 0, end - start)
            segment = call.segment(start, end)
            if self._in_order and outputs:
                first = next(iter(segment))
                earlier = outputs[-1][0] if isinstance(outputs[-1], tuple) else outputs[-1]
                segment[first] = mx.depends(segment[first], earlier)
            outputs.append(module(**segment))
            if end in self.states:
                self._collect(self.states[end], layer, before)
        layer.lengths = lengths
        return _joined(outputs)

    def _collect(self, state: LayerState, layer: Any, before: list[Any]) -> None:
        """Two modules may share one cache, so each gives only the slots that it has written."""
        name = self._names[id(layer)]
        for slot, (old, new) in enumerate(zip(before, layer.cache, strict=True)):
            if new is not old and isinstance(new, mx.array):
                state.arrays[f"{name}.{slot}"] = new[:]  # a handle that later writes leave alone


def hooked(node: Any, paths: Sequence[ModulePath], hook: Hook, prefix: ModulePath = ()) -> Any:
    """Make a shallow copy of a tree of modules, in which the hook calls those at the paths."""
    below: dict[Any, list[ModulePath]] = {}
    for path in paths:
        if len(path) > len(prefix):
            below.setdefault(path[len(prefix)], []).append(path)
    copy = shallow_copy(node) if below else node
    for key, own in below.items():
        copy[key] = hooked(node[key], own, hook, (*prefix, key))
    return _Hooked(copy, functools.partial(hook, prefix)) if prefix in paths else copy


class _Hooked:
    def __init__(self, module: Any, call: Callable[..., Any]) -> None:
        self._module, self._call = module, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._module, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def shallow_copy(node: Any) -> Any:
    if not isinstance(node, nn.Module):
        return node.copy()
    copy = dict.__new__(type(node))
    dict.update(copy, node)
    vars(copy).update(vars(node))
    return copy


def modules_by_path(node: Any, path: ModulePath = ()) -> Iterator[tuple[ModulePath, Any]]:
    if isinstance(node, nn.Module):
        yield path, node
    for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
        if isinstance(child, dict | list):
            yield from modules_by_path(child, (*path, key))


def modules_with_cache(model: Any) -> list[ModulePath]:
    return [path for path, each in modules_by_path(model) if path and "cache" in _parameters(each)]


def named_arguments(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameters(module), args, strict=False)) | kwargs


def _parameters(module: Any) -> tuple[str, ...]:
    """List the names of the positional arguments of a module's call."""
    code = getattr(inspect.unwrap(type(module).__call__), "__code__", None)
    return code.co_varnames[1 : code.co_argcount] if code else ()


def recurrent_layers(cache: Sequence[Any], prefix: str = "") -> Iterator[tuple[int, str]]:
    """Yield each recurrent layer's id and name. It uses no handlers, which a batch's lack."""
    for idx, layer in enumerate(cache):
        if type(layer) is CacheList:
            yield from recurrent_layers(layer.caches, f"{prefix}{idx}.")
        elif _is_recurrent(layer):
            yield id(layer), f"{prefix}{idx}"


def _is_recurrent(value: Any) -> bool:
    return CacheTypeRegistry.detect_cache_type(value) is CacheType.ARRAYS_CACHE


def _shape(value: Any) -> tuple[int, ...] | None:
    return value.shape[:2] if isinstance(value, mx.array) else None


def _joined(outputs: Sequence[Any]) -> Any:
    if isinstance(outputs[0], tuple):
        return tuple(map(_joined, zip(*outputs, strict=True)))
    return outputs[0] if outputs[0] is None else mx.concatenate(list(outputs), axis=1)
