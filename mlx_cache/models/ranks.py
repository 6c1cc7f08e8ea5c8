"""Ranks that speak through MLX's collectives, and their joint view of a model."""

import json
from collections.abc import Iterable
from dataclasses import astuple, replace
from typing import Any

import mlx.core as mx
import numpy as np
import xxhash
from mlx_lm.generate import generation_stream

from mlx_cache.errors import CacheError, first_line
from mlx_cache.models.probe import SplitLimit
from mlx_cache.models.tracked import Snapshot
from mlx_cache.reuse.ranks import Ranks
from mlx_cache.store.behaviour import Behaviour

_FRAME_NBYTES = 1024  # nearly every message fits, and so takes one collective
_LENGTH_NBYTES = 8


class RankLostError(CacheError):
    """The ranks are out of step for good. No collective may follow, since it could hang."""


class MLXRanks(Ranks):
    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def gather(self, value: Any) -> list[Any]:
        text = json.dumps(value, separators=(",", ":")).encode()
        message = (_LENGTH_NBYTES + len(text)).to_bytes(_LENGTH_NBYTES) + text
        try:
            # A decode step that was started ahead has collectives of its own, which must go first.
            mx.synchronize(generation_stream)
            mx.synchronize()
            frames = self._exchange(message, _FRAME_NBYTES)
            lengths = [int.from_bytes(frame[:_LENGTH_NBYTES]) for frame in frames]
            if max(lengths) > _FRAME_NBYTES:
                frames = self._exchange(message, max(lengths))
        except RuntimeError as error:
            raise RankLostError(f"another rank has gone: {first_line(error)}") from error
        return [json.loads(f[_LENGTH_NBYTES:end]) for f, end in zip(frames, lengths, strict=True)]

    def of_first(self, array: mx.array) -> mx.array:
        """Return rank 0's array, lazily. Every rank must give one of that shape."""
        return mx.distributed.all_sum(array if self.rank == 0 else array * 0, group=self.group)

    def _exchange(self, message: bytes, nbytes: int) -> list[bytes]:
        frame = mx.array(np.frombuffer(message[:nbytes].ljust(nbytes), np.uint8))
        frames = mx.distributed.all_gather(frame[None], group=self.group)
        mx.eval(frames)
        return [row.tobytes() for row in np.asarray(frames)]


def launched_ranks() -> Ranks:
    """Return the processes that ``mlx.launch`` has started, or just this one."""
    group = mx.distributed.init()
    return MLXRanks(group) if group.size() > 1 else Ranks()


def joint_snapshot(ranks: Ranks, own: Snapshot, library: str, options: str) -> Snapshot:
    """Join the ranks' snapshots, since a rank's state depends on every rank's weights. What limits
    one rank limits each of them."""
    layout = own.layout
    cuts_to_capture = layout.needs_checkpoint and not layout.window and layout.segmented is None
    facts = [own.digest, layout.refusal, own.unidentified, layout.split_limit, layout.has_adapter]
    behaviour = astuple(own.behaviour) if own.behaviour else None
    own_setup = [[library, options], own.earlier_digests, behaviour, cuts_to_capture]
    gathered = ranks.gather([*own_setup, *facts])
    setups, earlier, behaviours, cuts, digests, refusals, unidentified, limits, adapters = zip(
        *gathered, strict=True
    )
    refusal = _first(refusals)
    if any(setup != setups[0] for setup in setups):
        refusal = "the ranks have different options, or different versions of mlx-lm"
    layout = replace(layout, refusal=refusal, has_adapter=any(adapters))
    if limit := min(filter(None, limits), default=None):
        layout = replace(layout, split_limit=SplitLimit(*limit), window=0, window_rows=None)
    if limit or any(cuts):
        layout = replace(layout, segmented=None)

    def joined(each: Iterable[str]) -> str:
        return xxhash.xxh3_128_hexdigest(repr([ranks.rank, tuple(each)]).encode())

    return replace(
        own,
        digest=joined(digests),
        layout=layout,
        earlier_digests=(joined(each[0] for each in earlier),) if all(earlier) else (),
        unidentified=_first(unidentified),
        behaviour=Behaviour.joined([Behaviour(*b) for b in behaviours])
        if all(behaviours)
        else None,
    )


def _first(causes: tuple[str | None, ...]) -> str | None:
    return next((f"on rank {rank}, {why}" for rank, why in enumerate(causes) if why), None)
