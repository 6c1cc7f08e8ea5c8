"""A change that no sample, or no content at all, shows never lets a model use another's state."""

import functools
import os
import threading

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import base, llama

import mlx_cache
from mlx_cache import CacheEngine, InputError
from mlx_cache.models.compat import counting_passes
from mlx_cache.models.identity import digests as mlx_identity
from mlx_cache.store.backends.mlx import MLXBackend
from mlx_cache.store.behaviour import PROBE_TOKENS
from tests import zoo
from tests.models.identity.support import add_adapter
from tests.support import ask, build, cold, tokens, unseen

PROMPT = tokens(40)
UNPROBED = next(token for token in PROMPT if token not in PROBE_TOKENS)


class Scaled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __call__(self, x):
        return self.inner(x) * float(os.environ.get("A_SCALE", 1))


def one_number(model, patch):
    model.layers[0].mlp.inner.down_proj.weight[31, 10001] = 900


def through_numpy(model, patch):
    np.array(model.layers[0].mlp.inner.down_proj.weight, copy=False)[31, 10001] = 900


def an_embedding_through_numpy(model, patch):
    np.array(model.model.embed_tokens.weight, copy=False)[UNPROBED] *= -1


def a_view_of_itself(model, patch):
    weight = model.layers[0].self_attn.o_proj.weight
    weight[:] = weight.T


def the_environment(model, patch):
    patch.setenv("A_SCALE", "1.5")


def a_wrapped_function(model, patch):
    swiglu = llama.swiglu
    patch.setattr(llama, "swiglu", lambda gate, x: swiglu(x, gate))


def a_class_of_mlx(model, patch):
    patch.setattr(nn.RMSNorm, "__call__", lambda norm, x: x)


def a_function_that_differs_only_on_long_contexts(model, patch):
    def attend(queries, keys, values, cache, scale, mask):
        scale *= 1 + (keys.shape[2] > 20)
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)

    patch.setattr(llama, "scaled_dot_product_attention", attend)


CHANGES = [
    *(one_number, through_numpy, an_embedding_through_numpy, a_view_of_itself, the_environment),
    *(a_wrapped_function, a_class_of_mlx, a_function_that_differs_only_on_long_contexts),
]


def wide_llama():
    model = build("llama", intermediate_size=20480, head_dim=16, num_attention_heads=4)
    model.layers[0].mlp = Scaled(model.layers[0].mlp)
    return model


def cached(engine, model, **how):
    return ask(engine, model, PROMPT, **how)[1].cached_tokens


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("restarts", [zoo.full(False), True], ids=["same engine", "restarted"])
def test_a_changed_model_misses_and_then_each_model_hits_its_own(change, restarts, tmp_path):
    def engine_for(model, engine=None):
        if engine and restarts:
            engine.close()
        return engine if engine and not restarts else CacheEngine(model, cache_dir=tmp_path)

    engine = engine_for(model := wide_llama())
    engine.prefill(PROMPT, pin=True)
    before = cold(model, PROMPT)[1]
    with pytest.MonkeyPatch.context() as patch:
        change(model, patch)
        assert np.abs(cold(model, PROMPT)[1] - before).max() > 0.01
        for expected in (0, 39):
            engine = engine_for(model, engine)
            assert cached(engine, model) == expected
    engine.close()
    model = wide_llama()
    assert cached(engine_for(model), model) == 39


MASK, ATTEND = base.create_attention_mask, mx.fast.scaled_dot_product_attention
WINDOW = {"size": 0}


def with_a_default(size):
    return lambda h, cache=None, size=size: MASK(h, cache, window_size=size)


def with_a_global(size):
    WINDOW["size"] = size
    return lambda h, cache=None: MASK(h, cache, window_size=WINDOW["size"])


class Windowed:
    def __init__(self, size):
        self.size = size

    def __call__(self, h, cache=None):
        return MASK(h, cache, window_size=self.size)


def sharper_beyond(size):
    return lambda q, k, v, *, scale, **how: ATTEND(
        q, k, v, scale=scale * (1 + (k.shape[2] > size)), **how
    )


MASKS = {
    "a partial": lambda size: functools.partial(MASK, window_size=size),
    "a closure": lambda size: lambda h, cache=None: MASK(h, cache, window_size=size),
    "a default": with_a_default,
    "a global": with_a_global,
    "an object": Windowed,
    "a method": lambda size: Windowed(size).__call__,
}
PATCHES = {name: (llama, "create_attention_mask", make) for name, make in MASKS.items()}
PATCHES["a kernel of MLX"] = mx.fast, "scaled_dot_product_attention", sharper_beyond


@pytest.mark.parametrize(("owner", "name", "make"), PATCHES.values(), ids=PATCHES)
def test_a_patch_that_the_probe_cannot_see_counts_by_all_that_it_holds(
    owner, name, make, monkeypatch
):
    engine = CacheEngine(model := build("llama"))
    assert cached(engine, model) == 0
    for size, expected in [(1000, 0), (8, 0), (1000, 39)]:
        monkeypatch.setattr(owner, name, make(size))
        assert cached(engine, model) == expected
    monkeypatch.undo()
    assert cached(engine, model) == 39


def test_a_patch_that_cannot_be_identified_is_bypassed(monkeypatch):
    engine, lock = CacheEngine(model := build("llama")), threading.Lock()
    monkeypatch.setattr(llama, "create_attention_mask", lambda *given: lock and MASK(*given))
    with pytest.warns(UserWarning, match="llama.create_attention_mask.lock holds a lock"):
        assert [cached(engine, model) for _ in range(2)] == [0, 0]


