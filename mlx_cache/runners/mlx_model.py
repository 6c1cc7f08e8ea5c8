"""Following a live MLX model through changes of weights, adapters and dtype."""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlx_cache.backends import Backend
from mlx_cache.engine.boundaries import ChatMarkers
from mlx_cache.engine.keys import claimed_identity
from mlx_cache.errors import CacheError, InputError
from mlx_cache.inputs.tokens import checked_tokenizer
from mlx_cache.layers.padding import padding_leaks
from mlx_cache.layers.probe import Layout, probe
from mlx_cache.layers.segment_trial import segments_agree_in_batches
from mlx_cache.layers.shards import on_its_own
from mlx_cache.loading.packages import mlx_lm_version
from mlx_cache.runners.mlx_identity import Identity
from mlx_cache.runners.mlx_outline import Outline


@dataclass(frozen=True)
class Snapshot:
    """A model as it is at the start of one request."""

    model: Any
    digest: str
    layout: Layout
    nbytes: int  # of the weights
    is_current: Callable[[], bool]  # False once the model has been seen to change
    earlier_digest: str | None = None  # an earlier release's, if that was another
    unidentified: str | None = None  # why the digest does not cover all of the model


@dataclass(frozen=True)
class BatchTrial:
    padding_leaks: bool
    segments_agree: bool


class TrackedModel:
    """What has been learnt about one model, kept between requests. It does not keep it alive."""

    joins_ranks = True  # if not, a model on several ranks is bypassed

    def __init__(
        self, model: Any, backend: Backend, tokenizer: Any = None, model_id: str | None = None
    ) -> None:
        if not isinstance(model, dict) or not hasattr(model, "parameters"):
            raise InputError(f"the model must be an mlx.nn.Module, not {type(model).__name__}")
        self.backend, self.tokenizer = backend, checked_tokenizer(tokenizer)
        self._model = weakref.ref(model)
        self._identity = Identity(backend)
        self._claimed = claimed_identity(model_id)
        self.library = f"mlx-lm {mlx_lm_version()}"
        self._layouts: dict[tuple[str, int | None], Layout] = {}
        self._batch_trial: tuple[str, BatchTrial] | None = None
        self._draft: TrackedModel | None = None
        self._markers: tuple[Any, ChatMarkers] | None = None
        self._warned: set[str] = set()
        config = self.snapshot().layout.config
        self.name = model_id or _hub_name(tokenizer) or config.model_name

    def model(self) -> Any:
        model = self._model()
        if model is None:
            raise CacheError("the engine's model no longer exists")
        return model

    def snapshot(self, max_kv_size: int | None = None) -> Snapshot:
        model = self.model()
        outline = Outline(model)
        digest, earlier = self._identity.digests(outline)
        layout = self._layouts.get((digest, max_kv_size))
        if layout is None or layout.refusal:  # a handler may have been registered since
            layout = probe(model, max_kv_size, self.backend)
            self._layouts = {k: v for k, v in self._layouts.items() if k[0] == digest}
            self._layouts[digest, max_kv_size] = layout
        changes = self._identity.changes

        def is_current() -> bool:
            outline.refresh()
            return (
                self._identity.digests(outline)[0] == digest and self._identity.changes == changes
            )

        nbytes = self._identity.nbytes
        return Snapshot(model, digest, layout, nbytes, is_current, earlier, outline.refusal)

    def identity(self, snapshot: Snapshot) -> tuple[str, bool]:
        """With whether it is the ``model_id``, which stands for the base model without adapters."""
        if self._claimed and not snapshot.layout.has_adapter:
            group = snapshot.layout.group
            return self._claimed + (f"\0{group.rank()}/{group.size()}" if group else ""), True
        return f"{self.library}:{snapshot.digest}", False

    def draft(self, model: Any) -> Snapshot:
        tracked = self._draft
        if tracked is None or tracked._model() is not model:
            tracked = self._draft = TrackedModel(model, self.backend)
        return tracked.snapshot()

    def batch_trial(self, snapshot: Snapshot) -> BatchTrial:
        """Made at the first batch, since it computes a little."""
        if self._batch_trial is None or self._batch_trial[0] != snapshot.digest:
            model, paths = snapshot.model, snapshot.layout.segmented
            model = on_its_own(model) if snapshot.layout.group else model
            try:
                leaks = padding_leaks(model)
            except Exception:  # mlx-lm cannot batch this model, and will say so itself
                leaks = True
            segments = not leaks and paths is not None and segments_agree_in_batches(model, paths)
            self._batch_trial = snapshot.digest, BatchTrial(leaks, segments)
        return self._batch_trial[1]

    def chat_markers(self, tokenizer: Any) -> ChatMarkers:
        known = self._markers
        if known is None or known[0] is not tokenizer:
            known = self._markers = tokenizer, ChatMarkers(tokenizer)
        return known[1]

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"mlx-cache: {message}", stacklevel=2)


def _hub_name(tokenizer: Any) -> str:
    """What people call the model: "org/name" from the Hub's cache, else its folder's name."""
    parts = str(getattr(tokenizer, "name_or_path", "")).rstrip("/").split("/")
    cached = [part for part in parts if part.startswith("models--")]
    return cached[-1].removeprefix("models--").replace("--", "/", 1) if cached else parts[-1]
