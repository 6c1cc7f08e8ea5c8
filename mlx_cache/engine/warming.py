"""Warming and pinning a prompt through the engine, between the steps of other requests."""

import logging
from concurrent.futures import Future

from mlx_cache.engine.jobs import Job, Output, Prompt, Started, StoppingError, Stored
from mlx_cache.engine.policy import Priority
from mlx_cache.engine.prompt_actions import PromptAction
from mlx_cache.engine.served import ServedEngine
from mlx_cache.errors import CacheError
from mlx_cache.reuse.repinning import outdated_pins, unproven_pins

logger = logging.getLogger("mlx_cache")


class Warming:
    """A job that only stores its prompt. ``done`` gives what it was told when it started."""

    def __init__(self, prompt: Prompt, salt: str | None, priority: Priority, *, is_fork: bool):
        self.done: Future[Started] = Future()
        self.done.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._started: Started | None = None
        how = {"salt": salt, "priority": priority, "is_fork": is_fork, "is_counted": False}
        self.job = Job(prompt, self._hear, **how)  # type: ignore[arg-type]

    def _hear(self, output: Output) -> None:
        if self.done.done():
            return
        if isinstance(output, Started) and output.refusal:
            self.job.is_over = True
            self.done.set_exception(CacheError(f"nothing could be stored: {output.refusal}"))
        elif isinstance(output, Started):
            self._started = output
        elif isinstance(output, Stored) and self._started:
            self.done.set_result(self._started)
        elif isinstance(output, Exception):
            self.done.set_exception(output)


def start_warming(
    scheduler: ServedEngine, prompt: Prompt, salt: str | None, priority: Priority, *, pin: bool
) -> Warming:
    """Submit the prompt, unless it is to be pinned and cannot be. This waits for the engine."""
    if pin:
        scheduler.on_prompt(PromptAction.REQUIRE_ROOM_TO_PIN, prompt, salt)
    warming = Warming(prompt, salt, priority, is_fork=True)
    scheduler.submit(warming.job)
    return warming


def finish_warming(scheduler: ServedEngine, warming: Warming, *, pin: bool) -> int:
    """Wait for the prefill, pin the prompt if asked, and return how many tokens are stored."""
    warming.done.result()
    prompt, salt = warming.job.prompt, warming.job.salt
    if pin:
        scheduler.on_prompt(PromptAction.PIN, prompt, salt)
    return int(scheduler.on_prompt(PromptAction.EXPLAIN, prompt, salt).reuse.matched_tokens)


def warm_and_pin(scheduler: ServedEngine, prompt: Prompt, priority: Priority) -> None:
    finish_warming(scheduler, start_warming(scheduler, prompt, None, priority, pin=True), pin=True)


def renew_pins(scheduler: ServedEngine) -> None:
    """Pin again, whenever the model is idle, what was pinned under another version of mlx-lm."""
    try:
        info, manager = scheduler.info, scheduler.manager
        for old in unproven_pins(manager.store, scheduler.runner, block_size=manager.block_size):
            logger.warning(
                "another version of mlx-lm pinned %s under this model's name, but perhaps for "
                "other weights. To pin it again, run: mlx-cache warm --repin --id %s",
                *(old.id, old.id),
            )
        for old in outdated_pins(manager.store, scheduler.runner, block_size=manager.block_size):
            if scheduler.info is not info:
                return
            if len(old.tokens) < scheduler.fitting_length():
                warm_and_pin(scheduler, Prompt(old.tokens), Priority.IDLE)
                scheduler.on_prompt(PromptAction.RELEASE_OUTDATED, Prompt(old.tokens), None)
                logger.info("pinned %d tokens again, for this mlx-lm", len(old.tokens))
    except StoppingError:  # the old pins stay, and the next start goes on
        return
    except CacheError as error:
        logger.warning("could not renew a pin from another version of mlx-lm: %s", error)
