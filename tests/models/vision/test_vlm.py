"""``mlx_cache.vlm``: its results, its options, what it bypasses, and its engines."""

import functools
import gc
import inspect
import json
import os
import re
import runpy
import sys
import weakref
from dataclasses import asdict

import mlx.core as mx
import mlx_vlm
import numpy as np
import pytest
from mlx_vlm.apc import APCManager
from mlx_vlm.models.cache import make_prompt_cache
from PIL import Image

import mlx_cache
from mlx_cache import CacheEngine, InputError, UnsupportedError, vlm
from mlx_cache.cli import main
from tests import support, zoo
from tests.models.vision import tiny
from tests.models.vision.serving import TEMPLATE
from tests.models.vision.tiny import outcome, picture

pytestmark = pytest.mark.slow

A, B = picture(1), picture(2)
PROMPT = "Look at @ and say."
PICTURE_START, PICTURE_END = 9, 15  # for the subject below
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture
def subject():
    return tiny.shared("qwen3_vl")


@pytest.fixture
def engine(subject):
    return CacheEngine(subject.model, subject.processor, block_size=8)


def untimed(result):
    varying = ("logprobs", "prompt_tps", "generation_tps", "peak_memory", "cached_tokens")
    return {name: value for name, value in asdict(result).items() if name not in varying}


@pytest.mark.parametrize("name", ["generate", "stream_generate"])
def test_the_signatures_are_mlx_vlms(name):
    ours, theirs = (inspect.signature(getattr(owner, name)).parameters for owner in (vlm, mlx_vlm))
    assert [(p.name, p.kind, p.default) for p in ours.values() if p.name != "engine"] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize("max_tokens", [0, 1, 4])
def test_generate_gives_mlx_vlms_result(subject, engine, max_tokens):
    theirs = subject.stream(mlx_vlm.generate, PROMPT, [A], max_tokens=max_tokens)
    for cached in (0, theirs.prompt_tokens - 1):
        ours = subject.stream(vlm.generate, PROMPT, [A], max_tokens=max_tokens, engine=engine)
        assert isinstance(ours, mlx_vlm.GenerationResult)
        assert untimed(ours) == untimed(theirs)
        assert ours.cached_tokens == ours.reuse.cached_tokens == cached
        assert ours.reuse == engine.last_reuse


def test_verbose_prints_what_mlx_vlm_prints(subject, engine, capsys):
    subject.stream(mlx_vlm.generate, PROMPT, [A], verbose=True)
    theirs = capsys.readouterr().out
    subject.stream(vlm.generate, PROMPT, [A], verbose=True, engine=engine)
    assert re.sub(r"\d+\.\d+", "", capsys.readouterr().out) == re.sub(r"\d+\.\d+", "", theirs)


@pytest.mark.parametrize("ends_at", [0, 2])
def test_a_reply_that_stops_is_stored_with_its_end_token(ends_at):
    subject = tiny.build("qwen3_5")
    engine = CacheEngine(subject.model, subject.processor)
    reply = subject.ask(engine, PROMPT, [A], store=False).token_ids
    subject.processor.tokenizer.stopping_criteria.add_eos_token_ids(reply[ends_at])
    last = subject.ask(engine, PROMPT, [A])
    assert last.finish_reason == "stop"
    text = subject.processor.tokenizer.decode(last.token_ids)
    assert subject.ask(engine, f"{PROMPT}{text}?", [A]).cached_tokens == last.total_tokens


