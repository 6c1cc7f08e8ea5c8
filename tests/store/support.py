"""A stand-in for a model: each row is a function of the whole prefix, as attention's are."""

import mlx.core as mx
import numpy as np

from mlx_cache.store import Chain, Checkpoint, Commit, PrefixStore, Query
from mlx_cache.store.backends.mlx import MLXBackend

BLOCK = 4


def chain(tokens, namespace=b"n" * 32):
    return Chain(namespace, np.array(tokens, np.int64).tobytes(), BLOCK)


def rows_of(tokens):
    state, rows = 1, []
    for token in tokens:
        state = (state * 31 + token + 1) % 65521
        rows.append([state, token, 0, 0])
    return np.array(rows, np.float32).reshape(1, 1, -1, 4)


def new_store(limit=1 << 30, tiers=()):
    return PrefixStore(MLXBackend(), limit, tiers)


def commit(store, tokens, checkpoints=(), **flags):
    rows = rows_of(tokens)
    captured = {
        at: Checkpoint({"1.0": mx.array(rows[0, 0, at - 1])}, {"at": at}) for at in checkpoints
    }
    store.commit(Commit(chain(tokens), {"0.keys": mx.array(rows)}, captured, **flags))


def fetch(store, tokens, checkpointed=False):
    """Whatever comes back is checked against the true state."""
    restored = store.restore(Query(chain(tokens), len(tokens), checkpointed), None, 2)
    if cached := restored.match.cached_tokens:
        expected = rows_of(tokens[:cached])
        assert np.array_equal(np.array(restored.rows["0.keys"])[:, :, :cached], expected)
        if checkpointed:
            assert np.array_equal(restored.checkpoint.arrays["1.0"], expected[0, 0, -1])
            assert restored.checkpoint.meta == {"at": cached}
    return restored


def cached(store, tokens, checkpointed=False):
    return fetch(store, tokens, checkpointed).match.cached_tokens
