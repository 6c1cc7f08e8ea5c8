import logging
import os
import random
import shutil
import stat

import pytest

from mlx_cache import CacheEngine, InputError
from mlx_cache.store.tiers.base import TierError
from mlx_cache.store.tiers.disk import DiskTier, files, upkeep
from mlx_cache.store.tiers.disk.index import Index
from tests import zoo
from tests.store.support import cached, chain, commit, fetch
from tests.store.tiers.support import A, opened, save, with_edited_header
from tests.support import ask, entry_files, flip_bit, folder_nbytes, python, shared, tokens

pytestmark = pytest.mark.usefixtures("children_without_torch")

PRELUDE = """
import os, sys
from mlx_cache.store.tiers.disk import DiskTier
from tests.store.support import *
A = list(range(10, 22))
"""


def file_of(folder, entry):
    return files.Files(folder).root / f"{entry.key.hex()}.safetensors"


def replace_with(make):
    def damage(path, others):
        path.unlink()
        make(path, others)

    return damage


DAMAGE = {
    "payload bit": lambda path, _: flip_bit(path, -9),
    "header bit": lambda path, _: flip_bit(path, 140),
    "truncated": lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path, _: path.write_bytes(b""),
    "missing": lambda path, _: path.unlink(),
    "swapped": lambda path, others: shutil.copyfile(others[0], path),
    "foreign": lambda path, _: path.write_text("a shopping list"),
    "link": replace_with(lambda path, others: path.symlink_to(others[0])),
    "pipe": replace_with(lambda path, _: os.mkfifo(path)),
}


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("name", ["llama", zoo.full("qwen3_next")])
@pytest.mark.slow
def test_with_every_file_damaged_the_answer_is_right_and_one_request_heals(tmp_path, name, how):
    model, prompt, folder = shared(name), tokens(40), tmp_path / "cache"
    with CacheEngine(model, cache_dir=folder, block_size=16) as engine:
        ask(engine, model, prompt)
    save(tmp_path / "elsewhere", A)
    for path in entry_files(folder):
        DAMAGE[how](path, entry_files(tmp_path / "elsewhere"))
    with CacheEngine(model, cache_dir=folder, block_size=16) as engine:
        assert engine.check() != []
        _, reuse = ask(engine, model, prompt)
        assert (reuse.cached_tokens, reuse.reason[:7]) == (0, "damaged")
        assert engine.stats()["damaged"] >= 3
    assert (
        ask(CacheEngine(model, cache_dir=folder, block_size=16), model, prompt)[1].cached_tokens
        == 39
    )


@pytest.mark.parametrize("how", ["deleted", "garbage", "truncated", "emptied"])
def test_a_lost_index_is_rebuilt_from_the_files_with_their_pins(tmp_path, how):
    store = opened(tmp_path)
    commit(store, A, [11])
    store.pin(chain(A), [11])
    store.close()
    index = files.Files(tmp_path).index
    data = index.read_bytes()
    index.unlink()
    if how != "deleted":
        index.write_bytes({"garbage": b"x" * 5000, "truncated": data[:3000], "emptied": b""}[how])
    store = opened(tmp_path, limit=1)
    assert cached(store, A, True) == 11
    assert store.stats()["disk_index_rebuilds"] == 1
    assert store.check() == []


@pytest.mark.full
def test_no_flipped_bit_in_the_index_gives_a_wrong_hit_or_outlasts_a_repair(tmp_path):
    save(tmp_path / "sound", A, [3, 11])
    data = files.Files(tmp_path / "sound").index.read_bytes()
    for offset in random.Random(0).sample([at for at, byte in enumerate(data) if byte], 150):
        folder = shutil.copytree(tmp_path / "sound", tmp_path / str(offset))
        flip_bit(files.Files(folder).index, offset)
        store = opened(folder)
        fetch(store, [*A[:10], 1])
        fetch(store, A, True)
        commit(store, A, [3, 11])
        store.flush()
        store.writers[0].tier.check(repair=True)
        assert store.check() == [], offset
        store.close()
        assert cached(opened(folder), A, True) == 11, offset


def test_a_newer_format_is_a_miss_and_is_left_alone(tmp_path):
    save(tmp_path, A)
    path = file_of(tmp_path, chain(A).block(1))
    newer = with_edited_header(
        path.read_bytes(), lambda header: header["__metadata__"].update(version="2")
    )
    path.write_bytes(newer)
    store = opened(tmp_path)
    assert cached(store, A) == 4
    commit(store, A)
    store.flush()
    disk = store.writers[0].tier
    assert disk.check(repair=True) == []
    upkeep.clear(disk.folder)
    assert entry_files(tmp_path) == [path]
    assert path.read_bytes() == newer


