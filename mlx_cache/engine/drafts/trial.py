"""Whether a model may draft, and what its passes cost on this device. Each is found out once."""

import functools
import io
import itertools
import re
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_cache.engine.drafts.policy import PassCosts
from mlx_cache.errors import first_line
from mlx_cache.layers import state
from mlx_cache.layers.handler import CacheType
from mlx_cache.models import shards
from mlx_cache.models.batching.padding import is_close
from mlx_cache.models.identity.foreign_code import foreign_code
from mlx_cache.models.probe import EMBEDDINGS
from mlx_cache.models.runner import MLXRunner, finish_step
from mlx_cache.models.token_head import HeadState, TokenHead
from mlx_cache.models.tracked import Snapshot, TrackedModel
from mlx_cache.models.verifying import VerifyingPass
from mlx_cache.reuse.passes import UNBOUNDED
from mlx_cache.store.backends.tensors import rounding_of

# The dearest table that has been published for a Mac: a 4B model in 4 bits on an M2 Pro.
CAUTIOUS_COSTS = PassCosts(((2, 1.69), (3, 2.38), (4, 3.09), (8, 5.91), (16, 6.14), (32, 6.6)))
_WIDTHS = (2, 4, 8, 16, 32)
_CONTEXT = 2048  # tokens; at a short one, the passes would hide what attention costs
_NUM_STEPS = 4
_NUM_TIMINGS = 2  # the first may also load kernels
_PROMPT, _KEPT, _REJECTED = np.arange(11, 15), [15, 16, 17], [18, 19]


