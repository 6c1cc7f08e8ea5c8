"""Stepping an engine's core on a thread of its own, for the server and the library's chats."""

import atexit
import gc
import logging
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

import mlx.core as mx
from mlx_lm.utils import maybe_set_recommended_wired_limit

from mlx_cache.engine.core import EngineCore, Limits, Measured
from mlx_cache.engine.jobs import Job, StoppingError
from mlx_cache.engine.policy import Priority
from mlx_cache.engine.rank_channel import RankChannel, job_as_data
from mlx_cache.engine.sequence import LiveSequence
from mlx_cache.errors import CacheError, InputError, first_line
from mlx_cache.models.loading.served import Loaded, ModelInfo
from mlx_cache.models.ranks import RankLostError
from mlx_cache.models.runner import MLXRunner
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.ranks import Ranks

if TYPE_CHECKING:
    from mlx_cache.models.vision.prompt import VisionPrompt

logger = logging.getLogger("mlx_cache")

T = TypeVar("T")

_COMMIT_WAIT_S = 2.0
_SIGNAL_CHECK_S = 0.25
_MAIL_DIVISOR = 8  # a burst of arrivals gets this part of the allowed stall between two steps


class EngineThread:
    """Runs jobs on one thread, which a normal exit stops and waits for. Any thread may call these
    methods, except those that say otherwise."""

    def __init__(
        self,
        limits: Limits,
        manager: StoreManager | None,
        ranks: Ranks | None = None,
        *,
        wires_memory: bool = False,
    ) -> None:
        self.limits, self.ranks, self._manager = limits, ranks or Ranks(), manager
        self.failure: str | None = None  # why the thread has ended, unless it was stopped
        self.has_left_ranks = False  # in good order, so that no collective is to come
        self._orders = RankChannel(self.ranks)
        self._model: EngineCore | None = None
        self._parts: Loaded | None = None  # of that model
        self._counts = Counter(suspensions=0, shared_tokens=0)
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.RLock()  # so that nothing enters the inbox after the stop
        self._is_stopping, self._has_ended = False, threading.Event()
        self._busy_since: float | None = None  # when the present step or task began
        self.is_idle = True  # if so, no memory is wired
        self._wires_memory = wires_memory
        self._earlier_wired_nbytes: int | None = None  # MLX's limit, while ours is in its place
        self._thread = threading.Thread(target=self._run, name="mlx-cache-model", daemon=True)
        atexit.register(self._join)
        self._thread.start()

    @property
    def manager(self) -> StoreManager:
        assert self._manager is not None, "open_store comes first"
        return self._manager

    @property
    def info(self) -> ModelInfo | None:
        """Describe the model that is loaded, if one is."""
        parts = self._parts
        return parts.info if parts and self._model else None

    @property
    def runner(self) -> MLXRunner:
        """Return the loaded model's runner, to work out keys with. It must not run the model."""
        return self._loaded().runner

    @property
    def is_running(self) -> bool:
        return not self._is_stopping

    def call(self, task: Callable[[], T]) -> T:
        """Run a task on the model's thread, between two steps, and wait for its result."""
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

    def take_model(self, loaded: Loaded) -> None:
        """Run that model from now on. Call this in a task. The jobs of the model before it finish
        first, so that no new job borrows their state."""
        while not self._is_stopping and self._step():
            pass
        previous = self._model
        self._parts, self._model = loaded, self._new_core(loaded)
        if previous:
            self.manager.cap_memory(previous.bound)

    def forget_peaks(self) -> None:
        """If no job runs, drop what the peaks of earlier steps have added to the footprint, since
        MLX counts other threads' arrays in them. Call this in a task."""
        if (model := self._model) and not model.sequences:
            model.state.footprint = model.footprint

    def fitting_length(self, pictured: "VisionPrompt | None" = None) -> int:
        """Return the most tokens of prompt and reply that fit in memory."""
        return self._loaded().fitting_length(pictured)

    def submit(self, *jobs: Job) -> None:
        """Add jobs at one moment. If the model is at work, the calling thread first reads what they
        need from the disk or the remote."""
        model, parts = self._loaded(), self._parts
        if parts is None:
            raise StoppingError
        sequences = [self._sequence(job, parts) for job in jobs]
        if any(job.priority is not Priority.IDLE and not job.is_over for job in model.jobs()):
            for sequence in sequences:
                sequence.request.prefetch()

        def add() -> None:
            for sequence in sequences:
                self._add(sequence, parts)

        self._post(add)

    def cancel(self, job: Job) -> None:
        """End a job at the next step, and store what it has computed."""
        job.is_over = True

    def await_commits(self, timeout_s: float | None = _COMMIT_WAIT_S) -> None:
        """Wait a moment until the jobs that are over have been stored. A client that has had its
        reply expects to find it in the store."""
        for job in model.jobs() if (model := self._model) else ():
            if job.is_over and not job.released.wait(timeout_s):
                return  # the thread is held up, and the others would each take as long

    def stop(self) -> None:
        """Fail every job at once. The thread ends after its present step, and stores their work."""
        with self._lock:
            self._is_stopping = True
            self._inbox.put(lambda: None)
        self._end_jobs()

    def await_end(self) -> None:
        """Wait until the thread has been stopped, or has failed. A signal may be delivered to any
        thread, and Python runs its handler only when the main thread wakes."""
        while not self._has_ended.wait(_SIGNAL_CHECK_S):
            pass

    def finish(self) -> None:
        """Stop, wait for the thread, and flush the store."""
        self._join()
        self.flush()

    def flush(self) -> None:
        if self._manager and not self._manager.is_closed:
            self._manager.store.flush()

    def _sequence(self, job: Job, parts: Loaded) -> LiveSequence:
        return LiveSequence(job, self.manager, parts.runner, parts.vision)

    def _add(self, sequence: LiveSequence, made_for: Loaded) -> None:
        job, parts = sequence.job, self._parts
        if self._is_stopping or parts is None or parts.info.key != made_for.info.key:
            job.tell(StoppingError())
            return
        try:  # if the weights have changed meanwhile, so have the keys
            sequence = sequence if parts is made_for else self._sequence(job, parts)
        except CacheError as error:
            job.tell(error)
            return
        if self._orders.is_leading:
            self._orders.note("add", job_as_data(job))
        self._set_idle(is_idle=False)
        self._loaded().add(sequence)

    def _new_core(self, loaded: Loaded, measured: Measured | None = None) -> EngineCore:
        length = loaded.info.context_length or 1 << 20
        return EngineCore(
            *(loaded.runner, self.limits, self._manager, self._orders, self._counts),
            *(length, loaded.vision, measured),
        )

    def _join(self) -> None:
        self.stop()
        self._thread.join()

    def _post(self, task: Callable[[], object]) -> None:
        with self._lock:
            if self._is_stopping:
                raise StoppingError
            self._inbox.put(task)

    def _loaded(self) -> EngineCore:
        if (model := self._model) is None:
            raise StoppingError if self._is_stopping else InputError("no model is loaded")
        return model

    def _set_idle(self, *, is_idle: bool) -> None:
        """Wire MLX's memory for work, or let the system page it out again."""
        if self._wires_memory and self.is_idle and not is_idle:
            self._earlier_wired_nbytes = maybe_set_recommended_wired_limit()
        elif is_idle and not self.is_idle and self._earlier_wired_nbytes is not None:
            mx.set_wired_limit(self._earlier_wired_nbytes)
        self.is_idle = is_idle

    def _run(self) -> None:
        pool_nbytes = mx.set_cache_limit(0) if self.limits.owns_device else None
        limit_nbytes = mx.get_memory_limit()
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
            if pool_nbytes is not None:
                mx.set_cache_limit(pool_nbytes)
                mx.set_memory_limit(limit_nbytes)
            self._set_idle(is_idle=True)
            # Otherwise MLX frees this thread's state after join() has returned, and aborts the
            # process if Python is exiting by then.
            mx.clear_streams()
            atexit.unregister(self._join)
            self._has_ended.set()

    def _work(self) -> None:
        is_busy = False
        while not (self._is_stopping or self._orders.is_stop_wanted):
            self._busy_since = None
            task = None if is_busy else self._await_mail()
            self._busy_since = time.monotonic()
            if task:
                task()
                del task  # or an idle thread would keep its owner alive
            self._empty_inbox(within_s=(self.limits.step_s or math.inf) / _MAIL_DIVISOR)
            is_busy = not self._is_stopping and self._step()
        self.stop()
        self._orders.give("stop")
        self.has_left_ranks = True
        self._unload()

    def _await_mail(self) -> Callable[[], object] | None:
        return self._inbox.get()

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
        """End the model's jobs and let go of it. Every rank calls this at the same point."""
        self._end_jobs()
        model, self._model, self._parts = self._model, None, None
        if model and self._manager:
            model.release(list(model.sequences))
            self._manager.cap_memory(model.bound)
