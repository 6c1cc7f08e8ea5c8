"""What an earlier release stored is used once a little of it has been computed again."""

import mlx.core as mx
import pytest

from mlx_cache import CacheEngine
from mlx_cache.models.runner import MLXRunner
from tests import zoo
from tests.support import as_release, ask, build, shared, tokens

QUANTIZED = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0, "prefill_step_size": 32}


def stored_turn(model, folder, length, **options):
    with as_release("0.3"), CacheEngine(model, cache_dir=folder, block_size=16) as engine:
        reply = [t for t, _ in engine.generate_step(tokens(length), max_tokens=9, **options)]
        return [*tokens(length), *reply, 5]


def would_hit(model, folder, prompt, **options):
    with as_release("0.3"), CacheEngine(model, cache_dir=folder, block_size=16) as engine:
        return engine.explain(prompt, **options).reuse.cached_tokens


@pytest.mark.parametrize("name", zoo.per_layout())
@pytest.mark.slow
def test_the_same_model_hits_as_far_as_that_release_would(name, tmp_path):
    model = shared(name)
    for prompt in (stored_turn(model, tmp_path, 90), tokens(90)):
        expected = would_hit(model, tmp_path, prompt)
        engine = CacheEngine(model, cache_dir=tmp_path, block_size=16)
        assert ask(engine, model, prompt, store=False)[1].cached_tokens == expected
    assert expected == 89


@pytest.mark.parametrize("options", [{}, QUANTIZED], ids=["bfloat16", "quantized"])
def test_so_it_does_with_coarse_rounding(options, tmp_path):
    model = build("llama")
    model.set_dtype(mx.bfloat16)
    prompt = stored_turn(model, tmp_path, 90, **options)
    engine = CacheEngine(model, cache_dir=tmp_path, block_size=16)
    assert engine.prefill(prompt, **options).cached_tokens == len(prompt) - 1


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_next"])
def test_the_check_is_short_and_is_made_once(name, tmp_path):
    model = shared(name)
    prompt = stored_turn(model, tmp_path, 900)[:900]
    engine, counts = CacheEngine(model, cache_dir=tmp_path, block_size=16), []
    feed = MLXRunner.feed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MLXRunner, "feed", lambda *a: counts.append(len(a[2])) or feed(*a))
        for most in (32, 0):
            counts.clear()
            assert ask(engine, model, prompt)[1].cached_tokens == 899
            assert sum(counts) == most


def test_an_embedding_that_only_an_early_token_has_is_checked(tmp_path):
    model, prompt = build("llama", vocab_size=20000), [19000, *tokens(90)]
    with as_release("0.3"), CacheEngine(model, cache_dir=tmp_path) as engine:
        engine.prefill(prompt)
    model.model.embed_tokens.weight[19000, 30] += 0.05
    engine = CacheEngine(model, cache_dir=tmp_path)
    assert engine.explain(prompt).reuse.cached_tokens == 90
    assert ask(engine, model, prompt)[1].cached_tokens == 0
