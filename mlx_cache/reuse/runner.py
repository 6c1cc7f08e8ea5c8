"""The contract between a request and the library that runs its model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from mlx_cache.reuse.checkpoints import Boundaries
from mlx_cache.reuse.passes import Schedule, Span
from mlx_cache.reuse.ranks import Ranks
from mlx_cache.store import Checkpoint, Restored, WindowRows
from mlx_cache.store.backends import Arrays
from mlx_cache.store.backends.tensors import Specs, total_nbytes
from mlx_cache.store.behaviour import Behaviour
from mlx_cache.tokens import Tokens

Cache = Any  # the library's own cache for one sequence


class StateSize(NamedTuple):
    """The bytes of one prompt's state, under its options."""

    token_nbytes: int
    checkpoint_nbytes: int = 0


class Sampled(IntEnum):
    """Which weights earlier releases hashed only in part. Later members are harder to check."""

    NOTHING = 0
    DENSE = 1  # only weights that every token goes through
    EMBEDDINGS = 2  # also the table of embeddings
    EXPERTS = 3  # also weights in later layers that only some tokens reach


class ModelRunner(ABC):
    """A model as it is at the start of a request, under that request's options. It keeps nothing
    of any one prompt, so a batch shares one. Call it on the thread that runs the model."""

    name: str  # for people
    tokenizer: Any
    identity: str  # stands for the weights and the library
    is_claimed: bool  # the identity is the caller's model_id, and may be another model's too
    schedule: Schedule
    ranks = Ranks()  # the processes that share the model
    dtype = ""  # of the state, for people
    behaviour: Behaviour | None = None  # None under a model_id, or if the model cannot be run
    # For each earlier way of hashing, what it gave for the digests of the identity and the draft.
    earlier_digests: Sequence[Mapping[str, str]] = ()
    vocab_size: int | None = None
    split_cause = ""  # why the schedule has a split limit
    needs_checkpoint = False  # some layers cannot be sliced by token
    window = 0  # if set, those layers are all sliding windows, no wider than this
    window_specs: Specs | None = None  # one token's window rows
    captures_inside = False  # ``feed`` can give checkpoints from inside a pass
    token_nbytes = checkpoint_nbytes = weights_nbytes = 0
    spare_tokens = 0  # how much room for more tokens its caches can use
    keeps_residents = True
    feeds_last_token_apart = True

    @abstractmethod
    def refusal(self, num_tokens: int) -> str | None:
        """Return why a prompt of that length must run without the cache, if it must."""

    @abstractmethod
    def is_current(self) -> bool:
        """Return False if the model has changed since this runner was made."""

    @abstractmethod
    def row_specs(self, span: Span) -> Specs | None:
        """Return the specs of one token's rows, if they are known."""

    @abstractmethod
    def restore(self, restored: Restored, span: Span) -> Cache:
        """Return a new cache that owns the restored arrays. It is empty if there are none."""

    @abstractmethod
    def feed(
        self, cache: Cache, tokens: Tokens, embeddings: Any = None, cuts: Sequence[int] = ()
    ) -> Mapping[int, Any]:
        """Run the model on the tokens in one pass, and evaluate the cache. For each cut, counted
        from the first of them, gives what ``checkpoint_inside`` needs."""

    def fitting_width(self, position: int, width: int) -> int:
        """Return how many of those tokens one pass from that position can take, within the
        device's memory. Every rank gets the same number."""
        return width

    def make_room(self, cache: Cache, num_tokens: int, final_tokens: int) -> None:
        """If the cache cannot take that many tokens without growing, grow it once and for all."""
        return

    @abstractmethod
    def rows(self, cache: Cache) -> Arrays:
        """Return the cache's own arrays with one row a token, each (1, ..., tokens or more,
        width)."""

    def checkpoint(self, cache: Cache) -> Checkpoint:
        """Return the state of all other layers, which later steps leave unchanged."""
        raise NotImplementedError

    def checkpoint_inside(self, cache: Cache, position: int, captured: Any) -> Checkpoint:
        """Return the checkpoint at a cut of the pass that the cache has just been through. A model
        with only windows has captured nothing."""
        raise NotImplementedError

    def window_rows(self, cache: Cache, start: int, end: int) -> WindowRows:
        """A copy of the window layers' rows for ``[start, end)``, as far back as they are held."""
        raise NotImplementedError

    def remember(self, cache: Cache) -> Callable[[], Checkpoint]:
        """Call before a decode step. The result, called after it, gives the earlier state."""
        raise NotImplementedError

    def state_size(self, inputs: Tokens, last_span: Span) -> StateSize:
        """Return how large that prompt's state will be, without computing it."""
        return StateSize(total_nbytes(self.row_specs(last_span) or {}))

    def conditions(self, span: Span, prompt: Tokens) -> dict[str, Any]:
        """Return all that decides the state, besides the identity, the salt and the tokens."""
        return {}

    def boundaries(self, prompt: Tokens) -> Boundaries:
        return Boundaries()

    def sampled(self) -> Sampled:
        """Tell which weights the ``earlier_digests`` cover only in part."""
        return Sampled.EXPERTS

    def ends_in_rows(self) -> bool:
        """Tell whether the cache's last layer has rows alone, which then show all earlier ones."""
        return not self.needs_checkpoint

    def first_rows(self, tokens: Tokens, span: Span) -> Arrays | None:
        """Compute the rows of the first layer that has any, and run no later layer. They show each
        token's embedding. Return None if that cannot be done."""
        return None

    def end_step(self, cache: Cache) -> None:
        """Do what a cold run does at each of its cuts."""
        return

    def settle(self, cache: Cache, tokens: Tokens) -> int:
        """Return how many of these tokens every layer holds, after a reply."""
        return len(tokens)
