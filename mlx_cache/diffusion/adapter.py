"""How a masked-diffusion model splits into the parts that the feature cache runs or skips.

``B`` is the batch, ``N`` any number of rows, ``W`` the model's width, ``H`` heads and ``D`` their
width. Every part but ``attend`` treats each row alone, and none may change the model.
"""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import mlx.core as mx


class LayerAdapter(Protocol):
    """One transformer layer, pre-norm or post-norm, which must equal::

    h = add_attention(x, attend(*project(x, positions), mask))
    return add_mlp(h, mlp(h))
    """

    def project(self, x: mx.array, positions: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        """Project rows ``(B, N, W)`` at ``(B, N)`` to queries, keys, values ``(B, H, N, D)``."""

    def values(self, x: mx.array) -> mx.array:
        """Return the values of ``project``, without the cost of the queries and keys."""

    def attend(
        self, queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | None
    ) -> mx.array:
        """Return projected attention ``(B, N, W)``. ``mask`` is true where it is allowed."""

    def add_attention(self, x: mx.array, attention: mx.array) -> mx.array:
        """Apply the first residual connection."""

    def mlp(self, h: mx.array) -> mx.array:
        """Return the feed-forward output, ``(B, N, W)``."""

    def add_mlp(self, h: mx.array, mlp: mx.array) -> mx.array:
        """Apply the second residual connection."""


@runtime_checkable
class ModelAdapter(Protocol):
    """A whole model. Pass one wherever a model is asked for.

    One whose output at a position predicts the next token also sets ``shifts_logits = True``.
    """

    mask_id: int
    vocab_size: int
    block_causal: bool  # whether a token sees only its own block and earlier ones, or everything

    @property
    def layers(self) -> Sequence[LayerAdapter]: ...

    def embed(self, tokens: mx.array, positions: mx.array) -> mx.array:
        """Return the first layer's input ``(B, N, W)``. Positions count from 0 and skip padding."""

    def head(self, hidden: mx.array) -> mx.array:
        """Return logits ``(B, N, vocab_size)`` from the last layer's output."""
