"""``install``: the cache behind the functions that other people's programs call.

Nothing here imports MLX or mlx-lm before the program does, since a program may first set
``HF_HOME`` or the default device, which those read when they are imported.
"""

import contextlib
import functools
import importlib
import itertools
import logging
import os
import threading
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from mlx_cache.engine.manager import PathLike, StoreManager
from mlx_cache.engine.reuse import Reuse
from mlx_cache.errors import CacheError, UnsupportedError
from mlx_cache.frontends.base import Engine
from mlx_cache.inputs.sizes import Size
from mlx_cache.loading.imports import after_import
from mlx_cache.loading.packages import mlx_lm_version

logger = logging.getLogger("mlx_cache")


class _Library(NamedTuple):
    stock: str  # the module that has these functions
    cached: str  # ours, whose functions have the same names and signatures
    functions: tuple[str, ...]


# By package. mlx-lm's ``generate`` looks up ``stream_generate`` at each call, so it needs no row.
_LIBRARIES = {
    "mlx_lm": _Library(
        "mlx_lm.generate",
        "mlx_cache.frontends.dropin",
        ("stream_generate", "generate_step", "batch_generate"),
    ),
    "mlx_vlm": _Library(
        "mlx_vlm.generate.dispatch", "mlx_cache.vlm", ("generate", "stream_generate")
    ),
}

_installations: list["Installation"] = []  # the last one serves
_replacements = contextlib.ExitStack()
_lock = threading.RLock()


class Installation(Engine):
    """One store and one budget for every model that the program generates with."""

    def __init__(self, **options: Any) -> None:
        mlx_lm_version()
        self._options = options
        self._made: StoreManager | None = None
        with _lock:
            if not _installations:
                for package in _LIBRARIES:
                    replace = functools.partial(_replace_functions, package)
                    _replacements.enter_context(after_import(package, replace))
            _installations.append(self)

    @property
    def _manager(self) -> StoreManager:  # type: ignore[override]
        from mlx_cache.backends.mlx import MLXBackend

        with _lock:
            self._made = self._made or StoreManager(MLXBackend(), **self._options)
            return self._made

    def uninstall(self) -> None:
        """Put the libraries' own functions back, finish all writes, and free the memory."""
        with _lock:
            if self in _installations:
                _installations.remove(self)
            if not _installations:
                _replacements.close()
        if self._made:
            self._made.close()

    close = uninstall


def install(
    *,
    cache_dir: PathLike | None = None,
    memory_limit: Size | None = None,
    disk_limit: Size | None = None,
    remote: str | None = None,
    block_size: int = 256,
) -> Installation:
    """Cache each call of mlx-lm's and mlx-vlm's generating functions, until the result is told to
    ``uninstall``, or its ``with`` block ends. ``cache_dir`` defaults to ``MLX_CACHE_DIR``."""
    installation = Installation(
        cache_dir=(os.environ.get("MLX_CACHE_DIR") or None) if cache_dir is None else cache_dir,
        memory_limit=memory_limit,
        disk_limit=disk_limit,
        remote=remote,
        block_size=block_size,
    )
    try:
        installation.stats()  # opens the store, so that a bad option is refused here
    except BaseException:
        installation.uninstall()
        raise
    return installation


def installed_manager() -> StoreManager | None:
    return next((installation._manager for installation in _installations[-1:]), None)


def _replace_functions(package: str) -> None:
    from mlx_cache.mlx_lm_compat.entry_points import replaced_throughout

    library = _LIBRARIES[package]
    for name in library.functions:
        stock = getattr(importlib.import_module(library.stock), name)
        replacement = _replacement(stock, library.cached, name)
        _replacements.enter_context(replaced_throughout(package, stock, replacement))


def _replacement(stock: Callable[..., Any], cached_module: str, name: str) -> Callable[..., Any]:
    """The program may keep it after ``uninstall``. It then only calls ``stock``."""
    from mlx_cache.mlx_lm_compat.entry_points import is_uncached, uncached

    @functools.wraps(stock)
    def replacement(*args: Any, **keywords: Any) -> Any:
        if is_uncached() or (manager := installed_manager()) is None:
            return stock(*args, **keywords)
        if keywords.get("formatter") is None:  # LangChain still passes it; mlx-lm has dropped it
            keywords.pop("formatter", None)

        def bypass(error: CacheError) -> Any:
            reuse = Reuse.bypassed(0, str(error))
            manager.count(reuse)
            logger.info("%s", reuse.reason)
            return uncached(stock, *args, **keywords)

        try:
            _refuse_unsafe_models(*args, *keywords.values())
            cached = getattr(importlib.import_module(cached_module), name)
            result = uncached(cached, *args, **keywords)
        except CacheError as error:
            return bypass(error)
        return _started_or(result, bypass) if isinstance(result, Generator) else result

    return replacement


def _started_or(
    items: Generator[Any, None, None], bypass: Callable[[CacheError], Any]
) -> Generator[Any, None, None]:
    """Our generators refuse some requests only when started, but before they run the model."""
    with contextlib.closing(items):
        try:
            first = list(itertools.islice(items, 1))
        except CacheError as error:
            first, items = [], bypass(error)
        yield from first
        yield from items


def _refuse_unsafe_models(*arguments: Any) -> None:
    """Nobody has vouched for this program's models, as a caller of our own functions does."""
    import mlx.core as mx
    import mlx.nn as nn

    from mlx_cache.runners.foreign_code import foreign_code

    for model in (each for each in arguments if isinstance(each, nn.Module)):
        if name := foreign_code(model):
            raise UnsupportedError(
                f"the model runs {name}, which may depend on more than its input"
            )
        # Each process has a store of its own, and all must make the same passes.
        for fields in map(vars, model.modules()):
            sizes = [f.size() for f in fields.values() if isinstance(f, mx.distributed.Group)]
            if max([fields.get("pipeline_size") or 1, *sizes]) > 1:
                raise UnsupportedError("the model is shared out among several processes")
