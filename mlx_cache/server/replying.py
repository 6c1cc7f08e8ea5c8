"""Running one turn through the scheduler, and sending its reply as it comes."""

import asyncio
import dataclasses
import functools
import json
import time
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from mlx_cache.chat.replies.events import Event, as_message
from mlx_cache.chat.replies.parsing import ReplyParser
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.templates.rendering import Renderer
from mlx_cache.engine.jobs import Job, Output, Progress, Prompt, Started, Token
from mlx_cache.engine.sampling import Sampling
from mlx_cache.server.errors import as_http_error
from mlx_cache.server.mailbox import Mailbox
from mlx_cache.server.protocols.base import Protocol, WireEvents
from mlx_cache.server.service import Service
from mlx_cache.server.wire import error_response, json_response

KEEP_ALIVE_S = 5.0
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


@dataclass
class _Choice:
    job: Job
    parser: ReplyParser
    started: Started | None = None  # until it has been reported


class Replying:
    """An ASGI application for one request. A stream begins with its first event, so that an
    earlier failure still gets its status."""

    def __init__(
        self, service: Service, protocol: Protocol, route: str, nbytes: int, arrived: float
    ) -> None:
        """``nbytes`` is the size of the request's body."""
        self._route, self._nbytes = route, nbytes
        self._service, self._protocol, self._arrived = service, protocol, arrived
        self._turn = protocol.turn
        self._choices: list[_Choice] = []
        self._outputs: Mailbox[tuple[int, Output]] = Mailbox()
        self._has_begun: set[int] = set()  # the choices that have had a token
        self._said: list[Event] = []  # by the first choice
        self._sending = asyncio.Lock()  # which keeps the writes in their order
        self._writes: set[asyncio.Future[None]] = set()
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._loop = send, asyncio.get_running_loop()
        work, protocol = asyncio.ensure_future(self._generate()), self._protocol
        departure = asyncio.ensure_future(_await_departure(receive))
        self._service.num_replies += 1
        try:
            while not (work.done() or departure.done()):
                await asyncio.wait(
                    [work, departure], timeout=KEEP_ALIVE_S, return_when=asyncio.FIRST_COMPLETED
                )
                if not (work.done() or departure.done()):
                    await self._stream(protocol.keep_alive(None))
        finally:
            self._service.num_replies -= 1
            for choice in self._choices:
                self._service.scheduler.cancel(choice.job)
            departure.cancel()
            is_whole = not work.cancel()
        await asyncio.gather(*self._writes)
        if not is_whole:
            return
        try:
            work.result()
            ending = list(protocol.end())
        except Exception as cause:
            error = as_http_error(cause)
            is_told_in_stream = protocol.streams_overflow and error.overflow
            if not (self._is_streaming or (is_told_in_stream and self._turn.is_streamed)):
                await error_response(type(protocol), error)(scope, receive, send)
                return
            ending = list(protocol.fail(error))
        if self._turn.is_streamed:
            await self._stream(ending, is_last=True)
        else:
            await json_response(protocol.result)(scope, receive, send)

    async def _generate(self) -> None:
        service, outputs = self._service, self._outputs
        async with service.models.using(await service.models.resolve(self._turn.model)) as renderer:
            self._turn = await renderer.with_pictures(self._turn)
            self._choices = await service.work(
                functools.partial(self._make_choices, renderer),
                self._nbytes,
                is_heavy=bool(self._turn.downloads),
            )
            await asyncio.to_thread(service.scheduler.submit, *(c.job for c in self._choices))
            while not all(choice.parser.has_ended for choice in self._choices):
                events: list[Json | str] = []
                try:
                    for index, output in await outputs.take():  # they go out in one write
                        events += self._take(index, output, renderer)
                finally:  # a client that stops reading must not keep the model loaded
                    self._writes.add(write := asyncio.ensure_future(self._stream(events)))
                    write.add_done_callback(self._writes.discard)
        if service.settings.prefills_ahead and len(self._choices) == 1:
            message = as_message(self._said)
            self._loop.run_in_executor(None, service.ahead.add, self._turn, message, renderer)

    def _make_choices(self, renderer: Renderer) -> list[_Choice]:
        """On a worker thread."""
        turn = self._turn = renderer.prepare(self._turn, remember=self._turn.stores)
        self._service.ahead.forget_earlier_turns(turn)
        choices: list[_Choice] = []
        family = object()
        for prompt in renderer.prompts(turn):
            max_tokens = max(1, min(turn.max_tokens, renderer.context_length - len(prompt.tokens)))
            begins_thinking = turn.chat is not None and renderer.ends_in_thinking(prompt)
            grammar, enforced = self._service.grammars.of(
                turn, renderer, begins_thinking=begins_thinking
            )
            sampling = dataclasses.replace(turn.sampling, grammar=grammar)
            sampling.check(renderer.info.vocab_size)
            for sample in range(turn.num_samples):
                job = self._job(prompt, len(choices), sample, sampling)
                job.max_tokens, job.family = max_tokens, family
                parser = ReplyParser(
                    renderer.tokenizer,
                    turn,
                    begins_thinking=begins_thinking,
                    is_clipped=max_tokens < turn.max_tokens,
                    enforced=enforced,
                )
                choices.append(_Choice(job, parser))
            self._protocol.on_prompt(prompt.tokens, renderer.tokenizer)
        return choices

    def _job(self, prompt: Prompt, index: int, sample: int, sampling: Sampling) -> Job:
        turn = self._turn
        if sampling.seed is not None:
            sampling = dataclasses.replace(sampling, seed=(sampling.seed + sample) % (1 << 64))
        return Job(
            prompt,
            functools.partial(self._hear, index),
            sampling=sampling,
            salt=turn.salt,
            stores=turn.stores,
            is_counted=sample == 0,
            shows_text=sample == 0 and not turn.is_private,
        )

    def _hear(self, index: int, output: Output) -> None:
        """On the model's thread."""
        is_urgent = isinstance(output, Exception)
        if isinstance(output, Token):
            is_urgent = output.finish is not None or index not in self._has_begun
            self._has_begun.add(index)
        self._outputs.put((index, output), is_urgent=is_urgent)

    def _take(self, index: int, output: Output, renderer: Renderer) -> list[Json | str]:
        choice, protocol = self._choices[index], self._protocol
        match output:
            case Token():
                if choice.started:
                    self._report(choice.started, renderer)
                    choice.started = None
                events = choice.parser.feed(output)
                if choice.parser.has_ended:
                    self._service.scheduler.cancel(choice.job)
                if index == 0 and self._service.settings.prefills_ahead:
                    self._said += events
                return [wire for event in events for wire in protocol.add(index, event)]
            case Started() if choice.job.is_counted:
                choice.started = output
                protocol.cached_tokens += output.reuse.cached_tokens
            case Progress():
                return list(protocol.keep_alive(output))
            case Exception() if not choice.parser.has_ended:
                raise output
        return []

    def _report(self, started: Started, renderer: Renderer) -> None:
        service, first_token_s = self._service, time.perf_counter() - self._arrived
        report = service.activity.record(
            self._route, self._turn, renderer.info, started, first_token_s
        )
        self._protocol.report = self._protocol.report or report
        if service.settings.trace_file:
            service.settings.trace_file.add(self._turn)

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
