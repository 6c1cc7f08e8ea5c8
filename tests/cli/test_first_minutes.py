"""A newcomer's mistakes get an answer that says what to do."""

import errno
import io

import mlx_lm
import pytest

from mlx_cache import CacheEngine
from mlx_cache.models.loading import models
from mlx_cache.store.tiers.disk.files import Files
from tests.server.support import save_adapter, user
from tests.support import save_model

PROMPTED = [["warm", "-p", "Hi"], ["generate", "-p", "Hi"], ["explain", "-p", "Hi"]]
COMMANDS = [*PROMPTED, ["inspect"], ["doctor"], ["chat"]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(autouse=True)
def no_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("platformdirs.user_state_path", lambda name: tmp_path)


def last_line(cli, *words):
    return cli(*words, status=2).splitlines()[-1]


def test_no_command_downloads_a_model_that_was_not_named(cli):
    for words in [*COMMANDS, ["export", "--bundle", "x", "-p", "Hi"], ["warm", "--repin"]]:
        assert last_line(cli, *words).startswith("mlx-cache: error: give --model")


def test_what_is_no_model_is_called_by_its_name(cli, model, tmp_path):
    for folder in ("quantized", "empty"):
        (tmp_path / folder).mkdir()
    (tmp_path / "quantized/q4.gguf").write_bytes(b"GGUF")
    causes = {
        tmp_path / "quantized/q4.gguf": "it is in GGUF",
        tmp_path / "quantized": "it is in GGUF",
        save_adapter(tmp_path / "adapter"): "it is an adapter. Give it as --adapter-path",
        model / "model.safetensors": "it is a file",
        tmp_path / "empty": "no folder with config.json in it",
    }
    for words in [*COMMANDS, ["serve", "--port", 0]]:
        for path, cause in causes.items():
            assert cause in last_line(cli, *words, "--model", path), words
    for adapter in (model, tmp_path / "adapter/adapters.safetensors"):
        line = last_line(cli, "inspect", "--model", model, "--adapter-path", adapter)
        assert line.endswith(f"{adapter} is no folder with adapter_config.json in it")


def test_serve_takes_one_model(cli):
    assert "cannot load the model './a'" in last_line(cli, "serve", "--port", 0, "./a")
    assert "not both './a' and './b'" in last_line(cli, "serve", "./a", "--model", "./b")
    assert last_line(cli, "serve", "--port", -1, "--adapter-path", "./a").endswith("needs --model")


@pytest.mark.parametrize("is_float32_faster", [True, False])
def test_auto_says_when_it_casts_the_weights(is_float32_faster, model, monkeypatch, capsys):
    monkeypatch.setattr(models, "start_mlx", lambda: is_float32_faster)
    models._say.cache_clear()
    network = models.open_model(model, "auto")[0]
    models.set_dtype(network, "bfloat16")
    assert capsys.readouterr().err == ""
    models.set_dtype(network, "auto")
    assert ("from bfloat16 to float32" in capsys.readouterr().err) == is_float32_faster


@pytest.mark.parametrize("pin", [[], ["--pin"]])
def test_warm_says_whether_the_limit_or_the_folder_is_at_fault(pin, cli, model, monkeypatch):
    def refuse(*given, **how):
        raise OSError(errno.EROFS, "Read-only file system")

    warm = ["warm", "--model", model, "-p", "Hello " * 100, *pin]
    limit = "does not fit in the folder's limit of {}. Give a larger --disk-limit"
    assert last_line(cli, *warm, "--disk-limit", "1kB").endswith(limit.format("1 kB"))
    assert limit.format("300 kB") in cli(*warm, "--disk-limit", "300kB", status=2 if pin else 0)
    cli("clear")
    monkeypatch.setattr(Files, "write", refuse)
    assert last_line(cli, *warm).endswith("cache cannot be written. Give another --cache-dir")


def test_warm_does_not_blame_the_limit_for_state_that_is_lossy(cli, model):
    lossy = "--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", 100
    report = cli("warm", "--model", model, "-p", "Hello " * 100, *lossy)
    assert "618 of 619 tokens" in report
    assert "limit" not in report


def test_a_template_that_reads_only_parts_gets_the_users_text(cli, tmp_path, monkeypatch):
    folder = save_model("llama", tmp_path / "parts")
    template = (
        "{% for m in messages %}<{% for p in m.content %}{{ p.text }}{% endfor %}>{% endfor %}"
    )
    (folder / "chat_template.jinja").write_text(template)
    flags, count = ["--model", folder, "-m", 1], len("<Why is that?>")
    assert cli("generate", *flags, "-p", "Why is that?", "--json")["prompt_tokens"] == count
    monkeypatch.setattr("sys.stdin", io.StringIO("Why is that?\n"))
    assert f"{count - 1} of {count} prompt tokens" in cli("chat", *flags)
    model, tokenizer = mlx_lm.load(str(folder))
    with CacheEngine(model, tokenizer) as engine:
        assert engine.explain([user("Why is that?")]).reuse.prompt_tokens == count
    assert tokenizer.chat_template == template
