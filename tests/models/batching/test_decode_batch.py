"""Each way of decoding together, held to each sequence alone with stock mlx-lm."""

import copy
import gc
import io
import json
import weakref

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import KVCache, QuantizedKVCache, make_prompt_cache

from mlx_cache.errors import InputError
from mlx_cache.layers import state
from mlx_cache.models.batching.batches import (
    Batching,
    batching_verdict,
    new_decode_batch,
)
from mlx_cache.models.batching.prefills import Row, UnpaddedPrefill
from mlx_cache.models.batching.shared_modules import leaves
from mlx_cache.models.compat import counting_passes
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel
from mlx_cache.store.backends.mlx import MLXBackend
from tests import zoo
from tests.models.batching.support import (
    assert_close,
    decode,
    filled,
    or_all,
    runner_of,
    start,
    step_all,
)
from tests.support import ROOT, build, shared, tokens

# Beside one model for each layout: those whose passes differ most from Llama's.
FAMILIES = ["ministral3", "deepseek_v3", "gemma4_text", "gemma3n", "gpt_oss", "qwen3_5", "jamba"]
MODELS = zoo.by_default((name for name in zoo.ALL if name not in FAMILIES), *zoo.COMMON)
LIFE_SIZE = json.loads((ROOT / "mlx_cache/bench/life_size.json").read_text())
# For each sequence: its prompt's length, and the steps at which it joins and leaves. One passes
# token 64, where the zoo's scales and RoPEs change, and one wraps its windows and chunks (20, 24).


@pytest.mark.parametrize("name", FAMILIES + MODELS)
def test_unpadded_sequences_decode_as_they_would_alone(name):
    batch = new_decode_batch(runner_of(shared(name)))
    assert batch.batching is Batching.UNPADDED
    decode(shared(name), batch)


@pytest.mark.parametrize("name", or_all(*zoo.COMMON, "afm7", "jamba"))
def test_asking_for_padding_gives_an_exact_batch(name):
    runner = runner_of(shared(name))
    batch = new_decode_batch(runner, Batching.PADDED)
    assert (batch.batching is Batching.PADDED) == batching_verdict(runner).allows_padding
    if batch.batching is Batching.PADDED:
        decode(shared(name), batch)


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_separate_passes_are_exact(name):
    batch = new_decode_batch(runner_of(shared(name)), Batching.SEPARATE)
    assert batch.batching is Batching.SEPARATE
    decode(shared(name), batch)


@pytest.mark.parametrize("name", ["gpt_oss", *map(zoo.full, ["llama", "gemma3_text", "qwen3_5"])])
@pytest.mark.parametrize("way", [Batching.UNPADDED, Batching.PADDED])
def test_life_size_layouts_across_a_wrap_and_a_growth_of_the_rows(name, way):
    model = zoo.build(name, LIFE_SIZE[name])
    batch = new_decode_batch(runner_of(model), way)
    assert batch.batching is way
    wraps = LIFE_SIZE[name]["config"].get("sliding_window", 130) - 2
    decode(model, batch, {"wraps": (wraps, 0, 5), "grows": (254, 0, 4), "short": (4, 1, 5)})


@pytest.mark.parametrize("name", ["llama", "qwen3_next", "mistral3", "llama+dynamic_ntk"])
def test_sequences_are_quantized_each_at_its_own_step(name):
    model, kinds = shared(name), set()
    runner = runner_of(model, kv_bits=8, kv_group_size=32, quantized_kv_start=21)
    batch = new_decode_batch(runner, Batching.PADDED)
    assert batch.batching is Batching.UNPADDED
    assert "quantized" in batching_verdict(runner).padding_refusal

    def end_step(cache):
        maybe_quantize_kv_cache(cache, 21, 32, 8)
        kinds.update(map(type, cache))

    decode(model, batch, tolerance=5e-3, end_step=end_step)  # a rounding may move an 8-bit step
    assert {KVCache, QuantizedKVCache} <= kinds


def test_max_kv_size_keeps_each_sequences_first_tokens():
    model = shared("qwen3")
    batch = new_decode_batch(runner_of(model, max_kv_size=20), Batching.PADDED)
    assert batch.batching is Batching.UNPADDED
    decode(model, batch, max_kv_size=20)


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gemma4_text", "deepseek_v3", "ministral3"])
def test_each_weight_matrix_is_read_as_often_as_for_one_sequence(name, monkeypatch):
    model, calls = shared(name), []
    batch = filled(model, [9, 30, 4])
    for owner, method in [(nn.Linear, "__call__"), (nn.Embedding, "as_linear")]:

        def counted(module, x, call=getattr(owner, method)):  # noqa: B008
            calls.append((id(module.weight), len(x)))
            return call(module, x)

        monkeypatch.setattr(owner, method, counted)
    model(mx.array([[5]]), cache=make_prompt_cache(model))
    expected = [(weight, 3) for weight, _ in calls]
    calls.clear()
    step_all(batch, range(3))
    assert calls == expected


@pytest.mark.parametrize("name", ["qwen3_5", "ministral3"])
def test_sequences_keep_their_own_objects_and_the_model_is_untouched(name):
    model = build(name)

    def outline():
        parts = model.modules()
        return [(type(m), id(m), list(map(id, m.values())), list(vars(m))) for m in parts]

    batch, before = filled(model, [9, 30]), outline()
    cache = batch.cache_of(0)
    layers = list(map(id, cache))
    step_all(batch, range(2))
    assert batch.remove(0) is cache
    assert list(map(id, cache)) == layers
    assert {type(a) for a in leaves([c.state for c in cache]) if isinstance(a, mx.array)} == {
        mx.array
    }
    assert outline() == before


