import mlx.core as mx
import mlx_lm
import pytest
import transformers

import mlx_cache
from mlx_cache import CacheEngine, InputError
from mlx_cache.bench.tiny import tiny_tokenizer
from tests.api.torch_support import check, tiny
from tests.conftest import SMOLLM2
from tests.store.backends.support import TORCH_DEVICES, torch_on
from tests.support import ask, python, tokens

PROMPT = tokens(50)
each_device = pytest.mark.parametrize("device", TORCH_DEVICES)


@each_device
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "repetition_penalty": 1.5}])
def test_output_equals_the_models_own_from_every_tier(device, options, tmp_path):
    model = tiny(device)
    with mlx_cache.TorchEngine(model, cache_dir=tmp_path, block_size=16) as engine:
        whole, _ = check(engine, model, PROMPT, **options)
        later = [PROMPT, [*whole, 5, 6], [*PROMPT[:21], 1, 1]]
        assert [check(engine, model, p, **options)[1].cached_tokens for p in later] == [49, 53, 21]
    reuse = check(
        mlx_cache.TorchEngine(tiny(device), cache_dir=tmp_path, block_size=16), model, PROMPT
    )[1]
    assert (reuse.cached_tokens, reuse.tier) == (49, "disk")


def test_machines_share_a_remote(redis_server):
    model = tiny()
    with mlx_cache.TorchEngine(model, remote=redis_server.url) as engine:
        engine.prefill(PROMPT)
    assert (
        check(mlx_cache.TorchEngine(model, remote=redis_server.url), model, PROMPT)[1].tier
        == "remote"
    )


@each_device
def test_committed_and_fetched_caches_are_the_callers_to_change(device):
    model = tiny(device)
    engine = mlx_cache.TorchEngine(model)
    cache = model(torch_on(device).tensor([PROMPT], device=device), return_dict=False)[1]
    with pytest.raises(InputError, match="holds 50 tokens, not 9"):
        engine.commit(PROMPT[:9], cache)
    engine.commit(PROMPT, cache)
    for each in (cache, engine.fetch(PROMPT).cache):
        each.layers[0].values.detach().zero_()
    assert check(engine, model, PROMPT)[1].cached_tokens == 49


@pytest.mark.parametrize("rewritten", [0, 9])
def test_the_next_turn_takes_over_the_last_ones_tensors(rewritten):
    model, torch = tiny(), torch_on("cpu")
    engine = mlx_cache.TorchEngine(model)
    with torch.inference_mode():
        whole = engine.generate(PROMPT, max_new_tokens=4)[0].tolist()
    held, turn = engine.stats()["memory_bytes"], [*whole[: len(whole) - rewritten], 1, 1]
    engine.fetch(turn).cache.layers[0].values.zero_()
    assert engine.stats()["memory_bytes"] < 0.6 * held
    engine.prefill(whole)
    assert check(engine, model, turn)[1].cached_tokens == len(turn) - 2


def test_a_cache_that_generate_returns_is_the_callers_to_change():
    model = tiny()
    engine = mlx_cache.TorchEngine(model)
    output = engine.generate(PROMPT, max_new_tokens=4, return_dict_in_generate=True)
    (cache,) = (v for v in output.values() if isinstance(v, transformers.DynamicCache))
    cache.layers[0].values.zero_()
    assert check(engine, model, output.sequences[0].tolist())[1].cached_tokens == 53


def test_a_model_cast_under_its_model_id_is_refused_its_old_state():
    model = tiny()
    engine = mlx_cache.TorchEngine(model, model_id="tiny")
    engine.prefill(PROMPT)
    assert "dtype of layer 0" in check(engine, model.double(), PROMPT)[1].reason


def test_other_code_in_the_model_is_a_miss_or_a_bypass():
    model, torch = tiny(), torch_on("cpu")
    engine, mlp = mlx_cache.TorchEngine(model), model.model.layers[0].mlp
    for activation in (torch.nn.Sigmoid(), torch.nn.Tanh()):
        mlp.act_fn = activation.eval()
        assert check(engine, model, PROMPT)[1].cached_tokens == 0
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "hook" in check(engine, model, PROMPT)[1].reason
    original, mlp.forward = mlp.forward, lambda x: x * 0
    assert "has been replaced" in check(engine, model, PROMPT)[1].reason
    mlp.forward = original
    assert check(engine, model, PROMPT)[1].cached_tokens == 49
    training = tiny(attention_dropout=0.5).train()
    assert "dropout" in check(mlx_cache.TorchEngine(training), training, PROMPT)[1].reason


def test_a_reply_during_which_the_weights_changed_is_not_stored():
    model = tiny()
    engine, weight = mlx_cache.TorchEngine(model), model.model.layers[0].mlp.up_proj.weight
    engine.generate(PROMPT, max_new_tokens=3, logits_processor=[lambda _, s: (weight.neg_(), s)[1]])
    assert engine.stats()["memory_bytes"] == 0


