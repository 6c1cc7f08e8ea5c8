"""Finding code in a model that is not MLX's, mlx-lm's or mlx-vlm's own.

Such code may read a global or a file, which a model's identity cannot cover.
"""

import functools
from typing import Any

_STOCK = ("mlx", "mlx_lm", "mlx_vlm", "builtins", "nanobind")


def foreign_code(model: Any) -> str | None:
    """Return the name of the model's first class or function from outside those libraries."""
    waiting, seen = [model], set()
    while waiting:
        if id(node := waiting.pop()) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, functools.partial):
            waiting += [node.func, *node.args, *node.keywords.values()]
        elif callable(node):
            for code in (node, type(node).__call__):  # a stock class may have been patched
                if _module_of(code).partition(".")[0] not in _STOCK:
                    return str(getattr(code, "__qualname__", type(code).__qualname__))
        if isinstance(node, dict):
            waiting += [*node.values(), *getattr(node, "__dict__", {}).values()]
        elif isinstance(node, list | tuple):
            waiting += node
    return None


def _module_of(code: Any) -> str:
    """Return the module that defines the code, also if ``functools.wraps`` has renamed it."""
    if isinstance(names := getattr(code, "__globals__", None), dict):
        return str(names.get("__name__"))
    return str((code if isinstance(code, type) else type(code)).__module__)
