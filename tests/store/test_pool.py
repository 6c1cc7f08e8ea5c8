"""The buffers of evicted residents go back to the system, and do not stay in MLX's pool."""

import mlx.core as mx
import psutil
import pytest

from mlx_cache import CacheEngine
from tests.support import prefilled, shared, tokens


def run_short_of_memory(engine, monkeypatch):
    short = psutil.virtual_memory()._replace(available=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: short)
    engine._manager._next_look = 0
    engine._manager.fit_memory(0)


WAYS = {
    "the system is short": run_short_of_memory,
    "trimming": lambda engine, _: engine._manager.store.shrink(0),
    "clearing": lambda engine, _: engine._manager.store.clear(),
    "closing": lambda engine, _: engine.close(),
}


def with_a_resident(**options):
    engine = CacheEngine(shared("llama"), **options)
    engine.prefill(tokens(200))
    assert engine.stats()["residents"] == 1
    mx.synchronize()
    mx.clear_cache()
    return engine


@pytest.mark.parametrize("way", WAYS)
def test_evicting_a_resident_empties_the_pool(way, monkeypatch):
    engine = with_a_resident()
    nbytes, before = engine.stats()["resident_bytes"], mx.get_active_memory()
    WAYS[way](engine, monkeypatch)
    assert mx.get_active_memory() <= before - 0.9 * nbytes  # the rest is its tokens
    assert mx.get_cache_memory() == 0


def test_so_does_a_commit_that_needs_its_room_and_no_other():
    limit, other = with_a_resident().stats()["memory_bytes"], tokens(200, 1)
    cache = prefilled(shared("llama"), other)
    for times, is_emptied in [(1.2, True), (3, False)]:
        engine = with_a_resident(memory_limit=int(times * limit))
        mx.eval(mx.zeros(1 << 20))  # which is freed into the pool at once
        mx.synchronize()
        engine.commit(other, cache)
        assert (mx.get_cache_memory() < 4 << 20) == is_emptied
