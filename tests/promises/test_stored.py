"""What a release stored opens whole."""

import shutil

import pytest
from mlx.utils import tree_flatten

from mlx_cache import CacheEngine, import_bundle
from mlx_cache.store.tiers.disk import DiskTier
from tests import zoo
from tests.promises import fixtures
from tests.store.support import cached, chain, new_store
from tests.store.tiers.support import FIXTURES
from tests.support import ROOT, ask, shared, tokens


@pytest.mark.parametrize("with_index", [True, False])
def test_a_folder_of_format_version_1_opens_whole(tmp_path, with_index):
    shutil.copytree(FIXTURES / "format-v1", tmp_path / "cache")
    if not with_index:
        (tmp_path / "cache/blocks-v1/index.sqlite").unlink()
    store = new_store(tiers=[DiskTier(tmp_path / "cache")])
    assert store.check() == []
    stored = [*range(10, 19), -5]
    assert (cached(store, stored), cached(store, stored, True)) == (10, 9)
    rows = store.writers[0].tier.folder.read(lambda index: index.rows())
    assert [row.pinned for row in rows] == [1] * 4
    assert store.unpin(chain(stored))
    assert list(tmp_path.rglob("*.pin")) == []


@pytest.mark.parametrize("name", ["llama", "falcon_h1", "gemma3_text"])
def test_what_an_engine_stored_in_format_version_1_is_found_and_right(tmp_path, name):
    shutil.copytree(FIXTURES / "format-v1-engine", tmp_path / "cache")
    model = shared(name)
    engine = CacheEngine(model, cache_dir=tmp_path / "cache", block_size=4, model_id=name)
    reuse = ask(engine, model, [10, 11, 12, 13, 14, 15, 16], salt="fixture")[1]
    assert (reuse.cached_tokens, reuse.tier) == (5, "disk")


def test_whole_windows_and_their_pins_in_format_version_1_give_the_same_hits(tmp_path):
    shutil.copytree(FIXTURES / "format-v1-windows", tmp_path / "cache")
    model, prompt = shared("gemma3_text"), tokens(40)
    place = {"cache_dir": tmp_path / "cache", "block_size": 16, "model_id": "gemma3_text"}
    engine = CacheEngine(model, disk_limit=0, **place)  # which evicts all but the pins
    later = [prompt, [*prompt, 5, 6], [*prompt[:30], 1, 1]]
    assert [ask(engine, model, p, store=False)[1].cached_tokens for p in later] == [39, 40, 24]
    engine = CacheEngine(model, **place)
    for _ in range(4):  # and a chat goes on from there
        reply, reuse = ask(engine, model, [*prompt, 5, 6], max_tokens=9)
        assert reuse.cached_tokens == len(prompt)
        prompt = [*prompt, 5, 6, *reply]
    assert engine.unpin(tokens(40))
    assert engine.check() == []
    assert list(tmp_path.rglob("*.pin")) == []


QUANTIZED = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 8, "prefill_step_size": 16}


@pytest.mark.parametrize(
    ("name", "options", "released"),
    [
        ("llama", {}, "d569ccfacf6e688c"),
        ("llama", {"salt": "é"}, "cebd42ed62bd3e5c"),
        ("llama", QUANTIZED, "4e922419b7baf053"),
        ("qwen2", {"max_kv_size": 24, "prefill_step_size": 16}, "acf481637d772a49"),
        ("gemma3_text", {}, "a4050271f5e962d1"),
        ("qwen3_5", {}, "a0473ec6ee91f923"),
        ("phi3small", {}, "2dc52741082ba918"),
    ],
)
def test_namespaces_are_those_of_the_first_release(name, options, released):
    request = CacheEngine(shared(name), model_id="m")._open(tokens(40), options)
    assert request.keys.prompt_chain().namespace.hex()[:16] == released