def test_an_engine_made_under_autocast_hits_outside_it():
    model = tiny()
    with torch_on("cpu").autocast("cpu"):
        engine = mlx_cache.TorchEngine(model)
    assert [check(engine, model, PROMPT)[1].cached_tokens for _ in range(2)] == [0, 49]


def test_pins_come_off_and_store_false_changes_nothing():
    model = tiny()
    engine = mlx_cache.TorchEngine(model, tiny_tokenizer())
    engine.prefill(PROMPT, pin=True)
    held = engine.stats()["memory_bytes"]
    engine.generate(PROMPT, max_new_tokens=2, store=False)
    assert engine.stats()["memory_bytes"] == held
    assert [engine.unpin(PROMPT) for _ in range(2)] == [True, False]
    for slip in ({"store": "no"}, {"num_return_sequences": 2}):
        with pytest.raises(InputError, match=min(slip)):
            engine.generate("Hello", **slip)


def test_changed_weights_and_salts_are_misses():
    model = tiny()
    engine = mlx_cache.TorchEngine(model)
    engine.prefill(PROMPT, pin=True)
    assert engine.fetch(PROMPT, salt="other").reuse.cached_tokens == 0
    model.get_input_embeddings().weight.data[PROMPT[9]] *= 2
    assert [check(engine, model, PROMPT)[1].cached_tokens for _ in range(2)] == [0, 49]
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert "hook" in check(engine, model, PROMPT)[1].reason


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"arch": "mistral", "sliding_window": 8}, {}, "SlidingWindow"),
        (
            {
                "max_position_embeddings": 32,
                "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
            },
            {},
            "RoPE",
        ),
        ({}, {"num_beams": 2}, "num_beams"),
        ({}, {"assistant_early_exit": 1}, "assistant_early_exit"),
        ({"arch": "bert"}, {}, "sees later tokens"),
    ],
)
def test_what_cannot_be_held_runs_uncached_with_the_reason(changes, options, cause):
    model = tiny(**changes)
    engine = mlx_cache.TorchEngine(tiny(**changes))  # a twin, since dynamic RoPE remembers
    for _ in range(2):
        assert cause in check(engine, model, PROMPT, **options)[1].reason
    assert engine.stats()["memory_bytes"] == 0


@each_device
@pytest.mark.parametrize("arch", ["llama", "qwen2", "qwen3", "mistral"])
def test_each_library_decodes_what_the_other_prefilled(device, arch, tmp_path):
    on_torch = tiny(device, arch)
    on_torch.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    on_mlx = mlx_lm.load(tmp_path / "model", model_config={"rope_theta": 1e4})[0]
    sharing = {"cache_dir": tmp_path / "cache", "model_id": arch}
    with (
        mlx_cache.TorchEngine(on_torch, **sharing) as theirs,
        CacheEngine(on_mlx, **sharing) as ours,
    ):
        theirs.prefill(PROMPT)
        ours.prefill(tokens(50, 1))
        theirs.flush()
        ours.flush()
        assert ask(ours, on_mlx, PROMPT)[1].cached_tokens == 49
        assert check(theirs, on_torch, tokens(50, 1))[1].cached_tokens == 49
    on_mlx.set_dtype(mx.float16)
    assert "dtype of layer 0.keys" in CacheEngine(on_mlx, **sharing).fetch(PROMPT).reuse.reason


@pytest.mark.full
def test_smollm2_crosses_between_the_libraries(smollm2, tmp_path):
    torch, (on_mlx, chat) = torch_on("cpu"), smollm2
    on_torch = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    sharing = {"cache_dir": tmp_path, "model_id": "smollm2"}
    first, second = "The capital of France is", "Water boils at a temperature of"
    with mlx_cache.TorchEngine(on_torch, chat, **sharing) as theirs:
        theirs.prefill(first)
    with CacheEngine(on_mlx, chat, **sharing) as ours:
        assert ours.generate(first, max_tokens=6) == mlx_lm.generate(
            on_mlx, chat, first, max_tokens=6
        )
        assert (ours.last_reuse.tier, ours.last_reuse.reason) == ("disk", None)
        ours.prefill(second)
    reuse = check(mlx_cache.TorchEngine(on_torch, **sharing), on_torch, chat.encode(second))[1]
    assert (reuse.tier, reuse.reason) == ("disk", None)


@pytest.mark.full
def test_the_torch_path_never_imports_mlx(tmp_path):
    tiny().save_pretrained(tmp_path)
    code = """
import sys, transformers, mlx_cache
sys.modules["mlx"] = sys.modules["mlx_lm"] = None
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
with mlx_cache.TorchEngine(model, cache_dir=sys.argv[1]) as engine:
    engine.prefill([5, 6, 7])
    print(engine.fetch([5, 6, 7]).reuse.cached_tokens)
"""
    assert python(code, tmp_path).stdout == "2\n"
