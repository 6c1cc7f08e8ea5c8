"""What finding a prompt costs, as the store grows."""

import argparse
import functools
import tempfile
from collections.abc import Callable

from mlx_lm.models.cache import LRUPromptCache

from mlx_cache.api.cache_engine import CacheEngine
from mlx_cache.bench.report import Cell, Progress, Table, in_turn, milliseconds
from mlx_cache.bench.store.synthetic import Synthetic
from mlx_cache.errors import CacheError

_TOKENS = 32_768
_BLOCKS_A_PROMPT = 10


def time_lookups(args: argparse.Namespace, progress: Progress) -> Table:
    synthetic = Synthetic(layers=1, heads=1, head_dim=2)  # so that rows cost next to nothing
    stored = list(range(1, _TOKENS + 1))
    matching, parting = [*stored, 0], [*stored[:1024], *[0] * (_TOKENS - 1024)]
    table = Table(
        f"Fetching a {_TOKENS:,}-token prompt",
        note="In milliseconds. The parting prompt leaves the stored one at token 1,024. "
        "LRUPromptCache holds only the one prompt, which is its best case.",
    )
    lru = LRUPromptCache()
    lru.insert_cache("model", stored, synthetic.cache(_TOKENS))
    filler, count = synthetic.cache(256 * _BLOCKS_A_PROMPT), _TOKENS // 256
    with tempfile.TemporaryDirectory() as folder:
        engine = CacheEngine(
            synthetic.model, cache_dir=folder, memory_limit=1 << 40, disk_limit=1 << 40
        )
        engine.commit(stored, synthetic.cache(_TOKENS))
        calls = {
            "matching": lambda: engine.fetch(matching),
            "parting": lambda: engine.fetch(parting),
            "LRU matching": lambda: lru.fetch_nearest_cache("model", matching),
            "LRU parting": lambda: lru.fetch_nearest_cache("model", parting),
        }
        timers = {name: functools.partial(_timed, engine, call) for name, call in calls.items()}
        for size in sorted({min(1000, args.blocks), args.blocks}):
            progress(f"Lookups among {size:,} blocks")
            while count < size:
                engine.commit([_TOKENS + count] * 256 * _BLOCKS_A_PROMPT, filler)
                engine.flush()  # each commit scans the write queue, so keep it short
                count += _BLOCKS_A_PROMPT
            engine.flush()
            found = [engine.fetch(prompt).reuse.cached_tokens for prompt in (matching, parting)]
            if found != [_TOKENS, 1024]:
                raise CacheError(f"expected hits of {_TOKENS} and 1024 tokens, not {found}")
            stats = engine.stats()
            row: dict[str, Cell] = {
                "blocks": f"{stats['disk_files']:,}",
                "held MB": stats["memory_bytes"] / 1e6,
                **in_turn(timers, args.repeats),
            }
            table.rows.append(row)
        engine.close()
    return table


def _timed(engine: CacheEngine, call: Callable[[], object]) -> float:
    elapsed = milliseconds(call)
    engine.flush()
    return elapsed
