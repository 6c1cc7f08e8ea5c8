"""The private names of mlx-lm's server, and what is replaced inside it."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm import server

from mlx_cache.mlx_lm_compat import PRIVATE_NAMES, replaced, require_names

PRIVATE_NAMES["the server"] = [
    (server.ModelProvider, "_load"),
    *((server.ResponseGenerator, n) for n in ("_run_generate", "_tokenize", "_serve_single")),
    *((server, n) for n in ("_run_http_server", "run", "BatchGenerator", "stream_generate")),
    *((server, n) for n in ("_make_sampler", "_make_logits_processors")),
]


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

    def on_tokenized(self, request: Any, args: Any, prompt: list[int], key: list[int]) -> None:
        """``key`` is the prompt, with a negative id in place of each image token."""

    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Any:
        prompt, _, _, initial_state, vision = super()._tokenize(tokenizer, request, args)
        self.on_tokenized(request, args, prompt, prompt if vision is None else vision.cache_key)
        # With no segment types, the server extracts no cache of its own during a prefill.
        return prompt, [prompt], [], initial_state, vision

    def _serve_single(self, request: Any, stream: Any) -> None:
        with replaced(self, "is_serving_alone", True):
            super()._serve_single(request, stream)

    def _run_generate(self) -> None:
        super()._run_generate()
        # Otherwise MLX frees this thread's state after join() has returned, and aborts the
        # process if Python is exiting by then.
        mx.clear_streams()


def run_server_main(argv: Sequence[str], run: Callable[[str, int, Any], None]) -> None:
    """Call ``run`` in place of the server's own, with the host, port and provider of these flags.
    The parser is built inside ``main``, which is therefore the only way to have all its flags."""
    require_names("the server")
    with replaced(server, "run", run), replaced(sys, "argv", ["mlx-cache serve", *argv]):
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


def serve_http(host: str, port: int, generator: Any, handler_class: type) -> None:
    server._run_http_server(host, port, generator, handler_class=handler_class)
