"""``--prefill-ahead``: prefilling, while idle, a finished turn as the template will rewrite it."""

import dataclasses
import logging
import threading
from typing import NamedTuple

from mlx_cache.chat.requests.chat import Chat, Json
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.chat.templates.rendering import Renderer
from mlx_cache.engine.jobs import Job
from mlx_cache.engine.policy import Priority
from mlx_cache.engine.served import ServedEngine
from mlx_cache.engine.warming import Warming
from mlx_cache.store.retention import REWRITE_TOKENS

logger = logging.getLogger("mlx_cache")

_MAX_WAITING = 8


class _Waiting(NamedTuple):
    salt: str | None
    messages: list[Json]  # of the finished turn, without its reply
    job: Job


class PrefillAhead:
    """Queues prefills of finished turns. Its methods render, so they are not for the event loop."""

    def __init__(self, scheduler: ServedEngine) -> None:
        self._scheduler, self._lock = scheduler, threading.Lock()
        self._waiting: list[_Waiting] = []

    def add(self, turn: Turn, reply: Json, renderer: Renderer) -> None:
        try:
            self._add(turn, reply, renderer)
        except Exception as error:  # no client waits for this, so it costs only time
            logger.warning("could not prefill ahead: %s", error)

    def forget_earlier_turns(self, turn: Turn) -> None:
        """Cancel the prefills for a conversation that has moved on, since they would come too
        late."""
        for salt, before, job in self._waiting:
            is_candidate = salt == turn.salt and not job.is_over
            if is_candidate and turn.chat and turn.chat.messages[: len(before)] == before:
                self._scheduler.cancel(job)

    def clear(self) -> None:
        for waiting in self._waiting:
            self._scheduler.cancel(waiting.job)

    def _add(self, turn: Turn, reply: Json, renderer: Renderer) -> None:
        chat = turn.chat
        if chat is None or not turn.stores or chat.has_images or turn.begun:
            return
        messages = chat.messages + Chat.of({"messages": [reply]}).messages
        finished = dataclasses.replace(turn, chat=dataclasses.replace(chat, messages=messages))
        prompt = renderer.opening(finished, stores=True)
        if self._scheduler.info is not renderer.info:  # another model has had its turn since
            return
        request = self._scheduler.open(prompt, turn.salt)
        # Short steps would change the state of a model that minds where its prefill is split.
        if request.refusal or request.runner.schedule.split_limit is not None:
            return
        if len(prompt.tokens) - request.stored_tokens() <= REWRITE_TOKENS:
            return
        job = Warming(prompt, turn.salt, Priority.IDLE, is_fork=False).job
        with self._lock:
            waiting = [each for each in self._waiting if not each.job.is_over]
            waiting.append(_Waiting(turn.salt, chat.messages, job))
            self._waiting = waiting[-_MAX_WAITING:]
        for each in waiting[:-_MAX_WAITING]:
            self._scheduler.cancel(each.job)
        self._scheduler.submit(job)
