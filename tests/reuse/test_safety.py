"""No state that is not finite, no id outside the vocabulary, and memory that follows the system."""

import json

import mlx.core as mx
import mlx.utils as mlx_utils
import numpy as np
import psutil
import pytest
from mlx_lm.models.cache import save_prompt_cache

from mlx_cache import CacheEngine, InputError
from mlx_cache.integrations import PromptCache
from mlx_cache.store.backends.mlx import MLXBackend
from mlx_cache.store.backends.tensors import is_poisoned
from mlx_cache.store.tiers.disk import DiskTier
from mlx_cache.store.tiers.disk.index import Index
from tests.store.tiers.support import with_edited_header
from tests.support import ask, build, cold, entry_files, prefilled, shared, tokenizer, tokens

BAD = 2
PROMPT = tokens(100)
POISONED = [*PROMPT, BAD, 5]


def overflowing(name):
    model = build(name)
    model.set_dtype(mx.float16)
    embedding = next(m for path, m in model.named_modules() if path.endswith("embed_tokens"))
    embedding.weight[BAD] = mx.inf
    return model


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("value", [0.0, -0.0, 65504.0, -65504.0, np.inf, -np.inf, np.nan, -np.nan])
def test_the_bits_show_what_is_not_finite(dtype, value):
    bits = MLXBackend().to_host({"": mx.array([1.0, value, -2.0]).astype(getattr(mx, dtype))})[""]
    assert is_poisoned(dtype, bits, is_checkpoint=False) == (not np.isfinite(value))
    assert is_poisoned(dtype, bits, is_checkpoint=True) == (not value < np.inf)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
@pytest.mark.parametrize(
    "entry",
    [
        lambda e, m: list(e.generate_step(POISONED, max_tokens=2)),
        lambda e, m: e.batch_generate([POISONED], max_tokens=2),
        lambda e, m: e.prefill(POISONED),
        lambda e, m: e.commit(POISONED, prefilled(m, POISONED)),
    ],
    ids=["generate", "batch", "prefill", "commit"],
)
def test_a_request_that_overflows_stores_nothing(name, entry, tmp_path, caplog):
    model = overflowing(name)
    with CacheEngine(model, tokenizer(), cache_dir=tmp_path, block_size=16) as engine:
        entry(engine, model)
        assert engine.stats()["memory_bytes"] == 0
    assert entry_files(tmp_path) == []
    assert "NaN or infinity" in caplog.text


def test_nor_does_a_servers_cache_or_an_import_take_such_state(tmp_path):
    model, cache = shared("llama"), PromptCache(block_size=16)
    layers = prefilled(model, PROMPT)
    layers[1].values[..., 20, :] = mx.nan
    cache.insert_cache(model, PROMPT, layers)
    assert cache.fetch_nearest_cache(model, PROMPT)[1] == PROMPT[16:]
    save_prompt_cache(str(tmp_path / "file.safetensors"), layers)
    with pytest.raises(InputError, match="NaN or infinity"):
        CacheEngine(model).import_prompt_cache(tmp_path / "file.safetensors", PROMPT)


def test_a_poisoned_file_with_a_right_checksum_is_found_and_never_served(tmp_path):
    model, place = shared("llama"), {"cache_dir": tmp_path, "block_size": 64}
    with CacheEngine(model, **place) as engine:
        engine.prefill(PROMPT)
    for path in entry_files(tmp_path):
        data = path.read_bytes()
        if (
            json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["start"]
            == "64"
        ):
            path.write_bytes(
                with_edited_header(data[:-1024] + np.full(256, np.nan, "f4").tobytes(), id)
            )
    engine = CacheEngine(model, **place)
    (problem,) = engine.check()
    assert "NaN or infinity" in problem
    assert ask(engine, model, PROMPT)[1].cached_tokens == 64
    assert engine.check() == []


@pytest.mark.parametrize("token", [2**32 + 5, 256, 10**9, -1])
@pytest.mark.parametrize("call", ["generate", "prefill", "batch_generate"])
def test_an_id_outside_the_vocabulary_is_named(token, call):
    engine, prompt = CacheEngine(shared("llama"), tokenizer()), [5, token, 6]
    with pytest.raises(InputError, match=f"token 1 of the prompt has the id {token}, .* 0 to 255"):
        getattr(engine, call)([prompt] if call == "batch_generate" else prompt)
    assert engine.stats()["memory_bytes"] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": "3"},
        {"max_tokens": 2.5},
        {"kv_group_size": 0, "kv_bits": 4},
        {"kv_bits": "4"},
    ],
)
def test_an_option_of_the_wrong_kind_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        CacheEngine(shared("llama")).generate_step(PROMPT, **options)


