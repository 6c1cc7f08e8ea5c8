"""A server that gets no requests gives its memory back."""

import logging
import types
import weakref

import mlx.core as mx
import pytest

from mlx_cache.cli import main
from mlx_cache.engine import thread
from tests.server.support import ANSWER, ROUTES, THOUGHT, held_prefill, running, system, until, user

SOON = "--idle-minutes", 0.002, "--no-drafts"
CHAT = [system(), user("Weather?")]


def stats(server):
    return server.call("GET", "/cache/stats")


def await_idle(server):
    until(lambda: stats(server)["idle"])  # which is no use of the model
    return stats(server)


def release(server):
    server.scheduler.await_commits()
    assert server.scheduler.release_memory(unloads=False) is not None
    return stats(server)


def test_memory_the_pool_and_the_wiring_are_released_but_not_during_a_request(
    scripted, tmp_path, monkeypatch, caplog
):
    wired = []
    # A CPU has no recommended size, so the earlier limit that Metal would give is supplied here.
    monkeypatch.setattr(thread, "maybe_set_recommended_wired_limit", lambda: wired.append(1) or 0)
    watched = {"set_wired_limit": lambda limit: wired.append(limit) or mx.set_wired_limit(limit)}
    monkeypatch.setattr(thread, "mx", types.SimpleNamespace(**vars(mx) | watched))
    caplog.set_level(logging.INFO, "mlx_cache")
    with running(scripted, *SOON, cache_dir=tmp_path) as server:
        await_idle(server)
        assert wired == [1, 0]
        with held_prefill(monkeypatch, after_tokens=0) as is_held:
            connection = server.send({"messages": CHAT})
            assert is_held.wait(60)
            assert (wired, server.service.models.unused_since_s()) == ([1, 0, 1], None)
        assert connection.getresponse().status == 200
        idle = await_idle(server)
        assert (idle["memory_bytes"], idle["memory_evictions"], mx.get_cache_memory()) == (0, 0, 0)
        assert (wired, idle["weights_bytes"] > 0) == ([1, 0, 1, 0], True)
        until(lambda: caplog.messages[-1].startswith("idle: released"))
        reuse = server.openai.chat.completions.create(model="x", messages=CHAT).cache
        assert (reuse["cached_tokens"], reuse["tier"]) == (reuse["prompt_tokens"] - 1, "disk")


@pytest.mark.parametrize(
    "disk", ["roomy", pytest.param("too small", marks=pytest.mark.full), "none"]
)
def test_a_release_loses_no_hit_and_no_pin(disk, scripted, tmp_path):
    options = {
        "roomy": {"cache_dir": tmp_path},
        "too small": {"cache_dir": tmp_path, "disk_limit": "1kB"},
        "none": {},
    }
    with running(scripted, "--idle-minutes", 0, "--no-drafts", **options[disk]) as server:
        server.call("POST", "/cache/warm", {"messages": [system("Pinned.")], "pin": True})
        pinned_nbytes = release(server)["memory_bytes"]
        later = [*CHAT, {"role": "assistant", "content": ANSWER}, user("And now?")]
        chats = [CHAT, later, [system(), user("Weather in Bern?")], [*later[:-1], user("And so?")]]
        for chat in chats[:3]:
            server.chat(chat)

        def hits():
            found = [server.call("POST", "/cache/explain", {"messages": each}) for each in chats]
            return [each["cached_tokens"] for each in found]

        before, held = hits(), stats(server)
        nodes = server.scheduler.manager.store.memory.nodes.values()
        assert disk == "none" or any(node.unwritten_label for node in nodes)
        after = release(server)
        assert (hits(), len(after["pins"]), after["residents"]) == (before, 1, 0)
        entries_nbytes = held["memory_bytes"] - held["resident_bytes"]
        assert after["memory_bytes"] == (pinned_nbytes if disk == "roomy" else entries_nbytes) > 0
        if disk == "roomy":  # what another program has cleared is not written again
            server.chat([user("Something else.")])
            server.scheduler.await_commits()
            server.scheduler.flush()
            assert main(["clear", "--cache-dir", str(tmp_path)]) == 0
            release(server)
            assert list(tmp_path.rglob("*.safetensors")) == []


@pytest.mark.parametrize("is_served", [True, pytest.param(False, marks=pytest.mark.full)])
def test_unloaded_weights_come_back_for_the_next_request_which_hits(
    is_served, scripted, tmp_path, monkeypatch
):
    flags = [scripted if is_served else None, *SOON, "--unload-when-idle"]
    with running(*flags, cache_dir=tmp_path) as server:
        request = {"messages": [user("Weather?")], "max_tokens": 20}
        with held_prefill(monkeypatch, after_tokens=0) as is_held:
            connection = server.send(request | {"model": str(scripted)})
            assert is_held.wait(60)
            weight = weakref.ref(server.scheduler.runner.target.model.lm_head.weight)
        assert connection.getresponse().status == 200
        assert (await_idle(server)["weights_bytes"], weight()) == (0, None)
        assert server.call("GET", "/health") == {"status": "ok", "ready": True}
        assert server.openai.models.retrieve(str(scripted)).context_length > 0
        assert server.scheduler.info is None
        second = server.anthropic.messages.create(model="x", **request)
        assert second.content[0].thinking == THOUGHT
        assert second.usage.input_tokens == 1 < second.usage.cache_read_input_tokens
        await_idle(server)
        assert server.call("POST", ROUTES["messages"] + "/count_tokens", request)["input_tokens"]


def test_flags_that_make_no_sense_are_refused(capsys):
    for flags in (["--idle-minutes", "-1"], ["--idle-minutes", "0", "--unload-when-idle"]):
        assert main(["serve", "--port", "0", "--no-disk", *flags]) == 2
        assert "--idle-minutes" in capsys.readouterr().err
