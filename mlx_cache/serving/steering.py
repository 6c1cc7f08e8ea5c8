"""What the /cache routes and count_tokens do. Each waits for the generation thread."""

from collections.abc import Callable
from dataclasses import asdict
from http import HTTPStatus
from types import SimpleNamespace
from typing import TypeVar

from mlx_lm import server

from mlx_cache.chats.chat import Chat, Json, field
from mlx_cache.engine.reuse import parting_texts
from mlx_cache.errors import CacheError, InputError, first_line
from mlx_cache.serving.cache import UncountedRequest
from mlx_cache.serving.chat_path import HttpError
from mlx_cache.serving.generator import Generator
from mlx_cache.serving.job import Job
from mlx_cache.serving.protocols.base import Protocol, read_job

T = TypeVar("T")


def warm(generator: Generator, body: Json) -> Json:
    pin = field(body, "pin", bool, False)
    if body.get("cache_store") is False:
        raise InputError("warming cannot be combined with cache_store false")

    def run(request: UncountedRequest, job: Job) -> Json:
        request.warm(generator.cache.require_running)
        if request.refusal:
            raise CacheError(f"nothing could be stored: {request.refusal}")
        if pin:
            request.pin()
        stored = request.explain().reuse.matched_tokens
        return asdict(request.reuse) | {"stored_tokens": stored, "pinned": pin}

    return _on_prompt(generator, body, run, remember=True)


def explain(generator: Generator, body: Json) -> Json:
    def run(request: UncountedRequest, job: Job) -> Json:
        found = request.explain()
        texts = {} if job.is_private else parting_texts(found, request.runner.tokenizer)
        return asdict(found.reuse) | texts

    return _on_prompt(generator, body, run)


def unpin(generator: Generator, body: Json) -> Json:
    return _on_prompt(generator, body, lambda request, job: {"unpinned": request.unpin()})


def clear(generator: Generator) -> Json:
    def run() -> Json:
        generator.ahead.clear()
        generator.tool_orders.clear()
        generator.activity.forget_requests()
        generator.cache.store.clear()
        return {"cleared": True}

    return generator.run(run)


def stats(generator: Generator) -> Json:
    pins = [asdict(pin) for pin in generator.cache.store.pins()]
    saved = {"seconds_saved": generator.activity.seconds_saved}
    return generator.cache.stats() | saved | {"pins": pins}


def count_tokens(generator: Generator, protocol: Protocol) -> Json:
    """As the loaded model counts them."""

    def run() -> Json:
        _require_model(generator)
        job, given = protocol.job, protocol.request.get("chat_template_kwargs")
        chat = generator.provider.template.adapt(generator.prepare(job, given)).request()
        request = server.CompletionRequest("chat", "", chat["messages"], chat["tools"], None)
        settings = SimpleNamespace(chat_template_kwargs=job.template_settings)
        try:
            return {"input_tokens": len(generator.tokenize(request, settings)[0])}
        except Exception as error:  # a template raises whatever it likes
            raise InputError(first_line(error)) from error

    return generator.run(run)


def _on_prompt(
    generator: Generator,
    body: Json,
    action: Callable[[UncountedRequest, Job], T],
    *,
    remember: bool = False,
) -> T:
    job, provider = read_job("/cache", body), generator.provider
    job.chat, settings = Chat.of(body), field(body, "chat_template_kwargs", dict, None)
    if job.chat.has_images or not (job.chat.messages or job.chat.tools):
        raise InputError("give messages or tools, with no images")

    def run() -> T:
        _require_model(generator)
        if not provider.is_loaded(field(body, "model", str, None)):
            raise HttpError(HTTPStatus.CONFLICT, "that model is not the one that is loaded")
        chat = generator.prepare(job, settings, remember=remember)
        tokens = provider.template.tokens(chat, job.template_settings)
        return action(generator.cache.open_uncounted(tokens, job.salt), job)

    return generator.run(run)


def _require_model(generator: Generator) -> None:
    if generator.provider.model is None:  # as after a request for one that could not be loaded
        generator.provider.load_default()
    if generator.provider.model is None:
        raise InputError("no model is loaded: start the server with --model")
