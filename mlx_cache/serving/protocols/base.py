"""What the handler asks of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from mlx_cache.chats.chat import Json, field, unsupported
from mlx_cache.serving.job import Job

Events = Iterable[Json | str]  # server-sent events: each one's data, or its whole text


class StopReply(Exception):
    """The protocol needs no more of the reply."""


class Protocol(ABC):
    """One request and its reply. Without streaming, ``result`` is sent in place of the events."""

    path = "/v1/chat/completions"  # of the route of mlx-lm's that does the work
    unsupported_fields: tuple[str, ...] = ()  # which cannot be ignored without changing the answer
    request: Json  # for that route; the messages and tools are the job's
    result: Json  # whole once ``end`` has run

    def __init__(self, route: str, body: Json) -> None:
        self.job = read_job(route, body)
        self.is_streamed: bool = field(body, "stream", bool, False)
        field(body, "chat_template_kwargs", dict, None)
        if name := next(filter(body.get, self.unsupported_fields), None):
            raise unsupported(name)

    @staticmethod
    @abstractmethod
    def error(status: int, message: str) -> Json:
        """The body of an error response."""

    def begin(self) -> Events:
        return ()

    @abstractmethod
    def keep_alive(self, comment: str) -> Events:
        """Sent while the model has nothing to show."""

    @abstractmethod
    def add(self, output: Json) -> Events:
        """Take one of mlx-lm's chunks, or its whole response. It may raise ``StopReply``."""

    @abstractmethod
    def end(self) -> Events: ...

    def fail(self, status: int, message: str) -> Events:
        """In place of ``end``, if the stream has begun."""
        return [self.error(status, message)]


def read_job(route: str, body: Json) -> Job:
    salt, stores = field(body, "cache_salt", str, None), field(body, "cache_store", bool, True)
    return Job(route, salt=salt, stores=stores)
