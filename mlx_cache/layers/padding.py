"""Whether a model keeps a batch's padding out of its state. Several of mlx-lm's do not."""

import re
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.layers import state

_TOKENS, _PADDING = [11, 12, 13], 13
_PICKS_BLOCKS = re.compile(r".*(index|sparse).*block_size")
_TOLERANCE = 0.03  # above rounding in bfloat16


def padding_leaks(model: Any) -> bool:
    """Run a short prompt alone and padded, and compare the first recurrent layer of each shape.

    Attention masks its padding, and deeper layers only add rounding, so neither is evaluated.
    """
    # Attention that picks whole blocks of cache slots finds them shifted by the padding. That
    # shows only past its budget, which is too long for a trial.
    if any(_PICKS_BLOCKS.fullmatch(field) for module in model.modules() for field in vars(module)):
        return True
    alone, batch = make_prompt_cache(model), make_prompt_cache(model)
    recurrent = [
        leaf for leaf in state.leaves(alone) if leaf.handler.num_tokens(leaf.layer) is None
    ]
    if not recurrent or not all(hasattr(leaf.layer, "merge") for leaf in state.leaves(batch)):
        return False
    model(mx.array([_TOKENS]), cache=alone)
    batch = [layer.merge([layer, layer]) for layer in batch]
    for layer in batch:
        layer.prepare(lengths=[len(_TOKENS), len(_TOKENS) + _PADDING], right_padding=[_PADDING, 0])
    model(mx.array([_TOKENS + [0] * _PADDING] * 2), cache=batch)
    for layer in batch:
        layer.finalize()
    padded = state.capture_checkpoint([layer.extract(0) for layer in batch]).arrays

    firsts = {}
    for name, layer, handler in reversed(recurrent):
        arrays = handler.capture(layer).arrays
        firsts[tuple(array.shape for array in arrays.values())] = name, arrays
    return not all(
        is_close(padded[f"{name}.{field}"], array, _TOLERANCE)
        for name, arrays in firsts.values()
        for field, array in arrays.items()
    )


def is_close(
    found: mx.array, expected: mx.array, tolerance: float, axis: int | None = None
) -> bool:
    """Whether the difference's norm is within that fraction of the expected array's."""
    if found.shape != expected.shape:
        return False
    found, expected = found.astype(mx.float32), expected.astype(mx.float32)
    error, size = (mx.square(array).sum(axis) for array in (found - expected, expected))
    return bool(mx.all(error <= tolerance**2 * size))
