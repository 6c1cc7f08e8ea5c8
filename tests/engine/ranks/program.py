"""One rank's part of the library's tests. Its arguments are a function below, a folder, and more.

The oracle is the same shared model under stock mlx-lm.
"""

import contextlib
import itertools
import json
import logging
import random
import shutil
import sys
import threading
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from mlx_lm.models.cache import make_prompt_cache

import mlx_cache
from mlx_cache import CacheEngine, CacheError
from mlx_cache.integrations import PromptCache
from mlx_cache.models.batching.batches import batching_verdict
from mlx_cache.models.ranks import MLXRanks
from mlx_cache.models.runner import MLXRunner
from mlx_cache.store import writer
from mlx_cache.store.tiers.disk import DiskTier, upkeep
from tests.engine.ranks.support import SHARDS, build_shard
from tests.support import (
    ZOO,
    as_release,
    ask,
    assert_scores,
    build,
    cold,
    entry_files,
    flip_bit,
    run,
    tokenizer,
    tokens,
    unseen,
)

group = mx.distributed.init(strict=True, backend="ring")
RANK, PROMPT = group.rank(), tokens(70)
DECODED_APART = (
    "collectives side by side",
    "a pipeline",
    "a pipeline whose first stage has windows",
)


def engine_on(folder, model, **options):
    options = {"block_size": 16, "memory_limit": 0, "cache_dir": folder} | options
    return CacheEngine(model, tokenizer(), **options)


def reuse_of(engine, model, prompt, **options):
    return ask(engine, model, prompt, max_tokens=2, **options)[1]


def every_kind_of_reuse(folder, name):
    model, own = build_shard(name, group), folder / name / str(RANK)
    with engine_on(own, model, memory_limit=None) as engine:
        turn = [*PROMPT, *ask(engine, model, PROMPT, max_tokens=2)[0], *tokens(20, 1)]
        with mock.patch.object(
            MLXRanks, "gather", autospec=True, side_effect=MLXRanks.gather
        ) as gather:
            assert reuse_of(engine, model, turn).cached_tokens == 72
        assert gather.call_count == 5
    with engine_on(own, model) as engine:
        assert reuse_of(engine, model, turn).cached_tokens == len(turn) - 1
        # A recurrent layer resumes at its checkpoint, 16 tokens before the prompt's end.
        expected = len(turn) - (16 if "recurrent" in name else 10)
        assert reuse_of(engine, model, [*turn[:-10], 1, 2]).cached_tokens == expected
        prompts = [[*turn, 5], tokens(3, 2), [7]]
        batch = engine.batch_generate(prompts, max_tokens=2, return_token_ids=True)
        assert batch.token_ids == [cold(model, prompt, max_tokens=2)[0] for prompt in prompts]
        assert batch.reuse[0].cached_tokens >= len(turn) - 1
        way = batching_verdict(engine._open([1], {}).runner).batching
        assert way == ("separate" if name in DECODED_APART else "unpadded")
    if RANK == 1:
        shutil.rmtree(own)
    with engine_on(own, model) as engine:
        reason = "rank 1 limits the hit to 0 tokens: nothing stored begins like this prompt"
        assert engine.explain(turn).reuse.reason == reuse_of(engine, model, turn).reason == reason
        engine.flush()
        assert reuse_of(engine, model, turn).cached_tokens == len(turn) - 1


def a_read_that_fails_after_the_ranks_have_agreed(folder):
    model, own = build_shard("full attention", group), folder / "damaged" / str(RANK)
    with engine_on(own, model) as engine:
        engine.prefill(PROMPT)
        engine.flush()
        for path in entry_files(own) if RANK == 1 else ():
            flip_bit(path, -1)
        reuse = reuse_of(engine, model, PROMPT)
    assert reuse.cached_tokens == 0
    assert reuse.reason.startswith("rank 1 limits the hit to 0 tokens: damaged")


def what_differs_between_ranks_is_never_stored(folder):
    model = build_shard("full attention", group)
    engine = engine_on(folder / "shared", model, memory_limit=None)
    run(engine.generate_step([*PROMPT[:-2], 3 + RANK, 3], max_tokens=1))
    assert engine.last_reuse.reason == "bypassed: the ranks were given different prompts"
    run(engine.generate_step(PROMPT, max_tokens=2, sampler=lambda p: mx.array([3 + RANK])))
    assert engine.explain([*PROMPT, 3, 3, 3]).reuse.matched_tokens == len(PROMPT) - 1
    if RANK == 1:  # rank 0's weights stay the same, but not its state
        model.layers[0].mlp.down_proj.weight *= 3
    assert [reuse_of(engine, model, PROMPT).cached_tokens for _ in range(2)] == [0, 69]
    if RANK == 1:
        model.layers[0].lock = threading.Lock()
    assert reuse_of(engine, model, PROMPT).reason.startswith("bypassed: on rank 1, the model's")


