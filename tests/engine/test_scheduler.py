"""Requests that overlap on a real model. Each answer is held to stock mlx-lm's for it alone."""

import contextlib
import functools
import threading

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from mlx_cache import InputError
from mlx_cache.engine.core import EngineCore
from mlx_cache.engine.decoding import BatchDecoder
from mlx_cache.engine.pace import Pace
from mlx_cache.engine.sampling import Sampling
from mlx_cache.models.loading.served import context_length
from mlx_cache.models.runner import MLXRunner
from mlx_cache.store.tiers.disk import DiskTier
from tests import zoo
from tests.api.drivers import Server, Submitted
from tests.engine.stress import overlap, with_room_for
from tests.server.support import until
from tests.support import cold, in_4_bits, save_model, shared, tokens

KINDS = ["llama", "gemma3_text", "qwen3_5"]  # full attention, windows and recurrent
SYSTEM = tokens(120)
WIDE = {"head_dim": 128, "num_key_value_heads": 4, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: save_model(name, tmp_path_factory.mktemp("model")))


@pytest.fixture
def start(folder):
    with contextlib.ExitStack() as stack:

        def start(name, *flags, **options):
            server = Server(folder(name), *flags, **{"block_size": 16} | options)
            return stack.enter_context(contextlib.closing(server)).scheduler

        yield start


class Passes:
    """The width of each prefill pass. The model's thread calls ``before`` with its number."""

    def __init__(self, monkeypatch):
        self.widths, self.before, feed = [], lambda number: None, MLXRunner.feed

        def counted(runner, cache, tokens, *rest):
            self.before(len(self.widths))
            self.widths.append(len(tokens))
            return feed(runner, cache, tokens, *rest)

        def counted_together(model, sequences):
            self.before(len(self.widths))
            self.widths.append(sum(each.status.tokens_left for each in sequences))
            return prefill_together(model, sequences)

        prefill_together = EngineCore._prefill_together
        monkeypatch.setattr(MLXRunner, "feed", counted)
        monkeypatch.setattr(EngineCore, "_prefill_together", counted_together)


def together(scheduler, prompts, max_tokens=4, **how):
    submitted = [Submitted(prompt, max_tokens, **how) for prompt in prompts]
    scheduler.submit(*(each.job for each in submitted))
    return submitted


def assert_cold(model, submitted, tolerance=2e-4, **options):
    model = shared(model) if isinstance(model, str) else model
    for each in submitted:
        found, prompt = each.answer(), each.job.prompt.tokens.tolist()
        reply, logprobs = cold(model, prompt, max_tokens=each.job.max_tokens, **options)
        assert found.tokens == reply
        np.testing.assert_allclose(found.logprobs, logprobs.max(1), atol=tolerance)


@pytest.mark.parametrize("memory_limit", [None, 0])
@pytest.mark.parametrize("name", KINDS)
def test_nested_prefixes_and_equal_prompts_are_prefilled_once(
    name, memory_limit, start, monkeypatch
):
    scheduler, passes = start(name, memory_limit=memory_limit), Passes(monkeypatch)
    task = [*SYSTEM, 1, *tokens(50, 1)]
    prompts = [[*task, 1, *tokens(9, 2)], [*task, 2, *tokens(9, 3)], [*SYSTEM, 2, *tokens(9, 4)]]
    submitted = together(scheduler, [*prompts, prompts[0]])
    assert_cold(name, submitted)
    assert sum(passes.widths) == len(task) + 3 * 9
    cached = [each.answer().cached for each in submitted]
    assert sum(cached) == len(SYSTEM) + len(task) + len(prompts[0]) - 1
    assert scheduler.stats()["shared_tokens"] >= len(SYSTEM) + 50
    assert scheduler.manager.stats()["cached_tokens"] == sum(cached)
    reasons = [each.started.reuse.reason for each in submitted if each.answer().cached]
    assert all("with a request that was running" in reason for reason in reasons)


