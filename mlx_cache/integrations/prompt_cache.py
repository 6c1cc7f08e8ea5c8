"""The cache with the methods of mlx-lm's ``LRUPromptCache``."""

import logging
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.nn as nn

from mlx_cache.backends.mlx import MLXBackend
from mlx_cache.engine.base import Engine
from mlx_cache.engine.batch import batch_refusal
from mlx_cache.engine.binding import Binding
from mlx_cache.engine.core import Core, PathLike, Salt
from mlx_cache.engine.options import Options
from mlx_cache.engine.reuse import Reuse
from mlx_cache.engine.route import Route
from mlx_cache.engine.tokens import as_tokens
from mlx_cache.errors import InputError
from mlx_cache.inputs.sizes import Size
from mlx_cache.layers import state

logger = logging.getLogger("mlx_cache")

_SERVER_OPTIONS = ("prefill_step_size", "kv_bits", "kv_group_size", "quantized_kv_start")


class SaltedTokens(list[int]):
    """Tokens that carry their request's salt through a server, which only slices and extends."""

    def __init__(self, tokens: Iterable[int], salt: Salt) -> None:
        super().__init__(tokens)
        self.salt = salt

    def __getitem__(self, where: Any) -> Any:
        found = super().__getitem__(where)
        return SaltedTokens(found, self.salt) if isinstance(where, slice) else found


class PromptCache(Engine):
    """One store and one budget for every model that a server loads.

    State is keyed by a model's content, so ``model`` in each method is the module itself. A server
    that passes a name there gives its ``provider``, like mlx-lm's ``ModelProvider``: an object
    whose ``model`` is the one in use.
    """

    def __init__(
        self,
        provider: Any = None,
        *,
        cache_dir: PathLike | None = None,
        memory_limit: Size | None = None,
        disk_limit: Size | None = None,
        remote: str | None = None,
        block_size: int = 256,
    ) -> None:
        limits = {"memory_limit": memory_limit, "disk_limit": disk_limit}
        self._core = Core(
            MLXBackend(), cache_dir=cache_dir, remote=remote, block_size=block_size, **limits
        )
        self._provider = provider
        self._bindings: dict[int, Binding] = {}

    def __len__(self) -> int:
        """Blocks and checkpoints in memory: sequences share them, so are not counted."""
        return len(self._core.store.memory.nodes)

    @property
    def nbytes(self) -> int:
        return self._core.store.memory.nbytes

    def fetch_nearest_cache(
        self, model: Any, tokens: Sequence[int], *, salt: Salt = None
    ) -> tuple[state.Cache | None, Sequence[int]]:
        """A cache that is the caller's, or None, and the tokens left to run: at least one."""
        route = self._route(model, tokens, salt)
        if refusal := batch_refusal(route):
            self._core.record(Reuse.bypassed(len(tokens), refusal))
            return None, tokens
        hit, _ = route.fetch()
        cached = self._core.record(hit.reuse).cached_tokens
        return (hit.cache if cached else None), tokens[cached:]

    def insert_cache(
        self,
        model: Any,
        tokens: Sequence[int],
        prompt_cache: state.Cache,
        *,
        cache_type: str = "assistant",
        salt: Salt = None,
    ) -> None:
        """State that cannot be stored exactly is passed over: a server has a reply to send."""
        route = self._route(model, tokens, salt)
        if batch_refusal(route):
            return
        layout = route.target.layout
        misfit = layout.misfit(prompt_cache[: layout.config.num_layers], route.store.backend)
        counts = set() if misfit else state.token_counts(prompt_cache)
        if len(route.models) == 1 and not counts <= {len(tokens)}:
            misfit = f"it holds {sorted(counts)} tokens, not {len(tokens)}"
        if misfit:
            logger.info("a cache was not stored: %s", misfit)
            return
        is_final = cache_type == "assistant"
        held = route.tokens[: min(counts, default=len(tokens))]  # a draft model may lag
        route.offer(held, prompt_cache, resident=is_final, promote=is_final)

    def trim_to(self, *, n_sequences: int | None = None, n_bytes: int | None = None) -> None:
        """Evict from memory. Of ``n_sequences`` only 0 means anything here."""
        if n_sequences is not None and n_sequences <= 0:
            n_bytes = 0
        if n_bytes is not None:
            self._core.store.shrink(max(0, n_bytes))

    def stats_by_type(self) -> dict[str, dict[str, int]]:
        residents = self._core.store.memory.residents
        return {
            "blocks": {"n_sequences": len(self), "n_bytes": self.nbytes - residents.nbytes},
            "residents": {"n_sequences": len(residents.all), "n_bytes": residents.nbytes},
        }

    def _route(self, model: Any, tokens: Sequence[int], salt: Salt = None, **given: Any) -> Route:
        provider = self._provider
        if not isinstance(model, nn.Module):
            if provider is None:
                raise InputError(
                    f"a name such as {model!r} cannot identify weights: pass the model itself, "
                    "or give PromptCache the server's model provider"
                )
            model = provider.model
            flags = vars(provider.cli_args) if hasattr(provider, "cli_args") else {}
            given |= {name: flags[name] for name in _SERVER_OPTIONS if name in flags}
            given["draft_model"] = getattr(provider, "draft_model", None)
        if id(model) not in self._bindings:
            tokenizer = getattr(provider, "tokenizer", None)
            self._bindings[id(model)] = Binding(self._core, model, tokenizer, None)
            weakref.finalize(model, self._bindings.pop, id(model), None).atexit = False
        ids = as_tokens(tokens)
        salt = getattr(tokens, "salt", salt)
        options = Options(salt=salt, has_images=bool((ids < 0).any()), **given)
        return Route(self._bindings[id(model)], ids, options)
