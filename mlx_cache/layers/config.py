"""A description of a model's cache, layer by layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.errors import InputError
from mlx_cache.layers.handler import CacheType, CacheTypeHandler
from mlx_cache.layers.registry import CacheTypeRegistry, unknown_class


@dataclass(frozen=True)
class LayerCacheConfig:
    """One layer. ``handler`` is None for an unknown class; ``members`` are a ``CacheList``'s."""

    layer_idx: int
    cache_type: CacheType
    supports_block_slicing: bool
    class_name: str
    handler: CacheTypeHandler | None
    window_size: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    members: tuple["LayerCacheConfig", ...] = ()

    def leaves(self) -> Iterator["LayerCacheConfig"]:
        """Yield this layer, or the caches inside it."""
        if not self.members:
            yield self
        for member in self.members:
            yield from member.leaves()

    def __str__(self) -> str:
        inside = [*map(str, self.members), *(f"{k}={v}" for k, v in self.settings.items())]
        return f"{self.class_name}({', '.join(inside)})" if inside else self.class_name


@dataclass(frozen=True)
class ModelCacheConfig:
    model_name: str
    layer_configs: list[LayerCacheConfig]

    @classmethod
    def from_model(cls, model: Any, model_name: str = "") -> Self:
        name = model_name or getattr(model, "model_type", None) or type(model).__name__
        return cls.from_cache_list(make_prompt_cache(model), name)

    @classmethod
    def from_cache_list(cls, cache: Sequence[Any], model_name: str = "") -> Self:
        return cls(model_name, [_describe(idx, layer) for idx, layer in enumerate(cache)])

    @classmethod
    def from_type_list(cls, class_names: Sequence[str], model_name: str = "") -> Self:
        """Build a config from class names, with no window's size and no ``CacheList`` members."""
        handlers = map(CacheTypeRegistry.get_handler_by_class_name, class_names)
        layers = [
            LayerCacheConfig(idx, h.cache_type, h.supports_block_slicing, h.cache_class.__name__, h)
            for idx, h in enumerate(handlers)
        ]
        return cls(model_name, layers)

    @property
    def num_layers(self) -> int:
        return len(self.layer_configs)

    @property
    def is_hybrid(self) -> bool:
        """Whether the model has caches of more than one class."""
        return len({leaf.class_name for leaf in self._leaves()}) > 1

    @property
    def sliceable_layer_count(self) -> int:
        return len(self.get_sliceable_layers())

    def get_sliceable_layers(self) -> list[int]:
        return [c.layer_idx for c in self.layer_configs if c.supports_block_slicing]

    def get_non_sliceable_layers(self) -> list[int]:
        return [c.layer_idx for c in self.layer_configs if not c.supports_block_slicing]

    def get_layer_type(self, layer_idx: int) -> CacheType:
        return self._layer(layer_idx).cache_type

    def get_layer_handler(self, layer_idx: int) -> CacheTypeHandler:
        layer = self._layer(layer_idx)
        if layer.handler is None:
            raise unknown_class(layer.class_name)
        return layer.handler

    def get_type_names(self) -> list[str]:
        return [c.class_name for c in self.layer_configs]

    def get_meta_states(self, cache: Sequence[Any]) -> list[Any]:
        """Return each layer's state other than arrays: a dict, or a list for a ``CacheList``."""
        if len(cache) != self.num_layers:
            raise InputError(f"the cache has {len(cache)} layers, and the model {self.num_layers}")
        return [_meta_state(layer) for layer in cache]

    def supports_full_block_slicing(self) -> bool:
        return all(c.supports_block_slicing for c in self.layer_configs)

    def has_rotating_layers(self) -> bool:
        return any(leaf.cache_type is CacheType.ROTATING_KVCACHE for leaf in self._leaves())

    def get_max_window_size(self) -> int:
        """Return the widest window of any layer that forgets old tokens; 0 if none does."""
        return max((leaf.window_size or 0 for leaf in self._leaves()), default=0)

    def _leaves(self) -> list[LayerCacheConfig]:
        return [leaf for layer in self.layer_configs for leaf in layer.leaves()]

    def _layer(self, layer_idx: int) -> LayerCacheConfig:
        if not 0 <= layer_idx < self.num_layers:
            raise IndexError(f"there is no layer {layer_idx}: the model has {self.num_layers}")
        return self.layer_configs[layer_idx]


def create_default_kvcache_config(num_layers: int, model_name: str = "") -> ModelCacheConfig:
    """Return the config of a plain transformer."""
    if num_layers < 0:
        raise InputError(f"num_layers cannot be negative: {num_layers}")
    return ModelCacheConfig.from_type_list([CacheType.KVCACHE] * num_layers, model_name)


def _describe(layer_idx: int, layer: Any) -> LayerCacheConfig:
    class_name = type(layer).__name__
    handler = CacheTypeRegistry.find_handler(layer)
    if handler is None:
        return LayerCacheConfig(layer_idx, CacheType.UNKNOWN, False, class_name, None)
    members = tuple(_describe(layer_idx, member) for member in handler.members(layer) or ())
    sliceable = all(part.supports_block_slicing for part in members or (handler,))
    window_size, settings = handler.window_size(layer), handler.settings(layer)
    return LayerCacheConfig(
        layer_idx,
        handler.cache_type,
        sliceable,
        class_name,
        handler,
        window_size,
        settings,
        members,
    )


def _meta_state(layer: Any) -> Any:
    handler = CacheTypeRegistry.find_handler(layer)
    if handler is None:
        raise unknown_class(type(layer).__name__)
    if (members := handler.members(layer)) is not None:
        return [_meta_state(member) for member in members]
    num_tokens = handler.num_tokens(layer)
    offset = {} if num_tokens is None else {"offset": num_tokens}
    return offset | handler.settings(layer) | handler.capture(layer).meta
