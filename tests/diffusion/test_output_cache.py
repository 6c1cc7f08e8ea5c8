import math

import mlx.core as mx
import pytest

from mlx_cache.diffusion import CachedDenoiser, ChunkOutputCache
from mlx_cache.errors import InputError


def computed_steps(cache, levels, chunk_id=0):
    steps = []
    for step, level in enumerate(levels):
        if not cache.should_reuse(chunk_id, step, mx.full((4,), level)):
            cache.update_residual(chunk_id, mx.array([float(step)]))
            steps.append(step)
    return steps


def test_drift_adds_up_from_step_to_step_and_starts_again_when_computed():
    cache = ChunkOutputCache(0.25, warmup=0)
    assert computed_steps(cache, [1.1**step for step in range(8)]) == [0, 3, 6]
    assert (cache.steps_computed, cache.steps_total) == (3, 8)
    assert computed_steps(cache, [1.0, 1.1] * 4) == [0, 3, 6]  # there and back is not standing


def outputs_given(cache, output_at, num_steps):
    """Which steps were computed, and every step's output. The features never change."""
    denoise, computed = CachedDenoiser(lambda _, step: output_at(step), cache), []
    outputs = []
    for step in range(num_steps):
        before = cache.steps_computed
        outputs.append(denoise(mx.ones(1), step, step=step).item())
        computed += [step] * (cache.steps_computed - before)
    return computed, outputs


def test_with_no_threshold_every_other_step_is_predicted():
    cache = ChunkOutputCache(num_steps=50, extrapolate=True)
    computed, outputs = outputs_given(cache, lambda step: mx.array([3.0 * step]), 50)
    assert computed == [0, 1, 2, 3, *range(4, 50, 2), 49]
    assert outputs == [3.0 * step for step in range(50)]


def test_with_no_threshold_the_steps_may_have_gaps():
    cache = ChunkOutputCache(warmup=0, extrapolate=True)
    denoise = CachedDenoiser(lambda _, step: mx.array([3.0 * step]), cache)
    outputs = [denoise(mx.ones(1), step, step=step).item() for step in range(0, 180, 20)]
    assert outputs == [3.0 * step for step in range(0, 180, 20)]
    assert cache.steps_computed == 6


def test_with_no_threshold_and_no_extrapolation_the_output_is_held():
    _, outputs = outputs_given(ChunkOutputCache(warmup=0), lambda step: mx.array([1.0 * step]), 7)
    assert outputs == [0, 1, 2, 2, 4, 4, 6]


@pytest.mark.parametrize("output_at", [lambda step: (-1.0) ** step, lambda _: math.nan])
def test_an_output_that_keeps_turning_is_never_predicted(output_at):
    cache = ChunkOutputCache(warmup=0, extrapolate=True)
    assert outputs_given(cache, lambda step: mx.array([output_at(step)]), 9)[0] == list(range(9))


def test_the_step_after_a_turn_is_computed():
    cache = ChunkOutputCache(warmup=0, extrapolate=True)
    computed, _ = outputs_given(cache, lambda step: mx.array([abs(step - 4.0)]), 12)
    assert computed == [0, 1, 2, 4, 6, 7, 9, 11]


def test_the_warmup_and_the_last_step_are_computed():
    assert computed_steps(ChunkOutputCache(1, warmup=3), [1.0] * 8) == [0, 1, 2]
    assert computed_steps(ChunkOutputCache(1, warmup=3, num_steps=8), [1.0] * 8) == [0, 1, 2, 7]


@pytest.mark.parametrize(("threshold", "level"), [(0, 1.0), (1, math.nan)])
def test_nothing_is_reused_at_threshold_zero_or_without_a_measure(threshold, level):
    assert computed_steps(ChunkOutputCache(threshold, warmup=0), [level] * 3) == [0, 1, 2]


def test_nothing_is_reused_without_a_residual():
    cache = ChunkOutputCache(1, warmup=0)
    assert not any(cache.should_reuse(0, step, mx.ones(2)) for step in range(3))
    assert cache.get_residual(0) is None


def test_chunks_decide_alone_and_are_forgotten_alone():
    cache = ChunkOutputCache(0.25, warmup=0)
    assert computed_steps(cache, [1.0, 1.0, 1.0], "still") == [0]
    assert computed_steps(cache, [1.0, 2.0, 4.0], "moving") == [0, 1, 2]
    cache.forget("still")
    assert cache.get_residual("still") is None
    assert cache.get_residual("moving").item() == 2
    cache.reset_if_enabled()
    assert cache.get_residual("moving") is None


def test_a_disabled_cache_keeps_nothing():
    cache = ChunkOutputCache(1, warmup=0)
    cache.enabled = False
    assert computed_steps(cache, [1.0] * 3) == [0, 1, 2]
    assert cache.get_residual(0) is None


@pytest.mark.parametrize(("extrapolate", "expected"), [(False, 3), (True, 5)])
def test_an_output_is_held_or_follows_its_line(extrapolate, expected):
    cache = ChunkOutputCache(0.25, warmup=0, extrapolate=extrapolate)
    assert computed_steps(cache, [1.1**step for step in range(6)]) == [0, 3]
    assert cache.get_residual(0).item() == expected


def test_the_callers_writes_do_not_reach_the_cache():
    cache, x, output = ChunkOutputCache(0.5, warmup=0), mx.ones(2), mx.ones(2)
    cache.should_reuse(0, 0, x)
    cache.update_residual(0, output)
    output *= 2
    reused = cache.get_residual(0)
    reused *= 3
    x += 1
    assert cache.get_residual(0).tolist() == [1, 1]
    assert not cache.should_reuse(0, 1, x)


def test_a_change_of_shape_is_refused_until_a_new_run():
    cache = ChunkOutputCache()
    computed_steps(cache, [1.0])
    with pytest.raises(InputError, match=r"features .* changed shape mid-run, from \(4,\) to \(1,"):
        cache.should_reuse(0, 1, mx.ones(1))
    with pytest.raises(InputError, match=r"output .* changed shape mid-run"):
        cache.update_residual(0, mx.ones(3))
    assert not cache.should_reuse(0, 0, mx.ones(1))
    assert cache.get_residual(0) is None


@pytest.mark.parametrize(
    ("name", "value"),
    [("threshold", -0.1), ("threshold", math.nan), ("warmup", -1), ("num_steps", 0)],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InputError, match=f"{name} must be .* not {value!r}"):
        ChunkOutputCache(**{name: value})
