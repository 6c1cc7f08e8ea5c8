"""The commands on two real ranks. The oracle is stock mlx-lm on the whole model."""

import contextlib
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import mlx_lm
import numpy as np
import pytest

from mlx_cache.cli import conversation
from tests.engine.ranks.support import launched, run_ranks, save_whole, text_of
from tests.server.protocols import APIS
from tests.server.support import ROUTES, Clients, system, until, user
from tests.servers import await_port, free_port
from tests.support import cold, entry_files, save_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("children_without_torch")]

CHAT = [system(), user("Why?")]
NO_END = {"logit_bias": {"2": -1e9}}


@contextlib.contextmanager
def serving(flags, folder):
    port = free_port()
    command = ["-m", "mlx_cache", "serve", *flags, "--port", port, "--context-length", 0]
    with launched(lambda rank: [*command, "--cache-dir", folder / str(rank)]) as ranks:
        try:
            await_port(port, ranks[0])
            yield Clients(port), ranks
        finally:
            print(*(text_of(rank.err) for rank in ranks))


def stop(ranks, signalled):
    ranks[signalled].send_signal(signal.SIGTERM)
    assert [rank.wait(120) for rank in ranks] == [0, 0]


def checked(server, loaded, messages, **body):
    """The reply's ``cache`` object, once its log-probabilities have been held to a cold run's."""
    body = {"messages": messages, "max_tokens": 3, "logprobs": True} | body
    reply = server.call("POST", ROUTES["chat"], body)
    found = reply["choices"][0]["logprobs"]["content"]
    prompt = loaded[1].apply_chat_template(messages, add_generation_prompt=True)
    expected, logprobs = cold(loaded[0], prompt, max_tokens=body["max_tokens"])
    assert [each["id"] for each in found] == expected
    np.testing.assert_allclose([each["logprob"] for each in found], logprobs.max(1), atol=2e-4)
    return reply["cache"]


@pytest.mark.parametrize(
    "name",
    [
        "a pipeline whose first stage is recurrent",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("recurrent", "windows", "latent attention", "collectives side by side")
        ),
    ],
)
def test_a_served_chat_hits_after_a_restart_and_outlives_a_folder_and_a_rank(name, tmp_path):
    flags, loaded = save_whole(name, tmp_path / "model"), mlx_lm.load(tmp_path / "model")
    with serving(flags, tmp_path) as (server, ranks):
        chats = [[system(), user(f"{n} things?")] for n in range(3)]
        with ThreadPoolExecutor(3) as pool:
            bodies = [{"messages": chat, "max_tokens": 9} for chat in chats]
            first = list(pool.map(lambda body: server.chat(**body), bodies))
        assert sorted(each["cached_tokens"] > 70 for each in first) == [False, True, True]
        length = checked(server, loaded, CHAT, n=2)["prompt_tokens"]
        for api in APIS.values():
            reply = api(server, stream=True).ask("Why?", max_tokens=2, cache_salt="a")
        assert reply.cache["cached_tokens"] == reply.cache["prompt_tokens"] - 1
        server.call("DELETE", "/cache")
        assert entry_files(tmp_path / "1") == []
        server.call("POST", "/cache/warm", {"messages": [system()], "pin": True})
        assert server.call("POST", "/cache/explain", {"messages": CHAT})["cached_tokens"] > 70
        assert server.call("POST", "/cache/unpin", {"messages": [system()]})["unpinned"]
        assert (
            server.http("POST", ROUTES["chat"], {"messages": CHAT, "adapters": "a"}).status == 404
        )
        with server.openai.chat.completions.create(
            model="x", messages=[user("On.")], stream=True, extra_body=NO_END
        ) as endless:
            next(iter(endless))
            checked(server, loaded, CHAT)
        checked(server, loaded, CHAT, max_tokens=40)
        assert checked(server, loaded, CHAT, max_tokens=60)["drafted_tokens"] >= 20
        with ThreadPoolExecutor(2) as pool:  # a draft beside another reply
            list(
                pool.map(
                    lambda chat: checked(server, loaded, chat, max_tokens=50), [CHAT, chats[0]]
                )
            )
        stop(ranks, signalled=1)

    with serving(flags, tmp_path) as (server, ranks):
        reuse = checked(server, loaded, CHAT)
        assert (reuse["cached_tokens"], reuse["tier"]) == (length - 1, "disk")
        stop(ranks, signalled=0)

    shutil.rmtree(tmp_path / "1")
    with serving(flags, tmp_path) as (server, ranks):
        assert checked(server, loaded, CHAT)["reason"].startswith("rank 1 limits the hit to 0")
        assert checked(server, loaded, CHAT)["cached_tokens"] == length - 1
        with ThreadPoolExecutor(1) as pool:
            body = {"messages": [user("On.")], **NO_END}
            endless = pool.submit(server.http, "POST", ROUTES["chat"], body)
            while len(server.call("GET", "/cache/requests")["requests"]) < 3:
                assert not endless.done()
            ranks[1].kill()
            assert endless.result().status == 503
        assert ranks[0].wait(120) == 2
        assert "rank 0 has flushed and stopped: " in text_of(ranks[0].err)


