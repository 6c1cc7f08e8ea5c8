"""``stats()`` in Prometheus's text format."""

from collections.abc import Mapping
from http import HTTPStatus
from types import SimpleNamespace

from mlx_cache.errors import UnsupportedError
from mlx_cache.loading.packages import require

_GAUGES = ("_bytes", "_limit", "_blocks", "_checkpoints", "_files", "residents")


def render_metrics(stats: Mapping[str, int]) -> tuple[int, str, bytes]:
    """An HTTP status, a content type and a body. No metric has a label, so none has users' text."""
    try:
        prometheus = require("prometheus_client", extra="serve", purpose="/metrics")
        core = require("prometheus_client.core", extra="serve", purpose="/metrics")
    except UnsupportedError as error:
        return HTTPStatus.NOT_IMPLEMENTED, "text/plain", f"{error}\n".encode()
    families = [
        (core.GaugeMetricFamily if name.endswith(_GAUGES) else core.CounterMetricFamily)(
            f"mlx_cache_{name}", name.replace("_", " "), value=value
        )
        for name, value in stats.items()
    ]
    body = prometheus.generate_latest(SimpleNamespace(collect=lambda: families))
    return HTTPStatus.OK, prometheus.CONTENT_TYPE_LATEST, body
