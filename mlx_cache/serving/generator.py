"""The generation thread: mlx-lm's loop, with each request opened in the cache."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np
import xxhash

from mlx_cache.chats.chat import Chat, Json
from mlx_cache.chats.tool_order import ToolOrders
from mlx_cache.errors import InputError
from mlx_cache.mlx_lm_compat import server as compat
from mlx_cache.serving.activity import Activity
from mlx_cache.serving.ahead import PrefillAhead
from mlx_cache.serving.cache import ServerCache
from mlx_cache.serving.job import Job
from mlx_cache.serving.provider import Provider

T = TypeVar("T")


class Generator(compat.ResponseGenerator):
    """Each of mlx-lm's request objects that is given to it has a ``job``."""

    def __init__(self, provider: Provider, cache: ServerCache) -> None:
        self.provider, self.cache, provider.cache = provider, cache, cache
        self.activity, self.tool_orders = Activity(), ToolOrders()
        self.ahead = PrefillAhead(provider, cache)
        self._errands: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        super().__init__(provider, cache)

    def generate(self, request: Any, *args: Any, **keywords: Any) -> tuple[Any, Iterator[Any]]:
        """A queued request is restored later than mlx-lm expects, so its count is set late too."""
        job: Job = request.job
        context, responses = super().generate(request, *args, **keywords)
        context.tool_parser = functools.partial(_parse_whole_calls, context.tool_parser)

        def counted() -> Iterator[Any]:
            for response in responses:
                if job.is_abandoned:
                    raise ConnectionAbortedError
                if job.report is None:
                    job.report = self.activity.record(job)
                    context.prompt_cache_count = job.report["cached_tokens"]
                job.reply_tokens += 1
                yield response

        return context, counted()

    def run(self, errand: Callable[[], T]) -> T:
        """Run it on the generation thread, between two steps, and wait for its result."""
        future: Future[T] = Future()
        self._errands.append((errand, future))
        self.requests.put(None)  # ends the thread's wait for a request
        while True:
            try:
                return future.result(timeout=1)
            except TimeoutError:
                if future.done():
                    raise
                if not self.generation_available():
                    raise compat.ServerStoppingError from None

    def between_steps(self, *, is_idle: bool) -> None:
        self.cache.require_running()
        while self._errands:
            errand, future = self._errands.popleft()
            try:
                future.set_result(errand())
            except Exception as error:
                future.set_exception(error)
        if is_idle:
            self.ahead.work(must_give_way=lambda: not self.requests.empty())

    def prepare(self, job: Job, template_settings: Json | None, *, remember: bool = False) -> Chat:
        """The job's chat for the loaded model. ``remember`` says whether later requests should keep
        the order of its tools."""
        assert job.chat is not None
        provider, chat = self.provider, job.chat
        if provider.processor is None:
            chat = chat.without_images()
            if chat.has_images:
                raise InputError("the request has an image, and this model takes only text")
        job.chat = self.tool_orders.stable(chat, job.salt, remember=remember)
        job.model_key = provider.model_key
        job.template_settings = self.cli_args.chat_template_args | (template_settings or {})
        return job.chat

    def open(self, request: Any, args: Any) -> tuple[list[int], str, Any]:
        job: Job = request.job
        job.is_invalid = True  # whatever fails here is the request's own fault
        if job.chat is not None:
            # mlx-lm has put each picture's bytes in place of its URL.
            job.chat = Chat(_with_images_of(request.messages, job.chat.messages), job.chat.tools)
            chat = self.prepare(job, args.chat_template_kwargs, remember=job.stores)
            vars(request).update(self.provider.template.adapt(chat).request())
            self.ahead.forget_earlier_turns(job)
        prompt, initial_state, vision = self.tokenize(request, args)
        cached = job.request = self.cache.open_request(
            prompt,
            prompt if vision is None else _key_by_pixels(vision),
            alone=self.is_serving_alone,
            num_draft_tokens=args.num_draft_tokens,
            salt=job.salt,
            store=job.stores,
        )
        cached.shows_text = not job.is_private
        if job.chat is not None and job.stores and cached.runner.needs_checkpoint:
            cached.marks = self.provider.template.marks(job.chat, prompt, job.template_settings)
        if vocab_size := cached.runner.vocab_size:
            _rehearse_sampling(args, self.provider.tokenizer, vocab_size)
        job.is_invalid = False
        return prompt, initial_state, vision

    def stop_and_join(self) -> None:
        """The thread stops at the model's next step, and stores what it has computed."""
        self.cache.is_stopping = True
        self.requests.put(None)
        self.join()


def _parse_whole_calls(parser: Any, text: str, tools: Any) -> list[Json]:
    """mlx-lm passes over a call that raises ``ValueError``, but fails on one that lacks a field."""
    parsed = parser(text, tools)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise ValueError("it names no tool")
    return [call | {"arguments": call.get("arguments", {})} for call in calls]


def _with_images_of(sent: list[Json], messages: list[Json]) -> list[Json]:
    return [
        ours if isinstance(theirs["content"], str) else ours | {"content": theirs["content"]}
        for ours, theirs in zip(messages, sent, strict=True)
    ]


def _key_by_pixels(vision: Any) -> list[int]:
    """mlx-lm's own key, in which each picture's id comes from its URL, with ids from the pixels."""
    ids = {}
    for start, pixels in zip(vision.starts, vision.pixel_values, strict=False):
        digest = xxhash.xxh3_64(str(pixels.shape).encode())
        digest.update(np.ascontiguousarray(pixels.astype(mx.float32)).data)
        ids[vision.cache_key[start]] = -1 - (digest.intdigest() >> 1)
    return [ids[token] if token < 0 else token for token in vision.cache_key]


def _rehearse_sampling(args: Any, tokenizer: Any, vocab_size: int) -> None:
    """A parameter that fails only inside a batch would fail every other request of that batch."""
    if not all(-vocab_size <= token < vocab_size for token in args.logits.logit_bias or ()):
        raise InputError(f"logit_bias takes token ids from 0 to {vocab_size - 1}")
    if args.seed is not None and not 0 <= args.seed < 1 << 64:
        raise InputError("seed must be from 0 to 2**64 - 1")
    for word in args.stop_words:
        tokenizer.encode(word)
    processors, sampler = compat.sampling_steps(args, tokenizer)
    logits = mx.zeros((1, vocab_size))  # nothing is evaluated
    for processor in processors:
        logits = processor(mx.array([0]), logits)
    sampler(logits)
