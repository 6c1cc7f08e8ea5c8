"""Finding the modules of a model that several sequences can go through in one call.

Such a module has weights, and in a decode step it takes and gives nothing but arrays of one row:
an embedding, a projection, a norm, an MLP, a block of experts, the head. It is handed no cache,
no mask and no offset.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_cache.errors import UnsupportedError
from mlx_cache.layers.state import Cache
from mlx_cache.models.segments import ModulePath, modules_by_path, shallow_copy

Shapes = tuple[tuple[int, ...], ...]  # of a call's arguments
# For each module and each of its methods, the shapes that it was called with. The modules are in
# the order in which a pass reaches them.
Shared = Mapping[ModulePath, Mapping[str, frozenset[Shapes]]]

ATTENTION = "scaled_dot_product_attention"  # the global by which mlx-lm's models attend
# ``__setitem__``, and the operators such as ``__imul__``.
IN_PLACE_METHODS = [
    name
    for name in dir(mx.array)
    if name == "__setitem__" or (name.startswith("__i") and hasattr(mx.array, f"__{name[3:]}"))
]
_METHODS = ("__call__", "as_linear")  # a head that is tied to the embedding is its `as_linear`


def shared_modules(model: Any, token: mx.array, cache: Cache) -> Shared:
    """Return the outermost such modules, as one lazy decode step shows them.

    Raises ``UnsupportedError`` if the model writes to one of its modules during the step, since
    sequences that take turns would then read each other's values.
    """
    calls: dict[ModulePath, dict[str, set[Shapes]]] = {}
    unfit: set[ModulePath] = set()

    def watch(path: ModulePath, module: Any) -> Any:
        def call(name: str, *args: Any, **kwargs: Any) -> Any:
            seen = calls.setdefault(path, {}).setdefault(name, set())
            result = getattr(type(module), name)(watched, *args, **kwargs)
            results = result if type(result) in (tuple, list) else (result,)
            if args and not kwargs and all(map(_is_row, (*args, *results))):
                seen.add(tuple(array.shape for array in args))
            else:
                unfit.add(path)
            return result

        watched = intercepted(module, {n: functools.partial(call, n) for n in _METHODS})
        return watched

    modules = dict(modules_by_path(model))
    rebuilt(model, {path: functools.partial(watch, path) for path in modules})(token, cache=cache)
    fit = {
        path
        for path in calls.keys() - unfit
        if _is_worth_sharing(modules[path], set().union(*calls[path].values()))
    }
    return {
        path: {name: frozenset(shapes) for name, shapes in methods.items()}
        for path, methods in calls.items()
        if path in fit and not any(path[:length] in fit for length in range(len(path)))
    }


def rebuilt(node: Any, changes: Mapping[ModulePath, Callable[[Any], Any]]) -> Any:
    """Return a shallow copy of a tree of modules, with the module at each path changed by its
    function."""
    below: dict[Any, dict[ModulePath, Callable[[Any], Any]]] = {}
    for path, change in changes.items():
        if path:
            below.setdefault(path[0], {})[path[1:]] = change
    copy = shallow_copy(node) if below else node
    for key, own in below.items():
        copy[key] = rebuilt(node[key], own)
    return changes[()](copy) if () in changes else copy


def rebound(model: Any, replacements: Callable[[dict[str, Any], set[str]], dict[str, Any]]) -> Any:
    """Return a shallow copy of the model whose methods are its own code, with other values for
    some of their globals. ``replacements`` is given a method's globals and the names it uses."""

    @functools.cache
    def subclass_of(base: type) -> type | None:
        methods = {}
        for name, method in inspect.getmembers_static(base, inspect.isfunction):
            code, names = method.__code__, method.__globals__
            if ours := replacements(names, set(code.co_names)):
                own = FunctionType(
                    code, names | ours, name, method.__defaults__, method.__closure__
                )
                own.__kwdefaults__, methods[name] = method.__kwdefaults__, own
        fields = {"__module__": base.__module__, **methods}
        return type(base.__name__, (base,), fields) if methods else None

    changes = {
        path: functools.partial(copy_as, subclass)
        for path, module in modules_by_path(model)
        if (subclass := subclass_of(module.__class__))
    }
    return rebuilt(model, changes)


def intercepted(module: Any, methods: Mapping[str, Callable[..., Any]]) -> Any:
    """Return a read-only shallow copy of a module, whose calls go to these functions."""
    copy = copy_as(_intercepting(module.__class__), module)
    own = {name: getattr(module, name) for name in _METHODS if hasattr(module, name)}
    vars(copy).update({name: methods.get(name, method) for name, method in own.items()})
    return copy


def copy_as(subclass: type, module: Any) -> Any:
    copy = shallow_copy(module)
    object.__setattr__(copy, "__class__", subclass)
    return copy


def leaves(tree: Any) -> list[Any]:
    pairs: Any = tree_flatten(tree)
    return [leaf for _, leaf in pairs]


def arrays_in(tree: Any) -> list[mx.array]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, mx.array)]


@functools.cache
def _intercepting(base: type) -> type:
    """A subclass, so that a model's ``isinstance`` checks come out as they would have."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.__dict__["__call__"](*args, **kwargs)

    def refuse(self: Any, name: str, value: Any) -> None:
        raise UnsupportedError(f"it writes to {base.__name__}.{name} as it runs")

    return type(base.__name__, (base,), {"__call__": call, "__setattr__": refuse})


def _is_row(value: Any) -> bool:
    return isinstance(value, mx.array) and value.shape[:1] == (1,)


def _is_worth_sharing(module: Any, calls: set[Shapes]) -> bool:
    """A norm of the hidden state lies between other shared modules. A norm of each head's queries
    does not, so its rows would be joined only to be split again."""
    widest = max((array.ndim for array in leaves(module.parameters())), default=0)
    return widest > 1 or (widest == 1 and all(len(shapes[0]) == 3 for shapes in calls))
