"""The routes of each release answer, and its metrics keep their names."""

import pytest

from tests.serving.support import running, user
from tests.support import save_model

CHAT = {"model": "default_model", "messages": [user("Hi")], "max_tokens": 1}
RELEASED = {
    "0.1.0": {
        "GET /health": None,
        "GET /metrics": None,
        "GET /v1/models": None,
        "POST /chat/completions": CHAT,
        "POST /v1/chat/completions": CHAT,
        "POST /v1/completions": {"prompt": "Hi", "max_tokens": 1},
    },
    "0.2.0": {
        "POST /v1/messages": CHAT,
        "POST /v1/messages/count_tokens": CHAT,
        "POST /v1/responses": {"input": "Hi", "max_output_tokens": 1},
        "GET /cache": None,
        "GET /cache/stats": None,
        "GET /cache/requests": None,
        "POST /cache/warm": CHAT,
        "POST /cache/explain": CHAT,
        "POST /cache/unpin": CHAT,
        "DELETE /cache": None,
    },
}


@pytest.mark.parametrize("version", RELEASED)
def test_every_released_route_answers(version, tmp_path):
    routes = RELEASED[version]
    with running(save_model("llama", tmp_path)) as server:
        found = {route: server.http(*route.split(), body).status for route, body in routes.items()}
    assert found == dict.fromkeys(routes, 200)


COUNTERS = (
    "requests hits misses prompt_tokens matched_tokens cached_tokens damaged memory_evictions "
    "disk_index_rebuilds disk_bytes_written disk_faults"
)
GAUGES = (
    "memory_bytes memory_limit memory_blocks memory_checkpoints residents resident_bytes "
    "disk_bytes disk_limit disk_files"
)


def test_the_first_releases_stats_and_metrics_keep_their_names(tmp_path):
    with running(save_model("llama", tmp_path / "model"), cache_dir=tmp_path / "cache") as server:
        server.chat(CHAT["messages"], max_tokens=1)
        stats, metrics = server.call("GET", "/cache/stats"), server.http("GET", "/metrics").text
    assert {*COUNTERS.split(), *GAUGES.split()} <= stats.keys()
    released = [*(f"{name}_total" for name in COUNTERS.split()), *GAUGES.split()]
    assert [name for name in released if f"\nmlx_cache_{name} " not in metrics] == []
