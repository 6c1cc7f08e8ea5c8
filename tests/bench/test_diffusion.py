import argparse
import math

import mlx.core as mx
import pytest
import transformers

from mlx_cache.bench import diffusion
from mlx_cache.bench.diffusion import flow, language, shaped, wave_model
from mlx_cache.bench.diffusion.roberta import NAME, Roberta, load_roberta
from mlx_cache.bench.needles import paragraphs
from mlx_cache.bench.tiny import tiny_tokenizer
from mlx_cache.diffusion import FeatureCache, MaskedDenoiser
from mlx_cache.errors import InputError
from tests import zoo

pytestmark = pytest.mark.slow


def run(*arguments):
    parser = argparse.ArgumentParser()
    diffusion.add_arguments(parser)
    return diffusion.run(parser.parse_args(arguments), lambda _: None)


@pytest.fixture(scope="module")
def roberta():
    mx.disable_compile()  # on a CPU, GELU would wait for the C++ compiler
    yield load_roberta()
    mx.enable_compile()


@pytest.mark.full
def test_the_stand_in_gives_transformers_logits_with_and_without_padding(roberta):
    torch = pytest.importorskip("torch")
    from transformers import RobertaForMaskedLM

    model, tokenizer = roberta
    texts = ["The capital of France is <mask>.", "Every morning she drinks a cup of hot <mask>."]
    encoded = [tokenizer.encode(text) for text in texts]
    denoiser = MaskedDenoiser(model, [t[:-4] for t in encoded], cache=FeatureCache())
    logits = denoiser([t[-4:] for t in encoded])
    reference = RobertaForMaskedLM.from_pretrained(NAME)
    for ours, tokens in zip(logits, encoded, strict=True):
        with torch.no_grad():
            theirs = reference(torch.tensor([tokens])).logits[0, -4:].numpy()
        assert mx.abs(ours - mx.array(theirs)).max() < 1e-3
    assert tokenizer.decode(logits[0, 1].argmax().item()) == " Paris"


@pytest.mark.full
def test_there_are_twenty_texts_with_room_for_a_prompt(roberta):
    model, tokenizer = roberta
    texts = paragraphs()
    assert len(set(texts)) == 20
    for text in texts:
        case = language.make_case(tokenizer.encode(text), model.mask_id, 40, 10)
        assert len(case.prompt) > 40
        assert case.template.count(model.mask_id) == 10
        assert case.template[-1] == tokenizer.eos_token_id


@pytest.fixture
def tiny_roberta():
    """Random weights, which spare a download of 500 MB."""
    pytest.importorskip("torch")
    config = transformers.RobertaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=32, num_attention_heads=2
    )
    weights = transformers.RobertaForMaskedLM(config).state_dict()
    tensors = {name: mx.array(weight.numpy()) for name, weight in weights.items()}
    return Roberta(tensors, config.to_dict(), mask_id=255), tiny_tokenizer()


@pytest.mark.parametrize("subject", ["tiny_roberta", zoo.full("roberta")])
def test_the_feature_table_compares_with_no_cache_and_random_rows(subject, request, monkeypatch):
    roberta = request.getfixturevalue(subject)
    for name, size in [("RESPONSE_TOKENS", 8), ("INFILL_MASKS", 3), ("FREE_TOKENS", 3)]:
        monkeypatch.setattr(language, name, size)
    table = language.measure(*roberta, ["She went to the shop to buy a loaf of bread."], print)
    assert "stand-in" in table.title
    for plain, similar, at_random in (table.rows[:3], table.rows[3:]):
        assert plain["rows recomputed %"] == plain["unchanged %"] == 100
        assert similar["rows recomputed %"] == at_random["rows recomputed %"] < 50


@pytest.fixture
def small_shapes(monkeypatch):
    sizes = {"PROMPT_TOKENS": 16, "RESPONSE_TOKENS": 8, "BLOCK_LENGTH": 4, "REPEATS": 1}
    for name, size in (sizes | {"WIDTH": 32, "NUM_LAYERS": 4}).items():
        monkeypatch.setattr(shaped, name, size)
    mx.disable_compile()
    yield
    mx.enable_compile()


def test_the_llada_table_counts_rows_and_compares_with_the_uncached_run(small_shapes, monkeypatch):
    plain, cached, prompt_only, fewer_steps = run("--only", "llada")[0].rows
    assert plain["rows recomputed %"] == plain["unchanged %"] == 100
    assert prompt_only["rows recomputed %"] == pytest.approx(100 * (24 + 7 * 8) / (8 * 24))
    assert cached["rows recomputed %"] < prompt_only["rows recomputed %"]
    assert fewer_steps["rows recomputed %"] == 25
    monkeypatch.setattr(shaped, "FeatureCache", lambda **_: FeatureCache(1, 1, 1))
    exact = run("--only", "llada")[0].rows[1]
    assert exact["unchanged %"] == 100


def test_the_block_table_has_mlx_vlms_tokens_from_fewer_rows(small_shapes):
    pytest.importorskip("mlx_vlm")
    _, exact, cached = run("--only", "blocks")[0].rows
    assert exact["unchanged %"] == 100
    assert cached["rows recomputed %"] < exact["rows recomputed %"] < 100


def test_the_flow_model_learns():
    data = wave_model.waves(64)
    untrained, trained = (wave_model.loss(wave_model.train(0, n), data) for n in (1, 60))
    assert trained < 0.6 * untrained


def test_the_flow_table_gives_fewer_steps_the_same_work(monkeypatch):
    monkeypatch.setattr(flow, "STEPS", 12)
    (table,) = run("--only", "outputs", "--seeds", "1", "--train-steps", "30", "--threshold", "0")
    evaluations, error = (
        {row["method"]: row[column].median for row in table.rows}
        for column in ("evaluations", "error")
    )
    assert evaluations["every step"] == evaluations["threshold 0, extrapolated"] == 4 * 12 + 3
    assert error["threshold 0, extrapolated"] == 0 < error["reuse, extrapolated"]
    assert evaluations["reuse, extrapolated"] <= evaluations["fewer steps"] < 4 * 12


@pytest.mark.full
def test_the_image_table_gives_the_baselines_the_same_work(monkeypatch, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    from mlx_cache.bench.diffusion import images

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    network = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    monkeypatch.setattr(images, "load", lambda: (network.requires_grad_(False), {}))
    monkeypatch.setattr(images, "CONVERGED_STEPS", 60)
    [table] = run("--only=images", "--seeds=1", "--threshold=0", f"--plot={tmp_path}/a.png")
    full, fewer, predicted, _, exact, solver = (row["evaluations"].median for row in table.rows)
    assert full == exact == 50 > fewer == predicted == solver
    assert table.rows[4]["dB to every step"].median == math.inf
    assert (tmp_path / "a.png").stat().st_size


@pytest.mark.parametrize("arguments", ["--texts=21", "--threshold=-1"])
def test_a_bad_flag_is_named(arguments):
    with pytest.raises(InputError, match=f"{arguments.partition('=')[0]} must be"):
        run(arguments)