def test_the_caches_own_wrappers_neither_count_nor_hide_a_patch(monkeypatch):
    engine = CacheEngine(model := build("llama"))
    call = type(model).__call__
    for _ in range(2):
        assert cached(engine, model) == 0
        with counting_passes(model):
            assert cached(engine, model) == 39
        monkeypatch.setattr(type(model), "__call__", lambda *a, **k: call(*a, **k))


def test_an_expert_that_is_written_through_numpy_counts():
    engine = CacheEngine(model := build("qwen3_moe", num_experts=32, num_experts_per_tok=1))
    engine.prefill(PROMPT)
    for expert in range(32):
        np.array(model.layers[0].mlp.switch_mlp.up_proj.weight, copy=False)[expert, 1, 2] += 1
        assert engine.prefill(PROMPT).cached_tokens == 0


@pytest.mark.parametrize(
    "name", zoo.per_layout(n for n in zoo.ALL if "split_dependent" not in zoo.ALL[n])
)
def test_a_machine_that_rounds_otherwise_shares_the_entries(name, tmp_path, monkeypatch):
    with CacheEngine(model := build(name), cache_dir=tmp_path) as engine:
        engine.prefill(PROMPT)
        ours = engine._tracked.snapshot().behaviour
    monkeypatch.setattr(MLXBackend, "describe_device", lambda backend: "another Mac")
    call, gather = nn.Linear.__call__, nn.Embedding.__call__
    for kind, stock in ((nn.Linear, call), (nn.Embedding, gather)):
        monkeypatch.setattr(
            kind, "__call__", unseen(lambda m, x, f=stock: (y := f(m, x)) + 1e-6 * mx.sin(99 * y))
        )
    engine = CacheEngine(model, cache_dir=tmp_path)
    assert engine._tracked.snapshot().behaviour.exact != ours.exact
    assert engine.fetch(PROMPT).reuse.cached_tokens == 39


def test_two_behaviours_that_start_on_an_empty_folder_never_read_each_other(tmp_path, monkeypatch):
    model = wide_llama()
    first, second = (CacheEngine(model, cache_dir=tmp_path) for _ in range(2))
    assert first.explain(PROMPT).reuse.cached_tokens == 0
    with monkeypatch.context() as patch, second:
        the_environment(model, patch)
        second.prefill(PROMPT)
    assert "other behaviour" in ask(first, model, PROMPT)[1].reason
    assert cached(CacheEngine(model, cache_dir=tmp_path), model) == 0


def test_a_reply_during_which_a_library_is_patched_is_not_stored(monkeypatch):
    engine = CacheEngine(model := wide_llama())
    steps = engine.generate_step(PROMPT, max_tokens=9)
    next(steps)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="the model changes"):  # noqa: PT031
        a_function_that_differs_only_on_long_contexts(model, patch)
        list(steps)
    assert engine.stats()["memory_blocks"] == 0


def test_each_array_is_hashed_once(monkeypatch):
    hashed, hash_whole = [], mlx_identity.hash_whole
    monkeypatch.setattr(mlx_identity, "hash_whole", lambda w: hashed.extend(w) or hash_whole(w))
    engine = CacheEngine(model := build("llama"))
    weights = len(hashed)
    assert (cached(engine, model), cached(engine, model), len(hashed)) == (0, 39, weights)
    model.model.norm.weight = model.model.norm.weight * 2
    assert (cached(engine, model), len(hashed)) == (0, weights + 1)
    add_adapter(model)
    assert cached(engine, model) == 0
    assert {min(each.shape) for each in hashed[weights + 1 :]} == {4}  # the adapter's rank


@pytest.mark.parametrize("name", ["llama", "mamba2"])
def test_a_file_that_another_behaviour_exported_is_refused(name, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        a_class_of_mlx(None, patch)
        CacheEngine(build(name)).export_prompt_cache(tmp_path / "a.safetensors", PROMPT)
    with pytest.raises(InputError, match="does not fit the model"):
        CacheEngine(build(name)).import_prompt_cache(tmp_path / "a.safetensors", PROMPT)


def test_on_torch_a_write_through_data_and_a_patch_count(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from tests.api.torch_support import check, tiny

    engine = mlx_cache.TorchEngine(model := tiny(intermediate_size=20480), cache_dir=tmp_path)
    mlp, embeddings = model.model.layers[0].mlp, model.get_input_embeddings()
    forward = type(mlp).forward
    for change in (
        lambda: None,
        lambda: mlp.down_proj.weight.data[31, 10001].add_(9),
        lambda: embeddings.weight.data[UNPROBED, 9].add_(9),
        lambda: monkeypatch.setattr(type(mlp), "forward", lambda m, x: 2 * forward(m, x)),
    ):
        change()
        assert [check(engine, model, PROMPT)[1].cached_tokens for _ in range(2)] == [0, 39]


@pytest.mark.parametrize(("device", "cached_tokens"), [(None, 0), ("another Mac", 39)])
def test_only_another_machine_is_allowed_the_rounding_of_bfloat16(
    device, cached_tokens, tmp_path, monkeypatch
):
    model = wide_llama()
    model.set_dtype(mx.bfloat16)
    with CacheEngine(model, cache_dir=tmp_path) as engine:
        engine.prefill(PROMPT)
    monkeypatch.setenv("A_SCALE", "1.01")
    if device:
        monkeypatch.setattr(MLXBackend, "describe_device", lambda backend: device)
    assert CacheEngine(model, cache_dir=tmp_path).fetch(PROMPT).reuse.cached_tokens == cached_tokens
