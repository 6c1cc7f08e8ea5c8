import contextlib
import shutil
import signal
import socket
import subprocess
import threading
import time

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_cache import CacheEngine, InputError
from mlx_cache.bench.tiny import tiny_model
from mlx_cache.store.tiers import remote
from tests import zoo
from tests.servers import RedisServer, free_port
from tests.support import LAYOUTS, ask, shared, tokens

PROMPT = tokens(60)


def machine(url, name="llama", **options):
    return CacheEngine(shared(name), remote=url, block_size=16, **options)


def warm(engine, name="llama", prompt=PROMPT):
    reuse = ask(engine, shared(name), prompt)[1]
    engine.flush()
    return reuse


@pytest.mark.parametrize("name", LAYOUTS)
def test_machines_share_state_and_keep_a_copy_on_their_own_disk(redis_server, tmp_path, name):
    warm(machine(redis_server.url, name), name)
    reuse = warm(machine(redis_server.url, name, cache_dir=tmp_path), name)
    assert (reuse.cached_tokens, reuse.tier) == (59, "remote")
    assert warm(machine(redis_server.url, name, cache_dir=tmp_path), name).tier == "disk"
    client = redis_server.client()
    assert all(client.ttl(key) > 0 for key in client.scan_iter())


def test_the_round_trips_of_a_fetch_do_not_grow_with_the_prompt(redis_server, monkeypatch):
    warm(machine(redis_server.url, "qwen3_next"), "qwen3_next", tokens(400))
    trips, round_trip = [], remote.RemoteTier._round_trip
    monkeypatch.setattr(
        remote.RemoteTier,
        "_round_trip",
        lambda *a: trips.append(threading.current_thread()) or round_trip(*a),
    )
    engine, own = machine(redis_server.url, "qwen3_next"), threading.current_thread()
    engine.fetch([1, 2])  # the first also asks whose the namespace is, and for earlier releases'
    assert trips.count(own) <= 5
    trips.clear()
    assert engine.fetch(tokens(400)).reuse.cached_tokens == 399
    assert trips.count(own) <= 4


@pytest.mark.parametrize("how", zoo.by_default(["vanish", "garbage", "other type"], "garbage"))
@pytest.mark.slow
def test_whatever_happens_to_any_key_the_answer_is_right(redis_server, how):
    client = redis_server.client()
    warm(machine(redis_server.url, "qwen3_next"), "qwen3_next")
    for key in sorted(client.keys()):
        client.delete(key)
        if how == "garbage":
            client.set(key, b"\xff" * 99)
        elif how == "other type":
            client.zadd(key, {b"odd": 0, b"x" * 4096: 0})
        warm(machine(redis_server.url, "qwen3_next"), "qwen3_next")


def assert_left_alone(url, caplog, monkeypatch):
    """The first failure is the only call that reaches the server."""
    failures, pause = [], remote.RemoteTier._pause
    monkeypatch.setattr(remote.RemoteTier, "_pause", lambda *a: failures.append(a) or pause(*a))
    monkeypatch.setattr(remote, "_PAUSE_S", 3600)  # on a busy machine the requests take long
    engine = machine(url)
    for seed in range(3):
        warm(engine, prompt=tokens(30, seed))
    assert len(failures) == len(caplog.records) == 1
    assert engine.stats()["remote_faults"] > 0
    return engine


def test_a_server_that_is_down_is_left_alone(caplog, monkeypatch):
    assert_left_alone(f"redis://127.0.0.1:{free_port()}", caplog, monkeypatch)


def test_a_stalled_server_is_left_alone_and_tried_again_later(redis_server, caplog, monkeypatch):
    redis_server.process.send_signal(signal.SIGSTOP)
    engine = assert_left_alone(redis_server.url, caplog, monkeypatch)
    redis_server.process.send_signal(signal.SIGCONT)
    engine._manager.store.writers[0].tier._paused_until = 0
    warm(engine)
    assert warm(machine(redis_server.url)).tier == "remote"


