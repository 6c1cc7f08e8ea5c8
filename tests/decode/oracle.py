"""Running stock mlx-lm, and comparing with it."""

import functools

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache.decode import stock
from tests import zoo

ZOO = zoo.load()


def build(name, **changes):
    return zoo.build(name, {"config": ZOO[name]["config"] | changes})


shared = functools.cache(build)  # for the tests that leave the model as it is


def tokens(count, seed=0):
    return mx.array(np.random.default_rng(seed).integers(0, 64, count))


def prefilled(model, prompt, max_kv_size=None):
    cache = make_prompt_cache(model, max_kv_size)
    if len(prompt):
        model(prompt[None], cache=cache)
        mx.eval([layer.state for layer in cache])
    return cache


def decode(model, cache, prompt, max_tokens, **options):
    steps = list(generate_step(prompt, model, prompt_cache=cache, max_tokens=max_tokens, **options))
    return [token for token, _ in steps], np.array([logprobs for _, logprobs in steps])


def assert_same_output(got, expected):
    assert got[0] == expected[0]
    np.testing.assert_allclose(got[1], expected[1], atol=2e-4, rtol=1e-5)


def assert_same_state(got, expected):
    for ours, theirs in zip(stock.leaves(got), stock.leaves(expected), strict=True):
        assert type(ours) is type(theirs)
        assert getattr(ours, "offset", None) == getattr(theirs, "offset", None)
        for a, b in zip(_in_order(ours), _in_order(theirs), strict=True):
            np.testing.assert_allclose(np.array(a), np.array(b), atol=2e-4, rtol=1e-4)


def _in_order(layer):
    if not hasattr(layer, "offset"):
        return [array for array in layer.cache if array is not None]
    if layer.empty():
        return []
    if hasattr(layer, "max_size"):
        return [layer._temporal_order(rows) for rows in (layer.keys, layer.values)]
    return layer.keys_and_values()
