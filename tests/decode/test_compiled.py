import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import afm7, cache, llama
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from mlx_cache.decode import GrowingCapacity, runtime
from mlx_cache.decode.compiled import compiled_decoding, why_not_compiled
from mlx_cache.errors import UnsupportedError
from tests import zoo
from tests.decode.oracle import (
    ZOO,
    assert_same_output,
    assert_same_state,
    build,
    decode,
    prefilled,
    shared,
    tokens,
)

REFUSED = {
    "dbrx": "cannot be traced",
    "deepseek_v32": "number of rows",
    "deepseek_v41": "LayerCache",
    "deepseek_v41+exact": "LayerCache",
    "gpt_bigcode": "cannot be traced",
    "internlm3+dynamic_ntk": "cannot be traced",
    "llama+dynamic_ntk": "cannot be traced",
    "llama4": "ChunkedKVCache",
    "phi3small": "other logits",
}


@pytest.fixture(autouse=True)
def small_capacities(monkeypatch):
    monkeypatch.setattr(runtime, "GrowingCapacity", lambda: GrowingCapacity(minimum=16))


def model_cache(model):
    return prefilled(model, tokens(3))


def check_against_stock(model, num_prefilled, max_tokens, max_kv_size=None, **options):
    prompt = tokens(num_prefilled + 1)
    ours = prefilled(model, prompt[:-1], max_kv_size)
    theirs = copy.deepcopy(ours)
    with compiled_decoding(model, ours, **options) as stand_ins:
        got = decode(*stand_ins, prompt[-1:], max_tokens)
    assert_same_output(got, decode(model, theirs, prompt[-1:], max_tokens))
    assert_same_state(ours, theirs)
    return ours, theirs


@pytest.mark.parametrize("name", ["llama", "llama+sliding", "lfm2"])
def test_the_compiled_step_equals_stock_across_growth_and_wraps(name):
    check_against_stock(shared(name), 13, 30)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("name", zoo.per_layout(sorted(ZOO.keys() - REFUSED.keys())))
@pytest.mark.slow
def test_every_accepted_architecture_equals_stock_across_growth_and_wraps(name):
    model = build(name)
    check_against_stock(model, 13, 30)
    if not hasattr(model, "make_cache"):  # only then does mlx-lm heed max_kv_size
        check_against_stock(model, 13, 14, max_kv_size=20)


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_the_other_architectures_are_refused_with_the_cause(name, cause):
    model = build(name)
    assert cause in why_not_compiled(model, make_prompt_cache(model))
    with pytest.raises(UnsupportedError, match=cause), compiled_decoding(model, model_cache(model)):
        pytest.fail("the context was entered")


@pytest.mark.parametrize("num_prefilled", [0, 1, 15, 16, 19, 20, 21, 47])
@pytest.mark.parametrize(("name", "max_kv_size"), [("qwen2", 20), ("llama+sliding", None)])
@pytest.mark.slow
def test_a_ring_equals_stock_from_any_start_and_stock_can_go_on_from_it(
    name, max_kv_size, num_prefilled
):
    model = shared(name)
    ours, theirs = check_against_stock(model, num_prefilled, 37, max_kv_size, fingerprint="a")
    assert any(isinstance(layer, cache.RotatingKVCache) for layer in ours)
    for more in (tokens(1, seed=1), tokens(9, seed=2)):
        assert_same_output(decode(model, ours, more, 3), decode(model, theirs, more, 3))
    with compiled_decoding(model, ours, "a") as stand_ins:  # from a ring in mid-turn
        got = decode(*stand_ins, tokens(1), 5)
    assert_same_output(got, decode(model, theirs, tokens(1), 5))


@pytest.mark.usefixtures("uncompiled")
def test_layers_that_read_an_earlier_layers_cache_equal_stock():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 64}
    per_layer = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
    config = {
        **sizes,
        **per_layer,
        "model_type": "gemma3n",
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "sliding_window": 20,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e6,
        "final_logit_softcapping": 30.0,
        "activation_sparsity_pattern": [0.0] * 4,
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
        "laurel_rank": 4,
    }
    entry = {"config": {"model_type": "gemma3n", "text_config": config}}
    check_against_stock(zoo.build("gemma3n", entry), 13, 30)


def test_a_window_over_a_full_cache_is_masked():
    model = build("llama+sliding")
    model.make_cache = lambda: [cache.KVCache() for _ in model.layers]
    check_against_stock(model, 13, 30)


def test_a_whole_prompt_a_sampler_and_processors_work_as_in_stock():
    model = shared("llama")

    def sample(step, layers):
        mx.random.seed(3)
        processors = make_logits_processors(repetition_penalty=1.5)
        options = {"sampler": make_sampler(temp=1.0), "logits_processors": processors}
        return decode(step, layers, tokens(10), 12, prefill_step_size=4, **options)

    with compiled_decoding(model, make_prompt_cache(model)) as stand_ins:
        got = sample(*stand_ins)
    assert_same_output(got, sample(model, make_prompt_cache(model)))