KILL_AT_NTH_CALL = """
from mlx_cache.store.tiers.disk.files import Files
from mlx_cache.store.tiers.disk.index import Index
left = int(sys.argv[2])
def fatal(owner, name):
    call = getattr(owner, name)
    def counted(*args, **kwargs):
        global left
        if (left := left - 1) < 0:
            os.kill(os.getpid(), 9)
        return call(*args, **kwargs)
    setattr(owner, name, counted)
store = new_store(tiers=[DiskTier(sys.argv[1])])
for owner, names in [(os, "replace unlink"), (Files, "write settle"), (Index, "add remove")]:
    for name in names.split():
        fatal(owner, name)
commit(store, A, [12])
"""


@pytest.mark.slow
def test_a_kill_at_any_step_of_a_write_keeps_all_that_was_flushed(tmp_path):
    for step in range(100):
        folder = tmp_path / str(step)
        save(folder, A[:6], [6])
        status = python(PRELUDE + KILL_AT_NTH_CALL, folder, step, check=False).returncode
        store = opened(folder)
        assert cached(store, A, True) in (6, 12)
        assert store.check() == []
        assert not list(folder.rglob("*.tmp"))
        if status == 0:
            break
        assert status == -9
    assert 10 < step < 99


def test_a_normal_exit_writes_the_queue(tmp_path):
    slow = "put = DiskTier.put; import time; DiskTier.put = lambda *a: time.sleep(0.5) or put(*a)\n"
    python(PRELUDE + slow + "commit(new_store(tiers=[DiskTier(sys.argv[1])]), A)", tmp_path)
    assert cached(opened(tmp_path), A) == 12


def test_a_full_disk_gives_one_warning(tmp_path):
    code = """
import resource, signal
store = new_store(tiers=[DiskTier(sys.argv[1])])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
for n in range(3):
    commit(store, [n, *A])
    store.flush()
    assert cached(store, [n, *A]) == 13
"""
    assert python(PRELUDE + code, tmp_path).stderr.count("going on without the disk cache") == 1
    assert opened(tmp_path).check() == []
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_read_only_folder_still_serves_and_gives_one_warning(tmp_path):
    code = """
import shutil, tempfile
folder = shutil.copytree(sys.argv[1], tempfile.mkdtemp(), dirs_exist_ok=True)
new_store(tiers=[DiskTier(sys.argv[1])])  # imports all that it needs while it may
for root, _, names in os.walk(folder):
    for path in [root, *(f"{root}/{name}" for name in names)]:
        os.chmod(path, 0o555)
user = os.geteuid()
os.seteuid(user or 65534)
store = new_store(tiers=[DiskTier(folder)])
for n in range(3):
    assert fetch(store, A).tier == "disk"
    commit(store, [n, *A])
    store.flush()
os.seteuid(user)
for root, _, _ in os.walk(folder):
    os.chmod(root, 0o700)
shutil.rmtree(folder)
"""
    save(tmp_path, A)
    assert len(python(PRELUDE + code, tmp_path).stderr.splitlines()) == 1


def test_a_folder_deleted_in_use_gives_one_warning_and_fills_again(tmp_path, caplog):
    store = opened(tmp_path / "cache")
    commit(store, A)
    store.flush()
    shutil.rmtree(tmp_path / "cache")
    for _ in range(2):
        assert cached(store, A) == 12
        commit(store, A)
        store.flush()
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert cached(opened(tmp_path / "cache"), A) == 12


def test_the_limit_bounds_the_whole_folder_for_all_models_and_spares_pins(tmp_path):
    limit = 400_000
    engines = [
        CacheEngine(shared(n), cache_dir=tmp_path, disk_limit=limit, block_size=16)
        for n in ("llama", "qwen3_next")
    ]
    engines[0].prefill(tokens(64, 99), pin=True)
    for turn in range(12):
        engine = engines[turn % 2]
        engine.prefill(tokens(90, turn))
        engine.flush()
        assert folder_nbytes(tmp_path) <= limit
        assert engine.check() == []
    assert folder_nbytes(tmp_path) > limit / 2
    restarted = CacheEngine(shared("llama"), cache_dir=tmp_path, block_size=16)
    assert restarted.fetch(tokens(64, 99)).reuse.cached_tokens == 63
    assert restarted.fetch(tokens(90, 0)).reuse.reason.startswith("evicted")


def test_eviction_takes_the_least_recently_used_leaves(tmp_path):
    old, new = [1, *range(100, 159)], [2, *range(100, 159)]
    for sequence in (new, old):
        save(tmp_path, sequence)
    store = opened(tmp_path)
    fetch(store, new)
    store.flush()
    folder = store.writers[0].tier.folder
    upkeep.prune(folder, max_nbytes=folder_nbytes(tmp_path) - 4000)
    left = cached(store, old)
    assert 0 < left < 60 == cached(store, new)
    assert len(entry_files(tmp_path)) == 15 + left // 4


def test_a_long_prompt_needs_few_open_files(tmp_path):
    code = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
