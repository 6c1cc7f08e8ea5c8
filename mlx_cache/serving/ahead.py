"""``--prefill-ahead``: prefilling, while idle, a finished turn as the template will rewrite it."""

import functools
import logging
import operator
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from mlx_cache.chats.chat import Chat, Json
from mlx_cache.serving.cache import ServerCache
from mlx_cache.serving.job import Job
from mlx_cache.serving.provider import Provider
from mlx_cache.store import REWRITE_TOKENS

logger = logging.getLogger("mlx_cache")

_MAX_WAITING = 8
_STEP_S = 0.2  # about the longest that a real request waits
_MIN_STEP_TOKENS = 16


class PrefillAhead:
    def __init__(self, provider: Provider, cache: ServerCache) -> None:
        self._provider, self._cache = provider, cache
        self._lock = threading.Lock()
        self._waiting: deque[Job] = deque(maxlen=_MAX_WAITING)  # each chat ends with its reply

    def add(self, job: Job, reply: Json) -> None:
        if job.chat is not None and job.stores and not job.chat.has_images:
            messages = job.chat.messages + Chat.of({"messages": [reply]}).messages
            with self._lock:
                self._waiting.append(
                    replace(job, chat=Chat(messages, job.chat.tools), request=None)
                )

    def forget_earlier_turns(self, job: Job) -> None:
        """The job's conversation has moved on, so a prefill for it would come too late."""
        if self._waiting and job.chat:
            messages = job.chat.request()["messages"]
            self._forget(lambda waiting: waiting.salt == job.salt and _begins(waiting, messages))

    def clear(self) -> None:
        self._forget(lambda waiting: True)

    def work(self, must_give_way: Callable[[], bool]) -> None:
        """Call on the generation thread. A prefill that gives way is stored, and goes on later."""
        while self._waiting and not must_give_way():
            job = self._waiting[-1]
            try:
                is_done = self._prefill(job, must_give_way)
            except Exception as error:  # no client waits for this, so it costs only time
                logger.warning("could not prefill ahead: %s", error)
                is_done = True
            if is_done:
                self._forget(functools.partial(operator.is_, job))

    def _forget(self, is_stale: Callable[[Job], bool]) -> None:
        with self._lock:
            for job in list(filter(is_stale, self._waiting)):
                self._waiting.remove(job)

    def _prefill(self, job: Job, must_give_way: Callable[[], bool]) -> bool:
        """False if it has given way."""
        if job.chat is None or job.model_key != self._provider.model_key:
            return True
        template, cache = self._provider.template, self._cache
        tokens = template.tokens(job.chat, job.template_settings)
        request = cache.open_uncounted(tokens, job.salt)
        # Short steps would change the state of a model that minds where its prefill is split.
        if request.refusal or request.runner.schedule.split_limit is not None:
            return True
        if len(tokens) - request.explain().reuse.cached_tokens <= REWRITE_TOKENS:
            return True
        request.require_feedable()
        request.restore()
        step = max(_MIN_STEP_TOKENS, int(_STEP_S / (cache.speed.seconds_per_token or _STEP_S)))
        while request.position < len(tokens):
            if must_give_way() or cache.is_stopping:
                request.salvage()
                return cache.is_stopping
            request.prefill(min(request.position + step, len(tokens)))
        request.finish()
        num_tokens = len(tokens) - request.reuse.cached_tokens
        logger.info("prefilled %d tokens ahead of the next turn", num_tokens)
        return True


def _begins(waiting: Job, messages: list[Json]) -> bool:
    """Whether the messages begin with the waiting job's, less its reply."""
    assert waiting.chat is not None
    before = waiting.chat.request()["messages"][:-1]
    return bool(before == messages[: len(before)])
