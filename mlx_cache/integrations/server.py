"""mlx-lm's own server, on this cache."""

import contextlib
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm import server

from mlx_cache.engine import generation
from mlx_cache.engine.batch import Batcher, batch_refusal, segments
from mlx_cache.engine.request import Request, plan_cuts
from mlx_cache.errors import InputError
from mlx_cache.integrations.metrics import render_metrics
from mlx_cache.integrations.prompt_cache import PromptCache, SaltedTokens
from mlx_cache.loading.models import set_dtype

logger = logging.getLogger("mlx_cache")


def serve(argv: Sequence[str], dtype: str, **cache_options: Any) -> None:
    """Run ``mlx_lm.server`` with those flags, until Ctrl-C or SIGTERM."""
    stock_run = server.run

    def run(host: str, port: int, stock_provider: Any) -> None:
        provider = _Provider(stock_provider.cli_args, dtype)
        if provider.is_distributed:
            logger.warning("every rank must skip the same tokens, so mlx-lm's own cache is used")
            stock_run(host, port, provider)
            return
        if cache_options["memory_limit"] is None:
            cache_options["memory_limit"] = provider.cli_args.prompt_cache_bytes
        with PromptCache(provider, **cache_options) as cache:
            provider.cache = cache
            generator = _Generator(provider, cache)
            try:
                provider.await_default()
                server._run_http_server(host, port, generator, handler_class=_Handler)
            except OSError as error:
                raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error
            finally:
                generator.stop_and_join()

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Its parser is built inside main(), which is therefore the only way to have all its flags.
        with (
            _replaced(server, "run", run),
            _replaced(server, "BatchGenerator", Batcher),
            _replaced(sys, "argv", ["mlx-cache serve", *argv]),
        ):
            server.main()
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Provider(server.ModelProvider):
    def __init__(self, cli_args: Any, dtype: str) -> None:
        super().__init__(cli_args)
        self.cache: PromptCache | None = None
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
            cause = str(self._error).strip().partition("\n")[0]
            raise InputError(f"cannot load the model {self.cli_args.model!r}: {cause}")

    def _load(self, *paths: Any) -> None:
        super()._load(*paths)
        for model in (self.model, self.draft_model):
            if model is not None:
                set_dtype(model, self._dtype)
        # A model whose state a batch would change is served one request at a time.
        if self.cache is not None and batch_refusal(self.cache._route(self.model_key, [0])):
            self.is_batchable = False


class _Generator(server.ResponseGenerator):
    def __init__(self, provider: _Provider, cache: PromptCache) -> None:
        self.cache = cache
        super().__init__(provider, cache)

    def _run_generate(self) -> None:
        super()._run_generate()
        # Otherwise MLX frees this thread's state after join() has returned, and aborts the
        # process if Python is exiting by then.
        mx.clear_streams()

    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Any:
        prompt, pieces, kinds, initial_state, vision = super()._tokenize(tokenizer, request, args)
        if not prompt:
            raise InputError("the prompt is empty")
        prompt = SaltedTokens(prompt, request.cache_salt)
        if vision is not None:
            vision.cache_key = SaltedTokens(vision.cache_key, request.cache_salt)
        elif self.prompt_cache is self.cache:  # it joins a batch
            pieces, kinds = self._segments(prompt, tokenizer) or (pieces, kinds)
        return prompt, pieces, kinds, initial_state, vision

    def _segments(self, prompt: list[int], tokenizer: Any) -> tuple[Any, list[str]] | None:
        """The server inserts its cache at each segment's end, so these are the planner's cuts."""
        route = self.cache._route(self.model_provider.model_key, prompt)
        if batch_refusal(route):
            return None
        match = route.peek().match
        if not route.needs_checkpoint and len(prompt) - match.cached_tokens < len(prompt) // 8:
            return [prompt[:]], []  # too little is new to copy it all out before the first token
        cuts, _ = plan_cuts(route, match.cached_tokens, match.matched_tokens, tokenizer)
        pieces = segments(prompt, 0, cuts or [len(prompt) - 1])
        return pieces, ["user"] * len(pieces)

    def _serve_single(self, request: Any, stream: Any) -> None:
        if any(server._image_parts(request[1].messages)):
            super()._serve_single(request, stream)
            return
        single = _SingleRequest(self.cache, request[2].num_draft_tokens)
        with (
            _replaced(self, "prompt_cache", single),
            _replaced(server, "stream_generate", single.stream_generate),
            mx.stream(stream),
        ):
            super()._serve_single(request, stream)


class _SingleRequest:
    """Stands in for the server's cache and generator, so that a request that is served alone goes
    through the engine: with its checkpoints, and penalties that see the skipped tokens."""

    def __init__(self, cache: PromptCache, num_draft_tokens: int) -> None:
        self._cache, self._num_draft_tokens = cache, num_draft_tokens
        self._request: Request | None = None
        self.nbytes, self.stats_by_type = cache.nbytes, cache.stats_by_type

    def __len__(self) -> int:
        return len(self._cache)

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        self._route = self._cache._route(model, tokens, num_draft_tokens=self._num_draft_tokens)
        if self._route.refusal():
            return None, tokens
        self._request = Request(self._route, self._route.binding.tokenizer)
        return self._request.cache, tokens[self._request.position :]

    def stream_generate(self, tokenizer: Any, **given: Any) -> Iterator[Any]:
        options = {k: v for k, v in given.items() if k not in ("model", "prompt", "prompt_cache")}
        route = self._route
        return generation.responses(route.binding, tokenizer, route.tokens, options, self._request)

    def insert_cache(self, *entry: Any) -> None:
        """The request has committed itself."""


class _Handler(server.APIHandler):
    def validate_model_parameters(self) -> None:
        super().validate_model_parameters()
        if not isinstance(self.body.get("cache_salt"), str | None):
            raise ValueError("cache_salt must be a string")

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        request.cache_salt = self.body.get("cache_salt")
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


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
