"""The same store over MLX and over torch: the same matches, and the same bits."""

import random

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import cache as stock

from mlx_cache.layers import state
from mlx_cache.store import Checkpoint, Commit, PrefixStore, Query
from mlx_cache.store.tiers.disk import DiskTier
from tests import zoo
from tests.store.backends.support import TORCH_DEVICES, random_bits, side, torch_on
from tests.store.support import chain, new_store
from tests.support import entry_files

ROWS = {
    **{
        dtype: {"0.keys": (dtype, 8), "0.values": (dtype, 4)}
        for dtype in ("float32", "float16", "bfloat16")
    },
    "quantized": {
        "0.keys_packed": ("uint32", 4),
        "0.keys_scales": ("bfloat16", 1),
        "0.keys_biases": ("bfloat16", 1),
    },
}


def true_rows(layout, tokens):
    return {
        name: np.concatenate(
            [
                random_bits([width, n, *tokens[:n]], (1, 2, 1, width), dtype, finite=True)
                for n in range(1, len(tokens) + 1)
            ],
            2,
        )
        for name, (dtype, width) in layout.items()
    }


def play(sides, folder, layout, checkpointed):
    """A seeded life of a cache. Each reload hands the folder to the next of the sides."""
    draw, log, store = random.Random(0), [], None
    for step in range(120):
        action = draw.choice(
            ["commit", "commit", "fetch", "fetch", "fetch", "evict", "spill", "reload"]
        )
        tokens = [1, 2, 3, *(draw.randrange(2) for _ in range(draw.randrange(1, 9)))]
        if store is None or action == "reload":
            if store is not None:
                store.close()
            sides = [*sides[1:], sides[0]]
            ours = sides[0]
            store = PrefixStore(ours.backend, 1 << 30, [DiskTier(folder)])
        elif action == "commit":
            rows = {n: ours.array(b, layout[n][0]) for n, b in true_rows(layout, tokens).items()}
            at = draw.randint(1, len(tokens))
            recurrent = ours.array(
                random_bits([at, *tokens[:at]], (1, 3, 5), "float32", finite=True), "float32"
            )
            checkpoints = {at: Checkpoint({"1.0": recurrent}, {"at": at})} if checkpointed else {}
            store.commit(Commit(chain(tokens), rows, checkpoints))
        elif action == "fetch":
            got = store.restore(Query(chain(tokens), len(tokens), checkpointed), None, 0)
            at = got.match.cached_tokens
            log.append((step, got.match.matched_tokens, at, got.tier))
            for name, bits in true_rows(layout, tokens[:at]).items() if at else ():
                assert ours.backend.spec(got.rows[name]).dtype == layout[name][0]
                assert np.array_equal(ours.bits(got.rows[name]), bits)
            if at and checkpointed:
                expected = random_bits([at, *tokens[:at]], (1, 3, 5), "float32", finite=True)
                assert np.array_equal(ours.bits(got.checkpoint.arrays["1.0"]), expected)
        else:
            store.flush()
            kept = len(store.memory.nodes) // 2 if action == "evict" else 0
            while len(store.memory.nodes) > kept:
                store.shrink(store.memory.nbytes - 1)
    assert store.check() == []
    return log, {path.name: path.read_bytes() for path in entry_files(folder)}


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("checkpointed", [zoo.full(False), True])
@pytest.mark.slow
def test_both_backends_match_alike_and_read_each_others_files(device, rows, checkpointed, tmp_path):
    on_mlx, on_torch = side("mlx"), side(device)
    lives = [
        play(sides, tmp_path / str(n), ROWS[rows], checkpointed)
        for n, sides in enumerate([[on_mlx], [on_torch], [on_mlx, on_torch]])
    ]
    assert lives[0] == lives[1] == lives[2]
    assert {tier for *_, tier in lives[0][0]} >= {"memory", "disk"}


def through_disk(layer, fresh, num_tokens, folder):
    """The layer's state, after a commit and a fetch by another store."""
    tokens, store = chain(list(range(num_tokens))), new_store(tiers=[DiskTier(folder)])
    captured = state.capture_checkpoint([layer])
    checkpoints = {num_tokens: Checkpoint(captured.arrays, captured.meta)}
    store.commit(Commit(tokens, state.capture_rows([layer]), checkpoints))
    store.close()
    got = new_store(tiers=[DiskTier(folder)]).restore(Query(tokens, num_tokens, True), None, 64)
    state.restore([fresh], {**got.rows, **got.checkpoint.arrays}, got.checkpoint.meta, num_tokens)
    return fresh


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("layout", ["full", "rotating", "recurrent"])
@pytest.mark.parametrize("cut", [5, 13, 18])
def test_attention_over_restored_state_equals_a_torch_reference(device, layout, cut, tmp_path):
    torch = torch_on(device)
    window, keep, decay = 8, 2, 0.9
    data = np.random.default_rng(0).normal(size=(3, 1, 2, 24, 16)).astype(np.float32)
    (q, k, v), (mq, mk, mv) = torch.tensor(data, device=device).double(), mx.array(data)

    def reference(t):
        """From the whole history, with no cache."""
        seen = [
            i for i in range(t + 1) if layout != "rotating" or i < keep or i > t - (window - keep)
        ]
        scores = q[..., [t], :] @ k[..., seen, :].mT
        if layout == "recurrent":
            return scores * decay ** (t - torch.tensor(seen, device=device)) @ v[..., seen, :]
        return (scores / 4).softmax(-1) @ v[..., seen, :]

    def step(layer, t):
        query, key, value = (a[..., t : t + 1, :] for a in (mq, mk, mv))
        if layout == "recurrent":
            layer[0] = (0 if layer[0] is None else decay * layer[0]) + key.swapaxes(-1, -2) @ value
            return query @ layer[0]
        return mx.fast.scaled_dot_product_attention(
            query, *layer.update_and_fetch(key, value), scale=0.25
        )

    new = {
        "full": stock.KVCache,
        "rotating": lambda: stock.RotatingKVCache(window, keep),
        "recurrent": lambda: stock.ArraysCache(1),
    }[layout]
    layer = new()
    if layout != "recurrent":
        layer.update_and_fetch(mk[..., : min(cut, 13), :], mv[..., : min(cut, 13), :])
    for t in range(getattr(layer, "offset", 0), cut):
        step(layer, t)
    layer = through_disk(layer, new(), cut, tmp_path)
    for t in range(cut, 24):
        np.testing.assert_allclose(step(layer, t), reference(t).cpu(), atol=1e-4)
