import gc

import mlx.core as mx
import pytest
from mlx_lm.sample_utils import make_sampler

from mlx_cache.diffusion import ChunkOutputCache, FeatureCache, generate
from mlx_cache.errors import InputError
from tests.diffusion.tiny import MASK

PROMPTS = [[1, 2, 3, 4, 5, 6, 7], [8, 9]]


def disabled():
    cache = FeatureCache(100, 100, 100, 0)
    cache.enabled = False
    return cache


@pytest.mark.parametrize("cfg_scale", [0, 2])
def test_intervals_of_one_and_a_disabled_cache_change_nothing(llada2, cfg_scale):
    def run(cache):
        return generate(llada2, PROMPTS, max_tokens=12, cache=cache, cfg_scale=cfg_scale)

    expected = run(None)
    assert run(FeatureCache(1, 1, 1, 0.25)) == expected
    assert run(disabled()) == expected
    assert run(FeatureCache(100, 100, 100, 0)) != expected


def test_a_batch_fills_each_template_as_it_would_alone(llada2):
    templates = [[MASK, 5, MASK, MASK, 9, MASK, MASK], [3, MASK, 4, 4, 4, 4, MASK]]
    options = {"block_length": 4, "tokens_per_step": 2}
    filled = generate(llada2, PROMPTS, templates=templates, **options)
    for prompt, template, response in zip(PROMPTS, templates, filled, strict=True):
        assert [response] == generate(llada2, [prompt], templates=[template], **options)
        assert MASK in template
        assert MASK not in response
        assert all(old in (MASK, new) for old, new in zip(template, response, strict=True))


def test_steps_follow_tokens_per_step_and_the_models_blocks(llada2):
    widths = []

    def sampler(logprobs):
        widths.append(len(logprobs))
        return logprobs.argmax(axis=-1)

    generate(llada2, [[1, 2]], max_tokens=9, block_length=5, tokens_per_step=2, sampler=sampler)
    assert widths == [3, 1, 5, 3, 1, 1]


def test_sampling_is_seeded_and_never_draws_the_mask(llada2):
    def run(seed):
        mx.random.seed(seed)
        sampler = make_sampler(temp=100.0)
        return generate(llada2, [[1]] * 16, max_tokens=32, tokens_per_step=32, sampler=sampler)

    assert run(0) == run(0) != run(1)
    assert {token for response in run(0) for token in response} == set(range(MASK))


def test_a_request_leaves_nothing_in_the_cache(llada2):
    cache = FeatureCache()
    first = generate(llada2, PROMPTS, max_tokens=8, cache=cache)
    rows = cache.rows_computed
    mx.synchronize()
    gc.collect()
    held = mx.get_active_memory()
    generate(llada2, [[4] * 100], max_tokens=5, cache=cache)
    mx.synchronize()
    assert mx.get_active_memory() - held < 4096  # one layer's keys are 13,440 bytes
    assert generate(llada2, PROMPTS, max_tokens=8, cache=cache) == first
    assert cache.rows_computed == rows


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([1, 2], {"max_tokens": 2}, "prompts must be a batch"),
        ([], {"max_tokens": 2}, "prompts must be a batch"),
        ("text", {"max_tokens": 2}, "a token in prompts must be an integer"),
        ([[-1]], {"max_tokens": 2}, "a token in prompts must be"),
        ([[1]], {}, "either max_tokens"),
        ([[1]], {"max_tokens": 2, "templates": [[MASK]]}, "either max_tokens"),
        ([[1]], {"max_tokens": 0}, "max_tokens must be"),
        ([[1]], {"max_tokens": 2, "block_length": 0}, "block_length must be"),
        ([[1]], {"max_tokens": 2, "tokens_per_step": 0}, "tokens_per_step must be"),
        ([[1]], {"max_tokens": 2, "cfg_scale": -1}, "cfg_scale must be"),
        ([[1]], {"max_tokens": 2, "cache": ChunkOutputCache()}, "must be a FeatureCache"),
        ([[1]], {"templates": [[MASK], [MASK]]}, "1 prompts but 2 templates"),
        ([[1], [2]], {"templates": [[MASK], [MASK, 1]]}, "must share one length"),
    ],
)
def test_bad_input_is_named(llada2, prompts, options, message):
    with pytest.raises(InputError, match=message):
        generate(llada2, prompts, **options)