def test_one_sequence_makes_stocks_pass():
    model = shared("qwen3_5")
    batch = filled(model, [9])
    with counting_passes(model) as passes:
        logits = step_all(batch, [0])
    assert passes == [1]
    assert mx.array_equal(logits, model(mx.array([[9]]), cache=start(model, 9))[:, -1])


def pending(batch, keys):
    """How many operations the sequences' states wait for."""
    arrays = leaves([[layer.state for layer in batch.cache_of(key)] for key in keys])
    graph = io.StringIO()
    mx.export_to_dot(graph, [array for array in arrays if isinstance(array, mx.array)])
    return graph.getvalue().count("shape=rectangle")


@pytest.mark.parametrize("name", or_all("qwen3_next", "deepseek_v32"))
@pytest.mark.parametrize("way", [Batching.UNPADDED, Batching.PADDED])
def test_no_unevaluated_graph_grows_with_the_reply(name, way):
    batch, sizes = filled(shared(name), [33, 25], way), []
    for _ in range(2):
        for _ in range(4):
            mx.eval(step_all(batch, range(2)))
        sizes.append(pending(batch, range(2)))
    assert sizes[1] <= sizes[0]


@pytest.mark.parametrize("way", [Batching.UNPADDED, Batching.PADDED])
def test_no_sequence_keeps_anothers_state_alive(way):
    model = build("qwen3_next", linear_key_head_dim=128, linear_value_head_dim=128)
    batching_verdict(runner_of(model))
    gc.collect()
    mx.synchronize()
    weights = mx.get_active_memory()

    def held():
        mx.synchronize()
        return mx.get_active_memory() - weights

    batch = filled(model, [9] * 4, way)
    mx.eval(step_all(batch, range(4)))
    four, kept = held(), batch.remove(0)
    batch.remove(1)
    batch.remove(2)
    mx.eval(step_all(batch, [3]))
    mx.eval(step_all(batch, [3]))
    assert held() < 0.6 * four
    batch.remove(3)
    assert sum(layer.nbytes for layer in kept) <= held() < 0.35 * four


def test_a_verdict_is_remembered_until_the_weights_change_and_keeps_no_model_alive():
    model = build("ministral3")
    tracked = TrackedModel(model, MLXBackend())
    verdict = batching_verdict(MLXRunner(tracked, Options()))
    assert batching_verdict(MLXRunner(tracked, Options(prefill_step_size=8))) is verdict
    model.model.norm.weight = model.model.norm.weight * 2
    assert batching_verdict(MLXRunner(tracked, Options())) is not verdict
    reference = weakref.ref(model.layers[0].mlp)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("way", Batching)
def test_a_mistaken_call_is_refused_and_changes_nothing(way):
    model = shared("llama")
    batch = filled(model, [9, 4], way)
    with pytest.raises(InputError, match="already has"):
        batch.add(1, start(model, 3))
    for keys in ([], [0, 2], [0, 1, 2], *[[0]] * (way == "padded")):
        with pytest.raises(InputError, match="one token for each sequence"):
            step_all(batch, keys)
    assert state.token_counts(batch.cache_of(0)) == {9}


PREFILL_TOGETHER = ("llama", "gemma3_text", "gemma4_text", "gpt_oss")


def assert_prefilling_together_changes_nothing(model, tolerance=2e-4):
    lengths, widths = (61, 18, 0, 3, 90), (9, 30, 4, 1, 1)  # past token 64, and across a wrap
    prompts = [mx.array([tokens(width, width)]) for width in widths]
    caches = [start(model, length) for length in lengths]
    alone = copy.deepcopy(caches)
    UnpaddedPrefill(runner_of(model))(list(map(Row, prompts, caches)))
    for prompt, cache, own in zip(prompts, caches, alone, strict=True):
        model(prompt, cache=own)
        found, expected = (model(mx.array([[7]]), cache=each) for each in (cache, own))
        assert_close(found, expected, tolerance)


@pytest.mark.parametrize("name", or_all(*PREFILL_TOGETHER))
def test_sequences_that_prefill_together_go_on_as_they_would_alone(name):
    model = shared(name)
    if not batching_verdict(runner_of(model)).prefills_together:
        assert name not in PREFILL_TOGETHER
        pytest.skip("this model gives each prefill a pass of its own")
    assert_prefilling_together_changes_nothing(model)


@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float16, 0.01), (mx.bfloat16, 0.05)])
def test_sequences_prefill_together_with_weights_of_16_bits(dtype, tolerance):
    model = build("llama")
    model.set_dtype(dtype)
    assert batching_verdict(runner_of(model)).prefills_together
    assert_prefilling_together_changes_nothing(model, tolerance)


def test_a_quantized_cache_is_not_prefilled_together():
    assert not batching_verdict(runner_of(shared("llama"), kv_bits=8)).prefills_together


def test_a_model_whose_tokens_see_the_filling_does_not_prefill_together():
    class SeesLaterTokens(nn.Module):
        def __call__(self, x):
            return mx.broadcast_to(x[:, -1:], x.shape)

    model = build("llama")
    model.layers[0].mlp = SeesLaterTokens()
    verdict = batching_verdict(runner_of(model))
    assert (verdict.batching, verdict.prefills_together) == (Batching.UNPADDED, False)
