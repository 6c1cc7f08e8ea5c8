"""How a protocol writes a reply. Its request is read in ``chat/requests``."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from mlx_cache.chat.replies.events import Event, Logprob
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.reading import ProtocolName
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.engine.jobs import Progress
from mlx_cache.server.errors import HttpError
from mlx_cache.tokens import Tokens

WireEvents = Iterable[Json | str]  # server-sent events: each one's data, or its whole text


class Protocol(ABC):
    """Writes one reply. Without streaming, ``result`` is sent in place of the events."""

    name: ClassVar[ProtocolName]
    streams_overflow = False  # a prompt that is too long fails a stream, and gets no status
    result: Json  # whole once ``end`` has run
    # Set as they become known.
    prompt_tokens = cached_tokens = 0
    report: Json | None = None  # the response's ``cache`` object

    def __init__(self, turn: Turn, body: Json) -> None:
        """``body`` has been checked. Only the fields that shape the response are taken from it."""
        self.turn = turn

    @staticmethod
    def error(error: HttpError) -> Json:
        """Return the body of an error response, by default in OpenAI's form."""
        message, kind = (
            str(error),
            "server_error" if error.status >= 500 else "invalid_request_error",
        )
        if overflow := error.overflow:
            message = (
                f"This model's maximum context length is {overflow.limit} tokens. However, your "
                f"messages resulted in {overflow.num_tokens} tokens. Please reduce the length of "
                "the messages."
            )
        about = {"message": message, "type": kind, "param": error.param, "code": error.code}
        return {"error": about}

    def on_prompt(self, tokens: Tokens, tokenizer: Any) -> None:
        """Take note of one of the turn's prompts, before any reply."""
        self.prompt_tokens += len(tokens)

    def begin(self) -> WireEvents:
        """Return what opens a stream. This is called after the first events have been made."""
        return ()

    @abstractmethod
    def keep_alive(self, progress: Progress | None) -> WireEvents:
        """Return what to send while the model has nothing to show."""

    @abstractmethod
    def add(self, index: int, event: Event) -> WireEvents:
        """Write an event of the reply at ``index``, among all the samples of all the prompts."""

    @abstractmethod
    def end(self) -> WireEvents: ...

    def fail(self, error: HttpError) -> WireEvents:
        """End a stream that has begun with an error, in place of ``end``."""
        return [self.error(error)]


def logprob_entry(found: Logprob, *, with_top: bool = True) -> Json:
    """Return a log-probability as OpenAI gives it, with mlx-lm's ``id``."""
    entry = {"id": found.id, "token": found.text, "logprob": found.logprob, "bytes": [*found.bytes]}
    top = [logprob_entry(each, with_top=False) for each in found.top]
    return entry | {"top_logprobs": top} if with_top else entry
