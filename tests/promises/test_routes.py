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


# What 0.2.0 added is in its recorded replies.
NAMES = {
    "0.1.0": {
        "counters": "requests hits misses prompt_tokens matched_tokens cached_tokens damaged "
        "memory_evictions disk_index_rebuilds disk_bytes_written disk_faults",
        "gauges": "memory_bytes memory_limit memory_blocks memory_checkpoints residents "
        "resident_bytes disk_bytes disk_limit disk_files",
        "other metrics": "",
        "keys of a request": "",
    },
    "0.3.0": {
        "counters": "suspensions shared_tokens",
        "gauges": "waiting_requests running_requests suspended_requests current_step_seconds "
        "total_memory_limit weights_bytes running_bytes predicted_peak_bytes measured_peak_bytes",
        "other metrics": "mostly_prefilled_requests_total misses_by_reason_total "
        "prefilled_tokens_total saved_seconds_total cached_ratio queue_seconds "
        "time_to_first_token_seconds memory_limit_bytes disk_limit_bytes "
        "disk_written_bytes_total total_memory_limit_bytes",
        "keys of a request": "mostly_cached shared_tokens queue_seconds first_token_seconds",
    },
}


def test_released_stats_and_metrics_keep_their_names(tmp_path):
    with running(save_model("llama", tmp_path / "model"), cache_dir=tmp_path / "cache") as server:
        server.chat(CHAT["messages"], max_tokens=1)
        stats, metrics = server.call("GET", "/cache/stats"), server.http("GET", "/metrics").text
        (request,) = server.call("GET", "/cache/requests")["requests"]
    for names in NAMES.values():
        counters, gauges, others, keys = (each.split() for each in names.values())
        assert {*counters, *gauges} <= stats.keys()
        assert set(keys) <= request.keys()
        released = [*(f"{name}_total" for name in counters), *gauges, *others]
        assert [name for name in released if f"# TYPE mlx_cache_{name} " not in metrics] == []
        sampled = released[: len(counters) + len(gauges)]
        assert [name for name in sampled if f"\nmlx_cache_{name} " not in metrics] == []
