"""The table from a cache class to its handler."""

import contextlib
import importlib
from typing import Any, ClassVar

from mlx_cache.errors import InputError, UnsupportedError
from mlx_cache.layers import containers, recurrent, rows, windows
from mlx_cache.layers.handler import CacheType, CacheTypeHandler

# The module with the handler for each cache class that only one model has. It is
# imported when the class is met, since another release of mlx-lm may not have the model.
_MODELS_OWN = {"LayerCache": "mlx_cache.layers.deepseek"}


class CacheTypeRegistry:
    """Finds a handler by a layer's exact class: a subclass may hold more than its base does."""

    _handlers: ClassVar[dict[type, CacheTypeHandler]] = {
        handler.cache_class: handler
        for handler in (
            rows.KVCacheHandler(),
            rows.QuantizedKVCacheHandler(),
            rows.ConcatenateKVCacheHandler(),
            windows.RotatingKVCacheHandler(),
            windows.ChunkedKVCacheHandler(),
            recurrent.ArraysCacheHandler(),
            containers.CacheListHandler(),
        )
    }

    @classmethod
    def register(cls, handler: CacheTypeHandler) -> None:
        """Use ``handler`` for its ``cache_class`` from now on."""
        if not isinstance(handler, CacheTypeHandler):
            raise InputError(f"register takes an instance of a CacheTypeHandler, not {handler!r}")
        if not isinstance(getattr(handler, "cache_class", None), type):
            raise InputError(f"{type(handler).__name__} must set cache_class to a class")
        cls._handlers[handler.cache_class] = handler

    @classmethod
    def find_handler(cls, layer: Any) -> CacheTypeHandler | None:
        """Return the handler for this cache object, if there is one."""
        if type(layer) not in cls._handlers:
            cls._load_models_own(type(layer).__name__)
        return cls._handlers.get(type(layer))

    @classmethod
    def detect_cache_type(cls, layer: Any) -> CacheType:
        handler = cls.find_handler(layer)
        return handler.cache_type if handler else CacheType.UNKNOWN

    @classmethod
    def get_handler(cls, cache_type: CacheType) -> CacheTypeHandler:
        if cache_type in (CacheType.CUSTOM, CacheType.UNKNOWN):
            raise UnsupportedError(f"the cache type '{cache_type}' has no one handler")
        return cls.get_handler_by_class_name(cache_type)

    @classmethod
    def get_handler_by_class_name(cls, class_name: str) -> CacheTypeHandler:
        cls._load_models_own(class_name)
        for cache_class, handler in cls._handlers.items():
            if cache_class.__name__ == class_name:
                return handler
        raise unknown_class(class_name)

    @classmethod
    def _load_models_own(cls, class_name: str) -> None:
        if class_name in _MODELS_OWN:
            with contextlib.suppress(ImportError):
                handler = importlib.import_module(_MODELS_OWN[class_name]).HANDLER
                cls._handlers.setdefault(handler.cache_class, handler)


def unknown_class(class_name: str) -> UnsupportedError:
    return UnsupportedError(f"no handler is registered for the cache class {class_name}")
