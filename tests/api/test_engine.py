import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache, make_prompt_cache

import mlx_cache
from mlx_cache import CacheEngine, CacheError, InputError, Reuse
from mlx_cache.api import dropin
from mlx_cache.store.behaviour import PROBE_TOKENS
from tests import zoo
from tests.support import (
    LAYOUTS,
    ask,
    assert_same,
    build,
    cold,
    entry_files,
    prefilled,
    python,
    run,
    shared,
    tokenizer,
    tokens,
    unseen,
)

PROMPT = tokens(50)


def address(array):
    return np.asarray(array).ctypes.data


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_hit_really_skips_the_model(name, monkeypatch):
    model, fed = shared(name), []
    engine = CacheEngine(model)
    engine.prefill(PROMPT)
    call = type(model).__call__
    monkeypatch.setattr(
        type(model), "__call__", unseen(lambda m, x, **k: fed.append(x.shape[1]) or call(m, x, **k))
    )
    run(engine.generate_step([*PROMPT, 5, 6], max_tokens=1))
    assert fed == [len(PROBE_TOKENS), 1, 1, 1]


@pytest.mark.parametrize("name", LAYOUTS)
def test_committed_and_fetched_caches_are_the_callers_to_change(name):
    model = shared(name)
    engine, cache = CacheEngine(model, block_size=16), prefilled(model, PROMPT)
    engine.commit(PROMPT, cache)
    for _ in range(3):
        for layer in cache:
            if layer.is_trimmable():
                layer.trim(5 if name != "llama4" else 0)
        mx.eval(model(mx.array([[7]]), cache=cache))
        hit = engine.fetch([*PROMPT, 9])
        assert hit.reuse == Reuse(51, 50, 50, "memory", None)
        assert [type(layer) for layer in hit.cache] == [type(layer) for layer in cache]
        cache = hit.cache
        assert_same(cold(model, [9], prompt_cache=cache), cold(model, [*PROMPT, 9]))


def test_the_next_turn_takes_over_the_resident_without_a_copy():
    model = shared("llama")
    engine, cache = CacheEngine(model), prefilled(model, PROMPT)
    engine.commit(PROMPT, cache)
    buffer = address(cache[0].keys)
    del cache
    cache = engine.fetch([*PROMPT, 9]).cache
    mx.eval(model(mx.array([[9]]), cache=cache))
    assert address(cache[0].keys) == buffer
    assert engine.stats()["residents"] == 0


@pytest.mark.parametrize("name", zoo.by_default(LAYOUTS, "llama", "falcon_h1"))
@pytest.mark.slow
def test_the_memory_limit_holds_by_the_allocators_own_counts_and_only_residents_are_mlxs(
    name, tmp_path
):
    model, limit = shared(name), 400_000
    cold(model, PROMPT)
    engine = CacheEngine(model, memory_limit=limit, block_size=16, cache_dir=tmp_path)
    gc.collect()
    before, most = mx.get_active_memory(), 0
    tracemalloc.start()
    for seed in range(8):
        run(engine.generate_step(tokens(150, seed), max_tokens=2))
        mx.synchronize(mlx_lm.generate.__globals__["generation_stream"])
        traces = tracemalloc.take_snapshot().traces
        on_host = sum(t.size for t in traces if t.domain == np.lib.tracemalloc_domain)
        on_device = mx.get_active_memory() - before
        assert on_device <= engine.stats()["resident_bytes"]
        assert engine.stats()["memory_bytes"] <= limit
        most = max(most, on_host + on_device)
    tracemalloc.stop()
    assert limit / 2 < most <= limit


