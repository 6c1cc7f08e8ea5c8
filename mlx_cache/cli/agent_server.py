"""The server that ``launch`` gives an agent: asking one that runs, or starting one."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import platformdirs

from mlx_cache.cli.agents import DEFAULT_MODEL, KEY_VARIABLE, Endpoint
from mlx_cache.cli.output import printable
from mlx_cache.errors import CacheError, InputError

_ANSWER_TIMEOUT_S = 10
_CONNECT_TIMEOUT_S = 0.5
_LOAD_TIMEOUT_S = 600
_FLUSH_TIMEOUT_S = 120
_POLL_S = 0.1
_ANY_ADDRESS = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class ServerAddress:
    listening: str  # as --host gives it
    port: int
    api_key: str | None

    @property
    def host(self) -> str:
        return _ANY_ADDRESS.get(self.listening, self.listening)

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    def status(self) -> str | None:
        """Return the server's status, or None if nothing listens. This does not send the key."""
        try:
            _, health = self._ask("/health")
        except ConnectionRefusedError:
            return None
        if not {"status", "ready"} <= health.keys():
            raise self._conflict("is not this version of mlx-cache serve")
        return str(health["status"])

    def endpoint(self, model: str | None) -> Endpoint:
        """Describe the running server. Raise unless it serves that model, if one is given."""
        while (status := self.status()) == "loading":
            time.sleep(_POLL_S)
        if status != "ok":
            raise CacheError(f"the server at {self.url} is stopping. Try again in a moment")
        served = self._served()
        if model is not None and served["id"] not in (model, listed_name(model)):
            raise self._conflict(f"serves {served['id']!r}, not {model!r}")
        if "context_length" not in served:  # a client has switched it to another model
            body = {"model": DEFAULT_MODEL, "prompt": "Hi", "max_tokens": 1, "cache_store": False}
            self._ask("/v1/completions", body, timeout_s=_LOAD_TIMEOUT_S)
            if "context_length" not in (served := self._served()):
                raise self._conflict(f"has another model loaded in place of {served['id']!r}")
        sees = "image" in served.get("input_modalities", ())
        return Endpoint(self.url, served["id"], served["context_length"], self.api_key, sees)

    def _served(self) -> Any:
        status, served = self._ask(f"/v1/models/{DEFAULT_MODEL}")
        if status == HTTPStatus.UNAUTHORIZED:
            why = "refuses that API key" if self.api_key else "needs an API key"
            raise InputError(f"the server at {self.url} {why}: set {KEY_VARIABLE} or --api-key")
        if status == HTTPStatus.NOT_FOUND:
            raise self._conflict("was started without --model")
        if "id" not in served:
            raise self._conflict("is not this version of mlx-cache serve")
        return served

    def _ask(
        self, path: str, body: object = None, timeout_s: float = _ANSWER_TIMEOUT_S
    ) -> tuple[int, dict[str, Any]]:
        """Send one request, through no proxy and following no redirection."""
        key = self.api_key if path != "/health" else None
        headers = {"Authorization": f"Bearer {key}".encode()} if key else {}
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            connection = http.client.HTTPConnection(self.host, self.port, timeout=timeout_s)
            with contextlib.closing(connection):
                connection.request(method, path, data, headers)
                response = connection.getresponse()
                return response.status, {**json.loads(response.read())}
        except (ValueError, TypeError, http.client.HTTPException):
            return 0, {}
        except OSError as error:
            if isinstance(error, ConnectionRefusedError) and path == "/health":
                raise
            why = f"does not answer ({error.strerror or error}), or is still loading its model"
            raise self._conflict(why) from error

    def _conflict(self, what: str) -> InputError:
        return InputError(f"the server at {self.url} {what}. Stop it, or give another --port")


def listed_name(model: str) -> str:
    """Return the model's name as ``/v1/models`` lists it: a folder by its full path."""
    path = Path(model).expanduser()
    return str(path.resolve()) if path.exists() else model


@contextlib.contextmanager
def started(address: ServerAddress, serve_arguments: list[str]) -> Iterator[None]:
    """Run a server for the length of the block, and wait for its flush afterwards. It has a session
    of its own, so that the terminal's Ctrl-C does not reach it."""
    path = platformdirs.user_log_path("mlx-cache") / f"server-{address.port}.log"
    # With -P, no file of the user's project can take the place of a module.
    command = [sys.executable, "-P", "-m", "mlx_cache", "serve", *serve_arguments]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as log:
            server = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
    except OSError as error:
        raise CacheError(f"cannot start the server with its log in {path}: {error}") from error
    has_listened = False
    try:
        say(f"starting a server at {address.url}, with its log in {path}")
        _await_listening(address, server, path)
        has_listened = True
        yield
    finally:
        if server.poll() is None:
            server.terminate()
            say("flushing the cache, and stopping the server")
        elif has_listened:
            say(f"the server had ended already, with status {server.returncode}. See {path}")
        try:
            server.wait(_FLUSH_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            say(f"the server, process {server.pid}, is still stopping. See {path}")


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have been closed
        print(f"mlx-cache: {printable(text)}", file=sys.stderr, flush=True)


def _await_listening(address: ServerAddress, server: subprocess.Popen[bytes], path: Path) -> None:
    """Wait until the server listens, and show its log meanwhile."""
    with path.open(errors="replace") as log:
        while True:
            has_ended = server.poll() is not None
            is_listening = not has_ended and _accepts(address)
            print(log.read(), end="", file=sys.stderr, flush=True)
            if has_ended:
                raise CacheError(f"the server did not start (status {server.returncode})")
            if is_listening:
                return
            time.sleep(_POLL_S)


def _accepts(address: ServerAddress) -> bool:
    """Tell whether the port takes connections. While the model loads it is bound but does not
    listen, and a connection may then time out instead of being refused."""
    try:
        socket.create_connection((address.host, address.port), _CONNECT_TIMEOUT_S).close()
    except OSError:
        return False
    return True
