"""The left-padded prompt followed by the response, and the part of it that a step must run."""

from dataclasses import dataclass

import mlx.core as mx


@dataclass(frozen=True)
class Canvas:
    """Where each token is, and what it may attend to."""

    positions: mx.array  # (B, L), from 0 at a sequence's first token; padding is at 0 too
    real: mx.array | None  # (B, L), false at padding; None when there is none
    causal_block: int | None  # the block length of a block-causal model

    def mask(self, query_positions: mx.array) -> mx.array | None:
        real = None if self.real is None else self.real[:, None, None]
        if self.causal_block is None:
            return real
        key_blocks = self.positions[:, None, None] // self.causal_block
        seen = key_blocks <= query_positions[:, None, :, None] // self.causal_block
        return seen if real is None else seen & real

    def seen_from(self, start: int, end: int) -> "Canvas":
        """Return the canvas up to ``end``, for queries from ``start`` on. One block needs no
        mask."""
        block = self.causal_block
        if block and self.real is None and start // block == (end - 1) // block:
            block = None
        real = None if self.real is None else self.real[:, :end]
        return Canvas(self.positions[:, :end], real, block)


class Window:
    """The columns ``[start, end)`` of the canvas that are run at each step.

    On a block-causal model these are the blocks whose logits are wanted. Later blocks cannot reach
    them, and earlier ones keep their keys and values for as long as their tokens stay the same.
    """

    def __init__(self, padding: list[int], length: int, causal_block: int | None) -> None:
        self._padding, self._length, self._block = padding, length, causal_block
        self._finished: list[list[int]] = [[] for _ in padding]  # tokens before the wanted blocks
        self.start = self.end = 0

    def move(self, tokens: list[list[int]], wanted: list[list[int]] | None) -> int | None:
        """Cover each sequence's ``wanted`` columns, or all, given the whole canvas's ``tokens``.

        Returns how many leading columns still have exact keys and values, or None if the window
        and all that precedes it are as they were.
        """
        starts, end = [0] * len(tokens), self._length
        if self._block and wanted:
            block, pairs = self._block, list(zip(wanted, self._padding, strict=True))
            starts = [min(columns) - (min(columns) - pad) % block for columns, pad in pairs]
            lasts = [max(columns) - (max(columns) - pad) % block for columns, pad in pairs]
            end = min(end, max(lasts) + block)
        intact = all(
            new[: len(old)] == old for new, old in zip(tokens, self._finished, strict=True)
        )
        if intact and (min(starts), end) == (self.start, self.end):
            return None
        num_kept = min(self.start, *starts) if intact else 0
        self.start, self.end = min(starts), end
        self._finished = [row[:start] for row, start in zip(tokens, starts, strict=True)]
        return num_kept
