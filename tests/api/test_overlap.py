"""Calls of ``generate`` from several threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_cache import CacheEngine
from mlx_cache.reuse import overlap
from tests.server.support import until
from tests.support import ask, shared, tokens

PROMPTS = [[*tokens(300), seed, *tokens(9, seed)] for seed in range(1, 7)]


def hold_until_awaited(started):
    """A progress callback that keeps its prefill running until another thread waits for it."""

    def on_step(done, total):
        if not started.is_set():
            started.set()
            until(lambda: overlap._prefills[0].is_awaited)

    return on_step


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5"])
def test_a_shared_prefix_is_prefilled_once(name):
    model, started = shared(name), threading.Event()
    engine = CacheEngine(model)
    with ThreadPoolExecutor(6) as pool:
        on_step = hold_until_awaited(started)
        first = pool.submit(ask, engine, model, PROMPTS[0], prompt_progress_callback=on_step)
        assert started.wait(60)
        others = list(pool.map(lambda prompt: ask(engine, model, prompt)[1], PROMPTS[1:]))
    assert first.result()[1].cached_tokens == 0
    assert all(reuse.cached_tokens >= len(PROMPTS[0]) - 16 for reuse in others)


def test_a_prefill_that_fails_lets_the_others_go_on():
    model, started = shared("llama"), threading.Event()
    engine, hold = CacheEngine(model), hold_until_awaited(started)

    def fail(done, total):
        hold(done, total)
        raise LookupError

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ask, engine, model, PROMPTS[0], prompt_progress_callback=fail)
        assert started.wait(60)
        assert ask(engine, model, PROMPTS[1])[1].cached_tokens == 0
    assert isinstance(first.exception(), LookupError)


def test_a_call_from_a_progress_callback_does_not_wait_for_its_own_thread():
    model, inner = shared("llama"), []
    engine = CacheEngine(model)

    def on_step(done, total):
        if not inner:
            inner.append(ask(engine, model, PROMPTS[1])[1])

    ask(engine, model, PROMPTS[0], prompt_progress_callback=on_step)
    assert inner[0].cached_tokens == 0