def test_reasons_say_why():
    model = shared("qwen3_next")
    engine = CacheEngine(model, memory_limit=300_000, block_size=16)
    reply, _ = ask(engine, model, PROMPT)
    reasons = [
        engine.explain(p).reuse.reason
        for p in (PROMPT, PROMPT + reply + [5, 6], [*PROMPT[:40], 1, 1])
    ]
    assert reasons == [
        None,
        "nothing stored beyond token 54",
        "parted at token 40 from the nearest stored prompt; "
        "no checkpoint near token 40, so resumed at 34",
    ]
    found = engine.explain([*PROMPT[:15], 1, 1])
    assert (found.shared, found.prompt_after, found.stored_after) == (
        PROMPT[:15],
        [1, 1],
        PROMPT[15:39],
    )
    for seed in range(1, 9):
        engine.prefill(tokens(100, seed))
    assert engine.fetch(PROMPT).reuse.reason.startswith("evicted")


def test_stats_count_what_was_really_skipped():
    model = shared("qwen3_next")
    engine = CacheEngine(model)
    for prompt in (PROMPT, PROMPT, [*PROMPT[:40], 1, 1]):
        ask(engine, model, prompt)
    stats = engine.stats()
    counts = [
        stats[name] for name in ("requests", "hits", "misses", "matched_tokens", "cached_tokens")
    ]
    assert counts == [3, 2, 1, 50 + 40, 49 + 34]


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
@pytest.mark.slow
def test_a_pin_outlasts_any_pressure_until_it_is_released(name):
    engine = CacheEngine(shared(name), memory_limit=250_000, block_size=16)
    engine.prefill(PROMPT, pin=True)

    def cached_after_pressure():
        for seed in range(1, 9):
            engine.prefill(tokens(120, seed))
        return engine.explain(PROMPT).reuse.cached_tokens

    assert cached_after_pressure() == 49
    assert engine.explain([*PROMPT[:45], 1, 1]).reuse.cached_tokens >= 50 - 16
    with pytest.raises(CacheError, match="do not fit"):
        engine.prefill(tokens(2000, 77), pin=True)
    engine.unpin(PROMPT)
    assert cached_after_pressure() == 0


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_unpin_releases_its_own_prompt_and_no_other(name, on_disk, tmp_path):
    place = {"cache_dir": tmp_path, "memory_limit": 0} if on_disk else {}
    engine = CacheEngine(shared(name), block_size=16, **place)
    prompts = [PROMPT, [*PROMPT, 9, 9], PROMPT + tokens(40, 1)]

    def left_by_eviction():
        engine._manager.store.shrink(0)
        engine.flush()
        CacheEngine(shared(name), cache_dir=tmp_path, disk_limit=0).close()
        assert engine.check() == []
        return [engine.explain(p).reuse.cached_tokens == len(p) - 1 for p in prompts]

    for prompt in prompts:
        engine.prefill(prompt, pin=True)
    for other in ([*PROMPT, 1, 1], [*PROMPT, 2, 2]):
        engine.prefill(other)
        assert not engine.unpin(other)
    assert engine.unpin(PROMPT)
    assert left_by_eviction()[1:] == [True, True]
    engine.prefill(PROMPT, pin=True)
    assert engine.unpin(prompts[2])
    assert left_by_eviction() == [True, True, False]
    assert [engine.unpin(prompt) for prompt in prompts] == [True, True, False]
    assert left_by_eviction() == [False] * 3
    assert list(tmp_path.rglob("*.pin")) == []


@pytest.mark.parametrize(
    ("slip", "cause"),
    [
        (lambda e: e.prefill(PROMPT, pin=True, store=False), "store=False"),
        (lambda e: e.prefill(PROMPT, prompt_cache=[]), "prompt_cache is only for generating"),
        (lambda e: e.export_prompt_cache("file", PROMPT, metadata={"a": 1}), "must be text"),
        (lambda e: CacheEngine(e._model, "folder"), "must be a tokenizer"),
        (lambda e: CacheEngine(e._model, disk_limit="1GB"), "needs a cache_dir"),
        (lambda e: CacheEngine(e._model, cache_dir="c", disk_limit="50"), "Give it a unit"),
    ],
)
def test_an_argument_that_would_do_nothing_or_harm_is_named(slip, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=cause):
        slip(CacheEngine(shared("llama")))
    assert list(tmp_path.iterdir()) == []


