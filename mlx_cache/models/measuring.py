"""Finding a model's ``Footprint``: its state from its shapes, and its scratch on the device."""

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import mlx.core as mx
import numpy as np

from mlx_cache.layers.handler import CacheType
from mlx_cache.models.attention_trial import AttentionTrial, attention_trial, isolated_attention
from mlx_cache.models.batching.shared_modules import arrays_in
from mlx_cache.models.footprint import MIN_SEGMENT_TOKENS, SEGMENTS_IN_FLIGHT, Footprint
from mlx_cache.models.options import Options
from mlx_cache.models.probe import Layout
from mlx_cache.reuse.manager import physical_nbytes
from mlx_cache.reuse.passes import UNBOUNDED
from mlx_cache.store.backends.tensors import total_nbytes

if TYPE_CHECKING:
    from mlx_cache.models.runner import MLXRunner

logger = logging.getLogger("mlx_cache")

OnPass = Callable[[int, int, float], None]  # is told a pass's width, its end and its seconds

TRIAL_S = 0.2  # no wider pass follows one that has taken longer
_WIDTHS = (1, 8, 32, 128, 512)  # the first pass only loads kernels
_CONTEXTS = (1024, 4096)
_NARROW, _WIDE = 2, 34  # queries; latent attention has another way for one
_MAX_RESERVE_NBYTES = 3 << 30
_MAX_SEGMENTS_NBYTES = 512 << 20
_SEGMENTS_DIVISOR = 12
_FLOAT32_NBYTES = 4
_LOGITS_COPIES = 3  # the logits, the log-probabilities and what the sampler makes of them
_STATE_COPIES = 3  # recurrent state is live, being computed, and kept to undo a step or to store it
# Only for a model that has not been measured.
_SCORE_COPIES = 3  # the scores, the masked scores and their softmax
_LIVE_ACTIVATIONS = 6  # of the widest layer's size in float32, which a pass holds at one time