@pytest.mark.parametrize("with_index", [True, False])
def test_a_folder_of_format_version_2_opens_whole(tmp_path, with_index):
    shutil.copytree(FIXTURES / "format-v2", tmp_path / "cache")
    if not with_index:
        (tmp_path / "cache/blocks-v1/index.sqlite").unlink()
    model, prompt = shared("gemma3_text"), tokens(40)
    engine = CacheEngine(model, cache_dir=tmp_path / "cache", block_size=16, model_id="gemma3_text")
    assert engine.check() == []
    for length in (9, 30, 40):
        assert ask(engine, model, [*prompt[:length], 1], store=False)[1].cached_tokens == length
    assert engine.unpin(prompt)


STORED = ROOT / "tests/promises"
each_release = pytest.mark.parametrize("release", ["stored-0.2.0", "stored-0.3.0", "stored-0.4.0"])


def assert_hits_and_is_pinned(name, folder):
    engine = fixtures.engine_for(name, cache_dir=folder, disk_limit=0)  # all but the pins would go
    for prompt, cached_tokens in [(fixtures.PROMPT, 10), ([*fixtures.PROMPT, 5, 6], 11)]:
        reuse = ask(engine, shared(name), prompt, salt=fixtures.SALT, store=False)[1]
        assert (reuse.cached_tokens, reuse.tier) == (cached_tokens, "disk")
    assert engine.check() == []
    assert engine.unpin(fixtures.PROMPT, salt=fixtures.SALT)


@pytest.mark.parametrize("with_index", [True, False])
@each_release
def test_what_a_release_stored_is_found_and_right(tmp_path, release, with_index):
    folder = shutil.copytree(STORED / release / "cache", tmp_path / "cache")
    if not with_index:
        (folder / "blocks-v1/index.sqlite").unlink()
    for name in fixtures.MODELS:
        assert_hits_and_is_pinned(name, folder)
    assert list(folder.rglob("*.pin")) == []


@each_release
def test_a_releases_bundle_is_found_and_right(tmp_path, release):
    assert import_bundle(STORED / release / "lfm2.bundle", tmp_path, pin=True) == 11
    assert_hits_and_is_pinned("lfm2", tmp_path)


@pytest.fixture
def release():
    """The last one that hashed only samples of the weights."""
    return "stored-0.3.0"


@pytest.fixture
def by_content(release, tmp_path, monkeypatch):
    """Opens what a release stored for models with no ``model_id``."""
    monkeypatch.setattr("mlx_cache.models.tracked.mlx_lm_version", lambda: "0.32.2")
    folder = shutil.copytree(STORED / release / "by-content", tmp_path / "cache")
    return lambda model, **how: CacheEngine(model, cache_dir=folder, block_size=32, **how)


@pytest.mark.parametrize("name", zoo.by_default(fixtures.MODELS, "llama", "lfm2"))
@pytest.mark.parametrize("release", ["stored-0.3.0", "stored-0.4.0"])
def test_what_was_stored_by_content_hits_for_the_same_model_with_its_pin(name, by_content):
    model, prompt = fixtures.large(name), fixtures.LONG_PROMPT
    with by_content(model, disk_limit=0) as engine:  # all but the pins would go
        for asked, cached_tokens in [(prompt, 49), ([*prompt, 5, 6], 50)]:
            reuse = ask(engine, model, asked, store=False)[1]
            assert (reuse.cached_tokens, reuse.tier) == (cached_tokens, "disk")
        assert (engine.stats()["requests"], engine.stats()["hits"]) == (2, 2)
    with by_content(model, disk_limit="1GB") as engine:
        assert ask(engine, model, [*prompt, 7])[1].cached_tokens == 50
        assert engine.unpin(prompt)
        assert engine.check() == []


@pytest.mark.parametrize("name", zoo.by_default(fixtures.MODELS, "llama"))
@pytest.mark.parametrize("layer", [0, -2])
def test_it_never_hits_for_a_model_that_differs_outside_the_sample(name, layer, by_content):
    model, prompt = fixtures.large(name), fixtures.LONG_PROMPT
    weights = tree_flatten(model.layers[layer].parameters())
    next(w for _, w in weights if w.shape[0] == 20480)[10001, 30] = 90
    with by_content(model) as engine:
        assert engine.explain(prompt).reuse.cached_tokens == 49, "the sample has not missed it"
        assert [ask(engine, model, prompt)[1].cached_tokens for _ in range(2)] == [0, 49]
        assert engine.stats()["hits"] == 1
