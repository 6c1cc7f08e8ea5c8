import numpy as np
import pytest

from mlx_cache.engine.drafts.following import FollowingDrafter

TEXT = list(range(1000, 2000))


def after(reply, expected=TEXT):
    drafter = FollowingDrafter(expected)
    for token in reply:
        drafter.extend(token)
    return drafter


def test_it_is_confident_from_the_first_token():
    tokens, chances = after([]).propose(31)
    assert tokens == TEXT[:31]
    assert min(chances) > 0.95


def test_an_unlikely_text_is_trusted_once_it_has_matched():
    drafter = FollowingDrafter(TEXT, is_likely=False)
    for token in TEXT[:3]:
        drafter.extend(token)
    assert np.cumprod(drafter.propose(31).chances).sum() < 3
    for token in TEXT[3:30]:
        drafter.extend(token)
    assert min(drafter.propose(31).chances) > 0.95


@pytest.mark.parametrize(
    ("difference", "resumes_at"),
    [
        ([1], 51),  # a replacement
        ([1, 2, 3], 53),
        ([1, 2, 3, TEXT[50]], 51),  # an insertion
        ([*range(300), TEXT[50]], 51),
        ([TEXT[55]], 56),  # a deletion
        (TEXT[700:703], 703),
        ([1, 2, *TEXT[90:92]], 92),
        (TEXT[10:13], 13),  # a repetition
    ],
)
def test_it_finds_its_place_after_a_difference(difference, resumes_at):
    assert after(TEXT[:50] + difference).propose(3).tokens == TEXT[resumes_at : resumes_at + 3]


def test_one_token_from_far_away_does_not_move_it():
    assert after([*TEXT[:50], TEXT[700]]).propose(1).tokens == [TEXT[51]]


def test_it_takes_the_nearest_of_equal_places():
    expected = [token for line in range(2000) for token in (1, 2, 3, 4, 100 + line)]
    assert after([*expected[:5000], 7, 7, 1, 2, 3], expected).propose(2).tokens == [4, 1100]


def test_it_loses_confidence_in_another_sample_and_regains_it():
    rng = np.random.default_rng(0)
    expected = rng.integers(0, 200, 1000).tolist()
    drafter = after(expected[:3] + rng.integers(0, 200, 40).tolist(), expected)
    assert drafter.propose(1).chances[0] < 0.1
    for token in expected[300:400]:
        drafter.extend(token)
    tokens, chances = drafter.propose(4)
    assert tokens == expected[400:404]
    assert min(chances) > 0.95


def test_it_learns_that_differences_are_replacements():
    reply = [7 if idx % 20 == 19 else token for idx, token in enumerate(TEXT[:200])]
    assert min(after(reply).propose(16).chances) > 0.85


@pytest.mark.parametrize(
    ("reply", "num_accepted"),
    [
        (TEXT, 1000),
        (TEXT + TEXT, 1000),
        (TEXT[:2], 2),
        ([], 0),
        ([*TEXT[:50], 1, *TEXT[51:]], 999),
        ([*TEXT[:50], 1, 2, *TEXT[50:]], 1000),
        (TEXT[:50] + TEXT[600:], 450),
        ([1, TEXT[3], 2, TEXT[9], 4], 0),
    ],
)
def test_it_counts_the_expected_tokens_that_appeared(reply, num_accepted):
    drafter = after(reply)
    assert (drafter.num_accepted, drafter.num_rejected) == (num_accepted, 1000 - num_accepted)


def test_it_proposes_nothing_past_the_end_or_a_picture():
    assert after([1], [1, 2, -5, 3]).propose(8).tokens == [2]
    assert after([1, 2, 9, 9], [1, 2]).propose(8) == ([], [])
    assert after([1], []).propose(8) == ([], [])
