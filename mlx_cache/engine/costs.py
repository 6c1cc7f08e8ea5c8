"""What a loaded model's steps cost, in seconds and in bytes."""

import io
import itertools
import logging
import math
import time
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.engine.drafts.lookup import LookupDrafter
from mlx_cache.engine.footprint import Footprint
from mlx_cache.engine.policy import MIN_STEP_TOKENS
from mlx_cache.models.runner import MLXRunner, arrays_in
from mlx_cache.store.backends.tensors import total_nbytes

logger = logging.getLogger("mlx_cache")

_TRIAL_TOKENS = (1, 8, 32, 128, 512)  # the first pass only loads kernels
_TRIAL_S = 0.2
_TYPICAL_TOKENS = 128  # a shorter prefill takes much longer for each token
_AIM = 0.8  # of the allowed time, which leaves some for noise and for a decode step
_SCORE_COPIES = 3  # unfused attention holds the scores, the masked scores and their softmax
_FLOAT32_NBYTES = 4
_LIVE_ACTIVATIONS = 6  # of the widest layer's size, which a pass holds at one time
_DEFAULT_HEADS = 64
_HEAD_FIELDS = ("n_heads", "num_heads", "num_attention_heads", "n_head")
CHECKPOINTS_HELD = 2  # by a reply at any time
_STATE_COPIES = 3 + CHECKPOINTS_HELD  # recurrent state is also live, in flight, and kept to undo
_CHECKPOINTS_A_STEP = 8


class _Timing(NamedTuple):
    width: int
    end: int
    token_s: float

    def most_token_s(self, width: int, end: int) -> float:
        """A token costs more the longer its context, and in a window layer the wider its step, but
        never more than in proportion. So one step bounds the cost of every other."""
        return self.token_s * max(1, end / self.end, width / self.width)


class Pace:
    """How fast the model prefills."""

    def __init__(self) -> None:
        self._latest: dict[int, _Timing] = {}  # by the bit length of its end
        self._fastest_s = math.inf  # a token, in any step
        self._widest = 0

    def saved_s(self, num_tokens: int) -> float:
        """Estimate what prefilling these tokens would take at the fastest rate seen. Until a wide
        step has been timed, claim only what the widest took: its fixed cost hides the rate."""
        counted = num_tokens if self._widest >= _TYPICAL_TOKENS else min(num_tokens, self._widest)
        return counted and counted * self._fastest_s

    def observe(self, width: int, end: int, seconds: float) -> None:
        if width > 1:  # the trial's pass of one token also loads kernels
            self._fastest_s = min(self._fastest_s, seconds / width)
            self._widest = max(self._widest, width)
        is_typical = width >= _TYPICAL_TOKENS or (seconds > _TRIAL_S and width > 1)
        known = self._latest.get(end.bit_length())
        # A narrow step's fixed cost hides the rate, so it counts only if it is a better one.
        is_better = known is None or seconds / width < known.most_token_s(width, end)
        if is_typical or (width >= MIN_STEP_TOKENS and is_better):
            self._latest[end.bit_length()] = _Timing(width, end, seconds / width)

    def tokens_per_s(self, position: int, step_s: float) -> int:
        """Predict the speed of a step from that position, which may take at most that long."""
        width = 0.0
        for _ in range(3):  # a wider step reaches a longer context, where it is slower
            found = _AIM * step_s / self._most_token_s(int(width), position + int(width) + 1)
            width = (width * found) ** 0.5 or found
        return max(1, int(min(width, found) / step_s))

    def _most_token_s(self, width: int, end: int) -> float:
        own = self._latest.get(end.bit_length())
        timings = [own] if own else self._latest.values()
        return min((each.most_token_s(width, end) for each in timings), default=_TRIAL_S)


class _Pass(NamedTuple):
    width: int
    scratch_nbytes: int
    cache_nbytes: int


def measure(runner: MLXRunner, max_tokens: int, room_nbytes: int) -> tuple[Footprint, Pace]:
    """Run a few short passes. After a restart every request may be a hit, and time nothing."""
    pace, passes = Pace(), [_Pass(0, 0, 0)]
    try:
        for width in (each for each in _TRIAL_TOKENS if each <= max_tokens):
            cache, started = runner.new_cache(), time.perf_counter()
            mx.reset_peak_memory()
            runner.feed(cache, np.arange(width) % (runner.vocab_size or 1))
            seconds, scratch = time.perf_counter() - started, mx.get_peak_memory()
            passes.append(_Pass(width, scratch - mx.get_active_memory(), cache_nbytes(cache)))
            pace.observe(width, width, seconds)
            is_last = (seconds > _TRIAL_S and width > 1) or 16 * sum(passes[-1][1:]) > room_nbytes
            if any(runner.ranks.gather(is_last)):
                break
        is_fused = _has_fused_attention(runner)
    except Exception as error:  # a request will meet it too, and report it to its client
        if runner.ranks.size > 1:
            raise
        logger.warning("could not measure the model's prefill: %s", error)
        is_fused = False
    return _footprint(runner, passes, is_fused), pace


