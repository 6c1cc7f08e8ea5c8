"""The server answers with the model and the adapter that its files hold now."""

import shutil

import mlx_lm
import pytest

from mlx_cache.cli import main
from tests.server.support import ROUTES, running, save_adapter, user
from tests.support import save_model

BODY = {"messages": [user("Weather?")], "max_tokens": 6}


def stock_text(folder, **how):
    model, tokenizer = mlx_lm.load(folder, **how)
    prompt = tokenizer.apply_chat_template(BODY["messages"], add_generation_prompt=True)
    return mlx_lm.generate(model, tokenizer, prompt, max_tokens=6)


def text(server, **fields):
    return server.call("POST", ROUTES["chat"], BODY | fields)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("is_flag", [True, False])
def test_an_adapter_that_is_overwritten_is_loaded_again(tmp_path, is_flag):
    model, adapter = save_model("llama", tmp_path / "model"), save_adapter(tmp_path / "adapter")
    flags, fields = (
        (["--adapter-path", adapter], {}) if is_flag else ([], {"adapters": str(adapter)})
    )
    with running(model, *flags) as server:
        before, loaded = text(server, **fields), server.scheduler.info
        (adapter / "0000100_adapters.safetensors").write_bytes(b"")
        assert (text(server, **fields), server.scheduler.info is loaded) == (before, True)
        save_adapter(adapter, seed=2)
        assert before != text(server, **fields) == stock_text(model, adapter_path=adapter)
        (adapter / "adapters.safetensors").write_bytes(b"half")
        assert server.http("POST", ROUTES["chat"], BODY | fields).status == 404
        save_adapter(adapter)
        assert text(server, **fields) == before


@pytest.mark.parametrize("how", ["overwritten", "moved", "linked"])
def test_a_model_folder_that_is_replaced_is_loaded_again(tmp_path, how):
    first, served = save_model("llama", tmp_path / "first"), tmp_path / "served"
    second = save_model("llama", tmp_path / "second", num_hidden_layers=1)
    expected = [stock_text(first), stock_text(second)]
    served.symlink_to(first) if how == "linked" else first.rename(served)
    with running(served) as server:
        assert text(server) == expected[0] != expected[1]
        if how == "overwritten":
            shutil.copytree(second, served, dirs_exist_ok=True)
        else:
            served.rename(tmp_path / "aside")
            assert text(server) == expected[0]
            served.symlink_to(second) if how == "linked" else second.rename(served)
        assert text(server) == expected[1]


def test_an_adapter_has_a_name_of_its_own_and_its_miss_is_not_blamed_on_the_dtype(tmp_path, capsys):
    model, adapter = save_model("llama", tmp_path / "model"), save_adapter(tmp_path / "adapter")
    with running(model, "--dtype", "float16", cache_dir=tmp_path / "cache") as server:
        server.chat(**BODY)
    with running(model, "--adapter-path", adapter, cache_dir=tmp_path / "cache") as server:
        assert server.chat(**BODY)["reason"] == "nothing stored begins like this prompt"
    assert main(["ls", "--cache-dir", str(tmp_path / "cache"), "--json"]) == 0
    assert '"model+adapter-' in capsys.readouterr().out
