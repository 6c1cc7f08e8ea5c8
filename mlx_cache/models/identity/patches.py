"""Finding the functions that someone has put into a library's model files and classes.

The probe of a model's behaviour has only a few tokens and no picture, so it would miss a patch that
acts only on long contexts or in the vision tower. So a function that replaces a library's counts by
its code. One that wraps the library's is mostly a profiler's, and is left to the probe.
"""

import functools
import sys
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType
from typing import Any

import xxhash

from mlx_cache.models.identity.contents import Flattener

_MODEL_PACKAGES = ("mlx_lm.models.", "mlx_vlm.models.", "transformers.models.")
_LIBRARIES = Flattener.libraries | {"mlx", "mlx_lm", "mlx_vlm", "torch", "transformers", "kernels"}
_WRAPPED = {functools.partial: "func", staticmethod: "__func__", property: "fget"}


def patches(probed: Iterable[type], unprobed: Iterable[type] = ()) -> list[str]:
    """Return the place and a hash of the code of each patch that a model's classes can reach. In
    the classes that the probe does not run, wrappers count too, and so do MLX's own layers."""
    in_probe = _namespaces(frozenset(probed), _MODEL_PACKAGES)
    outside = _namespaces(frozenset(unprobed), (*_MODEL_PACKAGES, "mlx.nn."))
    found = []
    for place, names in (in_probe | outside).items():
        for name, value in names.copy().items():
            if type(value) in _WRAPPED:
                value = getattr(value, _WRAPPED[type(value)])
            is_patch = type(value) is FunctionType and _is_foreign(
                value.__globals__.get("__name__")
            )
            if is_patch and not (place in in_probe and _wraps(value, name)):
                found.append(f"{place}.{name} {_hash_of(value.__code__)}")
    return sorted(found)


def _wraps(function: FunctionType, name: str) -> bool:
    """Tell whether the function holds the one that had this name."""
    cells = [cell.cell_contents for cell in function.__closure__ or () if CellType() != cell]
    named = map(function.__globals__.get, function.__code__.co_names)
    held = (
        *cells,
        *named,
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    )
    return any(callable(each) and getattr(each, "__name__", None) == name for each in held)


@functools.lru_cache(64)
def _namespaces(classes: frozenset[type], packages: tuple[str, ...]) -> dict[str, Any]:
    """The live attributes of the classes, of their files, and of what those files import."""
    owners = {base for each in classes for base in each.__mro__ if _is_in(base, packages)}
    files = {sys.modules[each.__module__] for each in owners}
    imported = {v for file in files for v in vars(file).values() if _is_code_in(v, packages)}
    files |= {sys.modules[each.__module__] for each in imported}
    owners |= {each for each in imported if isinstance(each, type)}
    places = {f"{each.__module__}.{each.__qualname__}": vars(each) for each in owners}
    return places | {file.__name__: vars(file) for file in files}


def _is_code_in(value: Any, packages: tuple[str, ...]) -> bool:
    return isinstance(value, type | FunctionType) and _is_in(value, packages)


def _is_in(code: Any, packages: tuple[str, ...]) -> bool:
    return str(code.__module__).startswith(packages) and code.__module__ in sys.modules


@functools.lru_cache(4096)
def _is_foreign(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] not in _LIBRARIES


@functools.lru_cache(256)
def _hash_of(code: CodeType) -> str:
    flattener = Flattener()
    flattener.add(code)
    return xxhash.xxh3_64_hexdigest(repr(flattener.settings).encode())
