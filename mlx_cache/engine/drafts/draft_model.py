"""Drafts from a network: a small model, or the model's own multi-token head."""

import copy
import functools
from abc import abstractmethod
from collections import deque
from typing import Any

import mlx.core as mx

from mlx_cache.engine.drafts.drafter import MAX_DRAFT_TOKENS, Drafter, Proposal
from mlx_cache.layers import state
from mlx_cache.models.token_head import HeadState, TokenHead, reporting_hidden_states

_FIRST_CHANCE = 0.7
_LEARNING_RATE = 0.1
_RECOVERY_RATE = 0.01  # for each token with no proposal, so that a bad stretch is not for good


class CostlyDrafter(Drafter):
    """A drafter that runs a network. Its chance is known beforehand, so it is asked only for as
    many tokens as pay. Its greedy choice is proposed, which leaves the sampler's seed alone."""

    def __init__(self) -> None:
        self.chance = _FIRST_CHANCE  # that a token is kept, if those before it were
        self.backlog: list[mx.array] = []  # the tokens that ``catch_up`` would feed
        self._latest = 0
        self._unchecked: list[int] = []

    def extend(self, token: int) -> None:
        self._latest = token
        if not self._unchecked:
            self.chance += _RECOVERY_RATE * (_FIRST_CHANCE - self.chance)
            return
        is_kept = self._unchecked.pop(0) == token
        self.chance += _LEARNING_RATE * (is_kept - self.chance)
        if not is_kept:
            self._unchecked.clear()

    def propose(self, max_tokens: int) -> Proposal:
        self._unchecked = self._draw(self._latest, max_tokens)
        return Proposal(list(self._unchecked), [self.chance] * len(self._unchecked))

    @abstractmethod
    def on_step(self, token: mx.array) -> None:
        """Take note that the model has been fed this token, of shape (1,), with no draft."""

    def on_verified(self, row: int) -> None:
        """Take note that this row of the latest verifying pass has been kept."""

    def catch_up(self) -> None:
        """Bring the drafter's part of the sequence's cache level with the model's."""

    @abstractmethod
    def _draw(self, latest: int, num_tokens: int) -> list[int]: ...


class ModelDrafter(CostlyDrafter):
    """The draft model's layers follow the model's own in the sequence's cache."""

    def __init__(self, model: Any, cache: state.Cache, first_layer: int) -> None:
        """``cache`` is the sequence's own list, whose entries are replaced if it is quantized."""
        super().__init__()
        self._model, self._cache, self._first_layer = model, cache, first_layer

    def on_step(self, token: mx.array) -> None:
        """Put the token by. While nothing is drafted, one pass then serves many steps."""
        self.backlog.append(token)
        if len(self.backlog) > MAX_DRAFT_TOKENS:
            self.catch_up()

    def catch_up(self) -> None:
        if self.backlog:
            layers = self._cache[self._first_layer :]
            self._model(mx.concatenate(self.backlog)[None], cache=layers)
            self.backlog = []
            mx.async_eval([layer.state for layer in layers])

    def _draw(self, latest: int, num_tokens: int) -> list[int]:
        """Copying rows would cost the whole context, so they are written and then trimmed."""
        self.catch_up()
        layers = self._cache[self._first_layer :]
        rows = [leaf for leaf in state.leaves(layers) if leaf.handler.supports_block_slicing]
        scratch = copy.deepcopy(layers, {id(leaf.layer): leaf.layer for leaf in rows})
        tokens = [mx.array([latest])]
        for _ in range(num_tokens):
            tokens.append(self._model(tokens[-1][None], cache=scratch)[:, -1].argmax(-1))
            mx.async_eval(tokens[-1])
        for _, layer, handler in rows:
            if handler.num_tokens(layer):
                handler.rewind(layer, num_tokens)
        drawn: Any = mx.concatenate(tokens[1:]).tolist()
        return list(drawn)


class HeadDrafter(CostlyDrafter):
    """The head goes on from the model's hidden states, which only a pass of ``reporting_model``
    gives. After a step in a batch it begins anew."""

    def __init__(self, head: TokenHead, model: Any) -> None:
        super().__init__()
        self._new_state = functools.partial(HeadState, head, model)
        self._state: HeadState | None = None
        self._reported: list[mx.array] = []  # by the latest pass
        self._verified = mx.array([])  # the hidden states of the latest verifying pass
        self._hidden: deque[mx.array | None] = deque()  # for each token that ``extend`` awaits
        self.reporting_model = reporting_hidden_states(model, self._reported.append)

    def on_step(self, token: mx.array) -> None:
        self._hidden.append(self._reported.pop()[0] if self._reported else None)

    def on_verified(self, row: int) -> None:
        self._verified = self._reported.pop()[0] if self._reported else self._verified
        self._hidden.append(self._verified[row : row + 1])

    def extend(self, token: int) -> None:
        super().extend(token)
        if (hidden := self._hidden.popleft()) is None:
            self._state = None
        else:
            self._state = self._state or self._new_state()
            self._state.extend(hidden, mx.array([token]))

    def _draw(self, latest: int, num_tokens: int) -> list[int]:
        drawn: Any = self._state.propose(num_tokens)[0].tolist() if self._state else []
        return list(drawn)
