"""Sending the reply to one request as it comes."""

import asyncio
import functools
import json
from dataclasses import asdict

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from mlx_cache.chat.mailbox import Mailbox
from mlx_cache.chat.replies.events import End, Event
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.chat.running import Mail, RunningTurn
from mlx_cache.chat.templates.rendering import Renderer
from mlx_cache.engine.jobs import Progress, Started, Token
from mlx_cache.server.errors import logged
from mlx_cache.server.protocols.base import Protocol, WireEvents
from mlx_cache.server.service import Service
from mlx_cache.server.wire import error_response, json_response

KEEP_ALIVE_S = 5.0
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Replying:
    """An ASGI application for one request. A stream begins with its first event, so that an
    earlier failure still gets its status."""

    def __init__(self, service: Service, protocol: Protocol, nbytes: int) -> None:
        """``nbytes`` is the size of the request's body."""
        self._service, self._protocol, self._nbytes = service, protocol, nbytes
        self._turn = protocol.turn
        self._running: RunningTurn | None = None
        self._sending = asyncio.Lock()  # which keeps the writes in their order
        self._writes: set[asyncio.Future[None]] = set()
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, protocol = send, self._protocol
        try:
            await self._run(scope["path"], receive)
            ending = list(protocol.end())
        except ClientDisconnect:
            return
        except Exception as cause:
            error = logged(scope, cause, is_private=self._turn.is_private)
            is_told_in_stream = protocol.streams_overflow and error.overflow
            if not (self._is_streaming or (is_told_in_stream and self._turn.is_streamed)):
                await error_response(type(protocol), error)(scope, receive, send)
                return
            ending = list(protocol.fail(error))
        if self._turn.is_streamed:
            await self._stream(ending, is_last=True)
        else:
            await json_response(protocol.result)(scope, receive, send)

    async def _run(self, route: str, receive: Receive) -> None:
        """Generate the reply and keep its stream alive, unless the client hangs up."""
        work = asyncio.ensure_future(self._generate())
        departure = asyncio.ensure_future(_await_departure(receive))
        try:
            with self._service.activity.tracking(route, self._turn) as self._record:
                while not work.done():
                    if departure.done():
                        raise ClientDisconnect
                    done, _ = await asyncio.wait(
                        [work, departure], timeout=KEEP_ALIVE_S, return_when=asyncio.FIRST_COMPLETED
                    )
                    if not done:
                        self._write(self._protocol.keep_alive(None))
                work.result()
        finally:
            if self._running:
                self._running.cancel()
            departure.cancel()
            work.cancel()
            await asyncio.gather(*self._writes)

    async def _generate(self) -> None:
        service, mailbox = self._service, Mailbox[Mail]()
        async with service.models.using(await service.models.resolve(self._turn.model)) as renderer:
            turn = await renderer.with_pictures(self._turn)
            prepare = functools.partial(self._prepare, turn, renderer, mailbox)
            running = await service.work(prepare, self._nbytes, is_heavy=bool(turn.downloads))
            self._running, self._turn = running, running.turn
            self._record.on_prompts(running.prompts, running.turn, renderer.info)
            await asyncio.to_thread(running.submit)
            while not running.has_ended:
                events: list[Json | str] = []
                try:
                    for index, output in await mailbox.take():  # they go out in one write
                        if isinstance(output, Token):
                            self._record.on_token()
                        for event in running.read(index, output):
                            events += self._written(index, event, renderer)
                        self._protocol.cached_tokens = running.cached_tokens
                finally:
                    self._write(events)
        if service.settings.prefills_ahead and turn.num_samples == 1:
            loop = asyncio.get_running_loop()
            loop.run_in_executor(None, service.ahead.add, self._turn, running.reply(0), renderer)

    def _prepare(self, turn: Turn, renderer: Renderer, mailbox: Mailbox[Mail]) -> RunningTurn:
        running = RunningTurn(turn, renderer, mailbox.put)
        if running.turn.date:
            self._service.pins.look_at(turn.salt)
        self._service.ahead.forget_earlier_turns(running.turn)
        for prompt in running.prompts:
            self._protocol.on_prompt(prompt.tokens, renderer.tokenizer)
        return running

    def _written(
        self, index: int, event: Event | Started | Progress, renderer: Renderer
    ) -> WireEvents:
        if isinstance(event, Progress):
            return self._protocol.keep_alive(event)
        if isinstance(event, Started):
            self._report(event, renderer)
            return ()
        if isinstance(event, End) and self._protocol.report:
            self._record.on_end_of_reply(event)
            self._protocol.report["drafted_tokens"] += event.drafted_tokens
        return self._protocol.add(index, event)

    def _report(self, started: Started, renderer: Renderer) -> None:
        service = self._service
        self._record.on_started(started, renderer.tokenizer)
        service.activity.metrics.observe(started, self._record.age_s)
        service.activity.seconds_saved += started.saved_s
        report = asdict(started.reuse) | {"seconds_saved": round(started.saved_s, 4)}
        self._protocol.report = self._protocol.report or report
        if service.settings.trace_file:
            service.settings.trace_file.add(self._turn)

    def _write(self, events: WireEvents) -> None:
        """Send in the background, or a client that stops reading would keep the model loaded."""
        self._writes.add(write := asyncio.ensure_future(self._stream(events)))
        write.add_done_callback(self._writes.discard)

    async def _stream(self, events: WireEvents, *, is_last: bool = False) -> None:
        if not self._turn.is_streamed or not (body := b"".join(map(_encode, events))):
            return
        async with self._sending:
            if not self._is_streaming:
                self._is_streaming = True
                start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                await self._send(start)
                body = b"".join(map(_encode, self._protocol.begin())) + body
            await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


async def _await_departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _encode(event: Json | str) -> bytes:
    if isinstance(event, dict):
        name = f"event: {event['type']}\n" if "type" in event else ""
        event = f"{name}data: {json.dumps(event)}"
    return f"{event}\n\n".encode()
