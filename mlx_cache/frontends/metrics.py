"""``stats()`` in Prometheus's text format."""

from collections.abc import Mapping
from http import HTTPStatus
from types import SimpleNamespace

from mlx_cache.errors import UnsupportedError
from mlx_cache.loading.packages import require

_GAUGES = ("_bytes", "_limit", "_blocks", "_checkpoints", "_files", "residents")
# Prometheus wants a name to end in its unit, so these keys are given under a second name too.
_WITH_UNIT = {"_limit": "_limit_bytes", "_bytes_written": "_written_bytes"}


def render_metrics(stats: Mapping[str, int]) -> tuple[int, str, bytes]:
    """An HTTP status, a content type and a body. No metric has a label, so none has users' text."""
    try:
        prometheus = require("prometheus_client", extra="serve", purpose="/metrics")
        core = require("prometheus_client.core", extra="serve", purpose="/metrics")
    except UnsupportedError as error:
        return HTTPStatus.NOT_IMPLEMENTED, "text/plain", f"{error}\n".encode()
    families = []
    for key, value in stats.items():
        family = core.GaugeMetricFamily if key.endswith(_GAUGES) else core.CounterMetricFamily
        names = [key.removesuffix(a) + b for a, b in _WITH_UNIT.items() if key.endswith(a)]
        families += [
            family(f"mlx_cache_{n}", key.replace("_", " "), value=value) for n in (key, *names)
        ]
    body = prometheus.generate_latest(SimpleNamespace(collect=lambda: families))
    return HTTPStatus.OK, prometheus.CONTENT_TYPE_LATEST, body
