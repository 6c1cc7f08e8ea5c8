import dataclasses
import functools

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_cache import CacheEngine, CacheError
from tests.models.identity.support import (
    CHANGES,
    add_adapter,
    attention,
)
from tests.support import ask, build, prefilled, shared, tokens

PROMPT = tokens(30)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_change_to_a_live_model_is_a_miss(change, tmp_path):
    model = build("llama")
    engine = CacheEngine(model, cache_dir=tmp_path)
    ask(engine, model, PROMPT)
    add_adapter(model)
    assert ask(engine, model, PROMPT)[1].cached_tokens == 0
    CHANGES[change](model)
    assert [ask(engine, model, PROMPT)[1].cached_tokens for _ in range(2)] == [0, 29]


class Steered(nn.Module):
    def __init__(self, inner, hook):
        super().__init__()
        self.inner, self.hook, self._shift = inner, hook, mx.zeros((1,))

    def __call__(self, x):
        return self.hook(self.inner(x)) + self._shift


def scaling(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    ("field", "before", "after"),
    [
        ("_shift", mx.zeros((1,)), mx.ones((1,))),
        ("hook", scaling(1.0), scaling(0.0)),
        ("hook", scaling(mx.ones((1,))), scaling(mx.zeros((1,)))),
        ("hook", lambda x: x + 1, lambda x: x * 1),
        ("hook", functools.partial(mx.multiply, 1.0), functools.partial(mx.multiply, 0.0)),
    ],
)
def test_a_change_inside_a_users_own_module_is_a_miss(field, before, after):
    model = build("llama")
    layer = model.layers[0]
    layer.mlp = Steered(layer.mlp, lambda x: model and x)  # which leads back to the model
    engine = CacheEngine(model)
    for value in (before, after):
        setattr(layer.mlp, field, value)
        assert [ask(engine, model, PROMPT)[1].cached_tokens for _ in range(2)] == [0, 29]


def test_a_users_module_may_hold_cycles_and_slots():
    model = build("llama")
    settings = dataclasses.make_dataclass("Settings", ["scale"], slots=True)(1.0)
    loop = {"settings": settings}
    loop["loop"] = loop
    layer = model.layers[0]
    layer.mlp = Steered(layer.mlp, lambda x: x * loop["settings"].scale)
    object.__setattr__(layer.mlp, "_parent", model)
    engine = CacheEngine(model)
    for settings.scale in (1.0, 0.0):
        assert [ask(engine, model, PROMPT)[1].cached_tokens for _ in range(2)] == [0, 29]


def test_a_model_that_changes_itself_is_not_passed_over_in_silence():
    model, log = build("llama"), []
    model.layers[0].mlp = Steered(model.layers[0].mlp, lambda x: log.append(x.ndim) or x)
    with pytest.warns(UserWarning, match="the model changes"):
        ask(CacheEngine(model), model, PROMPT)


def test_nothing_is_stored_while_dropout_is_on():
    model = build("llama")
    linear_to_lora_layers(model, 2, {"rank": 4, "scale": 20.0, "dropout": 0.1})
    attention(model).v_proj.lora_b += 0.1
    engine = CacheEngine(model)
    with pytest.warns(UserWarning, match=r"call model.eval\(\)"):
        list(engine.generate_step(PROMPT, max_tokens=2))
    model.eval()
    assert [ask(engine, model, PROMPT)[1].cached_tokens for _ in range(2)] == [0, 29]
    model.train()
    assert "dropout" in engine.prefill(PROMPT).reason


def test_a_model_id_does_not_vouch_for_an_adapter():
    model = build("llama")
    engine = CacheEngine(model, model_id="m")
    engine.prefill(PROMPT)
    add_adapter(model)
    assert [ask(engine, model, PROMPT)[1].cached_tokens for _ in range(2)] == [0, 29]


def test_the_same_content_is_a_hit_and_one_retrained_embedding_a_miss(tmp_path):
    def cached(model):
        with CacheEngine(model, cache_dir=tmp_path) as engine:
            return engine.prefill(PROMPT).cached_tokens

    large = {"vocab_size": 30_000}  # too large to be hashed whole
    retrained = build("llama", **large)
    retrained.model.embed_tokens.weight[12_345] *= 1.01
    models = [build("llama", **large), build("llama", **large), retrained]
    assert [cached(model) for model in models] == [0, 29, 0]


def test_replaced_weights_are_not_kept_alive():
    model = build("llama", vocab_size=30_000)
    engine = CacheEngine(model)
    before = mx.get_active_memory()
    model.set_dtype(mx.float16)
    mx.eval(model.parameters())
    assert mx.get_active_memory() < before - 3_000_000
    assert engine.prefill(PROMPT).cached_tokens == 0


def test_salts_and_kv_quantization_keep_requests_apart(tmp_path):
    model = shared("llama")
    engine = CacheEngine(model, cache_dir=tmp_path)
    quantized = {"kv_group_size": 32, "quantized_kv_start": 0}
    ways = [
        {},
        {"salt": ""},
        {"salt": "a"},
        {"salt": "b'; --"},
        *({"kv_bits": n} | quantized for n in (4, 8)),
    ]
    assert [ask(engine, model, PROMPT, **way)[1].matched_tokens for way in ways] == [0] * 6
    assert [ask(engine, model, PROMPT, **way)[1].cached_tokens for way in ways] == [29] * 6


