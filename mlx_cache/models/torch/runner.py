"""The ``ModelRunner`` for transformers' causal models. It never imports MLX."""

import contextlib
import functools
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from mlx_cache.models.torch import cache as torch_cache
from mlx_cache.models.torch.identity import TorchIdentity, TorchOutline, sampled, unkeyed
from mlx_cache.reuse.keys import claimed_identity
from mlx_cache.reuse.passes import Schedule, Span
from mlx_cache.reuse.runner import ModelRunner, Sampled
from mlx_cache.store import Restored
from mlx_cache.store.backends import Arrays
from mlx_cache.store.backends.tensors import Misfit, Specs, difference, total_nbytes, with_rows
from mlx_cache.store.backends.torch import TorchBackend, torch
from mlx_cache.store.behaviour import PROBE_TOKENS, Behaviour
from mlx_cache.store.tiers.format import state_dtype
from mlx_cache.tokens import Tokens, checked_tokenizer

_PREFILL_STEP = 2048


class TrackedTorchModel:
    """Keeps a torch model's identity and the shapes of its rows between requests."""

    def __init__(self, model: Any, tokenizer: Any, model_id: str | None) -> None:
        self.model, self.tokenizer = model, checked_tokenizer(tokenizer)
        self.claimed = claimed_identity(model_id)
        self.name = model_id or model.config.name_or_path or model.config.model_type
        self.backend = TorchBackend(model.device)
        self.cache_keyword = torch_cache.keyword(model)
        self._identity = TorchIdentity(self.backend)
        self._library = f"transformers {metadata.version('transformers')}"
        self._probed: tuple[Any, tuple[Specs, str | None]] | None = None

    def snapshot(self) -> tuple[str, list[dict[str, str]], Specs, str | None]:
        """Return the model's identity, a runner's ``earlier_digests``, the specs of one token's
        rows, and why the state cannot be stored, if it cannot."""
        model = self.model
        # A model_id stands for the base model, and not for an adapter on it.
        claimed = None if getattr(model, "peft_config", None) else self.claimed
        if claimed:
            identity, earlier, refusal = claimed, [], unkeyed(list(model.modules()))
        else:
            outline = TorchOutline(model, self.backend)
            digest, *old = self._identity.digests(model, outline)
            identity, earlier = f"{self._library}:{digest}", [{digest: each} for each in old]
            refusal = unkeyed(outline.modules) or outline.refusal
        if refusal:
            return identity, earlier, {}, refusal
        if self._probed is None or self._probed[0] != (model.dtype, model.device):
            self.backend.device = TorchBackend(model.device).device
            with torch.autocast(model.device.type, enabled=False):
                self._probed = (model.dtype, model.device), self._probe()
        return identity, earlier, *self._probed[1]

    def behaviour(self) -> Behaviour:
        """Run the model on the probe's tokens, and return a summary of the state."""
        cache, size = (
            torch_cache.new_cache(self.model.config),
            self.model.get_input_embeddings().weight.shape[0],
        )
        with torch.autocast(self.model.device.type, enabled=False):
            self.feed(cache, [token % size for token in PROBE_TOKENS])
        return Behaviour.of(self.backend, torch_cache.capture_rows(cache))

    def feed(self, cache: Any, tokens: Any) -> None:
        with torch.no_grad():  # the base model, since nobody reads these logits
            ids = torch.tensor(tokens, device=self.model.device)[None]
            self.model.base_model(input_ids=ids, use_cache=True, **{self.cache_keyword: cache})

    def _probe(self) -> tuple[Specs, str | None]:
        cache, fresh = (torch_cache.new_cache(self.model.config) for _ in range(2))
        if unsupported := torch_cache.unsupported(cache):
            return {}, unsupported
        if len({parameter.device for parameter in self.model.parameters()}) > 1:
            return {}, "the model is spread over several devices"
        try:
            self.feed(cache, [1, 2])
            self.feed(fresh, [1, 3])
        except Exception as error:  # it wants a cache class of its own, or other inputs
            return {}, f"the model does not run on a DynamicCache ({error!r:.100})"
        rows, others = map(torch_cache.capture_rows, (cache, fresh))
        if not rows:
            return {}, "the model keeps no state in a DynamicCache"
        a, b = (list(each.values())[-1][..., 0, :].float() for each in (rows, others))
        if (a - b).norm() > 1e-2 * a.norm():
            return {}, "the model's attention sees later tokens"
        return with_rows(self.backend.specs(rows), 1), None


