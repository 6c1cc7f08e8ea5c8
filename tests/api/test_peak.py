"""A request's peak of MLX memory, residents included, is at most twice stock mlx-lm's."""

import contextlib
import functools
import gc
import sys

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.models.cache import BatchKVCache

from mlx_cache import CacheEngine
from mlx_cache.api import resuming
from mlx_cache.bench.tiny import tiny_model
from tests.support import shared, tokenizer, tokens, unseen

WIDE = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 512}


def peaks(*calls):
    gc.collect()
    mx.synchronize()
    weights = mx.get_active_memory()
    for call in calls:
        mx.reset_peak_memory()
        call()
        mx.synchronize()
        yield mx.get_peak_memory() - weights


@pytest.mark.parametrize(
    ("prompts", "size"),
    [
        ([tokens(120, n // 2) + tokens(9, n + 99) for n in range(20)], 2),
        ([tokens(245, n) for n in range(4)], 4),
    ],
    ids=["a queue of pairs", "all at once"],
)
def test_a_batch_cold_and_warm(prompts, size):
    model, chat = tiny_model("llama", **WIDE), tokenizer()
    options = {"max_tokens": 2, "prefill_batch_size": size, "completion_batch_size": size}
    ours = functools.partial(CacheEngine(model, chat).batch_generate, prompts, **options)
    stock, *cached = peaks(
        lambda: mlx_lm.batch_generate(model, chat, prompts, **options), ours, ours
    )
    assert max(cached) <= 1.5 * stock  # with room to spare, so that other shapes stay within twice


def test_a_resumed_batch_has_no_more_rows_than_a_cold_one(monkeypatch):
    sizes, update = [], BatchKVCache.update_and_fetch

    def followed(layer, *rows):
        fetched = update(layer, *rows)
        sizes.append(layer.keys.shape[2])
        return fetched

    monkeypatch.setattr(BatchKVCache, "update_and_fetch", unseen(followed))
    engine = CacheEngine(shared("llama"), tokenizer())
    for more in ([], [], [5, 6, 7]):
        batch = engine.batch_generate([tokens(240) + more, tokens(230, 1)], max_tokens=2)
    assert [reuse.cached_tokens for reuse in batch.reuse] == [240, 229]
    assert set(sizes) == {256}


def test_a_short_prompt_with_kv_bits():
    model, chat, prompt = tiny_model("llama+life"), tokenizer(), tokens(30)
    options = {"max_tokens": 4, "kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 0}
    engine = CacheEngine(model, chat)
    ours = [functools.partial(engine.generate, p, **options) for p in (prompt, [*prompt, 5, 6])]
    stock, *cached = peaks(lambda: mlx_lm.generate(model, chat, prompt, **options), *ours)
    assert engine.last_reuse.cached_tokens == 29
    assert max(cached) <= 1.5 * stock


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_the_weights_are_wired_once_a_request(name, monkeypatch):
    """A CPU has no limit to set, so this follows the blocks in which Metal's would be set.
    One inside another sets the same limit again, which wires nothing."""
    events, wired_limit = [], resuming.wired_limit

    @contextlib.contextmanager
    def followed(*arguments):
        events.append("(")
        try:
            with wired_limit(*arguments):
                yield
        finally:
            events.append(")")

    for module in (resuming, sys.modules["mlx_lm.generate"]):
        monkeypatch.setattr(module, "wired_limit", followed)
    engine = CacheEngine(shared(name), tokenizer())
    for _ in range(2):
        events.clear()
        engine.generate(
            tokens(40), max_tokens=3, prompt_progress_callback=lambda *_: events.append(".")
        )
        assert "".join(events) == "(..(.))"
