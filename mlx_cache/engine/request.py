"""One prompt on its way through the cache: resume, prefill the rest, commit."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_cache.backends.tensors import Payload
from mlx_cache.engine.planner import plan_checkpoints, plan_steps
from mlx_cache.engine.route import Route
from mlx_cache.engine.tokens import Tokens
from mlx_cache.layers import LayerState, state


class Request:
    """State is committed only straight after it has been evaluated, so whatever ends a request
    early, the store holds nothing that any layer might lack."""

    def __init__(self, route: Route, tokenizer: Any = None) -> None:
        self.route = route
        self.stores = route.options.store and route.options.compressor is None
        hit, match = route.fetch(take_resident=self.stores)
        self.cache: state.Cache = hit.cache
        self.reuse = route.binding.core.record(hit.reuse)
        self.position = match.cached_tokens
        self.cuts, self._forks = plan_cuts(
            route, match.cached_tokens, match.matched_tokens, tokenizer
        )
        self._promoted: dict[int, Payload] = {}
        if not self.stores:
            self.cuts = [cut for cut in self.cuts if route.is_cold_cut(cut)]
        elif match.checkpoint and hit.reuse.tier != "memory":  # it goes up with the rows
            self._promoted[self.position] = route.pack(state.capture_checkpoint(self.cache))

    def prefill(self, on_step: Callable[[int, int], None] | None = None) -> None:
        """Run all but the prompt's last token. Call it on the generation stream."""
        route, tokens = self.route, self.route.tokens
        report = on_step or (lambda done, total: None)
        report(0, len(tokens))
        if self.position:
            report(self.position, len(tokens))
        checkpoints: dict[int, Payload] = {}
        for cut in self.cuts:
            self.feed(tokens[self.position : cut])
            if route.is_cold_cut(cut):
                route.quantize_if_cut(list(self.cache), cut)  # lazily: a refusal must store nothing
                # Copying up what a slower tier holds can wait until the reply is out.
                self._commit(tokens[:cut], checkpoints, promote=False)
                checkpoints = {}
                route.quantize_if_cut(self.cache, cut)
                mx.clear_cache()
                report(cut, len(tokens))
            else:
                checkpoints[cut] = route.pack(state.capture_checkpoint(self.cache))

    def feed(self, tokens: Tokens) -> None:
        for model, layers in self._parts():
            feed(model, layers, tokens)
        self.position += len(tokens)

    def finish(self, reply: Sequence[int], earlier: Mapping[int, LayerState] | None = None) -> None:
        """Commit the prompt and the reply, all of which the target has been fed.
        ``earlier`` are checkpoints from inside the reply, by position."""
        tokens = np.concatenate([self.route.tokens, np.array(reply, np.int64)])
        if not self._may_commit() or self.route.stage_at(len(tokens)) is None:
            return
        if len(self.route.models) > 1:
            tokens = self._level(tokens)
        checkpoints, self._promoted = self._promoted, {}
        checkpoints |= {
            at: self.route.pack(s) for at, s in (earlier or {}).items() if at < len(tokens)
        }
        self._commit(tokens, checkpoints, resident=True, supersede=True, forks=self._forks)

    def _level(self, tokens: Tokens) -> Tokens:
        """After speculation, target and draft may each be a token or two short of the reply."""
        (_, target), (draft_model, draft) = self._parts()
        tokens = tokens[: min(state.token_counts(target), default=0)]
        held = min(state.token_counts(draft), default=0)
        if held < len(tokens):
            feed(draft_model, draft, tokens[held:])
        return tokens

    def _parts(self) -> Iterator[tuple[Any, state.Cache]]:
        start = 0
        for snapshot in self.route.models:
            count = snapshot.layout.config.num_layers
            yield snapshot.model, self.cache[start : start + count]
            start += count

    def _may_commit(self) -> bool:
        return self.stores and not self.route.binding.core.is_closed and not sys.is_finalizing()

    def _commit(self, tokens: Tokens, checkpoints: dict[int, Payload], **flags: Any) -> None:
        if self._may_commit():
            self.route.offer(tokens, self.cache, checkpoints, **flags)


def plan_cuts(
    route: Route, resumed: int, matched: int, tokenizer: Any
) -> tuple[list[int], set[int]]:
    """Where to cut the prefill, and the positions at which other prompts are expected to part."""
    num_tokens = len(route.tokens)
    steps = plan_steps(num_tokens, resumed, route.options.prefill_step_size)
    if not route.needs_checkpoint:
        return steps, set()
    found = route.binding.boundaries(tokenizer).find(route.tokens)
    forks = {*found.forks, matched, resumed}
    wanted = plan_checkpoints(num_tokens, resumed, forks | found.rewrites, found.recent)
    free = [cut for cut in wanted if (stage := route.stage_at(cut)) and not stage.fixed_splits]
    return sorted({*steps, *free}), forks


def feed(model: Any, layers: state.Cache, tokens: Tokens) -> None:
    model(mx.array(tokens.astype(np.int32))[None], cache=layers)
    mx.eval([layer.state for layer in layers])
