"""What another mlx-lm or dtype stored, and prompts by their ids."""

import shutil

import mlx.core as mx
import pytest

from mlx_cache import CacheEngine
from mlx_cache.models import tracked as mlx_model
from mlx_cache.store.tiers.disk.files import Files
from tests.store.tiers.support import FIXTURES, with_edited_header
from tests.support import build, entry_files, shared, tokenizer, tokens

PROMPT = tokens(40)
NOTHING = "nothing stored begins like this prompt"
INSTALLED = f"mlx-lm {mlx_model.mlx_lm_version()}"


@pytest.fixture
def run(cli):
    return cli


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def half():
    model = build("llama")
    model.set_dtype(mx.float16)
    return model


def store(folder, prompt=PROMPT, model=None, version=None, model_id=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        if version:
            patch.setattr(mlx_model, "mlx_lm_version", lambda: version)
        place = {"cache_dir": folder, "block_size": 16, "model_id": model_id}
        with CacheEngine(model or shared("llama"), tokenizer(), **place) as engine:
            return engine.prefill(prompt, **options)


def reason(folder, prompt=PROMPT, **options):
    return store(folder, prompt, store=False, **options).reason


def as_the_first_release_wrote(folder):
    def strip(header):
        for name in ("opening", "library", "dtype", "salt_hash"):
            del header["__metadata__"][name]

    for path in entry_files(folder):
        path.write_bytes(with_edited_header(path.read_bytes(), strip))
    Files(folder).index.unlink()


@pytest.mark.parametrize("rebuilt", [False, True])
def test_the_reason_names_what_differs(folder, rebuilt):
    store(folder, version="0.32.0")
    store(folder, PROMPT[:5] + tokens(9, 1))  # as a chat template's first tokens would match
    if rebuilt:
        Files(folder).index.unlink()
    stored = f"its first 40 tokens are stored, but with mlx-lm 0.32.0, not {INSTALLED}"
    assert reason(folder) == stored
    assert reason(folder, model=half()) == f"{stored}, and in float32, not float16"
    assert reason(folder, tokens(40, 2)) == NOTHING


def test_a_request_learns_only_of_prompts_with_its_own_salt(folder):
    store(folder, version="0.32.0", salt="a")
    store(folder, tokens(40, 1), version="0.32.0")
    assert "0.32.0" in reason(folder, salt="a")
    others = [reason(folder), reason(folder, salt=""), reason(folder, tokens(40, 1), salt="a")]
    assert others == [NOTHING] * 3


def test_the_first_releases_files_show_their_dtype_and_are_never_called_stale(folder, run):
    store(folder, model=half(), version="0.32.0", pin=True)
    as_the_first_release_wrote(folder)
    hint = f"{NOTHING}; an earlier mlx-cache stored prompts for this model"
    assert reason(folder) == reason(folder, tokens(40, 1)) == f"{hint} in float16, not float32"
    assert reason(folder, model=half()) == f"{hint} without recording whether it used {INSTALLED}"
    assert reason(folder, salt="a") == NOTHING
    (model,) = run("ls", "--json")["models"]
    assert (model["library"], model["dtype"], model["stale"]) == ("unknown", "float16", False)
    assert run("prune", "--stale", "--json")["removed_files"] == 0
    assert run("prune", "--dtype", "float16", "--pinned", "--json")["removed_files"] == 3


def test_the_first_releases_index_lists_its_pins_and_unpins_by_id(folder, run):
    shutil.copytree(FIXTURES / "format-v1-windows", folder)
    (prompt,) = run("ls", "--json")["prompts"]
    assert (prompt["tokens"], prompt["pinned"], prompt["dtype"]) == (40, True, "float32")
    assert run("unpin", "--id", prompt["id"]) == "Unpinned 40 tokens.\n"
    assert list(folder.rglob("*.pin")) == []
    assert run("verify") == "The files and the index are sound.\n"


def test_ls_shows_stale_pins_and_prune_removes_just_those(folder, run):
    def listed():
        lines = run("ls", "--json")["models"]
        return sorted((m["library"], m["dtype"], m["stale"], m["pinned_bytes"] > 0) for m in lines)

    store(folder, version="0.32.0", pin=True)
    store(folder, version="0.32.0", model_id="m")  # which no version is part of
    store(folder, model=half(), pin=True)
    store(folder)
    Files(folder).index.unlink()
    vouched, stale = ("", "float32", False, False), ("mlx-lm 0.32.0", "float32", True, True)
    current = [(INSTALLED, "float16", False, True), (INSTALLED, "float32", False, False)]
    assert run("prune", "--stale", "--dry-run", "--json")["removed_files"] == 3
    assert listed() == [vouched, stale, *current]
    assert "prune --stale" in run("ls")
    run("prune", "--stale")
    run("prune", "--dtype", "float16")
    assert listed() == [vouched, *current]
    run("prune", "--dtype", "float16", "--pinned")
    assert listed() == [vouched, current[1]]
    assert (reason(folder), reason(folder, model=half())[-23:]) == (None, "in float32, not float16")


def test_ls_fits_a_terminal_and_keeps_each_prompt_whole_under_its_model(folder, run, monkeypatch):
    text = "Once upon a time. " + "And then. " * 20
    store(folder, text, model=half(), pin=True)
    store(folder, text)
    monkeypatch.setenv("COLUMNS", "80")
    shown = run("ls")
    assert max(map(len, shown.splitlines())) <= 80
    for prompt in run("ls", "--json")["prompts"]:
        below_model = shown.partition(f"{prompt['dtype']})\n")[2].splitlines()
        assert below_model[2].startswith(f"  {prompt['id']}  {'pinned' * prompt['pinned']}")
        assert prompt["opening"] in below_model[3]


def test_ls_shows_how_a_prompt_begins_and_ends(folder, run):
    store(folder, "[b]Once upon a time. " + "And then. " * 20 + "The end.")
    (prompt,) = run("ls", "--json")["prompts"]
    assert (prompt["opening"][:12], prompt["preview"][-8:]) == ("[b]Once upon", "The end.")
    assert all(part in run("ls") for part in (prompt["id"], "[b]Once upon", "The end."))


def test_prune_and_unpin_take_an_id_and_spare_what_other_prompts_need(folder, run):
    def ids():
        return {(p["tokens"], p["pinned"]): p["id"] for p in run("ls", "--json")["prompts"]}

    hybrid, branch = shared("lfm2"), PROMPT[:36] + tokens(30, 1)
    store(folder, PROMPT[:20], hybrid, pin=True)
    store(folder, PROMPT, hybrid)
    before = set(entry_files(folder))
    store(folder, branch, hybrid, pin=True)
    known = ids()
    assert known.keys() == {(20, True), (40, False), (66, True)}
    assert "add --pinned" in run("prune", "--id", known[66, True], status=2)
    assert "is not pinned" in run("unpin", "--id", known[40, False], status=2)
    words = ["prune", "--id", f" {known[66, True][:8].upper()} ", "--pinned", "--json"]
    assert run(*words, "--dry-run") == run(*words)
    assert ids().keys() == {(20, True), (40, False)}
    assert before <= set(entry_files(folder))
    run("prune", "--id", known[40, False])
    assert ids().keys() == {(20, True), (32, False)}  # the whole block in which the pin ends
    assert store(folder, PROMPT[:20], hybrid, store=False).cached_tokens == 19
    assert run("unpin", "--id", known[20, True], "--json") == {"prompt_tokens": 20}
    assert list(folder.rglob("*.pin")) == []
    run("prune", "--id", *ids().values())
    assert entry_files(folder) == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["prune", "--id", ""], "is no id"),
        (["prune", "--id", "../x"], "is no id"),
        (["unpin", "--id", "abcdef"], "no prompt has the id abcdef"),
        (["unpin", "--id", "abcdef", "-p", "Hello"], "cannot be combined"),
        (["prune", "--id", "abcdef", "--stale"], "cannot be combined with --stale"),
        (["prune", "--max-size", "1GB", "--dtype", "float16"], "cannot be combined with --dtype"),
    ],
)
def test_a_mistaken_id_is_named(words, cause, run, folder):
    assert cause in run(*words, status=2)
    assert not folder.exists()
