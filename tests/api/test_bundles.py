"""A prompt's state in one file, and chats as prompts."""

import json
import random
import zipfile

import numpy as np
import pytest

from mlx_cache import CacheEngine, CacheError, InputError, import_bundle
from tests.support import (
    LAYOUTS,
    ROOT,
    ask,
    build,
    entry_files,
    folder_nbytes,
    shared,
    tokenizer,
    tokens,
)

SYSTEM = {"role": "system", "content": "You are terse, and you never guess. " * 3}
CHAT = [SYSTEM, {"role": "user", "content": "Why is the sky blue?"}]
OPENING_TOKENS = len(SYSTEM["content"]) + 16
FIXTURE = ROOT / "tests/store/tiers/bundle-v1"


def engine_for(model, **options):
    return CacheEngine(model, tokenizer(), block_size=32, **options)


def chat_tokens(messages=CHAT):
    return tokenizer().apply_chat_template(messages, add_generation_prompt=True)


@pytest.fixture
def bundle(tmp_path):
    engine_for(shared("falcon_h1")).export_bundle(tmp_path / "bundle", [SYSTEM])
    return tmp_path / "bundle"


@pytest.mark.parametrize("name", [*LAYOUTS, "mamba2"])
def test_a_system_prompts_bundle_serves_its_conversations_elsewhere(name, tmp_path):
    engine_for(shared(name)).export_bundle(tmp_path / "bundle", [SYSTEM])
    assert import_bundle(tmp_path / "bundle", tmp_path / "cache", pin=True) == OPENING_TOKENS
    with engine_for(shared(name), cache_dir=tmp_path / "cache") as engine:
        reuse = ask(engine, shared(name), chat_tokens())[1]
        assert (reuse.cached_tokens, reuse.tier) == (OPENING_TOKENS, "disk")
        longer = [SYSTEM | {"content": SYSTEM["content"] + "Ever."}, CHAT[1]]
        assert ask(engine, shared(name), chat_tokens(longer))[1].cached_tokens > 100
        assert import_bundle(tmp_path / "bundle", tmp_path / "cache") == OPENING_TOKENS
        assert engine.check() == []
        assert [engine.unpin([SYSTEM]) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_bundle_holds_nothing_of_the_prompts_that_went_on_from_it(name, tmp_path):
    secret = [SYSTEM, {"role": "user", "content": "qqq"}]
    with engine_for(shared(name), cache_dir=tmp_path / "here", memory_limit=0) as engine:
        engine.prefill(secret)
        engine.export_bundle(tmp_path / "bundle", [SYSTEM])
    data = (tmp_path / "bundle").read_bytes()
    assert b"qqq" not in data
    assert np.array(tokenizer().encode("qqq"), "<i8").tobytes() not in data
    import_bundle(tmp_path / "bundle", tmp_path / "there")
    engine = engine_for(shared(name), cache_dir=tmp_path / "there")
    assert ask(engine, shared(name), chat_tokens(secret))[1].matched_tokens == OPENING_TOKENS


def test_a_bundle_for_other_weights_never_hits(bundle, tmp_path):
    other = build("falcon_h1")
    other.model.embed_tokens.weight *= 1.01
    import_bundle(bundle, tmp_path / "cache")
    engine = engine_for(other, cache_dir=tmp_path / "cache")
    assert ask(engine, other, chat_tokens())[1].matched_tokens == 0


def rewritten(bundle, change, **how):
    with zipfile.ZipFile(bundle) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(files.pop("manifest.json"))
    change(manifest, files)
    with zipfile.ZipFile(bundle.with_name("changed"), "w", **how) as archive:
        for name, data in (files | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
    return bundle.with_name("changed")


def test_a_damaged_bundle_is_refused_whole_with_the_cause(bundle, tmp_path):
    def flip(manifest, files):
        name = list(files)[-1]
        files[name] = files[name][:-1] + bytes([files[name][-1] ^ 1])

    def name_a_path(manifest, files):
        files["../escaped.safetensors"] = files.pop(f"{manifest['entries'][0]}.safetensors")
        manifest["entries"][0] = "../escaped"

    for change, cause in [
        (flip, "checksum is wrong"),
        (name_a_path, "hexadecimal"),
        (lambda manifest, files: files.popitem(), "no item named"),
        (lambda manifest, files: manifest["entries"].pop(1), "missing before token"),
        (lambda manifest, files: manifest["entries"].clear(), "empty"),
        (lambda manifest, files: manifest.update(version=2), "needs a later mlx-cache"),
    ]:
        with pytest.raises(InputError, match=cause):
            import_bundle(rewritten(bundle, change), tmp_path / "cache")
    with pytest.raises(InputError, match="compressed"):
        import_bundle(rewritten(bundle, lambda *_: None, compression=8), tmp_path / "cache")
    data = bundle.read_bytes()
    for end in random.Random(0).sample(range(len(data)), 20):
        bundle.write_bytes(data[:end])
        with pytest.raises(InputError, match="damaged, or is no bundle"):
            import_bundle(bundle, tmp_path / "cache")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle", "changed"]


def test_a_limit_or_a_path_that_will_not_do_is_named(bundle, tmp_path):
    with pytest.raises(CacheError, match="larger than the disk limit"):
        import_bundle(bundle, tmp_path / "cache", disk_limit="100kB")
    assert entry_files(tmp_path / "cache") == []
    with pytest.raises(InputError, match="cannot read"):
        import_bundle(tmp_path / "none", tmp_path / "cache")
    with pytest.raises(InputError, match="cannot write"):
        engine_for(shared("llama")).export_bundle(tmp_path / "none" / "bundle", tokens(9))
    before = bundle.read_bytes()
    with pytest.raises(CacheError, match="does not fit"):
        engine_for(shared("llama"), memory_limit=0).export_bundle(bundle, tokens(9))
    assert bundle.read_bytes() == before


def test_a_bundle_with_no_room_beside_the_pins_changes_nothing(bundle, tmp_path):
    folder = tmp_path / "cache"
    with engine_for(shared("falcon_h1"), cache_dir=folder) as engine:
        engine.prefill(tokens(150), pin=True)
        engine.prefill(tokens(9, 1))
    files, limit = entry_files(folder), folder_nbytes(folder) + bundle.stat().st_size // 2
    import_bundle(bundle, tmp_path / "empty", disk_limit=limit)
    with pytest.raises(CacheError, match="less the pins"):
        import_bundle(bundle, folder, disk_limit=limit)
    assert entry_files(folder) == files


def test_a_bundle_reaches_a_remote(bundle, tmp_path, redis_server):
    import_bundle(bundle, tmp_path / "cache", remote=redis_server.url)
    engine = engine_for(shared("falcon_h1"), remote=redis_server.url)
    assert ask(engine, shared("falcon_h1"), chat_tokens())[1].cached_tokens == OPENING_TOKENS


def test_a_bundle_of_version_1_opens(tmp_path):
    assert import_bundle(FIXTURE, tmp_path) == 20
    assert len(entry_files(tmp_path)) == len(zipfile.ZipFile(FIXTURE).namelist()) - 1
    assert engine_for(shared("llama"), cache_dir=tmp_path).check() == []


def test_a_chat_is_a_list_a_request_or_a_file(tmp_path):
    template = (
        "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}" + tokenizer().chat_template
    )
    engine = CacheEngine(shared("falcon_h1"), tokenizer(template))
    tools = [{"type": "function", "function": {"name": "weather"}}]
    length = engine.prefill(CHAT, tools=tools, pin=True).prompt_tokens
    assert length == len(chat_tokens()) + len("weather")
    (tmp_path / "chat.json").write_text(json.dumps({"messages": CHAT, "tools": tools}), "utf-16")
    own_tools = [{"name": "weather", "input_schema": {}}]
    anthropics = {"system": SYSTEM["content"], "messages": CHAT[1:], "tools": own_tools}
    for chat in (tmp_path / "chat.json", anthropics):
        assert engine.explain(chat).reuse.cached_tokens == length - 1
    assert [engine.unpin(CHAT), engine.unpin(tmp_path / "chat.json")] == [False, True]
    for prompt, options, cause in [
        ([{"content": "Hi"}], {}, "role is missing"),
        ("Hi", {"tools": tools}, "tools go with"),
        (tmp_path / "none.json", {}, "cannot read"),
    ]:
        with pytest.raises(InputError, match=cause):
            engine.prefill(prompt, **options)
