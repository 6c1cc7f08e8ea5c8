import copy
import functools
import inspect
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import generate_step as stock_step
from mlx_lm.models import llama
from mlx_lm.models.cache import make_prompt_cache

import mlx_cache
from mlx_cache import CacheEngine, InputError
from mlx_cache.models.identity.foreign_code import foreign_code
from tests.support import LAYOUTS, assert_same, build, cold, run, shared, tokenizer, tokens

PROMPT = tokens(40)
MODULE = sys.modules["mlx_lm.generate"]


def entry_points():
    names = ("generate", "stream_generate", "batch_generate", "generate_step")
    return [getattr(owner, name, None) for owner in (mlx_lm, MODULE) for name in names]


def test_each_function_hits_once_a_call_and_all_come_off_again():
    model, chat, stock = shared("qwen3_next"), tokenizer(), entry_points()
    expected, text = cold(model, PROMPT), mlx_lm.generate(model, chat, PROMPT, max_tokens=4)
    with mlx_cache.install() as cache:
        from mlx_lm import batch_generate, generate, stream_generate
        from mlx_lm.generate import generate_step

        assert inspect.signature(generate_step) == inspect.signature(stock_step)
        assert generate(model=model, tokenizer=chat, prompt=PROMPT, max_tokens=4) == text
        assert_same(run(stream_generate(model, chat, PROMPT, 4)), expected)
        assert_same(run(generate_step(mx.array(PROMPT), model, max_tokens=4)), expected)
        own = make_prompt_cache(model)
        assert_same(run(stream_generate(model, chat, PROMPT, 4, prompt_cache=own)), expected)
        batch = batch_generate(model, chat, [PROMPT], None, 4, return_logprobs=True)
        np.testing.assert_allclose(batch.logprobs[0], expected[1].max(1), atol=2e-4)
    assert entry_points() == stock
    assert_same(run(stream_generate(model, chat, PROMPT, 4)), expected)
    assert (cache.stats()["requests"], cache.stats()["cached_tokens"]) == (5, 4 * 39)


def test_a_stream_generate_that_was_imported_earlier_hits_too():
    model, earlier = shared("llama"), mlx_lm.stream_generate
    with mlx_cache.install() as cache:
        for _ in range(2):
            assert_same(run(earlier(model, tokenizer(), PROMPT, 4)), cold(model, PROMPT))
        assert (cache.stats()["requests"], cache.last_reuse.cached_tokens) == (2, 39)


def test_an_engine_of_ones_own_does_not_go_through_it():
    model = shared("llama")
    engine = CacheEngine(model, tokenizer())
    with mlx_cache.install() as cache:
        engine.generate(PROMPT[:1], max_tokens=2)
        engine.generate([], max_tokens=2, input_embeddings=mx.ones((3, 64)))
    assert (engine.stats()["requests"], cache.stats()["requests"]) == (2, 0)


def test_models_share_one_store_and_the_disk_outlives_it(tmp_path):
    models = [shared("llama"), shared("gemma3_text")]
    for cached in (0, 2 * 39):
        with mlx_cache.install(cache_dir=tmp_path, memory_limit="9MB") as cache:
            for model in models:
                steps = mlx_cache.generate_step(mx.array(PROMPT), model, max_tokens=4)
                assert_same(run(steps), cold(model, PROMPT))
        assert cache.stats()["cached_tokens"] == cached
        assert cache.stats()["memory_limit"] == 9_000_000


def test_the_latest_installation_serves_and_they_come_off_in_any_order():
    stock, model = entry_points(), shared("llama")
    first, second = mlx_cache.install(), mlx_cache.install()
    for installation in (first, second):
        mlx_lm.generate(model, tokenizer(), PROMPT, max_tokens=1)
        waiting = mlx_lm.stream_generate(model, tokenizer(), PROMPT, 4)
        installation.uninstall()
    second.uninstall()
    assert (first.stats()["requests"], second.stats()["requests"]) == (0, 2)
    assert entry_points() == stock
    assert_same(run(waiting), cold(model, PROMPT))


