"""What is given to the engine, and what it says back."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from mlx_cache.engine.policy import Priority
from mlx_cache.engine.sampling import Sampling
from mlx_cache.errors import CacheError
from mlx_cache.reuse.keys import Salt
from mlx_cache.reuse.report import Explanation, Reuse
from mlx_cache.store import Reason
from mlx_cache.tokens import Tokens

if TYPE_CHECKING:
    from mlx_cache.models.vision.prompt import VisionPrompt


class StoppingError(CacheError):
    def __init__(self) -> None:
        super().__init__("the engine is stopping")


class PixelInput(NamedTuple):
    """A picture for a model to which mlx-lm itself gives pictures."""

    start: int  # the position of its first token
    pixel_values: Any  # an evaluated mx.array
    token: int  # the negative id that stands for its tokens in the store


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    marks: tuple[int, ...] = ()  # positions at which the client expects to resume
    pictures: tuple[PixelInput, ...] = ()
    vision: "VisionPrompt | None" = None  # for mlx-vlm's model; the tokens begin with its ids
    num_reply_tokens: int = 0  # the last ones, with which the client has begun the reply


@dataclass(frozen=True)
class Progress:
    """A prefill step has ended, and more are to come."""

    done: int
    total: int


@dataclass(frozen=True)
class Started:
    """The job has been restored. It is said once."""

    reuse: Reuse
    reasons: tuple[Reason, ...]
    refusal: Reason | None  # why nothing of it will be stored
    parting: Explanation | None  # where it left a stored prompt, if the job may show text
    shared_tokens: int  # those of the cached tokens that a running request lent
    queued_s: float
    saved_s: float  # an estimate


@dataclass(frozen=True)
class Token:
    id: int
    finish: Literal["stop", "length"] | None = None  # set on the last one
    is_drafted: bool = False
    logprob: float = 0.0  # only if the job's sampling asks for it, as is the next
    top_logprobs: tuple[tuple[int, float], ...] = ()  # the likeliest first


@dataclass(frozen=True)
class Stored:
    """A job that wanted no reply is complete."""


Output = Progress | Started | Token | Stored | Exception


@dataclass(eq=False)
class Job:
    """One prompt and its reply. ``tell`` is called on other threads, and must not wait."""

    prompt: Prompt
    tell: Callable[[Output], object]
    max_tokens: int = 0  # with 0, the whole prompt is only stored
    sampling: Sampling = field(default_factory=Sampling)
    salt: Salt = None
    stores: bool = True
    priority: Priority = Priority.REPLY
    is_fork: bool = False  # many prompts will go on from its end
    is_resumable: bool = False  # if its reply is cut, the next prompt may end where that does
    is_counted: bool = True  # as a hit or a miss
    shows_text: bool = False
    prediction: Tokens | None = None  # what the client expects the reply to be
    stays_resident: bool = True  # the store keeps its cache whole, for the next turn to take over
    take_cache: Callable[[Any], object] | None = None  # is handed the cache of the whole reply
    # The samples of one request have the same object here, and share a prefill even if none stores.
    family: object = field(default_factory=object)
    # A reader that may end the reply, as at a stop word, counts here the tokens that it has seen.
    num_read: int | None = None
    # The engine sets these.
    is_over: bool = field(default=False, init=False)  # no more is wanted of it
    released: threading.Event = field(default_factory=threading.Event, init=False)  # and stored