def what_an_earlier_release_stored_is_checked_by_all(folder, name):
    model, own = build_shard(name, group), folder / "earlier" / name / str(RANK)
    with as_release("0.3"), engine_on(own, model) as engine:
        engine.prefill(PROMPT)
    with engine_on(own, model) as engine:
        assert reuse_of(engine, model, PROMPT, store=False).cached_tokens == 69
    call = nn.RMSNorm.__call__
    with mock.patch.object(
        nn.RMSNorm, "__call__", unseen(lambda m, x: call(m, x) * (1 + RANK / 2))
    ):
        assert reuse_of(engine_on(own, model), model, PROMPT).cached_tokens == 0


def a_long_reply_is_committed_by_all_when_one_rank_finds_it_due(folder, name):
    model = build_shard(name, group)
    with (
        engine_on(folder / "long" / name / str(RANK), model) as engine,
        mock.patch.object(writer, "WRITE_DELAY_S", 0.001 if RANK else 999),
    ):
        steps = engine.generate_step(PROMPT, max_tokens=70)
        turn = PROMPT + [token for token, _ in itertools.islice(steps, 65)]
        engine.flush()
        assert engine.explain(turn).reuse.cached_tokens == 128
        list(steps)


def a_shared_prefix_is_followed_by_the_same_passes(folder):
    """Rank 0 stores nothing, so the prefix is lent. Rank 1 wants a checkpoint where it is full."""
    model, passes = build_shard("recurrent", group), []
    feed, prompts = MLXRunner.feed, [[*tokens(40), *tokens(300, seed)] for seed in (1, 2)]

    def noted(runner, cache, fed, embeddings=None, cuts=()):
        passes.append([len(fed), list(cuts)])
        assert len(set(map(str, runner.ranks.gather(passes[-1])))) == 1, passes
        return feed(runner, cache, fed, embeddings, cuts)

    engine = CacheEngine(model, tokenizer(), block_size=16, memory_limit=[0, 300_000][RANK])
    with mock.patch.object(MLXRunner, "feed", noted):
        batch = engine.batch_generate(prompts, max_tokens=2, return_logprobs=True)
    assert (batch.reuse[1].cached_tokens, len(passes[-1][1]) > 1) == (40, True)
    for prompt, found in zip(prompts, batch.logprobs, strict=True):
        assert found == pytest.approx(cold(model, prompt, max_tokens=2)[1].max(1), abs=2e-4)


def another_number_of_ranks_is_a_miss_that_says_so(folder):
    with engine_on(folder / "count" / str(RANK), build("llama")) as whole:
        whole.prefill(PROMPT)
    model = build_shard("full attention", group)
    reuse = reuse_of(engine_on(folder / "count" / str(RANK), model), model, PROMPT)
    assert reuse.reason == "its first 70 tokens are stored, but in float32, not float32 on 2 ranks"


def a_pin_that_one_rank_has_no_room_for_fails_on_all(folder):
    model = build_shard("full attention", group)
    engine = CacheEngine(model, memory_limit=[None, 0][RANK])
    with pytest.raises(CacheError, match="cannot pin"):
        engine.prefill(PROMPT, pin=True)
    assert [reuse_of(engine, model, PROMPT).cached_tokens for _ in range(2)] == [0, 0]
    with pytest.raises(CacheError, match="cannot pin"):
        engine._open(PROMPT, {}).pin()
    assert engine._manager.store.pins() == []