def test_store_false_reads_and_leaves_nothing(tmp_path):
    model = shared("qwen3_next")
    engine = CacheEngine(model, cache_dir=tmp_path)
    engine.prefill(PROMPT)
    engine.flush()
    held = engine.stats()["memory_bytes"], entry_files(tmp_path)
    assert ask(engine, model, PROMPT + tokens(30, 1), store=False)[1].cached_tokens == 50
    engine.flush()
    assert (engine.stats()["memory_bytes"], entry_files(tmp_path)) == held


@pytest.mark.parametrize("name", ["llama", zoo.full("qwen3_next")])
@pytest.mark.slow
def test_threads_share_an_engine(name, tmp_path):
    model = shared(name)
    engine = CacheEngine(model, cache_dir=tmp_path, memory_limit=400_000, block_size=8)

    def converse(seed):
        prompt = PROMPT + tokens(5, seed)
        for turn in range(4):
            reply, reuse = ask(engine, model, prompt)
            assert reuse.prompt_tokens == len(prompt)
            prompt = prompt + reply + tokens(3 + seed, turn)
        return reuse.cached_tokens

    with ThreadPoolExecutor(4) as pool:
        assert min(pool.map(converse, range(8))) > 60
    assert engine.check() == []


def test_requests_interleave_and_leave_the_callers_stream_alone():
    model, stream = shared("gemma3_text"), mx.default_stream(mx.default_device())
    engine = CacheEngine(model)
    engine.prefill(PROMPT)
    prompts = [[*PROMPT, token] for token in (5, 6)]
    steps = [engine.generate_step(prompt, max_tokens=4) for prompt in prompts]
    firsts = [next(each) for each in steps]
    assert mx.default_stream(mx.default_device()) == stream
    for prompt, first, rest in zip(prompts, firsts, steps, strict=True):
        assert_same(run([first, *rest]), cold(model, prompt))
    assert mx.default_stream(mx.default_device()) == stream


@pytest.mark.parametrize(
    "prompt", [np.array(PROMPT), mx.array(PROMPT), mx.array([PROMPT]), tuple(PROMPT)]
)
def test_a_prompt_may_be_any_sequence(prompt):
    engine = CacheEngine(shared("llama"))
    engine.prefill(PROMPT)
    assert engine.fetch(prompt).reuse.cached_tokens == 49


def batch_of_two(model):
    cache = make_prompt_cache(model)
    model(mx.array([PROMPT, PROMPT]), cache=cache)
    return cache


@pytest.mark.parametrize(
    ("name", "cache", "cause"),
    [
        ("llama", lambda m: prefilled(m, PROMPT[:40]), "holds 40 tokens, not 50"),
        ("llama", make_prompt_cache, "it is empty"),
        ("llama", lambda m: prefilled(m, PROMPT)[:1], "1 layers, and the model 2"),
        ("llama", lambda m: [prefilled(m, PROMPT)[0], KVCache()], "1 layers with state"),
        ("llama", lambda m: prefilled(shared("mamba2"), PROMPT), "layer 0 is a ArraysCache"),
        (
            "llama",
            lambda m: prefilled(build("llama", head_dim=16), PROMPT),
            "shape of layer 0.keys",
        ),
        ("llama", lambda m: None, "must be a list"),
        ("llama", batch_of_two, "batch of 2"),
        ("mamba2", batch_of_two, "batch of 2"),
        (
            "mamba2",
            lambda m: prefilled(build("mamba2", conv_kernel=3), PROMPT),
            "shape of layer 0.0",
        ),
    ],
)
def test_a_cache_that_does_not_fit_is_named_and_nothing_is_stored(name, cache, cause, tmp_path):
    engine = CacheEngine(shared(name), cache_dir=tmp_path)
    with pytest.raises(InputError, match=cause):
        engine.commit(PROMPT, cache(shared(name)))
    assert engine.stats()["memory_bytes"] == engine.stats()["disk_files"] == 0


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        (mx.array([]), "empty"),
        ([1.5], "integers"),
        (None, "integers"),
        (b"hi", "bytes"),
        ([1 << 70], "64-bit"),
        (mx.zeros((2, 3), mx.int32), "batch of 2"),
        (range(1 << 30), "more than"),
    ],
)
def test_a_bad_prompt_is_named(prompt, cause):
    with pytest.raises(InputError, match=cause):
        CacheEngine(shared("llama"), tokenizer()).generate(prompt)


