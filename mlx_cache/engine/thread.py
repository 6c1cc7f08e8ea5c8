"""The model's thread, as other threads see it."""

import contextlib
import gc
import logging
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal, TypeVar

import mlx.core as mx

from mlx_cache.engine.core import EngineCore, Limits
from mlx_cache.engine.jobs import Job, Prompt, StoppingError
from mlx_cache.engine.policy import Phase, Priority, held_nbytes
from mlx_cache.engine.prompt_actions import PromptAction, act_on_prompt
from mlx_cache.engine.rank_channel import RankChannel, job_as_data
from mlx_cache.engine.sequence import LiveSequence, open_request
from mlx_cache.errors import InputError, first_line
from mlx_cache.models.loading.models import LoadError, LoadSettings
from mlx_cache.models.loading.served import Loaded, ModelInfo, ModelKey, load_replacing
from mlx_cache.models.ranks import RankLostError
from mlx_cache.models.runner import MLXRunner
from mlx_cache.reuse.keys import Salt
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.ranks import Ranks
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.sizes import format_size, parse_disk_size
from mlx_cache.store.backends.mlx import MLXBackend

logger = logging.getLogger("mlx_cache")

T = TypeVar("T")

_COMMIT_WAIT_S = 2.0
_MAIL_DIVISOR = 8  # a burst of arrivals gets this part of the allowed stall between two steps
_SHORTEST_NAP_S, _LONGEST_NAP_S = 0.001, 0.02


