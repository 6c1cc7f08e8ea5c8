import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import base, llama
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlx_cache.decode import ImportanceCompressor, OutlierScorer, RecencyScorer, stock
from mlx_cache.decode.compressed_layer import CompressedLayer
from mlx_cache.decode.compression import check_compressible, compressing
from mlx_cache.errors import InputError, UnsupportedError
from tests import zoo
from tests.decode.oracle import ZOO, assert_same_output, build, decode, prefilled, shared, tokens

pytestmark = pytest.mark.usefixtures("uncompiled")

OTHER_KEYS = "bailing_hybrid bailing_moe_v3 deepseek_v3 glm4_moe_lite kimi_k25 kimi_k3 kimi_vl"
NO_ROWS = "deepseek_v41 deepseek_v41+exact mamba mamba2 recurrent_gemma"
REFUSED = {
    **dict.fromkeys([*OTHER_KEYS.split(), "longcat_flash", "plamo", "stablelm"], "other keys"),
    **dict.fromkeys(NO_ROWS.split(), "no full-attention layer"),
    **dict.fromkeys(["gemma2", "phi3small"], "does not use mlx-lm's"),
    "deepseek_v32": "fails once rows have been dropped",
    "mistral4": "number of rows",
}


class Recording(ImportanceCompressor):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.calls = []

    def compress(self, keys, values, queries, *args):
        result = super().compress(keys, values, queries, *args)
        self.calls.append((queries, np.array(result.kept[0])))
        return result


