"""A conversation goes on with its own model."""

import io
import json
import sys

import mlx_lm
import pytest

from mlx_cache.cli import main
from mlx_cache.errors import InputError
from tests.support import save_model

AS_RELEASED = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("llama", "qwen2"):
        save_model(name, root / name)
    return root


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "chat.json"


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("platformdirs.user_state_path", lambda name: tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def run(*words, status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Go on\n"))
        words = ["chat", "-m", 3, "--cache-dir", tmp_path / "cache", *words]
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def asked_for(monkeypatch):
    """What the command wants to load. It gets nothing, so no name can be downloaded."""
    calls = []

    def refuse(name, dtype, adapter_path, trust_remote_code, **options):
        calls.append((name, dtype, adapter_path, trust_remote_code))
        raise InputError("not loaded")

    monkeypatch.setattr("mlx_cache.cli.flags.load_model", refuse)
    return calls


def test_resume_uses_the_latest_model_from_any_folder(chat, models, saved, monkeypatch):
    monkeypatch.chdir(models)
    chat("--model", "llama")
    chat("--resume", "--model", "qwen2", "--dtype", "float32")
    monkeypatch.chdir(saved.parent)
    assert "prompt tokens from disk" in chat("--resume")
    messages = json.loads(saved.read_text())
    names = [str(models / name) for name in ("llama", "qwen2", "qwen2")]
    assert [reply["model"] for reply in messages[1::2]] == names
    model, tokenizer = mlx_lm.load(names[-1])
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
    assert messages[-1]["content"] == mlx_lm.generate(model, tokenizer, prompt, max_tokens=3)


def test_a_plain_list_of_messages_needs_its_model_once(chat, models, saved):
    saved.write_text(json.dumps(AS_RELEASED, indent=1))
    assert "does not say which model" in chat("--resume", status=2)
    chat("--resume", "--model", models / "llama")
    chat("--conversation", saved)
    messages = json.loads(saved.read_text())
    assert (messages[:2], len(messages)) == (AS_RELEASED, 6)


def test_the_default_model_serves_a_new_chat_and_an_old_one_that_it_may_have_held(
    chat, saved, asked_for, tmp_path
):
    from mlx_lm.chat import DEFAULT_MODEL

    saved.write_text(json.dumps([{"role": "system", "content": "Be brief."}]))
    assert "give --model" in chat("--resume", status=2)
    downloaded = tmp_path / "hub" / f"models--{DEFAULT_MODEL.replace('/', '--')}"
    for name, text in (("refs/main", "abc"), ("snapshots/abc/config.json", "{}")):
        (downloaded / name).parent.mkdir(parents=True)
        (downloaded / name).write_text(text)
    chat("--resume", status=2)
    saved.write_text(json.dumps(AS_RELEASED))
    chat("--resume", status=2)
    assert asked_for == [(DEFAULT_MODEL, "auto", None, False)] * 2


@pytest.mark.parametrize(
    ("words", "loaded"),
    [
        ([], ("org/name", "float16", "/adapter", False)),
        (["--dtype", "auto", "--adapter-path", "mine"], ("org/name", "auto", "mine", False)),
        (["--model", "other"], ("other", "auto", None, False)),
    ],
)
def test_flags_overrule_the_file_which_grants_no_trust(words, loaded, chat, saved, asked_for):
    fields = {"model": "org/name", "dtype": "float16", "adapter_path": "/adapter"}
    saved.write_text(json.dumps([AS_RELEASED[1] | fields | {"trust_remote_code": True}]))
    chat("--resume", *words, status=2)
    assert asked_for == [loaded]


@pytest.mark.parametrize("fields", [{"model": 7}, {"model": " "}, {"model": "m", "dtype": "int8"}])
def test_a_model_that_was_mistyped_in_the_file_is_named(fields, chat, saved):
    saved.write_text(json.dumps([AS_RELEASED[1] | fields]))
    assert f"has no usable {[*fields][-1]}" in chat("--resume", status=2)
