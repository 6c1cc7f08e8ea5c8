"""One bound on the weights, the running sequences, a step's scratch and the store's memory."""

import mlx.core as mx

from mlx_cache.reuse.manager import StoreManager
from mlx_cache.store.writer import BATCH_NBYTES

# MLX's pool of freed buffers gets between these parts of the free memory.
_LEAST_POOL_DIVISOR, _MOST_POOL_DIVISOR = 32, 8
_COPIES_DIVISOR = 8
_OVERSHOOT_DIVISOR = 16  # MLX notices that it is past its limit only after it has allocated


class MemoryBound:
    """Divides the total between the sequences of one loaded model and the store."""

    def __init__(self, total_nbytes: int, weights_nbytes: int) -> None:
        self.total_nbytes, self.weights_nbytes = total_nbytes, weights_nbytes
        self.predicted_peak_nbytes = self.measured_peak_nbytes = weights_nbytes
        free = self._free_nbytes = max(0, total_nbytes - weights_nbytes)
        copies = min(2 * BATCH_NBYTES, free // _COPIES_DIVISOR)  # on their way to or from a tier
        # For sequences, scratch and the store.
        self.shared_nbytes = free - free // _LEAST_POOL_DIVISOR - copies
        self._foreign_nbytes: int | None = None  # what MLX holds for others in this process

    def room_nbytes(self, manager: StoreManager | None) -> int:
        """Return the room for sequences and scratch, if the store keeps only its pins."""
        if manager is None or not (memory := manager.store.memory).pins:
            return self.shared_nbytes
        pinned = sum(pin.bytes for pin in list(memory.pins.values()))
        return self.shared_nbytes - min(pinned, memory.nbytes)

    def leave_room(self, manager: StoreManager, needed_nbytes: int) -> None:
        """Make the store give way to sequences and scratch that need that much."""
        left_nbytes = self.shared_nbytes - needed_nbytes - manager.claimed_by_others(self)
        manager.cap_memory(self, left_nbytes, needed_nbytes)

    def before_step(self, manager: StoreManager, needed_nbytes: int, scratch_nbytes: int) -> None:
        """Leave room for a step, set MLX's limits, and reset its peak to measure that step. The
        scratch is a part of what is needed."""
        memory = manager.store.memory
        if self._foreign_nbytes is None:
            ours = self.weights_nbytes + memory.residents.nbytes
            self._foreign_nbytes = max(0, mx.get_active_memory() - ours)
        self.leave_room(manager, needed_nbytes)
        unclaimed = max(0, self.shared_nbytes - needed_nbytes - memory.limit)
        least, most = (self._free_nbytes // n for n in (_LEAST_POOL_DIVISOR, _MOST_POOL_DIVISOR))
        mx.set_cache_limit(pool_nbytes := min(least + unclaimed, most))
        # MLX allocates for many operations ahead of the device. Past this limit it waits instead.
        entries_nbytes = memory.nbytes - memory.residents.nbytes + pool_nbytes - least
        # The limit stays above what is held already, or every operation would wait.
        overshoot_nbytes = min(self._free_nbytes // _OVERSHOOT_DIVISOR, scratch_nbytes // 2)
        on_device = self.shared_nbytes - entries_nbytes - overshoot_nbytes
        mx.set_memory_limit(self._foreign_nbytes + self.weights_nbytes + max(0, on_device))
        predicted = self.weights_nbytes + needed_nbytes + memory.nbytes
        self.predicted_peak_nbytes = max(self.predicted_peak_nbytes, predicted)
        mx.reset_peak_memory()

    def after_step(self, manager: StoreManager, needed_nbytes: int) -> None:
        """The peak is MLX's own count during the step, and the store's entries after it."""
        memory = manager.store.memory
        entries_nbytes = memory.nbytes - memory.residents.nbytes
        on_device = max(mx.get_peak_memory(), mx.get_active_memory()) - (self._foreign_nbytes or 0)
        predicted = self.weights_nbytes + needed_nbytes + memory.nbytes
        self.predicted_peak_nbytes = max(self.predicted_peak_nbytes, predicted)
        self.measured_peak_nbytes = max(self.measured_peak_nbytes, on_device + entries_nbytes)