class MaskedAttention:
    """The oracle: stock caches keep every row, and attention cannot see the dropped ones."""

    def __init__(self, attend, layers):
        self.attend, self.layers = attend, layers
        self.visible = {}  # by id(layer): the positions (kv_heads, rows) that were kept

    def positions(self, layer):
        kept, seen = self.visible.get(id(layer), (np.zeros((layer.keys.shape[1], 0), int), 0))
        return np.hstack([kept, np.tile(np.arange(seen, layer.offset), (len(kept), 1))])

    def drop(self, calls):
        for layer, (_, kept) in zip(self.layers, calls, strict=True):
            kept = np.take_along_axis(self.positions(layer), kept, axis=1)
            self.visible[id(layer)] = kept, layer.offset

    def __call__(self, queries, keys, values, scale, mask, **options):
        for layer in self.layers:
            if keys is getattr(layer, "fetched", None):
                count = queries.shape[2]
                seen = np.zeros(keys.shape[1:3], bool)
                np.put_along_axis(seen, self.positions(layer), True, axis=1)
                seen = mx.array(seen.repeat(queries.shape[1] // len(seen), axis=0))
                mask = seen[None, :, None] & base.create_causal_mask(count, layer.offset - count)
        return self.attend(queries, keys, values, scale=scale, mask=mask, **options)


class Remembering(KVCache):
    def update_and_fetch(self, keys, values):
        self.fetched, values = super().update_and_fetch(keys, values)
        return self.fetched, values


def check_against_masking(model, monkeypatch, num_prefilled, step_sizes):
    ours = prefilled(model, tokens(num_prefilled))
    theirs = copy.deepcopy(ours)
    layers = [layer for layer in stock.leaves(theirs) if type(layer) is KVCache]
    for layer in layers:
        layer.__class__ = Remembering
    oracle = MaskedAttention(mx.fast.scaled_dot_product_attention, layers)
    compressor = Recording(24, keep_recent=4)
    chunks = [tokens(size, seed)[None] for seed, size in enumerate(step_sizes)]
    prompt = mx.concatenate(chunks[:3], axis=1)[0]  # its end is run ahead, and must leave no trace
    with compressing(model, ours, compressor, prompt) as (step, step_cache):
        for chunk in chunks:
            with monkeypatch.context() as patch:
                patch.setattr(mx.fast, "scaled_dot_product_attention", oracle)
                expected = model(chunk, cache=theirs)
            np.testing.assert_allclose(step(chunk, step_cache), expected, atol=3e-4, rtol=1e-4)
            if compressor.calls:
                oracle.drop(compressor.calls)
                compressor.calls.clear()
    assert len(oracle.visible) == len(layers) > 0
    for layer, original in zip(stock.leaves(step_cache), stock.leaves(theirs), strict=True):
        if original in layers:
            assert layer.num_rows <= 24 < layer.offset == original.offset
        else:
            assert type(layer) is type(original)


@pytest.mark.parametrize("name", zoo.per_layout(sorted(ZOO.keys() - REFUSED.keys())))
def test_it_equals_a_full_cache_with_the_dropped_tokens_masked(name, monkeypatch):
    check_against_masking(build(name), monkeypatch, 0, [30, 9, 1, 1, 1, 1])


@pytest.mark.parametrize("num_prefilled", [1, 20, 24, 70])
@pytest.mark.parametrize("step_sizes", [[1] * 40, [1, 1, 8, 1, 30, 1]])
def test_it_starts_from_a_prefix_hit_of_any_length(num_prefilled, step_sizes, monkeypatch):
    model = build("llama", num_attention_heads=4, num_key_value_heads=2)
    check_against_masking(model, monkeypatch, num_prefilled, step_sizes)


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_the_other_architectures_are_refused_with_the_cause(name, cause):
    model = build(name)
    with pytest.raises(UnsupportedError, match=cause):
        check_compressible(model, make_prompt_cache(model), ImportanceCompressor(64))
    assert llama.scaled_dot_product_attention is base.scaled_dot_product_attention


def test_something_else_than_a_compressor_is_named():
    with pytest.raises(InputError, match="must be a KVCompressor"):
        check_compressible(shared("llama"), make_prompt_cache(shared("llama")), 64)


def generate(model, compressor, prompt, max_tokens=20, **options):
    with compressing(model, make_prompt_cache(model), compressor, prompt) as stand_ins:
        return decode(*stand_ins, prompt, max_tokens, **options)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5"])
@pytest.mark.parametrize(
    "compressor", [ImportanceCompressor(60), ImportanceCompressor(24, enabled=False)]
)
@pytest.mark.slow
def test_within_the_budget_or_disabled_the_output_is_bit_for_bit_stock(name, compressor):
    model, prompt = shared(name), tokens(40)
    got = generate(model, compressor, prompt, prefill_step_size=16)
    expected = decode(model, make_prompt_cache(model), prompt, 20, prefill_step_size=16)
    assert got[0] == expected[0]
    np.testing.assert_array_equal(got[1], expected[1])


def test_the_last_queries_judge_however_they_were_split():
    model, prompt, seen = shared("llama"), tokens(33), []
    for sizes in ([33], [20, 10, 1, 1, 1]):
        compressor = Recording(32, num_queries=5)
        with compressing(model, make_prompt_cache(model), compressor) as (step, cache):
            for chunk in (
                mx.split(prompt, np.cumsum(sizes)[:-1].tolist()) if sizes[1:] else [prompt]
            ):
                step(chunk[None], cache)
        seen.append(compressor.calls[0][0])
    assert seen[0].shape[2] == 5
    np.testing.assert_allclose(*seen, atol=1e-5)


def test_the_prompts_end_judges_every_step():
    model, prompt = build("llama", num_hidden_layers=1), tokens(100)
    compressor = Recording(24, num_queries=6)
    generate(model, compressor, prompt, 1, prefill_step_size=30)
    # A first layer's queries depend on the token and its position alone.
    for (queries, _), end in zip(compressor.calls, (30, 60, 90), strict=False):
        expected = Recording(24, num_queries=6)
        with compressing(model, make_prompt_cache(model), expected) as (step, cache):
            step(mx.concatenate([prompt[:end], prompt[-6:]])[None], cache)
        np.testing.assert_allclose(queries, expected.calls[0][0], atol=1e-5)
    assert len(compressor.calls) >= 4


@pytest.mark.parametrize(
    ("compressor", "passes"),
    [
        (ImportanceCompressor(45), [30, 30, 32, 30, 10, 10]),
        (ImportanceCompressor(100), [30, 30, 30, 10]),
        (ImportanceCompressor(45, scorer=OutlierScorer()), [30, 30, 30, 10]),
    ],
)
def test_the_end_is_run_ahead_only_when_it_will_judge(compressor, passes):
    seen = []

    class Counting(llama.Model):
        def __call__(self, inputs, cache):
            seen.append(inputs.shape[1])
            return super().__call__(inputs, cache)

    model, prompt = Counting(shared("llama").args), tokens(100)
    with compressing(model, make_prompt_cache(model), compressor, prompt) as (step, cache):
        seen.clear()  # of the rehearsal
        for start in range(0, 100, 30):
            step(prompt[None, start : start + 30], cache)
    assert seen == passes


def active_nbytes():
    mx.synchronize()
    gc.collect()
    return mx.get_active_memory()


@pytest.mark.slow
@pytest.mark.parametrize("is_guided", [False, True])
def test_memory_stays_within_the_budget_and_one_prefill_step(is_guided):
    model, budget, step_size = build("llama", num_hidden_layers=4), 128, 32
    prompt = tokens(10 * budget)
    row_nbytes = sum(layer.nbytes for layer in prefilled(model, prompt[:256])) // 256
    before, held = active_nbytes(), []

    def note(*_):
        held.append(mx.get_active_memory() - before)

    compressor, known = ImportanceCompressor(budget, num_queries=8), prompt if is_guided else None
    with compressing(model, make_prompt_cache(model), compressor, known) as (step, cache):
        options = {"prefill_step_size": step_size, "prompt_progress_callback": note}
        for _ in generate_step(prompt, step, prompt_cache=cache, max_tokens=300, **options):
            assert sum(layer.nbytes for layer in cache) <= (budget + 1) * row_nbytes
        in_prefill, at_end = max(held[:-1]), active_nbytes() - before
    assert budget * row_nbytes <= in_prefill <= (budget + step_size) * row_nbytes
    assert at_end <= (budget + step_size) * row_nbytes


@pytest.mark.parametrize("step_sizes", [[200], [20, 20, 31], [64, 2]])
def test_a_prefill_leaves_the_budgets_rows_and_the_last_queries_alone(step_sizes):
    model, compressor = shared("llama"), ImportanceCompressor(48)
    with compressing(model, make_prompt_cache(model), compressor) as (step, cache):
        for size in step_sizes:
            step(tokens(size)[None], cache)
    for layer in cache:
        mx.eval(layer.state)
        assert [array.shape[2] for array in layer.state] == [48, 48, compressor.num_queries]
        assert all(mx.get_array_buffer_size(array) < 2 * array.nbytes for array in layer.state)


@pytest.mark.slow
def test_peak_memory_does_not_follow_the_length_of_the_prompt():
    model = build("llama", num_hidden_layers=8)

    def peak_nbytes(num_tokens, compressor):
        before = active_nbytes()
        mx.reset_peak_memory()
        generate(model, compressor, tokens(num_tokens), 1, prefill_step_size=16)
        return mx.get_peak_memory() - before

    short, long = (peak_nbytes(count, ImportanceCompressor(64)) for count in (128, 640))
    assert long < 1.5 * short
    assert long < peak_nbytes(640, ImportanceCompressor(64, enabled=False)) / 2


def test_a_long_prefix_hit_is_freed():
    model = shared("llama")
    before = active_nbytes()
    hit = prefilled(model, tokens(1000))
    full_nbytes = active_nbytes() - before
    with compressing(model, hit, ImportanceCompressor(32)) as (step, cache):
        decode(step, cache, tokens(1), 2)
        assert all(isinstance(layer, CompressedLayer) for layer in cache)
        assert active_nbytes() - before < full_nbytes / 10


def test_suspended_generators_share_a_model_and_leave_no_hook():
    model, compressor = shared("llama"), ImportanceCompressor(24)
    prompts = [tokens(40, seed) for seed in (1, 2)]
    with (
        compressing(model, make_prompt_cache(model), compressor, prompts[0]) as a,
        compressing(model, make_prompt_cache(model), compressor, prompts[1]) as b,
    ):
        runs = [
            generate_step(prompt, step, mx.default_stream(mx.default_device()), prompt_cache=cache)
            for prompt, (step, cache) in zip(prompts, (a, b), strict=True)
        ]
        got = [[next(run)[0] for run in runs] for _ in range(20)]
        assert llama.scaled_dot_product_attention is base.scaled_dot_product_attention
    assert np.transpose(got).tolist() == [generate(model, compressor, p)[0] for p in prompts]


def test_one_thread_finishing_does_not_unhook_another():
    inside, finished = threading.Event(), threading.Event()

    class Pausing(llama.Model):
        def __call__(self, inputs, cache):
            if inputs.shape[1] == 39 and not inside.is_set():
                inside.set()
                assert finished.wait(60)
            return super().__call__(inputs, cache)

    model, compressor = Pausing(shared("llama").args), ImportanceCompressor(24)
    mx.eval(model.parameters())
    with ThreadPoolExecutor(1) as other:
        paused = other.submit(generate, model, compressor, tokens(40))
        assert inside.wait(60)
        expected = generate(model, compressor, tokens(40))
        finished.set()
        assert_same_output(paused.result(), expected)
    assert llama.scaled_dot_product_attention is base.scaled_dot_product_attention


def test_the_scorer_decides_the_output():
    model, prompt = shared("llama"), tokens(80)
    default = generate(model, ImportanceCompressor(24), prompt, 1)
    recent = generate(model, ImportanceCompressor(24, scorer=RecencyScorer()), prompt, 1)
    assert np.abs(default[1] - recent[1]).max() > 0.01
