"""Sequences that join and leave a batch, held to each alone with stock mlx-lm."""

import copy

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.layers import state
from mlx_cache.models.batching.batches import (
    new_decode_batch,
)
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.store.backends.mlx import MLXBackend
from tests import zoo
from tests.support import ZOO, prefilled, tokens

VISITS = {"long": (61, 0, 7), "wraps": (18, 0, 9), "empty": (0, 2, 6), "late": (3, 4, 8)}


def or_all(*names, but=()):
    return [*names, *(zoo.full(name) for name in ZOO if name not in (*names, *but))]


def runner_of(model, **options):
    return MLXRunner(TrackedModel(model, MLXBackend()), Options(**options))


def start(model, length, max_kv_size=None):
    if not length:
        return make_prompt_cache(model, max_kv_size)
    return prefilled(model, tokens(length, seed=length), max_kv_size)


def filled(model, lengths, wanted=None):
    batch = new_decode_batch(runner_of(model), wanted)
    for key, length in enumerate(lengths):
        batch.add(key, start(model, length))
    return batch


def step_all(batch, keys):
    return batch.step({key: mx.array([9 + key]) for key in keys})


def assert_close(found, expected, tolerance=2e-4):
    found, expected = (np.array(array.astype(mx.float32)) for array in (found, expected))
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)


def decode(model, batch, visits=VISITS, tolerance=2e-4, max_kv_size=None, end_step=None):
    """Hold every step's logits, and the cache that each sequence leaves with, to stock's."""
    alone = {}
    for step in range(max(last for _, _, last in visits.values()) + 1):
        for key, (length, joins, last) in visits.items():
            if step == joins:
                alone[key] = start(model, length, max_kv_size)
                batch.add(key, copy.deepcopy(alone[key]))
            elif step == last:
                caches = batch.remove(key), alone.pop(key)
                assert [type(c) for c in caches[0]] == [type(c) for c in caches[1]]
                assert state.token_counts(caches[0]) == state.token_counts(caches[1])
                assert_close(*(model(mx.array([[5]]), cache=c) for c in caches), tolerance)
        keys = sorted(alone, reverse=step % 2 == 1)
        fed = {k: mx.array([t]) for k, t in zip(keys, tokens(len(keys), seed=step), strict=True)}
        for key, logits in zip(keys, batch.step(fed) if fed else (), strict=True):
            assert_close(logits, model(fed[key][None], cache=alone[key])[0, -1], tolerance)
            if end_step:
                end_step(alone[key])
                end_step(batch.cache_of(key))
    assert len(batch) == 0
