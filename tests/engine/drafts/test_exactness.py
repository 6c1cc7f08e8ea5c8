"""Replies with drafts, each held to stock mlx-lm's without them."""

import contextlib
import itertools
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from mlx_cache import CacheEngine
from mlx_cache.engine import policy
from mlx_cache.engine.drafts.draft_model import ModelDrafter
from mlx_cache.engine.drafts.speculation import Speculation
from mlx_cache.engine.drafts.trial import CAUTIOUS_COSTS, DraftVerdict, draft_verdict
from mlx_cache.engine.sampling import Sampling
from mlx_cache.layers.rows import KVCacheHandler
from mlx_cache.models.batching.batches import new_decode_batch
from mlx_cache.models.batching.shared_modules import arrays_in
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.verifying import VerifyingPass
from tests import zoo
from tests.api.drivers import Server, Submitted
from tests.engine.drafts.support import with_cheap_passes, with_spoiled_lookup
from tests.engine.stress import with_room_for
from tests.support import (
    ZOO,
    ask,
    assert_same,
    build,
    cold,
    run,
    save_model,
    shared,
    tokenizer,
    tokens,
)

PROMPT, KINDS = tokens(13), ["llama", "gemma3_text", "qwen3_5"]
MEASURE = DraftVerdict.measure  # which the tests otherwise replace
CANNOT_ROLL_BACK = {"baichuan_m1", "deepseek_v41+exact"}


@pytest.fixture(autouse=True)
def _cheap_passes():
    with with_cheap_passes():
        yield