store = new_store(0, [DiskTier(sys.argv[1])])
commit(store, list(range(2000)))
assert cached(store, list(range(2000))) == 2000 and store.check() == []
"""
    python(PRELUDE + code, tmp_path)


def test_only_the_owner_can_read_the_folder(tmp_path):
    store = opened(tmp_path / "my cache?#%")
    commit(store, A)
    store.pin(chain(A))
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o700, 0o600}


def test_verify_reconciles_files_and_index(tmp_path):
    save(tmp_path, A)
    save(tmp_path / "other", [7, 8])
    shutil.copy(entry_files(tmp_path / "other")[0], files.Files(tmp_path).root)
    shutil.rmtree(tmp_path / "other")
    file_of(tmp_path, chain(A).block(1)).unlink()
    disk = DiskTier(tmp_path)
    found = [problem.partition(" ")[2] for problem in disk.check()]
    assert found == ["is in the index, but missing", "is not in the index"]
    assert len(disk.check(repair=True)) == 2
    assert disk.check() == []
    assert len(entry_files(tmp_path)) == 2  # the block below the lost one went too
    assert cached(opened(tmp_path), [7, 8]) == 2


def test_a_folder_that_is_a_file_is_named(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path in ("notes", "notes/below"):
        with pytest.raises(InputError, match="notes is a file"):
            DiskTier(tmp_path / path)


def test_a_stuck_writer_costs_one_wait_and_no_hit(tmp_path, monkeypatch):
    save(tmp_path, A)
    monkeypatch.setattr(files, "_LOCK_TIMEOUT_S", 0.01)
    with files.Files(tmp_path).locked():
        store = opened(tmp_path)
        assert store.stats()["disk_faults"] == 0
        assert cached(store, A) == 12
        store.flush()
        monkeypatch.setattr(files.time, "sleep", pytest.fail)
        with pytest.raises(TierError, match="lock"):
            store.writers[0].tier.touch([chain(A).block(0)], 1)
    commit(store, [1, *A])
    store.flush()
    assert cached(opened(tmp_path), [1, *A]) == 13


def test_verify_reports_an_index_that_it_had_to_rebuild(tmp_path):
    save(tmp_path, A)
    files.Files(tmp_path).index.unlink()
    assert ["rebuilt" in problem for problem in DiskTier(tmp_path).check()] == [True]


def test_a_file_that_vanishes_during_a_repair_is_one_more_problem(tmp_path, monkeypatch):
    store = opened(tmp_path)
    commit(store, A)
    store.flush()
    tier, victim = store.writers[0].tier, entry_files(tmp_path)[0]
    row_of = tier.folder.row_of
    monkeypatch.setattr(
        tier.folder, "row_of", lambda *a: victim.unlink(missing_ok=True) or row_of(*a)
    )
    (problem,) = tier.check(repair=True)
    assert victim.name in problem
    assert tier.check() == []


def test_a_process_forked_during_a_write_does_not_keep_the_lock(tmp_path):
    folder, (wait, release) = files.Files(tmp_path), os.pipe()
    with folder.locked():
        if (child := os.fork()) == 0:
            os.read(wait, 1)
            os._exit(0)
    try:
        assert not folder.is_locked()
    finally:
        os.write(release, b"x")
        os.waitpid(child, 0)


def test_a_full_folder_whose_times_lie_in_the_future_still_takes_new_entries(tmp_path):
    save(tmp_path, [1, *range(100, 699)])
    folder = DiskTier(tmp_path).folder
    store = opened(tmp_path, limit=folder.read(folder.nbytes) + 20_000)
    store.writers[0].tier.folder.change(lambda index: index.backdate(0, 1 << 62))
    commit(store, [2, *range(100, 159)])
    store.close()
    assert cached(opened(tmp_path), [2, *range(100, 159)]) == 60


def test_an_eviction_between_lookup_and_read_is_no_damage(tmp_path, monkeypatch):
    save(tmp_path, A)
    store = opened(tmp_path)
    tier, open_files = store.writers[0].tier, DiskTier.open
    monkeypatch.setattr(tier, "open", lambda *a: upkeep.clear(tier.folder) and open_files(tier, *a))
    assert str(fetch(store, A).fault).startswith("evicted")
    assert store.stats()["damaged"] == 0


@pytest.mark.parametrize("action", ["pin", "unpin"])
def test_an_interrupted_pin_or_unpin_leaves_a_sound_folder(action, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    store = opened(tmp_path)
    commit(store, A)
    if action == "unpin":
        store.pin(chain(A))
    with monkeypatch.context() as patch:
        patch.setattr(
            *((Index, "set_pinned") if action == "pin" else (files.Files, "remove")), interrupt
        )
        with pytest.raises(KeyboardInterrupt):
            getattr(store, action)(chain(A))
    assert store.check() == []


def test_a_dry_run_of_prune_names_what_prune_removes(tmp_path):
    save(tmp_path, [1, *range(100, 159)])
    folder = DiskTier(tmp_path).folder
    limit = {"max_nbytes": folder.read(folder.nbytes) - 4000}
    planned = upkeep.prune(folder, dry_run=True, **limit)
    assert len(entry_files(tmp_path)) == 15
    assert upkeep.prune(folder, **limit) == planned
    assert 0 < len(entry_files(tmp_path)) == 15 - len(planned) < 15
