"""The size of steps and the estimate of the time saved, against a model whose costs are known."""

import pytest

from mlx_cache.engine.pace import Pace

TRIAL = [(0, 1, 5.0), (0, 8, 1.0)]  # it ends at the first slow pass, and the first loads kernels


def cold_s(num_tokens, start=0):
    """A fixed cost for a pass, a cost for each token, and attention's."""
    return 0.2 + 0.008 * num_tokens + 1e-6 * num_tokens * (start + num_tokens / 2)


def claimed_s(steps, num_tokens):
    pace = Pace()
    for start, width, slowdown in steps:
        pace.observe(width, start + width, slowdown * cold_s(width, start))
    return pace.saved_s(num_tokens)


@pytest.mark.parametrize(
    "steps",
    [
        [],
        TRIAL,
        [*TRIAL, (0, 200, 1.0)],  # the first request after the start
        [*TRIAL, (0, 200, 1.0), (0, 300, 4.0), (0, 300, 3.0)],  # the machine was busy for a while
        [
            *TRIAL,
            *((5000 + 100 * turn, 12, 1.0) for turn in range(50)),
        ],  # short turns of a chat, after a restart
    ],
)
@pytest.mark.parametrize("num_tokens", [0, 3, 200, 2000, 30_000])
def test_no_more_is_claimed_than_the_prefill_would_take(steps, num_tokens):
    assert 0 <= claimed_s(steps, num_tokens) <= 1.1 * cold_s(num_tokens)


@pytest.mark.parametrize("num_tokens", [200, 2000])
def test_after_one_ordinary_prefill_the_claim_is_close(num_tokens):
    found = claimed_s([*TRIAL, (0, 200, 1.0)], num_tokens)
    assert found == pytest.approx(cold_s(num_tokens), rel=0.1)


def test_before_any_it_claims_what_the_trial_took():
    assert claimed_s(TRIAL, 2000) == pytest.approx(cold_s(8))


STEP_COSTS = {
    "full attention": lambda width, start: 0.02 + 1e-3 * width + 1e-7 * width * (start + width),
    "a window": lambda width, _: 2e-7 * width * (width + 128),
    "recurrent": lambda width, _: 0.02 + 1e-3 * width,
}


def step_times(step_s, earlier_ends):
    """Of a long prompt's steps, after short turns of other chats that ended at those positions."""
    pace, position, times = Pace(), 0, []
    for end in earlier_ends:
        pace.observe(128, end, step_s(128, end - 128))
    while position < 12_000:
        width = pace.tokens_per_s(position, 0.5) // 2
        times.append(step_s(width, position))
        position += width
        pace.observe(width, position, times[-1])
    return times


@pytest.mark.parametrize("kind", STEP_COSTS)
@pytest.mark.parametrize("earlier_ends", [[128], [128, 3000, 6000, 12_000]])
def test_steps_stay_within_the_time_and_use_much_of_it(kind, earlier_ends):
    times = step_times(STEP_COSTS[kind], earlier_ends)
    assert max(times) <= 0.5
    assert sum(times) / len(times) >= 0.2
