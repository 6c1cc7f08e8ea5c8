"""Where one prompt's states lie in the store, and how they get there and back."""

import functools
import hashlib
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.backends.tensors import Payload, Specs
from mlx_cache.engine.binding import Binding
from mlx_cache.engine.labels import label
from mlx_cache.engine.options import Options
from mlx_cache.engine.planner import REWRITE_TOKENS, Stage, plan_stages
from mlx_cache.engine.reuse import Explanation, Hit, Reuse
from mlx_cache.engine.tokens import Tokens
from mlx_cache.layers import LayerState, state
from mlx_cache.store import Chain, Checkpoint, Commit, Match, Query, Restored
from mlx_cache.tiers.base import Label

logger = logging.getLogger("mlx_cache")

_CONTEXT_TOKENS = 24
_SPARE_TOKENS = 256  # mlx-lm's own step of growth


class Route:
    """Fixed for one request: the models as they are now, the options and the prompt."""

    def __init__(self, binding: Binding, tokens: Tokens, options: Options) -> None:
        self.binding, self.tokens, self.options = binding, tokens, options
        self.store = binding.core.store
        self.target = binding.target.snapshot(options.max_kv_size)
        self.models = [self.target]
        if options.draft_model is not None:
            self.models.append(binding.draft(options.draft_model))
        layouts = [snapshot.layout for snapshot in self.models]
        self.needs_checkpoint = any(layout.needs_checkpoint for layout in layouts)
        self.split_limit = min((x.split_limit for x in layouts if x.split_limit), default=None)
        self.stages = plan_stages(
            len(tokens),
            options.prefill_step_size,
            self.split_limit.num_tokens if self.split_limit else None,
            None if options.kv_bits is None else options.quantized_kv_start,
            0 if options.draft_model is None else options.num_draft_tokens + 1,
        )

    def refusal(self) -> str | None:
        """Why this request must run without the cache, if it must."""
        for snapshot in self.models:
            if snapshot.layout.refusal:
                self.binding.warn_once(f"generating without the cache: {snapshot.layout.refusal}")
                return snapshot.layout.refusal
        if len(self.models) > 1 and self.needs_checkpoint:
            return "speculative decoding rewinds its caches, and these layers cannot be rewound"
        if len(self.models) > 1 and self.target.layout.config.num_layers != len(
            self.target.model.layers
        ):
            return "mlx-lm cannot divide a given cache between this model and a draft model"
        return None

    def new_cache(self) -> state.Cache:
        """The target's layers, then the draft's."""
        size = self.options.max_kv_size
        return [layer for each in self.models for layer in make_prompt_cache(each.model, size)]

    def stage_at(self, position: int) -> Stage | None:
        return next((stage for stage in self.stages if stage.start < position <= stage.end), None)

    def peek(self) -> Restored:
        """What ``fetch`` would find, without the arrays."""
        return self._deepest(lambda stage: self.store.peek(self._query(stage)))[1]

    def explain(self) -> Explanation:
        if refusal := self.refusal():
            return Explanation(Reuse.bypassed(len(self.tokens), refusal), [], [], [])
        stage, restored = self._deepest(lambda stage: self.store.peek(self._query(stage)))
        at = restored.match.matched_tokens
        stored = self.store.continuation(self._query(stage), restored.match, _CONTEXT_TOKENS)
        return Explanation(
            self.reuse(restored),
            self.tokens[max(0, at - _CONTEXT_TOKENS) : at].tolist(),
            self.tokens[at : at + _CONTEXT_TOKENS].tolist(),
            np.frombuffer(stored, self.tokens.dtype).tolist(),
        )

    def fetch(self, *, take_resident: bool = True) -> tuple[Hit, Match]:
        capacity = (len(self.tokens) // _SPARE_TOKENS + 2) * _SPARE_TOKENS

        def fetch(stage: Stage) -> Restored:
            query, specs = self._query(stage), self._row_specs(stage)
            return self.store.fetch(query, specs, capacity, take_resident=take_resident)

        stage, restored = self._deepest(fetch)
        cache = self.new_cache()
        if cached := restored.match.cached_tokens:
            if stage.quantized_at is not None:
                self.quantize(cache, start=0)
            checkpoint = restored.checkpoint or Checkpoint({}, {})
            state.restore(cache, {**restored.rows, **checkpoint.arrays}, checkpoint.meta, cached)
            self.quantize_if_cut(cache, cached)
        return Hit(cache, self.reuse(restored)), restored.match

    def reuse(self, restored: Restored) -> Reuse:
        last, limits = self.stages[-1], None
        if last.fixed_splits and self.split_limit:
            limits = (
                f"past token {self.split_limit.num_tokens} this model's state depends on where the "
                f"prefill is split ({self.split_limit.cause})"
            )
        elif self.options.kv_bits is not None and self.options.quantized_kv_start < len(
            self.tokens
        ):
            limits = "with kv_bits, only state that a cold run would quantize alike is shared"
        return Reuse.of(restored, len(self.tokens), limits)

    def is_cold_cut(self, position: int) -> bool:
        return position % self.options.prefill_step_size == 0 or position == len(self.tokens) - 1

    def quantize_if_cut(self, cache: state.Cache, position: int) -> None:
        if self.is_cold_cut(position):
            self.quantize(cache, self.options.quantized_kv_start)

    def quantize(self, cache: state.Cache, start: int) -> None:
        maybe_quantize_kv_cache(cache, start, self.options.kv_group_size, self.options.kv_bits)

    def pack(self, checkpoint: LayerState) -> Payload:
        return self.store.pack(Checkpoint(checkpoint.arrays, checkpoint.meta))

    def commit(
        self,
        tokens: Tokens,
        cache: state.Cache,
        checkpoints: Mapping[int, Payload] | None = None,
        *,
        promote: bool = True,
        resident: bool = False,
        supersede: bool = False,
        forks: Collection[int] = (),
    ) -> bool:
        """Store the state of ``tokens``, which begin like the prompt, with earlier checkpoints.
        False if a cold run might not reach that state. The flags are a ``Commit``'s."""
        stage = self.stage_at(len(tokens))
        if stage is None:
            return False
        checkpoints, live = dict(checkpoints or {}), None
        if self.needs_checkpoint:
            captured = state.capture_checkpoint(cache)
            live = Checkpoint(captured.arrays, captured.meta)
            checkpoints[len(tokens)] = self.store.pack(live)
        superseded_before = 0
        if supersede and self.needs_checkpoint:
            superseded_before = max(0, len(self.tokens) - REWRITE_TOKENS)
        self.store.commit(
            Commit(
                self.chain(stage, tokens),
                state.capture_rows(cache),
                {at: payload for at, payload in checkpoints.items() if at > stage.start},
                self._label,
                persist=not self.options.has_images,
                resident=resident,
                live=live,
                promote=promote,
                superseded_before=superseded_before,
                forks=forks,
            )
        )
        return True

    def offer(self, *state: Any, **flags: Any) -> None:
        """``commit``, beside an answer that must go out even if MLX runs out of memory here."""
        try:
            # Between tokens, the caller may have changed an adapter.
            if all(snapshot.is_current() for snapshot in self.models):
                self.commit(*state, **flags)
            else:
                self.binding.warn_once(
                    "nothing is stored of a request during which the model changes, as it does "
                    "if a module or hook of your own writes to its fields or its closure"
                )
        except (MemoryError, RuntimeError) as error:
            logger.warning("could not store a request's state: %s", error)

    def pin(self) -> bool:
        """Pin the prompt, with the checkpoints that it or a variation of it would resume from."""
        length = len(self.tokens)
        ends = [end for end in (length - 1, length) if self.stage_at(end)]
        if not ends or not self.needs_checkpoint:
            return bool(ends) and self.store.pin(self._pinned_chain())
        forks = self.binding.boundaries(self.binding.tokenizer).find(self.tokens).forks
        return self.store.pin(self._pinned_chain(), ends, [*forks, length - REWRITE_TOKENS])

    def unpin(self) -> bool:
        return self.store.unpin(self._pinned_chain())

    def _pinned_chain(self) -> Chain:
        return self.chain(self.stages[-1], self.tokens[: max(1, self.stages[-1].end)])

    def chain(self, stage: Stage, tokens: Tokens) -> Chain:
        options, layout = self.options, self.target.layout
        conditions: dict[str, Any] = {
            "max_kv_size": options.max_kv_size,
            "quantized_at": stage.quantized_at,
            "images": options.has_images or None,
        }
        if options.kv_bits is not None:
            conditions["kv"] = options.kv_bits, options.kv_group_size, options.quantized_kv_start
        if options.draft_model is not None:
            conditions["draft"] = self.models[1].digest
        if layout.needs_checkpoint or self._row_specs(stage) is None:
            # Plain rows are checked as they are read, so that a misfit is refused by name.
            specs = {**(layout.rows or {}), **layout.checkpoint}
            conditions["layout"] = [*map(str, layout.config.layer_configs), *specs.items()]
        if stage.fixed_splits:
            conditions["step"] = options.prefill_step_size
            if layout.rows != {}:  # a row may then depend on every other token of its step
                conditions["prompt"] = hashlib.sha256(self.tokens[:-1].tobytes()).hexdigest()
        return self.binding.core.chain(
            self.binding.identity(self.target), options.salt, conditions, tokens
        )

    @functools.cached_property
    def _label(self) -> Label:
        return label(self.binding.name, self.binding.tokenizer, self.tokens)

    def _deepest(self, find: Callable[[Stage], Restored]) -> tuple[Stage, Restored]:
        """Later stages lie deeper, so the first that has anything has the most."""
        misses = []
        for stage in reversed(self.stages):
            restored = find(stage)
            if restored.match.cached_tokens:
                return stage, restored
            misses.append(restored)
        return self.stages[0], max(misses, key=lambda r: (bool(r.fault), r.match.matched_tokens))

    def _query(self, stage: Stage) -> Query:
        tokens = self.tokens

        def accepts(position: int) -> bool:
            if self.options.has_images and tokens[position - 1] == tokens[position] < 0:
                return False  # a picture is embedded whole
            return position > stage.start and (not stage.fixed_splits or self.is_cold_cut(position))

        reach = min(stage.end, len(tokens) - 1)
        return Query(self.chain(stage, tokens), reach, self.needs_checkpoint, accepts)

    def _row_specs(self, stage: Stage) -> Specs | None:
        is_plain = len(self.models) == 1 and stage.quantized_at is None
        return self.target.layout.rows if is_plain else None
