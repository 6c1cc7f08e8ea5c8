"""The server's routes."""

import contextlib
import json
import socket
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from importlib import resources
from pathlib import Path
from typing import Any

from mlx_cache.chats.chat import Json
from mlx_cache.errors import CacheError, InputError, first_line
from mlx_cache.mlx_lm_compat import server as compat
from mlx_cache.serving import steering
from mlx_cache.serving.access import require_access
from mlx_cache.serving.chat_path import HttpError
from mlx_cache.serving.generator import Generator
from mlx_cache.serving.protocols.base import Protocol
from mlx_cache.serving.protocols.completions import Completions
from mlx_cache.serving.protocols.messages import Messages
from mlx_cache.serving.protocols.responses import Responses
from mlx_cache.serving.recording import Recording
from mlx_cache.serving.replying import Replying, status_of

MAX_BODY_NBYTES = 64 << 20
_COUNT_TOKENS = "/v1/messages/count_tokens"
_PROTOCOLS: dict[str, type[Protocol]] = {
    "/v1/chat/completions": Completions,
    "/chat/completions": Completions,
    "/v1/completions": Completions,
    "/v1/messages": Messages,
    _COUNT_TOKENS: Messages,
    "/v1/responses": Responses,
}
_STEERING = {
    "/cache/warm": steering.warm,
    "/cache/explain": steering.explain,
    "/cache/unpin": steering.unpin,
}
_PRIVATE_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; script-src 'unsafe-inline'; img-src data:; "
    "style-src 'unsafe-inline'; connect-src 'self'; frame-ancestors 'none'",
}


@dataclass(frozen=True)
class Settings:
    admin_key: str | None = None
    recording: Recording | None = None
    prefills_ahead: bool = False
    # For a Responses request that sets no limit. mlx-lm's default of 512 would cut an agent short.
    max_tokens: int = 32768


class Handler(compat.APIHandler):
    response_generator: Generator

    def __init__(self, settings: Settings, *args: Any, **keywords: Any) -> None:
        self._settings = settings
        super().__init__(*args, **keywords)

    def do_GET(self) -> None:
        if self._is_private:
            self._answer(self._serve_private)
        elif self._route == "/metrics":
            generator = self.response_generator
            self._send(*generator.activity.metrics.render(generator.cache.stats()))
        else:
            super().do_GET()

    def do_POST(self) -> None:
        self._answer(self._serve_private if self._is_private else self._serve_completion)

    do_DELETE = do_POST

    def do_OPTIONS(self) -> None:
        if self._is_private:
            self._answer(self._serve_private)
        else:
            super().do_OPTIONS()

    def handle_models_request(self) -> None:
        """mlx-lm's list leaves out the Hub model that it serves, if its weights are one file."""
        names = self.downloaded_models()
        if served := self.response_generator.cli_args.model:
            names.append(str(Path(served).resolve()) if Path(served).exists() else served)
        fields = {"object": "model", "created": self.created, "owned_by": "mlx-cache"}
        models = [{"id": name, **fields} for name in dict.fromkeys(names)]
        self._send_json({"object": "list", "data": models})

    @property
    def _route(self) -> str:
        return str(self.path).partition("?")[0].rstrip("/")

    @property
    def _is_private(self) -> bool:
        return f"{self._route}/".startswith("/cache/")

    def _answer(self, serve: Callable[[], None]) -> None:
        with contextlib.suppress(ConnectionError):  # the client has gone
            try:
                serve()
            except ConnectionError:
                raise
            except Exception as error:
                is_mistake = isinstance(error, InputError | RecursionError) or (
                    isinstance(error, CacheError) and self._is_private
                )
                status = HTTPStatus.BAD_REQUEST if is_mistake else status_of(error)
                protocol = _PROTOCOLS.get(self._route, Completions)
                self._send_json(protocol.error(status, first_line(error)), status)

    def _serve_completion(self) -> None:
        route, generator, settings = self._route, self.response_generator, self._settings
        if self.command != "POST" or route not in _PROTOCOLS:
            raise HttpError(HTTPStatus.NOT_FOUND, "Not Found")
        body = self._read_body()
        protocol = _PROTOCOLS[route](route, body)
        if route == _COUNT_TOKENS:
            self._send_json(steering.count_tokens(generator, protocol))
            return
        if not isinstance(protocol, Completions):
            protocol.request |= generator.provider.choose(body.get("model"))
            protocol.request.setdefault("max_tokens", settings.max_tokens)
        replying = Replying(protocol, self._open_stream, self._has_client_gone)
        try:
            is_whole = replying.run(generator, self.system_fingerprint)
        finally:
            if settings.recording:
                settings.recording.add(protocol.job)
        if is_whole and settings.prefills_ahead:
            generator.ahead.add(protocol.job, replying.message)
        if not protocol.is_streamed:
            self._send_json(protocol.result)

    def _serve_private(self) -> None:
        generator = self.response_generator
        listening, host_flag = self.server.server_address[0], generator.cli_args.host
        require_access(self.headers, listening, host_flag, self._settings.admin_key)
        match self.command, self._route:
            case "GET", "/cache":
                page = resources.files(__package__).joinpath("page.html").read_bytes()
                self._send(HTTPStatus.OK, "text/html; charset=utf-8", page)
            case "GET", "/cache/stats":
                self._send_json(steering.stats(generator))
            case "GET", "/cache/requests":
                self._send_json({"requests": generator.activity.latest()})
            case "DELETE", "/cache":
                self._send_json(steering.clear(generator))
            case "POST", route if route in _STEERING:
                self._send_json(_STEERING[route](generator, self._read_body()))
            case _:
                raise HttpError(HTTPStatus.NOT_FOUND, "Not Found")

    def _read_body(self) -> Json:
        if (length := self.headers.get("Content-Length")) is None:
            raise HttpError(HTTPStatus.LENGTH_REQUIRED, "Content-Length header is required")
        if not (length.isascii() and length.isdigit() and len(length) < 20):
            raise InputError("the Content-Length header is not a number of bytes")
        if int(length) > MAX_BODY_NBYTES:
            limit = f"the body is over the limit of {MAX_BODY_NBYTES:,} bytes"
            raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, limit)
        try:
            body = json.loads(self.rfile.read(int(length)), parse_constant=_infinity)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise InputError("the body must be a JSON object")
        return body

    def _has_client_gone(self) -> bool:
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False

    def _open_stream(self) -> Callable[[bytes], object]:
        self._send_head(HTTPStatus.OK, "text/event-stream", {"Cache-Control": "no-cache"})
        return self.wfile.write  # type: ignore[no-any-return]

    def _send_json(self, value: Json, status: int = HTTPStatus.OK) -> None:
        self._send(status, "application/json", json.dumps(value).encode())

    def _send(self, status: int, content_type: str, body: bytes) -> None:
        self._send_head(status, content_type, {"Content-Length": str(len(body))})
        self.wfile.write(body)

    def _send_head(self, status: int, content_type: str, headers: dict[str, str]) -> None:
        self.send_response(status)
        if self._is_private:
            headers |= _PRIVATE_HEADERS
        elif self._route != "/metrics":
            self.send_cors_headers()
        if status == HTTPStatus.UNAUTHORIZED:
            headers |= {"WWW-Authenticate": 'Basic realm="mlx-cache"'}
        for name, value in {"Content-Type": content_type, **headers}.items():
            self.send_header(name, value)
        self.end_headers()


def _infinity(name: str) -> float:
    """Python's clients write a ``logit_bias`` of minus infinity so."""
    if name == "NaN":
        raise ValueError("NaN is no JSON value")
    return float(name)