def test_a_reader_that_stops_leaves_the_prompt_stored(subject, engine):
    results = subject.stream(vlm.stream_generate, PROMPT, [A], engine=engine)
    first = next(results)
    results.close()
    assert subject.ask(engine, PROMPT, [A]).cached_tokens == first.prompt_tokens - 1


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 3.0, "presence_penalty": 1.0},
        {"logits_processors": [lambda tokens, logits: logits * (1 + tokens.size / 10)]},
        {"temperature": 1.0, "top_p": 0.9, "seed": 7},
        {"thinking_budget": 1, "thinking_start_token": "L", "thinking_end_token": "Z"},
        {"resize_shape": (16, 16), "max_kv_size": None, "draft_kind": "mtp"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_hit_changes_no_option(subject, engine, options):
    subject.ask(engine, PROMPT, [A], max_tokens=8, **options)
    last = subject.ask(engine, PROMPT, [A], max_tokens=8, **options)
    assert last.cached_tokens == last.prompt_tokens - 1


def test_our_options(subject, engine):
    assert subject.ask(engine, PROMPT, [A], store=False).cached_tokens == 0
    assert subject.ask(engine, PROMPT, [A], salt="a").cached_tokens == 0
    assert subject.ask(engine, PROMPT, [A], salt="b").cached_tokens == 0
    with pytest.warns(UserWarning, match="without compilation"):
        reuse = subject.ask(engine, PROMPT, [A], salt="a", compiled=True).reuse
    assert reuse.cached_tokens > 0
    assert "not compiled" in reuse.reason
    with pytest.raises(UnsupportedError, match="compressor"):
        subject.ask(engine, PROMPT, [A], compressor=object())
    with pytest.raises(InputError, match="prefill_step_size"):
        subject.ask(engine, PROMPT, [A], prefill_step_size=-1)
    with pytest.raises(InputError, match="has the id -5"):
        subject.ask(engine, "", input_ids=mx.array([[4, -5, 6]]))


def test_a_picture_is_known_by_its_pixels_and_their_preprocessing(subject, engine, tmp_path):
    here, there = str(tmp_path / "here.png"), str(tmp_path / "there.bmp")
    A.save(here)
    A.save(there)
    subject.ask(engine, PROMPT, here)
    assert subject.ask(engine, PROMPT, there).cached_tokens > PICTURE_END
    assert subject.ask(engine, PROMPT, there, max_pixels=256).cached_tokens == PICTURE_START
    B.save(here)
    assert subject.ask(engine, PROMPT, here).cached_tokens == PICTURE_START


def test_the_identity_covers_the_tower_and_not_the_path_or_the_last_prompt(tmp_path):
    def cached(subject):
        with CacheEngine(subject.model, subject.processor, cache_dir=tmp_path) as engine:
            return subject.ask(engine, PROMPT, [A]).cached_tokens

    subject = tiny.build("qwen3_vl")
    assert cached(subject) == 0
    subject.model.model_path = "elsewhere"
    subject.stream(mlx_vlm.generate, "@ and @?", [B, B])
    assert cached(subject) > PICTURE_END
    embed = subject.model.vision_tower.patch_embed.proj
    embed.weight = embed.weight * 2
    assert cached(subject) == 0


def test_the_kernels_that_a_rope_collects_on_metal_are_no_change_of_the_model():
    subject = tiny.build("qwen3_vl")
    rope = subject.model.language_model.layers[0].self_attn.rotary_emb
    assert hasattr(rope, "_compiled_apply")
    subject.ask(None, PROMPT, [A])
    rope._compiled_apply = {2: None, 3: None}
    assert subject.ask(None, PROMPT, [A]).cached_tokens > PICTURE_END


def test_nothing_is_stored_if_the_model_changes_during_the_reply():
    subject = tiny.build("qwen3_vl")
    engine, head = CacheEngine(subject.model, subject.processor), subject.model.language_model
    results = subject.stream(vlm.stream_generate, PROMPT, [A], engine=engine)
    next(results)
    head.model.norm.weight = head.model.norm.weight * 2
    with pytest.warns(UserWarning, match="the model changes"):
        list(results)
    assert engine.stats()["memory_blocks"] == 0


def test_pictures_go_to_the_remote(subject, redis_server):
    for tier in (None, "remote"):
        with CacheEngine(subject.model, subject.processor, remote=redis_server.url) as engine:
            assert subject.ask(engine, PROMPT, [A]).reuse.tier == tier


@pytest.mark.full
def test_a_new_process_hits(tmp_path):
    code = """if True:
        import sys
        from mlx_cache import vlm
        from tests.models.vision import tiny
        subject = tiny.build("qwen3_5")
        print(subject.stream(vlm.generate, sys.argv[1], [tiny.picture(1)]).cached_tokens)"""
    subject = tiny.shared("qwen3_5")
    with CacheEngine(subject.model, subject.processor, cache_dir=tmp_path) as engine:
        subject.ask(engine, PROMPT, [A])
    environment = os.environ | {"MLX_CACHE_DIR": str(tmp_path)}
    assert int(support.python(code, "Look at @ now.", env=environment).stdout) == PICTURE_END


def test_a_default_engine_dies_with_its_model():
    subject = tiny.build("qwen3_vl")
    assert [subject.ask(None, PROMPT, [A]).cached_tokens > 0 for _ in range(2)] == [False, True]
    weight = weakref.ref(subject.model.language_model.model.norm.weight)
    del subject
    gc.collect()
    assert weight() is None


def test_an_engine_warms_explains_and_pins_a_picture(subject, engine):
    start = "Look at " + subject.mark
    assert engine.prefill(start, pin=True, image=[A]).prompt_tokens == PICTURE_END + 1
    assert engine.explain(start + "?", image=[B]).reuse.cached_tokens == PICTURE_START
    assert subject.ask(engine, PROMPT, [A]).cached_tokens == PICTURE_END + 1
    assert not engine.unpin(start, image=[B])
    assert engine.unpin(start, image=[A])
    assert engine.explain(subject.processor.tokenizer.encode("Look up")).reuse.cached_tokens == 5
    with pytest.raises(UnsupportedError, match="max_kv_size"):
        engine.prefill(start, image=[A], max_kv_size=8)


def test_mlx_vlms_own_names_may_be_replaced_by_ours(subject, engine, monkeypatch):
    for module in ("mlx_vlm", "mlx_vlm.generate", "mlx_vlm.generate.dispatch"):
        for name in ("generate", "stream_generate"):
            monkeypatch.setattr(sys.modules[module], name, getattr(vlm, name))
    for module in ("mlx_vlm.generate", "mlx_vlm.generate.ar", "mlx_vlm.generate.dispatch"):
        monkeypatch.setattr(sys.modules[module], "generate_step", vlm.generate_step)
    subject.stream(mlx_vlm.generate, PROMPT, [A], engine=engine)
    subject.stream(mlx_vlm.generate, PROMPT, [A], engine=engine, max_kv_size=99)
    assert engine.stats()["requests"] == 2


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_mlx_vlms_functions_are_found_behind_wrappers_that_came_first(monkeypatch):
    stock = {name: getattr(sys.modules["mlx_vlm.generate"], name) for name in vlm.__all__}
    for name, function in stock.items():
        wrapper = functools.wraps(function)(lambda: None)
        owner = "mlx_vlm.generate.ar" if name == "generate_step" else "mlx_vlm.generate.dispatch"
        monkeypatch.setattr(sys.modules[owner], name, wrapper)
    bound = runpy.run_module("mlx_cache.models.vision.compat")
    assert all(bound[name] is function for name, function in stock.items())


MASKED = {"input_ids": mx.array([[5, 6, 7]]), "mask": mx.array([[0, 1, 1]])}


@pytest.mark.parametrize(
    ("name", "text", "images", "options", "reason"),
    [
        ("paligemma", "@?", [A], {}, "paligemma.Model is not among"),
        ("qwen3_vl", "@?", [A], {"max_kv_size": 6}, "max_kv_size"),
        ("qwen3_vl", "@?", [A], {"rope_deltas": mx.array([[3]])}, "rope_deltas"),
        ("qwen3_vl", "@?", [A], {"kv_bits": 3.5}, "uniform"),
        ("qwen3_vl", "@?", [A], {"kv_bits": 8, "prefill_step_size": None}, "one pass"),
        ("qwen3_vl", "@?", [A], {"apc_manager": APCManager(8)}, "cache of their own"),
        ("qwen3_vl", "", None, MASKED, "masked"),
        ("qwen3_vl", "<image>?", [A], {}, "positions"),
        ("qwen3_vl", "<video>?", None, {}, "video"),
        zoo.full(
            "qwen3_vl", "<video>?", None, {"video": [np.zeros((2, 3, 16, 16), "u1")]}, "video"
        ),
        ("gemma3", "<image><image>?", None, {}, "2 image tokens"),
        ("gemma3", "<unk>@?", [A], {}, "padding token"),
        ("gemma3", "Hello?", None, {"kv_bits": 8}, "sliding windows"),
        ("gemma4", "<audio>?", None, {}, "audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore:mlx-cache")
def test_what_is_not_known_to_be_exact_is_bypassed(name, text, images, options, reason):
    subject = tiny.shared(name)
    engine = CacheEngine(subject.model, subject.processor)
    last = subject.ask(engine, text, images, **options)
    assert re.match(f"bypassed: .*{reason}", last.reuse.reason)
    assert last.reuse.prompt_tokens == last.prompt_tokens
    assert (engine.stats()["misses"], engine.stats()["memory_blocks"]) == (1, 0)


def test_a_callers_own_cache_is_filled(subject, engine):
    cache = make_prompt_cache(subject.model.language_model)
    result = subject.stream(vlm.generate, PROMPT, [A], engine=engine, prompt_cache=cache)
    assert cache[0].offset == result.total_tokens


def test_a_tower_that_would_promote_the_text_is_bypassed():
    subject = tiny.build("qwen2_vl")
    subject.model.language_model.set_dtype(mx.float16)
    assert "dtype" in subject.ask(None, PROMPT, [A]).reuse.reason


def test_a_rope_that_depends_on_the_length_of_a_pass_is_bypassed():
    scaling = {"type": "longrope", "original_max_position_embeddings": 8}
    scaling |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    with pytest.warns(UserWarning, match="LongRoPE"):
        reuse = tiny.build("gemma3", rope_scaling=scaling).ask(None, PROMPT, [A]).reuse
    assert "LongRoPE" in reuse.reason


def test_each_library_is_pointed_to_its_own_functions(subject, engine):
    model, processor = subject.model, subject.processor
    subject.ask(None, PROMPT, [A])
    for call in (
        lambda: mlx_cache.generate(model, processor, "Hi"),
        lambda: mlx_cache.stream_generate(model, processor, "Hi", engine=engine),
        lambda: mlx_cache.batch_generate(model, processor, [[5, 6]]),
        lambda: mlx_cache.generate(model.language_model, processor, "Hi"),
        lambda: mlx_cache.generate_step([5, 6], model),
        lambda: engine.generate("Hi"),
        lambda: engine.generate_step([5, 6]),
        lambda: engine.batch_generate([[5, 6]]),
        lambda: engine.fetch([5, 6]),
    ):
        with pytest.raises(InputError, match=r"mlx_cache\.vlm"):
            call()
    for function in (vlm.generate, vlm.stream_generate):
        with pytest.raises(InputError, match=r"use mlx_cache\.generate"):
            function(support.shared("llama"), support.tokenizer(), "Hi")
    with pytest.raises(InputError, match="this very model"):
        tiny.shared("llava").ask(engine, "Hi")


def test_without_mlx_vlm_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    for name in [name for name in sys.modules if re.match(r"mlx_cache\..*vlm", name)]:
        package, _, module = name.rpartition(".")
        monkeypatch.delattr(sys.modules[package], module)
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(UnsupportedError, match=r"\[vlm\]"):
        import mlx_cache.vlm  # noqa: F401


@pytest.mark.full
def test_the_benchmark_asks_over_http(tmp_path):
    folder = tiny.save("idefics3", tmp_path / "model", TEMPLATE)
    tiny.shared("idefics3").processor.image_processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text('{"image_seq_len": 4}')
    path = tmp_path / "figures.json"
    argv = ["bench", "vlm", "--model", str(folder), "--repeats", "1", "--json", str(path)]
    assert main(argv) == 0
    rows = {row["cache"]: row for row in json.loads(path.read_text())["tables"][0]["rows"]}
    served = rows["mlx-cache serve, over HTTP"]
    assert served["skipped"] == rows["mlx-cache, memory"]["skipped"] > 0
    assert all(row["same text"] for row in rows.values())


@pytest.mark.full
def test_the_manuals_example_on_the_real_model(tmp_path, monkeypatch):
    model, processor = mlx_vlm.load(SMOLVLM)
    model.set_dtype(mx.float32)
    processor.image_processor.do_image_splitting = False
    monkeypatch.setattr(mlx_vlm, "load", {SMOLVLM: (model, processor)}.get)
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (64, 48), "red").save("photo.png")
    scope, page = {}, (support.ROOT / "docs/vision.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, scope)
    scope["engine"].close()

    asked = model, processor, scope["prompt"], ["photo.png"]
    with CacheEngine(model, processor, cache_dir="cache") as engine:
        ours = list(vlm.stream_generate(*asked, max_tokens=3, engine=engine))
    assert ours[0].reuse.tier == "disk"
    assert scope["result"].reuse.cached_tokens > 64
    assert "red" in scope["result"].text.lower()
    theirs = list(mlx_vlm.stream_generate(*asked, max_tokens=3))
    support.assert_same(outcome(ours), outcome(theirs), 2e-3)


def test_install_caches_mlx_vlms_own_functions_and_comes_off_again(subject):
    stock, expected = mlx_vlm.generate, subject.stream(mlx_vlm.generate, PROMPT, [A])
    with mlx_cache.install() as cache:
        first = subject.stream(mlx_vlm.generate, PROMPT, [A])
        *_, again = subject.stream(mlx_vlm.stream_generate, PROMPT, [A])
        assert first.token_ids == again.token_ids == expected.token_ids
        assert again.cached_tokens == expected.prompt_tokens - 1
        assert cache.stats()["requests"] == 2
    assert mlx_vlm.generate is stock


@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
def test_a_callers_new_prompt_cache_hits_and_is_left_as_by_mlx_vlm(name):
    subject = tiny.shared(name)
    engine, found = CacheEngine(subject.model, subject.processor), []
    for generate in (mlx_vlm.generate, *[functools.partial(vlm.generate, engine=engine)] * 2):
        cache = make_prompt_cache(subject.model.language_model)
        result = subject.stream(generate, PROMPT, [A], prompt_cache=cache)
        logits = subject.model.language_model(mx.array([[7]]), cache=cache).logits
        found.append((result.token_ids, np.array(logits)))
    assert result.cached_tokens == result.prompt_tokens - 1
    for tokens, logits in found[1:]:
        assert tokens == found[0][0]
        np.testing.assert_allclose(logits, found[0][1], atol=2e-4)
