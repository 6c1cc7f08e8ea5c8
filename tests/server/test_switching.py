"""Requests for several models at once."""

import contextlib
import gc
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_cache.chat.requests.turn import ModelChoice
from mlx_cache.chat.running import RunningTurn
from mlx_cache.chat.templates.rendering import Renderer
from mlx_cache.engine.core import EngineCore
from mlx_cache.models.loading import served
from mlx_cache.server.model_names import ModelNames
from tests.server.support import ROUTES, running, save_models, until, user

ENDLESS = {"messages": [user("Go on.")], "logit_bias": {"2": -1e9}, "max_tokens": 10**6}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    save_models(folder := tmp_path_factory.mktemp("models").resolve())
    return folder


@pytest.fixture
def server(models):
    with running(models / "llama", "--context-length", 0, "--no-drafts") as server:
        yield server


def states(server):
    """Those of the requests in flight, the oldest first."""
    rows = sorted(server.rows() + server.rows("before_first_token"), key=lambda row: row["id"])
    return [row["state"] for row in rows if row["state"] not in ("done", "cancelled")]


def arrive(server, *expected, **fields):
    """Send an endless request, and wait until it has claimed its model."""
    connection = server.send(ENDLESS | fields)
    until(lambda: len(server.service.models._claims) == len(expected))
    until(lambda: states(server) == list(expected))
    return connection


@pytest.mark.parametrize(
    "other",
    [{"adapters": "adapter"}, pytest.param({"model": "other"}, marks=pytest.mark.full)],
    ids=str,
)
def test_a_switch_holds_up_nobody_behind_a_long_reply_and_is_not_starved(
    server, models, other, caplog
):
    other = {name: str(models / folder) for name, folder in other.items()}
    caplog.set_level(logging.INFO, "mlx_cache")
    long = arrive(server, "replying")
    switch = arrive(server, "replying", "waiting", **other)
    assert server.chat([user("Hi")], max_tokens=1)
    late = arrive(server, "replying", "waiting", "replying")
    long.close()
    until(lambda: len(server.service.models._claims) == 2)
    too_late = arrive(server, "waiting", "replying", "waiting")
    alike = arrive(server, "waiting", "replying", "waiting", "waiting", **other)
    late.close()
    until(lambda: states(server) == ["replying", "waiting", "replying"])  # one load serves both
    assert server.chat([user("Hi")], max_tokens=1, **other)
    for connection in (switch, alike):
        connection.close()
    until(lambda: states(server) == ["replying"])
    too_late.close()
    there, back = (line for line in caplog.messages if line.startswith("loading"))
    name = repr(*other.values())
    assert name in there.split("in place of")[0]
    assert name in back.split("in place of")[1]


def test_a_switch_that_is_given_up_or_fails_lets_the_others_go_on(server, models):
    loaded, long = server.scheduler.info, arrive(server, "replying")
    switch = arrive(server, "replying", "waiting", model=str(models / "other"))
    with contextlib.closing(arrive(server, "replying", "waiting", "replying")):
        long.close()
        until(lambda: len(server.service.models._claims) == 2)
        with contextlib.closing(arrive(server, "waiting", "replying", "waiting")):
            switch.close()
            until(lambda: states(server) == ["replying"] * 2)
    bodies = [{"adapters": str(models / "bare")}, {}] * 4
    with ThreadPoolExecutor(len(bodies)) as pool:
        ask = lambda body: server.send(ENDLESS | body | {"max_tokens": 2}).getresponse().status  # noqa: E731
        assert list(pool.map(ask, bodies)) == [404, 200] * 4
    assert server.scheduler.info is loaded


def test_a_model_that_fails_late_is_freed_before_the_earlier_one_is_read_again(
    server, models, monkeypatch
):
    failed, is_held = [], []
    fitting, make_room_for = EngineCore.fitting_length, served._make_room_for

    def fitting_length(core, *given):
        if core.runner.name != "other":
            return fitting(core, *given)
        failed.append(weakref.ref(core.runner.target.model))
        return 0

    def watched(*given):
        made = make_room_for(*given)
        gc.collect()
        is_held.extend(model() is not None for model in failed)
        return made

    monkeypatch.setattr(served, "_make_room_for", watched)
    monkeypatch.setattr(EngineCore, "fitting_length", fitting_length)
    response = server.http("POST", ROUTES["chat"], ENDLESS | {"model": str(models / "other")})
    assert (response.status, is_held) == (404, [False])
    assert server.scheduler.info.key.folder == models / "llama"


def test_a_count_outlasts_its_model(server, monkeypatch):
    route, body = ROUTES["messages"] + "/count_tokens", {"messages": [user("Hi")]}
    expected, prepare = server.call("POST", route, body), Renderer.prepare

    def overtaken(renderer, turn):
        server.scheduler.release_memory(unloads=True)  # as a switch does before it loads
        return prepare(renderer, turn)

    monkeypatch.setattr(Renderer, "prepare", overtaken)
    assert server.call("POST", route, body) == expected


def test_a_switch_waits_for_an_explanation(server, models, monkeypatch):
    body, switches = {"messages": [user("Hi")]}, []
    expected, opening = server.call("POST", "/cache/explain", body), Renderer.opening

    def overtaken(*given, **how):
        switches.append(server.send(body | {"max_tokens": 1, "adapters": str(models / "adapter")}))
        until(lambda: len(server.service.models._claims) == 2, timeout_s=10)
        assert not server.service.models.is_loading
        return opening(*given, **how)

    monkeypatch.setattr(Renderer, "opening", overtaken)
    assert server.call("POST", "/cache/explain", body) == expected
    assert switches[0].getresponse().status == 200


@pytest.mark.parametrize(("route", "key"), [("explain", "cached_tokens"), ("unpin", "unpinned")])
def test_brief_work_goes_ahead_of_a_switch_that_waits(server, models, monkeypatch, route, key):
    body, release, submit = {"messages": [user("Hi")]}, threading.Event(), RunningTurn.submit
    claims = server.service.models._claims
    server.call("POST", "/cache/warm", body | {"pin": True})

    def held_back(turn):
        release.wait(20)
        return submit(turn)

    monkeypatch.setattr(RunningTurn, "submit", held_back)
    replies = [server.send(body | {"max_tokens": 1})]
    until(lambda: len(claims) == 1 and claims[0].granted.done())
    with monkeypatch.context() as patch:  # as if that reply had ended, and a later one still ran
        replies += [server.send(body | {"max_tokens": 1, "adapters": str(models / "adapter")})]
        until(lambda: len(claims) == 2)
        patch.setattr(claims[0], "arrival", claims[1].arrival + 1)
        assert server.call("POST", f"/cache/{route}", body)[key]
        assert len(claims) == 2
    release.set()
    assert [each.getresponse().status for each in replies] == [200, 200]


def test_a_request_does_not_get_the_adapter_or_the_draft_model_of_the_one_before(models):
    names, base = ModelNames(None, None, None), str(models / "llama")
    choice = ModelChoice(base, adapter=str(models / "adapter"), draft=str(models / "other"))
    loaded = names.resolve(choice, None)
    assert names.resolve(ModelChoice("gpt-4o"), loaded) == names.resolve(ModelChoice(base), None)
