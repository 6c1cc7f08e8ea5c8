"""mlx-lm's own server, on this cache."""

import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

import mlx.core as mx
from mlx_lm import server

from mlx_cache.errors import InputError, first_line
from mlx_cache.frontends.metrics import render_metrics
from mlx_cache.frontends.server_cache import ServerCache
from mlx_cache.loading.models import set_dtype
from mlx_cache.mlx_lm_compat import server as compat

logger = logging.getLogger("mlx_cache")


def serve(argv: Sequence[str], dtype: str, **cache_options: Any) -> None:
    """Run ``mlx_lm.server`` with those flags, until Ctrl-C or SIGTERM."""
    stock_run = server.run

    def run(host: str, port: int, stock_provider: Any) -> None:
        provider = Provider(stock_provider.cli_args, dtype)
        if provider.is_distributed:
            logger.warning("every rank must skip the same tokens, so mlx-lm's own cache is used")
            with compat.stock_server_checking(refuse_salt):
                stock_run(host, port, provider)
            return
        if cache_options["memory_limit"] is None:
            cache_options["memory_limit"] = provider.cli_args.prompt_cache_bytes
        with ServerCache(provider, **cache_options) as cache, cache.installed():
            generator = Generator(provider, cache)
            try:
                provider.await_default()
                compat.serve_http(host, port, generator, _Handler)
            except OSError as error:
                raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error
            finally:
                generator.stop_and_join()

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        compat.run_server_main(argv, run)
    finally:
        signal.signal(signal.SIGTERM, previous)


def refuse_salt(body: dict[str, Any]) -> None:
    if body.get("cache_salt") is not None:
        raise ValueError("a distributed server shares one cache, and cannot honour cache_salt")


class Provider(compat.ModelProvider):
    def __init__(self, cli_args: Any, dtype: str) -> None:
        super().__init__(cli_args)
        self.cache: ServerCache | None = None
        self._dtype = dtype
        self._loaded = threading.Event()
        self._error: Exception | None = None

    def load_default(self) -> None:
        try:
            super().load_default()
        except Exception as error:
            self._error = error
        self._loaded.set()

    def await_default(self) -> None:
        self._loaded.wait()
        if self._error is not None:
            cause = first_line(self._error)
            raise InputError(f"cannot load the model {self.cli_args.model!r}: {cause}")

    def on_load(self) -> None:
        for model in (self.model, self.draft_model):
            if model is not None:
                set_dtype(model, self._dtype)
        # A model whose state a batch would change is served one request at a time.
        if self.cache is not None and not self.cache.can_batch():
            self.is_batchable = False


class Generator(compat.ResponseGenerator):
    def __init__(self, provider: Provider, cache: ServerCache) -> None:
        self.cache = provider.cache = cache
        super().__init__(provider, cache)

    def on_tokenized(self, request: Any, args: Any, prompt: list[int], key: list[int]) -> None:
        request.cached = self.cache.open_request(
            prompt, key, request.cache_salt, args.num_draft_tokens, alone=self.is_serving_alone
        )
        if vocab_size := request.cached.runner.vocab_size:
            _rehearse_sampling(args, self.model_provider.tokenizer, vocab_size)

    def stop_and_join(self) -> None:
        self.cache.is_stopping = True
        super().stop_and_join()

    def generate(self, request: Any, *args: Any, **keywords: Any) -> tuple[Any, Iterator[Any]]:
        """A queued request is restored later than mlx-lm expects, so its count is set late too."""
        try:
            context, responses = super().generate(request, *args, **keywords)
        except InputError:
            request.is_invalid = True
            raise

        def counted() -> Iterator[Any]:
            for response in responses:
                context.prompt_cache_count = request.cached.reuse.cached_tokens
                yield response

        return context, counted()


def _rehearse_sampling(args: Any, tokenizer: Any, vocab_size: int) -> None:
    """A parameter that fails only inside a batch would end the generation thread for everyone."""
    if not all(0 <= token < vocab_size for token in args.logits.logit_bias or ()):
        raise InputError(f"logit_bias takes token ids from 0 to {vocab_size - 1}")
    try:
        processors, sampler = compat.sampling_steps(args, tokenizer)
        logits = mx.zeros((1, vocab_size))  # nothing is evaluated
        for processor in processors:
            logits = processor(mx.array([0]), logits)
        sampler(logits)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(str(error)) from error


class _Handler(server.APIHandler):
    _completion: Any = None

    def send_response(self, code: int, message: str | None = None) -> None:
        """mlx-lm answers every request that cannot start with 404."""
        is_invalid = getattr(self._completion, "is_invalid", False)
        super().send_response(HTTPStatus.BAD_REQUEST if is_invalid else code, message)

    def validate_model_parameters(self) -> None:
        super().validate_model_parameters()
        if not isinstance(self.body.get("cache_salt"), str | None):
            raise ValueError("cache_salt must be a string")

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        self._completion, request.cache_salt = request, self.body.get("cache_salt")
        super().handle_completion(request, stop_words)

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            super().do_GET()
            return
        status, content_type, body = render_metrics(self.response_generator.cache.stats())
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
