"""A fixed-shape decode graph and the state that it runs on (after audio.cpp's runtime)."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_cache import checks
from mlx_cache.decode import stock, transfer
from mlx_cache.decode.graph import State, is_attention, ring_of
from mlx_cache.decode.policy import CapacityPolicy, GrowingCapacity, Ring
from mlx_cache.decode.traces import graph_or_reason
from mlx_cache.errors import InputError, UnsupportedError


@dataclass(frozen=True)
class DecodeStep:
    """Where the next token goes in the layer with the most rows, and what that holds until then."""

    position: int  # absolute: the number of tokens so far
    valid_steps: int  # rows that hold a token
    cache_steps: int  # rows in all
    cache_slot: int  # the row that the token takes
    logical_start: int  # every token from this position on is held
    wrapped: bool  # whether the token overwrites another


class CachedDecodeRuntime:
    """Runs ``model``'s compiled step on the state of a stock ``cache``.

    The cache is empty from import to export. The runtime is then the arrays' only owner, so MLX
    writes each new row in place. A layer with a window grows like any other until it reaches that
    window, and is a ring from there on.

    A trace has the model's weights and settings built in. Runtimes share traces under an equal
    ``fingerprint``, which must change whenever those do.
    """

    def __init__(
        self,
        model: Any,
        cache: Sequence[Any],
        policy: CapacityPolicy | None = None,
        *,
        fingerprint: str | None = None,
    ) -> None:
        if not isinstance(cache, Sequence) or not cache:
            raise InputError("cache must be a list of layers, as from make_prompt_cache(model)")
        self.policy = GrowingCapacity() if policy is None else policy
        if isinstance(policy, type) or not callable(getattr(self.policy, "capacity", None)):
            raise InputError(f"policy must have a method capacity(num_tokens), not be {policy!r}")
        graph = graph_or_reason(model, cache, fingerprint)
        if isinstance(graph, str):
            raise UnsupportedError(graph)
        self._model, self._cache, self._graph = model, cache, graph
        self._layers = list(stock.leaves(cache))
        self._ring = _widest_ring(self._layers)
        self._position, self._capacity = transfer.count_tokens(self._layers) or 0, 0
        self._state: State = []  # empty while the cache has it

    @property
    def position(self) -> int:
        """The position of the next token."""
        return self._position

    @property
    def capacity(self) -> int:
        """The rows of the longest layer: 0 until ``prepare_for_prefill``."""
        return self._capacity

    def prepare_for_prefill(self, required: int) -> bool:
        """Move to the capacity for ``required`` tokens in all, and say whether it is another.

        It may be smaller. The tokens so far stay.
        """
        required = checks.whole("required", required)
        capacity = checks.whole("the policy's capacity", self.policy.capacity(required))
        capacity = min(capacity, self._ring.window) if self._ring else capacity
        if not self._fits(needed := max(required, self._position), capacity):
            raise InputError(f"{needed} tokens do not fit the policy's capacity, {capacity}")
        if capacity == self._capacity:
            return False
        with self._state_in_cache():
            self._capacity = capacity
        return True

    def grow_for_next_step(self, required: int | None = None) -> bool:
        """Grow unless ``required`` tokens fit, by default one more than now. Say whether it did."""
        self._check_prepared()
        if required is None:
            required = self._position + 1
        checks.whole("required", required)
        if self._fits(required, self._capacity):
            return False
        with self._state_in_cache():  # so that the cache has the state if the policy refuses
            self.prepare_for_prefill(required)
        return True

    def import_state(self) -> None:
        """Take over the cache's arrays, and go on from as many tokens as it holds."""
        self._check_prepared()
        if self._state:
            raise InputError("the state has been imported already")
        if transfer.is_empty(self._layers):
            raise InputError("the cache is empty: only an ordinary step can give its shapes")
        position = transfer.count_tokens(self._layers) or self._position
        if not self._fits(position, self._capacity):
            raise InputError(
                f"the cache's {position} tokens do not fit the capacity, {self._capacity}: "
                f"call prepare_for_prefill({position}) first"
            )
        self._state = transfer.to_fixed(self._layers, position, self._capacity)
        self._position = position
        self._clear_cache()

    def export_state(self) -> None:
        """Give the cache the exact state of every token so far, if it does not have it."""
        if self._state:
            transfer.to_stock(self._layers, self._state, self._position)
            self._state = []

    def reset_to_empty_cache(self) -> None:
        """Forget every token, in the cache too. The capacity and the traces stay."""
        self._check_prepared()
        self._state, self._position = [], 0
        self._clear_cache()

    def advance_after_direct_append(self, num_tokens: int) -> None:
        """Count the tokens that a call of the model itself has added to the exported cache."""
        self._check_prepared()
        num_tokens = checks.whole("num_tokens", num_tokens, minimum=0)
        if self._state:
            raise InputError("the runtime has the state: call export_state before appending to it")
        self._check_cache_holds(self._position + num_tokens)
        self._position += num_tokens

    def next_step(self) -> DecodeStep:
        """Return where the next token goes, after growing if there was no room for it."""
        self.grow_for_next_step()
        position, ring = self._position, self._ring
        num_valid = min(position, self._capacity)
        num_dropped = position - num_valid
        return DecodeStep(
            position=position,
            valid_steps=num_valid,
            cache_steps=self._capacity,
            cache_slot=ring.slot(position) if ring else position,
            logical_start=ring.keep + num_dropped if ring and num_dropped else 0,
            wrapped=position >= self._capacity,
        )

    def step(self, tokens: mx.array) -> mx.array:
        """Return the logits ``(batch, count, vocabulary)`` after ``tokens``, ``(batch, count)``.

        One token takes the compiled step, importing and growing as needed. Several, or the very
        first, take the ordinary step, which leaves the state in the cache.
        """
        self._check_prepared()
        _check_tokens(tokens)
        if not self._state:
            self._check_cache_holds(self._position)
        if tokens.shape[1] > 1 or (not self._state and transfer.is_empty(self._layers)):
            self.export_state()
            logits: mx.array = self._model(tokens, cache=self._cache)
            self.advance_after_direct_append(tokens.shape[1])
            return logits
        position = self.next_step().position
        if not self._state:
            self.import_state()
        # A prompt's tokens are signed and a sampler's are not: one dtype makes it one trace.
        logits, state = self._graph(tokens.astype(mx.int32), mx.array(position), self._state)
        self._state, self._position = state, position + 1
        return logits

    def _fits(self, num_tokens: int, capacity: int) -> bool:
        return num_tokens <= capacity or (self._ring is not None and capacity == self._ring.window)

    def _clear_cache(self) -> None:
        for layer in self._layers:
            stock.clear(layer)

    @contextlib.contextmanager
    def _state_in_cache(self) -> Iterator[None]:
        """Export the state for the block, and import it again unless the block raises."""
        was_imported = bool(self._state)
        self.export_state()
        yield
        if was_imported:
            self.import_state()

    def _check_prepared(self) -> None:
        if not self._capacity:
            raise InputError("the runtime has no graph yet: call prepare_for_prefill first")

    def _check_cache_holds(self, expected: int) -> None:
        if (count := transfer.count_tokens(self._layers)) not in (None, expected):
            raise InputError(
                f"the cache holds {count} tokens, not {expected}: report what was added to it "
                "with advance_after_direct_append, or take it as it is with import_state"
            )


def _widest_ring(layers: Sequence[Any]) -> Ring | None:
    """Return the widest window if every layer with rows has one, since it bounds capacity."""
    rings = [ring_of(layer) for layer in layers if is_attention(layer)]
    if None in rings:
        return None
    return max(filter(None, rings), key=lambda ring: ring.window, default=None)


def _check_tokens(tokens: object) -> None:
    if not isinstance(tokens, mx.array):
        raise InputError(f"tokens must be an array, not a {type(tokens).__name__}")
    if tokens.ndim != 2 or not tokens.size or not mx.issubdtype(tokens.dtype, mx.integer):
        raise InputError(
            f"tokens must be integers of shape (batch, count), not {tokens.dtype} {tokens.shape}"
        )