@pytest.mark.parametrize("name", KINDS)
def test_short_prefills_share_one_pass_and_leave_state_for_the_next_turn(name, start, monkeypatch):
    monkeypatch.setattr(Pace, "tokens_per_s", lambda *_: 100_000)
    scheduler, histories = start(name), [SYSTEM, SYSTEM[:70], tokens(17, 5), []]
    for history in filter(None, histories):
        together(scheduler, [history], 1)[0].answer()
    scheduler.await_commits()
    passes = Passes(monkeypatch)
    prompts = [[*history, 1 + n, *tokens(8 + n, n)] for n, history in enumerate(histories)]
    assert_cold(name, submitted := together(scheduler, prompts))
    assert len(passes.widths) == (4 if name == "qwen3_5" else 1)
    turns = [[*p, *each.answer().tokens, 5, 6] for p, each in zip(prompts, submitted, strict=True)]
    scheduler.await_commits()
    assert_cold(name, submitted := together(scheduler, turns))
    assert [each.answer().cached for each in submitted] == [len(turn) - 2 for turn in turns]


@pytest.mark.parametrize("name", KINDS)
def test_a_request_that_comes_during_the_prefill_goes_on_from_it(name, start, monkeypatch):
    scheduler, passes = start(name, "--prefill-step-size", 32), Passes(monkeypatch)
    late = Submitted([*SYSTEM, 2, *tokens(9, 2)], 4)
    passes.before = lambda number: number == 1 and scheduler.submit(late.job)
    assert_cold(name, [*together(scheduler, [[*SYSTEM, 1, *tokens(40, 1)]]), late])
    assert (late.answer().cached, sum(passes.widths)) == (len(SYSTEM), len(SYSTEM) + 40 + 9)


@pytest.mark.parametrize("name", KINDS[:2])
def test_so_does_one_that_comes_after_the_prefill_has_passed_the_fork(name, start, monkeypatch):
    scheduler, passes = start(name, "--prefill-step-size", 32), Passes(monkeypatch)
    late = Submitted([*SYSTEM[:50], 2, *tokens(9, 2)], 4)
    passes.before = lambda number: number == 2 and scheduler.submit(late.job)
    assert_cold(name, [*together(scheduler, [SYSTEM]), late])
    assert late.answer().cached == 50


@pytest.mark.parametrize("name", KINDS)
def test_a_reply_does_not_pause_to_store_its_prompt_but_another_request_gets_it(
    name, start, monkeypatch
):
    scheduler, step, held = start(name), BatchDecoder.step, []
    first, late = Submitted([*SYSTEM, 1], 40), Submitted([*SYSTEM, 1, 5, 6], 4)

    def noted(*args):
        if len(first.tokens) >= 8 and not held:
            held.append(scheduler.manager.store.memory.nbytes)
            scheduler.submit(late.job)
        step(*args)

    monkeypatch.setattr(BatchDecoder, "step", noted)
    scheduler.submit(first.job)
    assert_cold(name, [first, late])
    assert (held, late.answer().cached) == ([0], len(SYSTEM))


def test_a_long_prompts_cache_grows_once_and_has_room_for_the_next_turn(start, monkeypatch):
    scheduler, sizes, feed = start("llama", "--prefill-step-size", 200), [], MLXRunner.feed

    def noted(runner, cache, *rest):
        captured = feed(runner, cache, *rest)
        sizes.append(cache[0].keys.shape[2])
        return captured

    monkeypatch.setattr(MLXRunner, "feed", noted)
    (first,) = together(scheduler, [tokens(800)])
    turn = tokens(800) + first.answer().tokens + tokens(30, 1)
    assert_cold("llama", together(scheduler, [turn]))
    assert sizes == [256, *[800 + 256] * 4]


@pytest.mark.parametrize("fate", ["cancelled", "failed"])
@pytest.mark.parametrize("name", KINDS)
def test_another_takes_over_from_a_leader_that_ends_early(name, fate, start, monkeypatch):
    scheduler, passes = start(name, "--prefill-step-size", 32), Passes(monkeypatch)
    leader, follower = (Submitted([*SYSTEM, n, *tokens(n)], 4) for n in (1, 9))

    def end_the_leader(number):
        if number == 1 and fate == "cancelled":
            scheduler.cancel(leader.job)
        if number == 2 and not leader.job.is_over:
            raise RuntimeError("the device has failed")

    passes.before = end_the_leader
    scheduler.submit(leader.job, follower.job)
    assert_cold(name, [follower])
    assert (follower.answer().cached, leader.tokens) == (64, [])


