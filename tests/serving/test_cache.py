"""The server's stand-ins, driven step by step as its generation thread drives them."""

import contextlib
from types import SimpleNamespace

import pytest

from mlx_cache.runners.mlx_identity import Outline
from mlx_cache.serving.cache import ServerCache
from tests.support import build, tokens


@pytest.fixture
def served():
    provider = SimpleNamespace(model=build("llama"), model_key="key")
    cache = ServerCache(provider)
    assert cache.on_load()
    return cache, provider.model


def open_request(cache, seed):
    prompt = tokens(9, seed)
    return cache.open_request(prompt, prompt, alone=False, num_draft_tokens=0)


def test_replies_that_end_together_are_all_sent_before_any_is_stored(served):
    cache, model = served
    with contextlib.closing(cache._new_batch(model)) as batch:
        for seed in (1, 2):
            open_request(cache, seed)
            batch.insert_segments(None, None, None, max_tokens=[1])
        ended = next(generated for _, generated in iter(batch.next, None) if generated)
        assert [response.finish_reason for response in ended] == ["length"] * 2
        stored = []
        for _ in ended:
            cache.insert_cache()
            stored.append(cache.store.stats()["memory_blocks"])
    assert stored == [0, 2]


def test_overlapping_requests_share_a_walk_and_still_notice_a_new_weight(served, monkeypatch):
    cache, model = served
    walks, walk = [], Outline._walk
    monkeypatch.setattr(Outline, "_walk", lambda outline: walks.append(1) or walk(outline))
    first, second = open_request(cache, 1), open_request(cache, 2)
    assert len(walks) <= 1
    assert first.runner.identity == second.runner.identity
    model.model.norm.weight = model.model.norm.weight * 2
    assert open_request(cache, 3).runner.identity != first.runner.identity