@pytest.mark.full
def test_every_rank_unloads_when_idle_and_the_next_request_hits(tmp_path):
    flags, loaded = save_whole("recurrent", tmp_path / "model"), mlx_lm.load(tmp_path / "model")
    with serving([*flags, "--idle-minutes", 0.01, "--unload-when-idle"], tmp_path) as (
        server,
        ranks,
    ):
        length = checked(server, loaded, CHAT)["prompt_tokens"]
        until(lambda: server.call("GET", "/cache/stats")["weights_bytes"] == 0)
        reuse = checked(server, loaded, CHAT)
        assert (reuse["cached_tokens"], reuse["tier"]) == (length - 1, "disk")
        stop(ranks, signalled=0)


@pytest.mark.full
def test_warm_generate_chat_and_doctor_in_one_folder(tmp_path):
    flags = save_whole("full attention", tmp_path / "model")
    cached = [*flags, "--cache-dir", tmp_path / "cache"]
    commands = [
        ["warm", *cached, "--prompt", "Why?", "--pin"],
        ["generate", *cached, "--prompt", "Why?", "--max-tokens", 3, "--json"],
        ["doctor", *flags, "--prompt-tokens", 64, "--json"],
        ["chat", *cached, "--max-tokens", 3, "--conversation", tmp_path / "chat.json"],
    ]
    commands = [list(map(str, command)) for command in commands]
    code = f"from mlx_cache.cli import main; assert not any(map(main, {commands}))"
    first, second = run_ranks(lambda _: ["-c", code], typed="Why?\nq\n")
    pinned, generated, doctor, *_ = first.split("\n")
    model, tokenizer = mlx_lm.load(tmp_path / "model")
    prompt = tokenizer.apply_chat_template([user("Why?")], add_generation_prompt=True)
    expected = mlx_lm.generate(model, tokenizer, prompt, max_tokens=3)
    assert (pinned, second) == (f"Pinned {len(prompt)} of {len(prompt)} tokens.", "")
    generated = json.loads(generated)
    assert (generated["text"], generated["cached_tokens"]) == (expected, len(prompt) - 1)
    reports = json.loads(doctor)["ranks"]
    assert [(each["rank"], each["passed"]) for each in reports] == [
        ("0 of 2", True),
        ("1 of 2", True),
    ]
    assert conversation.load(tmp_path / "chat.json")[-1]["content"] == expected
    assert f"reused {len(prompt) - 1} of" in first


@pytest.mark.full
def test_what_one_stage_cannot_quantize_ends_every_rank_at_the_start(tmp_path):
    flags = save_whole("a pipeline whose first stage has windows", tmp_path / "model")
    flags += ["--kv-bits", 8, "--kv-group-size", 32, "--port", free_port(), "--no-disk"]
    with launched(lambda _: ["-m", "mlx_cache", "serve", *flags]) as ranks:
        assert [rank.wait(120) for rank in ranks] == [2, 0]  # rank 0 stops the other
        assert "on rank 1: --kv-bits cannot be applied" in text_of(ranks[0].err)


@pytest.mark.full
def test_a_failed_switch_is_only_refused(tmp_path):
    flags = save_whole("a pipeline whose first stage has windows", tmp_path / "model")
    shutil.copytree(tmp_path / "model", tmp_path / "broken")
    (tmp_path / "broken/tokenizer.json").write_text("{")
    with serving(flags, tmp_path) as (server, ranks):
        changes = [{"model": str(tmp_path / "broken")}, {}]
        bodies = [{"messages": [user("Hi")], "max_tokens": 2} | change for change in changes]
        assert [server.http("POST", ROUTES["chat"], b).status for b in bodies] == [404, 200]
        stop(ranks, signalled=0)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("ministral3", "n_kv_heads"),
        pytest.param("gpt_oss", "num_key_value_heads", marks=pytest.mark.full),
    ],
)
def test_heads_that_the_ranks_cannot_divide_are_named(name, field, tmp_path):
    folder = save_model(name, tmp_path, num_key_value_heads=1)
    with launched(lambda _: ["-m", "mlx_cache", "doctor", "--model", folder]) as ranks:
        assert [rank.wait(120) for rank in ranks] == [2, 2]
        assert f"{field} is 1, which 2 ranks cannot divide" in text_of(ranks[0].err)
        assert "try --pipeline" not in text_of(ranks[0].err)  # since the folder has no index
        assert ("A pipeline needs" in text_of(ranks[0].err)) == (name == "ministral3")
