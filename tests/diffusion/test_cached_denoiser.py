import mlx.core as mx
import pytest

from mlx_cache.diffusion import CachedDenoiser, ChunkOutputCache, FeatureCache
from mlx_cache.errors import InputError
from tests.diffusion import tiny

STEPS = 20


def sample(transformer, inputs, cache):
    """Guided Euler sampling, and the branch of each real call. No cache means no wrapper."""
    calls = []

    def counted(x, text, **options):
        calls.append("guided" if text is inputs["encoder_hidden_states"] else "unguided")
        return transformer(x, text, img_ids=inputs["img_ids"], txt_ids=inputs["txt_ids"], **options)

    denoiser = CachedDenoiser(counted, cache, embed=transformer.x_embedder) if cache else counted
    x = mx.random.normal((1, 16, 8), key=mx.random.key(0))
    for step in range(STEPS):
        guided, unguided = (
            denoiser(
                x, text, timestep=1 - step / STEPS, **({"step": step, "branch": i} if cache else {})
            )
            for i, text in enumerate([inputs["encoder_hidden_states"], mx.zeros((1, 3, 12))])
        )
        x -= (guided + 0.5 * (guided - unguided)) / STEPS
    return x, calls


def test_flux2_is_exact_at_threshold_zero_and_when_disabled():
    transformer, inputs = tiny.flux2()
    expected, _ = sample(transformer, inputs, None)
    disabled = ChunkOutputCache(10)
    disabled.enabled = False
    for cache in (ChunkOutputCache(0, extrapolate=True), disabled):
        assert mx.array_equal(sample(transformer, inputs, cache)[0], expected)


def test_flux2_is_really_skipped_and_stays_close():
    transformer, inputs = tiny.flux2()
    expected, _ = sample(transformer, inputs, None)
    cache = ChunkOutputCache(0.08, warmup=2, num_steps=STEPS)
    output, calls = sample(transformer, inputs, cache)
    assert len(calls) == cache.steps_computed <= STEPS
    assert calls.count("guided") == calls.count("unguided")
    assert 0 < mx.linalg.norm(output - expected) / mx.linalg.norm(expected) < 0.1
    assert mx.array_equal(sample(transformer, inputs, cache)[0], output)  # step 0 starts afresh


def test_each_chunk_and_branch_gets_its_own_output_back():
    denoiser = CachedDenoiser(mx.add, ChunkOutputCache(1, warmup=0))
    names = [{"chunk": chunk, "branch": branch} for chunk in range(2) for branch in "ab"]
    for number, name in enumerate(names):
        denoiser(mx.ones(1), number, step=0, **name)
    assert [denoiser(mx.ones(1), 99, step=1, **name).item() for name in names] == [1, 2, 3, 4]


def test_the_cache_watches_the_embedded_input():
    for embed, expected in [(None, 5), (mx.ones_like, 1)]:
        denoiser = CachedDenoiser(mx.abs, ChunkOutputCache(0.1, warmup=0), embed)
        denoiser(mx.array(1.0), step=0)
        assert denoiser(mx.array(5.0), step=1).item() == expected


def test_two_branches_under_one_name_are_refused():
    denoiser = CachedDenoiser(mx.abs, ChunkOutputCache(1, warmup=0))
    for step in (0, 0, 1):
        denoiser(mx.ones(1), step=step)
    with pytest.raises(InputError, match="step 1 after step 1: give each guidance branch"):
        denoiser(mx.ones(1), step=1)


def test_the_wrong_kind_of_cache_or_output_is_named():
    with pytest.raises(InputError, match="must be an OutputCache or None, not FeatureCache"):
        CachedDenoiser(mx.abs, FeatureCache())
    with pytest.raises(InputError, match="one array, not a tuple"):
        CachedDenoiser(lambda x: (x, x), ChunkOutputCache())(mx.ones(1), step=0)
