"""The ``ModelRunner`` for mlx-lm's models."""

import contextlib
import copy
import functools
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import mlx.core as mx
import numpy as np
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlx_cache.layers import LayerState, ModelCacheConfig, state
from mlx_cache.layers.handler import CacheType
from mlx_cache.models import measuring
from mlx_cache.models.attention import Attention
from mlx_cache.models.batching.shared_modules import arrays_in
from mlx_cache.models.footprint import Footprint
from mlx_cache.models.identity.outline import Outline
from mlx_cache.models.options import Options
from mlx_cache.models.ranks import MLXRanks, joint_snapshot
from mlx_cache.models.segments import Hook, Segmenter, hooked
from mlx_cache.models.tracked import Snapshot, TrackedModel
from mlx_cache.reuse.checkpoints import Boundaries
from mlx_cache.reuse.passes import SPARE_TOKENS, UNBOUNDED, Schedule, Span
from mlx_cache.reuse.runner import ModelRunner, Sampled, StateSize
from mlx_cache.store import Checkpoint, Restored, WindowRows
from mlx_cache.store.backends import Arrays
from mlx_cache.store.backends.tensors import Misfit, Specs, total_nbytes, with_rows
from mlx_cache.store.tiers.format import state_dtype
from mlx_cache.tokens import Tokens

_LEAST_STEP_TOKENS = 64  # where nothing fits, the system may still page enough out