def measure_beside_others(
    runner: MLXRunner, max_tokens: int, room_nbytes: int
) -> tuple[Footprint, Pace]:
    """Measure in a process whose other threads may use MLX, and so spoil its count of the peak.
    Unless two measurements agree, the footprint is estimated."""
    (first, _), (second, pace) = (measure(runner, max_tokens, room_nbytes) for _ in range(2))
    sizes = [each.scratch(_TYPICAL_TOKENS, 0) for each in (first, second)]
    return second if math.isclose(*sizes, rel_tol=0.1) else estimate(runner), pace


def estimate(runner: MLXRunner) -> Footprint:
    """Predict the bytes from the model's shapes alone, without running it."""
    weights = (module.get("weight") for module in runner.target.model.modules())
    outputs = (each.shape[-2] for each in weights if each is not None and each.ndim > 1)
    widest = max((size for size in outputs if size < (runner.vocab_size or 0)), default=0)
    passes = [_Pass(0, 0, 0), _Pass(1, _LIVE_ACTIVATIONS * _FLOAT32_NBYTES * widest, 0)]
    return _footprint(runner, passes, _has_fused_attention(runner))


def cache_nbytes(cache: Any, *, is_evaluated: bool = True) -> int:
    """Count a cache's bytes. Only evaluated slices tell how much they keep alive."""
    arrays = arrays_in([layer.state for layer in cache])
    if not is_evaluated:
        return sum(array.nbytes for array in arrays)
    mx.eval(arrays)
    return mx.get_array_buffer_size(arrays)


def _footprint(runner: MLXRunner, passes: list[_Pass], is_fused: bool) -> Footprint:
    scores = 1 if is_fused else _SCORE_COPIES * _num_heads(runner.target.model)  # or just a mask
    layouts = [each.layout for each in (runner.target, runner.draft) if each]
    specs = [spec for layout in layouts for spec in (layout.rows or {}).values()]
    token_nbytes, last = sum(spec.nbytes for spec in specs), passes[-1]
    if any(layout.rows is None for layout in layouts):  # a cache class that has no handler
        token_nbytes = max(token_nbytes, last.cache_nbytes // max(1, last.width))
    slopes = [
        (b.scratch_nbytes - a.scratch_nbytes) // (b.width - a.width)
        for a, b in itertools.pairwise(passes)
    ]
    width_nbytes = max([0, *slopes[-1:]])
    step_nbytes = max(each.scratch_nbytes - width_nbytes * each.width for each in passes)
    checkpoint_nbytes = sum(layout.checkpoint_nbytes for layout in layouts)
    if runner.window:  # a step's rows stay in the ring, and are captured too
        width_nbytes += 2 * total_nbytes(runner.window_specs or {})
        state_nbytes = 2 * checkpoint_nbytes
    else:
        step_nbytes += _CHECKPOINTS_A_STEP * checkpoint_nbytes
        state_nbytes = _STATE_COPIES * checkpoint_nbytes
    logits_nbytes = _SCORE_COPIES * _FLOAT32_NBYTES * (runner.vocab_size or 0)
    if runner.options.drafts:
        token_nbytes += LookupDrafter.nbytes_for(1) - LookupDrafter.nbytes_for(0)
        state_nbytes += LookupDrafter.nbytes_for(0)
    if (head := runner.options.token_head) is not None:
        token_nbytes += head.nbytes_per_token
    options, quantized = runner.options, {}
    if options.kv_bits is not None:
        group = options.kv_group_size  # each has a scale and a bias
        quantized["plain_tokens"] = options.quantized_kv_start + options.prefill_step_size
        quantized["quantized_token_nbytes"] = sum(
            s.nbytes * options.kv_bits // (8 * s.itemsize) + 2 * s.nbytes // group for s in specs
        )
    return Footprint(
        token_nbytes,
        state_nbytes + logits_nbytes,
        step_nbytes,
        width_nbytes,
        scores * _FLOAT32_NBYTES,
        sum(sorted(spec.nbytes for spec in specs)[-4:]),  # two layers' keys and values at a time
        _FLOAT32_NBYTES * (runner.vocab_size or 0),
        **quantized,
    )


def _num_heads(model: Any) -> int:
    attentions = (each for each in model.modules() if "Att" in type(each).__name__)
    counts = (vars(module).get(name) for module in attentions for name in _HEAD_FIELDS)
    return max((each for each in counts if isinstance(each, int)), default=_DEFAULT_HEADS)


def _has_fused_attention(runner: MLXRunner) -> bool:
    """Tell whether no layer makes the whole matrix of scores. The pass is not evaluated."""
    if mx.default_device() == mx.Device(mx.cpu):
        return False
    model, layout, graph = runner.target.model, runner.target.layout, io.StringIO()
    mx.export_to_dot(graph, model(mx.zeros((1, 32), mx.int32), cache=make_prompt_cache(model)))
    num_layers = sum(name.endswith("keys") for name in {**(layout.rows or {}), **layout.checkpoint})
    is_plain = runner.options.kv_bits is None and layout.rows is not None
    return is_plain and graph.getvalue().count('"ScaledDotProductAttention"') >= num_layers
