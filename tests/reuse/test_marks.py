"""Positions at which a client says that it will resume."""

import pytest

from mlx_cache import CacheEngine
from mlx_cache.reuse.checkpoints import Boundaries, plan_request, with_marks
from mlx_cache.reuse.passes import Schedule
from mlx_cache.reuse.request import CachedRequest
from tests.support import ask, shared, tokens


@pytest.fixture
def marks(monkeypatch):
    """A list whose positions every request is given."""
    given, construct = [], CachedRequest.__init__

    def marked(*args, **how):
        construct(*args, **how, marks=tuple(given))

    monkeypatch.setattr(CachedRequest, "__init__", marked)
    return given


def resumes_at(engine, prefix):
    return engine.explain([*prefix, 1, 1]).reuse.cached_tokens


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ([100], {100}),
        ([100, 116, 117], {100, 117}),
        ([56, 290, 300], set()),  # just after where it resumes, and near the prompt's end
        ([-1, 0, 30, 301], set()),
    ],
)
def test_a_mark_adds_a_checkpoint_unless_one_lies_just_before_it(given, added):
    schedule = Schedule(256)
    plain = plan_request(300, 40, schedule, Boundaries())
    plan = with_marks(plain, given, 300, 40, schedule, in_one_pass=False)
    assert plan.checkpoints - plain.checkpoints == set(plan.cuts) - set(plain.cuts) == added
    assert plan.forks == plain.forks


@pytest.mark.parametrize(("name", "length"), [("lfm2", 200), ("gemma3_text", 2400)])
def test_a_request_resumes_at_a_mark_after_a_restart(name, length, marks, tmp_path):
    model, prompt, found = shared(name), tokens(length), []
    for marks[:] in ([], [100]):
        place = {"cache_dir": tmp_path / str(len(marks)), "block_size": 32}
        with CacheEngine(model, **place) as engine:
            list(engine.generate_step(prompt, max_tokens=1, prefill_step_size=512))
        marks.clear()
        found.append(ask(CacheEngine(model, **place), model, [*prompt[:100], 1])[1].cached_tokens)
    assert found == [0, 100]


def test_a_mark_stays_while_it_is_sent_and_a_moving_one_leaves_no_trail(marks):
    model, held = shared("lfm2"), {}
    for is_marked in (False, True):
        engine, history = CacheEngine(model), tokens(60)
        for turn in range(6):
            history += tokens(60, turn + 1)
            marks[:] = [30, len(history) - 30] if is_marked else []
            history += [token for token, _ in engine.generate_step(history, max_tokens=2)]
        held[is_marked] = engine.stats()["memory_checkpoints"]
    assert held[True] == held[False] + 2
    assert [resumes_at(engine, history[:at]) for at in marks] == marks
    marks.clear()
    ask(engine, model, history + tokens(60, 9))
    assert resumes_at(engine, history[:30]) == 0
