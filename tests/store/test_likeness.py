"""Finding the likest stored prompt in a large store, at a cost that does not grow with it."""

import random

import numpy as np
import pytest

from mlx_cache.store import Query
from mlx_cache.store.likeness import branches
from tests.store.support import chain, commit, new_store
from tests.store.tiers import crowd
from tests.store.tiers.support import Meter


def likest(store, prompt, num_probes):
    query = Query(prompt, prompt.num_tokens - 1)
    return store.likest_continuation(query, store.peek(query).match, 24, num_probes)


def variation(seed):
    """One of the crowd's prompts with another token where they all part, and its own from there."""
    stored, at = crowd.prompt(seed), crowd.BLOCK + 8
    tokens = np.frombuffer(stored.tokens, np.int64)
    changed = np.concatenate([tokens[:at], [50_001, 50_002], tokens[at + 1 :]]).tobytes()
    return type(stored)(stored.namespace, changed, crowd.BLOCK), tokens[at : at + 24].tobytes()


@pytest.mark.parametrize("seed", range(20))
def test_given_enough_probes_every_block_with_the_prefix_is_found(seed):
    draw, store = random.Random(seed), new_store()
    for _ in range(30):
        commit(store, [draw.choice([-1, 1, 2, 256]) for _ in range(draw.randint(1, 4))])
    stored = {node.entry.tokens for node in store.memory.nodes.values()}
    for start in ([], [1], [-1], [256, 2]):
        prefix = chain([0]).block(0).sibling(np.array(start, np.int64).tobytes())
        expected = {tokens for tokens in stored if tokens.startswith(prefix.tokens)}
        assert set(branches(prefix, store.memory, len(expected))) == expected


def test_a_large_family_of_prompts_does_not_hide_the_others():
    store = new_store()
    commit(store, [1, 5, 7, 7, 8, 9, 10])
    for family in (4, 6):
        for member in range(100):
            commit(store, [1, family, member, 0])
    found = likest(store, chain([1, 200, 7, 7, 8, 9, 10]), num_probes=2)
    assert np.frombuffer(found, np.int64).tolist() == [5, 7, 7, 8, 9, 10]


def test_a_recent_prompt_is_found_among_any_number_of_others():
    prompt, expected = variation(195)
    assert likest(crowd.in_memory(800), prompt, num_probes=8) == expected


@pytest.mark.parametrize("place", ["memory", "disk"])
def test_the_work_does_not_grow_with_the_store(place, tmp_path, monkeypatch):
    meter, (prompt, expected), work = Meter(monkeypatch), variation(3), []
    for count in (2100, 8400) if place == "memory" else (160, 640):
        folder = tmp_path / str(count)
        store = crowd.in_memory(count) if place == "memory" else crowd.on_disk(count, folder)
        work.append(meter.measure(lambda: likest(store, prompt, num_probes=16))[0])  # noqa: B023
    assert work[1] < 1.2 * work[0]
    assert likest(store, prompt, num_probes=count) == expected
