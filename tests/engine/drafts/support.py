"""A drafter that knows the right reply, and is wrong at random places."""

import random
from unittest import mock

from mlx_cache.engine.drafts import speculation, trial
from mlx_cache.engine.drafts.drafter import Drafter, Proposal
from mlx_cache.engine.drafts.policy import PassCosts

CHEAP_PASSES = PassCosts(((32, 1.0),))


class Spoiled(Drafter):
    def __init__(self, reply, seed, widest=20):
        self._reply, self._draw, self._widest = list(reply), random.Random(seed), widest

    def extend(self, token):
        del self._reply[:1]

    def propose(self, max_tokens):
        draw = self._draw
        right = self._reply[: min(max_tokens, draw.randint(0, self._widest))]
        drafted = [token if draw.random() < 0.85 else draw.randrange(3, 200) for token in right]
        return Proposal(drafted, [0.99] * len(drafted))


def with_cheap_passes():
    """The policy then drafts wherever it has a guess, however fast this machine is."""

    def measure(verdict, runner, room_nbytes=0):
        verdict.try_out(runner)
        verdict.costs, verdict.drafting_cost = CHEAP_PASSES, 0.0

    def start(verdict, *args, **keywords):
        begin(verdict, *args, **keywords)
        verdict.costs = CHEAP_PASSES

    begin = trial.DraftVerdict.__init__
    return mock.patch.multiple(trial.DraftVerdict, measure=measure, __init__=start)


def with_spoiled_lookup(texts, seed=0):
    """In place of the lookup. Each text is a prompt with its right reply."""

    def make(prompt):
        known = (text for text in texts if text[: len(prompt)] == prompt.tolist())
        return Spoiled(next(known, [])[len(prompt) :], seed)

    make.nbytes_for = speculation.LookupDrafter.nbytes_for
    return mock.patch.object(speculation, "LookupDrafter", make)
