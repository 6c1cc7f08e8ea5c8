"""Flattening whatever a model holds into a list that is the same in any process.

A value counts by its content, or it is reported as unreadable. Only the functions and classes of
known libraries count by their names.
"""

import copyreg
import dis
import functools
import logging
import re
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

PLAIN = frozenset({int, float, bool, str, type(None)})
Items = Iterable[tuple[Any, Any]]
# The keys that lead to an unreadable value, and then what kind of value it is.
Place = tuple[Any, ...]

_PICKLE_PROTOCOL = 4
_MAX_SHOWN_KEYS = 16
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C
# What Python and its library note in a class, and what is no part of computing with it.
_BOOKKEEPING = re.compile(
    r"_abc_impl|__(module|qualname|doc|repr|firstlineno|static_attributes|slots|slotnames"
    r"|match_args|abstractmethods|orig_bases|parameters|annotat\w+|dataclass_\w+)__"
)


class Flattener:
    """Flattens one model into ``settings`` and ``weights``.

    A subclass adds its library's modules and arrays.
    """

    libraries: frozenset[str] = frozenset({*sys.stdlib_module_names, "numpy", "mlx_cache"})
    weight_type: type | None = None  # values of this type go into ``weights``

    def __init__(self) -> None:
        self.settings: list[Any] = []
        self.weights: list[Any] = []
        self.refusal: str | None = None  # why the settings and weights do not cover the model
        self.has_objects = False  # it met more than modules, arrays and Python's containers
        self.has_foreign_code = False  # it met a function or class that is no known library's
        # By id: each object, kept so that its id is not used again, and what stands for it.
        self.seen: dict[int, tuple[Any, int | str]] = {}

    def flatten(self, model: Any) -> None:
        try:
            self._note(self.add(model))
        except RecursionError:
            self.refusal = "the model holds objects that are nested too deeply to be identified"

    def add_extras(self, items: list[tuple[str, Any]]) -> None:
        """Add what counts as a part of the model, though ``flatten`` does not reach it."""
        self._note(self.add_items(items))

    def _note(self, unreadable: Place | None) -> None:
        if unreadable and not self.refusal:
            *keys, kind = unreadable
            path = ".".join(map(str, keys[:_MAX_SHOWN_KEYS]))
            self.refusal = (
                f"the model's field {path} holds a {kind}, whose content cannot be identified"
            )

    def add_items(self, items: Items) -> Place | None:
        """Add keys with their values, and return the place of the first unreadable value. This
        runs for each module before every request, so it builds no other paths."""
        settings, weight_type, first = self.settings, self.weight_type, None
        for key, value in items:
            kind = type(value)
            if kind is weight_type:
                settings.append(key)
                self.weights.append(value)
            elif kind in PLAIN:
                if key != "_name_or_path":
                    settings += key, value
            else:
                settings.append(key)
                if (place := self.add(value)) and not first:
                    first = key, *place
        settings.append(())
        return first

    def add(self, value: Any) -> Place | None:
        """Add a value, and return the place of the first unreadable value inside it, if any."""
        if id(value) in self.seen:
            self.settings.append(self.seen[id(value)][1])
            return None
        if type(value) is not tuple:  # whether equal tuples are one object is Python's choice
            self.seen[id(value)] = value, len(self.settings)
        return self.add_new(value)

    def add_new(self, value: Any) -> Place | None:
        kind = type(value)
        if kind is list or kind is tuple:
            return self.add_items(enumerate(value))
        if kind is dict and PLAIN.issuperset(map(type, value)):
            return self.add_items(value.items())
        self.has_objects = True
        self.settings.append(kind.__qualname__)
        try:
            parts = self.parts(value)
        except Exception:  # a lock, a file, or any other object whose state Python cannot show
            return (kind.__qualname__,)
        return self.add_items(parts)

    def is_known(self, module_name: Any) -> bool:
        return str(module_name).partition(".")[0] in self.libraries

    def parts(self, value: Any) -> Items:
        """Return an object's named parts, or raise if Python cannot show them."""
        kind = type(value)
        if kind is bytes:
            return [("hash", xxhash.xxh3_128_hexdigest(value))]
        if kind is set or kind is frozenset:
            return list(enumerate(sorted(value, key=repr)))
        if kind is dict or kind is types.MappingProxyType:
            return list(enumerate(value.items()))
        if kind is types.FunctionType:
            return self._function_parts(value)
        if kind is types.CodeType:
            return _attributes(value, "co_code", "co_consts", "co_names", "co_varnames")
        if kind is types.MethodType:
            return _attributes(value, "__func__", "__self__")
        if kind is staticmethod or kind is classmethod:
            return _attributes(value, "__func__")
        if kind is property:
            return _attributes(value, "fget")
        if kind is functools.cached_property:
            return _attributes(value, "func")
        if kind is weakref.ref:
            return [("target", value())]
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, types.ModuleType) and self.is_known(value.__name__):
            return _attributes(value, "__name__")
        if isinstance(value, logging.Logger):
            return _attributes(value, "name")
        # Pickle's protocol gives the state that is kept in C, and refuses if it cannot. The fields
        # are read too, since a class may leave some of them out of its pickles.
        reduce = copyreg.dispatch_table.get(kind)
        recipe: Any = reduce(value) if reduce else value.__reduce_ex__(_PICKLE_PROTOCOL)
        if isinstance(recipe, str):
            recipe = getattr(value, "__module__", None), recipe
        members = [list(iterator or ()) for iterator in recipe[3:5]]
        return [*fields_of(value).items(), ("__class__", kind), ("state", [*recipe[:3], *members])]

    def _function_parts(self, function: types.FunctionType) -> Items:
        """Return a function's code, closure, defaults and globals, or a library function's name."""
        module = function.__globals__.get("__name__")  # functools.wraps copies __module__
        if is_foreign := not self.is_known(module):
            self.has_foreign_code = True
        elif not function.__closure__ and "<" not in function.__code__.co_qualname:
            return [(module, function.__code__.co_qualname)]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return [
            # An empty cell is compared without a look at the other's value.
            *((name, cell.cell_contents) for name, cell in cells if types.CellType() != cell),
            *_attributes(function, "__code__", "__defaults__", "__kwdefaults__", "__dict__"),
            *(self._globals(function) if is_foreign else ()),
        ]

    def _globals(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        """Yield the globals that the function reads. A user's module yields the attributes read."""
        own, attributes = _names_in(function.__code__)
        waiting = [
            (name, function.__globals__[name]) for name in own if name in function.__globals__
        ]
        visited = set()
        for path, value in waiting:
            if not isinstance(value, types.ModuleType) or self.is_known(value.__name__):
                yield path, value
            elif value not in visited:
                visited.add(value)
                held = vars(value)
                waiting += [(f"{path}.{name}", held[name]) for name in attributes if name in held]

    def _class_parts(self, kind: type) -> Items:
        # A class from ``exec`` or ``make_dataclass`` names a module that does not hold it.
        outermost = getattr(sys.modules.get(kind.__module__), kind.__qualname__.split(".")[0], None)
        is_there = outermost is kind or (outermost is not None and "." in kind.__qualname__)
        if self.is_known(kind.__module__) and (is_there or kind.__flags__ & _IMMUTABLE_TYPE):
            return [(kind.__module__, kind.__qualname__)]
        self.has_foreign_code = True
        own = [item for item in vars(kind).items() if _is_used(*item)]
        return [("__name__", kind.__name__), *own, ("__bases__", kind.__bases__)]


def fields_of(value: Any) -> dict[str, Any]:
    """Return the fields in an object's ``__dict__`` and in its slots."""
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def _attributes(value: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, getattr(value, name)) for name in names]


def _is_used(name: str, attribute: Any) -> bool:
    """Tell whether a class's attribute is more than Python's own bookkeeping."""
    return not (_BOOKKEEPING.fullmatch(name) or isinstance(attribute, types.GetSetDescriptorType))


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """Return the globals that the code reads, and all names that it uses, nested code included."""
    reads = ("LOAD_GLOBAL", "LOAD_NAME")
    own = [step.argval for step in dis.get_instructions(code) if step.opname in reads]
    names = list(code.co_names)
    for inner in (each for each in code.co_consts if isinstance(each, types.CodeType)):
        own += _names_in(inner)[0]
        names += _names_in(inner)[1]
    return list(dict.fromkeys(own)), list(dict.fromkeys(names))