class MLXRunner(ModelRunner):
    """Runs one of mlx-lm's models. A draft model's layers follow the target's in each cache."""

    spare_tokens = SPARE_TOKENS
    footprint: Footprint | None = None  # set by an engine, which then also sizes the steps
    _room_nbytes = UNBOUNDED  # with no engine: what was free when the latest step was sized

    def __init__(self, tracked: TrackedModel, options: Options, tokenizer: Any = None) -> None:
        self.tracked, self.options = tracked, options
        self.name, self.tokenizer = tracked.name, tokenizer or tracked.tokenizer
        self.target = tracked.snapshot(options.max_kv_size)
        if (group := self.target.layout.group) and tracked.joins_ranks:
            self.ranks = MLXRanks(group)
            self.target = joint_snapshot(self.ranks, self.target, tracked.library, options.of_state)
        self.draft = None if options.draft_model is None else tracked.draft(options.draft_model)
        if options.kv_bits is not None:
            self._attend_through(Attention())
        if self.target.layout.has_adapter:  # the base's name says nothing of which one it is
            self.name += f"+adapter-{self.target.digest[:6]}"
        self.identity, self.is_claimed = tracked.identity(self.target)
        self.behaviour = self.target.behaviour  # a draft's state changes no answer
        hashed = [m for m in self._models if m.earlier_digests][self.is_claimed :]
        self.earlier_digests = [
            {m.digest: m.earlier_digests[min(idx, len(m.earlier_digests) - 1)] for m in hashed}
            for idx in range(max((len(m.earlier_digests) for m in hashed), default=0))
        ]
        layouts = self.layouts = [snapshot.layout for snapshot in self._models]
        self.needs_checkpoint = any(layout.needs_checkpoint for layout in layouts)
        layout = self.target.layout
        self.keeps_residents = not layout.needs_equal_graphs  # a resident has a size of its own
        if not (self.draft and self.draft.layout.needs_checkpoint):
            self.window, self.window_specs = layout.window, layout.window_rows
        self.vocab_size = min(filter(None, (each.vocab_size for each in layouts)), default=None)
        self.weights_nbytes = sum(snapshot.nbytes for snapshot in self._models)
        self.weights_nbytes += sum(weight.nbytes for weight in arrays_in(options.token_head))
        self.dtype = state_dtype({**(layout.rows or {}), **layout.checkpoint})
        self.token_nbytes = total_nbytes(layout.rows or {})
        self.checkpoint_nbytes = sum(each.checkpoint_nbytes for each in layouts)
        self.captures_inside = (self.needs_checkpoint and not self.window) and all(
            each.segmented or each.window or not each.needs_checkpoint for each in layouts
        )
        limits = (layout.split_limit for layout in layouts if layout.split_limit)
        split_limit, self.split_cause = min(limits, default=(None, ""))
        self.schedule = Schedule(
            options.prefill_step_size,
            split_limit,
            None if options.kv_bits is None else options.kv_start,
            options.rounds_kv_start,
        )

    @property
    def _models(self) -> list[Snapshot]:
        return [self.target, *filter(None, [self.draft])]

    def _attend_through(self, attention: Attention) -> None:
        self.target = replace(self.target, model=attention.adapt(self.target.model))
        self.draft = self.draft and replace(self.draft, model=attention.adapt(self.draft.model))

    @property
    def has_drafter(self) -> bool:
        """Whether a draft model or a multi-token head was given."""
        return self.draft is not None or self.options.token_head is not None

    def prepare_for_padding(self) -> None:
        """Taking checkpoints inside a padded pass has a trial of its own."""
        if self.captures_inside and not self.target.layout.group:
            self.captures_inside = self.tracked.batch_trial(self.target).segments_agree

    def refusal(self, num_tokens: int) -> str | None:
        for snapshot in self._models:
            is_named = self.is_claimed and snapshot is self.target
            if why := snapshot.layout.refusal or (not is_named and snapshot.unidentified):
                self.tracked.warn_once(f"generating without the cache: {why}")
                return why
        is_shared = any(snapshot.layout.group for snapshot in self._models)
        if is_shared and (self.draft or self.ranks.size == 1):
            how = "with a draft model" if self.draft else "on this way in"
            return f"a model that is shared out among several processes is not cached {how}"
        return None

    def batch_refusal(self) -> str | None:
        """Say why a padded batch cannot use the cache, if it cannot."""
        if self.draft and self.needs_checkpoint:
            return "mlx-lm's speculative decoding cannot rewind these layers"
        if self.schedule.split_limit is not None:
            return f"a batch splits the prefill, and this model minds where: {self.split_cause}"
        if refusal := self.refusal(1):
            return refusal
        if not any(self.ranks.gather(self.tracked.batch_trial(self.target).padding_leaks)):
            return None
        return "in mlx-lm, a batch's padding changes this model's state"

    def is_current(self) -> bool:
        if all(snapshot.is_current() for snapshot in self._models):
            return True
        self.tracked.warn_once(
            "nothing is stored of a request during which the model changes, as it does "
            "if a module or hook of your own writes to its fields or its closure"
        )
        return False

    def state_size(self, inputs: Tokens, last_span: Span) -> StateSize:
        """This also raises what mlx-lm would, later on, for a ``kv_bits`` that it cannot apply."""
        token_nbytes, config = self.token_nbytes, self.target.layout.config
        if self.draft:
            token_nbytes += total_nbytes(self.draft.layout.rows or {})
        if self.schedule.quantization_cut(len(inputs)) is not None:
            cache = self.new_cache(quantized=True)[: config.num_layers]
            self.target.model(as_array(inputs[:1])[None], cache=cache)  # never evaluated
            if last_span.quantized_at is not None:
                specs = self.tracked.backend.specs(self.rows(cache))
                token_nbytes = total_nbytes(with_rows(specs, 1))
        window = config.get_max_window_size()  # which a short prompt does not fill
        share = min(1.0, len(inputs) / window) if window else 1.0
        return StateSize(token_nbytes, int(self.checkpoint_nbytes * share))

    def row_specs(self, span: Span) -> Specs | None:
        is_plain = self.draft is None and span.quantized_at is None
        return self.target.layout.rows if is_plain else None

    def conditions(self, span: Span, prompt: Tokens) -> dict[str, Any]:
        options, layout = self.options, self.target.layout
        found: dict[str, Any] = {
            "max_kv_size": options.max_kv_size,
            "quantized_at": span.quantized_at,
            "draft": self.draft and self.draft.digest,
        }
        if options.kv_bits is not None:
            found["kv"] = options.kv_bits, options.kv_group_size, options.quantized_kv_start
        if layout.needs_checkpoint or self.row_specs(span) is None:
            # Plain rows are checked as they are read, so that a misfit is refused by name.
            specs = {**(layout.rows or {}), **layout.checkpoint}
            found["layout"] = [*map(str, layout.config.layer_configs), *specs.items()]
        if span.fixed_splits:
            found["step"] = options.prefill_step_size
            if layout.rows != {}:  # a row may then depend on every other token of its step
                found["prompt"] = hashlib.sha256(prompt[:-1].tobytes()).hexdigest()
        return found

    def boundaries(self, prompt: Tokens) -> Boundaries:
        return self.tracked.chat_markers(self.tokenizer).find(prompt)

    def new_cache(self, *, quantized: bool = False) -> state.Cache:
        size = self.options.max_kv_size
        cache = [layer for each in self._models for layer in make_prompt_cache(each.model, size)]
        if quantized:
            self._quantize(cache, start=0)
        return cache

    def cache_of_zeros(self, num_tokens: int, *, quantized: bool = False) -> state.Cache:
        """Make a lazy cache that costs as much to go on from as a real one of that length."""
        short, cache = (self.new_cache(quantized=quantized) for _ in range(2))
        for snapshot, layers in self.parts(short):
            snapshot.model(mx.array([[0, 1]]), cache=layers)  # never evaluated

        def longer(rows: Mapping[str, mx.array], count: int) -> dict[str, mx.array]:
            return {
                n: mx.zeros((*a.shape[:-2], count, a.shape[-1]), a.dtype) for n, a in rows.items()
            }

        others, rows = state.capture_checkpoint(short), state.capture_windows_at(short, 2).arrays
        held = min(num_tokens, max(each.config.get_max_window_size() for each in self.layouts))
        windows = state.checkpoint_from_rows(cache, longer(rows, held))
        arrays = longer(state.capture_rows(short), num_tokens + SPARE_TOKENS)
        arrays |= {name: mx.zeros_like(each) for name, each in others.arrays.items()}
        state.restore(cache, arrays | windows.arrays, others.meta | windows.meta, num_tokens)
        return cache

    def restore(self, restored: Restored, span: Span) -> state.Cache:
        cached = restored.match.cached_tokens
        cache = self.new_cache(quantized=cached > 0 and span.quantized_at is not None)
        if cached:
            checkpoint = restored.checkpoint or state.checkpoint_from_rows(
                cache, restored.window_rows
            )
            state.restore(cache, {**restored.rows, **checkpoint.arrays}, checkpoint.meta, cached)
        if self.target.layout.needs_equal_graphs:
            mx.eval([layer.state for layer in cache])
        return cache

    def make_room(self, cache: state.Cache, num_tokens: int, final_tokens: int) -> None:
        """Even after a short reply, rows are left for the next turn to fill without a copy."""
        state.make_room(cache, num_tokens, final_tokens + max(self.spare_tokens, KVCache.step))

    def fitting_width(self, position: int, width: int) -> int:
        if self.footprint or width <= _LEAST_STEP_TOKENS:
            return width
        self._room_nbytes = measuring.default_total_nbytes() - mx.get_active_memory()
        footprint = self._footprint_for(width, position + width)
        # Nothing here keeps MLX from allocating ahead of the device, so half is left for that.
        fitting = footprint.widest(self._room_nbytes // 2, position, width)
        return int(min(self.ranks.gather(max(_LEAST_STEP_TOKENS, fitting))))

    def _footprint_for(self, width: int, end: int) -> Footprint:
        """Return the footprint. Attention has its trial only when a step first needs segments."""
        if self.footprint:
            return self.footprint
        found = measuring.estimate(self.layouts, self.options, self._room_nbytes)
        return measuring.after_trial(self, found) if found.needs_segments(width, end) else found

    def feed(
        self, cache: state.Cache, tokens: Tokens, embeddings: Any = None, cuts: Sequence[int] = ()
    ) -> Mapping[int, LayerState]:
        with self._for_step(cache, len(tokens)) as runner:
            if not cuts:
                for snapshot, layers in runner.parts(cache):
                    feed(snapshot.model, layers, tokens, embeddings)
                return {}
            model, states = runner.in_segments(cache, [(cut, 0) for cut in cuts])
            feed(model, cache, tokens, embeddings)
        return {cut: state for (cut, _), state in states.items()}

    @contextlib.contextmanager
    def _for_step(self, cache: state.Cache, width: int) -> Iterator[Self]:
        """Yield a runner for one prefill step, whose attention runs in segments if it is large."""
        is_known = all(layout.rows is not None for layout in self.layouts)
        end = width + max(state.token_counts(cache), default=0) if is_known else 0
        footprint = self._footprint_for(width, end)
        if width == 1 or not footprint.needs_segments(width, end):
            yield self
            return
        runner, attention = copy.copy(self), Attention(footprint.segment_pairs)
        runner._attend_through(attention)
        with attention.following_rows(cache):
            yield runner

    def with_hook(self, hook: Hook) -> Callable[..., mx.array]:
        """Return a stand-in for the model, whose recurrent modules the hook calls. It feeds a draft
        model too."""

        def run(tokens: mx.array, cache: state.Cache, **inputs: Any) -> mx.array:
            logits: list[mx.array] = [
                hooked(each.model, each.layout.segmented or (), hook)(tokens, cache=own, **inputs)
                for each, own in self.parts(cache)
            ]
            return logits[0]

        return run

    def in_segments(
        self, cache: state.Cache, wanted: Collection[tuple[int, int]]
    ) -> tuple[Callable[..., mx.array], Mapping[tuple[int, int], LayerState]]:
        """Make a stand-in for the model in one prefill step. When it has run, the mapping holds
        the recurrent state at each wanted cut, for each wanted row of the batch."""
        segmenter = Segmenter(cache, {cut for cut, _ in wanted}, in_order=self.ranks.size > 1)
        model = self.with_hook(segmenter)
        states: dict[tuple[int, int], LayerState] = {}

        def run(tokens: mx.array, **keywords: Any) -> mx.array:
            logits: mx.array = model(tokens, **keywords)
            for cut, row in wanted:
                arrays = segmenter.states[cut].arrays.items()
                states[cut, row] = LayerState(
                    {n: mx.contiguous(a[row : row + 1]) for n, a in arrays}
                )
            segmenter.states.clear()
            # Together with the step, or the captures would keep each layer's inputs alive.
            mx.async_eval([s.arrays for s in states.values()], [layer.state for layer in cache])
            return logits

        return run, states

    def checkpoint_inside(self, cache: state.Cache, position: int, captured: Any) -> Checkpoint:
        windows = as_checkpoint(state.capture_windows_at(cache, position))
        return Checkpoint({**(captured.arrays if captured else {}), **windows.arrays}, windows.meta)

    def window_rows(self, cache: state.Cache, start: int, end: int) -> WindowRows:
        start, rows = state.capture_window_rows(cache, start, end)
        return WindowRows(start, end, as_checkpoint(LayerState(rows)).arrays)

    def sampled(self) -> Sampled:
        return Sampled.NOTHING if self.is_claimed else Outline(self.target.model).sampled()

    def ends_in_rows(self) -> bool:
        layout = self.target.layout
        last_row, last_other = (
            max(map(_layer_of, names), default=-1)
            for names in (layout.rows or {}, layout.checkpoint)
        )
        return last_row > last_other

    def first_rows(self, tokens: Tokens, span: Span) -> Arrays | None:
        """MLX computes only the layers that are asked for, which could leave a rank waiting."""
        if not self.target.layout.rows or self.ranks.size > 1:
            return None
        first, step = min(map(_layer_of, self.target.layout.rows)), self.options.prefill_step_size
        cache = self.new_cache(quantized=span.quantized_at is not None)
        layers = self.target_layers(cache)
        for start in range(0, len(tokens), step):
            self.target.model(as_array(tokens[start : start + step])[None], cache=layers)
            mx.eval([layer.state for layer in layers[: first + 1]])
        return state.capture_rows(layers[: first + 1])

    def end_step(self, cache: state.Cache) -> None:
        self._quantize(cache, self.options.kv_start)

    def rows(self, cache: state.Cache) -> Arrays:
        return state.capture_rows(cache)

    def checkpoint(self, cache: state.Cache) -> Checkpoint:
        return as_checkpoint(state.capture_checkpoint(cache))

    def remember(self, cache: state.Cache) -> Callable[[], Checkpoint]:
        recall = state.remember(cache)
        return lambda: as_checkpoint(recall())

    def misfit(self, cache: state.Cache, span: Span | None = None) -> Misfit | None:
        """Say how the target's layers of a caller's cache differ from those of that span."""
        layout = self.target.layout
        if span is None or span.quantized_at is None:
            return layout.misfit(cache, self.tracked.backend)
        expected = self.new_cache(quantized=True)[: layout.config.num_layers]
        found, wanted = (ModelCacheConfig.from_cache_list(each) for each in (cache, expected))
        return None if found == wanted else Misfit("it is not quantized as kv_bits says")

    def _quantize(self, cache: state.Cache, start: int) -> None:
        """Windows stay plain. If there is nothing else to quantize, mlx-lm says that it cannot."""
        bits, group_size = self.options.kv_bits, self.options.kv_group_size
        if bits is None or not self.quantizes_beside_windows:
            maybe_quantize_kv_cache(cache, start, group_size, bits)
            return
        for idx, layer in enumerate(cache):
            if type(layer) is KVCache and layer.offset >= start:
                cache[idx] = layer.to_quantized(group_size, bits)

    @functools.cached_property
    def quantizes_beside_windows(self) -> bool:
        """Whether ``kv_bits`` is set for a model with both full attention and windows, which
        mlx-lm refuses."""
        kinds = {each.cache_type for layout in self.layouts for each in layout.config.layer_configs}
        has_both = {CacheType.KVCACHE, CacheType.ROTATING_KVCACHE} <= kinds
        return has_both and self.options.kv_bits is not None

    def target_layers(self, cache: state.Cache) -> state.Cache:
        return self.parts(cache)[0][1]

    def parts(self, cache: state.Cache) -> list[tuple[Snapshot, state.Cache]]:
        """Pair the model, and any draft model, with its own layers of the cache."""
        if self.draft is None:
            return [(self.target, cache)]
        count = self.target.layout.config.num_layers
        return [(self.target, cache[:count]), (self.draft, cache[count:])]


def as_array(tokens: Tokens) -> mx.array:
    return mx.array(tokens.astype(np.int32))


def feed(model: Any, layers: state.Cache, tokens: Tokens, embeddings: Any = None) -> None:
    """Make one prefill step, as mlx-lm does."""
    extra = {} if embeddings is None else {"input_embeddings": embeddings[None]}
    model(as_array(tokens)[None], cache=layers, **extra)
    finish_step(layers)


def finish_step(layers: state.Cache) -> None:
    """Evaluate what a prefill step has added, and give its scratch back."""
    mx.eval([layer.state for layer in layers])
    mx.clear_cache()


def _layer_of(array_name: str) -> int:
    return int(array_name.partition(".")[0])


def as_checkpoint(captured: LayerState) -> Checkpoint:
    """Copy the arrays out, since a slice would keep a whole prefill step or batch alive."""
    arrays = {name: mx.contiguous(array) for name, array in captured.arrays.items()}
    mx.async_eval(arrays)
    return Checkpoint(arrays, captured.meta)
