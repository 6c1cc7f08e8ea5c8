"""The routes, keys and metrics that the last release's docs show are still there."""

from tests.server.support import running, user
from tests.support import save_model

CHAT = {"model": "default_model", "messages": [user("Hi")], "max_tokens": 1}
ROUTES = {
    **dict.fromkeys(
        ["GET /health", "GET /metrics", "GET /v1/models", "GET /v1/models/default_model"]
    ),
    **dict.fromkeys(["POST /chat/completions", "POST /v1/chat/completions"], CHAT),
    **dict.fromkeys(["POST /v1/messages", "POST /v1/messages/count_tokens"], CHAT),
    "POST /v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "POST /v1/responses": {"input": "Hi", "max_output_tokens": 1},
    **dict.fromkeys(["GET /cache", "GET /cache/stats", "GET /cache/requests", "GET /cache/pins"]),
    **dict.fromkeys(["POST /cache/warm", "POST /cache/explain", "POST /cache/unpin"], CHAT),
    "DELETE /cache": None,
}
COUNTERS = """requests hits misses prompt_tokens matched_tokens cached_tokens damaged suspensions
    memory_evictions disk_index_rebuilds disk_bytes_written disk_faults shared_tokens
    drafted_tokens"""
GAUGES = """memory_bytes memory_limit memory_blocks memory_checkpoints residents resident_bytes
    disk_bytes disk_limit disk_files waiting_requests running_requests suspended_requests
    current_step_seconds total_memory_limit weights_bytes running_bytes predicted_peak_bytes
    measured_peak_bytes disk_pending_bytes fitting_tokens"""
OTHER_METRICS = """mostly_prefilled_requests_total prefilled_tokens_total saved_seconds_total
    cached_ratio queue_seconds time_to_first_token_seconds"""
OTHER_STATS = "seconds_saved pins cleared_at loading model idle"
KEYS_OF_A_REPLY = "prompt_tokens matched_tokens cached_tokens tier reason seconds_saved"
KEYS_OF_A_ROW = """mostly_cached shared_tokens queue_seconds first_token_seconds text parting state
    prefilled_tokens reply_tokens tokens_per_second"""


def test_every_released_route_answers(tmp_path):
    with running(save_model("llama", tmp_path)) as server:
        found = {route: server.http(*route.split(), body).status for route, body in ROUTES.items()}
    assert found == dict.fromkeys(ROUTES, 200)


def test_released_stats_and_metrics_keep_their_names(tmp_path):
    with running(save_model("llama", tmp_path / "model"), cache_dir=tmp_path / "cache") as server:
        reply = server.chat(CHAT["messages"], max_tokens=1)
        stats, metrics = server.call("GET", "/cache/stats"), server.http("GET", "/metrics").text
        (row,) = server.call("GET", "/cache/requests")["requests"]
    assert set(f"{COUNTERS} {GAUGES} {OTHER_STATS}".split()) <= stats.keys()
    assert set(KEYS_OF_A_REPLY.split()) <= reply.keys()
    assert set(f"{KEYS_OF_A_REPLY} {KEYS_OF_A_ROW}".split()) <= row.keys()
    sampled = [*(f"{name}_total" for name in COUNTERS.split()), *GAUGES.split()]
    assert [name for name in sampled if f"\nmlx_cache_{name} " not in metrics] == []
    assert [n for n in OTHER_METRICS.split() if f"# TYPE mlx_cache_{n} " not in metrics] == []
