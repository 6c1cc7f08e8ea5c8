"""mlx-lm's own request handler, without a socket: it checks parameters, and parses the reply."""

import contextvars
import io
import json
import logging
from collections.abc import Callable
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

from mlx_lm import server

from mlx_cache.chats.chat import Json
from mlx_cache.serving.generator import Generator
from mlx_cache.serving.job import Job

_is_private = contextvars.ContextVar("mlx_cache.is_private", default=False)


class HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ChatPath(server.APIHandler):
    """Making one runs the request. ``on_output`` gets each chunk of a stream or the whole response,
    and the text of each comment. A request that cannot start raises ``HttpError``."""

    def __init__(
        self,
        generator: Generator,
        fingerprint: str,
        path: str,
        body: Json,
        job: Job,
        on_output: Callable[[Json | str], None],
    ) -> None:
        data = json.dumps(body | (job.chat.request() if job.chat else {})).encode()
        self.path, self.headers, self.rfile = path, {"Content-Length": len(data)}, io.BytesIO(data)
        self.wfile = SimpleNamespace(write=self._receive, flush=lambda: None)
        self._job, self._on_output, self._status = job, on_output, int(HTTPStatus.OK)
        super().__init__(generator, None, None, None, system_fingerprint=fingerprint)

    def setup(self) -> None: ...

    def finish(self) -> None: ...

    def send_header(self, keyword: str, value: str) -> None: ...

    def end_headers(self) -> None: ...

    def send_response(self, code: int, message: str | None = None) -> None:
        """mlx-lm answers every request that cannot start with 404."""
        self._status = HTTPStatus.BAD_REQUEST if self._job.is_invalid else code

    def handle(self) -> None:
        logging.getLogger().addFilter(_may_log)  # once; mlx-lm logs there, and we do not
        _is_private.set(self._job.is_private)  # for this thread, which serves one request
        try:
            self.do_POST()
        except TypeError as error:
            if self._job.request is not None:
                raise
            raise HttpError(HTTPStatus.BAD_REQUEST, str(error)) from error  # in mlx-lm's checks

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        request.job = self._job
        super().handle_completion(request, stop_words)

    def _receive(self, data: bytes) -> None:
        """mlx-lm writes each event, and each body, in one call."""
        text = data.decode().removeprefix("data: ").strip()
        if self._status != HTTPStatus.OK:
            raise HttpError(self._status, json.loads(text)["error"])
        if text != "[DONE]":
            self._on_output(text if text.startswith(":") else json.loads(text))


def _may_log(record: logging.LogRecord) -> bool:
    """mlx-lm logs bodies and replies when debugging, and a tool call that it cannot parse."""
    return not _is_private.get()
