"""The ways to serve a series of prompts: ours, and each peer used as its own authors use it."""

import copy
import importlib.util
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.models import cache as stock

from mlx_cache.api.cache_engine import CacheEngine
from mlx_cache.bench.report import milliseconds
from mlx_cache.layers import ModelCacheConfig, state
from mlx_cache.store.tiers.entry import common_prefix


class Document:
    """A long opening of every prompt, which mlx-lm prefills once. A contestant that has none of it
    gets a copy of that state, and is charged that time."""

    def __init__(self, model: Any, tokens: list[int]) -> None:
        self.tokens, self.cache = tokens, stock.make_prompt_cache(model)
        prefill = generate_step(mx.array(tokens), model, prompt_cache=self.cache, max_tokens=0)
        self.prefill_ms = milliseconds(lambda: list(prefill))
        mx.eval([layer.state for layer in self.cache])


@dataclass(frozen=True)
class Setting:
    model: Any
    tokenizer: Any
    folder: Path
    budget_nbytes: int | None = None
    document: Document | None = None


@contextmanager
def setting(model: Any, tokenizer: Any, **fields: Any) -> Iterator[Setting]:
    with tempfile.TemporaryDirectory() as folder:
        yield Setting(model, tokenizer, Path(folder), **fields)


@dataclass(frozen=True)
class BenchRequest:
    tokens: list[int]
    max_tokens: int
    conversation: int = 0
    segment_ends: tuple[int, ...] = ()  # where mlx-lm's server would store its cache on the way
    salt: int = 0  # prompts with different salts share nothing


class NoCache:
    name = "no cache"

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.skipped = 0  # by the latest request
        self.charged_ms = 0.0  # to the latest request, for the document
        self.start()

    def start(self) -> None:
        """Open the cache, as a new process would."""

    def stop(self) -> None:
        """Close the cache, as a normal exit would."""

    def settle(self) -> None:
        """Finish background work, so that it is not timed as the next contestant's."""

    def stream(self, prompt: BenchRequest) -> Iterator[int]:
        return self._generate(prompt, *self._after_miss(), [])

    def _after_miss(self) -> tuple[Any, int]:
        """Return the cache to go on with, and how many tokens it holds."""
        if (document := self.setting.document) is None:
            return stock.make_prompt_cache(self.setting.model), 0
        self.charged_ms = document.prefill_ms
        return copy.deepcopy(document.cache), len(document.tokens)

    def _generate(
        self, prompt: BenchRequest, cache: Any, position: int, reply: list[int]
    ) -> Iterator[int]:
        rest, model = mx.array(prompt.tokens[position:]), self.setting.model
        for token, _ in generate_step(
            rest, model, prompt_cache=cache, max_tokens=prompt.max_tokens
        ):
            reply.append(token)
            yield token


class Ours(NoCache):
    name = "mlx-cache"
    has_disk = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._salts_seen: set[int] = set()  # a later miss is prefilled in full

    def start(self) -> None:
        setting = self.setting
        self.engine = CacheEngine(
            setting.model,
            setting.tokenizer,
            cache_dir=setting.folder / self.name if self.has_disk else None,
            memory_limit=setting.budget_nbytes,
        )

    def stop(self) -> None:
        self.engine.close()

    def settle(self) -> None:
        for writer in self.engine._manager.store.writers:
            writer.wait()

    def held_nbytes(self) -> int:
        return self.engine.stats()["memory_bytes"]

    def stream(self, prompt: BenchRequest) -> Iterator[int]:
        engine, document = self.engine, self.setting.document
        salted: dict[str, Any] = {"salt": str(prompt.salt)} if prompt.salt else {}
        is_miss = document is not None and prompt.salt not in self._salts_seen
        if document and is_miss:
            self._salts_seen.add(prompt.salt)
            engine.commit(document.tokens, self._after_miss()[0], **salted)
        for token, _ in engine.generate_step(prompt.tokens, max_tokens=prompt.max_tokens, **salted):
            yield token
        assert engine.last_reuse is not None
        self.skipped = 0 if is_miss else engine.last_reuse.cached_tokens


class OursInMemory(Ours):
    name = "mlx-cache, no disk"
    has_disk = False


