import mlx.core as mx
import pytest
from mlx_lm.models.cache import LRUPromptCache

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
    cache, twin = PromptCache(cache_dir=tmp_path), build(name)
    layers, rest = cache.fetch_nearest_cache(twin, [*PROMPT, 5, 6])
    assert rest == [5, 6]
    assert_same(cold(twin, rest, prompt_cache=layers), cold(twin, [*PROMPT, 5, 6]))
    assert cache.fetch_nearest_cache(twin, [*PROMPT, 5], salt="s")[0] is None
    twin.set_dtype(mx.float16)
    assert cache.fetch_nearest_cache(twin, [*PROMPT, 5])[0] is None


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
