"""What a hit costs, and what sharing saves."""

import argparse
import contextlib
import functools
import gc
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import LRUPromptCache, load_prompt_cache, save_prompt_cache

from mlx_cache.bench.contestants import APC, Setting
from mlx_cache.bench.report import Cell, Progress, Table, in_turn, milliseconds
from mlx_cache.bench.store.synthetic import Synthetic
from mlx_cache.compat import require
from mlx_cache.engine.cache_engine import CacheEngine
from mlx_cache.errors import CacheError
from mlx_cache.layers.state import Cache

_UNLIMITED = 1 << 50
Timer = Callable[[], float]


def time_hits(args: argparse.Namespace, progress: Progress) -> Table:
    synthetic, tokens = Synthetic(args.layers), list(range(1, args.tokens + 1))
    table = Table(
        f"Hits on {args.tokens:,} tokens ({synthetic.token_nbytes * args.tokens / 1e6:,.0f} MB)",
        note="Each hit is timed until one more token is appended to every layer and evaluated. "
        "Files are in the page cache, and a restore keeps nothing in memory. APC runs if it is "
        "installed and restores that much. A ratio under 1 is in mlx-cache's favour.",
    )

    def compare(what: str, ours: Timer, peers: dict[str, Timer]) -> None:
        progress(what)
        times = in_turn({"ours": ours, **peers}, args.repeats)
        for peer in peers:
            figures: dict[str, Cell] = {
                "mlx-cache ms": times["ours"],
                "peer": peer,
                "peer ms": times[peer],
            }
            table.rows.append(
                {"what": what, **figures, "ratio": times["ours"].median / times[peer].median}
            )

    def timed(fetch: Callable[[], Cache]) -> float:
        mx.clear_cache()  # as generation does, so that every buffer is a new one
        started = time.perf_counter()
        cache = synthetic.append(fetch())
        elapsed = time.perf_counter() - started
        del cache
        return elapsed * 1e3

    def fetch(engine: CacheEngine, prompt: list[int], tier: str) -> Cache:
        hit = engine.fetch(prompt)
        if (hit.reuse.cached_tokens, hit.reuse.tier) != (len(prompt) - 1, tier):
            raise CacheError(f"expected a whole hit from {tier}, not {hit.reuse}")
        return list(hit.cache)

    with tempfile.TemporaryDirectory() as name:
        folder, turn = Path(name), [*tokens, 0]
        engine = CacheEngine(synthetic.model, memory_limit=_UNLIMITED)
        lru, source = LRUPromptCache(), synthetic.cache(args.tokens)
        lru.insert_cache("model", tokens, source)

        def next_turn() -> float:
            engine.commit(tokens, synthetic.cache(args.tokens))
            return timed(lambda: fetch(engine, turn, "memory"))

        def from_lru(prompt: list[int]) -> dict[str, Timer]:
            return {
                "LRUPromptCache": lambda: timed(lambda: lru.fetch_nearest_cache("model", prompt)[0])
            }

        compare("the next turn of a resident", next_turn, from_lru(turn))
        branch = [*tokens[: -1 - args.tokens // 400], 0]  # the last fetch took the resident away
        compare(
            "a branch from shared blocks",
            lambda: timed(lambda: fetch(engine, branch, "memory")),
            from_lru(branch),
        )
        engine.close()

        def first_commit() -> float:
            with CacheEngine(synthetic.model, memory_limit=_UNLIMITED) as new:
                return milliseconds(lambda: new.commit(tokens, source))

        insert = {
            "LRUPromptCache": lambda: milliseconds(
                lambda: LRUPromptCache().insert_cache("model", tokens, source)
            )
        }
        compare("committing it all, once", first_commit, insert)

        with CacheEngine(
            synthetic.model, cache_dir=folder, memory_limit=0, disk_limit=_UNLIMITED
        ) as disk:
            disk.commit(tokens, source)
            save_prompt_cache(stock_file := str(folder / "stock.safetensors"), source)
            peers = {"load_prompt_cache": lambda: timed(lambda: load_prompt_cache(stock_file))}
            if APC.serves(synthetic.model):
                apc = APC(Setting(synthetic.model, None, folder))
                apc.commit(tokens, source, 0, [])

                def from_apc() -> float:
                    apc.stop()
                    apc.start()
                    return timed(lambda: _from_apc(apc, turn))

                with contextlib.suppress(CacheError):  # it declines a large restore
                    from_apc()
                    peers[apc.name] = from_apc
            compare("a restore from disk", lambda: timed(lambda: fetch(disk, turn, "disk")), peers)

        if args.remote:
            client = require("redis", extra="remote", purpose="--remote").Redis.from_url(
                args.remote
            )
            before = set(client.scan_iter("mlx-cache:*"))
            with CacheEngine(
                synthetic.model, remote=args.remote, memory_limit=0, model_id=uuid.uuid4().hex
            ) as remote:
                remote.commit(tokens, source)
                written = set(client.scan_iter("mlx-cache:*")) - before
                bare = functools.partial(
                    _get_all, client, [key for key in written if b":file:" in key]
                )
                peers = {"the bare client": lambda: milliseconds(bare)}
                compare(
                    "a restore from a remote",
                    lambda: timed(lambda: fetch(remote, turn, "remote")),
                    peers,
                )
            client.unlink(*written)
    return table


def count_memory(args: argparse.Namespace, progress: Progress) -> Table:
    progress("16 prompts that share a prefix")
    synthetic, shared, own = Synthetic(args.layers), 2048, 128
    prompts = [[*range(shared), *[shared + idx] * own] for idx in range(16)]
    distinct = (shared + 16 * own) * synthetic.token_nbytes
    table = Table(
        f"16 prompts that share {shared:,} tokens, and have {own} of their own",
        note="By mx.get_active_memory. Only mlx-cache has a limit: 1.1× the distinct bytes.",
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
        for prompt in prompts:
            commit(prompt, synthetic.cache(len(prompt)))
        held = mx.get_active_memory() - before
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


def _from_apc(apc: APC, prompt: list[int]) -> Cache:
    cache, cached, _ = apc.fetch(prompt)
    if cached < len(prompt) - 17:
        raise CacheError(f"{apc.name} restored only {cached} tokens")
    return list(cache)


def _get_all(client: Any, keys: list[bytes]) -> Any:
    pipeline = client.pipeline(transaction=False)
    for key in keys:
        pipeline.get(key)
    return pipeline.execute()
