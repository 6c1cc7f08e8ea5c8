import io
import json
import sys

import mlx_lm
import pytest

from mlx_cache.cli import main
from tests.support import save_model

SYSTEM = {"role": "system", "content": "Be [/brief]."}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture
def chat(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("platformdirs.user_state_path", lambda name: tmp_path / "state")

    def run(typed, *words, status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        words = ["chat", "--model", model, "-m", 5, "--cache-dir", tmp_path / "cache", *words]
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    return run


def test_a_conversation_goes_on_from_the_disk_with_mlx_lms_replies(chat, model, tmp_path):
    chat("Hello\nh\nAnd then?\n", "--system-prompt", SYSTEM["content"])
    shown = chat("Go on\nq\nunread\n", "--resume")
    path = tmp_path / "state" / "chat.json"
    messages = json.loads(path.read_text())
    assert path.stat().st_mode & 0o777 == 0o600
    assert messages[0] == SYSTEM
    assert [message["content"] for message in messages[1::2]] == ["Hello", "And then?", "Go on"]
    weights, tokenizer = mlx_lm.load(str(model))
    for at in (2, 4, 6):
        prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)
        assert messages[at]["content"] == mlx_lm.generate(weights, tokenizer, prompt, max_tokens=5)
    known = len(tokenizer.apply_chat_template(messages[:4], add_generation_prompt=True)) + 5
    assert f"reused {known} of {len(prompt)} prompt tokens from disk" in shown
    assert "user: And then?" in shown


def test_a_named_file_may_come_from_an_editor_and_a_reset_keeps_the_system_prompt(chat, tmp_path):
    path = tmp_path / "talk.json"
    path.write_text(json.dumps([SYSTEM], indent=1).replace("\n", "\r\n"), encoding="utf-16")
    chat("One\nr\nTwo\n", "--conversation", path)
    assert json.loads(path.read_text())[:-1] == [SYSTEM, {"role": "user", "content": "Two"}]


@pytest.mark.parametrize("text", ["my notes", '{"role": "user"}', '[{"role": "user"}]'])
def test_a_file_that_is_no_conversation_is_refused_and_kept(text, chat, tmp_path):
    path = tmp_path / "notes"
    path.write_text(text)
    assert "is no conversation" in chat("Hello\n", "--conversation", path, status=2)
    assert path.read_text() == text


def test_there_must_be_something_to_resume(chat):
    assert "no conversation to resume" in chat("Hello\n", "--resume", status=2)


def test_a_conversation_may_spell_its_roles_as_people_do(chat, tmp_path):
    typed, clean = tmp_path / "typed.json", tmp_path / "clean.json"
    for path, role in ((typed, "Developer "), (clean, "system")):
        path.write_text(json.dumps([SYSTEM | {"role": role}]))
        chat("One\nr\nTwo\n", "--conversation", path)
    opening, *turns = json.loads(typed.read_text())
    assert opening == SYSTEM | {"role": "Developer "}
    assert turns == json.loads(clean.read_text())[1:]
