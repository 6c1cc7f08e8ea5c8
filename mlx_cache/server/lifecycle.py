"""Starting and stopping the server."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import uvicorn

from mlx_cache.chat.prompts import chat_tokens
from mlx_cache.chat.requests.reading import read_prompt_turn
from mlx_cache.engine.follower import Follower
from mlx_cache.engine.jobs import Prompt
from mlx_cache.engine.served import ServedEngine
from mlx_cache.errors import CacheError, InputError
from mlx_cache.models.loading.generation_config import describe_sampling
from mlx_cache.models.measuring import DeviceMemory
from mlx_cache.reuse.ranks import Ranks
from mlx_cache.server.access import Access
from mlx_cache.server.app import App
from mlx_cache.server.context_note import context_note
from mlx_cache.server.idle import release_when_idle
from mlx_cache.server.model_names import ModelNames
from mlx_cache.server.peers import Peers, exit_without_ranks
from mlx_cache.server.service import Service
from mlx_cache.server.settings import Settings
from mlx_cache.sizes import format_size
from mlx_cache.tokens import as_tokens

_TOKENIZERS_LOG = logging.getLogger("transformers.tokenization_utils_base")
_BACKLOG = 2048
_WORKERS = 32
_KEEP_ALIVE_S = 120  # longer than clients keep an idle connection, so that they close it first
_GRACE_S = 5
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ECHO_S = 2.0
_SWITCH_INTERVAL_S = 0.001  # the longest that a token waits for the interpreter, on its way out


class Server:
    """A server that listens for the length of a ``with`` block, on threads of its own."""

    def __init__(self, settings: Settings, ranks: Ranks | None = None) -> None:
        self._settings, self._ranks = settings, ranks or Ranks()
        self._peers = Peers() if self._ranks.size > 1 else None

    def __enter__(self) -> Self:
        settings = self._settings
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(_bound_socket(settings.host, settings.port))
            address, self.port = listener.getsockname()[:2]
            access = Access(settings, address)
            access.require_key_off_loopback()
            _TOKENIZERS_LOG.addFilter(_is_not_about_length)
            stack.callback(_TOKENIZERS_LOG.removeFilter, _is_not_about_length)
            names = ModelNames(
                settings.model,
                settings.adapter,
                settings.draft_model,
                fetches_weights=self._ranks.size == 1,
            )
            scheduler = self.scheduler = ServedEngine(
                settings.loading, settings.limits, self._ranks, wires_memory=settings.wires_memory
            )
            if self._peers:
                self._peers.watch(scheduler)
            stack.callback(scheduler.close)
            if names.served:
                scheduler.load(names.served)
            self.service = Service(settings, scheduler, names)
            self._open_store()
            self.app = App(self.service, access)
            stack.enter_context(_serving_http(self.app, self.service, listener))
            stack.callback(self.service.pins.look_at, None)  # which ends its thread
            stack.callback(scheduler.finish)  # meanwhile, each request gets a 503
            _say(_addresses(address, self.port, has_page=access.has_admin_routes))
            self.service.pins.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _open_store(self) -> None:
        settings, scheduler, renderer = self._settings, self.scheduler, self.service.models.loaded()
        prompt = None
        if settings.system_prompt is not None:
            if renderer is None:
                raise InputError("--system-prompt-file needs --model")
            body = {"messages": [{"role": "system", "content": settings.system_prompt}]}
            turn = read_prompt_turn(body, settings.defaults)
            prompt = Prompt(as_tokens(chat_tokens(turn, renderer.tokenizer)))
            if len(prompt.tokens) >= renderer.context_length:
                raise InputError(
                    f"the system prompt has {len(prompt.tokens):,} tokens, "
                    f"and a request may have {renderer.context_length:,}"
                )
        scheduler.open_store(**settings.store_options)
        stats = scheduler.stats_with_store()
        _say(_whereabouts(stats, settings.store_options["cache_dir"]))
        if renderer:
            stated = settings.context_length
            stated = renderer.info.context_length if stated is None else stated
            sizes = scheduler.fitting_length(), settings.limits.total_nbytes, DeviceMemory.here()
            _say(context_note(stated, *sizes, can_quantize=renderer.info.can_quantize))
            _say(describe_sampling(renderer.info.sampling, settings.defaults.sampling))
        if prompt:
            self.service.pins.pin_file(prompt, str(settings.system_prompt_file))
            _say(f"pinned the system prompt, {len(prompt.tokens):,} tokens")
        scheduler.on_store("enforce_disk_limit")  # last, since it evicts


@contextlib.contextmanager
def _running_engine(settings: Settings, ranks: Ranks) -> Iterator[ServedEngine]:
    """Run this rank's part of the server. Any rank but the first listens only to rank 0."""
    if ranks.rank == 0:
        with Server(settings, ranks) as server:
            yield server.scheduler
        return
    peers, how = Peers(), (settings.loading, settings.limits, ranks, settings.store_options)
    with contextlib.closing(Follower(*how, wires_memory=settings.wires_memory)) as follower:
        peers.watch(follower)
        yield follower


