"""The library on two real ranks. ``program`` has the checks, since every rank must make them."""

import json
import random

import pytest

from mlx_cache.models.footprint import Footprint, tightest
from mlx_cache.reuse.agreement import deepest_in_all
from tests import zoo
from tests.engine.ranks.stress import harm_one_rank
from tests.engine.ranks.support import SHARDS, run_ranks

pytestmark = pytest.mark.usefixtures("children_without_torch")

MAIN_KINDS = ["full attention", "windows", "a pipeline whose first stage is recurrent"]


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [["windows"], zoo.full(MAIN_KINDS)])
def test_the_main_kinds_of_shared_model_hit_with_mlx_lms_answers(kinds, tmp_path):
    arguments = ["-m", "tests.engine.ranks.program", "check_everything", tmp_path, *kinds]
    assert run_ranks(lambda _: arguments) == ['"checked"\n'] * 2


@pytest.mark.full
def test_the_other_kinds_hit_too(tmp_path):
    others = [name for name in SHARDS if name not in MAIN_KINDS]
    arguments = ["-m", "tests.engine.ranks.program", "check_kinds", tmp_path, *others]
    assert run_ranks(lambda _: arguments) == ['"checked"\n'] * 2


@pytest.mark.full
def test_every_architecture_that_mlx_lm_can_share_out_hits(tmp_path):
    arguments = ["-m", "tests.engine.ranks.program", "every_architecture", tmp_path]
    found = json.loads(run_ranks(lambda _: arguments, timeout_s=1800)[0])
    assert len(found) >= 48
    # It needs checkpoints, and has collectives that do not depend on each other.
    assert found.pop("longcat_flash_ngram").endswith("could run in another order")
    assert set(found.values()) == {"unpadded", "separate"}, found


@pytest.mark.full
@pytest.mark.parametrize("size", [2, 4])
def test_harm_to_one_ranks_store_changes_no_answer(size, tmp_path):
    counts = harm_one_rank(6, tmp_path, size, num_requests=12)
    assert counts["hits"] > 0 < counts["hits limited by a rank"]


@pytest.mark.parametrize("seed", range(30))
def test_the_agreed_position_is_the_deepest_that_every_rank_has(seed):
    draw = random.Random(seed)
    starts = [draw.sample(range(1, 40), draw.randrange(6)) for _ in range(3)]
    offers = [[(at, at + draw.choice([0, 0, 20])) for at in own] for own in starts]
    held = [{at for first, last in own for at in range(first, last + 1)} for own in offers]
    assert deepest_in_all(offers) == max(set.intersection(*held), default=0)


def test_what_fits_by_the_joint_footprint_fits_on_every_rank():
    ranks = [(Footprint(100, width_nbytes=90), 900_000), (Footprint(70, 200_000), 400_000)]
    length = tightest(ranks).longest(ranks[0][1], 16)
    assert 0 < length <= min(footprint.longest(room, 16) for footprint, room in ranks)
    assert tightest(ranks[:1]) == ranks[0][0]
