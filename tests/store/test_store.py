import itertools
import linecache
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_cache.store import Commit, Query
from mlx_cache.store.retention import Retention
from mlx_cache.store.tiers.base import TierError
from mlx_cache.store.tiers.disk import DiskTier
from mlx_cache.store.tiers.entry import Kind
from tests.store.support import cached, chain, commit, fetch, new_store

A = list(range(10, 22))
B = list(range(50, 62))


def kinds(store):
    return sorted((n.entry.kind, n.entry.end) for n in store.memory.nodes.values())


def test_a_block_is_found_only_under_its_own_prefix_and_namespace():
    store = new_store()
    commit(store, A)
    commit(store, B[:4])
    assert cached(store, B[:4] + A[4:]) == 4
    assert chain(A).block(2).key != chain(A, b"m" * 32).block(2).key


def test_a_shared_prefix_is_held_once_and_a_longer_tail_replaces_the_shorter():
    store = new_store()
    commit(store, A[:9])
    commit(store, A[:11])
    commit(store, A[:10])
    commit(store, [*A[:8], 1])
    assert [end for _, end in kinds(store)] == [4, 8, 9, 11]


def test_a_hybrid_resumes_from_the_deepest_checkpoint_on_its_own_path():
    store = new_store()
    commit(store, A, checkpoints=[3, 8, 11])
    assert [cached(store, A[:n], True) for n in (2, 3, 7, 8, 10, 12)] == [0, 3, 3, 8, 8, 11]
    match = fetch(store, [*A[:10], 1, 1], True).match
    assert (match.matched_tokens, match.cached_tokens) == (10, 8)


def test_superseded_checkpoints_go_first_and_forks_stay():
    store = new_store()
    commit(store, B, checkpoints=[12])
    commit(store, A, checkpoints=[3, 8, 12], retention=Retention(forks=[3], passed=10))
    store.shrink(store.memory.nbytes - 1)
    assert [end for kind, end in kinds(store) if kind is Kind.CHECKPOINT] == [3, 12, 12]
    assert len(kinds(store)) == 6 + 3


def test_rows_do_not_crowd_out_the_only_checkpoint():
    sizing = new_store()
    commit(sizing, A[:8], checkpoints=[8])
    store = new_store(sizing.memory.nbytes + 60)
    commit(store, A, checkpoints=[8, 12])
    assert cached(store, A, True) == 8
    assert store.check() == []


def test_a_resident_is_dropped_before_any_block_that_exists_nowhere_else():
    store = new_store()
    commit(store, B)
    commit(store, A, resident=True)
    store.shrink(store.memory.nbytes - 1)
    assert store.stats()["residents"] == 0
    assert (cached(store, A), cached(store, B)) == (12, 12)


def test_an_old_block_that_is_on_disk_too_makes_way_for_a_resident(tmp_path):
    mx.clear_cache()  # a larger buffer from MLX's pool would make one of the residents larger
    sizing = new_store()
    commit(sizing, A, resident=True)
    store = new_store(sizing.memory.nbytes + 50, [DiskTier(tmp_path)])
    commit(store, B)
    store.flush()
    commit(store, A, resident=True)
    assert store.stats()["residents"] == 1
    assert fetch(store, B).tier == "disk"


def test_unpinning_keeps_what_another_pin_needs(tmp_path):
    store = new_store(tiers=[DiskTier(tmp_path)])
    branch = A[:8] + B[:3]
    for tokens in (A, branch):
        commit(store, tokens)
        assert store.pin(chain(tokens))
    store.unpin(chain(A))
    store.shrink(0)
    assert [end for _, end in kinds(store)] == [4, 8, 11]
    assert store.check() == []
    assert len(list(tmp_path.rglob("*.pin"))) == 3


class SlowDisk(DiskTier):
    def __init__(self, folder):
        super().__init__(folder)
        self.go = threading.Event()

    def put(self, records, used):
        assert self.go.wait(60)
        return super().put(records, used)


def test_writes_happen_behind_the_commit_and_share_its_buffers(tmp_path):
    disk = SlowDisk(tmp_path)
    store = new_store(tiers=[disk])
    commit(store, A)
    commit(store, A)
    assert len({id(record.payload) for record in store.writers[0].queued()}) == 3
    assert store.stats()["memory_bytes"] == store.memory.nbytes
    disk.go.set()
    store.flush()
    assert cached(new_store(tiers=[DiskTier(tmp_path)]), A) == 12


