"""After an upgrade of mlx-lm, pins are made again, and what the old version stored goes first."""

import contextlib
import json
from unittest import mock

import mlx.core as mx
import mlx_lm
import pytest

from mlx_cache import CacheEngine
from mlx_cache.cli import main
from mlx_cache.models import tracked as mlx_model
from mlx_cache.reuse.repinning import outdated_pins, unproven_pins
from mlx_cache.store.tiers.disk import DiskTier, upkeep
from mlx_cache.store.tiers.disk.files import Files
from tests.server.support import running, until
from tests.store.tiers.support import with_edited_header
from tests.support import (
    ask,
    build,
    entry_files,
    folder_nbytes,
    save_model,
    shared,
    tokenizer,
    tokens,
)

PROMPT = tokens(40)
QUANTIZED = {"kv_bits": 8, "kv_group_size": 32, "prefill_step_size": 16}


def before_the_upgrade():
    return mock.patch.object(mlx_model, "mlx_lm_version", return_value="0.32.0")


def engine_on(folder, model=None, **options):
    model, options = model or shared("llama"), {"block_size": 16, "memory_limit": 0} | options
    return CacheEngine(model, tokenizer(), cache_dir=folder, **options)


def old_engine_on(folder, model=None, **options):
    with before_the_upgrade():
        return engine_on(folder, model, **options)


def found(engine, finder=outdated_pins, **options):
    runner = engine._open([1], options).runner
    return finder(engine._manager.store, runner, options.get("salt"), block_size=16)


def pin_ids(folder):
    return {pin.id for pin in DiskTier(folder).pins()}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("falcon_h1", {}),
        ("gemma3_text", {"salt": "a"}),
        ("llama", QUANTIZED | {"quantized_kv_start": 8}),
        ("llama", QUANTIZED | {"quantized_kv_start": 39}),  # the last token is not stored
    ],
)
def test_a_pin_is_made_again_and_hits_with_a_cold_runs_answer(name, options, tmp_path):
    old_engine_on(tmp_path, shared(name)).prefill(PROMPT, pin=True, **options)
    engine = engine_on(tmp_path, shared(name))
    (pin,) = found(engine, **options)
    assert (pin.tokens.tolist()[:39], len(pin.tokens)) == (PROMPT[:39], 40)
    assert found(engine, unproven_pins, **options) == []
    assert (pin.release(), pin_ids(tmp_path)) == (False, {pin.id})
    engine.prefill(pin.tokens, **options)
    assert (pin.release(), pin_ids(tmp_path)) == (False, {pin.id})
    engine.prefill(pin.tokens, pin=True, **options)
    assert pin.release()
    assert (len(pin_ids(tmp_path) - {pin.id}), len(pin_ids(tmp_path))) == (1, 1)
    assert found(engine, **options) == []
    only_pins = engine_on(tmp_path, shared(name), disk_limit=0)
    assert ask(only_pins, shared(name), PROMPT, **options)[1].cached_tokens == 39
    assert only_pins.check() == []


def test_a_pin_whose_last_block_has_grown_gives_its_own_tokens(tmp_path):
    old = old_engine_on(tmp_path)
    for length in (5, 32, 36, 40):
        old.prefill(PROMPT[:length], pin=length != 40)
    old.flush()
    pins = sorted(pin.tokens.tolist() for pin in found(engine_on(tmp_path)))
    assert pins == [PROMPT[:5], PROMPT[:32], PROMPT[:36]]


def test_the_old_pin_stays_if_only_memory_took_the_new_one(tmp_path):
    old_engine_on(tmp_path).prefill(PROMPT, pin=True)
    engine = engine_on(tmp_path, memory_limit="1GB", disk_limit=folder_nbytes(tmp_path))
    (pin,) = found(engine)
    engine.prefill(pin.tokens, pin=True)
    assert (pin.release(), pin_ids(tmp_path)) == (False, {pin.id})


@pytest.mark.parametrize("finder", [outdated_pins, unproven_pins])
@pytest.mark.parametrize(("pinned", "asked"), [("a", None), ("a", "b"), (None, "a"), ("", None)])
def test_a_pin_is_never_taken_under_another_salt(finder, pinned, asked, tmp_path):
    old_engine_on(tmp_path).prefill(PROMPT, pin=True, salt=pinned)
    assert found(engine_on(tmp_path), finder, salt=asked) == []


