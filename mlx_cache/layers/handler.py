"""The contract between mlx-cache and one cache class."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar

import mlx.core as mx


class CacheType(StrEnum):
    KVCACHE = "KVCache"
    QUANTIZED_KVCACHE = "QuantizedKVCache"
    CONCATENATE_KVCACHE = "ConcatenateKVCache"
    ROTATING_KVCACHE = "RotatingKVCache"
    CHUNKED_KVCACHE = "ChunkedKVCache"
    ARRAYS_CACHE = "ArraysCache"
    LAYER_CACHE = "LayerCache"
    CACHE_LIST = "CacheList"
    CUSTOM = "custom"  # a class whose handler a user registered
    UNKNOWN = "unknown"  # a class with no handler


@dataclass(frozen=True)
class LayerState:
    """What one layer holds: arrays, each with a leading batch axis, and values that fit in JSON."""

    arrays: dict[str, mx.array]
    meta: dict[str, Any] = field(default_factory=dict)

    def held(self) -> "LayerState":
        """Return a copy with second handles on the arrays, which a write in place leaves alone."""
        return LayerState({name: copy.copy(a) for name, a in self.arrays.items()}, self.meta)


class CacheTypeHandler(ABC):
    """Takes the state out of one cache class, and puts it back.

    A sliceable class holds only rows: each array is ``(batch, ..., tokens, width)``, and its
    first n rows are the state after n tokens. Every other class is checkpointed whole.
    """

    cache_class: ClassVar[type]
    cache_type: ClassVar[CacheType] = CacheType.CUSTOM
    supports_block_slicing: ClassVar[bool] = False

    @abstractmethod
    def capture(self, layer: Any) -> LayerState:
        """The layer's state, with no arrays if it is empty. It may alias the layer's own.

        Rows may be followed by spare ones, and need no ``meta``.
        """

    @abstractmethod
    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        """Make a new, empty ``layer`` hold ``state``, whose arrays become its own.

        Rows may be followed by spare ones.
        """

    def num_tokens(self, layer: Any) -> int | None:
        """Return how many tokens the layer has seen, if it counts them."""
        offset = getattr(layer, "offset", None)
        return offset if isinstance(offset, int) else None

    def settings(self, layer: Any) -> dict[str, Any]:
        """Return what the layer was built with. State is shared only under equal settings."""
        return {}

    def window_size(self, layer: Any) -> int | None:
        """Return how many recent tokens the layer keeps, if it forgets the others."""
        return None

    def split_limit(self, layer: Any, mask_window: int | None) -> int | None:
        """Return the length past which the state depends on where the prefill was split, if any.

        ``mask_window`` is the widest window that the model asked of the layer's ``make_mask``.
        """
        return None

    def members(self, layer: Any) -> Sequence[Any] | None:
        """The caches inside a container, which have handlers of their own."""
        return None

    def rewind(self, layer: Any, num_tokens: int) -> None:
        """Forget the last tokens of the pass that the layer has just been through. At least one
        of that pass's tokens stays. Drafts use this, with the built-in handlers only."""
        raise NotImplementedError(f"a {type(layer).__name__} cannot be rolled back")

    def remember(self, layer: Any) -> Callable[[], LayerState]:
        """Called before a decode step. The result, called after it, gives the earlier state.

        Holding on to the arrays makes MLX copy any that the step writes in place, so a class
        that does so had better undo the step.
        """
        held = self.capture(layer).held()
        return lambda: held
