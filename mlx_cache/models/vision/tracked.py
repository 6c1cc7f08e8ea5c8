"""Following a live mlx-vlm model."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_cache.layers import ModelCacheConfig, state
from mlx_cache.models.probe import Layout
from mlx_cache.models.segments import shallow_copy
from mlx_cache.models.tracked import Snapshot, TrackedModel
from mlx_cache.models.vision import compat
from mlx_cache.models.vision.families import family_of
from mlx_cache.store.backends import Backend


class ShiftedCache(list[Any]):
    """A sequence's layers, with how far its pictures have moved the positions of later tokens."""

    def __init__(self, layers: state.Cache, shift: int | mx.array) -> None:
        super().__init__(layers)
        self.shift = shift


class View(nn.Module):
    """A shallow copy of an mlx-vlm model, which is called as mlx-lm's models are.

    Some models keep a prompt's positions in their own fields. Each prompt with pictures has a view
    of its own, so those reach neither another request nor the model's identity. A call with only
    text leaves those fields alone, so any number of sequences can decode on one view.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model_type = model.config.model_type
        self.vlm = shallow_copy(model)
        vars(self.vlm).pop("model_path", None)
        self.vlm.language_model = shallow_copy(model.language_model)
        compat.forget_positions(self.vlm.language_model)

    def __call__(self, tokens: mx.array, cache: state.Cache, **inputs: Any) -> Any:
        language_model = self.vlm.language_model
        if "position_ids" not in inputs and hasattr(language_model, "get_rope_index"):
            offset = next(layer.offset for layer in cache if hasattr(layer, "keys"))
            positions = mx.arange(offset, offset + tokens.shape[1]) + getattr(cache, "shift", 0)
            inputs["position_ids"] = mx.broadcast_to(positions, tokens.shape)
        inputs.setdefault("has_image_tokens", False)
        return language_model(tokens, cache=cache, **inputs).logits

    def unprobed_modules(self) -> list[Any]:
        """List the modules that only pictures pass through."""
        textual = set(map(id, self.vlm.language_model.modules()))
        return [module for module in self.vlm.modules() if id(module) not in textual]

    def make_cache(self) -> Any:
        return compat.make_prompt_cache(self.vlm.language_model)


class TrackedVLM(TrackedModel):
    """Follows an mlx-vlm model. Its snapshots hold a ``View``, and cover the vision tower."""

    joins_ranks = False

    def __init__(
        self, model: Any, backend: Backend, processor: Any = None, model_id: str | None = None
    ) -> None:
        from mlx_cache.layers.vlm import register_handlers  # once compat has found mlx-vlm

        register_handlers()
        self.processor = processor
        super().__init__(model, backend, getattr(processor, "tokenizer", processor), model_id)
        self.library = f"mlx-vlm {compat.VERSION}"

    def original(self) -> Any:
        return super().model()

    def model(self) -> View:
        return View(self.original())

    def snapshot(self, max_kv_size: int | None = None) -> Snapshot:
        model = self.original()
        if refusal := self.refusal():
            layout = Layout(ModelCacheConfig(type(model).__name__, []), refusal=refusal)
            return Snapshot(model, "", layout, 0, lambda: False)
        taken, identity = super().snapshot(), self._identity
        changes = identity.changes

        def is_current() -> bool:
            is_same = identity.digest(View(model)) == taken.digest and identity.changes == changes
            return is_same and self._has_behaviour(taken.behaviour)

        return replace(taken, model=View(model), is_current=is_current)  # one that has not run

    def refusal(self) -> str | None:
        """Return why no request to this model is cached, if none is."""
        model = self.original()
        if family_of(model) is None:
            name = f"{type(model).__module__}.{type(model).__name__}"
            return f"{name} is not among mlx-vlm's models that are known to resume exactly"
        if getattr(model, "moe_offload_store", None) is not None:
            return "the model's experts are offloaded, so its weights cannot be identified"
        return None