class EngineThread:
    """Its thread is the only one that runs the model. Any thread may call these methods.

    On several ranks this is rank 0's, and each of the others has a ``Follower``.
    """

    def __init__(self, settings: LoadSettings, limits: Limits, ranks: Ranks | None = None) -> None:
        self.limits, self._settings, self.ranks = limits, settings, ranks or Ranks()
        self.failure: str | None = None  # why the thread has ended, unless it was stopped
        self.has_left_ranks = False  # in good order, so that no collective is to come
        self._orders = RankChannel(self.ranks)
        self._manager: StoreManager | None = None
        self._model: EngineCore | None = None
        self._parts: Loaded | None = None  # of that model
        self._counts = Counter(suspensions=0, shared_tokens=0)
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # so that nothing enters the inbox after the stop
        self._is_stopping, self._has_ended = False, threading.Event()
        self._busy_since: float | None = None  # when the present step or task began
        self._thread = threading.Thread(target=self._run, name="mlx-cache-model")
        self._thread.start()

    @property
    def manager(self) -> StoreManager:
        assert self._manager is not None, "open_store comes first"
        return self._manager

    @property
    def info(self) -> ModelInfo | None:
        """Of the model that is loaded."""
        parts = self._parts
        return parts.info if parts and self._model else None

    @property
    def runner(self) -> MLXRunner:
        """The loaded model's, to work out keys with. It must not run the model."""
        return self._loaded().runner

    @property
    def is_running(self) -> bool:
        return not self._is_stopping

    def open_store(self, **options: Any) -> None:
        """The folder comes down to its limit at the first write, or at ``enforce_disk_limit``. So
        a start that fails before then has evicted nothing."""
        self._on_all_ranks(["open_store"], lambda: self._open_store(options))

    def call(self, task: Callable[[], T]) -> T:
        """Run it on the model's thread, between two steps, and wait for its result."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                if self._is_stopping:
                    raise StoppingError
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)
                if isinstance(error, RankLostError):
                    raise

        self._post(run)
        return future.result()

    def load(self, key: ModelKey) -> ModelInfo:
        """In place of the loaded model, whose jobs end. If it fails, that model stays."""
        if self.ranks.size > 1 and (key.adapter or key.draft):
            raise LoadError(key.name, "on several ranks, it can have no adapter and no draft model")
        return self._on_all_ranks(["load", key.name], lambda: self._load(key))

    def fitting_length(self, beside_nbytes: int = 0) -> int:
        """Of the longest prompt and reply that fit in memory."""
        return self._loaded().fitting_length(beside_nbytes)

    def open(self, prompt: Prompt, salt: Salt) -> CachedRequest[MLXRunner]:
        """A request to look into this rank's store with. It must not run the model."""
        self.await_commits()
        return self._open(prompt, salt)

    def on_prompt(self, action: PromptAction, prompt: Prompt, salt: Salt) -> Any:
        """Do that to the prompt's entries in every rank's store."""
        self.await_commits()

        def run() -> Any:
            return act_on_prompt(action, self.manager, self._open(prompt, salt))

        if self.ranks.size == 1 and action is not PromptAction.REQUIRE_ROOM_TO_PIN:
            return run()  # it touches no array, so it need not wait for a step
        return self._on_all_ranks(["on_prompt", action, prompt.tokens.tolist(), salt], run)

    def on_store(self, method: Literal["clear", "enforce_disk_limit"]) -> None:
        """Call that method of every rank's store."""
        self.await_commits()
        if self.ranks.size == 1:
            self._on_store(method)
        else:
            self._on_all_ranks(["on_store", method], lambda: self._on_store(method))

    def submit(self, *jobs: Job) -> None:
        """They arrive together. If the model is at work, this thread first reads what they need
        from the disk or the remote."""
        model, parts = self._loaded(), self._parts
        vision = parts.vision if parts else None
        sequences = [LiveSequence(job, self.manager, model.runner, vision) for job in jobs]
        if any(job.priority is not Priority.IDLE and not job.is_over for job in model.jobs()):
            for sequence in sequences:
                sequence.request.prefetch()

        def add() -> None:
            for sequence in sequences:
                if self._is_stopping or model is not self._model:
                    sequence.job.tell(StoppingError())
                else:
                    if self._orders.is_leading:
                        self._orders.note("add", job_as_data(sequence.job))
                    model.add(sequence)

        self._post(add)

    def cancel(self, job: Job) -> None:
        """It ends at the next step, and what it has computed is stored."""
        job.is_over = True

    def await_commits(self) -> None:
        """Wait a moment until the jobs that are over have been stored. A client that has had its
        reply expects to find it in the store."""
        for job in model.jobs() if (model := self._model) else ():
            if job.is_over and not job.released.wait(_COMMIT_WAIT_S):
                return  # the thread is held up, and the others would each take as long

    def num_running(self) -> int:
        sequences = list(model.sequences.values()) if (model := self._model) else []
        return sum(each.status.phase is not Phase.WAITING for each in sequences)

    def stats(self) -> dict[str, int]:
        model, busy_since = self._model, self._busy_since
        statuses = [s.status for s in list(model.sequences.values())] if model else []
        requests = [each for each in statuses if each.priority is not Priority.IDLE]
        waiting = [each for each in requests if each.phase is Phase.WAITING]
        running = [each for each in statuses if each.phase is not Phase.WAITING]
        num_suspended = sum(not each.awaits_first_token for each in waiting)
        return {
            **self._counts,
            "waiting_requests": len(waiting) - num_suspended,
            "running_requests": len(requests) - len(waiting),
            "suspended_requests": num_suspended,
            "current_step_seconds": int(time.monotonic() - busy_since) if busy_since else 0,
            "total_memory_limit": self.limits.total_nbytes,
            "weights_bytes": model.bound.weights_nbytes if model else 0,
            "running_bytes": held_nbytes(model.state, running) if model else 0,
            "predicted_peak_bytes": model.bound.predicted_peak_nbytes if model else 0,
            "measured_peak_bytes": model.bound.measured_peak_nbytes if model else 0,
        }

    def stats_with_store(self) -> dict[str, int]:
        """The store cannot have more memory than the weights leave, whatever its own limit."""
        stats = self.manager.stats() | self.stats()
        room_nbytes = stats["total_memory_limit"] - stats["weights_bytes"]
        return stats | {"memory_limit": min(stats["memory_limit"], room_nbytes)}

    def stop(self) -> None:
        """Fail every job at once. The thread ends after its present step, and stores their work."""
        with self._lock:
            self._is_stopping = True
            self._inbox.put(lambda: None)
        self._end_jobs()

    def await_end(self) -> None:
        """Until it has been stopped, or has failed."""
        self._has_ended.wait()

    def finish(self) -> None:
        """Stop, wait for the thread, and flush the store."""
        self.stop()
        self._thread.join()
        self.flush()

    def flush(self) -> None:
        if self._manager and not self._manager.is_closed:
            self._manager.store.flush()

    def close(self) -> None:
        self.finish()
        if self._manager:
            self._manager.close()

    def _on_all_ranks(self, order: list[Any], task: Callable[[], T]) -> T:
        """Call the task, and have the other ranks carry out that order at the same time."""

        def run() -> T:
            self._orders.give(*order)
            return task()

        return self.call(run)

    def _open_store(self, options: dict[str, Any]) -> None:
        with self.ranks.together():
            others = {name: value for name, value in options.items() if name != "disk_limit"}
            self._manager = StoreManager(MLXBackend(), **others)
            if (limit := options.get("disk_limit")) is not None:
                self._manager.store.set_disk_limit(parse_disk_size(limit, "--disk-limit"))
        if model := self._model:
            model.manager = self._manager
            self._manager.fit_memory(model.runner.weights_nbytes)

    def _on_store(self, method: str) -> None:
        with self.ranks.together():
            getattr(self.manager.store, method)()

    def _open(self, prompt: Prompt, salt: Salt) -> CachedRequest[MLXRunner]:
        return open_request(self.manager, self.runner, prompt, salt=salt, is_counted=False)

    def _post(self, task: Callable[[], object]) -> None:
        with self._lock:
            if self._is_stopping:
                raise StoppingError
            self._inbox.put(task)

    def _loaded(self) -> EngineCore:
        if (model := self._model) is None:
            raise StoppingError if self._is_stopping else InputError("no model is loaded")
        return model

    def _run(self) -> None:
        pool_nbytes = mx.set_cache_limit(0)
        try:
            self._work()
        except Exception as error:
            is_lost = isinstance(error, RankLostError) or "peer was lost" in str(error)
            logger.error("the scheduler failed: %s", error, exc_info=not is_lost)
            self.failure = first_line(error) or type(error).__name__
        finally:
            self.stop()
            self._empty_inbox()
            if model := self._model:  # after a failure, any of its arrays may hold garbage
                model.abandon()
            self._model = self._parts = model = None
            gc.collect()  # on the thread that made the arrays
            mx.set_cache_limit(pool_nbytes)
            # Otherwise MLX frees this thread's state after join() has returned, and aborts the
            # process if Python is exiting by then.
            mx.clear_streams()
            self._has_ended.set()

    def _work(self) -> None:
        is_busy = False
        while not (self._is_stopping or self._orders.is_stop_wanted):
            self._busy_since = None
            task = None if is_busy else self._await_mail()
            self._busy_since = time.monotonic()
            if task:
                task()
            self._empty_inbox(within_s=(self.limits.step_s or math.inf) / _MAIL_DIVISOR)
            is_busy = not self._is_stopping and self._step()
        self.stop()
        self._orders.give("stop")
        self.has_left_ranks = True
        self._unload()

    def _await_mail(self) -> Callable[[], object] | None:
        """A rank that waits in a collective spins, so idle ranks sleep between short meetings."""
        if self.ranks.size == 1:
            return self._inbox.get()
        idle_since = time.monotonic()
        while not self._orders.is_stop_wanted:
            nap_s = min(_LONGEST_NAP_S, _SHORTEST_NAP_S + (time.monotonic() - idle_since) / 200)
            self._orders.give("sleep", nap_s)
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=nap_s)
        return None

    def _step(self) -> bool:
        model, manager = self._model, self._manager
        return bool(model and manager and model.step(lambda: not self._inbox.empty()))

    def _empty_inbox(self, within_s: float = math.inf) -> None:
        deadline = time.monotonic() + within_s
        while not self._inbox.empty() and time.monotonic() < deadline:
            self._inbox.get()()

    def _end_jobs(self) -> None:
        for job in model.jobs() if (model := self._model) else ():
            if not job.is_over:
                job.is_over = True
                job.tell(StoppingError())

    def _unload(self) -> None:
        """Every rank calls it at the same point."""
        self._end_jobs()
        model, self._model, self._parts = self._model, None, None
        if model and self._manager:
            model.release(list(model.sequences))
            self._manager.cap_memory(model.bound)

    def _load(self, key: ModelKey) -> ModelInfo:
        previous = self.info
        try:
            self._parts, self._model = self._start(key)
        except RankLostError:
            raise
        except Exception:
            if previous and self._model is None:  # it failed only as its weights were read
                with contextlib.suppress(LoadError):
                    self._parts, self._model = self._start(previous.key)
            raise
        return self._parts.info

    def _start(self, key: ModelKey) -> tuple[Loaded, EngineCore]:
        total = f"--total-memory is {format_size(self.limits.total_nbytes)}"

        def make_room(weights_nbytes: int) -> None:
            with self.ranks.together():
                if weights_nbytes >= self.limits.total_nbytes:
                    raise InputError(f"its weights take {format_size(weights_nbytes)}, and {total}")
            self._unload()
            if self._manager:
                self._manager.cap_memory(self, self.limits.total_nbytes - weights_nbytes)

        stamps = key.file_stamps()
        loaded = load_replacing(key, self._settings, make_room, self.ranks)
        loaded = replace(loaded, info=replace(loaded.info, file_stamps=stamps))
        length = loaded.info.context_length or 1 << 20
        model = EngineCore(
            loaded.runner, self.limits, self._manager, self._orders, self._counts, length
        )
        if min(self.ranks.gather(model.fitting_length())) < 2:
            weights = format_size(model.bound.weights_nbytes)
            raise LoadError(key.name, f"no request fits beside its {weights} of weights: {total}")
        return loaded, model
