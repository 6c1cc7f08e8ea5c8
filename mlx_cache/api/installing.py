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
import sys
import threading
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from mlx_cache.api import passthrough
from mlx_cache.api.base import Engine
from mlx_cache.api.entry_points import is_uncached, replaced_throughout, uncached
from mlx_cache.api.import_hooks import after_import
from mlx_cache.dependencies import mlx_lm_version
from mlx_cache.errors import CacheError, UnsupportedError
from mlx_cache.reuse.manager import PathLike, StoreManager
from mlx_cache.reuse.report import Reuse
from mlx_cache.sizes import Size
from mlx_cache.store.backends.base import Backend, NoArrays

logger = logging.getLogger("mlx_cache")


class _Library(NamedTuple):
    stock: tuple[str, ...]  # the modules that have these functions
    needs: str  # our module that loads only if the installed version is supported
    cached: str  # ours, whose functions have the same names and signatures
    functions: tuple[str, ...]


# By package. mlx-lm's ``generate`` looks up ``stream_generate`` at each call, so it needs no row.
_LIBRARIES = {
    "mlx_lm": _Library(
        ("mlx_lm.generate",),
        "mlx_cache.api.dropin",
        "mlx_cache.api.dropin",
        ("stream_generate", "generate_step", "batch_generate"),
    ),
    "mlx_vlm": _Library(
        ("mlx_vlm", "mlx_vlm.generate"),
        "mlx_cache.api.vlm",
        "mlx_cache.vlm",
        ("generate", "stream_generate", "generate_step"),
    ),
}

_EVALUATE = "mlx_lm.evaluate"  # its scoring calls the model itself, so it has a hook of its own

_installations: list["Installation"] = []  # the last one serves
_replacements = contextlib.ExitStack()
_lock = threading.RLock()


class Installation(Engine):
    """One store and one budget for every model that the program generates with."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._why_unsupported: str | None = None
        try:
            mlx_lm_version()
        except UnsupportedError as error:
            self._why_unsupported = str(error)
            passthrough.warn_once(self._why_unsupported)
        self._made: StoreManager | None = None
        self.why_bypassed = self._why_unsupported  # the latest cause, which needs no store
        with _lock:
            if not _installations:
                for package in _LIBRARIES:
                    replace = functools.partial(_replace_functions, package)
                    _replacements.enter_context(after_import(package, replace))
                _replacements.enter_context(after_import(_EVALUATE, _hook_evaluation))
            _installations.append(self)

    @property
    def _manager(self) -> StoreManager:  # type: ignore[override]
        with _lock:
            self._made = self._made or StoreManager(self._backend(), **self._options)
            return self._made

    @property
    def last_reuse(self) -> Reuse | None:
        """The latest request's reuse. Asking for it does not open the store."""
        return self._made.last_reuse() if self._made else None

    def _keep_to_memory(self, cause: CacheError) -> StoreManager:
        logger.warning("this rank caches only in memory: %s", cause)
        self._options |= dict.fromkeys(("cache_dir", "disk_limit", "remote"))
        return self._manager

    def _backend(self) -> Backend:
        if self._why_unsupported:  # MLX may be as old as mlx-lm, or missing too
            return NoArrays()
        from mlx_cache.store.backends.mlx import MLXBackend

        return MLXBackend()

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
    """Hook the package's functions. This runs inside the program's import, so must not fail."""
    library = _LIBRARIES[package]
    for name in library.functions:
        found = (getattr(sys.modules.get(module), name, None) for module in library.stock)
        if stock := next(filter(None, found), None):
            replacement = _replacement(stock, library, name)
            _replacements.enter_context(replaced_throughout(package, stock, replacement))


def _hook_evaluation() -> None:
    """Hook ``mlx_lm.evaluate``. This runs inside the program's import, so must not fail."""
    library = _LIBRARIES["mlx_lm"]
    if (why := passthrough.why_unavailable(library.needs)) is None:
        from mlx_cache.models.compat import wrapping_evaluation

        wrap = functools.partial(_replacement, library=library, name="process_prompt")
        try:
            _replacements.enter_context(wrapping_evaluation(sys.modules[_EVALUATE], wrap))
        except UnsupportedError as error:
            why = str(error)
    if why:
        passthrough.warn_once(why)
        _note_bypass(why)


def _note_bypass(why: str) -> None:
    for installation in _installations[-1:]:
        installation.why_bypassed = why


def _replacement(stock: Callable[..., Any], library: _Library, name: str) -> Callable[..., Any]:
    """Return the cached stand-in for ``stock``. After ``uninstall`` it only calls ``stock``."""

    @functools.wraps(stock)
    def replacement(*args: Any, **keywords: Any) -> Any:
        if is_uncached() or not _installations:
            return stock(*args, **keywords)
        if keywords.get("formatter") is None:  # LangChain still passes it; mlx-lm has dropped it
            keywords.pop("formatter", None)
        manager, why = None, passthrough.why_unavailable(library.needs)
        try:
            manager = installed_manager()
        except CacheError as error:  # ``run`` opens the store only now
            if why is None and any(map(_group_of, _models_in(*args, *keywords.values()))):
                manager = _installations[-1]._keep_to_memory(error)  # the other ranks count on it
            else:
                why = why or str(error)

        def bypass(cause: object) -> Any:
            reuse = Reuse.bypassed(0, str(cause))
            _note_bypass(str(cause))
            if manager:
                manager.count(reuse)
            logger.info("%s", reuse.reason)
            return uncached(stock, *args, **passthrough.without_ours(keywords))

        if why:
            passthrough.warn_once(why)
            return bypass(why)
        try:
            _refuse_foreign_code(*args, *keywords.values())
            cached = getattr(importlib.import_module(library.cached), name)
            result = uncached(cached, *args, **keywords)
        except CacheError as error:
            return bypass(error)
        return _started_or(result, bypass) if isinstance(result, Generator) else result

    return replacement


def _started_or(
    items: Generator[Any, None, None], bypass: Callable[[CacheError], Any]
) -> Generator[Any, None, None]:
    """Yield the items, or ``bypass``'s if the generator refuses the request as it starts."""
    with contextlib.closing(items):
        try:
            first = list(itertools.islice(items, 1))
        except CacheError as error:
            first, items = [], bypass(error)
        yield from first
        yield from items


def _refuse_foreign_code(*arguments: Any) -> None:
    """Raise if a model runs code from outside its library, since its state may have no key."""
    from mlx_cache.models.identity.foreign_code import foreign_code
    from mlx_cache.models.ranks import MLXRanks

    for model in _models_in(*arguments):
        names = [foreign_code(model)]
        if group := _group_of(model):  # in a pipeline, only one rank may have that code
            names = MLXRanks(group).gather(names[0])
        if name := next(filter(None, names), None):
            raise UnsupportedError(
                f"the model runs {name}, which may depend on more than its input"
            )


def _models_in(*arguments: Any) -> list[Any]:
    import mlx.nn as nn

    return [each for each in arguments if isinstance(each, nn.Module)]


def _group_of(model: Any) -> Any:
    from mlx_cache.models.shards import group_of

    with contextlib.suppress(UnsupportedError):  # such a model is bypassed on every rank
        return group_of(model)
