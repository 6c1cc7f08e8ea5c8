"""One bound on the weights, the running sequences, a step's scratch and the store's memory."""

import mlx.core as mx

from mlx_cache.reuse.manager import StoreManager, physical_nbytes
from mlx_cache.store.writer import BATCH_NBYTES

_MAX_RESERVE_NBYTES = 3 << 30
_POOL_DIVISOR = 8


def default_total_nbytes() -> int:
    """Return Metal's recommended working set less a reserve, or most of the machine's memory."""
    recommended = mx.device_info().get("max_recommended_working_set_size")
    if recommended is None:
        return physical_nbytes() * 3 // 4
    return int(recommended) - min(int(recommended) // 16, _MAX_RESERVE_NBYTES)


class MemoryBound:
    """Divides the total between the sequences of one loaded model and the store."""

    def __init__(self, total_nbytes: int, weights_nbytes: int) -> None:
        self.total_nbytes, self.weights_nbytes = total_nbytes, weights_nbytes
        self.predicted_peak_nbytes = self.measured_peak_nbytes = weights_nbytes
        free = max(0, total_nbytes - weights_nbytes)
        self.pool_nbytes = free // _POOL_DIVISOR  # freed buffers that MLX may keep for reuse
        copies = min(2 * BATCH_NBYTES, free // _POOL_DIVISOR)  # on their way to or from a tier
        self.shared_nbytes = free - self.pool_nbytes - copies  # by sequences, scratch and the store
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

    def before_step(self, manager: StoreManager, needed_nbytes: int) -> None:
        """Leave room for a step, and reset MLX's peak in order to measure that step."""
        memory = manager.store.memory
        if self._foreign_nbytes is None:
            ours = self.weights_nbytes + memory.residents.nbytes
            self._foreign_nbytes = max(0, mx.get_active_memory() - ours)
        self.leave_room(manager, needed_nbytes)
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