def test_nothing_crosses_a_salt_and_a_no_store_request_lends_only_to_its_own_samples(start):
    def cached(*hows):
        submitted = [Submitted(SYSTEM, 2, **how) for how in hows]
        scheduler.submit(*(each.job for each in submitted))
        assert_cold("llama", submitted)
        return [each.answer().cached for each in submitted]

    scheduler, family = start("llama"), object()
    assert cached({"salt": "a"}, {"salt": "b"}, {}) == [0, 0, 0]
    assert cached({"salt": "c", "stores": False}, {"salt": "c"}) == [0, 0]
    assert cached({"salt": "d"}, {"salt": "d", "stores": False}) == [0, 119]
    assert cached(*[{"salt": "e", "stores": False, "family": family}] * 2) == [0, 119]
    assert cached({"salt": "e"}) == [0]


@pytest.mark.parametrize("batching", ["auto", "padded", "separate"])
@pytest.mark.parametrize("name", zoo.by_default([*KINDS, "mamba"], *KINDS))
def test_replies_that_join_and_leave_have_their_own_answers(name, batching, start):
    scheduler = start(name, "--batching", batching, "--decode-concurrency", 3)
    submitted = [Submitted(tokens(n, n), 3 + n % 17) for n in (1, 70, 9, 33, 2)]
    scheduler.submit(*(each.job for each in submitted))
    assert_cold(name, submitted)
    turn = [*tokens(70, 70), *submitted[1].answer().tokens]
    (following,) = together(scheduler, [turn + tokens(5)])
    assert_cold(name, [following])
    assert following.answer().cached == len(turn)


@pytest.mark.parametrize(("start_at", "rounded"), [(0, 32), (40, 64), (125, 128), (135, 160)])
def test_quantized_caches_batch_and_share_only_what_a_cold_run_has(start_at, rounded, tmp_path):
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": start_at}
    options["prefill_step_size"] = 32
    flags = [word for k, v in options.items() for word in (f"--{k.replace('_', '-')}", v)]
    model, options["quantized_kv_start"] = save_model("llama", tmp_path, head_dim=32), rounded
    with contextlib.closing(Server(model, *flags)) as server:
        prompts = [[*SYSTEM, 1, *tokens(n, n)] for n in (9, 60, 9)] + [[*SYSTEM, 1]]
        submitted = together(server.scheduler, prompts, max_tokens=8)
        for each, prompt in zip(submitted, prompts, strict=True):
            reply, logprobs = cold(shared("llama", head_dim=32), prompt, max_tokens=8, **options)
            assert each.answer().tokens == reply
            np.testing.assert_allclose(each.answer().logprobs, logprobs.max(1), atol=5e-3)
        assert sum(each.answer().cached for each in submitted) >= 3 * 96


def test_steps_are_short_in_company_and_stocks_alone(start, monkeypatch):
    scheduler, passes = start("llama", "--prefill-step-size", 100), Passes(monkeypatch)
    monkeypatch.setattr(Pace, "tokens_per_s", lambda *_: 50)
    assert_cold("llama", together(scheduler, [tokens(250, 1)]))
    assert passes.widths == [100, 100, 49]
    passes.widths.clear()
    submitted = together(scheduler, [tokens(250, 2), tokens(20, 3)])
    assert_cold("llama", submitted)
    assert (passes.widths[0], max(passes.widths)) == (19, 25)  # the short request goes first


def test_a_model_that_minds_the_split_keeps_its_cuts_in_company(start, monkeypatch):
    scheduler, passes = start("plamo3", "--prefill-step-size", 64), Passes(monkeypatch)
    monkeypatch.setattr(Pace, "tokens_per_s", lambda *_: 1)
    submitted = together(scheduler, [[*SYSTEM, 1, 5], [*SYSTEM, 2, 5, 6], [*SYSTEM, 1, 5]])
    assert_cold("plamo3", submitted, prefill_step_size=64)
    assert sorted(passes.widths) == [57, 58, 64, 64]


