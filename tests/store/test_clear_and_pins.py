import threading

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from mlx_cache import CacheError
from mlx_cache.store import StoredTurn, restoring
from mlx_cache.store.tiers.base import Label, TierError
from mlx_cache.store.tiers.disk import DiskTier, upkeep
from mlx_cache.store.tiers.entry import stored_prefixes
from mlx_cache.store.tiers.remote import RemoteTier
from tests.store.support import cached, chain, commit, new_store
from tests.support import entry_files

A, B = list(range(10, 20)), list(range(30, 40))


def test_clear_leaves_nothing_and_the_store_goes_on(tmp_path):
    store = new_store(tiers=[DiskTier(tmp_path)])
    commit(store, A, [9])
    store.pin(chain(A), [9])
    turn = StoredTurn(chain(B).namespace, chain(B).tokens, 5)
    commit(store, B, [10], resident=True, defer=True, turn=turn)
    store.clear()
    store.flush()
    assert (cached(store, A), cached(store, B), store.pins()) == (0, 0, [])
    assert not store.conversations.knows(chain(B), 5)
    stats = store.stats()
    names = "memory_bytes memory_blocks memory_checkpoints residents disk_files"
    assert {stats[name] for name in names.split()} == {0}
    assert [*entry_files(tmp_path), *tmp_path.rglob("*.pin")] == []
    commit(store, A)
    assert (cached(store, A), store.check()) == (10, [])


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_pruned_prompt_leaves_nothing_in_the_blocks_that_it_shared(tmp_path):
    store = new_store(tiers=[disk := DiskTier(tmp_path)])
    commit(store, A, [4], label=Label("m", "secret end", "secret start", prompt_tokens=len(A)))
    commit(store, A[:8] + B)
    store.flush()
    own = chain(A).block(2)
    traces = (b"secret end", b"secret start", own.tokens)
    assert all(trace in on_disk(tmp_path) for trace in traces)
    upkeep.prune(disk.folder, among={own.key})
    assert not any(trace in on_disk(tmp_path) for trace in traces)
    assert cached(new_store(tiers=[DiskTier(tmp_path)]), A) == 8


@pytest.mark.parametrize("how", ["unpin", "prune"])
def test_notes_go_with_their_pin_and_with_the_last_entry(how, tmp_path):
    store, key = new_store(tiers=[disk := DiskTier(tmp_path)]), chain(A).key
    commit(store, A)
    commit(store, B)
    store.notes.write(key, "of the pin", is_lasting=True)
    store.notes.write(b"chat", "of a chat")
    store.pin(chain(A))
    assert len(disk.notes([key, b"chat"])) == 2
    if how == "unpin":
        upkeep.unpin(disk.folder, key)
    else:
        upkeep.prune(disk.folder, among={key}, pinned_too=True)
    assert list(disk.notes([key, b"chat"])) == [b"chat"]
    upkeep.prune(disk.folder, max_nbytes=0, pinned_too=True)
    assert b"of a chat" not in on_disk(tmp_path)


def test_clear_gives_up_queued_writes(tmp_path, monkeypatch):
    store, go, written = new_store(tiers=[DiskTier(tmp_path)]), threading.Event(), []
    writer = store.writers[0]
    writer.submit(lambda: go.wait(10))
    commit(store, A)
    wait = writer.wait
    monkeypatch.setattr(writer.tier, "put", lambda *given: written.append(given) or 0)
    monkeypatch.setattr(writer, "wait", lambda: go.set() or wait())
    store.clear()
    store.flush()
    assert written == []


def test_a_restore_that_is_under_way_outlasts_a_clear(monkeypatch):
    store, place_rows = new_store(), restoring.place_rows
    commit(store, A, [9])
    monkeypatch.setattr(restoring, "place_rows", lambda *a: store.clear() or place_rows(*a))
    assert cached(store, A, True) == 9
    assert (store.memory.nbytes, store.check()) == (0, [])


def test_clear_beside_threads_that_commit_and_restore(tmp_path):
    store, errors = new_store(tiers=[DiskTier(tmp_path)]), []

    def work(tokens):
        try:
            for _ in range(30):
                commit(store, tokens, [9], defer=True)
                cached(store, tokens, True)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=[tokens]) for tokens in (A, B)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        store.clear()
    assert (errors, store.check(), store.damaged) == ([], [], 0)


def test_clear_leaves_the_remote_alone(redis_server):
    store = new_store(tiers=[RemoteTier(redis_server.url)])
    commit(store, A)
    store.flush()
    store.clear()
    assert (store.memory.nbytes, cached(store, A)) == (0, 10)


def test_a_disk_that_cannot_be_cleared_is_an_error(tmp_path, monkeypatch):
    def refuse(action):
        raise TierError("read-only file system")

    store = new_store(tiers=[DiskTier(tmp_path)])
    monkeypatch.setattr(store.writers[0].tier.folder, "change", refuse)
    with pytest.raises(CacheError, match="not cleared: read-only"):
        store.clear()


@pytest.mark.parametrize("on_disk", [False, True])
def test_pins_are_listed_once_each_at_their_own_length(on_disk, tmp_path):
    def listed(store):
        return sorted((pin.tokens, pin.id, pin.bytes > 0) for pin in store.pins())

    store = new_store(tiers=[DiskTier(tmp_path)] if on_disk else [])
    for tokens in (A[:5], A):
        commit(store, tokens)
        store.pin(chain(tokens))
    commit(store, [*A, *B])  # whose blocks take the place of both pins' last ones
    store.flush()
    expected = [(len(each), chain(each).key.hex()[:12], True) for each in (A[:5], A)]
    assert listed(store) == expected
    if on_disk:
        assert listed(new_store(tiers=[DiskTier(tmp_path)])) == expected
    store.unpin(chain(A))
    assert listed(store) == expected[:1]


sequences = st.lists(st.sampled_from([0, 1, 256, -1]), min_size=1, max_size=5)


@seed(0)
@given(st.lists(sequences, max_size=30), sequences)
def test_the_walk_through_sorted_siblings_finds_every_prefix(stored, wanted):
    known = {chain(each).tokens for each in stored}
    found = stored_prefixes(
        chain(wanted).tokens, lambda bound: max((t for t in known if t <= bound), default=None)
    )
    assert found == [n for n in range(len(wanted), 0, -1) if wanted[:n] in stored]
