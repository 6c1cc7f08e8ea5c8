"""A served model's vision tower, which is in memory only while it is of use."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlx_cache.errors import CacheError
from mlx_cache.models.identity.weights import hash_whole
from mlx_cache.store.backends.mlx import MLXBackend


class Tower:
    """The weights that only pictures pass through. It starts out released."""

    def __init__(self, model: Any, reopen: Callable[[], Any]) -> None:
        """``reopen`` gives the same model again, with none of its weights read."""
        self._model, self._reopen, self.is_loaded = model, reopen, True
        weights = _weights_of(model)
        self.nbytes = sum(weight.nbytes for weight in weights.values())
        self._digest = _digest_of(weights)
        self.release()

    def load(self) -> None:
        """Read the weights, unless they are loaded. Stored state is keyed by the first ones."""
        if self.is_loaded:
            return
        mx.eval(weights := _weights_of(self._reopen()))
        if _digest_of(weights) != self._digest:
            raise CacheError("the vision tower's files have changed since the model was loaded")
        self._model.update(tree_unflatten(list(weights.items())))
        self.is_loaded = True

    def release(self) -> None:
        """Free the weights. Empty arrays take their place, so that any use of them fails."""
        empty = [(path, mx.zeros(0, each.dtype)) for path, each in _weights_of(self._model).items()]
        mx.eval(empty)
        self._model.update(tree_unflatten(empty))
        self.is_loaded = False
        mx.clear_cache()


def _weights_of(model: Any) -> dict[str, mx.array]:
    """List the weights of the modules beside the language model, which all of its views share."""
    weights: Any = tree_flatten(model.parameters())
    return {p: each for p, each in weights if "." in p and not p.startswith("language_model.")}


def _digest_of(weights: dict[str, mx.array]) -> dict[str, bytes]:
    return dict(zip(weights, hash_whole(list(MLXBackend().to_host(weights).values())), strict=True))
