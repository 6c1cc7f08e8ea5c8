"""A command or a call that is refused leaves the folder as it was, whatever its disk limit."""

import io
import shutil
import sys

import mlx_lm
import pytest

import mlx_cache
from mlx_cache import CacheEngine, CacheError, import_bundle
from mlx_cache.cli import main
from mlx_cache.integrations import PromptCache
from tests.servers import free_port
from tests.support import entry_files, folder_nbytes, save_model, shared, tokens

LIMIT = 300_000  # a fraction of the folder, with room for a short prompt and not for a long one
LONG = "long " * 200


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder of 16 files, one of them pinned, and what the commands read."""
    root = tmp_path_factory.mktemp("made")
    model, tokenizer = mlx_lm.load(str(save_model("llama", root / "model")))
    save_model("gemma3_text", root / "windows")
    with CacheEngine(model, tokenizer, cache_dir=root / "cache") as engine:
        engine.prefill(tokens(8, 99), pin=True)
        for seed in range(15):
            engine.prefill(tokens(96, seed))
    engine = CacheEngine(model, tokenizer)
    for name, text in (("long", LONG), ("short", "Hi")):
        engine.export_bundle(root / f"{name}.bundle", text)
        engine.export_prompt_cache(root / f"{name}.safetensors", text)
    assert len(entry_files(root / "cache")) == 16
    assert folder_nbytes(root / "cache") > 2 * LIMIT
    return root


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made / "cache", tmp_path / "cache")


@pytest.fixture
def cli(made, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(made)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    monkeypatch.setattr("platformdirs.user_state_path", lambda name: tmp_path / "state")

    def run(line):
        command, *words = (LONG if word == "LONG" else word for word in line.split())
        place = ["--model", "model", "--cache-dir", str(folder), "--disk-limit", f"{LIMIT}B"]
        return main([command, *place, *words]), capsys.readouterr().err

    return run


def contents(folder):
    return {
        p.name: p.read_bytes() for p in folder.rglob("*") if p.suffix in (".safetensors", ".pin")
    }


BAD_BITS = "--kv-bits 7 --kv-group-size 32 --quantized-kv-start 32 --prefill-step-size 16"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("import --bundle long.bundle", "larger than the disk limit"),
        ("import --bundle long.bundle --pin", "larger than the disk limit"),
        ("import --bundle short.safetensors", "no bundle"),
        ("import --prompt-cache-file none -p Hi", "cannot read"),
        ("import --prompt-cache-file short.safetensors -p Ho --ignore-chat-template", "other tok"),
        ("import --prompt-cache-file long.safetensors -p LONG --ignore-chat-template", "not fit"),
        ("warm -p LONG --pin", "cannot pin"),
        ("warm -p Hi --disk-limit 1kB", "nothing could be stored"),
        ("warm -p LONG --disk-limit 100kB", "nothing could be stored"),
        ("warm -p Hi --draft-model ./none", "no such folder"),
        ("warm -p Hi --prefill-step-size 0", "prefill_step_size"),
        (f"warm -p LONG {BAD_BITS}", "bits"),
        ("warm --repin --id abcdef", "no prompt has the id"),
        ("export -p Hi --bundle none/out", "cannot write"),
        ("export -p Hi --bundle model", "cannot write"),
        ("export -p LONG --bundle out --memory-limit 0", "not fit"),
        ("export -p Hi --prompt-cache-file none/out", "cannot write"),
        (f"export -p LONG --prompt-cache-file out {BAD_BITS}", "bits"),
        ("unpin -p Hi", "not pinned"),
        ("generate -p Hi --draft-model ./none", "no such folder"),
        ("generate -p Hi -m 0", "max_tokens"),
        ("generate -p Hi --temp 1 --top-k 99999", "top_k"),
        ("generate -p Hi --model-id=", "model_id"),
        ("generate -p Hi --model windows --kv-bits 8 --quantized-kv-start 0", "group size"),
        ("chat --temp 1 --xtc-probability 2", "probability"),
        ("chat -m 0", "max_tokens"),
        ("chat --conversation long.bundle/talk.json", "cannot write"),
    ],
)
def test_a_refused_command_changes_nothing(line, cause, cli, folder):
    before = contents(folder)
    status, error = cli(line)
    assert (status, cause in error) == (2, True), error
    assert contents(folder) == before


@pytest.mark.parametrize(
    "line",
    [
        "import --bundle short.bundle --pin",
        "import --prompt-cache-file short.safetensors -p Hi --ignore-chat-template",
        "warm -p Hi --pin",
        "warm -p LONG",
        "warm --repin",
        "generate -p Hi -m 1",
        "chat -m 1",
    ],
)
def test_a_command_that_goes_through_comes_down_to_its_limit_and_warns_once(line, cli, folder):
    status, error = cli(line)
    assert (status, error.count("removes about")) == (0, 1), error
    assert LIMIT / 2 < folder_nbytes(folder) <= LIMIT


def test_explain_and_unpin_evict_nothing(cli, folder):
    assert cli("warm -p Hi --pin --disk-limit 1GB")[0] == 0
    before = entry_files(folder)
    assert [cli("explain -p Hi")[0], cli("unpin -p Hi")[0]] == [0, 0]
    assert entry_files(folder) == before


def unreachable_remote(made, **place):
    import_bundle(made / "short.bundle", remote=f"redis://127.0.0.1:{free_port()}", **place)


@pytest.mark.parametrize(
    "call",
    [
        lambda made, **place: import_bundle(made / "long.bundle", **place),
        unreachable_remote,
        lambda _, **place: CacheEngine("a name", **place),
        lambda _, **place: CacheEngine(shared("llama"), "a name", **place),
        lambda _, **place: CacheEngine(shared("llama"), model_id="", **place),
        lambda _, **place: CacheEngine(shared("llama"), remote="nowhere", **place),
        lambda _, **place: CacheEngine(shared("llama"), memory_limit="much", **place),
        lambda _, **place: PromptCache(max_size=-1, **place),
        lambda _, **place: mlx_cache.install(block_size=0, **place),
    ],
)
def test_a_refused_call_changes_nothing(call, made, folder):
    before = contents(folder)
    with pytest.raises(CacheError):
        call(made, cache_dir=folder, disk_limit=LIMIT)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["llama", "falcon_h1", "gemma3_text"])
@pytest.mark.parametrize("tier", ["memory_limit", "disk_limit"])
def test_at_any_length_a_pin_holds_or_has_evicted_nothing(name, tier, tmp_path):
    place = {"cache_dir": tmp_path, "memory_limit": 0} if tier == "disk_limit" else {}
    engine = CacheEngine(shared(name), block_size=64, **place | {tier: 400_000})

    def is_pinned(length):
        prompt, other = tokens(length, length), tokens(9, -1)
        engine.prefill(other)
        engine.flush()
        before = entry_files(tmp_path), engine.stats()["memory_evictions"]
        try:
            engine.prefill(prompt, pin=True)
        except CacheError:
            engine.flush()
            assert (entry_files(tmp_path), engine.stats()["memory_evictions"]) == before
            assert engine.explain(other).reuse.cached_tokens == 8
            return False
        return engine.unpin(prompt)

    fits, too_long = 1, 4096
    while too_long - fits > 1:  # which tries both sides of the very edge
        length = (fits + too_long) // 2
        fits, too_long = (length, too_long) if is_pinned(length) else (fits, length)
    engine.prefill(tokens(fits), pin=True)
    assert engine._manager.store.pins()[0].bytes > 400_000 / 4


def test_a_long_window_does_not_keep_a_short_prompt_from_its_pin():
    engine = CacheEngine(shared("qwen2"), memory_limit="1MB")
    engine.prefill(tokens(20), pin=True, max_kv_size=1 << 20)
    assert engine.unpin(tokens(20), max_kv_size=1 << 20)


def test_an_entry_that_the_pins_leave_no_room_for_evicts_nothing(tmp_path):
    with CacheEngine(shared("llama"), cache_dir=tmp_path) as engine:
        engine.prefill(tokens(512), pin=True)
        engine.prefill(tokens(9, 1))
    before, limit = entry_files(tmp_path), folder_nbytes(tmp_path) + 80_000
    with CacheEngine(shared("llama"), cache_dir=tmp_path, disk_limit=limit) as engine:
        engine.prefill(tokens(256, 2))
    assert entry_files(tmp_path) == before


def test_a_torch_engines_refused_pin_evicts_nothing(tmp_path):
    pytest.importorskip("torch")
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes)).eval()
    engine = mlx_cache.TorchEngine(model, cache_dir=tmp_path, memory_limit=0, disk_limit=LIMIT)
    engine.prefill(tokens(256, 1))
    engine.flush()
    before = contents(tmp_path)
    with pytest.raises(CacheError, match="cannot pin"):
        engine.prefill(tokens(1500), pin=True)
    engine.close()
    assert len(before) == 1
    assert contents(tmp_path) == before
