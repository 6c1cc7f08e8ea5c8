"""A pass over a token and its draft, which can be rolled back to any of its tokens."""

import copy
from typing import Any

import mlx.core as mx

from mlx_cache.layers import state
from mlx_cache.layers.state import Cache
from mlx_cache.models.batching.padding import detach_recurrent
from mlx_cache.models.runner import MLXRunner, as_checkpoint
from mlx_cache.models.segments import ModulePath, RecurrentCall, recurrent_layers
from mlx_cache.store import Checkpoint


class VerifyingPass:
    """Making one runs the model, lazily, on the cache and at least two tokens.

    Rows and windows are rolled back by their handlers. A recurrent layer has only its latest state,
    so the pass keeps the state from before it, and the inputs of the recurrent modules. Those
    modules alone then run again on the tokens that were kept.
    """

    def __init__(self, runner: MLXRunner, cache: Cache, tokens: list[int]) -> None:
        self.tokens = tokens
        self._names = dict(recurrent_layers(cache))
        self._calls: list[tuple[str, RecurrentCall]] = []
        mx.async_eval(detach_recurrent(cache))  # a view would keep a whole batch's state alive
        leaves = state.checkpointed(cache)
        self._before = {n: copy.deepcopy(each) for n, each, _ in leaves if id(each) in self._names}
        logits = runner.with_hook(self._record)(mx.array([tokens]), cache=cache)
        self.logits = logits[0]  # of shape (tokens, vocabulary)
        for _, layers in runner.parts(cache)[1:]:  # the logits do not wait for a draft model
            mx.async_eval([layer.state for layer in layers])
        # For checkpoints. A model with only windows takes none, since it stores their rows.
        self._checkpointed = [
            leaf._replace(layer=self._before.get(leaf.name) or copy.deepcopy(leaf.layer))
            for leaf in (() if runner.window else leaves)
        ]

    def rewind(self, cache: Cache, num_kept: int) -> None:
        """Leave the first tokens of the pass in the cache that it ran on, or in a copy of that."""
        if num_kept < len(self.tokens):
            self._rewind(list(state.leaves(cache)), num_kept)

    def checkpoint(self, num_kept: int) -> Checkpoint:
        """Compute the checkpoint after that many tokens, also when the cache has moved on."""
        leaves = [leaf._replace(layer=copy.deepcopy(leaf.layer)) for leaf in self._checkpointed]
        self._rewind(leaves, num_kept)
        return as_checkpoint(state.capture_leaves(leaves))

    def _record(self, path: ModulePath, module: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        call = RecurrentCall(module, args, kwargs)
        self._calls.append((self._names[id(call.layer)], call))
        return module(*args, **kwargs)

    def _rewind(self, leaves: list[state.Leaf], num_kept: int) -> None:
        recurrent = copy.deepcopy(self._before)
        for name, call in self._calls:
            call.module(**call.segment(0, num_kept, recurrent[name]))
        for name, layer, handler in leaves:
            if name in recurrent:
                layer.cache = recurrent[name].cache
            elif handler.num_tokens(layer) != 0:  # some layers stay empty for good
                handler.rewind(layer, len(self.tokens) - num_kept)