def test_a_commit_waits_for_the_writer_rather_than_pass_the_limit(tmp_path):
    disk = SlowDisk(tmp_path)
    store = new_store(0, [disk])
    committer = threading.Thread(target=commit, args=(store, A))
    committer.start()
    committer.join(0.5)
    assert committer.is_alive()
    disk.go.set()
    committer.join()
    assert store.stats()["memory_bytes"] == 0
    assert cached(store, A) == 12


def test_the_budget_is_hard_and_takes_the_oldest_leaf():
    sizing = new_store()
    commit(sizing, A)
    store = new_store(sizing.memory.nbytes * 4 // 3)
    commit(store, A)
    commit(store, B)
    assert store.check() == []
    assert (cached(store, A), cached(store, B)) == (4, 12)


@pytest.mark.full
def test_an_interrupt_at_any_line_of_a_commit_leaves_a_sound_store(tmp_path):
    def interrupt_once(frame, event, arg):
        place = frame.f_code.co_filename, frame.f_lineno
        # Python cannot be interrupted between a `with` block's last statement and its exit.
        if event == "line" and place not in tried and "with " not in linecache.getline(*place):
            tried.add(place)
            raise KeyboardInterrupt
        return interrupt_once

    def in_the_store(frame, event, arg):
        path = Path(frame.f_code.co_filename)
        is_below_the_lock = path.parent.name == "store" and path.name != "store.py"
        return interrupt_once if is_below_the_lock and "mlx_cache" in path.parts else None

    tried = set()
    for attempt in itertools.count():
        store = new_store(400, [DiskTier(tmp_path / str(attempt))])
        commit(store, B, [12])
        commit(store, A[:6], [6])
        sys.settrace(in_the_store)
        try:
            commit(store, A, [9, 12], resident=True, retention=Retention(passed=9))
            break
        except KeyboardInterrupt:
            assert store.check() == []
            commit(store, A, [12])
            assert cached(store, A, True) == 12
            store.close()
        finally:
            sys.settrace(None)
    assert attempt > 100


@pytest.mark.parametrize("error", [TierError("no room"), ZeroDivisionError()])
def test_a_write_that_raises_costs_no_other_and_is_counted_and_logged(error, tmp_path, caplog):
    class FailingOnce(SlowDisk):
        def put(self, records, used):
            if records[0].entry == chain(A).block(0):
                assert self.go.wait(60)
                raise error
            return super().put(records, used)

    disk = FailingOnce(tmp_path)
    store = new_store(tiers=[disk])
    commit(store, A)
    commit(store, B)
    disk.go.set()
    store.flush()
    restarted = new_store(tiers=[DiskTier(tmp_path)])
    assert (cached(restarted, A), cached(restarted, B)) == (0, 12)
    assert store.stats()["disk_faults"] >= 1
    assert "disk cache" in caplog.text


def test_memory_and_disk_evict_in_the_same_order(tmp_path):
    store = new_store(tiers=[DiskTier(tmp_path)])
    commit(store, A, checkpoints=[3, 9, 11, 12])
    commit(store, B, checkpoints=[5, 12], retention=Retention(passed=10))
    fetch(store, A[:7])
    store.flush()
    on_disk = store.writers[0].tier.folder.read(lambda index: index.victims(1 << 62))
    in_memory = []
    while before := set(store.memory.nodes):
        store.shrink(store.memory.nbytes - 1)
        in_memory += before - set(store.memory.nodes)
    assert in_memory == [row.key for row in on_disk]
    assert len(in_memory) == 12


def test_a_large_restore_shows_nothing_of_what_its_buffers_held_before():
    store, tokens, width = new_store(), list(range(10)), 1 << 15
    rows = mx.random.normal((1, 1, 10, width))
    store.commit(Commit(chain(tokens), {"0.keys": rows}))
    mx.eval([mx.full((12 * width,), mx.nan) for _ in range(4)])  # freed, and so reused next
    with ThreadPoolExecutor(1) as other_thread:
        restore = other_thread.submit(store.restore, Query(chain(tokens), 10, False), None, 2)
    keys = np.array(restore.result().rows["0.keys"])
    assert np.array_equal(keys, np.pad(rows, [(0, 0), (0, 0), (0, 2), (0, 0)]))
