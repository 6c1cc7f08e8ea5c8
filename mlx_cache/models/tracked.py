"""Following a live MLX model through changes of weights, adapters and dtype."""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlx_cache.dependencies import mlx_lm_version
from mlx_cache.errors import CacheError, InputError, first_line
from mlx_cache.models.batching.padding import padding_leaks
from mlx_cache.models.identity.behaviour import Examination, examine
from mlx_cache.models.identity.digests import Identity
from mlx_cache.models.identity.outline import Outline
from mlx_cache.models.probe import Layout, probe
from mlx_cache.models.segment_trial import segments_agree_in_batches
from mlx_cache.models.shards import on_its_own
from mlx_cache.reuse.boundaries import ChatMarkers
from mlx_cache.reuse.keys import claimed_identity
from mlx_cache.store.backends import Backend
from mlx_cache.store.behaviour import Behaviour
from mlx_cache.tokens import checked_tokenizer


@dataclass(frozen=True)
class Snapshot:
    """A model as it is at the start of one request."""

    model: Any
    digest: str
    layout: Layout
    nbytes: int  # of the weights
    is_current: Callable[[], bool]  # False once the model has been seen to change
    earlier_digests: tuple[str, ...] = ()  # what earlier releases had in place of the digest
    unidentified: str | None = None  # why the digest does not cover all of the model
    behaviour: Behaviour | None = None  # None under a model_id, or if the model cannot be run


@dataclass(frozen=True)
class BatchTrial:
    padding_leaks: bool
    segments_agree: bool


class TrackedModel:
    """What has been learnt about one model, kept between requests. It does not keep it alive."""

    joins_ranks = True  # if not, a model on several ranks is bypassed

    def __init__(
        self,
        model: Any,
        backend: Backend,
        tokenizer: Any = None,
        model_id: str | None = None,
        identity: Identity | None = None,
    ) -> None:
        """``identity`` is taken over from a model that this one replaces, so that the weights that
        both have are not hashed again."""
        if not isinstance(model, dict) or not hasattr(model, "parameters"):
            raise InputError(f"the model must be an mlx.nn.Module, not {type(model).__name__}")
        self.backend, self.tokenizer = backend, checked_tokenizer(tokenizer)
        self._model = weakref.ref(model)
        self._identity = identity or Identity(backend)
        self._claimed = claimed_identity(model_id)
        self.library = f"mlx-lm {mlx_lm_version()}"
        self._layouts: dict[tuple[str, int | None], Layout] = {}
        self._batch_trial: tuple[str, BatchTrial] | None = None
        self._draft: TrackedModel | None = None
        self._markers: tuple[Any, ChatMarkers] | None = None
        self._examined: tuple[str, Examination] | None = None  # the latest, with its digest
        self._warned: set[str] = set()
        config = self.snapshot().layout.config
        self.name = model_id or _hub_name(tokenizer) or config.model_name

    def model(self) -> Any:
        model = self._model()
        if model is None:
            raise CacheError("the engine's model no longer exists")
        return model

    def follow(self, model: Any) -> None:
        """Track another object in place of the model. What was learnt is used again only if its
        digest turns out to be the same."""
        self._model = weakref.ref(model)

    def snapshot(self, max_kv_size: int | None = None) -> Snapshot:
        """Look at the model as it is now. This makes one short pass through it."""
        model = self.model()
        outline = Outline(model)
        digest, earlier = self._identity.digests(outline)
        layout, behaviour = self._layout(model, digest, max_kv_size), None
        unidentified, is_claimed = outline.refusal, self._claimed and not layout.has_adapter
        if not (layout.refusal or layout.rows is None or is_claimed or unidentified):
            try:
                behaviour = self._examine(outline, layout, digest)
            except RuntimeError as error:  # such as a dtype that this device cannot compute in
                unidentified = f"the model fails on a few tokens: {first_line(error)}"
            if self._examined and self._examined[0] != digest:
                digest, earlier = self._identity.digests(outline)
                layout = self._layout(model, digest, max_kv_size)
        changes = self._identity.changes

        def is_current() -> bool:
            outline.refresh()
            is_same = self._identity.digests(outline).whole == digest
            return is_same and self._identity.changes == changes and self._has_behaviour(behaviour)

        facts = self._identity.nbytes, is_current, earlier, unidentified, behaviour
        return Snapshot(model, digest, layout, *facts)

    def _examine(self, outline: Outline, layout: Layout, digest: str) -> Behaviour:
        last_digest, last = self._examined or ("", None)
        known = last.behaviour if last else None
        found = examine(outline.model, layout, outline.unprobed_weights, self.backend, known)
        if digest == last_digest and found != last:  # perhaps by a write that MLX has not seen
            self._identity.forget_hashes()
            digest = self._identity.digests(outline).whole
        self._examined = digest, found
        return found.behaviour

    def _layout(self, model: Any, digest: str, max_kv_size: int | None) -> Layout:
        layout = self._layouts.get((digest, max_kv_size))
        if layout is None or layout.refusal:  # a handler may have been registered since
            layout = probe(model, max_kv_size, self.backend)
            self._layouts = {k: v for k, v in self._layouts.items() if k[0] == digest}
            self._layouts[digest, max_kv_size] = layout
        return layout

    def _has_behaviour(self, behaviour: Behaviour | None) -> bool:
        """Return False if a later request has seen the model behave in another way."""
        return not (behaviour and self._examined) or self._examined[1].behaviour == behaviour

    def identity(self, snapshot: Snapshot) -> tuple[str, bool]:
        """Return the identity, and whether it is the ``model_id``, which covers no adapter."""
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
        """Try the model in a padded batch, at the first batch, since that computes a little."""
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
    """Return what people call the model: "org/name" from the Hub's cache, else its folder's
    name."""
    parts = str(getattr(tokenizer, "name_or_path", "")).rstrip("/").split("/")
    cached = [part for part in parts if part.startswith("models--")]
    return cached[-1].removeprefix("models--").replace("--", "/", 1) if cached else parts[-1]