def test_the_cache_is_exact_after_a_reader_stops_with_an_exception():
    model = shared("llama+sliding")
    ours, theirs = model_cache(model), model_cache(model)

    def read_five(step, layers):
        for count, _ in enumerate(generate_step(tokens(1), step, prompt_cache=layers), 1):
            if count == 5:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), compiled_decoding(model, ours) as stand_ins:
        read_five(*stand_ins)
    with pytest.raises(KeyboardInterrupt):
        read_five(model, theirs)
    assert ours[0].offset == 9
    assert_same_state(ours, theirs)


def test_the_arrays_of_a_prefix_hit_are_not_written_to():
    model = shared("llama+sliding")
    ours, expected = prefilled(model, tokens(20)), prefilled(model, tokens(20))
    aliases = [copy.copy(layer) for layer in ours]
    with compiled_decoding(model, ours) as stand_ins:
        decode(*stand_ins, tokens(1), 4)
    assert_same_state(aliases, expected)


class Counted(llama.Model):
    num_calls = 0

    def __call__(self, *args, **kwargs):
        self.num_calls += 1
        return super().__call__(*args, **kwargs)


def count_calls(model, max_tokens, fingerprint):
    layers = model_cache(model)
    why_not_compiled(model, layers, fingerprint)
    model.num_calls = 0
    with compiled_decoding(model, layers, fingerprint) as stand_ins:
        decode(*stand_ins, tokens(1), max_tokens)
    return model.num_calls


def test_a_model_is_traced_once_a_capacity_under_one_fingerprint():
    model = Counted(shared("llama").args)
    assert count_calls(model, 40, "a") == 3  # capacities 16, 32 and 48
    assert count_calls(model, 40, "a") == 0
    assert count_calls(model, 50, "a") == 1
    assert count_calls(model, 40, "b") == 3


@pytest.mark.parametrize("fingerprints", [(None, None), ("before", "after")])
def test_new_weights_are_seen(fingerprints):
    model = build("llama")
    for fingerprint in fingerprints:
        check_against_stock(model, 3, 4, fingerprint=fingerprint)
        model.model.norm.weight = -model.model.norm.weight


def test_traces_follow_the_weights_on_every_thread():
    model = build("llama")
    with ThreadPoolExecutor(1) as other:
        for version in map(str, range(6)):
            other.submit(check_against_stock, model, 3, 2, fingerprint=version).result()
            check_against_stock(model, 3, 2, fingerprint=version)
            model.model.norm.weight = model.model.norm.weight * -1.1
            mx.eval(model.parameters())


def test_traces_keep_neither_the_model_nor_its_weights_alive():
    gc.collect()
    before = mx.get_active_memory()
    model = build("llama", vocab_size=8192)
    weights_nbytes = model.model.embed_tokens.weight.nbytes
    alive = weakref.ref(model)
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: check_against_stock(alive(), 3, 2, fingerprint="a")).result()
        check_against_stock(model, 3, 2, fingerprint="a")
        del model
        gc.collect()
        assert alive() is None
        assert mx.get_active_memory() - before < weights_nbytes / 2


def test_half_precision_is_accepted_and_keeps_its_dtype():
    model, dtype = build("llama"), mx.bfloat16
    model.set_dtype(dtype)
    layers = model_cache(model)
    with compiled_decoding(model, layers) as (step, step_cache):
        got = step(tokens(1)[None], step_cache)
    expected = model(tokens(1)[None], cache=model_cache(model))
    assert got.dtype == layers[0].keys.dtype == dtype
    assert mx.allclose(got, expected, atol=16 * mx.finfo(dtype).eps)


def test_a_model_that_drops_the_mask_of_one_token_is_refused():
    class Careless(llama.Attention):
        def __call__(self, x, mask=None, cache=None):
            return super().__call__(x, mask if x.shape[1] > 1 else None, cache)

    model = build("llama")
    model.layers[-1].self_attn = Careless(model.args)
    assert "other logits" in why_not_compiled(model, make_prompt_cache(model))


def test_a_model_that_uses_one_mask_for_rings_and_full_layers_is_refused():
    model = shared("llama")
    assert "broadcast" in why_not_compiled(model, [cache.KVCache(), cache.RotatingKVCache(512)])


def test_a_model_that_takes_its_position_from_its_rows_is_refused():
    args = afm7.ModelArgs("afm7", 64, 64, 2, 1, 2, 1)
    model = afm7.Model(args)
    assert "number of rows" in why_not_compiled(model, make_prompt_cache(model))


def test_sparse_attention_is_refused_though_a_short_context_is_dense():
    model = build("phi3small", blocksparse_block_size=64, blocksparse_num_local_blocks=16)
    assert why_not_compiled(model, make_prompt_cache(model))


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (cache.RotatingKVCache(0), "the window must be a positive integer, not 0"),
        (cache.RotatingKVCache(4, keep=4), "a window of 4 tokens is too small"),
        (cache.QuantizedKVCache(), "QuantizedKVCache has no fixed-shape form"),
        (object(), "object has no handler"),
    ],
)
def test_a_cache_that_cannot_be_fixed_is_named(layer, cause):
    assert cause in why_not_compiled(shared("llama"), [layer, layer], "a")
