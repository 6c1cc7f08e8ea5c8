"""Writing behind the conversation."""

import gc
import threading
import time

import pytest

from mlx_cache.store import writer
from mlx_cache.store.retention import Retention
from mlx_cache.store.tiers.base import TierError
from mlx_cache.store.tiers.disk import DiskTier
from tests.store.support import cached, commit, new_store
from tests.support import python

A = list(range(10, 21))  # two whole blocks, and a tail
B = list(range(50, 61))


def on_disk(folder, tokens, checkpointed=False):
    store = new_store(tiers=[DiskTier(folder)])
    found = cached(store, tokens, checkpointed)
    store.close()
    return found


def await_on_disk(folder, tokens, checkpointed=False):
    deadline = time.monotonic() + 30
    while on_disk(folder, tokens, checkpointed) < len(tokens):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def store(tmp_path):
    store = new_store(tiers=[DiskTier(tmp_path)])
    yield store
    store.close()


def test_whole_blocks_go_at_once_and_what_the_next_turn_replaces_never_does(store, tmp_path):
    commit(store, A[:9], [9], defer=True)
    commit(store, A, [11], defer=True, retention=Retention(passed=10, gap_tokens=99))
    store.writers[0].wait()
    assert (on_disk(tmp_path, A), on_disk(tmp_path, A, True)) == (8, 0)
    store.flush()
    assert on_disk(tmp_path, A, True) == 11
    assert store.stats()["disk_bytes_written"] == sum(
        path.stat().st_size for path in tmp_path.rglob("*.safetensors")
    )
    assert store.stats()["disk_files"] == 4


def test_the_disk_keeps_a_passed_checkpoint_until_it_has_the_next(store, tmp_path):
    commit(store, A[:9], [9])
    commit(store, A, [11], defer=True, retention=Retention(passed=10, gap_tokens=99))
    store.writers[0].wait()
    assert on_disk(tmp_path, A, True) == 9
    store.flush()
    assert (on_disk(tmp_path, A, True), on_disk(tmp_path, A[:10], True)) == (11, 0)


def test_deferred_entries_are_written_after_the_delay(store, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "WRITE_DELAY_S", 0.05)
    commit(store, A, [11], defer=True)
    await_on_disk(tmp_path, A, True)


def test_deferred_entries_are_written_when_memory_evicts_them(store, tmp_path):
    commit(store, A, [11], defer=True)
    store.shrink(0)
    store.writers[0].wait()
    assert on_disk(tmp_path, A, True) == 11


def test_deferred_entries_are_written_when_the_store_is_dropped(tmp_path):
    commit(new_store(tiers=[DiskTier(tmp_path)]), A, [11], defer=True)
    gc.collect()
    await_on_disk(tmp_path, A, True)


@pytest.mark.parametrize("when", ["work()", "import atexit; atexit.register(work)"])
def test_deferred_entries_are_written_at_a_normal_exit(when, tmp_path):
    code = f"""
import sys
from mlx_cache.store import writer
from mlx_cache.store.tiers.disk import DiskTier
from tests.store.support import *
writer.WRITE_DELAY_S = 9999
store = new_store(tiers=[DiskTier(sys.argv[1])])
work = lambda: commit(store, {A}, [11], defer=True)
{when}
"""
    python(code, tmp_path)
    assert on_disk(tmp_path, A, True) == 11


@pytest.mark.parametrize("prompted_by", ["flush", "another commit"])
def test_what_memory_still_holds_is_written_when_the_tier_is_back(prompted_by, tmp_path):
    class Flaky(DiskTier):
        is_down = True

        def put(self, records, used):
            if self.is_down:
                raise TierError("it is full")
            return super().put(records, used)

    disk = Flaky(tmp_path)
    store = new_store(tiers=[disk])
    commit(store, A, [11])
    store.flush()
    assert on_disk(tmp_path, A) == 0
    disk.is_down = False
    store.flush() if prompted_by == "flush" else commit(store, B)
    await_on_disk(tmp_path, A, True)
    store.close()


def test_full_memory_evicts_a_little_rather_than_wait_for_a_stalled_remote(tmp_path):
    class Stalled(DiskTier):
        is_local, go = False, threading.Event()

        def put(self, records, used):
            assert self.go.wait(30)
            return super().put(records, used)

    remote, sizing = Stalled(tmp_path), new_store()
    commit(sizing, A)
    store = new_store(sizing.memory.nbytes * 8, [remote])
    for first in range(8):
        commit(store, [first, *B[1:]], persist=False)
    for length in (9, 10, 11):  # each replaces a tail block that the queue still holds
        commit(store, A[:length])
    assert store.stats()["disk_faults"] == 0
    assert store.stats()["memory_bytes"] <= store.memory.limit
    remote.go.set()
    store.close()