def serve(settings: Settings, ranks: Ranks) -> None:
    """Serve until Ctrl-C, SIGTERM or SIGHUP, and then flush."""
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    caught: dict[int, float] = {}  # when each signal first came

    def interrupt(number: int, frame: object) -> None:
        """Stop at the first signal. A closing terminal or a launcher sends several at once, and the
        flush must go on. Only a later Ctrl-C cuts it short."""
        first_s = min(caught.values(), default=None)
        caught.setdefault(number, time.monotonic())
        if first_s is None or (number == signal.SIGINT and time.monotonic() > first_s + _ECHO_S):
            raise KeyboardInterrupt

    numbers = [n for n in _STOP_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]
    previous: dict[int, Any] = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        with _running_engine(settings, ranks) as scheduler, contextlib.suppress(KeyboardInterrupt):
            scheduler.await_end()
        if (failure := scheduler.failure) and ranks.size > 1:
            exit_without_ranks(scheduler, failure)
        if failure:
            raise CacheError(f"the scheduler has failed, so the server has stopped: {failure}")
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if signal.SIGHUP in caught:
            signal.raise_signal(signal.SIGHUP)


def _bound_socket(host: str, port: int) -> socket.socket:
    """Bind without listening, so that an address that cannot be had is known before a load."""
    try:
        found = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        listener = socket.socket(found[0][0], socket.SOCK_STREAM, socket.IPPROTO_TCP)
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(listener)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(found[0][4])
            on_failure.pop_all()
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host}:{port}: {cause}") from error
    return listener


@contextlib.contextmanager
def _serving_http(app: App, service: Service, listener: socket.socket) -> Iterator[None]:
    """Run uvicorn on a thread of its own, where it leaves the signals alone."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_GRACE_S,
    )
    http = uvicorn.Server(config)

    async def run() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_WORKERS))
        releasing = asyncio.ensure_future(release_when_idle(service))
        await http.serve([listener])
        releasing.cancel()

    try:
        listener.listen(_BACKLOG)
    except OSError as error:  # another server was started on this port while the model loaded
        raise InputError(f"cannot listen: {error.strerror}") from error
    thread = threading.Thread(target=asyncio.run, args=[run()], name="mlx-cache-http")
    thread.start()
    try:
        yield
    finally:
        http.should_exit = True
        thread.join()


def _is_not_about_length(record: logging.LogRecord) -> bool:
    """Drop transformers' warning of a text over the tokenizer's ``model_max_length``. That is often
    less than the model's context, which the server checks itself."""
    return not str(record.msg).startswith("Token indices sequence length")


def _addresses(listening: str, port: int, *, has_page: bool) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listening, listening)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    where = " on every address of this machine" if host != listening else ""
    page = f"the cache's page is {url}/cache" if has_page else "the cache's page needs --admin-key"
    bases = f"{url}/v1 for OpenAI's clients and {url} for Anthropic's"
    return f"listening{where}. The base URL is {bases}, and {page}"


def _whereabouts(stats: dict[str, int], cache_dir: str | None) -> str:
    memory = f"keeping up to {format_size(stats['memory_limit'])} in memory"
    if cache_dir is None:
        return f"{memory}, and nothing on disk"
    disk = f", up to {format_size(stats['disk_limit'])}" if "disk_limit" in stats else ""
    return f"{memory}, and writing chats to {cache_dir}{disk} (--no-disk turns that off)"


def _say(text: str) -> None:
    """Print a line for the user, at any log level."""
    print(f"mlx-cache: {text}", file=sys.stderr, flush=True)
