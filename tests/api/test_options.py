"""Every option of mlx-lm's, warm or cold, against mlx-lm itself."""

import itertools

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.sample_utils import make_logits_processors, make_sampler

import mlx_cache
from mlx_cache import CacheEngine, InputError
from mlx_cache.decode import ImportanceCompressor
from tests import zoo
from tests.support import (
    LAYOUTS,
    ask,
    assert_same,
    build,
    cold,
    run,
    shared,
    tokenizer,
    tokens,
    unseen,
)

PROMPT = tokens(70)


def test_a_seeded_sampler_draws_the_same_warm_or_cold():
    model = shared("qwen3_next")
    engine, options = CacheEngine(model), {"sampler": make_sampler(1.5, 0.9), "max_tokens": 12}
    mx.random.seed(3)
    expected = cold(model, PROMPT, **options)
    assert expected[0] != cold(model, PROMPT, max_tokens=12)[0]
    for cached in (0, 69):
        mx.random.seed(3)
        assert_same(run(engine.generate_step(PROMPT, **options)), expected)
        assert engine.last_reuse.cached_tokens == cached


def test_logits_processors_see_the_skipped_tokens():
    model, seen = shared("llama"), []
    processors = make_logits_processors(None, 3.0, 100)
    processors.append(lambda history, logits: seen.append(history.tolist()) or logits)
    engine = CacheEngine(model)
    for cached in (0, 69):
        seen.clear()
        assert ask(engine, model, PROMPT, logits_processors=processors)[1].cached_tokens == cached
        assert seen[0] == PROMPT
        assert seen[:5] == seen[5:]


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
@pytest.mark.slow
def test_progress_counts_the_whole_prompt(name):
    model, ours, theirs = shared(name), [], []
    engine = CacheEngine(model)
    cold(model, PROMPT, prefill_step_size=32, prompt_progress_callback=lambda *a: theirs.append(a))
    options = {"prefill_step_size": 32, "max_tokens": 4}
    options["prompt_progress_callback"] = lambda *a: ours.append(a)
    run(engine.generate_step(PROMPT, **options))
    assert ours == theirs
    ours.clear()
    run(engine.generate_step(PROMPT, **options))
    assert ours == [(0, 70), (69, 70), (70, 70)]


def test_max_kv_size_is_reused_where_a_cold_run_would_cut():
    model = shared("qwen2")
    engine, options = CacheEngine(model), {"max_kv_size": 24, "prefill_step_size": 16}
    ask(engine, model, PROMPT)
    assert ask(engine, model, PROMPT, **options)[1].cached_tokens == 0
    assert ask(engine, model, PROMPT, **options)[1].cached_tokens == 69
    assert ask(engine, model, PROMPT + tokens(9, 1), **options)[1].cached_tokens == 64
    assert ask(engine, model, PROMPT[:20], **options)[1].cached_tokens == 16
    ask(engine, model, PROMPT, max_kv_size=24)


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
@pytest.mark.parametrize(
    ("start", "step"),
    [(40, 16), (69, 16), zoo.full(0, 16), zoo.full(0, 2048), zoo.full(72, 16), zoo.full(500, 16)],
)
@pytest.mark.slow
def test_quantized_state_is_served_only_where_a_cold_run_has_it(name, start, step, tmp_path):
    model = shared(name)
    options = {
        "kv_bits": 4,
        "kv_group_size": 32,
        "quantized_kv_start": start,
        "prefill_step_size": step,
    }

    def ask_anew(prompt):
        with CacheEngine(model, cache_dir=tmp_path, block_size=8) as engine:
            return ask(engine, model, prompt, 2e-3, max_tokens=6, **options)

    reply, _ = ask_anew(PROMPT)
    assert ask_anew(PROMPT)[1].cached_tokens == 69
    assert ask_anew(PROMPT + reply + tokens(20, 1))[1].cached_tokens >= 69
    for length in (17, 30, 41, 49):
        ask_anew(PROMPT[:length])


@pytest.mark.parametrize("same_draft", [True, False], ids=["accepted", "rejected"])
@pytest.mark.parametrize("stop_after", [1, 2, 3, 4, None])
def test_a_draft_models_layers_are_cached_wherever_the_reader_stops(same_draft, stop_after):
    model, chat = shared("llama"), tokenizer()
    options = {"draft_model": build("llama" if same_draft else "qwen2"), "max_tokens": 9}
    engine = CacheEngine(model, chat)
    stream = engine.stream_generate(PROMPT, **options)
    reply = [response.token for response in itertools.islice(stream, stop_after)]
    stream.close()
    longer = PROMPT + reply + tokens(5, 1)
    ours = list(engine.stream_generate(longer, **options))
    theirs = list(mlx_lm.stream_generate(model, chat, longer, **options))
    assert_same(run(ours), run(theirs))
    assert sum(r.from_draft for r in ours) == engine.last_reuse.drafted_tokens
    assert engine.last_reuse.cached_tokens >= len(PROMPT + reply) - 1
    assert engine.fetch(longer).reuse.cached_tokens == 0