@dataclass
class DraftVerdict:
    """What is known of one model's drafts. Every rank must call its methods at the same points."""

    refusal: str | None  # why the model does not draft
    max_position: int = UNBOUNDED  # the size of a table of positions, which no pass may leave
    costs: PassCosts = CAUTIOUS_COSTS
    drafting_cost: float = 0.0  # of a draft model's step, in decode steps of the model
    is_tried: bool = False
    is_measured: bool = False
    num_kept_tokens: int = 0  # in all replies

    def try_out(self, runner: MLXRunner) -> None:
        """Check, in six short passes, that a rejected draft leaves no trace."""
        if not (self.is_tried or self.refusal):
            self.refusal = next(filter(None, runner.ranks.gather(_why_trial_fails(runner))), None)
            self.is_tried = True  # only now, since another thread would draft at once

    def measure(self, runner: MLXRunner, room_nbytes: int = 1 << 30) -> None:
        """Time passes of several widths, which takes about as long as 40 decode steps."""
        self.try_out(runner)
        if self.is_measured or self.refusal:
            return
        fitting = room_nbytes // 8 // max(1, runner.token_nbytes)
        length = min(runner.ranks.gather(max(2, min(_CONTEXT, fitting, self.max_position // 2))))
        self.is_measured, cache = True, runner.cache_of_zeros(length)
        finish_step(cache)
        step_s, *drafting_s = (
            _fastest_s(functools.partial(_steps, snapshot.model), layers) / _NUM_STEPS
            for snapshot, layers in runner.parts(cache)
        )
        if (head := runner.options.token_head) is not None:
            drafting_s = [_fastest_s(functools.partial(_head_step, head, runner.target.model), [])]
        passes = (functools.partial(_verify, runner, width) for width in _WIDTHS)
        costs = [max(1.0, _fastest_s(each, cache) / step_s) for each in passes]
        costs = list(itertools.accumulate(costs[::-1], min))[::-1]  # more would only be noise
        self.costs = PassCosts(tuple(zip(_WIDTHS, costs, strict=True)))
        self.drafting_cost = sum(drafting_s) / step_s
        mx.clear_cache()

    def describe(self) -> str:
        if self.refusal:
            return f"off, because {self.refusal}"
        table = ", ".join(f"{width}: {cost:.2f}" for width, cost in self.costs.points)
        return f"exact. A pass costs, in decode steps by its width, {table}"


# For each model and drafter: the state of the weights, and what is known of them.
_verdicts: weakref.WeakKeyDictionary[TrackedModel, dict[Any, tuple[Any, DraftVerdict]]]
_verdicts = weakref.WeakKeyDictionary()


def draft_verdict(runner: MLXRunner) -> DraftVerdict:
    """Return what is known so far. The first call looks only at the model's structure."""
    models, options = list(filter(None, [runner.target, runner.draft])), runner.options
    drafter = runner.draft and runner.draft.digest, id(options.token_head), options.max_kv_size
    weights = [(each.digest, each.behaviour) for each in models]
    known = _verdicts.setdefault(runner.tracked, {})
    known_weights, verdict = known.get(drafter, (None, DraftVerdict(None)))
    if known_weights != weights:
        own = runner.refusal(1) or next(filter(None, map(_why_unfit, models)), None)
        sizes = [size for each in models for size in _position_tables(each.model)]
        # The costs stay, so that a model in training is not timed after each update.
        verdict = replace(
            verdict,
            refusal=next(filter(None, runner.ranks.gather(own)), None),
            max_position=min([UNBOUNDED, *sizes]),
            is_tried=False,
        )
        known[drafter] = weights, verdict
    return verdict


def _position_tables(model: Any) -> Iterator[int]:
    """Yield the sizes of the text's learnt positions, such as GPT-2 has."""
    for name, module in model.named_modules():
        if isinstance(module, EMBEDDINGS) and re.search("wpe|pos", name) and "vis" not in name:
            yield module.weight.shape[0]


def _why_unfit(snapshot: Snapshot) -> str | None:
    layout = snapshot.layout
    if layout.split_limit:
        return f"the model minds where a pass is split: {layout.split_limit.cause}"
    if layout.rows is None:
        return "the model could not be tried"
    if layout.needs_checkpoint and not (layout.window or layout.segmented):
        return "its layers cannot be rolled back"
    if any(each.cache_type is CacheType.CUSTOM for each in layout.config.layer_configs):
        return "it has a cache class of its own"
    if code := foreign_code(getattr(snapshot.model, "vlm", snapshot.model)):
        return f"{code} is not mlx-lm's own code, and would see tokens that are rejected"
    return None


def _why_trial_fails(runner: MLXRunner) -> str | None:
    try:
        expected, _ = _logits_around(runner, [])
        found, has_collectives = _logits_around(runner, _REJECTED)
    except Exception as error:  # from the model's own code
        if runner.ranks.size > 1:
            raise
        return f"the trial failed: {first_line(error)}"
    if has_collectives:
        return "rolling its recurrent layers back would take the other ranks"
    layout = runner.target.layout
    tolerance = rounding_of({**(layout.rows or {}), **layout.checkpoint})
    is_exact = all(is_close(*pair, tolerance) for pair in zip(found, expected, strict=True))
    return None if is_exact else "in a trial, rejected tokens changed the logits"


def _logits_around(runner: MLXRunner, rejected: list[int]) -> tuple[list[mx.array], bool]:
    """Return the logits of a draft's kept tokens and of the step after it, and whether rolling
    back has a collective in it."""
    verified = VerifyingPass(runner, cache := _prefilled(runner), _KEPT + rejected)
    mx.eval(verified.logits, [layer.state for layer in cache])
    verified.rewind(cache, len(_KEPT))
    mx.export_to_dot(graph := io.StringIO(), state.capture_checkpoint(cache).arrays)
    steps = [_step(snapshot.model, layers) for snapshot, layers in runner.parts(cache)]
    has_collectives = any(runner.ranks.gather(shards.has_collectives(graph.getvalue())))
    return [verified.logits[: len(_KEPT)], *steps], has_collectives


def _prefilled(runner: MLXRunner) -> state.Cache:
    runner.feed(cache := runner.new_cache(), _PROMPT)
    return cache


def _step(model: Any, layers: state.Cache) -> mx.array:
    logits: mx.array = model(mx.array([_REJECTED[-1:]]), cache=layers)
    mx.eval(logits)
    return logits


def _steps(model: Any, layers: state.Cache) -> None:
    """Decode as generation does: each step is prepared while the device runs the one before."""
    token = mx.array([_KEPT[:1]])
    for _ in range(_NUM_STEPS):
        mx.async_eval(token := model(token, cache=layers).argmax(axis=-1))
    mx.eval(token)


def _head_step(head: TokenHead, model: Any, _: state.Cache) -> None:
    head_state = HeadState(head, model)
    head_state.extend(head.norm.weight[None], mx.array(_KEPT[:1]))
    mx.eval(head_state.propose(1))


def _verify(runner: MLXRunner, width: int, cache: state.Cache) -> None:
    """Make a pass of which half is kept. Its tokens differ, and so do the experts they go to."""
    verified = VerifyingPass(runner, cache, [*range(width)])
    mx.eval(verified.logits)
    verified.rewind(cache, width // 2)
    mx.eval([layer.state for layer in cache])


def _fastest_s(work: Callable[[state.Cache], object], cache: state.Cache) -> float:
    times = []
    for _ in range(_NUM_TIMINGS):
        started = time.perf_counter()
        work(cache)
        times.append(time.perf_counter() - started)
    return min(times)
