"""For ``scripts/stress --ranks``."""

import json
from collections import Counter

from tests.engine.ranks.support import run_ranks


def harm_one_rank(seed, folder, size, num_requests=20):
    """One round, on one kind of shared model. It raises at a wrong answer or a hang."""
    arguments = ["-m", "tests.engine.ranks.program", "stress", folder, seed, num_requests]
    return Counter(json.loads(run_ranks(lambda _: arguments, size, timeout_s=900)[0]))