def test_numpy_integers_work_wherever_integers_do():
    model, n = shared("qwen2"), np.int32
    engine = CacheEngine(model, tokenizer(), block_size=n(16), memory_limit=np.int64(1 << 30))
    options = {"max_tokens": n(4), "prefill_step_size": n(32), "max_kv_size": n(200)}
    expected = cold(model, PROMPT)[0]
    assert [token for token, _ in engine.generate_step(PROMPT, **options)] == expected
    assert ask(engine, model, PROMPT, max_kv_size=200)[1].cached_tokens == 99
    for limit in (n(4), np.array([4])):
        done = engine.batch_generate([PROMPT], max_tokens=limit, return_token_ids=True)
        assert done.token_ids == [expected]


def test_the_default_limit_follows_the_weights_of_the_model_in_use(monkeypatch):
    small, large = shared("llama"), build("llama", num_hidden_layers=8)
    monkeypatch.setattr(MLXBackend, "working_set_nbytes", lambda self: 4_000_000)
    cache, limits = PromptCache(), []
    for model in (small, large, small):
        cache.fetch_nearest_cache(model, PROMPT)
        weights = sum(array.nbytes for _, array in mlx_utils.tree_flatten(model.parameters()))
        limits.append(cache.stats()["memory_limit"])
        assert limits[-1] == pytest.approx((4_000_000 - weights) / 2, rel=0.05)
    assert limits[0] == limits[2] > limits[1]


def test_memory_is_given_back_when_the_system_runs_short(monkeypatch):
    engine = CacheEngine(shared("llama"), block_size=16)
    engine.prefill(PROMPT[:20], pin=True)
    engine.prefill(PROMPT)
    memory = psutil.virtual_memory()._replace(available=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    engine._manager._next_look = 0
    for _ in range(2):  # asking evicts nothing
        assert engine.explain(PROMPT).reuse.cached_tokens == len(PROMPT) - 1
    assert ask(engine, shared("llama"), PROMPT)[1].cached_tokens == 32  # the pin's two blocks


def test_an_allocation_that_fails_during_a_restore_is_a_miss(monkeypatch):
    def fail(self, specs):
        raise RuntimeError("[metal::malloc] Resource limit exceeded")

    engine = CacheEngine(shared("llama"))
    engine.prefill(PROMPT)
    monkeypatch.setattr(MLXBackend, "allocate", fail)
    assert ask(engine, shared("llama"), PROMPT[:30])[1].reason.startswith("unreadable")
    assert engine.check() == []


def test_a_short_hit_allocates_no_rows_for_the_rest_of_the_prompt():
    engine = CacheEngine(shared("llama"))
    engine.prefill(PROMPT)
    assert engine.fetch(PROMPT[:3] + [1] * 4000).cache[0].keys.shape[2] == 3 + 512


def test_an_id_that_only_the_draft_model_lacks_is_named():
    with pytest.raises(InputError, match="ids run from 0 to 127"):
        CacheEngine(shared("llama")).prefill([5, 250], draft_model=build("llama", vocab_size=128))


def test_a_size_of_zero_is_named_even_where_mlx_lm_would_not_read_it():
    engine = CacheEngine(shared("llama"), tokenizer())
    with pytest.raises(InputError, match="kv_group_size"):
        engine.generate(PROMPT, kv_group_size=0)
    with pytest.raises(InputError, match="prefill_batch_size"):
        engine.batch_generate([PROMPT], prefill_batch_size=0)


@pytest.mark.parametrize("name", ["qwen3_next", "gemma3_text"])
def test_a_pin_reaches_a_disk_that_has_lost_the_prompt(name, tmp_path):
    with CacheEngine(shared(name), cache_dir=tmp_path, block_size=16) as engine:
        engine.prefill(PROMPT)
        engine.flush()
        DiskTier(tmp_path).clear()
        engine.prefill(PROMPT, pin=True)
    with CacheEngine(shared(name), cache_dir=tmp_path, block_size=16) as engine:
        assert ask(engine, shared(name), PROMPT)[1].cached_tokens == len(PROMPT) - 1
        assert engine.unpin(PROMPT)


def test_a_pin_that_is_made_during_a_repair_stays(tmp_path, monkeypatch):
    with CacheEngine(shared("llama"), cache_dir=tmp_path, block_size=16) as engine:
        engine.prefill(PROMPT)
        engine.flush()
        monkeypatch.setattr(Index, "is_sound", lambda _: not engine.prefill(PROMPT, pin=True))
        assert DiskTier(tmp_path).check(repair=True) == ["the index is damaged"]
    assert len(DiskTier(tmp_path).pins()) == 1
