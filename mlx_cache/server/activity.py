"""What the cache has done for each request: for the response, the log, the page and the metrics."""

import itertools
import logging
import threading
import time
from collections import deque
from dataclasses import asdict

from mlx_cache.chat.replies.events import End
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.engine.jobs import Started
from mlx_cache.models.loading.served import ModelInfo
from mlx_cache.server.metrics import Metrics

logger = logging.getLogger("mlx_cache")

_MAX_REQUESTS = 100
_EXCERPT_CHARACTERS = 200
_EXCERPT_TOKENS = 40


class Activity:
    def __init__(self) -> None:
        self.metrics = Metrics()
        self.cleared_at: float | None = None  # when the requests were last forgotten
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._latest: deque[Json] = deque(maxlen=_MAX_REQUESTS)
        self._seconds_saved = 0.0

    def record(
        self, route: str, turn: Turn, model: ModelInfo, started: Started, first_token_s: float
    ) -> tuple[Json, Json]:
        """Note a first token, and return the response's ``cache`` object and the page's row."""
        reuse, saved_s = started.reuse, started.saved_s
        report = asdict(reuse) | {"seconds_saved": round(saved_s, 4)}
        # A template's first tokens hit in every request, so a hit alone says little.
        is_mostly_cached = 2 * reuse.cached_tokens >= reuse.prompt_tokens
        verdict = "mostly cached" if is_mostly_cached else "mostly prefilled"
        row = {
            "id": next(self._ids),
            "time": time.time(),
            "route": route,
            "model": model.name,
            "mostly_cached": is_mostly_cached,
            **report,
            "shared_tokens": started.shared_tokens,
            "queue_seconds": round(started.queued_s, 4),
            "first_token_seconds": round(first_token_s, 4),
            "private": turn.is_private,
            "text": None if turn.is_private else _excerpt(turn, model),
            "parting": started.parting and started.parting.texts(model.tokenizer),
        }
        with self._lock:
            self._latest.appendleft(row)
            self._seconds_saved += saved_s
        self.metrics.observe(started, is_mostly_cached, first_token_s)
        logger.info(
            "%s %s: skipped %d of %d tokens, matched %d%s; first token in %.2f s, %.2f s saved%s",
            *(route, verdict, reuse.cached_tokens, reuse.prompt_tokens, reuse.matched_tokens),
            *(f", from {reuse.tier}" if reuse.tier else "", first_token_s, saved_s),
            f" ({reuse.reason})" if reuse.reason else "",
        )
        return report, row

    def record_end(self, row: Json, end: End) -> None:
        """Add the drafted tokens of one of a request's replies."""
        row["drafted_tokens"] += end.drafted_tokens
        if end.drafted_tokens:
            counts = end.drafted_tokens, end.num_tokens
            logger.info("%s drafted %d of its reply's %d tokens", row["route"], *counts)

    @property
    def seconds_saved(self) -> float:
        return round(self._seconds_saved, 4)

    def latest(self) -> list[Json]:
        """Return the rows of the latest requests, the newest first."""
        with self._lock:
            return list(self._latest)

    def forget_requests(self) -> None:
        with self._lock:
            self._latest.clear()
            self.cleared_at = time.time()


def _excerpt(turn: Turn, model: ModelInfo) -> str | None:
    """Return the start of a chat's last text or of a plain prompt, or None for several prompts."""
    if turn.chat is not None:
        parts = (p for m in reversed(turn.chat.messages) for p in reversed(m["content"]))
        text = next((part["text"] for part in parts if part.get("text")), "")
    elif len(turn.texts) != 1:
        return None
    elif not isinstance(text := turn.texts[0], str):
        text = model.tokenizer.decode(text[:_EXCERPT_TOKENS])
    line = " ".join(text[:_EXCERPT_CHARACTERS].encode(errors="replace").decode().split())
    return line + "…" * (len(text) > _EXCERPT_CHARACTERS)
