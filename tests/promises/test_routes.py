"""The routes of each release answer."""

import pytest

from tests.serving.support import running, user
from tests.support import save_model

CHAT = {"model": "default_model", "messages": [user("Hi")], "max_tokens": 1}
RELEASED = {
    "0.1.0": {
        "GET /health": None,
        "GET /metrics": None,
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
