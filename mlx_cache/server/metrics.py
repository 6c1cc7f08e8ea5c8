"""``/metrics``, in Prometheus's text format. The only label is a cause, so none is users' text."""

from collections.abc import Mapping
from http import HTTPStatus
from types import SimpleNamespace

from mlx_cache.dependencies import require
from mlx_cache.engine.jobs import Started
from mlx_cache.errors import UnsupportedError
from mlx_cache.server.request_record import is_mostly_cached
from mlx_cache.store import Cause

_GAUGES = (
    "_bytes",
    "_limit",
    "_blocks",
    "_checkpoints",
    "_files",
    "residents",
    "fitting_tokens",
    "_requests",
    "_step_seconds",
)
_SHARES = (0.01, 0.1, 0.5, 0.9, 0.99)
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """The counts for Prometheus. Without the ``serve`` extra it counts nothing, and ``render`` says
    what to install."""

    def __init__(self) -> None:
        self._missing: UnsupportedError | None = None
        try:
            client = self._client = require("prometheus_client", extra="serve", purpose="/metrics")
        except UnsupportedError as error:
            self._missing = error
            return
        self._registry = client.CollectorRegistry()
        own = {"namespace": "mlx_cache", "registry": self._registry}
        self._mostly_prefilled = client.Counter(
            "mostly_prefilled_requests", "requests that skipped less than half", ["reason"], **own
        )
        self._prefilled = client.Counter(
            "prefilled_tokens", "tokens that were not skipped", ["reason"], **own
        )
        self._saved = client.Counter("saved_seconds", "estimated prefill time saved", **own)
        self._share = client.Histogram(
            "cached_ratio", "the share of a prompt that was skipped", buckets=_SHARES, **own
        )
        self._queued = client.Histogram(
            "queue_seconds", "until a request was admitted", buckets=_SECONDS, **own
        )
        self._first_token = client.Histogram(
            "time_to_first_token_seconds", "from a request's arrival", buckets=_SECONDS, **own
        )

    def observe(self, started: Started, first_token_s: float) -> None:
        if self._missing:
            return
        reuse, reasons = started.reuse, started.reasons
        # The last reason is the one that set the position.
        cause = (reasons[-1].cause if reasons else Cause.LAST_TOKEN).name.lower()
        self._mostly_prefilled.labels(cause).inc(not is_mostly_cached(reuse))
        self._prefilled.labels(cause).inc(reuse.prompt_tokens - reuse.cached_tokens)
        self._saved.inc(started.saved_s)
        self._queued.observe(started.queued_s)
        self._share.observe(reuse.cached_tokens / reuse.prompt_tokens)
        self._first_token.observe(first_token_s)

    def render(self, stats: Mapping[str, int]) -> tuple[int, str, bytes]:
        """Return an HTTP status, a content type and a body."""
        if self._missing:
            return HTTPStatus.NOT_IMPLEMENTED, "text/plain", f"{self._missing}\n".encode()
        kinds, families = self._client.metrics_core, list(self._registry.collect())
        for key, value in stats.items():
            kind = kinds.GaugeMetricFamily if key.endswith(_GAUGES) else kinds.CounterMetricFamily
            families.append(kind(f"mlx_cache_{key}", key.replace("_", " "), value=value))
        body = self._client.generate_latest(SimpleNamespace(collect=lambda: families))
        return HTTPStatus.OK, self._client.CONTENT_TYPE_LATEST, body