class Summed(nn.Module):
    """It has no field that tells of the other rank."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __call__(self, x):
        return mx.distributed.all_sum(self.inner(x))


def the_other_ways_in(folder):
    model, chat = build_shard("recurrent", group), tokenizer()
    expected = cold(model, PROMPT, max_tokens=2)[0]
    if RANK == 0:  # making an engine needs no other rank
        assert CacheEngine(model).config.num_layers == 4
        with CacheEngine(model, chat) as engine, pytest.raises(CacheError, match="several ranks"):
            engine.chat([{"role": "user", "content": "Hi"}])
    for cached in (0, 69):
        responses = list(mlx_cache.stream_generate(model, chat, PROMPT, 2))
        assert (run(responses)[0], responses[-1].reuse.cached_tokens) == (expected, cached)
    with mlx_cache.install() as installed:
        for cached in (0, 69):
            assert run(mlx_lm.stream_generate(model, chat, PROMPT, 2))[0] == expected
            assert installed.last_reuse.cached_tokens == cached
    theirs = PromptCache()
    theirs.fetch_nearest_cache(model, PROMPT)
    assert "is not cached on this way in" in theirs.last_reuse.reason
    hidden = build("llama")
    hidden.layers[0].mlp = Summed(hidden.layers[0].mlp)
    assert "holds no group" in reuse_of(CacheEngine(hidden), hidden, PROMPT).reason


def scoring_after_one_rank_has_lost_its_store(name):
    model = build_shard(name, group)
    engine, prompt, endings = CacheEngine(model), tokens(100), [[5], [6, 7, 8]]
    assert_scores(engine, model, prompt, endings)
    assert assert_scores(engine, model, [*prompt[:-20], 3, 4], endings).cached_tokens >= 68
    if RANK == 1:
        engine._manager.store.clear()
    cached = [assert_scores(engine, model, prompt, endings).cached_tokens for _ in range(2)]
    assert cached == [0, 99]
    assert engine.fetch(prompt, max_skipped=68).reuse.cached_tokens == 68


def check_kinds(folder, *names):
    for name in names:
        every_kind_of_reuse(folder, name)
        scoring_after_one_rank_has_lost_its_store(name)
    return "checked"


def check_everything(folder, *names):
    check_kinds(folder, *names)
    a_read_that_fails_after_the_ranks_have_agreed(folder)
    what_differs_between_ranks_is_never_stored(folder)
    for name in names[:3]:
        what_an_earlier_release_stored_is_checked_by_all(folder, name)
        a_long_reply_is_committed_by_all_when_one_rank_finds_it_due(folder, name)
    a_shared_prefix_is_followed_by_the_same_passes(folder)
    another_number_of_ranks_is_a_miss_that_says_so(folder)
    a_pin_that_one_rank_has_no_room_for_fails_on_all(folder)
    the_other_ways_in(folder)
    return "checked"


def with_even_heads(config):
    """The changes that give two ranks a head each, where the config has only one."""
    endings = ("key_value_heads", "key_heads", "index_heads", "groups")
    changes = {key: 2 for key in config if key.endswith(endings) and config[key] == 1}
    if sparse := config.get("sparse_attention_config"):
        changes["sparse_attention_config"] = sparse | with_even_heads(sparse)
    return changes


def every_architecture(folder):
    """Each that mlx-lm can share out with a tiny config: its way of batching, or why it is not
    cached. The ranks fail alike, since only the config decides whether one can be shared."""
    found = {}
    for name, is_pipeline in itertools.product(ZOO, (False, True)):
        config = ZOO[name]["config"]
        text = config.get("text_config", config)
        even = with_even_heads(text)
        try:
            model = build(name, **({"text_config": text | even} if text is not config else even))
            (model.model.pipeline if is_pipeline else model.shard)(group)
            model(mx.array([[1, 2]]), cache=make_prompt_cache(model))  # never evaluated
            failure = None
        except Exception as error:
            failure = str(error)
        if any(MLXRanks(group).gather(failure)):
            continue
        with engine_on(folder / name / str(is_pipeline), model) as engine:
            turn = [*PROMPT, *ask(engine, model, PROMPT, max_tokens=2)[0], *tokens(20, 1)]
            engine.flush()
            reuses = [reuse_of(engine, model, turn) for _ in range(2)]
            prompts = [[*turn, 5], tokens(3, 2)]
            batch = engine.batch_generate(prompts, max_tokens=2, return_token_ids=True)
            assert batch.token_ids == [cold(model, p, max_tokens=2)[0] for p in prompts], name
            way = batching_verdict(engine._open([1], {}).runner).batching
        key = f"{name}, as a pipeline" if is_pipeline else name
        found[key] = way if reuses[1].cached_tokens == len(turn) - 1 else reuses[1].reason
    return found


def stress(folder, seed, num_requests):
    """Before each request, one rank's store may be damaged, cleared or shrunk."""
    draw, counts = random.Random(int(seed)), Counter()
    model = build_shard(list(SHARDS)[int(seed) % len(SHARDS)], group)
    own, chats = folder / str(RANK), [tokens(40, 1), tokens(40, 1)[:30] + tokens(9, 2)]
    with engine_on(own, model, memory_limit=draw.choice([0, 150_000, None])) as engine:
        for _ in range(int(num_requests)):
            harm, victim = draw.choice([None, None, *_HARMS]), draw.randrange(group.size())
            local = random.Random(draw.random())
            if harm and victim == RANK:
                engine.flush()
                harm(engine._manager.store, own, local)
            chat = draw.choice(chats)
            prompt = chat[: len(chat) - draw.choice([0, 0, 7])] + tokens(draw.choice([0, 12]), 3)
            reply, reuse = ask(engine, model, prompt, max_tokens=2)
            chats.append(prompt + reply)
            is_limited = (reuse.reason or "").startswith("rank")
            counts.update({"answers checked": 1, "hits": reuse.cached_tokens > 0})
            counts.update({"harms": bool(harm), "hits limited by a rank": is_limited})
    return counts


def _damage(store, folder, draw):
    store.shrink(0)
    for path in entry_files(folder):
        if draw.random() < 0.3:
            flip_bit(path, -1)


def _shrink(store, folder, draw):
    store.shrink(int(store.memory.nbytes * draw.random()))
    with contextlib.closing(DiskTier(folder)) as disk:
        nbytes = sum(path.stat().st_size for path in entry_files(folder))
        upkeep.prune(disk.folder, max_nbytes=70_000 + int(nbytes * draw.random()))


_HARMS = [_damage, _shrink, lambda store, *_: store.clear()]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    function, folder, *arguments = sys.argv[1:]
    print(json.dumps(globals()[function](Path(folder), *arguments)))
