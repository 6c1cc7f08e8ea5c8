"""Connections, bodies, and answering while the model works."""

import asyncio
import contextlib
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_cache.models.runner import MLXRunner
from mlx_cache.server import wire
from mlx_cache.server.replying import Replying
from tests import zoo
from tests.server.support import ANSWER, ROUTES, running, save_scripted, system, until, user

BODY = {"messages": [user("Hi")], "chat_template_kwargs": {"enable_thinking": False}}


@contextlib.contextmanager
def connection_to(server):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, 60)) as connection:
        yield connection


def head(route, nbytes, *lines):
    fields = ["Host: localhost", f"Content-Length: {nbytes}", *lines]
    return "\r\n".join([f"POST {route} HTTP/1.1", *fields, "", ""]).encode()


def test_one_connection_serves_a_chunked_body_a_stream_and_a_head(server):
    with connection_to(server) as connection:
        sockets = set()
        for change, expected in [({}, ANSWER), ({"stream": True}, "[DONE]")]:
            data = json.dumps(BODY | change).encode()
            connection.request("POST", ROUTES["chat"], iter([data[:9], data[9:]]))
            assert expected in connection.getresponse().read().decode()
            sockets.add(connection.sock)
        connection.request("HEAD", "/health")
        response = connection.getresponse()
        assert (response.status, response.read(), sockets) == (200, b"", {connection.sock})


def test_a_client_that_expects_it_is_told_to_continue(server):
    data = json.dumps(BODY).encode()
    with socket.create_connection(("127.0.0.1", server.port), 60) as client:
        client.sendall(head(ROUTES["chat"], len(data), "Expect: 100-continue"))
        assert client.recv(99).startswith(b"HTTP/1.1 100 Continue")
        client.sendall(data)
        assert client.recv(99).startswith(b"HTTP/1.1 200")


def test_the_size_limit_holds_before_a_chunked_body_ends(server, monkeypatch):
    monkeypatch.setattr(wire, "MAX_BODY_NBYTES", 99)
    with connection_to(server) as connection:
        connection.putrequest("POST", ROUTES["chat"])
        connection.putheader("Transfer-Encoding", "chunked")
        connection.endheaders(b"64\r\n" + b" " * 100 + b"\r\n")
        assert connection.getresponse().status == 413


def test_64_clients_that_connect_at_once_are_all_served(server):
    together = threading.Barrier(64)

    def ask(idx):
        together.wait()
        reply = server.call("POST", ROUTES["chat"], BODY | {"messages": [user(str(idx))]})
        return reply["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(ask, range(64))) == [ANSWER] * 64


@pytest.mark.parametrize(
    "route", zoo.by_default([*ROUTES.values(), "/v1/completions"], ROUTES["chat"])
)
def test_a_client_that_hangs_up_stops_its_prefill_which_is_kept(route, scripted, monkeypatch):
    feed, widths, text = MLXRunner.feed, [], "a" * 500
    body = {"messages": [user(text)], "input": text, "max_tokens": 1}
    body |= {"prompt": text} if route == "/v1/completions" else {}

    def feed_and_hang_up(runner, cache, tokens, *rest):
        widths.append(len(tokens))
        if len(widths) == 2:
            client.close()
            until(lambda: server.scheduler._model.jobs()[0].is_over)
        return feed(runner, cache, tokens, *rest)

    with running(scripted, "--prefill-step-size", 64) as server:
        monkeypatch.setattr(MLXRunner, "feed", feed_and_hang_up)
        client, data = socket.create_connection(("127.0.0.1", server.port)), json.dumps(body)
        client.sendall(head(route, len(data)) + data.encode())
        until(lambda: len(widths) >= 2 and not server.scheduler._model.jobs())
        assert widths == [64, 64]
        assert server.call("POST", route, body)["cache"]["cached_tokens"] == 128


def test_questions_are_answered_while_the_model_is_inside_a_step(server):
    is_inside, may_go_on = threading.Event(), threading.Event()
    length = server.chat([system(), user("Hi")])["prompt_tokens"]
    server.scheduler.await_commits()
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(server.scheduler.call, lambda: is_inside.set() or may_go_on.wait(60))
        assert is_inside.wait(60)
        body = {"messages": [system(), user("Hi")]}
        assert server.call("POST", "/v1/messages/count_tokens", body) == {"input_tokens": length}
        assert server.call("POST", "/cache/explain", body)["cached_tokens"] == length - 1
        for path in ("/health", "/metrics", "/v1/models", "/cache/stats"):
            assert server.http("GET", path).status == 200
        may_go_on.set()
        assert step.result()


def test_a_client_that_stops_reading_does_not_keep_its_model_loaded(server, tmp_path, monkeypatch):
    other, stream = str(save_scripted("llama", tmp_path)), Replying._stream

    async def blocked_for_one_client(self, events, **how):
        while self._turn.salt == "paused" and not has_switched.is_set():
            await asyncio.sleep(0.01)
        await stream(self, events, **how)

    has_switched = threading.Event()
    monkeypatch.setattr(Replying, "_stream", blocked_for_one_client)
    with ThreadPoolExecutor(2) as pool:
        body = BODY | {"stream": True, "cache_salt": "paused"}
        paused = pool.submit(server.http, "POST", ROUTES["chat"], body)
        until(server.rows)
        try:
            assert pool.submit(server.chat, [user("Hi")], model=other).result(30)
        finally:
            has_switched.set()
        assert paused.result().text.index("It is sun") < paused.result().text.index("[DONE]")


def test_health_says_whether_a_model_is_ready(scripted):
    with running(None) as server:
        assert server.call("GET", "/health") == {"status": "ok", "ready": False}
        server.chat([user("Hi")], model=str(scripted))
        assert server.call("GET", "/health") == {"status": "ok", "ready": True}
