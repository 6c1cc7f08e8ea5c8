"""Storing a prompt for which no reply is wanted."""

import logging
from concurrent.futures import Future

from mlx_cache.engine.jobs import Job, Output, Prompt, Started, StoppingError, Stored
from mlx_cache.engine.policy import Priority
from mlx_cache.engine.prompt_actions import PromptAction
from mlx_cache.engine.thread import EngineThread
from mlx_cache.errors import CacheError
from mlx_cache.reuse.repinning import outdated_pins, unproven_pins

logger = logging.getLogger("mlx_cache")


class Warming:
    """``done`` gives what the job was told when it started."""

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


def warm_and_pin(scheduler: EngineThread, prompt: Prompt, priority: Priority) -> None:
    """It waits, so it is not for the event loop."""
    scheduler.on_prompt(PromptAction.REQUIRE_ROOM_TO_PIN, prompt, None)
    warming = Warming(prompt, None, priority, is_fork=True)
    scheduler.submit(warming.job)
    warming.done.result()
    scheduler.on_prompt(PromptAction.PIN, prompt, None)


def renew_pins(scheduler: EngineThread) -> None:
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
