import random

import mlx.core as mx
import pytest

from mlx_cache.diffusion import FeatureCache, MaskedDenoiser, generate
from tests.diffusion import tiny

PROMPTS = [[1, 2, 3, 4, 5, 6, 7, 8, 9], [8, 9], []]


@pytest.mark.parametrize(
    ("prompts", "cache", "cfg_scale"),
    [(PROMPTS[:1], None, 0), (PROMPTS, None, 1.5), (PROMPTS, FeatureCache(1, 1, 1), 0)],
)
def test_kept_blocks_give_the_whole_canvass_logits_in_any_order(llada2, prompts, cache, cfg_scale):
    options = {"block_length": 4, "cfg_scale": cfg_scale}
    windowed = MaskedDenoiser(llada2, prompts, cache=cache, **options)
    whole = MaskedDenoiser(llada2, prompts, **options)
    draw, responses = random.Random(0), [[tiny.MASK] * 14 for _ in prompts]
    # Forwards, backwards, and twice with an edit of a finished block.
    wanted, edits = [0, 1, 4, 5, 9, 9, 12, 5, 6, 12, 13], {4: 1, 9: 2}
    for step, row in enumerate(wanted):
        rows = mx.array([[max(0, row - i)] for i in range(len(prompts))])
        expected = whole(responses)[mx.arange(len(prompts))[:, None], rows]
        assert mx.allclose(windowed(responses, rows), expected, atol=1e-4), step
        for response, [own] in zip(responses, rows.tolist(), strict=True):
            response[edits.get(step, own)] = draw.randrange(62)


@pytest.mark.parametrize("cfg_scale", [0, 1])
def test_the_feature_caches_loss_does_not_outlive_a_block(llada2, cfg_scale):
    options = {"block_length": 4, "cfg_scale": cfg_scale}
    lossy = MaskedDenoiser(llada2, [[1] * 6], cache=FeatureCache(100, 100, 100, 0.25), **options)
    whole = MaskedDenoiser(llada2, [[1] * 6], **options)
    response = [tiny.MASK] * 10
    for row in range(10):
        logits = lossy([response], mx.array([[row]]))
        is_exact = mx.allclose(logits[0, 0], whole([response])[0, row], atol=1e-4).item()
        assert is_exact == (row in (0, 2, 6)), row
        response[row] = row + 10


def counting_rows():
    model, seen = tiny.llada2(), []
    layer = model.layers[-1]
    layer.mlp = lambda x, mlp=layer.mlp: seen.append(x.shape[1]) or mlp(x)
    head = model.language_model.lm_head
    head.bias = mx.where(mx.arange(64) >= 62, -1e4, 0.0)  # theirs may emit a mask, and ends at 62
    return model, seen


def test_a_step_runs_one_block_and_its_first_also_finishes_the_one_before():
    model, seen = counting_rows()
    generate(model, PROMPTS[:1], max_tokens=7, block_length=4)
    assert seen == [12, 4, 4, 8, 4, 4, 4]
    seen.clear()
    cache = FeatureCache()
    generate(model, PROMPTS[:1], max_tokens=7, block_length=4, cache=cache)
    assert seen == [12, 8, 1, 1, 1]  # a quarter of the first block's three rows is none
    assert cache.rows_total == 3 * 40


@pytest.mark.parametrize("threshold", [1.0, 0.1])
def test_mlx_vlms_tokens_come_in_fewer_passes_and_rows(threshold):
    model, seen = counting_rows()
    options = {"block_length": 4, "threshold": threshold}
    prompt = mx.array(PROMPTS[:1])
    theirs = model.language_model.generate(prompt, gen_length=11, steps=4, **options).tolist()
    passes, rows = len(seen), sum(seen)
    seen.clear()
    assert generate(model, prompt, max_tokens=11, **options) == theirs
    assert len(seen) < passes
    assert sum(seen) < rows
    assert (len(seen) == 11) == (threshold == 1)


def test_a_stop_token_ends_the_response_and_the_work():
    model, seen = counting_rows()
    [whole] = generate(model, PROMPTS[:1], max_tokens=15, block_length=4)
    seen.clear()
    [cut] = generate(model, PROMPTS[:1], max_tokens=15, block_length=4, stop_tokens=[whole[4]])
    assert cut == whole[: whole.index(whole[4])]
    assert len(seen) <= 7


def test_a_batch_of_uneven_prompts_runs_no_finished_block_again():
    model, seen = counting_rows()
    generate(model, [[1] * 8, [1] * 9], max_tokens=16, block_length=4)
    assert max(seen[1:]) <= 8
