import json

import mlx.core as mx
import pytest

from mlx_cache.cli import main
from mlx_cache.diffusion import FeatureCache, generate, load
from tests.diffusion.checkpoints import DREAM, LLADA, save
from tests.support import save_model


def command(folder, flags):
    words = ["--model", str(folder), "--cache-dir", str(folder / "cache"), "-p", "Hi", "-m", "8"]
    return main(["generate", *words, *flags.split()])


@pytest.mark.parametrize(
    ("config", "flags", "settings", "options"),
    [
        (LLADA, "", None, {}),
        (LLADA, "--feature-cache --block-length 4", {}, {"block_length": 4}),
        (DREAM, "--transfer-ratio 0 --cfg-scale 1", {"transfer_ratio": 0}, {"cfg_scale": 1}),
        (DREAM, "--gen-interval 2 --threshold 0.05", {"gen_interval": 2}, {"threshold": 0.05}),
    ],
)
def test_the_command_gives_the_librarys_text(tmp_path, capsys, config, flags, settings, options):
    save(tmp_path, config, bits=8)
    model, tokenizer = load(tmp_path)
    chat = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    cache = None if settings is None else FeatureCache(**settings)
    options = options | {"cache": cache, "stop_tokens": tokenizer.eos_token_ids}
    [response] = generate(model, [prompt], max_tokens=8, **options)
    assert command(tmp_path, f"{flags} --json") == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["text"] == tokenizer.decode(response) != ""
    assert printed["prompt_tokens"] == len(prompt)
    assert printed["recomputed_share"] == (cache.rows_computed / cache.rows_total if cache else 1)
    assert not (tmp_path / "cache").exists()


def test_the_reply_ends_at_an_extra_end_token(tmp_path, capsys):
    save(tmp_path, LLADA)
    assert command(tmp_path, "") == 0
    out, err = capsys.readouterr()
    assert "8 tokens in" in err
    assert command(tmp_path, f"--extra-eos-token {out[0]}") == 0
    assert capsys.readouterr().out == "\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-bits 4", "--kv-bits does not apply to a diffusion model"),
        ("--adapter-path x", "--adapter-path does not apply"),
        ("--gen-interval 0", "gen_interval must be"),
        ("--threshold 2", "threshold must be"),
    ],
)
def test_a_flag_that_cannot_be_heeded_is_named(tmp_path, capsys, flags, message):
    save(tmp_path, LLADA)
    assert command(tmp_path, flags) == 2
    assert message in capsys.readouterr().err


def test_other_models_refuse_the_diffusion_flags(tmp_path, capsys):
    assert command(save_model("llama", tmp_path), "--transfer-ratio 0") == 2
    assert "--transfer-ratio is for LLaDA and Dream" in capsys.readouterr().err


def test_a_missing_model_is_named_rather_than_the_flag(tmp_path, capsys):
    assert command(tmp_path / "absent", "--feature-cache") == 2
    assert "no such folder" in capsys.readouterr().err


def test_the_sampler_and_the_dtype_are_heeded(tmp_path, capsys, monkeypatch):
    def text(flags):
        assert command(tmp_path, flags) == 0
        return capsys.readouterr().out

    save(tmp_path, LLADA)
    assert text("--temp 5 --seed 1") == text("--temp 5 --seed 1") != text("")
    loaded = load(tmp_path)
    monkeypatch.setattr("mlx_cache.cli.generate_diffusion.load", lambda name: loaded)
    text("--dtype float16")
    assert loaded[0].network.model.norm.weight.dtype == mx.float16
