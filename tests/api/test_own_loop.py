"""``fetch`` and ``commit`` around a caller's own loop, as the guide shows it."""

import re

import mlx.core as mx
import numpy as np
import pytest

from mlx_cache import CacheEngine, InputError
from tests.support import LAYOUTS, ROOT, plain_logprobs, prefilled, shared, tokenizer, tokens

SECTION = (ROOT / "docs/guide.md").read_text().partition("## Run your own loop")[2]
EXAMPLE = re.search(r"```python\n(.*?)```", SECTION, re.DOTALL)[1]


@pytest.mark.parametrize("name", [*LAYOUTS, "mamba"])
def test_the_guides_loop_resumes_behind_shared_examples_and_gives_every_logit(name):
    model, examples, cached = shared(name), tokens(215), []
    engine = CacheEngine(model)
    scope = {"model": model, "engine": engine, "tokenizer": tokenizer(), "prompt": "Some text."}
    exec(EXAMPLE, scope)
    for seed in (1, 2, 3, 3):
        prompt = examples + tokens(45, seed)
        logits = scope["last_logits"](prompt, 5)[0]
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        np.testing.assert_allclose(logprobs, plain_logprobs(model, prompt)[-5:], atol=2e-4)
        cached.append(engine.last_reuse.cached_tokens)
    assert cached[0] == 0
    assert cached[1] >= 256 - 64
    assert cached[2:] == [215, 255]


def test_the_reason_speaks_only_of_what_lies_within_the_cap():
    prompt, reasons = tokens(60), []
    for name in ("llama", "qwen3_next"):
        engine = CacheEngine(shared(name))
        engine.commit(prompt, prefilled(shared(name), prompt))
        for cap in (0, 40):
            reasons.append(engine.fetch(prompt, max_skipped=cap).reuse.reason)
    assert reasons == [
        "asked to skip at most 0 tokens",
        "asked to skip at most 40 tokens",
        "asked to skip at most 0 tokens",
        "no checkpoint near token 40, so resumed at 0",
    ]
    with pytest.raises(InputError, match="max_skipped"):
        engine.fetch(prompt, max_skipped=-1)


def test_there_is_no_stop_where_a_cut_would_change_the_state():
    engine = CacheEngine(shared("plamo3"))
    assert engine.fetch(tokens(5)).stops == (4,)
    assert engine.fetch(tokens(200)).stops == ()


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_no_two_stops_are_more_than_a_prefill_step_apart(name):
    stops = CacheEngine(shared(name)).fetch(tokens(9000)).stops
    assert max(after - before for before, after in zip((0, *stops), stops, strict=False)) <= 2048
