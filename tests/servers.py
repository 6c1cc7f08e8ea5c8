"""Real servers for the tests, on loopback."""

import os
import shutil
import socket
import subprocess
import time

import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def await_port(port, process, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while process.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port), 1).close()
            return
        except OSError:
            time.sleep(0.02)
    process.kill()
    raise AssertionError(f"nothing listens on port {port}")


class RedisServer:
    def __init__(self, folder, *flags):
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if program is None:
            if os.environ.get("MLX_CACHE_REQUIRE_REDIS"):
                pytest.fail("redis-server is required here, but is not installed")
            pytest.skip("needs redis-server or valkey-server")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        settings = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", folder]
        self.process = subprocess.Popen([program, *settings, *flags], stdout=subprocess.DEVNULL)
        await_port(self.port, self.process)

    def client(self):
        import redis

        return redis.Redis.from_url(self.url)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