class TorchRunner(ModelRunner):
    feeds_last_token_apart = False

    def __init__(self, tracked: TrackedTorchModel) -> None:
        self.name, self.tokenizer, self._tracked = tracked.name, tracked.tokenizer, tracked
        self._snapshot = tracked.snapshot()
        self.identity, self.earlier_digests, self._rows, self._refusal = self._snapshot
        self.is_claimed = self.identity == tracked.claimed
        self.dtype, self.token_nbytes = state_dtype(self._rows), total_nbytes(self._rows)
        # memory_limit is no measure of a GPU's memory.
        self.keeps_residents = tracked.backend.device.type == "cpu"
        self.vocab_size = tracked.model.get_input_embeddings().weight.shape[0]
        config, limit = tracked.model.config.get_text_config(), None
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("dynamic", "longrope"):
            limit = rope.get("original_max_position_embeddings") or config.max_position_embeddings
        self.schedule = Schedule(_PREFILL_STEP, limit)

    @functools.cached_property
    def behaviour(self) -> Behaviour | None:  # type: ignore[override]
        """Run the probe on first use. A bypassed request must not: a pass resets a dynamic RoPE."""
        return None if self.is_claimed or self._refusal else self._tracked.behaviour()

    def refusal(self, num_tokens: int) -> str | None:
        if (limit := self.schedule.split_limit) is not None and num_tokens > limit:
            return f"past token {limit} this model's RoPE depends on where the prefill is split"
        if torch.is_autocast_enabled(self._tracked.model.device.type):
            return "autocast changes the state's dtype"
        return self._refusal

    def is_current(self) -> bool:
        return self._tracked.snapshot() == self._snapshot

    def row_specs(self, span: Span) -> Specs:
        return self._rows

    def restore(self, restored: Restored, span: Span) -> Any:
        cache = torch_cache.new_cache(self._tracked.model.config)
        torch_cache.restore(cache, restored.rows, restored.match.cached_tokens)
        return cache

    def feed(
        self, cache: Any, tokens: Tokens, embeddings: Any = None, cuts: Sequence[int] = ()
    ) -> dict[int, Any]:
        self._tracked.feed(cache, tokens)
        return {}

    def rows(self, cache: Any) -> Arrays:
        return torch_cache.capture_rows(cache)

    def sampled(self) -> Sampled:
        return sampled(self._tracked.model)

    def first_rows(self, tokens: Tokens, span: Span) -> Arrays:
        cache = torch_cache.first_layer_only(torch_cache.new_cache(self._tracked.model.config))
        for start in range(0, len(tokens), _PREFILL_STEP):
            with contextlib.suppress(torch_cache.FirstLayerFilled):
                self.feed(cache, tokens[start : start + _PREFILL_STEP])
        return self.rows(cache)

    def settle(self, cache: Any, tokens: Tokens) -> int:
        """Return the cache's length, since transformers does not feed the reply's last token."""
        return int(cache.get_seq_length())

    def misfit(self, cache: Any, num_tokens: int) -> Misfit | str | None:
        if unsupported := torch_cache.unsupported(cache):
            return unsupported
        found = self._tracked.backend.specs(self.rows(cache))
        for spec in found.values():
            if spec.shape[0] != 1:
                return f"it holds a batch of {spec.shape[0]}, and only one sequence can be stored"
            if spec.shape[-2] != num_tokens:
                return f"it holds {spec.shape[-2]} tokens, not {num_tokens}"
        return difference(found, with_rows(self._rows, num_tokens))
