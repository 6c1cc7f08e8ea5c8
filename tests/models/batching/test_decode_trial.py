"""The trial passes sound models in any dtype, and no model gets a way that is wrong for it."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_cache.models.batching.batches import Batching, batching_verdict, new_decode_batch
from mlx_cache.models.batching.one_pass import OnePass
from tests.models.batching.support import decode, filled, or_all, runner_of, step_all
from tests.support import build, shared

# Stock mlx-lm cannot run these on a CPU once `narrowed` has quantized them.
NOT_QUANTIZABLE = ("afm7", "deepseek_v41+exact", "kimi_k3", "seed_oss")
LATE = 62  # beyond the trial's lengths, and among those that `decode` reaches


def narrowed(model):
    def is_quantizable(_, module):
        return hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0

    model.set_dtype(mx.bfloat16)
    nn.quantize(model, 32, class_predicate=is_quantizable)
    return model


def planted(call, part="self_attn"):
    """A Llama in whose last layer one module runs ``call(module, its stock call, *arguments)``."""
    model = build("llama")
    module = model.layers[-1][part]
    stock = type(module).__call__

    class Planted(type(module)):
        def __call__(self, *arguments):
            return call(self, lambda *given: stock(self, *given), *arguments)

    module.__class__ = Planted
    return model


@pytest.mark.parametrize("name", or_all("gpt_oss", "ministral3", but=NOT_QUANTIZABLE))
def test_16_bits_and_quantized_weights_change_no_verdict(name):
    wide, narrow = (batching_verdict(runner_of(m)) for m in (shared(name), narrowed(build(name))))
    assert (narrow.batching, narrow.allows_padding) == (wide.batching, wide.allows_padding)
    assert (narrow.mechanism is OnePass) == (wide.mechanism is OnePass)


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gemma3_text", "gemma4_text", "gpt_oss"])
def test_the_most_used_models_run_in_one_pass(name):
    assert batching_verdict(runner_of(shared(name))).mechanism is OnePass


@pytest.mark.parametrize(("name", "is_one_pass"), [("gemma3_text", True), ("ministral3", False)])
def test_kernels_that_round_a_batch_otherwise_fail_no_model(name, is_one_pass, monkeypatch):
    """A CPU gives a row the same bits in any batch. Metal has other kernels for a single row."""
    linear = nn.QuantizedLinear.__call__

    def rounded_otherwise(module, x):
        result = linear(module, x)
        last_bits = 2.0**-7 * (mx.arange(result.shape[-1]) % 3 - 1)
        return result if len(x) == 1 else (result * (1 + last_bits)).astype(result.dtype)

    monkeypatch.setattr(nn.QuantizedLinear, "__call__", rounded_otherwise)
    verdict = batching_verdict(runner_of(narrowed(build(name))))
    assert verdict.batching is Batching.UNPADDED
    assert (verdict.mechanism is OnePass) == is_one_pass


def leak_from_other_rows(module, stock, x):
    return stock(x) + 0.02 * (x.mean(0) - x)


def leak_from_the_row_before(module, stock, x):
    return stock(x) + 0.02 * (mx.cumsum(x, 0) - x)


def scale_by_the_batchs_size(module, stock, x):
    return stock(x) * len(x)


@pytest.mark.parametrize(
    "call", [leak_from_other_rows, leak_from_the_row_before, scale_by_the_batchs_size]
)
@pytest.mark.parametrize("prepare", [lambda model: model, narrowed], ids=["float32", "4-bit"])
def test_a_module_that_mixes_rows_gets_separate_passes(call, prepare):
    model = prepare(planted(call, "mlp"))
    runner = runner_of(model)
    verdict = batching_verdict(runner)
    assert (verdict.batching, verdict.allows_padding) == (Batching.SEPARATE, False)
    assert "Planted mixes the rows" in verdict.reason
    assert {new_decode_batch(runner, way).batching for way in Batching} == {Batching.SEPARATE}


def scale_late(module, stock, x, mask, cache):
    return stock(x * (2 if cache.offset > LATE else 1), mask, cache)


def scale_at_one_position(module, stock, x, mask, cache):
    return stock(x * (2 if cache.offset == LATE else 1), mask, cache)


def scale_late_if_the_offset_is_a_number(module, stock, x, mask, cache):
    is_late = isinstance(cache.offset, int) and cache.offset > LATE
    return stock(x * (2 if is_late else 1), mask, cache)


def scale_late_if_the_cache_has_a_size(module, stock, x, mask, cache):
    is_late = hasattr(cache, "size") and cache.size() > LATE
    return stock(x * (2 if is_late else 1), mask, cache)


def scale_late_in_place(module, stock, x, mask, cache):
    if cache.offset > LATE:
        x *= 2
    return stock(x, mask, cache)


def take_a_detour_late(module, stock, x, mask, cache):
    return stock(module.o_proj(x) if cache.offset > LATE else x, mask, cache)


@pytest.mark.parametrize(
    "call",
    [
        scale_late,
        scale_at_one_position,
        scale_late_if_the_offset_is_a_number,
        scale_late_if_the_cache_has_a_size,
        scale_late_in_place,
        take_a_detour_late,
    ],
)
def test_what_a_model_does_only_past_the_trials_lengths_is_still_right(call):
    model = planted(call)
    for way in (Batching.UNPADDED, Batching.PADDED):
        batch = new_decode_batch(runner_of(model), way)
        assert batch.batching is Batching.UNPADDED
        decode(model, batch)


def test_a_model_that_keeps_a_sequences_value_in_a_module_gets_separate_passes():
    def call(module, stock, x, mask, cache):
        module.late_scale = 2 if cache.offset > LATE else 1
        return stock(x, mask, cache) * module.late_scale

    model = planted(call)
    verdict = batching_verdict(runner_of(model))
    assert verdict.batching is Batching.SEPARATE
    assert "writes to Planted.late_scale" in verdict.reason
    decode(model, new_decode_batch(runner_of(model)))


def test_a_model_that_keeps_a_sequences_value_outside_its_modules_gets_separate_passes():
    scratch = {}

    def call(module, stock, x, mask, cache):
        scratch["scale"] = 1 + cache.offset / 1000
        return stock(x, mask, cache) * scratch["scale"]

    verdict = batching_verdict(runner_of(narrowed(planted(call))))
    assert verdict.batching is Batching.SEPARATE
    assert "take turns" in verdict.reason


def test_an_error_in_one_sequence_reaches_the_caller_and_the_batch_serves_the_next():
    def call(module, stock, x, mask, cache):
        if cache.offset == 50:
            raise ValueError("planted")
        return stock(x, mask, cache)

    model = planted(call)
    batch = filled(model, [9, 50, 4])
    with pytest.raises(ValueError, match="planted"):
        step_all(batch, range(3))
    for key in range(3):
        batch.remove(key)
    decode(model, batch)
