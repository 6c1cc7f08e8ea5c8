import copy
import warnings

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import cache as stock
from mlx_lm.models.deepseek_v41 import LayerCache

from mlx_cache import (
    CacheEngine,
    CacheType,
    CacheTypeRegistry,
    InputError,
    ModelCacheConfig,
    UnsupportedError,
    create_default_kvcache_config,
)
from mlx_cache.decode import ImportanceCompressor
from mlx_cache.layers import state
from tests.support import ask, build, prefilled, shared, tokens


def attend(layer, rows):
    """Feed the rows, and return what attention would see for the last of them, in any order."""
    if isinstance(layer, stock.CacheList):
        return np.concatenate([attend(member, rows) for member in layer.caches])
    if isinstance(layer, stock.ArraysCache):
        layer[0], layer[2] = (0 if layer[0] is None else layer[0] / 2) + rows.sum(2), 7
        return np.array(layer[0]).ravel()
    if isinstance(layer, LayerCache):
        layer.pending_kv = rows[:, 0, :0]
        return np.array(layer.update_window(rows[:, 0])).ravel()
    getattr(layer, "maybe_trim_front", lambda: None)()
    keys, _ = layer.update_and_fetch(rows, rows[..., :32])
    return np.sort(
        np.array(mx.dequantize(*keys, 32, 4) if hasattr(layer, "bits") else keys).ravel()
    )


FACTORIES = {
    "KVCache": stock.KVCache,
    "QuantizedKVCache": lambda: stock.QuantizedKVCache(32, 4),
    "ConcatenateKVCache": stock.ConcatenateKVCache,
    "RotatingKVCache": lambda: stock.RotatingKVCache(6, keep=2),
    "ChunkedKVCache": lambda: stock.ChunkedKVCache(6),
    "ArraysCache": lambda: stock.ArraysCache(3),
    "LayerCache": lambda: LayerCache(6),
    "CacheList": lambda: stock.CacheList(
        stock.KVCache(), stock.CacheList(stock.RotatingKVCache(6))
    ),
}


def draw(count):
    return mx.random.normal((1, 2, count, 64))


def restored(name, rows, checkpoint, num_tokens):
    cache = [FACTORIES[name]()]
    state.restore(cache, copy.deepcopy(rows | checkpoint.arrays), checkpoint.meta, num_tokens)
    assert state.token_counts(cache) <= {num_tokens}
    return cache[0]


def test_the_contract_covers_every_handler():
    assert set(FACTORIES) == set(CacheType) - {CacheType.CUSTOM, CacheType.UNKNOWN}


@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize(
    "history", [[3], [3, 1, 1], [5, 1], [6, 1], [20], [9, 1, 1, 1, 1, 1], [4, 1, 1, 1, 9]]
)
@pytest.mark.parametrize("next_count", [1, 4])
def test_a_restored_layer_goes_on_like_the_original(name, history, next_count):
    layer = FACTORIES[name]()
    assert CacheTypeRegistry.detect_cache_type(layer) == name
    for count in history:
        attend(layer, draw(count))
    twins = [
        restored(name, state.capture_rows([layer]), state.capture_checkpoint([layer]), sum(history))
    ]
    stepped = copy.deepcopy(layer)
    recall = state.remember([stepped])
    attend(stepped, draw(1))
    twins.append(restored(name, state.capture_rows([stepped]), recall(), sum(history)))
    for rows in (draw(next_count), draw(1)):
        expected = attend(layer, rows)
        assert all(np.array_equal(attend(fresh, rows), expected) for fresh in twins)


def test_a_windows_checkpoint_holds_only_the_window():
    layer = stock.RotatingKVCache(6)
    attend(layer, draw(50))
    assert state.capture_checkpoint([layer]).arrays["0.keys"].shape[2] == 6


def test_the_config_looks_inside_a_cache_list():
    model = shared("baichuan_m1")
    config = ModelCacheConfig.from_model(model)
    assert (config.model_name, config.num_layers, config.is_hybrid) == ("baichuan_m1", 4, True)
    assert config.get_type_names() == ["CacheList"] * 4
    assert config.get_non_sliceable_layers() == [0, 1, 2, 3]
    assert config.has_rotating_layers()
    assert config.get_max_window_size() == 20
    assert config.get_meta_states(prefilled(model, tokens(5)))[1] == [{"size": 2}, {"offset": 5}]
    both_rows = ModelCacheConfig.from_model(shared("deepseek_v32"))
    assert both_rows.supports_full_block_slicing()
    assert not both_rows.is_hybrid


def test_a_config_from_names_never_guesses():
    config = ModelCacheConfig.from_type_list(["KVCache", "ArraysCache", "QuantizedKVCache"])
    assert (config.get_sliceable_layers(), config.sliceable_layer_count) == ([0, 2], 2)
    assert config.get_layer_type(1) is CacheType.ARRAYS_CACHE
    assert config.get_layer_handler(0) is CacheTypeRegistry.get_handler(CacheType.KVCACHE)
    assert create_default_kvcache_config(3).get_type_names() == ["KVCache"] * 3
    for idx in (-1, 3):
        with pytest.raises(IndexError):
            config.get_layer_type(idx)
    with pytest.raises(UnsupportedError, match="MyCache"):
        ModelCacheConfig.from_type_list(["MyCache"])
    with pytest.raises(InputError, match="instance of a CacheTypeHandler"):
        CacheTypeRegistry.register(dict)


def test_an_unknown_class_generates_uncached_with_one_warning():
    class SubtleCache(stock.KVCache):
        pass

    model = build("llama")
    model.make_cache = lambda: [stock.KVCache(), SubtleCache()]
    engine = CacheEngine(model)
    assert engine.config.get_layer_type(1) is CacheType.UNKNOWN
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reuses = [ask(engine, model, tokens(20))[1] for _ in range(2)]
    assert ["SubtleCache" in str(warning.message) for warning in caught] == [True]
    assert all(r.cached_tokens == 0 and "SubtleCache" in r.reason for r in reuses)
    with pytest.raises(UnsupportedError, match="SubtleCache"):
        next(engine.generate_step(tokens(20), compressor=ImportanceCompressor(budget=16)))


def test_a_layer_that_stays_empty_is_restored_empty():
    model = build("llama")
    model.make_cache = lambda: [
        stock.KVCache(),
        stock.ConcatenateKVCache(),
        stock.KVCache(),
        stock.ArraysCache(2),
    ]
    engine = CacheEngine(model)
    ask(engine, model, tokens(20))
    assert ask(engine, model, tokens(20))[1].cached_tokens == 19
    assert [layer.empty() for layer in engine.fetch(tokens(20)).cache] == [False, False, True, True]