def test_other_mistakes_are_named():
    model = shared("llama")
    for arguments, cause in [
        ({"memory_limit": "lots"}, "memory_limit is no size"),
        ({"block_size": 0}, "block_size"),
        ({"model_id": ""}, "model_id"),
    ]:
        with pytest.raises(InputError, match=cause):
            CacheEngine(model, **arguments)
    with pytest.raises(InputError, match="needs a tokenizer"):
        CacheEngine(model).prefill("text")
    with pytest.raises(InputError, match="this very model"):
        mlx_cache.generate(shared("qwen2"), tokenizer(), "text", engine=CacheEngine(model))
    with CacheEngine(model) as engine:
        engine.prefill(PROMPT)
    with pytest.raises(CacheError, match="closed"):
        engine.prefill(PROMPT)


def test_the_default_engine_is_a_models_own_and_dies_with_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLX_CACHE_DIR", str(tmp_path))
    model, chat = build("llama"), tokenizer()
    expected = mlx_lm.generate(model, chat, "Hello there", max_tokens=5)
    for _ in range(2):
        assert (
            mlx_cache.generate(model, chat, "Hello there", verbose=True, max_tokens=5) == expected
        )
    assert "10 cached" in capsys.readouterr().out
    core = weakref.ref(dropin._managers[id(model)])
    core().store.flush()
    del model
    gc.collect()
    assert core() is None
    assert next(mlx_cache.stream_generate(build("llama"), chat, "Hello there")).reuse.tier == "disk"


def test_importing_loads_no_array_library_and_an_unsupported_mlx_lm_is_named():
    code = """
import sys, importlib.metadata, mlx_cache
assert not {"mlx", "torch"} & set(sys.modules)
importlib.metadata.version = lambda name: "0.28.1"
mlx_cache.CacheEngine
"""
    assert "mlx-lm 0.32, but 0.28.1 is installed" in python(code, check=False).stderr


def test_the_collector_never_commits_but_dropping_a_generator_does():
    engine = CacheEngine(shared("llama"))
    for in_a_cycle, stored in [(True, 0), (False, 51)]:
        holder = [engine.generate_step(PROMPT)]
        token, _ = next(holder[0])
        holder += [holder] if in_a_cycle else []
        del holder
        gc.collect()
        assert engine.explain([*PROMPT, token, 1]).reuse.matched_tokens == stored


def test_an_engine_made_on_one_thread_generates_on_another():
    model = build("plamo3")
    engine = CacheEngine(model)
    with ThreadPoolExecutor(1) as pool:
        assert [
            pool.submit(ask, engine, model, PROMPT[:9]).result()[1].cached_tokens for _ in range(2)
        ] == [0, 8]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("opening", "own"), [(20, 200), (300, 200), (40, 60), (140, 80), (400, 80)]
)
def test_an_evicted_prompt_says_so_though_another_that_begins_alike_is_left(
    on_disk, opening, own, tmp_path
):
    first, second, new = ([*tokens(opening), *tokens(own, seed=seed)] for seed in (1, 2, 3))
    place = {"cache_dir": tmp_path, "memory_limit": 0} if on_disk else {}
    room_for_one = 512 * (opening + own + own // 2) + 80_000 * on_disk
    limit = {"disk_limit" if on_disk else "memory_limit": room_for_one}
    engine = CacheEngine(shared("llama"), **place, **limit)
    for prompt in (first, second):
        engine.prefill(prompt)
        engine.flush()
    assert engine.explain(second).reuse.reason is None
    assert engine.explain([*first, 5, 6]).reuse.reason.startswith("evicted")
    assert engine.explain(new).reuse.reason.startswith(f"parted at token {opening}")
