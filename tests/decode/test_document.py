import copy
import functools

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import llama
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache

from mlx_cache import CacheEngine
from mlx_cache.decode import ImportanceCompressor, OutlierScorer, compress_prompt, stock
from mlx_cache.decode.compression import compressing
from mlx_cache.errors import InputError, UnsupportedError
from tests import zoo
from tests.decode.oracle import assert_same_output, decode, prefilled, shared, tokens
from tests.support import ZOO

pytestmark = pytest.mark.usefixtures("uncompiled")

TEXT, QUESTION = tokens(90), tokens(7, seed=1)
NAMES = ["llama", "gemma3_text", "qwen3_5", "falcon_h1"]


def outliers(budget=24, **options):
    return ImportanceCompressor(budget, scorer=OutlierScorer(), **options)


@pytest.mark.parametrize("name", NAMES)
def test_a_question_sees_what_it_would_in_a_compressed_request(name):
    model, compressor = shared(name), outliers()
    with compressing(model, make_prompt_cache(model), compressor) as (step, cache):
        for chunk in mx.split(TEXT, 3):
            step(chunk[None], cache)
        compressor.budget = 1000  # nothing more is dropped
        expected = decode(step, cache, QUESTION, 12)
    document = compress_prompt(model, TEXT, outliers(), prefill_step_size=30)
    assert_same_output(decode(model, document, QUESTION, 12), expected)
    assert not np.allclose(decode(model, prefilled(model, TEXT), QUESTION, 12)[1], expected[1])


@pytest.mark.parametrize("name", NAMES)
def test_a_copy_and_a_saved_file_answer_alike(name, tmp_path):
    model, path = shared(name), str(tmp_path / "document.safetensors")
    document = compress_prompt(model, TEXT.tolist(), outliers())
    save_prompt_cache(path, document)
    expected = decode(model, copy.deepcopy(document), QUESTION, 6)
    for cache in (load_prompt_cache(path), document):
        assert_same_output(decode(model, cache, QUESTION, 6), expected)


def test_it_holds_the_budgets_bytes():
    model = shared("llama")
    document = compress_prompt(model, tokens(256), outliers(64))
    assert 4 * sum(layer.nbytes for layer in document) == sum(
        layer.nbytes for layer in prefilled(model, tokens(256))
    )


@pytest.mark.parametrize("compressor", [outliers(90), outliers(enabled=False)])
def test_within_the_budget_or_disabled_it_is_exact(compressor):
    model = shared("llama")
    got = decode(model, compress_prompt(model, TEXT, compressor), QUESTION, 6)
    assert_same_output(got, decode(model, prefilled(model, TEXT), QUESTION, 6))


def test_the_engine_takes_it_as_a_prompt_cache_and_stores_nothing_from_it():
    model = shared("llama")
    document = compress_prompt(model, TEXT, outliers())
    expected = decode(model, copy.deepcopy(document), QUESTION, 6)[0]
    with CacheEngine(model) as engine:
        steps = engine.generate_step(QUESTION, prompt_cache=document, max_tokens=6)
        assert [token for token, _ in steps] == expected
        for prompt in (QUESTION, mx.concatenate([TEXT, QUESTION])):
            assert engine.explain(prompt.tolist()).reuse.cached_tokens == 0
    assert all(layer.offset > len(TEXT) for layer in stock.leaves(document))


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ([], {}, "empty"),
        ([1, 10**6], {}, "ids run from 0 to 255"),
        ("words", {}, "token"),
        (TEXT, {"prefill_step_size": 0}, "prefill_step_size"),
    ],
)
def test_a_mistake_is_named(text, options, cause):
    with pytest.raises(InputError, match=cause):
        compress_prompt(shared("llama"), text, outliers(), **options)


@pytest.mark.parametrize("name", ["mamba", "kimi_linear"])
def test_a_model_that_cannot_be_compressed_is_refused(name):
    with pytest.raises(UnsupportedError, match="cannot be compressed"):
        compress_prompt(zoo.build(name, ZOO[name]), TEXT, outliers())


def test_a_model_that_wants_its_mask_as_an_array_is_refused(monkeypatch):
    as_array = functools.partial(llama.create_attention_mask, return_array=True)
    monkeypatch.setattr(llama, "create_attention_mask", as_array)
    with pytest.raises(UnsupportedError, match="cannot go on from a compressed prompt"):
        compress_prompt(zoo.build("llama", ZOO["llama"]), TEXT, outliers())
