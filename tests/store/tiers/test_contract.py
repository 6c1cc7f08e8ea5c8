"""What the store may expect of every tier."""

import pytest

from mlx_cache.store import Cause
from mlx_cache.store.tiers.disk import DiskTier
from mlx_cache.store.tiers.remote import RemoteTier
from tests.store.support import cached, chain, commit, fetch, new_store
from tests.support import flip_bit

A = [*range(10, 20), -(1 << 60), 1 << 40]


class Place:
    """A tier's storage, which stores open, and which a test can damage."""

    def __init__(self, name, request, tmp_path):
        self.name, self.folder = name, tmp_path
        self.server = request.getfixturevalue("redis_server") if name == "remote" else None

    def open(self):
        return new_store(
            tiers=[RemoteTier(self.server.url) if self.server else DiskTier(self.folder)]
        )

    def save(self, tokens, checkpoints=()):
        store = self.open()
        commit(store, tokens, checkpoints)
        store.flush()
        return store.stats()[f"{self.name}_bytes_written"]

    def damage(self, entry, how):
        if self.server:
            client = self.server.client()
            (name,) = client.keys(f"*file:{entry.key.hex()}")
            client.delete(name) if how == "missing" else client.setrange(
                name, client.strlen(name) - 2, "??"
            )
        else:
            (path,) = self.folder.rglob(f"{entry.key.hex()}.safetensors")
            path.unlink() if how == "missing" else flip_bit(path, -2)


@pytest.fixture(params=["disk", "remote"])
def place(request, tmp_path):
    return Place(request.param, request, tmp_path)


def test_another_store_matches_to_the_exact_token(place):
    place.save(A)
    place.save([*A[:5], 1, 2])
    for length in range(1, len(A) + 1):
        restored = fetch(place.open(), [*A[:length], 99])
        assert (restored.match.cached_tokens, restored.tier) == (length, place.name)
    assert cached(place.open(), [*A[:5], 1, 3]) == 6
    assert cached(place.open(), [99]) == 0


def test_checkpoints_are_found_inside_blocks_and_at_their_ends(place):
    place.save(A, checkpoints=[3, 8, 11])
    assert [cached(place.open(), A[:n], True) for n in (2, 5, 10, 12)] == [0, 3, 8, 11]
    assert cached(place.open(), [*A[:10], 1, 1], True) == 8


def test_nothing_is_written_twice(place):
    assert place.save(A[:11], [11]) > 0
    assert place.save(A[:11], [11]) == place.save(A[:9]) == 0


def test_a_longer_tail_replaces_the_shorter(place):
    place.save(A[:9])
    place.save(A[:11])
    short, long = chain(A[:9]).block(2), chain(A[:11]).block(2)
    tier = place.open().writers[0].tier
    assert tier.holds([short.key, long.key]) == {long.key}
    assert tier.neighbours(short) == [long.tokens]


@pytest.mark.parametrize("how", ["missing", "altered"])
@pytest.mark.parametrize(
    ("part", "checkpointed", "left"), [(1, False, 4), (2, False, 8), (None, True, 3)]
)
def test_damage_is_a_miss_from_there_on_and_the_next_commit_heals_it(
    place, how, part, checkpointed, left
):
    place.save(A, [3, 11])
    place.damage(chain(A).checkpoint(11) if part is None else chain(A).block(part), how)
    store = place.open()
    restored = fetch(store, A, checkpointed)
    assert restored.match.cached_tokens == left
    if how == "altered" or place.name == "disk":
        assert restored.fault.cause is Cause.DAMAGED
        assert store.stats()["damaged"] == 1
    store.flush()
    place.save(A, [3, 11])
    assert cached(place.open(), A, checkpointed) == (11 if checkpointed else 12)


def test_a_store_sees_what_another_wrote_after_it_opened(place):
    reader = place.open()
    assert cached(reader, A) == 0
    place.save(A)
    assert cached(reader, A) == 12