def test_no_other_models_or_options_pins_are_taken(tmp_path):
    tuned, half = build("llama"), build("llama")
    tuned.layers[-1].mlp.down_proj.weight *= 1.001  # which no stored state would show
    half.set_dtype(mx.float16)
    old_engine_on(tmp_path, tuned).prefill(PROMPT, pin=True)
    old_engine_on(tmp_path).prefill(PROMPT, pin=True, **QUANTIZED)
    namesakes = pin_ids(tmp_path)
    old_engine_on(tmp_path, half).prefill(PROMPT, pin=True)
    old_engine_on(tmp_path, shared("qwen2")).prefill(PROMPT, pin=True)
    old_engine_on(tmp_path, model_id="m").prefill(PROMPT, pin=True)
    engine = engine_on(tmp_path)
    engine.prefill(PROMPT, pin=True)
    assert found(engine) == found(engine_on(tmp_path, model_id="m")) == []
    assert {pin.id for pin in found(engine, unproven_pins)} == namesakes


def test_the_first_releases_pins_are_found_though_they_name_no_version_or_salt(tmp_path):
    def strip(header):
        for name in ("opening", "library", "dtype", "salt_hash"):
            del header["__metadata__"][name]

    old_engine_on(tmp_path).prefill(PROMPT, pin=True)
    old_engine_on(tmp_path).prefill(PROMPT[:20], pin=True, salt="a")
    engine_on(tmp_path).prefill(PROMPT[:9], pin=True)  # it still hits
    for path in entry_files(tmp_path):
        path.write_bytes(with_edited_header(path.read_bytes(), strip))
    Files(tmp_path).index.unlink()
    engine = engine_on(tmp_path)
    assert [[len(p.tokens) for p in found(engine, salt=s)] for s in (None, "a")] == [[40], [20]]


def test_a_pin_that_has_lost_a_block_is_not_taken_for_a_shorter_prompt(tmp_path):
    for idx in range(3):
        folder = tmp_path / str(idx)
        old_engine_on(folder).prefill(PROMPT, pin=True)
        entry_files(folder)[idx].unlink()
        Files(folder).index.unlink()
        assert found(engine_on(folder)) == []


@pytest.mark.parametrize("how", ["writing", "opening", "pruning"])
def test_what_another_version_stored_is_evicted_first_though_it_is_newer(how, tmp_path):
    with engine_on(tmp_path) as engine:
        engine.prefill(tokens(64, 1))
    ours = set(entry_files(tmp_path))
    with old_engine_on(tmp_path) as old:
        old.prefill(tokens(16, 3), pin=True)
        old.prefill(tokens(160, 2))
    theirs, held = set(entry_files(tmp_path)) - ours, folder_nbytes(tmp_path)
    if how == "pruning":
        upkeep.prune(DiskTier(tmp_path).folder, max_nbytes=held - 20_000)
    else:
        with engine_on(tmp_path, disk_limit=held + (50_000 if how == "writing" else -1)) as engine:
            engine.prefill(tokens(48, 4), store=how == "writing")
    left = set(entry_files(tmp_path))
    assert ours <= left
    assert 1 < len(theirs & left) < len(theirs)
    old = old_engine_on(tmp_path)  # the deepest went, so all that is left still serves it
    matched = [old.explain(p).reuse.matched_tokens for p in (tokens(16, 3), tokens(160, 2))]
    assert matched == [16, 16 * (len(theirs & left) - 1)]


