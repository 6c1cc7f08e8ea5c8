"""The generation thread: mlx-lm's loop, with each request opened in the cache."""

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
                self.cache.require_running()

    def between_steps(self, *, is_idle: bool) -> None:
        while self._errands:
            errand, future = self._errands.popleft()
            try:
                future.set_result(errand())
            except Exception as error:
                future.set_exception(error)
        if is_idle:
            self.ahead.work(must_give_way=lambda: not self.requests.empty())

    def prepare(self, job: Job, template_settings: Json | None, *, remember: bool) -> Chat:
        """Put the job's chat into the form that the loaded model's template reads. ``remember``
        says whether later requests should keep the order of its tools."""
        assert job.chat is not None
        provider = self.provider
        if job.chat.has_images and provider.processor is None:
            raise InputError("the request has an image, and this model takes only text")
        chat = self.tool_orders.stable(job.chat, job.salt, remember=remember)
        job.chat, job.model_key = provider.template.adapt(chat), provider.model_key
        job.template_settings = self.cli_args.chat_template_args | (template_settings or {})
        return job.chat

    def open(self, request: Any, args: Any) -> tuple[list[int], str, Any]:
        job: Job = request.job
        job.is_invalid = True  # whatever fails here is the request's own fault
        if job.chat is not None:
            # mlx-lm has put each picture's bytes in place of its URL.
            job.chat = Chat(_with_images_of(request.messages, job.chat.messages), job.chat.tools)
            chat = self.prepare(job, args.chat_template_kwargs, remember=job.stores)
            vars(request).update(chat.request())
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
        self.cache.is_stopping = True
        super().stop_and_join()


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
    if not all(0 <= token < vocab_size for token in args.logits.logit_bias or ()):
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
