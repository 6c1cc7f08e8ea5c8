"""One prefill step at a long context, with its memory held to the server's prediction."""

import copy
import functools

import numpy as np

from mlx_cache.cli.doctor.finding import Finding, Result
from mlx_cache.engine.memory import MemoryBound
from mlx_cache.models import measuring
from mlx_cache.models.runner import MLXRunner
from mlx_cache.sizes import format_size

_LONG_FACTOR = 64  # the context, in multiples of the test prompt
_MARGIN = 1.25  # the bound keeps a reserve for this, and narrows the steps that follow


def check_memory(runner: MLXRunner, prompt: list[int]) -> Finding:
    """Measure a step over the prompt, on a cache of zeros that takes at most half of the room."""
    if any(layout.rows is None for layout in runner.layouts):
        return Finding(Result.SKIPPED, "its cache has no handler")
    room = MemoryBound(measuring.default_total_nbytes(), runner.weights_nbytes).shared_nbytes
    runner, width = copy.copy(runner), len(prompt)
    runner.footprint = measuring.measure(runner, _LONG_FACTOR * width, room, lambda *_: None)
    fitting = runner.footprint.longest(room // 2, width)
    end = min(_LONG_FACTOR * width, *runner.ranks.gather(fitting))
    if end < 2 * width:
        return Finding(Result.SKIPPED, "too little memory is left for a long context")
    cache, predicted = runner.cache_of_zeros(end - width), runner.footprint.scratch(width, end)
    measuring.cache_nbytes(cache)  # which evaluates it
    with measuring.allocating_ahead(predicted):  # as in a server that is full
        measured = measuring.scratch_of(functools.partial(runner.feed, cache, np.array(prompt)))
    note = f"at {end:,} tokens: {format_size(measured)}, predicted {format_size(predicted)}"
    return Finding(Result.PASS if measured <= _MARGIN * predicted else Result.FAIL, note)