class LRU(NoCache):
    name = "LRUPromptCache"

    def start(self) -> None:
        self._lru = stock.LRUPromptCache(max_bytes=self.setting.budget_nbytes or 1 << 63)

    def held_nbytes(self) -> int:
        return int(self._lru.nbytes)

    def stream(self, prompt: BenchRequest) -> Iterator[int]:
        model, tokens, key = self.setting.model, prompt.tokens, prompt.salt
        cache, rest = self._lru.fetch_nearest_cache(key, tokens)
        self.skipped = position = len(tokens) - len(rest) if cache and rest else 0
        if not position:
            cache, position = self._after_miss()
        for end in (*prompt.segment_ends, len(tokens) - 1):
            if position < end < len(tokens):
                model(mx.array(tokens[position:end])[None], cache=cache)
                mx.eval([layer.state for layer in cache])
                position = end
            if self.skipped < end == position:
                kind = "system" if end in prompt.segment_ends[:1] else "user"
                self._lru.insert_cache(key, tokens[:end], copy.deepcopy(cache), cache_type=kind)
        reply: list[int] = []
        yield from self._generate(prompt, cache, position, reply)
        self._lru.insert_cache(key, tokens + reply, cache)


class Live(NoCache):
    """One cache a conversation, kept by hand, under no budget and through every restart."""

    name = "live cache"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._kept: dict[int, tuple[list[int], state.Cache]] = {}

    def stream(self, prompt: BenchRequest) -> Iterator[int]:
        held, cache = self._kept.pop(prompt.conversation, ([], []))
        shared = common_prefix(
            *(np.array(t, np.int64).tobytes() for t in (held, prompt.tokens[:-1]))
        )
        self.skipped = 0 if shared < len(held) and state.needs_checkpoint(cache) else shared
        if not self.skipped:
            cache, shared = self._after_miss()
        elif shared < len(held):
            stock.trim_prompt_cache(cache, len(held) - shared)
        reply: list[int] = []
        yield from self._generate(prompt, cache, shared, reply)
        self._kept[prompt.conversation] = prompt.tokens + reply, cache


class APC(NoCache):
    """mlx-vlm's prefix cache, with its disk tier, through the calls of its own generate path."""

    name = "mlx-vlm APC"

    @staticmethod
    def serves(model: Any) -> bool:
        """Tell whether APC can run the model. Its hybrid layers must be mlx-vlm's own."""
        config = ModelCacheConfig.from_model(model)
        plain = config.supports_full_block_slicing() and not any(
            c.members for c in config.layer_configs
        )
        return plain and importlib.util.find_spec("mlx_vlm") is not None

    def start(self) -> None:
        self._apc = importlib.import_module("mlx_vlm.apc")
        budget = self.setting.budget_nbytes
        self._manager = self._apc.APCManager(
            disk=self._apc.DiskBlockStore(self.setting.folder / self.name),
            overrides={} if budget is None else {"memory_max_gb": budget / (1 << 30)},
        )

    def stop(self) -> None:
        self._manager.close()

    def settle(self) -> None:
        self._manager.disk.flush()

    def fetch(self, tokens: list[int], salt: int = 0) -> tuple[Any, int, list[Any]]:
        plan = self._apc.apc_lookup_plan(
            self._manager,
            tokens,
            extra_hash=salt,
            apc_mode="block",
            safe_lookup_min=0,
            suffix_is_text_only=lambda length: True,
            prefix_has_media=lambda length: False,
        )
        if plan is None:
            return None, 0, []
        blocks = plan["matched_blocks"]
        cache = plan.get("warm_cache") or self._apc.make_warm_kv_cache(blocks, len(tokens) + 1)
        return cache, plan["prefix_len"], blocks

    def commit(
        self, tokens: list[int], cache: Any, skipped: int, blocks: list[Any], salt: int = 0
    ) -> None:
        how = {"skip_first_n_tokens": skipped, "blocks_in_use": blocks, "extra_hash": salt}
        self._apc.commit_prefix_blocks(self._manager, cache, tokens, **how)

    def stream(self, prompt: BenchRequest) -> Iterator[int]:
        cache, self.skipped, blocks = self.fetch(prompt.tokens, prompt.salt)
        cache, position = (cache, self.skipped) if self.skipped else self._after_miss()
        reply: list[int] = []
        yield from self._generate(prompt, cache, position, reply)
        self.commit(prompt.tokens + reply, cache, self.skipped, blocks, prompt.salt)
