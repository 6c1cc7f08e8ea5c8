"""The cache with the methods of mlx-lm's ``LRUPromptCache``."""

import contextlib
import logging
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import mlx.nn as nn

from mlx_cache import checks
from mlx_cache.api.base import Engine
from mlx_cache.errors import InputError
from mlx_cache.layers import state
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.reuse.keys import Images, Salt
from mlx_cache.reuse.manager import PathLike, StoreManager
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.sizes import Size, parse_size
from mlx_cache.store.backends.mlx import MLXBackend
from mlx_cache.store.tiers.entry import TOKEN_NBYTES
from mlx_cache.tokens import as_tokens

logger = logging.getLogger("mlx_cache")

_SERVER_OPTIONS = ("prefill_step_size", "kv_bits", "kv_group_size", "quantized_kv_start")
_NO_LIMIT = 1 << 63  # LRUPromptCache's default for max_bytes
_MAX_FETCHED = 256


@dataclass(frozen=True, eq=False)
class _Fetched:
    """A prompt that was fetched under ``kv_bits``, and whose reply has not been inserted yet."""

    owner: tuple[str, Salt]  # the model's identity, and the salt
    prompt: bytes


class PromptCache(Engine):
    """One store and one budget for every model that a server loads.

    State is keyed by a model's content, so ``model`` in each method is the module itself. A server
    that passes a name there gives its ``provider``, like mlx-lm's ``ModelProvider``: an object
    whose ``model`` is the one in use. ``max_bytes`` bounds memory, and ``max_size`` the number of
    sequences that are kept whole; as in ``LRUPromptCache``, they may be given by position.
    """

    def __init__(
        self,
        provider: Any = None,
        max_bytes: Size = _NO_LIMIT,
        *,
        max_size: int | None = None,
        cache_dir: PathLike | None = None,
        memory_limit: Size | None = None,
        disk_limit: Size | None = None,
        remote: str | None = None,
        block_size: int = 256,
    ) -> None:
        if isinstance(provider, Integral):
            provider, max_size = None, int(provider)
        if max_bytes != _NO_LIMIT:
            given = _NO_LIMIT if memory_limit is None else parse_size(memory_limit, "memory_limit")
            memory_limit = min(parse_size(max_bytes, "max_bytes"), given)
        if max_size is not None and checks.whole("max_size", max_size, minimum=0) == 0:
            memory_limit = 0
        limits = {"memory_limit": memory_limit, "disk_limit": disk_limit}
        self._manager = StoreManager(
            MLXBackend(), cache_dir=cache_dir, remote=remote, block_size=block_size, **limits
        )
        memory = self._manager.store.memory
        memory.residents.max_count = max_size or memory.residents.max_count
        self.max_size, self.max_bytes = memory.residents.max_count, memory.limit
        self._provider = provider
        self._tracked: dict[int, TrackedModel] = {}
        self._fetched: deque[_Fetched] = deque(maxlen=_MAX_FETCHED)

    def __len__(self) -> int:
        """Count the blocks and checkpoints in memory. Sequences share them, so are not counted."""
        return len(self._manager.store.memory.nodes)

    @property
    def nbytes(self) -> int:
        return self._manager.store.memory.nbytes

    def fetch_nearest_cache(
        self, model: Any, tokens: Sequence[int], *, salt: Salt = None
    ) -> tuple[state.Cache | None, Sequence[int]]:
        """Return a cache for the caller to keep, or None, and the tokens left: at least one."""
        request = self._open(self._runner(model), tokens, salt)
        request.restore()
        if request.runner.options.kv_bits is not None:
            self._fetched.append(
                _Fetched((request.runner.identity, salt), request.tokens.tobytes())
            )
        return (request.cache if request.position else None), tokens[request.position :]

    def insert_cache(
        self,
        model: Any,
        tokens: Sequence[int],
        prompt_cache: state.Cache,
        *,
        cache_type: str = "assistant",
        salt: Salt = None,
    ) -> None:
        """Store the cache. Skip state that cannot be stored exactly, and raise nothing for it."""
        runner, held, is_final = self._runner(model), as_tokens(tokens), cache_type == "assistant"
        prompt_tokens = self._prompt_length(runner, held.tobytes(), salt) if is_final else None
        request = self._open(runner, held[:prompt_tokens], salt)
        if request.refusal:
            return
        span = request.keys.span_at(len(held))
        if span and span.quantized_at and not prompt_tokens:
            return  # where a cache was quantized depends on its prompt's length
        misfit: object = runner.misfit(prompt_cache[: runner.target.layout.config.num_layers], span)
        counts = set() if misfit else state.token_counts(prompt_cache)
        if runner.draft is None and not counts <= {len(held)}:
            misfit = f"it holds {sorted(counts)} tokens, not {len(held)}"
        if misfit:
            logger.info("a cache was not stored: %s", misfit)
            return
        held = held[: min(counts, default=len(held))]  # a draft model may lag
        request.commit_cache(held, prompt_cache, resident=is_final)

    def trim_to(self, *, n_sequences: int | None = None, n_bytes: int | None = None) -> None:
        """Evict from memory. Of ``n_sequences`` only 0 means anything here."""
        if n_sequences is not None and n_sequences <= 0:
            n_bytes = 0
        if n_bytes is not None:
            self._manager.store.shrink(max(0, n_bytes))

    def stats_by_type(self) -> dict[str, dict[str, int]]:
        residents = self._manager.store.memory.residents
        return {
            "blocks": {"n_sequences": len(self), "n_bytes": self.nbytes - residents.nbytes},
            "residents": {"n_sequences": len(residents.all), "n_bytes": residents.nbytes},
        }

    def _prompt_length(self, runner: MLXRunner, tokens: bytes, salt: Salt) -> int | None:
        """Return the length of the fetched prompt that these tokens continue, if just one does."""
        owner = runner.identity, salt
        found = [f for f in list(self._fetched) if f.owner == owner and tokens.startswith(f.prompt)]
        if len({len(fetched.prompt) for fetched in found}) != 1:
            return None
        with contextlib.suppress(ValueError):  # another thread has removed it
            self._fetched.remove(found[0])
        return len(found[0].prompt) // TOKEN_NBYTES

    def _open(self, runner: MLXRunner, tokens: Any, salt: Salt) -> CachedRequest[MLXRunner]:
        ids = as_tokens(tokens)
        images = Images.BY_URL if (ids < 0).any() else None
        request = CachedRequest(
            self._manager, runner, ids, salt=salt, images=images, sees_prefill=False
        )
        if runner.draft and runner.target.layout.config.num_layers != len(
            runner.target.model.layers
        ):
            request.bypass_if(
                "mlx-lm cannot divide a given cache between this model and a draft model"
            )
        request.bypass_if(runner.batch_refusal())  # the caller may batch, for all we know
        return request

    def _runner(self, model: Any) -> MLXRunner:
        provider = self._provider
        given: dict[str, Any] = {}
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
        if id(model) not in self._tracked:
            backend, tokenizer = self._manager.store.backend, getattr(provider, "tokenizer", None)
            self._tracked[id(model)] = TrackedModel(model, backend, tokenizer)
            self._tracked[id(model)].joins_ranks = False  # its caller chooses the passes
            weakref.finalize(model, self._tracked.pop, id(model), None).atexit = False
        return MLXRunner(self._tracked[id(model)], Options(**checks.plain_integers(given)))