def test_state_of_another_shape_under_one_model_id_is_refused_by_name(tmp_path):
    with CacheEngine(shared("llama"), cache_dir=tmp_path, model_id="m") as engine:
        engine.prefill(PROMPT)
    half = build("llama")
    half.set_dtype(mx.float16)
    others = {
        "dtype": half,
        "shape": build("llama", head_dim=16),
        "layers": build("llama", num_hidden_layers=3),
    }
    for word, model in others.items():
        reuse = ask(
            CacheEngine(model, cache_dir=tmp_path, model_id="m"), model, PROMPT, store=False
        )[1]
        assert reuse.reason.startswith("refused")
        assert word in reuse.reason
    assert (
        CacheEngine(shared("llama"), cache_dir=tmp_path, model_id="m").prefill(PROMPT).cached_tokens
        == 29
    )


def test_a_refused_model_leaves_the_others_state_alone(tmp_path):
    half = build("llama")
    half.set_dtype(mx.float16)
    reuses = []
    for model, prompt in ((shared("llama"), PROMPT), (half, [*PROMPT, 5, 6])) * 2:
        with CacheEngine(model, cache_dir=tmp_path, model_id="m") as engine:
            reuses.append(engine.prefill(prompt))
    assert [reuse.cached_tokens for reuse in reuses] == [0, 0, 29, 0]
    assert reuses[3].reason.startswith("refused")
    engine, unrelated = CacheEngine(half, cache_dir=tmp_path, model_id="m"), [1, *PROMPT]
    with pytest.raises(CacheError, match="cannot pin the prompt: refused"):
        engine.prefill(PROMPT, pin=True)
    engine.commit(unrelated, prefilled(half, unrelated))
    assert engine.fetch(unrelated).reuse.cached_tokens == 30


@pytest.mark.parametrize("way", ["kv_bits", "draft_model"])
def test_rows_that_cannot_be_checked_are_keyed_by_their_shapes(way, tmp_path):
    quantized = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0, "prefill_step_size": 8}
    options = quantized if way == "kv_bits" else {"draft_model": shared("llama")}
    cached = []
    for layers in (2, 3, 2):
        model = build("llama", num_hidden_layers=layers)
        with CacheEngine(model, cache_dir=tmp_path, model_id="m") as engine:
            cached.append(engine.prefill(PROMPT, **options).cached_tokens)
    # Before the first cut, a run with kv_bits has plain rows, and those are refused by name.
    assert cached == [0, 0, 29]


def test_a_resident_is_refused_to_a_model_cast_under_its_model_id():
    model = build("llama")
    engine = CacheEngine(model, model_id="m")
    reply, _ = ask(engine, model, PROMPT)
    model.set_dtype(mx.float16)
    assert "dtype of layer 0" in engine.fetch([*PROMPT, *reply, 5]).reuse.reason


def test_a_weight_overwritten_with_another_of_the_models_is_a_miss():
    model = build("llama")
    engine = CacheEngine(model)
    ask(engine, model, PROMPT)
    attention(model).k_proj.weight[:] = attention(model).v_proj.weight
    assert ask(engine, model, PROMPT)[1].cached_tokens == 0


def test_private_rope_frequencies_count():
    model = build("nanochat")
    engine = CacheEngine(model)
    ask(engine, model, PROMPT)
    for module in model.modules():
        if "_rope_freqs" in module:
            module["_rope_freqs"] = module["_rope_freqs"] * 3
    assert ask(engine, model, PROMPT)[1].cached_tokens == 0


@pytest.mark.parametrize("undone", [False, True])
def test_a_reply_during_which_the_model_changed_is_not_stored(undone):
    model = build("llama")
    add_adapter(model)
    engine = CacheEngine(model)
    engine.prefill(PROMPT[:-1])
    steps = engine.generate_step(PROMPT, max_tokens=8)
    reply = [next(steps)[0]]
    attention(model).k_proj.scale = 9.0
    reply += [next(steps)[0] for _ in range(4)]
    if undone:
        ask(engine, model, PROMPT)
        attention(model).k_proj.scale = 2.0
    steps.close()
    attention(model).k_proj.scale = 2.0
    assert ask(engine, model, [*PROMPT, *reply, 5])[1].cached_tokens == 29


def test_a_commit_does_not_replace_another_models_state_under_one_model_id(tmp_path):
    half = build("llama")
    half.set_dtype(mx.float16)
    for model, prompt in ((shared("llama"), PROMPT), (half, [*PROMPT, 5, 6])):
        with CacheEngine(model, cache_dir=tmp_path, model_id="m") as engine:
            engine.commit(prompt, prefilled(model, prompt))
    engine = CacheEngine(shared("llama"), cache_dir=tmp_path, model_id="m")
    assert ask(engine, shared("llama"), PROMPT)[1].cached_tokens == 29
