"""Only the user's own programs and pages get in."""

import json

import pytest

from mlx_cache.errors import InputError
from tests.server.support import ROUTES, running, user

BODY = {"messages": [user("Hi")], "input": "Hi", "prompt": "Hi", "max_tokens": 1}
POSTS = [*ROUTES.values(), "/v1/completions", "/v1/messages/count_tokens", "/cache/explain"]
GETS = ["/health", "/metrics", "/v1/models", "/cache/stats", "/nothing"]


@pytest.fixture(scope="module")
def untouched(scripted):
    """A server that refuses every request that it gets, so the tests can share it."""
    with running(scripted) as server:
        yield server


def ask(server, **headers):
    return server.http("POST", ROUTES["chat"], BODY, headers)


@pytest.mark.parametrize(
    "headers",
    [
        *({"Origin": each} for each in ("https://pages.example", "null", "", "http://[")),
        {"Origin": "http://localhost.pages.example"},
        {"Origin": "http://127.0.0.1.pages.example"},
        {"Origin": "chrome-extension://abc"},
        {"Host": "pages.example:8080"},
        {"Host": "pages.example", "Origin": "http://pages.example"},
        {"Host": "pages.example", "Origin": "http://localhost"},
    ],
)
def test_a_foreign_page_is_refused_on_every_route_before_any_work(untouched, headers):
    server = untouched
    responses = [server.http("POST", route, BODY, headers) for route in POSTS]
    responses += [server.http(m, path, None, headers) for m in ("GET", "OPTIONS") for path in GETS]
    for response in responses:
        assert response.status == 403
        assert "--allowed-origins" in json.loads(response.text)["error"]["message"]
        assert response.getheader("Access-Control-Allow-Origin") is None
    assert server.call("GET", "/cache/stats")["requests"] == 0


def test_pages_on_this_machine_and_desktop_apps_need_no_flag(server):
    for origin in (
        *("http://localhost:5173", "https://127.0.0.1", "http://[::1]:3000", "file://"),
        *("app://obsidian.md", "tauri://localhost", "http://tauri.localhost"),
        *("vscode-webview://1a2b", "vscode-file://vscode-app"),
    ):
        preflight = server.http("OPTIONS", ROUTES["chat"], None, {"Origin": origin})
        for response, status in ((preflight, 204), (ask(server, Origin=origin), 200)):
            assert response.status == status
            assert response.getheader("Access-Control-Allow-Origin") == origin
    assert ask(server, Host="host.docker.internal:8080").status == 200
    assert ask(server).getheader("Access-Control-Allow-Origin") is None


def test_the_flag_lets_in_just_the_sites_that_it_names(scripted):
    allowed = "https://Chat.example/, chrome-extension://*,http://*.lan:3000"
    with running(scripted, "--allowed-origins", allowed) as server:
        for origin in ("https://chat.example", "chrome-extension://a", "http://mac.lan:3000"):
            assert ask(server, Origin=origin).status == 200
            assert server.http("GET", "/cache/stats", None, {"Origin": origin}).status == 403
        for origin in ("http://chat.example", "https://chat.example.org", "http://mac.lan"):
            assert ask(server, Origin=origin).status == 403
        hosts = ("chat.example", "mac.lan:8080", "pages.example")
        assert [ask(server, Host=host).status for host in hosts] == [200, 200, 403]
    with running(scripted, "--allowed-origins", "*") as server:
        assert ask(server, Origin="null", Host="pages.example").status == 200
        assert server.http("GET", "/cache/stats", None, {"Host": "pages.example"}).status == 403


@pytest.mark.parametrize("host", ["0.0.0.0", ""])
def test_it_does_not_start_beyond_loopback_without_a_key(host, tmp_path):
    """The model is missing, so no case gets as far as listening."""

    def start(*flags):
        with running(tmp_path / "none", "--host", host, *flags):
            pass

    for flags in ([], ["--admin-key", "k"]):
        with pytest.raises(InputError, match=r"--api-key.*--allow-anyone-on-network"):
            start(*flags)
    for flags in (["--api-key", "k"], ["--allow-anyone-on-network"]):
        with pytest.raises(InputError, match="no such folder"):
            start(*flags)
