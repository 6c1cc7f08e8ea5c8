"""Acting on a package once the program has imported it, without importing it any sooner."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any


@contextlib.contextmanager
def after_import(package: str, action: Callable[[], object]) -> Iterator[None]:
    """Act now if the package is loaded, or else as soon as an import inside the block loads it."""
    if package in sys.modules:
        action()
        yield
        return
    finder = _Finder(package, action)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        if sys.meta_path:  # Python empties it as it exits
            sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, package: str, action: Callable[[], object]) -> None:
        self._package, self._action = package, action
        self._is_asking_others = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._package or self._is_asking_others:
            return None
        self._is_asking_others = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking_others = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: Any) -> None:
                del loader.exec_module
                execute(module)
                if self in sys.meta_path:
                    self._action()

            loader.exec_module = execute_and_act
        return spec
