"""What a hit costs, and what sharing saves."""

import argparse
import contextlib
import functools
import gc
import tempfile
import tracemalloc
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import LRUPromptCache, load_prompt_cache, save_prompt_cache

from mlx_cache.api.cache_engine import CacheEngine
from mlx_cache.bench.contestants import APC, Setting
from mlx_cache.bench.report import Progress, Spread, Table, in_turn, milliseconds
from mlx_cache.bench.store.synthetic import Synthetic
from mlx_cache.errors import CacheError
from mlx_cache.layers.state import Cache
from mlx_cache.store.tiers.base import TierError
from mlx_cache.store.tiers.remote import RemoteTier, file_name

_UNLIMITED = 1 << 50
Timer = Callable[[], float]


def time_hits(args: argparse.Namespace, progress: Progress) -> Table:
    hits = _Hits(args, progress)
    hits.in_memory()
    with tempfile.TemporaryDirectory() as folder:
        hits.from_disk(Path(folder))
    if args.remote:
        hits.from_remote(args.remote)
    return hits.table


class _Hits:
    def __init__(self, args: argparse.Namespace, progress: Progress) -> None:
        self._repeats, self._progress = args.repeats, progress
        self._synthetic = synthetic = Synthetic(args.layers)
        self._tokens = list(range(1, args.tokens + 1))
        self._turn, self._source = [*self._tokens, 0], synthetic.cache(args.tokens)
        nbytes = synthetic.token_nbytes * args.tokens
        self.table = Table(
            f"Hits on {args.tokens:,} tokens ({nbytes / 1e6:,.0f} MB)",
            note="Each hit is timed until one more token is appended to every layer and evaluated. "
            "Files are in the page cache, and a restore keeps nothing in memory. A ratio under 1 "
            "is in mlx-cache's favour.",
        )

    def in_memory(self) -> None:
        model, tokens, turn = self._synthetic.model, self._tokens, self._turn
        lru = LRUPromptCache()
        lru.insert_cache("model", tokens, self._source)

        def from_lru(prompt: list[int]) -> Cache:
            return list(lru.fetch_nearest_cache("model", prompt)[0])

        with CacheEngine(model, memory_limit=_UNLIMITED) as engine:

            def next_turn() -> float:
                engine.commit(tokens, self._synthetic.cache(len(tokens)))
                return self._hit(_fetch, engine, turn, "memory")

            self._compare(
                "the next turn of a resident",
                next_turn,
                LRUPromptCache=lambda: self._hit(from_lru, turn),
            )
            branch = [*tokens[: -1 - len(tokens) // 400], 0]  # the last fetch took the resident
            self._compare(
                "a branch from shared blocks",
                lambda: self._hit(_fetch, engine, branch, "memory"),
                LRUPromptCache=lambda: self._hit(from_lru, branch),
            )

        def first_commit() -> float:
            with CacheEngine(model, memory_limit=_UNLIMITED) as new:
                return _timed(new.commit, tokens, self._source)

        def insert() -> float:
            return _timed(LRUPromptCache().insert_cache, "model", tokens, self._source)

        self._compare("committing it all, once", first_commit, LRUPromptCache=insert)

    def from_disk(self, folder: Path) -> None:
        model, stock_file = self._synthetic.model, str(folder / "stock.safetensors")
        save_prompt_cache(stock_file, self._source)
        peers = {"load_prompt_cache": lambda: self._hit(load_prompt_cache, stock_file)}
        if APC.serves(model):
            apc = APC(Setting(model, None, folder))
            apc.commit(self._tokens, self._source, 0, [])

            def from_apc() -> float:
                apc.stop()
                apc.start()
                return self._hit(_from_apc, apc, self._turn)

            try:
                from_apc()
                peers[apc.name] = from_apc
            except CacheError as error:
                self.table.note += f" {error}, and is left out."
        with CacheEngine(model, cache_dir=folder, memory_limit=0, disk_limit=_UNLIMITED) as engine:
            engine.commit(self._tokens, self._source)
            restore = functools.partial(self._hit, _fetch, engine, self._turn, "disk")
            self._compare("a restore from disk", restore, **peers)

    def from_remote(self, url: str) -> None:
        """Time a restore from Redis. Others may use it, so touch only this run's entries."""
        model, model_id = self._synthetic.model, uuid.uuid4().hex
        with CacheEngine(model, remote=url, memory_limit=0, model_id=model_id) as engine:
            tier = RemoteTier(url)
            blocks = list(engine._open(self._tokens, {}).keys.prompt_chain().blocks())
            client, names = tier.client, [file_name(block.key) for block in blocks]
            try:
                engine.commit(self._tokens, self._source)
                restore = functools.partial(self._hit, _fetch, engine, self._turn, "remote")
                bare = {"the bare client": lambda: _timed(_get_all, client, names)}
                self._compare("a restore from a remote", restore, **bare)
            finally:
                engine.flush()
                with contextlib.suppress(TierError):
                    for block in blocks:
                        tier.discard(block)

    def _compare(self, what: str, ours: Timer, **peers: Timer) -> None:
        self._progress(what)
        own, *others = in_turn([ours, *peers.values()], lambda timer, _: timer(), self._repeats)
        for peer, theirs in zip(peers, others, strict=True):
            self.table.rows.append(
                {
                    "what": what,
                    "mlx-cache ms": Spread.of(own),
                    "peer": peer,
                    "peer ms": Spread.of(theirs),
                    "ratio": Spread.of_ratios(own, theirs),
                }
            )

    def _hit(self, fetch: Callable[..., Cache], *arguments: Any) -> float:
        return _timed(lambda: self._synthetic.append(fetch(*arguments)))


def count_memory(args: argparse.Namespace, progress: Progress) -> Table:
    progress("16 prompts that share a prefix")
    synthetic, shared, own = Synthetic(args.layers), 2048, 128
    prompts = [[*range(shared), *[shared + idx] * own] for idx in range(16)]
    distinct = (shared + 16 * own) * synthetic.token_nbytes
    table = Table(
        f"16 prompts that share {shared:,} tokens, and have {own} of their own",
        note="Counted by MLX and tracemalloc. Only mlx-cache has a limit: 1.1× the distinct bytes.",
    )
    engine, lru = CacheEngine(synthetic.model, memory_limit=int(1.1 * distinct)), LRUPromptCache(16)
    caches: dict[str, tuple[Callable[..., Any], Callable[[list[int]], int]]] = {
        "mlx-cache": (engine.commit, lambda prompt: engine.fetch(prompt).reuse.cached_tokens),
        "LRUPromptCache": (
            functools.partial(lru.insert_cache, "model"),
            lambda prompt: len(prompt) - len(lru.fetch_nearest_cache("model", prompt)[1]),
        ),
    }
    for name, (commit, cached) in caches.items():
        gc.collect()
        before = mx.get_active_memory()
        tracemalloc.start()  # which sees NumPy's buffers
        for prompt in prompts:
            commit(prompt, synthetic.cache(len(prompt)))
        held = mx.get_active_memory() - before + tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        hits = sum(cached([*prompt, 0]) == len(prompt) for prompt in prompts)
        table.rows.append(
            {
                "cache": name,
                "whole hits": hits,
                "held MB": held / 1e6,
                "× distinct": held / distinct,
            }
        )
    return table


def _timed(work: Callable[..., object], *arguments: Any) -> float:
    mx.clear_cache()  # as generation does, so that every buffer is a new one
    return milliseconds(work, *arguments)


def _fetch(engine: CacheEngine, prompt: list[int], tier: str) -> Cache:
    hit = engine.fetch(prompt)
    if (hit.reuse.cached_tokens, hit.reuse.tier) != (len(prompt) - 1, tier):
        raise CacheError(f"expected a whole hit from {tier}, not {hit.reuse}")
    return list(hit.cache)


def _from_apc(apc: APC, prompt: list[int]) -> Cache:
    cache, cached, _ = apc.fetch(prompt)
    if cached < len(prompt) - 17:
        raise CacheError(f"{apc.name} restored only {cached} tokens")
    return list(cache)


def _get_all(client: Any, keys: list[bytes]) -> Any:
    pipeline = client.pipeline(transaction=False)
    for key in keys:
        pipeline.get(key)
    if not all(files := pipeline.execute()):
        raise CacheError("the remote has lost some of the benchmark's blocks")
    return files