def test_a_seed_gives_mlx_lms_draws_whatever_else_runs(start):
    scheduler, prompt = start("llama"), tokens(30)
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "presence_context_size": 0}
    model = shared("llama")  # building it draws numbers too
    mx.random.seed(7)
    expected, _ = cold(
        model,
        prompt,
        max_tokens=12,
        sampler=make_sampler(1.0),
        logits_processors=make_logits_processors(**penalties),
    )
    for num_others in (0, 3):
        seeded = Submitted(prompt, 12, Sampling(1.0, seed=7, **penalties))
        others = [Submitted(prompt, 12, Sampling(1.0)) for _ in range(num_others)]
        scheduler.submit(*(each.job for each in [*others[:1], seeded, *others[1:]]))
        assert seeded.answer().tokens == expected
    assert len({tuple(each.answer().tokens) for each in others}) == 3


@pytest.mark.parametrize("place", ["disk", zoo.full("nowhere")])
@pytest.mark.parametrize("name", KINDS)
def test_a_suspended_reply_goes_on_with_the_same_answer(name, place, start, tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_cache.engine.policy._HEADROOM_TOKENS", 4)
    monkeypatch.setattr("mlx_cache.engine.policy._is_decode_due", lambda *_: False)  # both begin
    monkeypatch.setattr(EngineCore, "_learn", lambda *_: None)  # the room is cut to the footprint
    scheduler = start(name, cache_dir=tmp_path if place == "disk" else None, memory_limit=0)
    with_room_for(scheduler, 2, 45)
    passes = Passes(monkeypatch)
    assert_cold(name, together(scheduler, [tokens(30, 1), tokens(30, 2)], max_tokens=40))
    assert scheduler.stats()["suspensions"] > 0
    assert scheduler.manager.stats()["requests"] == 2
    assert (sum(passes.widths) <= 2 * 29 + 16) == (place == "disk")


@pytest.mark.slow
def test_long_chats_stay_within_the_bound_as_mlx_counts_it(tmp_path):
    model, bound = save_model("llama", tmp_path / "model", **WIDE), 40_000_000
    prompts = [tokens(700, seed) for seed in range(6)]
    with contextlib.closing(Server(model, "--total-memory", bound)) as server:
        found = [each.answer().tokens for each in together(server.scheduler, prompts)]
        stats, footprint = server.scheduler.stats(), server.scheduler._model.footprint
    assert found == [cold(shared("llama", **WIDE), prompt)[0] for prompt in prompts]
    assert len(prompts) * footprint.held(700) > bound
    assert bound / 3 < stats["measured_peak_bytes"] <= stats["predicted_peak_bytes"] <= bound


@pytest.mark.slow
def test_quantized_rows_lower_the_peak_of_a_long_prefill(tmp_path):
    model, peaks = save_model("llama", tmp_path, **WIDE), []
    flags = "--total-memory", "60MB", "--prefill-step-size", 128, "--quantized-kv-start", 0
    for bits in ((), ("--kv-bits", 8)):
        with contextlib.closing(Server(model, *flags, *bits, memory_limit=0)) as server:
            together(server.scheduler, [tokens(1500)], 1)[0].answer()
            peaks.append(server.scheduler.stats()["measured_peak_bytes"])
    assert peaks[1] < 0.8 * peaks[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", zoo.by_default(range(3), 1))
def test_random_arrivals_cancellations_and_suspensions_change_no_answer(seed, tmp_path):
    assert overlap(seed, tmp_path)["answers checked"] >= 6


@pytest.mark.slow
def test_under_a_tight_bound_a_shared_prefix_stays_in_memory(tmp_path, monkeypatch):
    """There is room for one request and for the prefix, but not for a wide step as well."""
    with contextlib.closing(
        Server(save_model("llama", tmp_path, **WIDE), "--total-memory", "48MB")
    ) as server:
        passes = Passes(monkeypatch)
        for each in together(server.scheduler, [[*tokens(1000), n, 3] for n in range(5)], 2):
            each.answer()
    assert sum(passes.widths) == 1000 + 5


@pytest.mark.slow
def test_the_bound_counts_a_batchs_padding(tmp_path):
    flags = ["--total-memory", "60MB", "--batching", "padded"]
    with contextlib.closing(Server(save_model("llama", tmp_path, **WIDE), *flags)) as server:
        (long,) = together(server.scheduler, [tokens(900)], max_tokens=60)
        until(lambda: long.tokens)
        for each in [*together(server.scheduler, [tokens(9, n) for n in range(7)]), long]:
            each.answer()
        assert server.scheduler.stats()["measured_peak_bytes"] <= 60_000_000


def test_a_cache_that_cannot_be_quantized_is_refused_at_the_start(start):
    with pytest.raises(InputError, match="--kv-bits cannot be applied"):
        start("deepseek_v3", "--kv-bits", 8, "--kv-group-size", 32)


@pytest.mark.parametrize("name", ["gemma3_text", zoo.full("gpt_oss"), "qwen3_5"])
def test_a_quantized_reply_can_be_suspended_and_its_next_turn_hits(
    name, start, tmp_path, monkeypatch
):
    monkeypatch.setattr("mlx_cache.engine.policy._HEADROOM_TOKENS", 4)
    monkeypatch.setattr("mlx_cache.engine.policy._is_decode_due", lambda *_: False)  # both begin
    monkeypatch.setattr(EngineCore, "_learn", lambda *_: None)  # the room is cut to the footprint
    flags = "--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", 0
    flags += "--prefill-step-size", 16
    alone, tight = start(name, *flags), start(name, *flags, cache_dir=tmp_path, memory_limit=0)
    with_room_for(tight, 2, 45)

    def assert_as_alone(submitted):
        prompt, found = submitted.job.prompt.tokens.tolist(), submitted.answer()
        expected = together(alone, [prompt], len(found.tokens), stores=False)[0].answer()
        assert found.tokens == expected.tokens
        np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=5e-3)

    for each in (first := together(tight, [tokens(30, 1), tokens(30, 2)], max_tokens=40)):
        assert_as_alone(each)
    assert tight.stats()["suspensions"] > 0
    turn = tokens(30, 2) + first[1].answer().tokens
    (following,) = together(tight, [turn + tokens(5)])
    assert_as_alone(following)
    assert following.answer().cached == len(turn)


@pytest.mark.parametrize("name", KINDS)
def test_a_4_bit_bfloat16_model_shares_batches_and_hits(name, tmp_path):
    model = mlx_lm.load(str(folder := in_4_bits(save_model(name, tmp_path))))[0]
    forced = Sampling(top_logprobs=0, logit_bias={7: 6.0})  # so that no near tie parts two replies
    options = {"logits_processors": make_logits_processors(forced.logit_bias)}
    with contextlib.closing(Server(folder, "--dtype", "bfloat16", block_size=16)) as server:
        for prompts in ([[*SYSTEM, n, 5] for n in (1, 2)], [[*SYSTEM, 1, 5, 7, 7, 3]]):
            submitted = together(server.scheduler, prompts, 2, sampling=forced)
            assert_cold(model, submitted, tolerance=0.07, **options)
            assert max(each.answer().cached for each in submitted) >= len(SYSTEM)


def test_one_odd_step_narrows_only_the_next_few(start):
    core = start("llama")._model
    usual = core.footprint.scratch(512, 512)
    core._learn(512, 512, 10 * usual)
    assert core.state.footprint.scratch(512, 512) >= 10 * usual
    for _ in range(30):
        core._learn(512, 512, usual)
    assert core.state.footprint.scratch(512, 512) < 1.01 * usual


@pytest.mark.parametrize(("tokens_per_s", "widths"), [(16, [40, 9]), (1, [16, 16, 16, 1])])
def test_a_pipelines_step_ends_before_metals_watchdog(tokens_per_s, widths, start, monkeypatch):
    scheduler, passes = start("llama"), Passes(monkeypatch)
    scheduler._model._is_pipeline = True
    monkeypatch.setattr(Pace, "tokens_per_s", lambda *_: tokens_per_s)
    assert_cold("llama", together(scheduler, [tokens(50, 1)]))
    assert passes.widths == widths


def test_with_a_full_store_mlxs_limit_stays_above_what_a_decode_step_holds(start, monkeypatch):
    scheduler, step, spare = start("llama"), BatchDecoder.step, []
    with_room_for(scheduler, 2, 200)

    def noted(*args):
        mx.set_memory_limit(limit := mx.set_memory_limit(1 << 40))
        spare.append(limit - mx.get_active_memory())
        step(*args)

    monkeypatch.setattr(BatchDecoder, "step", noted)
    for seed in range(6):
        together(scheduler, [tokens(200, seed)], 2)[0].answer()
    assert together(scheduler, [tokens(200, 0)], 2)[0].answer().cached < 100  # it was evicted
    assert min(spare) > 0


def test_a_model_that_does_not_fit_is_refused_by_name(folder):
    with pytest.raises(InputError, match="--total-memory is 10 kB"):
        Server(folder("llama"), "--total-memory", "10kB")


@pytest.mark.parametrize("name", zoo.by_default(KINDS, "llama"))
def test_while_the_model_works_the_disk_is_read_on_another_thread(
    name, start, tmp_path, monkeypatch
):
    first = start(name, cache_dir=tmp_path)
    together(first, [SYSTEM])[0].answer()
    first.finish()
    scheduler, readers, opener = start(name, cache_dir=tmp_path), set(), DiskTier.open
    monkeypatch.setattr(
        DiskTier, "open", lambda *args: readers.add(threading.current_thread()) or opener(*args)
    )
    (endless,) = together(scheduler, [[1, 2]], max_tokens=10**6, stores=False)
    scheduler.call(lambda: None)
    submitted = together(scheduler, [SYSTEM], stores=False)
    submitted[0].answer()
    scheduler.cancel(endless.job)
    assert_cold(name, submitted)
    assert readers == {threading.current_thread()}
    assert (submitted[0].answer().cached, submitted[0].started.reuse.tier) == (119, "disk")


def test_a_failed_batch_stores_no_reply_and_the_next_request_is_served(start, monkeypatch):
    scheduler = start("llama", block_size=256)
    with monkeypatch.context() as patch:
        patch.setattr(BatchDecoder, "_sample", lambda *_: 1 / 0)
        for each in together(scheduler, [tokens(9, 1), tokens(9, 2)]):
            with pytest.raises(ZeroDivisionError):
                each.answer()
    assert scheduler.manager.stats()["memory_bytes"] == 0
    assert_cold("llama", together(scheduler, [tokens(9, 1)]))


def test_replies_with_a_draft_model_take_turns_and_share(folder, start):
    scheduler = start("llama", "--draft-model", folder("qwen3"))
    submitted = together(scheduler, [[*SYSTEM, 1, 5], [*SYSTEM, 2, 5], [*SYSTEM, 2, 5]], 12)
    assert_cold("llama", submitted)
    assert sorted(each.answer().cached for each in submitted) == [0, 120, 121]


def test_the_pace_sizes_a_step_for_a_context_that_it_has_not_seen():
    pace = Pace()
    pace.observe(500, 1000, 0.5)
    assert pace.tokens_per_s(0, 0.5) == 800
    width = pace.tokens_per_s(8000, 0.5) * 0.5
    assert 0.3 <= width * 0.001 * (8000 + width) / 1000 <= 0.4  # if the cost were all attention's


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, None),
        ({"n_positions": 1024}, 1024),
        ({"max_position_embeddings": 2048, "rope_scaling": {"type": "linear", "factor": 4}}, 8192),
        *(
            (
                {
                    "max_position_embeddings": length,
                    "rope_scaling": {
                        "rope_type": kind,
                        "factor": factor,
                        "original_max_position_embeddings": trained,
                    },
                },
                131072,
            )
            for length, kind, factor, trained in [
                (32768, "yarn", 4.0, 32768),  # Qwen2.5, as its authors say to extend it
                (131072, "yarn", 32.0, 4096),  # gpt-oss
                (131072, "llama3", 32.0, 8192),
            ]
        ),
        (
            {
                "model_type": "gemma3_text",
                "max_position_embeddings": 131072,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
            131072,
        ),
    ],
)
def test_the_context_length_comes_from_the_config(config, expected):
    assert context_length(config) == expected