@pytest.fixture
def serve(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(name, *flags):
            server = Server(save_model(name, tmp_path / name), *flags, block_size=16)
            return stack.enter_context(contextlib.closing(server))

        yield start


def resumable(engine, text):
    """How far a prompt would hit that parts from the text at each of its last tokens."""
    return [engine.explain([*text[:n], 1, 1]).reuse.cached_tokens for n in range(20, len(text) + 1)]


@pytest.mark.parametrize("name", zoo.by_default(ZOO, *zoo.COMMON))
@pytest.mark.slow
def test_wrong_drafts_change_no_token_and_no_stored_state(name):
    model = build(name)
    expected = cold(model, PROMPT, max_tokens=45)  # past every window, and two blocks' ends
    engine, plain = (CacheEngine(model, tokenizer(), block_size=16) for _ in range(2))
    with with_spoiled_lookup([text := PROMPT + expected[0]]):
        assert_same(run(engine.stream_generate(PROMPT, max_tokens=45)), expected)
    if ZOO[name].get("split_dependent") or name in CANNOT_ROLL_BACK:
        assert engine.last_reuse.drafted_tokens == 0
        return
    assert engine.last_reuse.drafted_tokens >= 20
    plain.generate(PROMPT, max_tokens=45, drafts=False)
    assert plain.last_reuse.drafted_tokens == 0
    assert resumable(engine, text) == resumable(plain, text)
    for end in (len(text) - 11, len(text)):
        ask(engine, model, [*text[:end], 1, 1], max_tokens=2)


@pytest.mark.parametrize("name", [*KINDS, "falcon_h1"])
@pytest.mark.parametrize("length", [zoo.full(5), 18, zoo.full(23)])
def test_a_reply_that_ends_inside_a_draft_is_stored_as_without_drafts(name, length):
    model = shared(name)
    reply = cold(model, PROMPT, max_tokens=30)[0]
    for eos in ([], [reply[length - 1]]):  # the reader leaves, or the model ends
        engines = [CacheEngine(model, tokenizer(eos=eos), block_size=16) for _ in range(2)]
        for engine, drafts in zip(engines, (True, False), strict=True):
            with with_spoiled_lookup([PROMPT + reply], seed=length):
                stream = engine.stream_generate(PROMPT, max_tokens=30, drafts=drafts)
                text = PROMPT + [each.token for each in itertools.islice(stream, length)]
                stream.close()
        assert resumable(engines[0], text) == resumable(engines[1], text)
        for end in (len(text) - 1, len(text)):
            ask(engines[0], model, [*text[:end], 1, 1], max_tokens=2)


@pytest.mark.parametrize("start", [0, 25])
def test_seeds_penalties_and_quantized_rows_need_no_case_of_their_own(start):
    model = build("llama", head_dim=32)
    how = {"max_tokens": 40, "kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": start}
    how |= {"sampler": make_sampler(0.8), "logits_processors": make_logits_processors(None, 1.3)}
    mx.random.seed(5)
    expected, engine = cold(model, PROMPT, **how), CacheEngine(model, tokenizer())
    with with_spoiled_lookup([PROMPT + expected[0]]):
        mx.random.seed(5)
        assert_same(run(engine.stream_generate(PROMPT, **how)), expected, tolerance=0.02)
    assert engine.last_reuse.drafted_tokens >= 15


@pytest.mark.parametrize("name", zoo.by_default(KINDS, "llama"))
def test_a_stored_reply_is_the_draft_after_a_restart_and_only_under_its_salt(name, tmp_path):
    model, passes = shared(name), []

    def again(salt):
        with (
            CacheEngine(model, tokenizer(), cache_dir=tmp_path, block_size=16) as engine,
            with_spoiled_lookup([]),
        ):
            found = run(engine.stream_generate(tokens(15), max_tokens=60, salt=salt))
        assert_same(found, cold(model, tokens(15), max_tokens=60))
        passes.append(60 - engine.last_reuse.drafted_tokens)

    for salt in ("a", "a", "b", None):
        again(salt)
    assert passes == [60, 3, 60, 60]


def test_nothing_waits_for_a_token_while_nothing_is_drafted():
    engine = CacheEngine(shared("llama"), tokenizer())
    with with_spoiled_lookup([]), mock.patch.object(Speculation, "choose", pytest.fail):
        assert len(run(engine.stream_generate(PROMPT, max_tokens=20))[0]) == 20


def test_a_model_that_fails_the_trial_or_has_foreign_code_does_not_draft(monkeypatch):
    class Own(nn.RMSNorm):
        pass

    model, foreign = build("llama"), build("llama")
    foreign.model.norm.__class__ = Own
    monkeypatch.setattr(KVCacheHandler, "rewind", lambda *_: None)
    for each, why in ((model, "rejected tokens changed"), (foreign, "not mlx-lm's own code")):
        engine, expected = CacheEngine(each, tokenizer()), cold(each, PROMPT, max_tokens=20)
        with with_spoiled_lookup([PROMPT + expected[0]]):
            assert_same(run(engine.stream_generate(PROMPT, max_tokens=20)), expected)
        assert engine.last_reuse.drafted_tokens == 0
        assert why in draft_verdict(runner_of_engine(engine)).describe()


def runner_of_engine(engine):
    return MLXRunner(engine._tracked, Options())


@pytest.mark.parametrize(
    ("name", "other"),
    [
        *((each, each) for each in KINDS),
        ("llama", "qwen3_5"),
        ("qwen3_5", "gemma3_text"),
        ("gemma3_text", "llama"),
    ],
)
def test_a_draft_model_serves_every_layout_and_is_cached_with_it(name, other):
    model, how = shared(name), {"draft_model": build(other), "drafts": False, "max_tokens": 30}
    engine, prompt = CacheEngine(model, tokenizer(), block_size=16), tokens(40)
    for cached in (0, 70):
        responses = list(engine.stream_generate(prompt, **how))
        assert_same(run(responses), cold(model, prompt, max_tokens=30))
        reuse = engine.last_reuse
        assert reuse.cached_tokens == cached
        assert sum(each.from_draft for each in responses) == reuse.drafted_tokens
        assert reuse.drafted_tokens >= (18 if name == other else 0)
        assert (
            engine.explain([*prompt[:-2], 1], draft_model=how["draft_model"]).reuse.cached_tokens
            >= len(prompt) - 16
        )
        prompt = [*prompt, *run(responses)[0], 5, 6]


def assert_cold(name, each, **options):
    found, prompt = each.answer(), each.job.prompt.tokens.tolist()
    reply, logprobs = cold(shared(name), prompt, max_tokens=each.job.max_tokens, **options)
    assert found.tokens == reply
    np.testing.assert_allclose(found.logprobs, logprobs[range(len(reply)), reply], atol=2e-4)
    return sum(token.is_drafted for token in each.tokens)


@pytest.mark.parametrize("batching", ["auto", zoo.full("padded")])
@pytest.mark.parametrize("name", KINDS)
def test_served_replies_draft_alone_and_in_a_batch(name, batching, serve):
    server, prompts = serve(name, "--batching", batching), [tokens(13, n) for n in range(3)]
    lengths = [45, 21, 33]
    texts = [p + cold(shared(name), p, max_tokens=45)[0] for p in prompts]
    with with_spoiled_lookup(texts):
        for salt, count in (("alone", 1), ("together", 3)):
            jobs = [
                Submitted(p, n, salt=salt) for p, n in zip(prompts, lengths[:count], strict=False)
            ]
            server.scheduler.submit(*(each.job for each in jobs))
            drafted = [assert_cold(name, each) for each in jobs]
            assert all(drafted) == (count == 1 or batching == "auto")
    turn = [*texts[0], 5, 6]
    assert server.ask(turn, 3, salt="together").cached == len(texts[0])
    server.scheduler.submit((last := Submitted([*texts[1][:34], 1], 3, salt="together")).job)
    assert_cold(name, last)


def test_a_served_seed_and_penalty_give_what_they_give_without_drafts(serve):
    server = serve("qwen3_5")
    how = {"temperature": 0.9, "seed": 4, "presence_penalty": 0.5, "top_logprobs": 0}
    plain = Submitted(PROMPT, 40, Sampling(**how, drafts=False))
    again = Submitted(PROMPT, 40, Sampling(**how))
    for each in (plain, again):
        server.scheduler.submit(each.job)
        assert each.answer().tokens == plain.answer().tokens
    np.testing.assert_allclose(again.answer().logprobs, plain.answer().logprobs, atol=2e-4)
    assert [sum(t.is_drafted for t in each.tokens) for each in (plain, again)] == [0, 37]
    assert server.scheduler.manager.stats()["drafted_tokens"] == 37


@pytest.mark.parametrize("name", zoo.by_default(KINDS, "llama", "qwen3_5"))
def test_replies_with_a_draft_model_share_the_batch_and_are_suspended(name, serve, tmp_path):
    draft = save_model(name, tmp_path / "draft")
    scheduler = serve(name, "--draft-model", draft, "--no-drafts").scheduler
    with_room_for(scheduler, 3, 45)
    jobs = [Submitted(tokens(20, n), 60) for n in range(3)]
    with mock.patch.object(policy, "_HEADROOM_TOKENS", 2):
        scheduler.submit(*(each.job for each in jobs))
        assert sum(assert_cold(name, each) for each in jobs) >= 15
    assert scheduler.stats()["suspensions"]


def test_no_draft_leaves_a_table_of_positions(monkeypatch):
    model, ends, verify = build("gpt2", n_positions=24), [], Speculation.verify

    def noted(speculation, token, draft):
        ends.append(speculation._request.position + 1 + len(draft))
        return verify(speculation, token, draft)

    monkeypatch.setattr(Speculation, "verify", noted)
    text = PROMPT + cold(model, PROMPT, max_tokens=9)[0] + tokens(20)
    with with_spoiled_lookup([text], seed=3):
        run(itertools.islice(CacheEngine(model, tokenizer()).stream_generate(PROMPT), 9))
    assert max(ends) == 24


def test_a_pass_keeps_no_other_reply_of_its_batch_alive():
    runner = runner_of_engine(CacheEngine(shared("qwen3_5")))
    batch = new_decode_batch(runner)
    for key in range(16):
        runner.feed(cache := runner.new_cache(), np.arange(3, 9))
        batch.add(key, cache)
    mx.eval(batch.step({key: mx.array([5]) for key in range(16)}), [c.state for c in cache])
    before = arrays_in(
        [each.state for each in VerifyingPass(runner, cache, [6, 7])._before.values()]
    )
    mx.eval(before)
    assert mx.get_array_buffer_size(before) < 4 * runner.checkpoint_nbytes


def test_a_draft_model_takes_few_passes_in_a_batch_that_does_not_draft(serve, tmp_path):
    scheduler = serve("llama", "--draft-model", save_model("llama", tmp_path / "draft")).scheduler
    draft_verdict(scheduler.runner).costs = CAUTIOUS_COSTS
    jobs, passes = (
        [Submitted(tokens(9, n), 40, Sampling(drafts=False, top_logprobs=0)) for n in range(4)],
        [],
    )
    catch_up = ModelDrafter.catch_up

    def noted(drafter):
        passes.extend([len(drafter.backlog)] if drafter.backlog else [])
        catch_up(drafter)

    with mock.patch.object(ModelDrafter, "catch_up", noted):
        scheduler.submit(*(each.job for each in jobs))
        assert [assert_cold("llama", each) for each in jobs] == [0] * 4
    assert (sum(passes), len(passes) <= 4 * 4) == (4 * 41, True)
    text = [*tokens(9, 0), *jobs[0].answer().tokens, 5]
    scheduler.submit((again := Submitted(text, 9)).job)
    assert_cold("llama", again)
    assert again.answer().cached == 49


def test_calls_with_and_without_a_draft_model_each_keep_their_verdict():
    engine, draft = CacheEngine(shared("llama")), Options(draft_model=shared("qwen2"))
    found = [draft_verdict(MLXRunner(engine._tracked, each)) for each in (Options(), draft) * 2]
    assert (found[0] is found[2], found[1] is found[3], found[0] is found[1]) == (True, True, False)


@pytest.mark.parametrize(
    "name", zoo.per_layout(name for name in ZOO if name not in CANNOT_ROLL_BACK)
)
def test_passes_can_be_timed_on_a_cache_of_zeros(name):
    runner = runner_of_engine(CacheEngine(shared(name)))
    verdict = draft_verdict(runner)
    MEASURE(verdict, runner, 8 * 50 * runner.token_nbytes)
    assert (
        (verdict.refusal is None)
        == (len(verdict.costs.points) == 5)
        != ("split_dependent" in ZOO[name])
    )
