"""Running the probe on an MLX model, and noticing what was written behind MLX's back."""

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import xxhash
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.layers import state
from mlx_cache.models.probe import Layout
from mlx_cache.models.shards import on_its_own
from mlx_cache.store.backends import Backend
from mlx_cache.store.behaviour import PROBE_TOKENS, Behaviour


class Examination(NamedTuple):
    behaviour: Behaviour
    checksum: str  # of the weights that the probe reads only in part, or not at all


def examine(
    model: Any,
    layout: Layout,
    unprobed: list[mx.array],
    backend: Backend,
    known: Behaviour | None,
) -> Examination:
    """Run the probe, and sum the weights that it leaves unread. No collective or logits are run."""
    model = on_its_own(model) if layout.group else model
    cache = make_prompt_cache(model)
    model(mx.array([PROBE_TOKENS]) % (layout.vocab_size or 1), cache=cache)
    rows = {n: a[..., : len(PROBE_TOKENS), :] for n, a in state.capture_rows(cache).items()}
    arrays, sums = rows | state.capture_checkpoint(cache).arrays, list(map(_sums, unprobed))
    mx.eval(arrays, sums)
    checksum = xxhash.xxh3_128_hexdigest(b"".join(np.asarray(each).tobytes() for each in sums))
    return Examination(Behaviour.of(backend, arrays, known), checksum)


def _sums(weight: mx.array) -> mx.array:
    """Sum the bits of each embedding or expert, on the device. They are summed in halves, since
    two changed signs would cancel in the top bit of a whole word."""
    rows = weight if weight.ndim > 1 else weight.reshape(1, -1)
    bits = rows.view(mx.uint16 if weight.itemsize > 1 else mx.uint8)
    return bits.sum(axis=list(range(1, bits.ndim)))