def test_a_full_server_is_left_alone(redis_server, caplog, monkeypatch):
    redis_server.client().config_set("maxmemory", 1)
    assert_left_alone(redis_server.url, caplog, monkeypatch)


def test_a_server_that_talks_nonsense_is_left_alone(caplog, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def babble():
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=babble, daemon=True).start()
        assert_left_alone(f"redis://127.0.0.1:{listener.getsockname()[1]}", caplog, monkeypatch)


def test_a_password_works_and_is_never_repeated(tmp_path, caplog):
    with RedisServer(tmp_path, "--requirepass", "s3cret/x") as server:
        url = server.url.replace("//", "//:{}@")
        warm(machine(url.format("s3cret%2Fx")))
        assert warm(machine(url.format("s3cret%2Fx"))).tier == "remote"
        assert warm(machine(url.format("s3cret-wrong"))).tier is None
        assert "cannot use 127.0.0.1" in caplog.text
        assert "s3cret" not in caplog.text
        for bad in (url.format("s3cret/x"), url.format("s3cret").replace("redis", "http")):
            with pytest.raises(InputError, match="must be a URL") as raised:
                machine(bad)
            assert "s3cret" not in str(raised.value)
            assert raised.value.__suppress_context__


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_by_url(tmp_path):
    key, cert, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    flags = ["--tls-port", str(port), "--tls-cert-file", cert, "--tls-key-file", key]
    with RedisServer(tmp_path, *flags, "--tls-auth-clients", "no"):
        url = f"rediss://127.0.0.1:{port}?ssl_ca_certs={cert}"
        warm(machine(url))
        assert warm(machine(url)).tier == "remote"


def test_a_server_that_trickles_is_left_alone(caplog, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def trickle():
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                connection.recv(4096)
                connection.sendall(b"$100000\r\n")
                for _ in range(600):
                    connection.sendall(b"x")
                    time.sleep(0.1)
                finished.set()

        finished = threading.Event()
        threading.Thread(target=trickle, daemon=True).start()
        assert_left_alone(f"redis://127.0.0.1:{listener.getsockname()[1]}", caplog, monkeypatch)
        assert not finished.is_set()


def test_a_read_near_maxmemory_evicts_none_of_its_own_blocks(redis_server):
    model, prompt = tiny_model("llama+life"), tokens(2048)
    cache = make_prompt_cache(model)
    for layer in cache:
        layer.update_and_fetch(*[mx.ones((1, 8, 2048, 128))] * 2)
    with CacheEngine(model, remote=redis_server.url, block_size=16) as engine:
        engine.commit(prompt, cache)
    client = redis_server.client()
    client.config_set("maxmemory-policy", "allkeys-lru")
    client.config_set("maxmemory", client.info("memory")["used_memory"] + (4 << 20))
    engine = CacheEngine(model, remote=redis_server.url, block_size=16)
    assert engine.fetch(prompt).reuse.cached_tokens == 2047
    assert client.info("stats")["evicted_keys"] == 0


def test_a_connection_that_the_server_has_closed_is_made_again(redis_server):
    warm(machine(redis_server.url))
    engine = machine(redis_server.url, memory_limit=0)
    for _ in range(2):
        assert warm(engine).tier == "remote"
        assert redis_server.client().client_kill_filter(_type="normal") > 0
    assert engine.stats()["remote_faults"] == 0


@pytest.mark.parametrize("how", ["user", "replica"])
def test_a_server_that_takes_no_writes_still_serves(how, redis_server):
    warm(machine(redis_server.url))
    if how == "user":
        redis_server.client().execute_command("ACL", "SETUSER", "default", "-@write")
    else:
        redis_server.client().replicaof("127.0.0.1", free_port())
    engine = machine(redis_server.url, memory_limit=0)
    assert [warm(engine).cached_tokens for _ in range(3)] == [59] * 3
    assert warm(engine, prompt=tokens(40, 1)).cached_tokens == 0
    assert warm(engine).cached_tokens == 59