def test_embeddings_pass_through():
    model = shared("llama")
    engine = CacheEngine(model)
    embeddings = model.model.embed_tokens(mx.array(tokens(70, 1)))
    for prompt in (PROMPT, []):
        assert (
            "input_embeddings" in ask(engine, model, prompt, input_embeddings=embeddings)[1].reason
        )
    assert engine.stats()["memory_bytes"] == 0


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("length", [5, 18, 19, 70, *map(zoo.full, [17, 20, 21, 39])])
@pytest.mark.slow
def test_a_reply_is_reused_with_or_without_its_end_token(name, length):
    model, prompt = shared(name), PROMPT[:length]
    options = {
        "max_tokens": 8,
        "logits_processors": [
            lambda seen, logits: (
                logits + 99 * (mx.arange(256) == 2) * (1 if len(seen) == length + 2 else -1)
            )
        ],
    }
    engine = CacheEngine(model, tokenizer(eos=[2]))
    reply = [response.token for response in engine.stream_generate(prompt, **options)]
    assert reply[2:] == [2]
    for kept, more in itertools.product((2, 3), ([9], [9, 8, 7])):
        assert (
            ask(engine, model, prompt + reply[:kept] + more, store=False)[1].cached_tokens
            == length + kept
        )


@pytest.mark.parametrize("name", zoo.by_default(LAYOUTS, "llama", "falcon_h1"))
@pytest.mark.slow
def test_an_exception_inside_the_model_leaves_only_finished_steps(name, monkeypatch):
    model = shared(name)
    last, finished = model.layers[-1], [0]
    options = {"prefill_step_size": 32, "max_tokens": 4}
    options["prompt_progress_callback"] = lambda done, total: finished.append(done)
    for calls_allowed in range(8):  # the first is the probe's
        engine, calls, call = CacheEngine(model), itertools.count(), type(last).__call__

        def failing(self, *args, allowed=calls_allowed, calls=calls, call=call, **kwargs):
            if self is last and next(calls) == allowed:
                raise MemoryError
            return call(self, *args, **kwargs)

        with monkeypatch.context() as patch, pytest.raises(MemoryError):  # noqa: PT012
            patch.setattr(type(last), "__call__", unseen(failing))
            run(engine.generate_step(PROMPT, **options))
        reply, reuse = ask(engine, model, PROMPT)
        assert reuse.cached_tokens >= min(finished[-1], 69)
        ask(engine, model, PROMPT + reply + [4])


def test_responses_are_mlx_lms_own():
    model, chat = shared("llama"), tokenizer()
    fields = ("text", "token", "from_draft", "prompt_tokens", "generation_tokens", "finish_reason")
    expected = list(mlx_lm.stream_generate(model, chat, "Hello there", 5))
    for _ in range(2):
        ours = list(mlx_cache.stream_generate(model, chat, "Hello there", 5))
        assert all(isinstance(response, type(expected[0])) for response in ours)
        for field in fields:
            assert [getattr(r, field) for r in ours] == [getattr(r, field) for r in expected]
    assert ours[0].reuse.cached_tokens == 10


@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("qwen2", {"max_kv_size": 80})])
def test_compiled_decoding_starts_from_a_hit_and_commits_its_state(name, options):
    model = shared(name)
    engine = CacheEngine(model)
    ask(engine, model, PROMPT[:50], **options)
    reply, reuse = ask(engine, model, PROMPT, compiled=True, **options)
    assert reuse.cached_tokens >= 34
    assert "not compiled" not in reuse.reason
    assert ask(engine, model, PROMPT + reply + [5], **options)[1].cached_tokens == 74


def test_a_model_that_cannot_be_compiled_says_why():
    model = shared("llama4")
    with pytest.warns(UserWarning, match="without compilation"):
        assert "not compiled" in ask(CacheEngine(model), model, PROMPT, compiled=True)[1].reason


def test_compression_starts_from_a_hit_and_stores_nothing():
    model = shared("llama")
    engine = CacheEngine(model)
    engine.prefill(PROMPT[:30])
    held = engine.stats()["memory_bytes"]
    roomy = run(
        engine.generate_step(PROMPT, max_tokens=4, compressor=ImportanceCompressor(budget=128))
    )
    assert_same(roomy, cold(model, PROMPT))
    long = PROMPT + tokens(300, 1)
    tight = run(
        engine.generate_step(
            long, max_tokens=4, prefill_step_size=32, compressor=ImportanceCompressor(budget=64)
        )
    )
    assert abs(tight[1] - cold(model, long)[1]).max() > 1e-2
    assert engine.last_reuse.cached_tokens == 30
    assert engine.stats()["memory_bytes"] == held


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"compiled": True, "kv_bits": 8}, "compiled cannot be combined with kv_bits"),
        ({"compressor": ImportanceCompressor(budget=64), "max_kv_size": 9}, "with max_kv_size"),
        ({"prefill_step_size": 0}, "prefill_step_size must be a positive"),
        ({"max_kv_size": -1}, "max_kv_size must be a positive"),
        ({"compiled": True, "max_kv_size": 4}, "more than the 4 tokens"),
        ({"store": "no"}, "store must be True or False"),
        ({"salt": 5}, "a salt is text or bytes"),
        ({"max_tokens": 0}, "max_tokens cannot be 0"),
    ],
)
def test_bad_options_are_named_before_any_work(options, cause):
    with pytest.raises(InputError, match=cause):
        CacheEngine(shared("llama"), tokenizer()).stream_generate(PROMPT, **options)


def test_an_unknown_option_is_a_type_error_as_in_mlx_lm():
    with pytest.raises(TypeError, match="temperature"):
        CacheEngine(shared("llama")).generate_step(PROMPT, temperature=1)
