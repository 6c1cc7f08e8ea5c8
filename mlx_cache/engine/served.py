"""The server's engine, which also loads its models, opens its store, and leads the other ranks."""

import contextlib
import ctypes
import gc
import queue
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import mlx.core as mx

from mlx_cache.engine.core import EngineCore, Limits, Measured
from mlx_cache.engine.jobs import Prompt
from mlx_cache.engine.policy import Phase, Priority, held_nbytes
from mlx_cache.engine.prompt_actions import PromptAction, act_on_prompt
from mlx_cache.engine.sequence import LiveSequence, open_request
from mlx_cache.engine.thread import EngineThread
from mlx_cache.errors import InputError
from mlx_cache.models.loading.models import LoadError, LoadSettings
from mlx_cache.models.loading.served import Base, Loaded, ModelInfo, ModelKey, load_replacing
from mlx_cache.models.ranks import RankLostError
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.keys import Salt
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.ranks import Ranks
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.sizes import format_size, parse_disk_size
from mlx_cache.store.backends.mlx import MLXBackend
from mlx_cache.store.releasing import move_to_disk

if TYPE_CHECKING:
    from mlx_cache.models.vision.prompt import VisionPrompt

T = TypeVar("T")

_SHORTEST_NAP_S, _LONGEST_NAP_S = 0.001, 0.02


class ServedEngine(EngineThread):
    """An engine that owns its model and its store. On several ranks this is rank 0's, and each of
    the others has a ``Follower``."""

    def __init__(
        self,
        settings: LoadSettings,
        limits: Limits,
        ranks: Ranks | None = None,
        *,
        wires_memory: bool = False,
    ) -> None:
        self._settings = settings
        self._base: Base | None = None  # of the latest load
        self._measured = weakref.WeakKeyDictionary[TrackedModel, Measured]()
        self._unloaded_length = 0  # what fitted beside the model that was unloaded last
        self._moving = threading.Lock()  # so that nothing is moved to the disk after a clear
        super().__init__(limits, None, ranks, wires_memory=wires_memory)

    def open_store(self, **options: Any) -> None:
        """Open the store. Its folder comes down to its limit at the first write, or at
        ``enforce_disk_limit``, so a start that fails before then has evicted nothing."""
        self._on_all_ranks(["open_store"], lambda: self._open_store(options))

    def load(self, key: ModelKey) -> ModelInfo:
        """Load a model in place of the loaded one, whose jobs end. On a failure, that one stays."""
        if self.ranks.size > 1 and (key.adapter or key.draft):
            raise LoadError(key.name, "on several ranks, it can have no adapter and no draft model")
        return self._on_all_ranks(["load", key.name], lambda: self._load(key))

    def release_memory(self, *, unloads: bool) -> int | None:
        """Give back the memory that the disk can stand in for, MLX's pool, the wiring, and with
        ``unloads`` the weights. Return the store's bytes, or None if a job still runs."""

        def run() -> int | None:
            if self.sequences():
                return None
            self._orders.give("release_memory", unloads)
            return self._release_memory(unloads)

        return self.call(run)

    def fitting_length(self, pictured: "VisionPrompt | None" = None) -> int:
        """Return the most tokens that fit beside the loaded model, or else beside the last one."""
        model = self._model
        return model.fitting_length(pictured) if model else self._unloaded_length

    def open(self, prompt: Prompt, salt: Salt) -> CachedRequest[MLXRunner]:
        """Return a request that looks into this rank's store. It must not run the model."""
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

    def sequences(self) -> list[LiveSequence]:
        """Return the engine's sequences, of which other threads may read the job and the status."""
        return list(model.sequences.values()) if (model := self._model) else []

    def num_running(self) -> int:
        return sum(each.status.phase is not Phase.WAITING for each in self.sequences())

    def stats(self) -> dict[str, int]:
        model, busy_since = self._model, self._busy_since
        statuses = [each.status for each in self.sequences()]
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
            "fitting_tokens": model.fitting_length() if model else 0,
            "running_bytes": held_nbytes(model.state, running) if model else 0,
            "predicted_peak_bytes": model.bound.predicted_peak_nbytes if model else 0,
            "measured_peak_bytes": model.bound.measured_peak_nbytes if model else 0,
        }

    def stats_with_store(self) -> dict[str, int]:
        """Add the store's counts, with its limit cut to the memory that the weights leave."""
        stats = self.manager.stats() | self.stats()
        room_nbytes = stats["total_memory_limit"] - stats["weights_bytes"]
        return stats | {"memory_limit": min(stats["memory_limit"], room_nbytes)}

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

    def _release_memory(self, unloads: bool) -> int:
        with self._moving:
            nbytes = move_to_disk(self.manager.store.memory, self.manager.store.disk)
        if unloads:
            self._unload()
        gc.collect()
        mx.clear_cache()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps what is freed
            trim(0)
        self._set_idle(is_idle=True)
        return nbytes

    def _unload(self) -> None:
        self._unloaded_length = self.fitting_length()
        super()._unload()

    def _on_store(self, method: str) -> None:
        with self.ranks.together(), self._moving:
            getattr(self.manager.store, method)()

    def _open(self, prompt: Prompt, salt: Salt) -> CachedRequest[MLXRunner]:
        return open_request(self.manager, self.runner, prompt, salt=salt, is_counted=False)

    def _await_mail(self) -> Callable[[], object] | None:
        """Wait for a task. A rank that waits in a collective spins, so idle ranks take naps."""
        if self.ranks.size == 1:
            return super()._await_mail()
        idle_since = time.monotonic()
        while not self._orders.is_stop_wanted:
            nap_s = min(_LONGEST_NAP_S, _SHORTEST_NAP_S + (time.monotonic() - idle_since) / 200)
            self._orders.give("sleep", nap_s)
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=nap_s)
        return None

    def _load(self, key: ModelKey) -> ModelInfo:
        previous = self.info
        self._set_idle(is_idle=False)
        try:
            self._parts, self._model = self._start(key)
        except RankLostError:
            raise
        except Exception as error:
            _forget_locals(error)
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
        loaded = load_replacing(key, self._settings, make_room, self.ranks, self._base)
        loaded = replace(loaded, info=replace(loaded.info, file_stamps=stamps))
        model = self._new_core(loaded, self._measured.get(loaded.runner.tracked))
        self._measured[loaded.runner.tracked] = model.measured
        if min(self.ranks.gather(model.fitting_length())) < 2:
            weights = format_size(model.bound.weights_nbytes)
            raise LoadError(key.name, f"no request fits beside its {weights} of weights: {total}")
        self._base = loaded.base
        return loaded, model


def _forget_locals(error: BaseException | None) -> None:
    """Clear the frames of an error and its causes, which may hold a whole model's weights."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
