from types import SimpleNamespace

import mlx.core as mx
import pytest
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache

from mlx_cache import InputError
from mlx_cache.integrations import PromptCache
from tests.support import LAYOUTS, assert_same, build, cold, entry_files, prefilled, shared, tokens

PROMPT = tokens(40)


def test_it_has_every_method_of_mlx_lms():
    assert {name for name in vars(LRUPromptCache) if name.islower()} - {"__init__"} <= set(
        dir(PromptCache)
    )


@pytest.mark.parametrize("name", LAYOUTS)
def test_state_is_keyed_by_content(name, tmp_path):
    model = shared(name)
    with PromptCache(cache_dir=tmp_path) as cache:
        cache.insert_cache(model, PROMPT, prefilled(model, PROMPT))
        assert cache.nbytes == sum(kind["n_bytes"] for kind in cache.stats_by_type().values()) > 0
        cache.trim_to(n_bytes=0)
        assert len(cache) == 0
    cache, fresh = PromptCache(cache_dir=tmp_path), build(name)
    layers, rest = cache.fetch_nearest_cache(fresh, [*PROMPT, 5, 6])
    assert rest == [5, 6]
    assert_same(cold(fresh, rest, prompt_cache=layers), cold(fresh, [*PROMPT, 5, 6]))
    assert cache.fetch_nearest_cache(fresh, [*PROMPT, 5], salt="s")[0] is None
    fresh.set_dtype(mx.float16)
    assert cache.fetch_nearest_cache(fresh, [*PROMPT, 5])[0] is None


def test_a_cache_of_another_length_is_passed_over():
    model, cache = shared("qwen3_next"), PromptCache()
    cache.insert_cache(model, PROMPT[:-1], prefilled(model, PROMPT))
    assert cache.nbytes == 0


def test_pictures_stay_in_memory_and_are_never_cut(tmp_path, redis_server):
    model, key = shared("llama"), [*PROMPT[:10], *[-(1 << 59)] * 20, *PROMPT[30:]]
    cache = PromptCache(cache_dir=tmp_path, remote=redis_server.url, block_size=16)
    cache.insert_cache(model, key, prefilled(model, PROMPT), cache_type="user")
    assert cache.fetch_nearest_cache(model, key)[1] == key[-1:]
    cache.trim_to(n_bytes=cache.nbytes * 2 // 3)
    assert cache.fetch_nearest_cache(model, key)[1] == key[10:]
    cache.flush()
    assert entry_files(tmp_path) == redis_server.client().keys() == []


def test_a_path_is_no_key():
    with pytest.raises(InputError, match="cannot identify weights"):
        PromptCache().fetch_nearest_cache(("some/model", None, None), PROMPT)


def test_it_takes_the_limits_of_mlx_lms():
    model = shared("llama")
    for cache in (PromptCache(max_size=2, max_bytes=300_000), PromptCache(2, 300_000)):
        for seed in range(12):
            cache.insert_cache(model, tokens(40, seed), prefilled(model, tokens(40, seed)))
            assert 0 < cache.nbytes <= cache.max_bytes == 300_000
    cache = PromptCache(max_size=2)
    for seed in range(3):
        cache.insert_cache(model, tokens(40, seed), prefilled(model, tokens(40, seed)))
    assert cache.stats()["residents"] == cache.max_size == 2
    assert PromptCache(max_size=0).max_bytes == 0
    with pytest.raises(InputError, match="max_size"):
        PromptCache(max_size=-1)


@pytest.mark.parametrize(("start", "step"), [(0, 2048), (0, 16), (20, 16), (39, 16), (5000, 16)])
@pytest.mark.slow
def test_under_kv_bits_a_repeat_reuses_what_mlx_lms_does_with_a_cold_runs_answer(start, step):
    model = shared("llama")
    flags = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": start}
    flags["prefill_step_size"] = step
    provider = SimpleNamespace(model=model, cli_args=SimpleNamespace(**flags))

    def serve(cache, prompt):
        layers, rest = cache.fetch_nearest_cache("name", prompt)
        layers = layers or make_prompt_cache(model)
        found = cold(model, rest, prompt_cache=layers, **flags)
        cache.insert_cache("name", prompt + found[0], layers)
        return found, len(prompt) - len(rest)

    ours, theirs = PromptCache(provider), LRUPromptCache()
    assert [serve(theirs, PROMPT)[1] for _ in range(2)] == [0, 39]
    assert [serve(ours, PROMPT)[1] for _ in range(2)] == [0, 39]
    reply = serve(ours, PROMPT)[0][0]
    for prompt in (PROMPT[:9], PROMPT, PROMPT[:30], PROMPT + reply + tokens(9, 1), PROMPT[:17]):
        for _ in range(2):
            assert_same(serve(ours, prompt)[0], cold(model, prompt, **flags), 2e-3)


def test_a_salt_goes_with_the_call_and_not_with_the_list():
    model, cache = shared("llama"), PromptCache()
    rest = cache.fetch_nearest_cache(model, PROMPT, salt="a")[1]
    cache.insert_cache(model, list(rest), prefilled(model, PROMPT), salt="a")
    assert cache.fetch_nearest_cache(model, PROMPT)[0] is None
    assert cache.fetch_nearest_cache(model, PROMPT, salt="a")[1] == PROMPT[-1:]


def test_under_kv_bits_a_cache_whose_prompt_is_in_doubt_is_passed_over():
    model, flags = shared("llama"), {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 0}
    cache = PromptCache(SimpleNamespace(model=model, cli_args=SimpleNamespace(**flags)))
    cache.insert_cache("name", tokens(3000), prefilled(model, tokens(3000)), cache_type="user")
    assert cache.nbytes == 0
    layers = make_prompt_cache(model)
    whole = PROMPT + cold(model, PROMPT, prompt_cache=layers, max_tokens=8, **flags)[0]
    for prompt in (PROMPT, whole[:44]):  # it continues both
        cache.fetch_nearest_cache("name", prompt)
    cache.insert_cache("name", whole, layers)
    assert cache.nbytes == 0
