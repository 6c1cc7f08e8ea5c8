"""What an earlier release stored is used once a little of it has been computed again."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import llama

import mlx_cache
from mlx_cache import CacheEngine
from mlx_cache.models.identity import weights
from mlx_cache.models.runner import MLXRunner
from mlx_cache.reuse.repinning import outdated_pins
from tests import zoo
from tests.support import as_release, ask, build, shared, tokens, unseen

QUANTIZED = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0, "prefill_step_size": 32}


def stored_turn(model, folder, length, **options):
    with as_release("0.3"), CacheEngine(model, cache_dir=folder, block_size=16) as engine:
        reply = [t for t, _ in engine.generate_step(tokens(length), max_tokens=9, **options)]
        return [*tokens(length), *reply, 5]


def would_hit(model, folder, prompt, **options):
    with as_release("0.3"), CacheEngine(model, cache_dir=folder, block_size=16) as engine:
        return engine.explain(prompt, **options).reuse.cached_tokens


@pytest.fixture
def all_sampled(monkeypatch):
    """Every matrix is hashed by a sample, as those of a real model are."""
    monkeypatch.setattr(weights, "_WHOLE_NBYTES", 0)


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each prefill pass."""
    counts, feed = [], MLXRunner.feed
    monkeypatch.setattr(MLXRunner, "feed", lambda *a: counts.append(len(a[2])) or feed(*a))
    return counts


def pinned_by_0_3(model, folder, prompt):
    with as_release("0.3"), CacheEngine(model, cache_dir=folder) as engine:
        engine.prefill(prompt, pin=True)
        return pins(engine)


def pins(engine):
    return {pin.id for pin in engine._manager.store.pins()}


@pytest.mark.parametrize("name", zoo.by_default(zoo.ALL, *zoo.COMMON))
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
@pytest.mark.slow
def test_the_same_model_hits_as_far_as_that_release_would(name, dtype, tmp_path, all_sampled):
    model = build(name)
    if dtype != mx.float32 and any("Switch" in type(m).__name__ for m in model.modules()):
        pytest.skip("on a CPU, MLX runs experts only in float32")
    model.set_dtype(dtype)
    for prompt in (stored_turn(model, tmp_path, 90), tokens(90)):
        expected = would_hit(model, tmp_path, prompt)
        engine = CacheEngine(model, cache_dir=tmp_path, block_size=16)
        if dtype == mx.float32:
            assert ask(engine, model, prompt, store=False)[1].cached_tokens == expected
        assert engine.fetch(prompt).reuse.cached_tokens == expected


@pytest.mark.parametrize("options", [{}, QUANTIZED], ids=["bfloat16", "quantized"])
def test_so_it_does_with_coarse_rounding(options, tmp_path, all_sampled):
    model = build("llama")
    model.set_dtype(mx.bfloat16)
    prompt = stored_turn(model, tmp_path, 90, **options)
    engine = CacheEngine(model, cache_dir=tmp_path, block_size=16)
    assert engine.prefill(prompt, **options).cached_tokens == len(prompt) - 1


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_next", "mamba2"])
def test_the_check_is_short_and_is_made_once(name, tmp_path, fed):
    model, prompt = shared(name), tokens(900)
    pinned_by_0_3(model, tmp_path, prompt)
    engine = CacheEngine(model, cache_dir=tmp_path)
    for counts in (range(8, 33), [0]):
        fed.clear()
        assert ask(engine, model, prompt)[1].cached_tokens == 899
        assert sum(fed) in counts


@pytest.mark.parametrize("name", ["mamba2", "qwen3_moe"])
def test_what_no_short_check_covers_is_a_miss_in_ordinary_steps(name, tmp_path, all_sampled, fed):
    model, prompt = build(name), tokens(300)
    old = pinned_by_0_3(model, tmp_path, prompt)
    engine = CacheEngine(model, cache_dir=tmp_path)
    fed.clear()
    reuse = ask(engine, model, prompt, prefill_step_size=64)[1]
    assert (reuse.cached_tokens, sum(fed), max(fed)) == (0, 299, 64)
    assert "stored its first 299 tokens, but no short check" in reuse.reason
    assert engine.prefill(prompt, pin=True).cached_tokens == 299
    assert len(pins(engine) - old) == len(pins(engine)) == 1


@pytest.mark.parametrize(("name", "count"), [("llama", 0), ("mamba2", 1), ("qwen3_moe", 1)])
def test_a_pin_that_cannot_be_checked_is_offered_for_repinning(name, count, tmp_path, all_sampled):
    pinned_by_0_3(model := build(name), tmp_path, prompt := tokens(300))
    engine = CacheEngine(model, cache_dir=tmp_path)
    store, runner = engine._manager.store, engine._open(prompt, {}).runner
    assert len(found := outdated_pins(store, runner)) == count
    assert not any(pin.release() for pin in found)
    engine.prefill(prompt, pin=True)
    assert all(pin.release() for pin in found)
    assert (outdated_pins(store, runner), len(pins(engine))) == ([], 1)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_an_embedding_that_only_a_token_in_the_middle_has_is_checked(name, tmp_path):
    model, prompt = build(name, vocab_size=20000), [*tokens(40), 19000, *tokens(50)]
    pinned_by_0_3(model, tmp_path, prompt)
    assert CacheEngine(model, cache_dir=tmp_path).fetch(prompt).reuse.cached_tokens == 90
    table = next(m for path, m in model.named_modules() if path.endswith("embed_tokens"))
    table.weight[19000, 30] += 0.05
    engine = CacheEngine(model, cache_dir=tmp_path)
    assert engine.explain(prompt).reuse.cached_tokens == 90
    assert ask(engine, model, prompt)[1].cached_tokens == 0