class DeviceMemory(NamedTuple):
    nbytes: int
    working_set_nbytes: int | None  # what Metal recommends

    @classmethod
    def here(cls) -> Self:
        recommended = mx.device_info().get("max_recommended_working_set_size")
        return cls(physical_nbytes(), None if recommended is None else int(recommended))

    @property
    def default_total_nbytes(self) -> int:
        """The working set less a reserve, or without Metal most of the memory."""
        if (nbytes := self.working_set_nbytes) is None:
            return self.nbytes * 3 // 4
        return nbytes - min(nbytes // 16, _MAX_RESERVE_NBYTES)


def default_total_nbytes() -> int:
    return DeviceMemory.here().default_total_nbytes


def estimate(layouts: Sequence[Layout], options: Options, room_nbytes: int) -> Footprint:
    """Predict the bytes from the shapes of the model and any draft model, as if attention had no
    fused kernel. For a step that needs segments, this holds only ``after_trial``."""
    checkpoint_nbytes = sum(layout.checkpoint_nbytes for layout in layouts)
    has_only_windows = all(layout.window or not layout.needs_checkpoint for layout in layouts)
    logits_nbytes = _FLOAT32_NBYTES * (layouts[0].vocab_size or 0)
    state_copies = 2 if has_only_windows else _STATE_COPIES  # a ring's rows are copied out
    head_nbytes = 0 if options.token_head is None else options.token_head.nbytes_per_token
    activations = max(layout.widths.activations for layout in layouts)
    footprint = Footprint(
        sum(_row_sizes(layouts)) + head_nbytes,
        state_copies * checkpoint_nbytes + _LOGITS_COPIES * logits_nbytes,
        width_nbytes=_LIVE_ACTIVATIONS * _FLOAT32_NBYTES * activations + _window_nbytes(layouts),
        score_nbytes=_SCORE_COPIES * max(e.widths.num_heads * _itemsize(e) for e in layouts),
        key_nbytes=max(each.widths.expanded * _itemsize(each) for each in layouts),
        segments_nbytes=min(_MAX_SEGMENTS_NBYTES, max(0, room_nbytes) // _SEGMENTS_DIVISOR),
        growth_nbytes=max(_row_sizes(layouts), default=0),
        logits_nbytes=logits_nbytes,
        checkpoint_nbytes=checkpoint_nbytes,
    )
    if (bits := options.kv_bits) is None:
        return footprint
    quantized = (_quantized_nbytes(layout, bits, options.kv_group_size) for layout in layouts)
    delay = 0 if options.rounds_kv_start else options.prefill_step_size  # until a step has ended
    return replace(
        footprint,
        plain_tokens=options.kv_start + delay,
        quantized_token_nbytes=sum(quantized) + head_nbytes,
    )


def can_quantize(layouts: Sequence[Layout]) -> bool:
    """Tell whether ``kv_bits`` would shrink the rows. mlx-lm cannot read latent ones quantized."""
    is_latent = any(layout.widths.expanded for layout in layouts)
    quantized_nbytes = sum(_quantized_nbytes(layout, 8, 64) for layout in layouts)
    return not is_latent and quantized_nbytes < sum(_row_sizes(layouts))


def after_trial(runner: "MLXRunner", footprint: Footprint) -> Footprint:
    """Add what attention's least segment takes, or lift the bound if it cannot have any."""
    return with_segments(footprint, runner.layouts, attention_trial(runner))


def with_segments(
    footprint: Footprint, layouts: Sequence[Layout], trial: AttentionTrial
) -> Footprint:
    if not trial.allows_segments:
        return replace(footprint, segments_nbytes=UNBOUNDED)
    # What is divided among the key heads, and what is not.
    divided, whole = MIN_SEGMENT_TOKENS * footprint.score_nbytes, 0
    if footprint.quantized_token_nbytes:  # a head's keys and values are dequantized
        divided += 2 * footprint.growth_nbytes
    if trial.expands_by_head:
        divided += footprint.key_nbytes
    else:
        whole += footprint.key_nbytes
    num_key_heads = min(map(_num_key_heads, layouts))
    least = SEGMENTS_IN_FLIGHT * divided // num_key_heads + whole
    return replace(footprint, segment_key_nbytes=least)


def measure(
    runner: "MLXRunner", max_tokens: int, room_nbytes: int, on_pass: OnPass, *, limits: bool = True
) -> Footprint:
    """Run a few short passes of the model, and its attention alone in two longer contexts.
    ``limits`` says that later steps will run under a limit on MLX's memory."""
    footprint = estimate(runner.layouts, runner.options, room_nbytes)
    try:
        footprint = _with_steps(runner, footprint, max_tokens, room_nbytes, on_pass)
        is_tight = 4 * footprint.scratch(MIN_SEGMENT_TOKENS, 0) > room_nbytes
        if limits and any(runner.ranks.gather(is_tight)):
            with allocating_ahead(0):  # which is too slow to be timed
                footprint = _with_steps(runner, footprint, max_tokens, room_nbytes, lambda *_: None)
        footprint = _with_attention(runner, footprint, max_tokens, room_nbytes)
    except Exception as error:  # a request will meet it too, and report it to its client
        if runner.ranks.size > 1:
            raise
        logger.warning("could not measure the model's prefill: %s", error)
    mx.clear_cache()
    return after_trial(runner, footprint)


def measure_beside_others(
    runner: "MLXRunner", max_tokens: int, room_nbytes: int, on_pass: OnPass
) -> Footprint:
    """Measure in a process whose other threads may use MLX, and so spoil its count of the peak.
    Unless two measurements agree, the footprint is estimated."""
    first, second = (
        measure(runner, max_tokens, room_nbytes, on_pass, limits=False) for _ in range(2)
    )
    sizes = [each.scratch(_WIDTHS[-2], _CONTEXTS[0]) for each in (first, second)]
    if math.isclose(*sizes, rel_tol=0.1):
        return second
    return after_trial(runner, estimate(runner.layouts, runner.options, room_nbytes))


def cache_nbytes(cache: Any, *, is_evaluated: bool = True) -> int:
    """Count a cache's bytes. Only evaluated slices tell how much they keep alive."""
    arrays = arrays_in([layer.state for layer in cache])
    if not is_evaluated:
        return sum(array.nbytes for array in arrays)
    mx.eval(arrays)
    return mx.get_array_buffer_size(arrays)


def scratch_of(work: Callable[[], object]) -> int:
    """Return how many more bytes MLX held during the work than it holds before or after it."""
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    work()
    mx.synchronize()
    return max(0, mx.get_peak_memory() - max(before, mx.get_active_memory()))


@contextlib.contextmanager
def allocating_ahead(nbytes: int) -> Iterator[None]:
    """Make MLX wait for the device, once it holds that many more bytes than it does now."""
    limit = mx.set_memory_limit(mx.get_active_memory() + nbytes)
    try:
        yield
    finally:
        mx.set_memory_limit(limit)


class _Pass(NamedTuple):
    width: int
    scratch_nbytes: int


def _with_steps(
    runner: "MLXRunner", footprint: Footprint, max_tokens: int, room_nbytes: int, on_pass: OnPass
) -> Footprint:
    """Measure what a step takes at the start of a prompt."""
    passes, token_nbytes = [_Pass(0, 0)], footprint.token_nbytes
    for width in (each for each in _WIDTHS if each <= max_tokens):
        cache, started = runner.new_cache(), time.perf_counter()
        tokens = np.arange(width) % (runner.vocab_size or 1)
        passes.append(_Pass(width, scratch_of(functools.partial(runner.feed, cache, tokens))))
        seconds, held_nbytes = time.perf_counter() - started, cache_nbytes(cache)
        on_pass(width, width, seconds)
        if any(layout.rows is None for layout in runner.layouts):  # it has no handler
            token_nbytes = max(footprint.token_nbytes, held_nbytes // width)
        is_large = 16 * (passes[-1].scratch_nbytes + held_nbytes) > room_nbytes
        if any(runner.ranks.gather(width > 1 and (seconds > TRIAL_S or is_large))):
            break
    *_, (narrower, wider) = itertools.pairwise(passes)
    slope = max(0, wider.scratch_nbytes - narrower.scratch_nbytes) // (wider.width - narrower.width)
    return replace(
        footprint,
        token_nbytes=token_nbytes,
        step_nbytes=max(each.scratch_nbytes - slope * each.width for each in passes),
        width_nbytes=slope + _window_nbytes(runner.layouts),
    )


def _with_attention(
    runner: "MLXRunner", footprint: Footprint, max_tokens: int, room_nbytes: int
) -> Footprint:
    """Measure how attention's scratch grows with its queries, and with its keys. In a whole pass,
    the scratch of the MLPs would hide both."""
    paths = attention_trial(runner).paths
    fitting = footprint.longest(room_nbytes // 2 + footprint.state_nbytes, _WIDE)
    long = min(_CONTEXTS[1], max_tokens - _WIDE, fitting)
    short = long * _CONTEXTS[0] // _CONTEXTS[1]
    if not paths or short < _WIDE:
        return footprint

    def scratch(width: int, length: int) -> int:
        found = [0]
        for is_quantized in {False, runner.options.kv_bits is not None}:
            cache = runner.cache_of_zeros(length - width, quantized=is_quantized)
            outputs = isolated_attention(runner, paths, cache, width)
            found += [scratch_of(functools.partial(mx.eval, each)) for each in outputs]
        return max(found)

    near, far, wide = scratch(_NARROW, short), scratch(_NARROW, long), scratch(_WIDE, long)
    return replace(
        footprint,
        score_nbytes=max(0, math.ceil((wide - far) / ((_WIDE - _NARROW) * long))),
        key_nbytes=max(0, math.ceil((far - near) / (long - short))),
    )


def _row_sizes(layouts: Sequence[Layout]) -> list[int]:
    """List one token's bytes in each array of rows."""
    return [spec.nbytes for layout in layouts for spec in (layout.rows or {}).values()]


def _itemsize(layout: Layout) -> int:
    """Return the size of attention's numbers. Recurrent state may have wider ones."""
    specs = layout.rows or layout.checkpoint
    return max((spec.itemsize for spec in specs.values()), default=_FLOAT32_NBYTES)


def _num_key_heads(layout: Layout) -> int:
    """Return into how many parts attention's heads can be divided."""
    if layout.widths.expanded:
        return layout.widths.num_heads
    return min((spec.shape[1] for spec in (layout.rows or {}).values()), default=1)


def _window_nbytes(layouts: Sequence[Layout]) -> int:
    """Return the bytes of one token's window rows, which stay in the ring and are captured too."""
    return sum(2 * total_nbytes(layout.window_rows or {}) for layout in layouts)


def _quantized_nbytes(layout: Layout, bits: int, group_size: int) -> int:
    """Return one token's bytes once its plain layers are quantized. Each group gets a scale and a
    bias."""
    configs = layout.config.layer_configs
    plain = {str(each.layer_idx) for each in configs if each.cache_type is CacheType.KVCACHE}
    return sum(
        spec.nbytes * bits // (8 * spec.itemsize) + 2 * spec.nbytes // group_size
        if name.rpartition(".")[0] in plain
        else spec.nbytes
        for name, spec in (layout.rows or {}).items()
    )
