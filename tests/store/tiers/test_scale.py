"""Lookups stay flat and upkeep linear. Work is counted: lines of Python, and SQLite's steps."""

import shutil

import pytest

from mlx_cache.store.tiers.disk import DiskTier, listing, upkeep
from mlx_cache.store.tiers.disk.index import Index
from tests.store.support import new_store
from tests.store.tiers import crowd
from tests.store.tiers.support import Meter
from tests.support import entry_files, flip_bit

SMALL, LARGE = 160, 800


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {count: tmp_path_factory.mktemp("crowd") for count in (SMALL, LARGE)}
    for count, folder in made.items():
        crowd.on_disk(count, folder).close()
    return made


@pytest.fixture
def meter(monkeypatch):
    return Meter(monkeypatch)


@pytest.mark.parametrize("place", ["memory", "disk"])
def test_lookups_and_stats_do_not_grow_with_the_siblings(place, folders, meter):
    def use(store):
        for seed in range(10):
            query = crowd.query(seed)
            assert store.peek(query).match.cached_tokens == query.max_tokens
            assert store.peek(crowd.query(-0.5 - seed)).match.cached_tokens == 0

    stores = [
        crowd.in_memory(count) if place == "memory" else new_store(tiers=[DiskTier(folder)])
        for count, folder in folders.items()
    ]
    for action in (use, lambda store: (store.stats(), store.pins())):
        small, large = (meter.measure(lambda: action(store))[0] for store in stores)  # noqa: B023
        assert large < 1.2 * small


def test_opening_a_folder_does_not_grow_with_its_files(folders, meter):
    small, large = (meter.measure(DiskTier(folder).start)[0] for folder in folders.values())
    assert large < 1.2 * small


def list_prompts(tier):
    rows = tier.folder.read(Index.rows)
    assert len(listing.stored_prompts(rows, {})) == len(rows) // 4


def repair(tier):
    assert len(tier.check(repair=True)) == 2


ACTIONS = {
    "list": list_prompts,
    "repair": repair,
    "prune": lambda tier: upkeep.prune(tier.folder, max_nbytes=0),
    "clear": DiskTier.clear,
    "open with a lower limit": lambda tier: DiskTier(tier.folder.files.cache_dir, 0).start(),
    "unpin": lambda tier: tier.unpin(crowd.prompt(0).key),
}


@pytest.mark.parametrize("action", ACTIONS)
def test_upkeep_is_linear_and_holds_the_lock_no_longer(action, folders, meter, tmp_path):
    def measure(count):
        tier = DiskTier(shutil.copytree(folders[count], tmp_path / str(count)))
        first, second = (tier.folder.files.path(crowd.prompt(seed).key) for seed in (1, 2))
        shutil.copyfile(first, second)
        flip_bit(tier.folder.files.root / first, -1)
        assert tier.pin(crowd.prompt(0).key, list(crowd.prompt(0).blocks()))
        return meter.measure(lambda: ACTIONS[action](tier))

    (small, short), (large, long) = map(measure, (SMALL, LARGE))
    assert large < 1.2 * small * LARGE / SMALL
    assert long <= 1.5 * short


def test_an_entry_that_is_used_while_prune_runs_stays(folders, tmp_path, monkeypatch):
    tier = DiskTier(shutil.copytree(folders[SMALL], tmp_path / "cache"))
    shared = crowd.prompt(0).block(0)
    monkeypatch.setattr(tier.folder, "give_way", lambda: tier.touch([shared], 1 << 62))
    assert len(upkeep.prune(tier.folder, max_nbytes=0)) == SMALL
    assert [path.stem for path in entry_files(tmp_path)] == [shared.key.hex()]


def test_a_prompts_size_counts_the_checkpoints_on_it_and_no_others(folders):
    rows = DiskTier(folders[SMALL]).folder.read(Index.rows)
    for prompt in listing.stored_prompts(rows, {}):
        own = [r for r in rows if not r.start or prompt.last.tokens.startswith(r.tokens)]
        assert (len(own), prompt.nbytes) == (5, sum(row.nbytes for row in own))
