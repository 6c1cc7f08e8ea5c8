"""Finding the functions that someone has put into a library's model files and classes.

The probe of a model's behaviour has only a few tokens and no picture, so it would miss a patch that
acts only on long contexts or in the vision tower. So a patch counts as a field of the model does.
"""

import dataclasses
import functools
import gc
import operator
import sys
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any

from mlx_cache.models.identity.contents import Flattener

_MODEL_PACKAGES = (
    *("mlx_lm.models.", "mlx_vlm.models.", "mlx.nn."),
    *("transformers.models.", "torch.nn.modules."),
)
# What a library's models call without importing a function of it by name.
_SHARED_FILES = {
    "mlx": ("mlx.core", "mlx.core.fast", "mlx.nn", "mlx_lm.models.cache"),
    "torch": ("torch.nn.functional",),
}
_LIBRARIES = Flattener.libraries | {
    *("mlx", "mlx_lm", "mlx_vlm", "nanobind"),
    *("torch", "transformers", "kernels", "huggingface_hub", "typing_extensions"),
}
_WRAPPED = {staticmethod: "__func__", classmethod: "__func__", property: "fget"}
# The values of each namespace when it last had no patch. Comparing them is quicker than a search.
_unpatched: dict[str, tuple[Any, ...]] = {}


def patches(classes: Iterable[type], library: str) -> list[tuple[str, Any]]:
    """Return each patch that a model with these classes can reach, with its dotted name."""
    found: list[tuple[str, Any]] = []
    for place, names in _namespaces(frozenset(classes), library).items():
        now, clean = names.copy(), _unpatched.get(place, ())
        if len(now) != len(clean) or not all(map(operator.is_, now.values(), clean)):
            each = ((f"{place}.{name}", _as_patch(value)) for name, value in now.items())
            if own := [(name, patch) for name, patch in each if patch is not None]:
                found += own
            else:
                _unpatched[place] = tuple(now.values())
    return sorted(found, key=lambda item: item[0])


@functools.lru_cache(1024)
def _may_be_code(kind: Any) -> bool:
    """Tell whether a value of that type can be a patch. A class counts where a model holds it."""
    if kind in (FunctionType, MethodType, functools.partialmethod, *_WRAPPED):
        return True
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    can_be_foreign = _is_foreign(kind.__module__) or kind.__name__ in ("partial", "_gc_func")
    return is_callable and can_be_foreign and not issubclass(kind, type)


def _as_patch(value: Any) -> Any:
    """Return the value without the cache's own wrappers, or None if it is the library's."""
    kind: Any = type(value)
    if not _may_be_code(kind):
        return None
    if kind in _WRAPPED:
        return _as_patch(getattr(value, _WRAPPED[kind]))
    if kind.__module__ == "mlx.core":  # a compiled function
        inside = (each for each in gc.get_referents(value) if type(each) is FunctionType)
        return value if any(map(_as_patch, inside)) else None
    if kind is not FunctionType:
        return value
    module = str(value.__globals__.get("__name__"))  # functools.wraps copies __module__
    if module.startswith("mlx_cache."):
        return _as_patch(getattr(value, "__wrapped__", None))
    return value if _is_foreign(module) else None


@functools.lru_cache(64)
def _namespaces(classes: frozenset[type], library: str) -> dict[str, Any]:
    """Return the live attributes of the classes, of their files, and of all that those import."""
    shared = [sys.modules[name] for name in _SHARED_FILES[library] if name in sys.modules]
    places: dict[str, Any] = {file.__name__: vars(file) for file in shared}
    waiting = [*classes, *(v for file in shared for v in vars(file).values() if _is_model_code(v))]
    while waiting:
        code = waiting.pop()
        if isinstance(code, type):
            waiting += code.__bases__
        if _is_model_code(code):
            if isinstance(code, type) and not _is_record(code):
                places[f"{code.__module__}.{code.__qualname__}"] = vars(code)
            if code.__module__ not in places:
                places[code.__module__] = vars(sys.modules[code.__module__])
                waiting += filter(_is_model_code, places[code.__module__].values())
    return places


def _is_record(kind: type) -> bool:
    """Tell whether the class only holds values. Its methods are then generated ones."""
    return dataclasses.is_dataclass(kind) or issubclass(kind, tuple)


def _is_model_code(value: Any) -> bool:
    module = str(value.__module__) if isinstance(value, type | FunctionType) else ""
    return module.startswith(_MODEL_PACKAGES) and module in sys.modules


@functools.lru_cache(4096)
def _is_foreign(module_name: str) -> bool:
    return module_name.partition(".")[0] not in _LIBRARIES
