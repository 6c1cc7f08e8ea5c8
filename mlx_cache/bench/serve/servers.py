"""The two servers, as child processes on loopback, and a client for them."""

import contextlib
import dataclasses
import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from mlx_cache.bench.report import Cell, Spread
from mlx_cache.errors import CacheError

# mlx-lm's own server, on the same BLAS as ours.
_STOCK = (
    "from mlx_cache.loading.models import start_mlx; start_mlx(); "
    "from mlx_lm.server import main; main()"
)
_TIMEOUT_S = 600


class Answer(NamedTuple):
    text: str
    first_token_ms: float
    cached_tokens: int
    tokens: int


def figures(answers: Sequence[Answer], expected: Sequence[Answer]) -> dict[str, Cell]:
    return {
        "first token ms": Spread.of(answer.first_token_ms for answer in answers),
        "cached": sum(answer.cached_tokens for answer in answers),
        "same text": [a.text for a in answers] == [a.text for a in expected],
    }


class Server:
    def __init__(
        self,
        model: Path,
        cache_dir: Path | None,
        budget_nbytes: int | None = None,
        flags: Sequence[str] = (),
    ) -> None:
        self.name = "mlx-cache serve" if cache_dir else "mlx_lm.server"
        ours = ["-m", "mlx_cache", "serve", "--cache-dir", str(cache_dir)]
        program = ours if cache_dir else ["-c", _STOCK]
        self._command = [sys.executable, *program, "--model", str(model), *flags]
        self._command += ["--prompt-cache-bytes", str(budget_nbytes)] if budget_nbytes else []

    def start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        command = [*self._command, "--host", "127.0.0.1", "--port", str(self._port)]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)

    def await_ready(self) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                self.chat([{"role": "user", "content": "Hi"}], 2)
            except ConnectionRefusedError:
                time.sleep(0.1)
            else:
                return
        raise CacheError(f"{self.name} did not start")

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def chat(self, messages: Any, max_tokens: int) -> Answer:
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        body = {"messages": messages, "max_tokens": max_tokens, **stream}
        started, first_ms, chunks = time.perf_counter(), 0.0, []
        with self._request("POST", "/v1/chat/completions", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    first_ms = first_ms or (time.perf_counter() - started) * 1e3
                    chunks.append(json.loads(line[6:]))
        if not (usage := chunks and chunks[-1].get("usage")):
            raise CacheError(f"{self.name} did not finish a request")
        text = "".join(c["delta"].get("content", "") for chunk in chunks for c in chunk["choices"])
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Answer(text, first_ms, cached, usage["completion_tokens"])

    def post(self, path: str, body: Any) -> Any:
        with self._request("POST", path, body) as response:
            if response.status != http.client.OK:
                raise CacheError(f"{self.name} refused a request: {response.read(500)!r}")
            return json.load(response)

    def metric(self, name: str) -> float:
        with self._request("GET", "/metrics") as response:
            values = [line.split()[1] for line in response if line.startswith(f"{name} ".encode())]
        return float(values[0])

    def rss_nbytes(self) -> int:
        return int(psutil.Process(self._process.pid).memory_info().rss)

    def _request(self, method: str, path: str, body: Any = None) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=_TIMEOUT_S)
        connection.request(method, path, None if body is None else json.dumps(body))
        return connection.getresponse()


def save_model(model: Any, tokenizer: Any, folder: Path) -> Path:
    """Both servers load this copy, and so run in the same dtype."""
    tokenizer.save_pretrained(folder)
    model.save_weights(str(folder / "model.safetensors"))
    config = dataclasses.asdict(model.args)
    for module in model.modules():
        if hasattr(module, "bits"):
            config["quantization"] = {"bits": module.bits, "group_size": module.group_size}
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v is not None})
    )
    return folder


@contextlib.contextmanager
def running(*servers: Server) -> Iterator[tuple[Server, ...]]:
    with contextlib.ExitStack() as stack:
        for server in servers:
            server.start()
            stack.callback(server.stop)
        for server in servers:
            server.await_ready()
        yield servers
