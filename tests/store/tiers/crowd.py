"""A hybrid's prompts that share a system prompt and part inside one block."""

import random

import mlx.core as mx
import numpy as np

from mlx_cache.store import Chain, Query
from mlx_cache.store.copying import pack
from mlx_cache.store.memory import Lease
from mlx_cache.store.tiers.base import Label, Record
from mlx_cache.store.tiers.disk import DiskTier
from mlx_cache.store.tiers.format import encode
from tests.store.support import new_store

BLOCK = 64
PAYLOAD = pack(new_store().backend, {"0.keys": mx.zeros((1, 1, 1, 2))}, {})


def prompt(seed):
    draw = random.Random(seed)
    tokens = [*range(BLOCK + 8), *(draw.randrange(50_000) for _ in range(draw.randrange(20, 50)))]
    return Chain(b"n" * 32, np.array(tokens, np.int64).tobytes(), BLOCK)


def query(seed):
    return Query(prompt(seed), prompt(seed).num_tokens - 1, needs_checkpoint=True)


def entries(count):
    """The shared block, and for each prompt a block and three checkpoints."""
    yield prompt(0).block(0)
    for chain in map(prompt, range(count // 4)):
        yield chain.block(1)
        yield from (chain.checkpoint(chain.num_tokens - back) for back in (16, 1, 0))


def in_memory(count):
    store, lease = new_store(), Lease(1)
    for entry in entries(count):
        store.memory.insert(lease, entry, PAYLOAD, is_saved=False)
    store.memory.release(lease)
    return store


def on_disk(count, folder):
    tier = DiskTier(folder)
    with tier.folder.files.locked():
        for entry in entries(count):
            tier.folder.files.write(entry.key, encode(Record(entry, PAYLOAD, Label("crowd"))))
    tier.folder.rebuild(quiet=True)
    return new_store(tiers=[tier])
