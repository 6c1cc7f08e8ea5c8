import mlx.core as mx
import pytest
from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache

from mlx_cache.decode import CachedDecodeRuntime, GrowingCapacity
from mlx_cache.decode.graph import make_graph
from mlx_cache.decode.policy import Ring
from mlx_cache.errors import InputError
from tests.decode.oracle import assert_same_state, prefilled, shared, tokens


def runtime_for(cache, policy=None):
    return CachedDecodeRuntime(make_graph(shared("llama"), cache), cache, policy)


def test_one_step_a_doubling_gives_powers_of_two():
    policy = GrowingCapacity(minimum=256, steps_per_doubling=1)
    capacities = [policy.capacity(n) for n in (0, 1, 256, 257, 512, 513, 5000)]
    assert capacities == [256, 256, 256, 512, 512, 1024, 8192]


def test_the_default_policy_wastes_little_and_has_few_capacities():
    policy = GrowingCapacity()
    capacities = {n: policy.capacity(n) for n in range(1, 32769)}
    assert all(n <= c < n + max(policy.minimum, n / 8) for n, c in capacities.items())
    assert len(set(capacities.values())) < 64


@pytest.mark.parametrize("keep", [0, 4])
def test_ring_slots_are_those_that_stock_writes(keep):
    layer, ring = RotatingKVCache(7, keep), Ring(7, keep)
    for position in range(30):
        row = mx.full((1, 1, 1, 1), position)
        keys, _ = layer.update_and_fetch(row, row)
        assert keys[0, 0, ring.slot(position), 0] == position
        assert ring.slot(mx.array(position)) == ring.slot(position)


def test_it_grows_only_when_full_and_owns_the_state_until_export():
    model, prompt = shared("llama"), tokens(9)
    cache = prefilled(model, prompt[:3])
    runtime = runtime_for(cache, GrowingCapacity(minimum=4))
    runtime.import_state()
    assert all(layer.empty() for layer in cache)
    history = []
    for token in prompt[3:]:
        history.append((runtime.grow_for_next_step(), runtime.position, runtime.capacity))
        runtime.step(token.reshape(1, 1))
    assert [entry for entry in history if entry[0]] == [(True, 4, 8), (True, 8, 12)]
    runtime.export_state()
    assert_same_state(cache, prefilled(model, prompt))


def test_a_policy_that_gives_too_little_is_an_error_and_loses_no_state():
    class Four:
        def capacity(self, num_tokens):
            return 4

    model, prompt = shared("llama"), tokens(4)
    cache = prefilled(model, prompt[:3])
    runtime = runtime_for(cache, Four())
    runtime.import_state()
    runtime.step(prompt[None, 3:])
    with pytest.raises(InputError, match="5 tokens do not fit"):
        runtime.step(prompt[None, 3:])
    assert_same_state(cache, prefilled(model, prompt))


def test_misuse_is_named():
    model = shared("llama")
    with pytest.raises(InputError, match="the cache is empty"):
        runtime_for(make_prompt_cache(model)).import_state()
    cache = prefilled(model, tokens(3))
    runtime = runtime_for(cache)
    with pytest.raises(InputError, match="call import_state first"):
        runtime.step(mx.array([[1]]))
    runtime.import_state()
    with pytest.raises(InputError, match="imported already"):
        runtime.import_state()
    runtime.export_state()
    cache[0].trim(1)
    with pytest.raises(InputError, match=r"unequal numbers of tokens: \[2, 3\]"):
        runtime.import_state()
    with pytest.raises(InputError, match="minimum must be a positive integer"):
        GrowingCapacity(minimum=0)
