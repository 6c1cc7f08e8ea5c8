import numpy as np
import pytest

from mlx_cache.engine.drafts import lookup
from mlx_cache.engine.drafts.lookup import LookupDrafter


def after(prompt, reply):
    drafter = LookupDrafter(np.array(prompt, np.int64))
    for token in reply:
        drafter.extend(token)
    return drafter


def test_it_proposes_what_followed_in_the_prompt():
    proposal = after(range(100), [40, 41]).propose(5)
    assert proposal.tokens == [42, 43, 44, 45, 46]
    assert len(proposal.chances) == 5
    assert all(0 < chance < 1 for chance in proposal.chances)


def test_it_proposes_what_followed_in_the_reply():
    assert after([1], [7, 8, 9, 10, 7]).propose(3).tokens == [8, 9, 10]


def test_a_reply_is_expected_to_begin_as_the_last_one_did():
    opening = [1, 2, 3]
    assert after([*opening, 50, 51, 9, 3, 60, *opening], []).propose(2).tokens == [50, 51]


@pytest.mark.parametrize(("prompt", "reply"), [([], []), ([5], []), (range(100), [40, 500])])
def test_it_proposes_nothing_without_a_match(prompt, reply):
    assert after(prompt, reply).propose(8) == ([], [])


def test_it_proposes_nothing_when_asked_for_nothing():
    assert after(range(100), [40, 41]).propose(0) == ([], [])


def test_one_old_long_match_beats_any_number_of_recent_short_ones():
    long = list(range(10, 22))
    prompt = [*long, 77, *[1, long[-1], 88] * 500, 2]
    assert after(prompt, long).propose(1).tokens == [77]


def test_the_majority_decides_between_equal_matches():
    prompt = [1, 5, 70, 2, 5, 70, 3, 5, 70, 4, 5, 80, 6]
    assert after(prompt, [5]).propose(1).tokens == [70]


def test_a_copy_goes_on_at_its_place_after_a_changed_token():
    prompt = [*range(10, 30), *range(100, 200), 22, 99, 1]
    assert after(prompt, [*range(10, 21), 500, 22]).propose(2).tokens == [23, 24]


def test_chances_rise_with_the_match_and_fall_where_sources_part():
    short, long = (after(range(100), range(start, 50)).propose(1) for start in (48, 10))
    assert short.chances[0] < 0.7 < 0.9 < long.chances[0]
    shared = list(range(10, 20))
    chances = after([*shared, 70, 71, *shared, 80, 81], shared[:7]).propose(5).chances
    assert chances[3] < min(chances[2], chances[4]) - 0.15


def test_it_loses_confidence_in_a_reply_that_never_goes_on_as_proposed():
    drafter, chances = after(range(1000), []), []
    for token in range(0, 1000, 7):
        drafter.extend(token)
        chances += drafter.propose(1).chances
    assert chances[-1] < chances[0] / 2


@pytest.mark.parametrize("picture", [-1, -7, -(1 << 32) + 3, -(1 << 62)])
def test_a_picture_is_never_proposed(picture):
    prompt = [1, 2, 3, picture, picture, 4, picture]
    assert after(prompt, []).propose(8).tokens in ([], [4])
    assert after(prompt, [1]).propose(8).tokens == [2, 3]
    assert after(prompt, [1, 2, 3]).propose(8) == ([], [])


@pytest.mark.parametrize("period", [[7], [7, 8, 9]])
def test_a_repetition_is_proposed_past_the_end_of_the_text(period):
    assert after([1], period * 3).propose(12).tokens == (period * 12)[:12]
    proposal = after(period * 30_000, period * 20).propose(12)
    assert proposal.tokens == (period * 12)[:12]
    assert min(proposal.chances) > 0.95


def test_memory_is_known_in_advance_and_a_long_reply_pushes_old_text_out(monkeypatch):
    monkeypatch.setattr(lookup, "_REPLY_ROOM", 64)
    monkeypatch.setattr(lookup, "_MAX_PROMPT_TOKENS", 50)
    drafter = after(range(80), [])
    nbytes = drafter.nbytes
    assert nbytes == LookupDrafter.nbytes_for(80)
    cycle = list(range(100, 137))
    for idx, token in enumerate(cycle * 20):
        drafter.extend(token)
        assert drafter.propose(1).tokens == ([cycle[(idx + 1) % 37]] if idx >= 37 else [])
    drafter.extend(70)
    assert drafter.propose(1).tokens == []
    assert drafter.nbytes == nbytes


def test_the_prompt_is_left_as_it_was():
    prompt = np.array([1, -5, 2, 1])
    LookupDrafter(prompt).extend(3)
    assert prompt.tolist() == [1, -5, 2, 1]
