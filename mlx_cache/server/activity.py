"""The requests in flight and the latest that have ended: for the log, the page and the metrics."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterator

from starlette.requests import ClientDisconnect

from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.engine.policy import SequenceStatus
from mlx_cache.engine.served import ServedEngine
from mlx_cache.server.errors import for_owner
from mlx_cache.server.metrics import Metrics
from mlx_cache.server.request_record import RequestRecord, State

logger = logging.getLogger("mlx_cache")

PROGRESS_S = 10.0  # between two lines of the log about a request that is running
_MAX_ENDED = 100


class Activity:
    def __init__(self, scheduler: ServedEngine) -> None:
        self.metrics = Metrics()
        self.cleared_at: float | None = None  # when the ended requests were last forgotten
        self.seconds_saved = 0.0
        self.in_flight: list[RequestRecord] = []
        self._scheduler, self._numbers = scheduler, itertools.count(1)
        self._ended: deque[RequestRecord] = deque(maxlen=_MAX_ENDED)

    @contextlib.contextmanager
    def tracking(self, route: str, turn: Turn) -> Iterator[RequestRecord]:
        """Show a request as in flight for the length of the block, and then how that ended. Whoever
        answers a failure logs it."""
        record = RequestRecord(next(self._numbers), route, turn)
        self.in_flight.append(record)
        progress = asyncio.ensure_future(self._log_progress(record))
        state: State = "cancelled"
        try:
            yield record
            state = "done"
        except ClientDisconnect:
            raise
        except Exception as error:
            state, record.error = "failed", for_owner(error, is_private=turn.is_private)
            raise
        finally:
            progress.cancel()
            record.follow(self._statuses())
            record.close(state)
            self.in_flight.remove(record)
            self._ended.append(record)
            if record.error is None or record.first_token_s:
                logger.info("#%d %s %s", record.number, route, record.summary())

    def rows(self) -> Json:
        """Return the page's rows, the newest first. Those with no first token are listed apart,
        since they lack most figures."""
        statuses = self._statuses()
        for record in self.in_flight:
            record.follow(statuses)
        records = sorted([*self.in_flight, *self._ended], key=lambda each: -each.number)
        return {
            "requests": [each.row() for each in records if each.first_token_s],
            "before_first_token": [each.row() for each in records if not each.first_token_s],
        }

    def num_waiting_outside_engine(self) -> int:
        """Count the requests that the engine has not taken in, as during a load or a long step. Any
        thread may call this."""
        known = self._statuses().keys()
        waiting = [each for each in list(self.in_flight) if each.state == "waiting"]
        return sum(known.isdisjoint(map(id, each.prompts)) for each in waiting)

    def forget_stored_text(self) -> None:
        """Forget the requests that have ended, and what the others quote of stored prompts."""
        self._ended.clear()
        self.cleared_at = time.time()
        for record in self.in_flight:
            record.parting = None

    def _statuses(self) -> dict[int, list[SequenceStatus]]:
        statuses = defaultdict(list)
        for sequence in self._scheduler.sequences():
            statuses[id(sequence.job.prompt)].append(sequence.status)
        return statuses

    async def _log_progress(self, record: RequestRecord) -> None:
        while True:
            await asyncio.sleep(PROGRESS_S)
            record.follow(self._statuses())
            if record.state in ("prefilling", "replying"):
                logger.info("#%d %s is %s", record.number, record.route, record.progress())
