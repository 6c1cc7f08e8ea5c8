"""A digest that is the same on every device, and what version 0.1 stored under its own."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import rope_utils

from mlx_cache import CacheEngine, InputError
from mlx_cache.models.identity.digests import Identity, Outline
from mlx_cache.store.backends.mlx import MLXBackend
from tests.models.identity.support import CHANGES, add_adapter, last_bits, one_value
from tests.support import as_release, ask, build, shared, tokens

PROMPT = tokens(40)
LLAMA3 = {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}
DERIVING = ["deepseek_v2", "deepseek_v3", "gemma4_text", "hunyuan", "nanochat", "phi3"]


def digests(model):
    return Identity(MLXBackend()).digests(Outline(model))


def change_frequencies(model, change):
    for module in model.modules():
        for name in {"_freqs", "_rope_freqs"} & module.keys():
            module[name] = mx.array(change(np.array(module[name])))


@pytest.mark.parametrize("name", DERIVING)
def test_last_bits_do_not_count_and_the_slightest_real_change_does(name):
    model = build(name)
    here = digests(model)
    change_frequencies(model, last_bits)
    there = digests(model)
    assert (there[0] == here[0], there[1] == here[1]) == (True, False)
    change_frequencies(model, one_value)
    assert digests(model)[0] != here[0]


def test_another_rope_is_another_digest_however_it_came_about(monkeypatch):
    replaced, swapped = (build("llama", **LLAMA3) for _ in range(2))
    rope = replaced.layers[0].self_attn.rope
    rope._freqs = rope_utils.Llama3RoPE(rope.dims, base=9, scaling_config={"factor": 8.0})._freqs
    swapped.layers[0].self_attn.rope._freqs = swapped.layers[1].self_attn.rope._freqs[::-1]
    other = build("llama", rope_scaling={"rope_type": "llama3", "factor": 8.001})
    found = {digests(model)[0] for model in (build("llama", **LLAMA3), replaced, swapped, other)}
    make = rope_utils.Llama3RoPE.__init__
    monkeypatch.setattr(
        rope_utils.Llama3RoPE, "__init__", lambda self, **given: make(self, **given | {"base": 9})
    )
    assert len(found | {digests(build("llama", **LLAMA3))[0]}) == 5


def test_the_callers_seed_samples_what_it_would_have():
    model = shared("phi3")
    mx.random.seed(7)
    expected = mx.random.uniform(shape=(2,)).tolist()
    mx.random.seed(7)
    assert digests(model)[1]
    assert mx.random.uniform(shape=(2,)).tolist() == expected


@pytest.mark.parametrize("name", ["phi3", "gemma4_text"])
def test_what_lies_under_the_first_releases_digest_is_found_unpinned_and_imported(name, tmp_path):
    model, file, place = shared(name), tmp_path / "file.safetensors", {"block_size": 16}
    with as_release("0.1"), CacheEngine(model, cache_dir=tmp_path, **place) as engine:
        engine.prefill(PROMPT, pin=True)
        engine.export_prompt_cache(file, PROMPT)
        old = engine._tracked.snapshot().digest
    assert digests(model)[0] != old == digests(model).sampled[1]
    with CacheEngine(model, cache_dir=tmp_path, **place) as engine:
        assert ask(engine, model, PROMPT, salt="other")[1].cached_tokens == 0
        assert engine.explain(PROMPT).reuse.cached_tokens == 39
        pins, reuse = sorted(tmp_path.rglob("*.pin")), engine.prefill(PROMPT, pin=True)
        moved = sorted(tmp_path.rglob("*.pin"))
        assert (len(engine._manager.store.pins()), set(moved) & set(pins)) == (1, set())
        assert (reuse.cached_tokens, reuse.tier) == (39, "disk")
        assert ask(engine, model, [*PROMPT, 5, 6])[1].tier == "memory"
        assert (engine.unpin(PROMPT), engine.check()) == (True, [])
    assert list(tmp_path.rglob("*.pin")) == []
    engine = CacheEngine(model)
    engine.import_prompt_cache(file, PROMPT)
    assert ask(engine, model, [*PROMPT, 5])[1].cached_tokens == 40
    other = build(name)
    change_frequencies(other, one_value)
    with pytest.raises(InputError, match="other weights"):
        CacheEngine(other).import_prompt_cache(file, PROMPT)


def test_so_is_what_a_draft_models_earlier_digest_keyed_on_a_remote(redis_server):
    def cached():
        with CacheEngine(shared("llama"), remote=redis_server.url, model_id="m") as engine:
            return engine.prefill(PROMPT, draft_model=build("llama", **LLAMA3)).cached_tokens

    with as_release("0.1"):
        assert cached() == 0
    assert cached() == 39


def test_a_request_walks_the_model_once(monkeypatch):
    model, walks, walk = shared("qwen3_next"), [], Outline._walk
    engine = CacheEngine(model, block_size=16)
    monkeypatch.setattr(Outline, "_walk", lambda outline: walks.append(1) or walk(outline))
    steps = {"prefill_step_size": 8, "prompt_progress_callback": lambda done, total: None}
    list(engine.generate_step(PROMPT, max_tokens=3, **steps))
    assert (len(walks), engine.stats()["memory_blocks"]) == (1, 3)


@pytest.mark.parametrize("change", CHANGES)
def test_the_check_before_a_store_notices_all_that_a_walk_does(change):
    model = build("llama")
    add_adapter(model)
    snapshot = CacheEngine(model)._tracked.snapshot()
    assert snapshot.is_current()
    CHANGES[change](model)
    assert not snapshot.is_current()


def test_a_field_that_mlx_vlm_uses_as_a_memo_counts_in_a_users_module():
    class Scaled(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self._compiled_apply = lambda x: x * factor

    assert digests(Scaled(1)) != digests(Scaled(5))
