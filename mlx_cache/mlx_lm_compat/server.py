"""The private names of mlx-lm's server, and what is replaced inside it."""

import argparse
import contextlib
import gc
import io
import json
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from queue import Queue
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from huggingface_hub.errors import CacheNotFound
from mlx_lm import server

from mlx_cache.errors import CacheError, first_line
from mlx_cache.mlx_lm_compat import PRIVATE_NAMES, replaced, require_names

logger = logging.getLogger("mlx_cache")

_GENERATOR_HOOKS = ("_run_generate", "_next_request", "_tokenize", "_serve_single")
PRIVATE_NAMES["the server"] = [
    (server.ModelProvider, "_load"),
    *((server.APIHandler, n) for n in ("_set_cors_headers", "_set_completion_headers")),
    *((server.ResponseGenerator, n) for n in (*_GENERATOR_HOOKS, "_log_cache_stats")),
    *((server, n) for n in ("_run_http_server", "run", "BatchGenerator", "stream_generate")),
    *((server, n) for n in ("_make_sampler", "_make_logits_processors", "argparse")),
]


class ServerStoppingError(CacheError):
    def __init__(self) -> None:
        super().__init__("the server is stopping")


class ModelProvider(server.ModelProvider):
    def on_load(self) -> None:
        """Called when a model has been loaded, before it serves a request."""

    def _load(self, *paths: Any) -> None:
        super()._load(*paths)
        self.on_load()


class ResponseGenerator(server.ResponseGenerator):
    """On its one thread, the server tokenizes a request, calls its cache's ``fetch_nearest_cache``,
    and then either inserts the request into its batch or calls ``stream_generate``."""

    is_serving_alone = False
    _stop: bool

    def __init__(self, *args: Any) -> None:
        self._taken: weakref.WeakSet[Queue[Any]] = weakref.WeakSet()  # where requests' replies go
        super().__init__(*args)

    def between_steps(self, *, is_idle: bool) -> None:
        """Called on the generation thread, each time before it looks for a request."""

    def tokenize(self, request: Any, args: Any) -> tuple[list[int], str, Any]:
        """The prompt, the state in which the reply's text begins, and the images if it has any."""
        tokenizer = self.model_provider.tokenizer
        prompt, _, _, initial_state, vision = super()._tokenize(tokenizer, request, args)
        return prompt, initial_state, vision

    def open(self, request: Any, args: Any) -> tuple[list[int], str, Any]:
        """Called for each request that is about to start, in place of ``tokenize``."""
        raise NotImplementedError

    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Any:
        prompt, initial_state, vision = self.open(request, args)
        # With no segment types, the server extracts no cache of its own during a prefill.
        return prompt, [prompt], [], initial_state, vision

    def _next_request(self, timeout: float | None = None) -> Any:
        self.between_steps(is_idle=timeout is not None)
        if taken := super()._next_request(timeout):
            self._taken.add(taken[0])
        return taken

    def _serve_single(self, request: Any, stream: Any) -> None:
        with replaced(self, "is_serving_alone", True):
            super()._serve_single(request, stream)

    def _log_cache_stats(self) -> None:
        """Each request gets one line of ours instead."""

    def _run_generate(self) -> None:
        """An exception ends mlx-lm's loop. The requests that it has taken fail, and unless the
        server is stopping, the loop starts again."""
        while not self._stop:
            try:
                self._generate()
            except Exception as error:
                self._stop = isinstance(error, ServerStoppingError)
                if not self._stop:
                    logger.exception("a batch failed")
                for replies in list(self._taken):
                    replies.put(RuntimeError(first_line(error)))
            if self._stop:
                self.model_provider.reset()  # on the thread that made its arrays
            gc.collect()
        # Otherwise MLX frees this thread's state after join() has returned, and aborts the
        # process if Python is exiting by then.
        mx.clear_streams()


class APIHandler(server.APIHandler):
    def send_cors_headers(self) -> None:
        self._set_cors_headers()

    def downloaded_models(self) -> list[str]:
        """What mlx-lm's ``/v1/models`` finds in the Hub's folder, without sending it."""
        unsent: Any = SimpleNamespace(
            path=self.path,
            created=self.created,
            response_generator=SimpleNamespace(cli_args=SimpleNamespace(model=None)),
            wfile=io.BytesIO(),
            _set_completion_headers=lambda status: None,
            end_headers=lambda: None,
        )
        try:
            server.APIHandler.handle_models_request(unsent)
        except CacheNotFound:  # nothing was ever downloaded
            return []
        return [model["id"] for model in json.loads(unsent.wfile.getvalue())["data"]]


def run_server_main(
    parser: argparse.ArgumentParser, argv: Sequence[str], run: Callable[[str, int, Any], None]
) -> None:
    """Add the server's flags to the parser, and call ``run`` in place of the server's own, with the
    host, port and provider. The flags are defined inside ``main``, so there is no other way."""
    require_names("the server")
    with (
        replaced(server, "argparse", SimpleNamespace(ArgumentParser=lambda **_: parser)),
        replaced(server, "run", run),
        replaced(sys, "argv", [parser.prog, *argv]),
    ):
        server.main()


@contextlib.contextmanager
def server_generating_with(batch_generator: Any, stream_generate: Any) -> Iterator[None]:
    with (
        replaced(server, "BatchGenerator", batch_generator),
        replaced(server, "stream_generate", stream_generate),
    ):
        yield


def sampling_steps(args: Any, tokenizer: Any) -> tuple[list[Any], Any]:
    """The logits processors and the sampler that the server will make for a request."""
    return server._make_logits_processors(args), server._make_sampler(args, tokenizer)


@contextlib.contextmanager
def stock_server_checking(check: Callable[[Any], None]) -> Iterator[None]:
    """Have mlx-lm's own handler pass each request's body to ``check``, which may raise."""
    validate = server.APIHandler.validate_model_parameters

    def validate_too(handler: Any) -> None:
        validate(handler)
        check(handler.body)

    with replaced(server.APIHandler, "validate_model_parameters", validate_too):
        yield


def serve_http(host: str, port: int, generator: Any, handler_class: Callable[..., Any]) -> None:
    server._run_http_server(host, port, generator, handler_class=handler_class)
