"""One MLX model, bound to a store."""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlx_cache.engine.boundaries import Boundaries
from mlx_cache.engine.core import Core, claimed_identity
from mlx_cache.engine.identity import Identity
from mlx_cache.engine.tokens import checked_tokenizer
from mlx_cache.errors import CacheError, InputError
from mlx_cache.layers.padding import padding_leaks
from mlx_cache.layers.probe import Layout, probe
from mlx_cache.loading.packages import mlx_lm_version


@dataclass(frozen=True)
class Snapshot:
    """A model as it is at the start of one request."""

    model: Any
    digest: str
    layout: Layout
    is_current: Callable[[], bool]  # False once the model has been seen to change


class Watcher:
    """Follows a live model through changes of weights, adapters and dtype, without owning it."""

    def __init__(self, model: Any, core: Core) -> None:
        if not isinstance(model, dict) or not hasattr(model, "parameters"):
            raise InputError(f"the model must be an mlx.nn.Module, not {type(model).__name__}")
        self._model = weakref.ref(model)
        self._backend = core.store.backend
        self._identity = Identity(self._backend)
        self._layouts: dict[tuple[str, int | None], Layout] = {}
        self._leaks: tuple[str, bool] | None = None

    def model(self) -> Any:
        model = self._model()
        if model is None:
            raise CacheError("the engine's model no longer exists")
        return model

    def snapshot(self, max_kv_size: int | None = None) -> Snapshot:
        model = self.model()
        digest = self._identity.digest(model)
        layout = self._layouts.get((digest, max_kv_size))
        if layout is None or layout.refusal:  # a handler may have been registered since
            layout = probe(model, max_kv_size, self._backend)
            self._layouts = {k: v for k, v in self._layouts.items() if k[0] == digest}
            self._layouts[digest, max_kv_size] = layout
        changes = self._identity.changes

        def is_current() -> bool:
            return self._identity.digest(model) == digest and self._identity.changes == changes

        return Snapshot(model, digest, layout, is_current)

    def padding_leaks(self, snapshot: Snapshot) -> bool:
        """Found out at the first batch, since it computes a little."""
        if self._leaks is None or self._leaks[0] != snapshot.digest:
            try:
                self._leaks = snapshot.digest, padding_leaks(snapshot.model)
            except Exception:  # mlx-lm cannot batch this model, and will say so itself
                self._leaks = snapshot.digest, True
        return self._leaks[1]

    def watches(self, model: Any) -> bool:
        return self._model() is model


class Binding:
    def __init__(self, core: Core, model: Any, tokenizer: Any, model_id: str | None) -> None:
        self.core = core
        self.tokenizer = checked_tokenizer(tokenizer)
        self.target = Watcher(model, core)
        self._claimed = claimed_identity(model_id)
        self._library = f"mlx-lm {mlx_lm_version()}"
        self._draft: Watcher | None = None
        self._boundaries: tuple[Any, Boundaries] | None = None
        self._warned: set[str] = set()
        config = self.target.snapshot().layout.config
        self.name = model_id or _hub_name(tokenizer) or config.model_name

    def identity(self, target: Snapshot) -> str:
        """A ``model_id`` vouches for the base model, and not for an adapter on it."""
        claimed = None if target.layout.has_adapter else self._claimed
        return claimed or f"{self._library}:{target.digest}"

    def draft(self, model: Any) -> Snapshot:
        watcher = self._draft
        if watcher is None or not watcher.watches(model):
            watcher = self._draft = Watcher(model, self.core)
        return watcher.snapshot()

    def boundaries(self, tokenizer: Any) -> Boundaries:
        known = self._boundaries
        if known is None or known[0] is not tokenizer:
            known = self._boundaries = tokenizer, Boundaries(tokenizer)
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