@pytest.mark.parametrize("expert", [0, 1])
def test_an_edited_expert_misses(expert, tmp_path):
    model = build("qwen3_moe", num_experts=8, num_experts_per_tok=1, moe_intermediate_size=4096)
    pinned_by_0_3(model, tmp_path, prompt := tokens(90))
    model.layers[0].mlp.switch_mlp.down_proj.weight[expert, 31, 2001] = 900
    engine = CacheEngine(model, cache_dir=tmp_path)
    assert engine.explain(prompt).reuse.cached_tokens == 89
    assert ask(engine, model, prompt)[1].cached_tokens == 0


@pytest.mark.parametrize("dtype", [mx.float32, zoo.full(mx.float16), mx.bfloat16], ids=str)
def test_a_small_edit_is_not_taken_for_rounding(dtype, tmp_path):
    model, prompt = build("llama", intermediate_size=40960), tokens(50)
    model.set_dtype(dtype)
    pinned_by_0_3(model, tmp_path, prompt)
    engine = CacheEngine(model, cache_dir=tmp_path)
    assert engine.fetch(prompt).reuse.cached_tokens == 49
    model.layers[0].mlp.down_proj.weight[31, 10001] = 0.1
    assert "this model computes other state" in engine.fetch(prompt).reuse.reason


def test_kernels_that_round_by_a_passes_width_widen_the_tolerance(tmp_path, monkeypatch):
    model, prompt, call = build("llama", intermediate_size=20480), tokens(90), nn.Linear.__call__

    def rounded(layer, x):
        return (y := call(layer, x)) * (1 + 2e-4 * mx.sin(99 * y + x.shape[1]))

    monkeypatch.setattr(nn.Linear, "__call__", unseen(rounded))
    pinned_by_0_3(model, tmp_path, prompt)
    engine = CacheEngine(model, cache_dir=tmp_path)
    assert engine.fetch(prompt).reuse.cached_tokens == 89
    monkeypatch.setattr("mlx_cache.reuse.replay._NOISE_MARGIN", 0)
    assert engine.fetch(prompt).reuse.cached_tokens == 0


def test_a_start_that_another_model_stored_misses(tmp_path):
    model, prompt = build("llama", intermediate_size=20480), tokens(90)
    pinned_by_0_3(model, tmp_path, prompt[:40])
    model.layers[0].mlp.down_proj.weight[31, 10001] = 900
    pinned_by_0_3(model, tmp_path, prompt)
    assert ask(CacheEngine(model, cache_dir=tmp_path), model, prompt)[1].cached_tokens == 0


def test_a_patched_model_reads_nothing_of_that_release(tmp_path, monkeypatch):
    pinned_by_0_3(model := build("llama"), tmp_path, prompt := tokens(90))
    mask = llama.create_attention_mask
    monkeypatch.setattr(llama, "create_attention_mask", lambda *given: mask(*given))
    assert CacheEngine(model, cache_dir=tmp_path).explain(prompt).reuse.cached_tokens == 0


def test_only_the_model_that_made_a_pin_releases_it(tmp_path):
    model, edited = (build("llama", intermediate_size=20480) for _ in range(2))
    edited.layers[0].mlp.down_proj.weight[31, 10001] = 900
    old = pinned_by_0_3(model, tmp_path, prompt := tokens(90))
    with CacheEngine(edited, cache_dir=tmp_path) as engine:
        assert not engine.unpin(prompt)
        assert ask(engine, edited, prompt)[1].cached_tokens == 0
        engine.prefill(prompt, pin=True)
        assert pins(engine) > old
        assert (engine.unpin(prompt), pins(engine)) == (True, old)
    with CacheEngine(model, cache_dir=tmp_path) as engine:
        assert (engine.unpin(prompt), pins(engine)) == (True, set())


def test_on_torch_the_same_model_hits_and_an_edited_embedding_misses(tmp_path):
    pytest.importorskip("torch")
    from mlx_cache.models.torch.identity import TorchIdentity
    from tests.api.torch_support import tiny

    model = tiny(vocab_size=20000)
    prompt, digests = [*tokens(40), 19000, *tokens(50)], TorchIdentity.digests
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TorchIdentity, "digests", lambda *given: digests(*given)[1:2])
        with mlx_cache.TorchEngine(model, cache_dir=tmp_path) as engine:
            engine.prefill(prompt)
    engine = mlx_cache.TorchEngine(model, cache_dir=tmp_path)
    assert engine.fetch(prompt).reuse.cached_tokens == 90
    model.get_input_embeddings().weight.data[19000, 30] += 0.05
    assert "this model computes other state" in engine.fetch(prompt).reuse.reason
