"""The servers, as child processes on loopback, and a client for them."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from mlx_cache.bench.report import Cell, Spread
from mlx_cache.bench.subject import on_our_blas
from mlx_cache.errors import CacheError

_TIMEOUT_S = 600
_START_TIMEOUT_S = 180
_STOP_TIMEOUT_S = 60
_CHAT = "/v1/chat/completions"
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")
# A server can be gone, refuse a request, or reply with something that is not OpenAI's format.
FAILURES = (
    CacheError,
    OSError,
    psutil.Error,
    http.client.HTTPException,
    ValueError,
    LookupError,
    TypeError,
)


class _UnavailableError(CacheError):
    """A 503, which some servers answer while they load the model."""


class Answer(NamedTuple):
    messages: Any
    max_tokens: int
    text: str
    tokens: int
    prompt_tokens: int
    cached_tokens: int | None  # None if the server does not say
    sent_s: float  # this and the arrivals are readings of ``time.perf_counter``
    arrivals_s: list[float]  # of each piece of text
    is_cut: bool = False  # the client hung up, and the server has given no counts

    @property
    def first_token_ms(self) -> float:
        return (self.arrivals_s[0] - self.sent_s) * 1e3

    @property
    def tokens_per_s(self) -> float | None:
        """Return the speed of decoding, unless the whole reply came in one piece."""
        decode_s = self.arrivals_s[-1] - self.arrivals_s[0]
        return (self.tokens - 1) / decode_s if decode_s else None


def figures(answers: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, Cell]:
    """Compare a server's answers with mlx_lm.server's to the same requests."""
    own, theirs = ([answer.first_token_ms for answer in each] for each in (answers, expected))
    return {
        "first token ms": Spread.of(own),
        "× mlx_lm.server": Spread.of_ratios(own, theirs),
        "cached": sum(answer.cached_tokens or 0 for answer in answers),
        "same text": [a.text for a in answers] == [a.text for a in expected],
    }


class ServerProcess:
    """A child process: ``mlx-cache serve`` on that folder, or without one ``mlx_lm.server``."""

    _process: psutil.Popen | None = None

    def __init__(self, model: Path, cache_dir: Path | None, flags: Sequence[str] = ()) -> None:
        self.name = "mlx-cache serve" if cache_dir else "mlx_lm.server"
        self.folder = cache_dir
        ours = [sys.executable, "-m", "mlx_cache", "serve", "--cache-dir", str(cache_dir)]
        program = ours if cache_dir else on_our_blas("mlx_lm.server")
        self._command = [*program, "--model", str(model), *flags]
        self._command += ["--host", "127.0.0.1", "--port", "{port}"]

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, environment: Mapping[str, str] | None = None) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (``stop`` closes it)
        self._process = psutil.Popen(
            [word.replace("{port}", str(self._port)) for word in self._command],
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )

    def await_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.is_running and time.monotonic() < deadline:
            try:
                self.chat([{"role": "user", "content": "Hi"}], 2)
            except (ConnectionRefusedError, _UnavailableError):
                time.sleep(0.1)
            else:
                return
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise CacheError(f"{self.name} did not start. Its last line was: {last_line}")

    def await_idle(self) -> None:
        """Wait, for ten seconds at most, for the work that follows a reply, such as writing."""
        for _ in range(100):
            before = self._cpu_s()
            time.sleep(0.1)
            if self._cpu_s() - before < 0.025:
                return

    def stop(self) -> None:
        processes = self.processes()
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
            _, processes = psutil.wait_procs(processes, _STOP_TIMEOUT_S)
        if self._process is not None:
            self._process = None
            self._log.close()

    def restart(self) -> None:
        self.stop()
        self.start()
        self.await_ready()
        self.await_idle()

    def processes(self) -> list[psutil.Process]:
        """Return the server's own process, and all that it has started."""
        if self._process is None or not self.is_running:
            return []
        return [self._process, *self._process.children(recursive=True)]

    def chat(
        self,
        messages: Any,
        max_tokens: int,
        hangs_up: Callable[[int], bool] | None = None,
        **fields: Any,
    ) -> Answer:
        """Stream a reply. ``hangs_up`` is asked after each chunk, with the count of chunks."""
        body = {"model": "default_model", "messages": messages, "max_tokens": max_tokens}
        body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        sent_s, lines, is_cut = time.perf_counter(), [], False
        with self._request("POST", _CHAT, body | fields) as response:
            for line in response:  # parsed afterwards, to leave the cores to the server
                if line.startswith(b"data: {"):
                    lines.append((time.perf_counter(), line[6:]))
                    if hangs_up and (is_cut := hangs_up(len(lines))):
                        break
        text, arrivals_s, usage = "", [], None
        for at_s, line in lines:
            chunk = json.loads(line)
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                text += choice["delta"].get("content") or ""
                if any(map(choice["delta"].get, _TEXT_FIELDS)):
                    arrivals_s.append(at_s)
        if is_cut:
            count = len(arrivals_s)
            return Answer(messages, count, text, count, 0, None, sent_s, arrivals_s, is_cut)
        if not usage:
            raise CacheError(f"{self.name} did not finish a request")
        arrivals_s = arrivals_s or [lines[-1][0]]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        counts = usage["completion_tokens"], usage["prompt_tokens"], cached
        return Answer(messages, max_tokens, text, *counts, sent_s, arrivals_s)

    def post(self, path: str, body: Any) -> Any:
        with self._request("POST", path, body) as response:
            return json.load(response)

    def stats(self) -> Any:
        with self._request("GET", "/cache/stats") as response:
            return json.load(response)

    def _cpu_s(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())

    def _request(self, method: str, path: str, body: Any = None) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=_TIMEOUT_S)
        data = None if body is None else json.dumps(body)
        headers = {"Content-Type": "application/json", "Connection": "close"}
        connection.request(method, path, data, headers)
        response = connection.getresponse()
        if response.status != http.client.OK:
            is_unavailable = response.status == http.client.SERVICE_UNAVAILABLE
            with response:
                error = _UnavailableError if is_unavailable else CacheError
                raise error(f"{self.name} refused a request: {response.read(500)!r}")
        return response


class Peer(ServerProcess):
    """Any OpenAI-compatible server, by a command with {model}, {port} and {folder} in it."""

    def __init__(self, name: str, command: Sequence[str], model: Path, folder: Path) -> None:
        self.name, self.folder = name, folder
        self._command = [
            word.replace("{model}", str(model)).replace("{folder}", str(folder)) for word in command
        ]


@contextlib.contextmanager
def running(*servers: ServerProcess) -> Iterator[tuple[ServerProcess, ...]]:
    with contextlib.ExitStack() as stack:
        for server in servers:
            server.start()
            stack.callback(server.stop)
        for server in servers:
            server.await_ready()
        yield servers