def test_a_released_pin_is_evicted_first_too(tmp_path):
    old_engine_on(tmp_path).prefill(tokens(96), pin=True)
    theirs = set(entry_files(tmp_path))
    engine = engine_on(tmp_path, disk_limit=4 * folder_nbytes(tmp_path))
    for seed in range(1, 9):  # until the folder is full
        engine.prefill(tokens(96, seed))
    (pin,) = found(engine)
    engine.prefill(pin.tokens, pin=True)
    with old_engine_on(tmp_path) as old:
        old.fetch(tokens(96))  # so that its age is not why it goes
    assert pin.release()
    ours = set(entry_files(tmp_path)) - theirs
    engine.prefill(tokens(32, 99))
    engine.flush()
    assert ours <= set(entry_files(tmp_path))
    assert theirs - set(entry_files(tmp_path))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def cli(model, tmp_path, capsys):
    def run(*words, status=0, is_old=False):
        words = [words[0], "--model", model, "--cache-dir", tmp_path / "cache", *words[1:]]
        with before_the_upgrade() if is_old else contextlib.nullcontext():
            assert main([*map(str, words), "--dtype", "float32"]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in words else out + err

    return run


def test_pinned_prompts_hit_again_with_mlx_lms_reply(cli, model, tmp_path):
    cli("warm", "-p", "Hello", "--pin", is_old=True)
    cli("warm", "-p", "Secret", "--pin", "--salt", "a", is_old=True)
    old = pin_ids(tmp_path / "cache")
    length = cli("explain", "-p", "Hello", "--json")["prompt_tokens"]
    done = {"repinned": 1, "prompt_tokens": length, "unproven": []}
    assert cli("warm", "--repin", "--json") == done
    assert cli("warm", "--repin") == "Pinned 0 prompts again, 0 tokens.\n"
    assert cli("explain", "-p", "Secret", "--json")["matched_tokens"] < length
    assert "Pinned 1 prompt again" in cli("warm", "--repin", "--salt", "a")
    assert (len(pin_ids(tmp_path / "cache")), pin_ids(tmp_path / "cache") & old) == (2, set())
    reply = cli("generate", "-p", "Hello", "-m", 4, "--json")
    weights, words = mlx_lm.load(str(model))
    prompt = words.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True
    )
    stock = mlx_lm.generate(weights, words, prompt, max_tokens=4)
    assert (reply["cached_tokens"], reply["text"]) == (length - 1, stock)


def test_a_pin_that_cannot_be_proven_is_named_and_taken_only_by_its_id(cli, tmp_path):
    changed = save_model("llama", tmp_path / "other" / "tiny", rope_theta=123.0)
    cli("warm", "-p", "Hello", "--pin", "--model", changed, is_old=True)
    (old,) = pin_ids(tmp_path / "cache")
    assert f"Left alone: {old}." in cli("warm", "--repin")
    assert "under this --salt" in cli("warm", "--repin", "--id", old, "--salt", "a", status=2)
    assert pin_ids(tmp_path / "cache") == {old}
    assert cli("warm", "--repin", "--id", old[:6], "--json")["repinned"] == 1
    assert len(pin_ids(tmp_path / "cache") - {old}) == len(pin_ids(tmp_path / "cache")) == 1


def test_a_prompt_with_no_room_keeps_its_old_pin(cli, tmp_path):
    cli("warm", "-p", "Hello", "--pin", is_old=True)
    (old,), limit = pin_ids(tmp_path / "cache"), f"{folder_nbytes(tmp_path / 'cache')}B"
    assert f"keep their old pins: {old}" in cli("warm", "--repin", "--disk-limit", limit, status=2)
    assert pin_ids(tmp_path / "cache") == {old}


def test_flags_that_do_not_go_together_are_named(cli):
    assert "give none" in cli("warm", "--repin", "-p", "Hello", status=2)
    assert "for --repin" in cli("warm", "--id", "abcd", "-p", "Hello", status=2)


def test_serve_pins_again_by_itself(tmp_path):
    folder, cache = save_model("falcon_h1", tmp_path / "model"), tmp_path / "cache"
    with before_the_upgrade(), CacheEngine(*mlx_lm.load(folder), cache_dir=cache) as old:
        old.prefill(PROMPT, pin=True)
    old_pins = pin_ids(cache)
    with running(folder, cache_dir=cache) as server:
        until(lambda: not old_pins & pin_ids(cache))
        reply = server.call("POST", "/v1/completions", {"prompt": PROMPT, "max_tokens": 1})
    assert (reply["cache"]["cached_tokens"], len(pin_ids(cache))) == (39, 1)
