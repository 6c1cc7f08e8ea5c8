import json

import mlx.core as mx
import pytest

from mlx_cache.diffusion import FeatureCache, MaskedDenoiser, generate, load
from mlx_cache.errors import InputError, UnsupportedError
from tests.diffusion.checkpoints import DREAM, LLADA, MASK, reference_logits, save

PROMPTS = [[5, 9, 200, 31, 7], [8, 3]]
RESPONSE = [MASK, 4, MASK, MASK, 17, MASK]
both_families = pytest.mark.parametrize("config", [LLADA, DREAM], ids=["LLaDA", "Dream"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "bits"),
    [(LLADA, None), (LLADA, 4), (LLADA | {"weight_tying": True}, 8), (DREAM, None), (DREAM, 4)],
)
def test_logits_are_the_torch_references(tmp_path, config, bits):
    weights = save(tmp_path, config, bits)
    model, _ = load(tmp_path)
    plain = MaskedDenoiser(model, PROMPTS)([RESPONSE] * 2)
    rows = mx.array([[0, 5], [3, 0]])
    guided = MaskedDenoiser(model, PROMPTS, cfg_scale=0.5)([RESPONSE] * 2, rows)
    for i, prompt in enumerate(PROMPTS):
        expected, unguided = (
            reference_logits(config, weights, start + RESPONSE)[len(prompt) :]
            for start in (prompt, [MASK] * len(prompt))
        )
        assert mx.allclose(plain[i], expected, atol=2e-4)
        assert mx.allclose(guided[i], (1.5 * expected - 0.5 * unguided)[rows[i]], atol=2e-4)


def test_a_llada_converted_to_llamas_names_loads_too(tmp_path):
    save(tmp_path, LLADA, bits=4)
    model, _ = load(tmp_path)
    expected = MaskedDenoiser(model, PROMPTS[:1])([RESPONSE])
    mx.eval(expected)
    next(tmp_path.glob("*.safetensors")).unlink()
    model.network.save_weights(str(tmp_path / "model.safetensors"))
    assert mx.array_equal(MaskedDenoiser(load(tmp_path)[0], PROMPTS[:1])([RESPONSE]), expected)


@both_families
def test_the_cache_is_exact_until_something_changes_or_when_it_is_off(tmp_path, config):
    save(tmp_path, config)
    model, _ = load(tmp_path)
    disabled = FeatureCache()
    disabled.enabled = False
    plain, lossy, *exact = (
        MaskedDenoiser(model, PROMPTS, cache=cache)
        for cache in (None, FeatureCache(100, 2, 1, 0.5), FeatureCache(1, 1, 1), disabled)
    )
    for step, response in enumerate([RESPONSE] * 3 + [[9, *RESPONSE[1:]]]):
        expected = plain([response] * 2)
        assert all(mx.array_equal(denoiser([response] * 2), expected) for denoiser in exact)
        assert mx.allclose(lossy([response] * 2), expected, atol=1e-4) == (step < 3)


@both_families
def test_the_tokenizer_needs_none_of_the_checkpoints_code_and_ends_turns(tmp_path, config):
    save(tmp_path, config)
    _, tokenizer = load(tmp_path)
    assert tokenizer.decode(tokenizer.encode("Two words.")) == "Two words."
    ends = {tokenizer.decode([token]) for token in tokenizer.eos_token_ids}
    assert ends == (
        {"<|end|>", "<|eot_id|>"} if config is LLADA else {"<|endoftext|>", "<|im_end|>"}
    )


def test_dream_needs_a_token_to_predict_from(tmp_path):
    save(tmp_path, DREAM)
    with pytest.raises(InputError, match="no prompt may be empty"):
        generate(load(tmp_path)[0], [[1], []], max_tokens=2)


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        (LLADA | {"scale_logits": True}, UnsupportedError, "scale_logits = False, not True"),
        (LLADA | {"num_experts": 64}, UnsupportedError, "with experts"),
        (DREAM | {"rope_scaling": {"type": "yarn"}}, UnsupportedError, "rope_scaling = None"),
        ({"model_type": "llama"}, UnsupportedError, "not the model type 'llama'"),
        ({"model_type": "llada", "rope_theta": 1}, InputError, "'d_model' is missing"),
        (LLADA | {"n_layers": 3}, InputError, "Missing 9 parameters"),
        (LLADA | {"mask_token_id": 288}, InputError, "288 is outside the vocabulary"),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused(tmp_path, config, error, message):
    save(tmp_path, LLADA)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(error, match=message):
        load(tmp_path)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent.*no such folder"):
        load(tmp_path / "absent")
