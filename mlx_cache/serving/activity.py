"""What the cache has done for each request: for the response, the log, the page and the metrics."""

import itertools
import logging
import threading
import time
from collections import deque
from dataclasses import asdict

from mlx_cache.chats.chat import Json
from mlx_cache.engine.reuse import parting_texts
from mlx_cache.serving.job import Job
from mlx_cache.serving.metrics import Metrics

logger = logging.getLogger("mlx_cache")

_MAX_REQUESTS = 100


class Activity:
    def __init__(self) -> None:
        self.metrics = Metrics()
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._latest: deque[Json] = deque(maxlen=_MAX_REQUESTS)
        self._seconds_saved = 0.0

    def record(self, job: Job) -> Json:
        """Call at the job's first token. Returns the response's ``cache`` object."""
        request, now = job.request, time.perf_counter()
        assert request is not None
        reuse, first_token_s = request.reuse, now - job.arrived
        saved_s = max(
            0.0, reuse.cached_tokens * request.speed.seconds_per_token - request.restore_s
        )
        request.speed.observe(reuse.prompt_tokens - reuse.cached_tokens, now - request.restored_at)
        report = asdict(reuse) | {"seconds_saved": round(saved_s, 4)}
        # A few tokens of a template match in every request, so they do not make a hit.
        is_hit = 2 * reuse.cached_tokens >= reuse.prompt_tokens
        outcome = "hit" if is_hit else "miss"
        row = {
            "time": time.time(),
            "route": job.route,
            "model": request.runner.name,
            "outcome": outcome,
            **report,
            "first_token_seconds": round(first_token_s, 4),
            "private": job.is_private,
            "parting": request.parting and parting_texts(request.parting, request.runner.tokenizer),
        }
        with self._lock:
            self._latest.appendleft({"id": next(self._ids)} | row)
            self._seconds_saved += saved_s
        self.metrics.observe(reuse, request.reasons, is_hit, first_token_s, saved_s)
        logger.info(
            "%s %s: cached %d of %d tokens, matched %d%s; first token in %.2f s, %.2f s saved%s",
            *(job.route, outcome, reuse.cached_tokens, reuse.prompt_tokens, reuse.matched_tokens),
            *(f", from {reuse.tier}" if reuse.tier else "", first_token_s, saved_s),
            f" ({reuse.reason})" if reuse.reason else "",
        )
        return report

    @property
    def seconds_saved(self) -> float:
        return round(self._seconds_saved, 4)

    def latest(self) -> list[Json]:
        """The newest first."""
        with self._lock:
            return list(self._latest)

    def forget_requests(self) -> None:
        with self._lock:
            self._latest.clear()
