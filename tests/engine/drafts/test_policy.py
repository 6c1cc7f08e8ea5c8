import numpy as np
import pytest

from mlx_cache.engine.drafts.drafter import Drafter, Proposal
from mlx_cache.engine.drafts.following import FollowingDrafter
from mlx_cache.engine.drafts.lookup import LookupDrafter
from mlx_cache.engine.drafts.policy import Drafts, PassCosts, best_draft_size

LARGE = PassCosts(((2, 1.04), (9, 3.93), (13, 4.96), (32, 5.12), (33, 9.7)))
SMALL = PassCosts(((2, 1.69), (3, 2.38), (4, 3.09), (8, 5.91), (16, 6.14)))


class Constant(Drafter):
    def __init__(self, token, chances):
        self.proposal, self.num_asked = Proposal([token] * len(chances), chances), 0

    def extend(self, token):
        pass

    def propose(self, max_tokens):
        self.num_asked += 1
        return self.proposal


def test_costs_are_interpolated():
    assert [SMALL.of(width) for width in (1, 2, 6, 16, 32)] == pytest.approx(
        [1, 1.69, 4.5, 6.14, 12.28]
    )


@pytest.mark.parametrize(
    ("chances", "costs", "num_tokens"),
    [
        ([], LARGE, 0),
        ([0.05] * 40, LARGE, 0),
        ([0.3] * 40, LARGE, 1),
        ([0.3] * 40, SMALL, 0),
        ([0.99] * 40, LARGE, 31),
        ([0.99] * 40, SMALL, 15),
        ([0.99] * 12 + [0.0] * 20, LARGE, 12),
        ([1.0] * 40, PassCosts(()), 0),
        ([1.0] * 40, PassCosts(((8, 8.0),)), 0),
    ],
)
def test_the_size_with_the_most_tokens_for_its_cost_is_picked(chances, costs, num_tokens):
    assert best_draft_size(chances, costs).num_tokens == num_tokens


def test_a_draft_has_to_beat_the_least_rate_and_fit_the_limit():
    drafts = Drafts([Constant(7, [1.0] * 31)], LARGE)
    assert drafts.choose(100, least_rate=6.0) == [7] * 31
    assert drafts.choose(100, least_rate=6.5) == []
    assert drafts.choose(20) == [7] * 20
    assert drafts.choose(0) == drafts.choose(-1) == []


def test_the_best_drafter_is_chosen_and_each_is_asked_once_a_token():
    drafters = [Constant(1, [0.5]), Constant(2, [0.9]), Constant(3, [0.7]), Constant(4, [])]
    drafts = Drafts(drafters, LARGE)
    assert drafts.choose(8) == [2]
    drafts.is_promising()
    assert [each.num_asked for each in drafters] == [1] * 4


def test_costs_can_be_given_later():
    drafts = Drafts([FollowingDrafter(range(100))], PassCosts(()))
    assert (drafts.is_promising(), drafts.choose(99)) == (False, [])
    drafts.costs = SMALL
    assert (drafts.is_promising(), drafts.choose(99)) == (True, list(range(15)))


def test_no_drafter_makes_no_draft():
    drafts = Drafts([], LARGE)
    drafts.extend(1)
    assert (drafts.is_promising(), drafts.choose(8)) == (False, [])


def test_a_token_is_not_waited_for_if_nothing_can_follow_it():
    assert not Drafts([Constant(7, [0.99])], LARGE).is_promising()
    assert Drafts([Constant(7, [0.99, 0.99])], LARGE).is_promising()


@pytest.mark.parametrize("costs", [LARGE, SMALL])
def test_it_stops_waiting_and_drafting_in_a_reply_that_is_sampled_at_random(costs):
    prompt, stored, reply = np.random.default_rng(0).integers(0, 500, (3, 1000))
    drafts = Drafts([LookupDrafter(prompt), FollowingDrafter(stored)], costs)
    attempts = []
    for token in reply.tolist():
        is_promising = drafts.is_promising()
        drafts.extend(token)
        attempts.append(is_promising or bool(drafts.choose(99)))
    assert attempts[0]
    assert np.mean(attempts[500:]) < 0.1


def test_a_draft_stops_before_the_end_of_the_reply():
    drafts = Drafts([FollowingDrafter(range(100))], LARGE, end_tokens={25, 20})
    assert drafts.choose(99) == list(range(20))
    for token in range(20):
        drafts.extend(token)
    assert (drafts.is_promising(), drafts.choose(99)) == (False, [])
