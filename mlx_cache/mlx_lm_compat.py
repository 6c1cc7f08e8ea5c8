"""Every use of a private name of mlx-lm's, and every replacement inside mlx-lm.

``PRIVATE_NAMES`` lists them. Each is checked before it is needed, so that another version of
mlx-lm gives an error that names what is missing. tests/test_mlx_lm_compat.py pins what they do.
"""

import contextlib
import dis
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlx_cache.errors import UnsupportedError
from mlx_cache.loading.packages import mlx_lm_version

mlx_lm_version()  # before the imports, which another version would break less clearly

import mlx.core as mx  # noqa: E402
from mlx_lm import server  # noqa: E402
from mlx_lm.generate import BatchGenerator  # noqa: E402
from mlx_lm.models.cache import BatchRotatingKVCache, CacheList, RotatingKVCache  # noqa: E402

PRIVATE_NAMES: dict[str, list[tuple[Any, str]]] = {
    "windows": [(RotatingKVCache, "_idx")],
    "batches": [(BatchGenerator, "_prompt_batch"), (BatchRotatingKVCache, "_temporal_order")],
    "the server": [
        (server.ModelProvider, "_load"),
        *((server.ResponseGenerator, n) for n in ("_run_generate", "_tokenize", "_serve_single")),
        *((server, n) for n in ("_run_http_server", "run", "BatchGenerator", "stream_generate")),
        *((server, n) for n in ("_make_sampler", "_make_logits_processors")),
    ],
}
_ATTENTION = "scaled_dot_product_attention"
_attention_lock = threading.Lock()
_attention_users: Counter[Any] = Counter()  # by module: calls on several threads share one hook


def require_names(purpose: str) -> None:
    for owner, name in PRIVATE_NAMES[purpose]:
        steps = dis.get_instructions(owner.__init__) if inspect.isclass(owner) else ()
        fields = (step.argval for step in steps if step.opname == "STORE_ATTR")
        if not hasattr(owner, name) and name not in fields:
            raise UnsupportedError(
                f"for {purpose}, mlx-cache needs {owner.__name__}.{name}, which mlx-lm "
                f"{mlx_lm_version()} does not have. Run: pip install mlx-lm==0.32.2"
            )


require_names("windows")


def next_slot(ring: Any) -> int:
    """Where a ``RotatingKVCache`` will write its next row."""
    return int(ring._idx)


def set_next_slot(ring: Any, slot: int) -> None:
    ring._idx = slot


def prefill_batch(generator: Any) -> Any:
    """The sequences that a ``BatchGenerator`` is prefilling: ``uids`` and ``prompt_cache``."""
    return generator._prompt_batch


def unwind_rings(batch_cache: Sequence[Any]) -> None:
    """Put each window of a batch back in the order of time, before a prefill step.

    A step of one token leaves it as a ring. mlx-lm then masks the next wider step as if it
    were not, which hides the first token of a padded sequence.
    """
    for layer in batch_cache:
        if isinstance(layer, CacheList):
            unwind_rings(layer.caches)
        elif isinstance(layer, BatchRotatingKVCache):
            layer._temporal_order()


def attention_modules(model: Any) -> list[Any]:
    """The Python modules through which this model can reach mlx-lm's attention function."""
    names = {cls.__module__ for part in model.modules() for cls in type(part).__mro__}
    return [sys.modules[name] for name in names if hasattr(sys.modules.get(name), _ATTENTION)]


@contextlib.contextmanager
def wrapping_attention(modules: Sequence[Any], wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace the attention function in those modules. The wrapper must set ``__wrapped__``."""
    with _attention_lock:
        for module in modules:
            if not _attention_users[module]:
                setattr(module, _ATTENTION, wrap(getattr(module, _ATTENTION)))
            _attention_users[module] += 1
    try:
        yield
    finally:
        with _attention_lock:
            for module in modules:
                _attention_users[module] -= 1
                if not _attention_users[module]:
                    setattr(module, _ATTENTION, getattr(module, _ATTENTION).__wrapped__)


@contextlib.contextmanager
def counting_passes(model: Any) -> Iterator[list[int]]:
    """For benchmarks: the number of tokens of each call of a model of this class."""
    widths, call = [], type(model).__call__

    def counted(self: Any, tokens: mx.array, *args: Any, **kwargs: Any) -> Any:
        widths.append(tokens.shape[1])
        return call(self, tokens, *args, **kwargs)

    with _replaced(type(model), "__call__", counted):
        yield widths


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
        with _replaced(self, "is_serving_alone", True):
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
    with _replaced(server, "run", run), _replaced(sys, "argv", ["mlx-cache serve", *argv]):
        server.main()


@contextlib.contextmanager
def server_generating_with(batch_generator: Any, stream_generate: Any) -> Iterator[None]:
    with (
        _replaced(server, "BatchGenerator", batch_generator),
        _replaced(server, "stream_generate", stream_generate),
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

    with _replaced(server.APIHandler, "validate_model_parameters", validate_too):
        yield


def serve_http(host: str, port: int, generator: Any, handler_class: type) -> None:
    server._run_http_server(host, port, generator, handler_class=handler_class)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
