from dataclasses import astuple

import mlx.core as mx
import pytest
from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache

from mlx_cache.decode import CachedDecodeRuntime, GrowingCapacity
from mlx_cache.decode.policy import Ring
from mlx_cache.errors import InputError, UnsupportedError
from tests.decode.oracle import assert_same_state, prefilled, shared, tokens

pytestmark = pytest.mark.usefixtures("uncompiled")
FOURS = GrowingCapacity(minimum=4)


def runtime_for(cache, policy=None, name="llama"):
    runtime = CachedDecodeRuntime(shared(name), cache, policy)
    runtime.prepare_for_prefill(runtime.position + 1)
    return runtime


def feed_singly(runtime, prompt):
    return mx.concatenate([runtime.step(token.reshape(1, 1)) for token in prompt], axis=1)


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
    runtime.import_state()
    with pytest.raises(InputError, match="imported already"):
        runtime.import_state()
    runtime.export_state()
    cache[0].trim(1)
    with pytest.raises(InputError, match=r"unequal numbers of tokens: \[2, 3\]"):
        runtime.import_state()
    with pytest.raises(InputError, match="minimum must be a positive integer"):
        GrowingCapacity(minimum=0)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("import_state", ()),
        ("grow_for_next_step", ()),
        ("reset_to_empty_cache", ()),
        ("next_step", ()),
        ("advance_after_direct_append", (1,)),
        ("step", (mx.array([[1]]),)),
    ],
)
def test_use_before_a_graph_exists_is_named(method, arguments):
    runtime = CachedDecodeRuntime(shared("llama"), prefilled(shared("llama"), tokens(3)))
    with pytest.raises(InputError, match="no graph yet: call prepare_for_prefill first"):
        getattr(runtime, method)(*arguments)


def test_bad_arguments_are_named():
    model = shared("llama")
    with pytest.raises(InputError, match="cache must be a list of layers"):
        CachedDecodeRuntime(model, None)
    for policy in (64, GrowingCapacity):
        with pytest.raises(InputError, match="policy must have a method capacity"):
            CachedDecodeRuntime(model, make_prompt_cache(model), policy)
    with pytest.raises(UnsupportedError, match="ChunkedKVCache"):
        runtime_for(make_prompt_cache(shared("llama4")), name="llama4")
    runtime = runtime_for(make_prompt_cache(model))
    for bad in ([[1]], mx.array([1]), mx.array([[1.5]]), mx.zeros((1, 0), mx.int32)):
        with pytest.raises(InputError, match="tokens must be"):
            runtime.step(bad)
    with pytest.raises(InputError, match="required must be a positive integer"):
        runtime.prepare_for_prefill(0)
    with pytest.raises(InputError, match="num_tokens must be an integer of at least 0"):
        runtime.advance_after_direct_append(-1)


def test_preparing_grows_and_shrinks_and_keeps_the_tokens():
    model, prompt = shared("llama"), tokens(8)
    cache = prefilled(model, prompt[:5])
    runtime = runtime_for(cache, FOURS)
    runtime.import_state()
    changes = [(runtime.prepare_for_prefill(n), runtime.capacity) for n in (30, 29, 6)]
    assert changes == [(True, 32), (False, 32), (True, 8)]
    with pytest.raises(InputError, match="5 tokens do not fit the policy's capacity, 4"):
        runtime.prepare_for_prefill(2)
    assert [runtime.grow_for_next_step(n) for n in (1, 8, 13)] == [False, False, True]
    assert mx.allclose(feed_singly(runtime, prompt[5:]), model(prompt[None])[:, 5:], atol=2e-4)
    runtime.export_state()
    assert cache[0].keys.shape[2] == runtime.capacity == 16
    assert_same_state(cache, prefilled(model, prompt))


def test_importing_more_than_fits_is_an_error_and_loses_no_state():
    model = shared("llama")
    cache = make_prompt_cache(model)
    runtime = runtime_for(cache, FOURS)
    model(tokens(5)[None], cache=cache)
    with pytest.raises(InputError, match="5 tokens do not fit the capacity, 4"):
        runtime.import_state()
    runtime.prepare_for_prefill(5)
    runtime.import_state()
    assert astuple(runtime.next_step()) == (5, 5, 8, 5, 0, False)
    runtime.export_state()
    assert_same_state(cache, prefilled(model, tokens(5)))


@pytest.mark.parametrize("name", ["llama", "llama+sliding", "lfm2", "mamba"])
def test_direct_appends_steps_and_a_reset_equal_stock(name):
    model, prompt = shared(name), tokens(21)
    cache, expected = make_prompt_cache(model), model(prompt[None])
    runtime = runtime_for(cache, FOURS, name)
    for start in (0, 10):
        runtime.export_state()
        model(prompt[None, start : start + 6], cache=cache)
        runtime.advance_after_direct_append(6)
        got = feed_singly(runtime, prompt[start + 6 : start + 10])
        assert mx.allclose(got, expected[:, start + 6 : start + 10], atol=2e-4)
    assert runtime.position == 20
    for export_first in (False, True):
        if export_first:
            runtime.export_state()
        capacity = runtime.capacity
        runtime.reset_to_empty_cache()
        assert astuple(runtime.next_step()) == (0, 0, capacity, 0, 0, False)
        assert mx.allclose(feed_singly(runtime, prompt[:3]), expected[:, :3], atol=2e-4)


def test_an_append_that_is_misreported_is_named():
    model = shared("llama")
    cache = prefilled(model, tokens(3))
    runtime = runtime_for(cache)
    model(tokens(2)[None], cache=cache)
    with pytest.raises(InputError, match="holds 5 tokens, not 3"):
        runtime.step(mx.array([[1]]))
    with pytest.raises(InputError, match="holds 5 tokens, not 4"):
        runtime.advance_after_direct_append(1)
    runtime.advance_after_direct_append(2)
    runtime.step(mx.array([[1]]))
    with pytest.raises(InputError, match="call export_state before appending"):
        runtime.advance_after_direct_append(1)


@pytest.mark.parametrize("keep", [0, 2])
@pytest.mark.parametrize("num_prefilled", [1, 6, 9])
def test_next_step_names_the_row_that_is_written(keep, num_prefilled):
    model = shared("llama")
    cache = [RotatingKVCache(6, keep) for _ in model.layers]
    model(tokens(num_prefilled)[None], cache=cache)
    runtime = runtime_for(cache, FOURS)

    def rows():
        runtime.export_state()
        return mx.pad(cache[0].keys, [(0, 0), (0, 0), (0, 6), (0, 0)])[0, 0, :6]

    for position in range(num_prefilled, 16):
        step = runtime.next_step()
        assert (step.position, step.valid_steps) == (position, min(position, 6))
        assert step.cache_steps == (4 if position < 4 else 6)
        assert step.wrapped == (position >= 6)
        assert step.logical_start == (position - (6 - keep) if position > 6 else 0)
        assert keep or step.cache_slot == position % 6
        runtime.import_state()
        before = rows()
        runtime.step(mx.array([[position]]))
        assert (rows() != before).any(axis=1).tolist() == [i == step.cache_slot for i in range(6)]
    assert not runtime.grow_for_next_step(1000)