def test_a_bad_option_is_refused_and_nothing_is_replaced():
    stock = entry_points()
    with pytest.raises(InputError, match="memory_limit"):
        mlx_cache.install(memory_limit="lots")
    assert entry_points() == stock


class Wrapper:
    def __init__(self, model):
        self.layers, self._model = model.layers, model

    def __call__(self, *args, **keywords):
        return self._model(*args, **keywords)


class Unlayered(llama.Model):
    layers = None


def unlayered(model):
    other = build("llama")
    other.__class__ = Unlayered
    return other, {"prompt_cache": make_prompt_cache(model)}


def sharded(model):
    other = build("llama")
    other.model.layers[0].pipeline_size = 2
    return other, {}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: (Wrapper(model), {}), "must be an mlx.nn.Module"),
        (lambda model: (model, {"max_tokens": 8.5}), "max_tokens must be an integer"),
        (lambda model: (model, {"prompt": [-1, *PROMPT]}), "has the id -1"),
        (unlayered, "the model runs Unlayered"),
        (sharded, "several processes"),
    ],
)
def test_what_only_mlx_lm_takes_is_bypassed_with_a_reason(change, cause):
    model, options = change(shared("llama"))

    def three_tokens():
        given = {"prompt": PROMPT} | copy.deepcopy(options)
        items = mlx_lm.stream_generate(model, tokenizer(), **given)
        return run([next(items) for _ in range(3)])

    expected = three_tokens()
    with mlx_cache.install() as cache:
        assert_same(three_tokens(), expected)
    assert cache.stats()["requests"] == 1
    assert cache.last_reuse.reason.startswith("bypassed")
    assert cause in cache.last_reuse.reason


def test_the_programs_own_error_is_raised_once():
    calls = []

    def sampler(logprobs):
        calls.append(1)
        raise KeyError("mine")

    with mlx_cache.install(), pytest.raises(KeyError, match="mine"):
        mlx_lm.generate(shared("llama"), tokenizer(), PROMPT, sampler=sampler)
    assert calls == [1]


class Steered(nn.Module):
    """It stands for a layer that reads a global."""

    strength = 0.0

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __call__(self, x):
        return self.inner(x) + Steered.strength * mx.arange(x.shape[-1])


@pytest.mark.parametrize("how", ["a module", "a function", "a patched class"])
def test_a_model_with_the_programs_own_code_is_bypassed(how, monkeypatch):
    model = build("llama")
    layer, call = model.layers[0], type(model.layers[0].mlp).__call__
    if how == "a patched class":
        patched = functools.wraps(call)(lambda self, x: Steered(functools.partial(call, self))(x))
        monkeypatch.setattr(type(layer.mlp), "__call__", patched)
    else:
        steered = Steered(layer.mlp)
        layer.mlp = steered if how == "a module" else lambda x: steered(x)
    asked = model, tokenizer(), "A prompt that is sent twice."
    with mlx_cache.install() as cache:
        plain = mlx_lm.generate(*asked, max_tokens=4)
        monkeypatch.setattr(Steered, "strength", 0.3)
        changed = mlx_lm.generate(*asked, max_tokens=4)
        assert "may depend on more than its input" in cache.last_reuse.reason
    assert plain != changed == mlx_lm.generate(*asked, max_tokens=4)


def test_none_of_mlx_lms_own_models_is_taken_for_foreign_code():
    assert {foreign_code(shared(name)) for name in [*LAYOUTS, "mamba2", "gpt_oss"]} == {None}


def test_a_model_whose_cache_cannot_be_learnt_is_named_to_a_direct_caller():
    with pytest.raises(mlx_cache.UnsupportedError, match="cannot learn what this model caches"):
        mlx_cache.generate(unlayered(shared("llama"))[0], tokenizer(), PROMPT)
