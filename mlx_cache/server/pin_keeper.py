"""Pinning and unpinning on a server, where a pin follows the date that its template prints."""

import logging
import os
import queue
import threading
from datetime import date, datetime

import numpy as np

from mlx_cache.chat.dated_pins import NotedPin, noted_pins, predecessors, take_over
from mlx_cache.chat.dialect import dialect_of
from mlx_cache.chat.templates import dates
from mlx_cache.engine.jobs import Prompt, StoppingError
from mlx_cache.engine.policy import Priority
from mlx_cache.engine.prompt_actions import PromptAction
from mlx_cache.engine.served import ServedEngine
from mlx_cache.engine.warming import finish_warming, renew_pins, start_warming
from mlx_cache.errors import CacheError
from mlx_cache.store import PrefixStore
from mlx_cache.store.notes import note_key

logger = logging.getLogger("mlx_cache")

LOOK_INTERVAL_S = 60.0  # a timer set for midnight would stand still while a Mac sleeps
_MAX_SALTS = 4096


class PinKeeper:
    """Its methods wait for the engine, so they are not for the event loop."""

    def __init__(self, scheduler: ServedEngine) -> None:
        self._scheduler = scheduler
        self._salts = queue.SimpleQueue[str | None]()  # whose pins are to be looked at
        self._seen: set[tuple[object, date, str | None]] = set()  # each a model, a day and a salt

    def start(self) -> None:
        store = self._scheduler.manager.store
        threading.Thread(target=self._run, args=[store], daemon=True).start()

    def look_at(self, salt: str | None) -> None:
        """Have the pins under a salt brought up to date. No salt is stored, so its pins must wait
        for a request that has it. Once the engine has stopped, this ends the thread."""
        self._salts.put(salt)

    def pin_file(self, prompt: Prompt, path: str) -> None:
        """Pin the start-up prompt, in place of what that file held before."""
        origin = note_key(os.path.abspath(os.path.expanduser(path))).hex()
        self._pin(prompt, None, dates.now(), origin, Priority.WARM)

    def make_room(
        self, prompt: Prompt, salt: str | None, moment: datetime | None, origin: str | None = None
    ) -> None:
        """Release the pins that this prompt will replace, if it cannot be pinned beside them."""
        if replaced := self._predecessors(prompt, salt, moment, origin):
            try:
                self._scheduler.on_prompt(PromptAction.REQUIRE_ROOM_TO_PIN, prompt, salt)
            except CacheError:
                self._release(replaced, salt)

    def on_pinned(
        self, prompt: Prompt, salt: str | None, moment: datetime | None, origin: str | None = None
    ) -> None:
        """Release the pins that a new one replaces. With a ``moment``, it will follow the date."""
        request = self._scheduler.open(prompt, salt)
        self._release(take_over(self._scheduler.manager.store, request, moment, origin), salt)

    def unpin(self, prompt: Prompt, salt: str | None, moment: datetime | None) -> bool:
        self._release(earlier := self._predecessors(prompt, salt, moment, None), salt)
        return self._scheduler.on_prompt(PromptAction.UNPIN, prompt, salt) or bool(earlier)

    def _run(self, store: PrefixStore) -> None:
        scheduler, salt = self._scheduler, None
        if scheduler.info:
            renew_pins(scheduler)
        while scheduler.is_running:
            self._follow_date(store, None)
            self._follow_date(store, salt)
            try:
                salt = self._salts.get(timeout=LOOK_INTERVAL_S)
            except queue.Empty:
                salt = None

    def _follow_date(self, store: PrefixStore, salt: str | None) -> None:
        scheduler, info, moment = self._scheduler, self._scheduler.info, dates.now()
        if not (info and dialect_of(info.tokenizer).template.traits.prints_date):
            return
        if (look := (info.key, moment.date(), salt)) in self._seen:
            return
        self._seen = {look, *(self._seen if len(self._seen) < _MAX_SALTS else ())}
        for pin in list(noted_pins(store)):
            try:
                if scheduler.info is info and pin.date and pin.date.date() != moment.date():
                    self._renew(pin, salt, moment, info.tokenizer)
            except StoppingError:  # by a switch or a stop. The old pins stay until the next look.
                self._seen.discard(look)
                return
            except CacheError as error:
                logger.warning("could not pin a prompt again under today's date: %s", error)
        if scheduler.info is not info:
            self._seen.discard(look)

    def _renew(self, pin: NotedPin, salt: str | None, moment: datetime, tokenizer: object) -> None:
        request = self._scheduler.open(Prompt(pin.tokens), salt)
        is_ours = not request.refusal and request.keys.prompt_chain().key == pin.chain.key
        if is_ours and not np.array_equal(tokens := pin.as_of(moment, tokenizer), pin.tokens):
            self._pin(Prompt(tokens), salt, moment, pin.origin, Priority.IDLE)
            logger.info("pinned %d tokens again, under today's date", len(tokens))

    def _pin(
        self,
        prompt: Prompt,
        salt: str | None,
        moment: datetime | None,
        origin: str | None,
        priority: Priority,
    ) -> None:
        self.make_room(prompt, salt, moment, origin)
        warming = start_warming(self._scheduler, prompt, salt, priority, pin=True)
        finish_warming(self._scheduler, warming, pin=True)
        self.on_pinned(prompt, salt, moment, origin)

    def _predecessors(
        self, prompt: Prompt, salt: str | None, moment: datetime | None, origin: str | None
    ) -> list[NotedPin]:
        request = self._scheduler.open(prompt, salt)
        return predecessors(self._scheduler.manager.store, request, moment, origin)

    def _release(self, pins: list[NotedPin], salt: str | None) -> None:
        for pin in pins:
            self._scheduler.on_prompt(PromptAction.UNPIN, Prompt(pin.tokens), salt)
