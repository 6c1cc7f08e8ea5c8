"""Requests that arrive, share, draft, are cancelled and are suspended at random, each held to a
cold run.

``scripts/stress --overlap`` runs many rounds, and the tests run a few.
"""

import contextlib
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

from mlx_cache.engine import policy
from tests.api.drivers import Server, Submitted
from tests.engine.drafts.support import with_cheap_passes
from tests.support import cold, save_model, shared, tokens

MODELS = ("llama", "gemma3_text", "qwen3_5", "deepseek_v3", "falcon_h1", "mamba2")
_REQUESTS = 12


def with_room_for(scheduler, num_sequences, length):
    """Shrink the bound on memory, which tiny models would never reach."""
    model = scheduler._model
    held, scratch = model.footprint.held(length), model.footprint.scratch(16, length)
    model.bound.shared_nbytes = num_sequences * held + scratch


def overlap(seed, folder):
    """One round, on a server of its own. It raises at a wrong answer."""
    draw, name = random.Random(seed), MODELS[seed % len(MODELS)]
    flags = ["--prefill-step-size", draw.choice([24, 2048]), "--decode-concurrency"]
    flags += [draw.choice([2, 32]), "--batching", draw.choice(["auto", "auto", "padded"])]
    options = {"block_size": 16, "cache_dir": draw.choice([None, folder / "cache"])}
    options["memory_limit"] = draw.choice([None, 0, 200_000])
    if draw.random() < 0.25:
        flags += ["--draft-model", save_model(draw.choice([name, "llama"]), folder / "draft")]
    with (
        with_cheap_passes() if draw.random() < 0.7 else contextlib.nullcontext(),
        contextlib.closing(Server(save_model(name, folder / "model"), *flags, **options)) as server,
        mock.patch.object(policy, "_HEADROOM_TOKENS", 2),
        ThreadPoolExecutor(_REQUESTS) as pool,
    ):
        scheduler = server.scheduler
        if draw.random() < 0.7:
            with_room_for(scheduler, draw.choice([2, 3]), draw.choice([60, 85]))
        seeds = [draw.random() for _ in range(_REQUESTS)]
        requests = list(pool.map(lambda each: _request(scheduler, random.Random(each)), seeds))
        stats = scheduler.stats()
        assert stats["running_requests"] + stats["waiting_requests"] == 0
    counts = Counter(suspensions=stats["suspensions"], **{"shared tokens": stats["shared_tokens"]})
    for each in requests:
        errors = [output for output in each.told if isinstance(output, Exception)]
        assert not errors, f"seed {seed}: {errors}"
        if found := each.tokens:
            prompt = each.job.prompt.tokens.tolist()
            reply, logprobs = cold(shared(name), prompt, max_tokens=len(found))
            assert [token.id for token in found] == reply, f"seed {seed}: a wrong answer"
            np.testing.assert_allclose([t.logprob for t in found], logprobs.max(1), atol=5e-4)
        counts["answers checked"] += bool(found)
        counts["drafted tokens"] += sum(token.is_drafted for token in found)
        counts["cancellations"] += len(found) < each.job.max_tokens
    return counts


def _request(scheduler, draw):
    """Its prompt is a path in a tree, so that prefixes nest and some prompts are the same."""
    sizes = (40, 35, 5)[: draw.randint(1, 3)]
    prompt = [token for size in sizes for token in tokens(size, size + draw.randrange(2))]
    how = {"salt": draw.choice([None, None, None, "a"]), "stores": draw.random() < 0.85}
    submitted = Submitted(prompt, draw.choice([1, 5, 45, 70]), **how)
    time.sleep(draw.choice([0, draw.uniform(0, 0.3)]))
    scheduler.submit(submitted.job)
    if draw.random() < 0.3:
        time.sleep(draw.uniform(0, 0.1))
        scheduler.cancel(submitted.job)
    assert submitted.job.released.wait(120), "a request hangs"
    return submitted
