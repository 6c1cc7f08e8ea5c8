"""What rank 0 tells the other ranks to do. An order is a list of plain data: a name, and values."""

import base64
import dataclasses
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_cache.engine.jobs import Job, PixelInput, Prompt
from mlx_cache.engine.policy import Admit, CommitCaptures, Decode, Prefill, Priority, Step, Suspend
from mlx_cache.reuse.ranks import Ranks
from mlx_cache.tokens import as_tokens

_STEPS = {kind.__name__: kind for kind in (Admit, Prefill, Decode, CommitCaptures, Suspend)}
_JOB_FIELDS = ("max_tokens", "salt", "stores", "is_fork", "is_resumable", "is_counted")


class RankChannel:
    """Carries rank 0's orders. With one rank, or on another, ``note`` and ``give`` do nothing."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.is_leading = ranks, ranks.size > 1 and ranks.rank == 0
        self._noted: list[list[Any]] = []
        # From the other ranks' latest reports.
        self.is_stop_wanted = False
        self.unforeseen_share = 0.0  # the largest

    def note(self, *order: Any) -> None:
        """Queue an order that needs no collective. It goes with the next one that is given."""
        if self.is_leading:
            self._noted.append(list(order))

    def give(self, *order: Any) -> None:
        """Send an order. Rank 0 must then do the same as it has ordered."""
        if self.is_leading:
            orders, self._noted = [*self._noted, list(order)], []
            stops, shares = zip(*self._ranks.gather(orders)[1:], strict=True)
            self.is_stop_wanted, self.unforeseen_share = any(stops), max(shares)

    def receive(self, wants_stop: bool, unforeseen_share: float) -> list[list[Any]]:
        """Report to rank 0, and wait for its next orders."""
        return list(self._ranks.gather([wants_stop, unforeseen_share])[0])


def step_as_data(step: Step) -> list[Any]:
    return [type(step).__name__, *dataclasses.astuple(step)]


def step_from_data(name: str, *values: Any) -> Step:
    step: Step = _STEPS[name](*values)
    return step


def job_as_data(job: Job) -> dict[str, Any]:
    """Describe a job without its sampling, since rank 0 chooses every token."""
    prompt = job.prompt
    return {
        "tokens": prompt.tokens.tolist(),
        "marks": list(map(int, prompt.marks)),
        "pictures": [[p.start, _array_as_data(p.pixel_values), p.token] for p in prompt.pictures],
        "priority": job.priority,
        "family": id(job.family),
        **{name: getattr(job, name) for name in _JOB_FIELDS},
    }


def job_from_data(data: dict[str, Any]) -> Job:
    pictures = (
        PixelInput(at, _array_from_data(*pixels), id_) for at, pixels, id_ in data["pictures"]
    )
    return Job(
        Prompt(as_tokens(data["tokens"]), tuple(data["marks"]), tuple(pictures)),
        tell=lambda output: None,
        priority=Priority(data["priority"]),
        family=data["family"],
        **{name: data[name] for name in _JOB_FIELDS},
    )


def _array_as_data(array: mx.array) -> list[Any]:
    bits = base64.b64encode(np.asarray(array.astype(mx.float32)).tobytes()).decode()
    return [bits, array.shape, str(array.dtype).rpartition(".")[2]]


def _array_from_data(bits: str, shape: list[int], dtype: str) -> mx.array:
    values = np.frombuffer(base64.b64decode(bits), np.float32).reshape(shape)
    return mx.array(values).astype(getattr(mx, dtype))
