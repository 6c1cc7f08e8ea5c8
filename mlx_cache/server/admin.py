"""What the /cache routes do."""

import asyncio
from dataclasses import asdict
from http import HTTPStatus

import numpy as np

from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.fields import field
from mlx_cache.chat.requests.reading import read_prompt_turn, require_text_chat
from mlx_cache.chat.requests.turn import ModelChoice, Turn
from mlx_cache.chat.templates.rendering import Renderer
from mlx_cache.engine.jobs import Prompt
from mlx_cache.engine.policy import Priority
from mlx_cache.engine.prompt_actions import PromptAction
from mlx_cache.engine.warming import finish_warming, start_warming
from mlx_cache.errors import InputError
from mlx_cache.reuse.labels import label
from mlx_cache.server.errors import HttpError
from mlx_cache.server.service import Service
from mlx_cache.store.tiers.base import Origin, prompt_id
from mlx_cache.tokens import TOKEN_DTYPE


async def warm(service: Service, body: Json) -> Json:
    pin, scheduler = field(body, "pin", bool, False), service.scheduler
    if body.get("cache_store") is False:
        raise InputError("warming cannot be combined with cache_store false")
    loaded = await service.models.whichever()
    async with service.models.using(loaded.info.key) as renderer:  # in turn, like any prefill
        turn, prompt = await asyncio.to_thread(_render, service, renderer, body, is_stored=True)
        with service.activity.tracking("/cache/warm", turn) as record:
            record.on_prompts([prompt], turn, renderer.info)
            pinned = prompt, turn.salt, None if turn.keeps_date else turn.date
            if pin:
                await asyncio.to_thread(service.pins.make_room, *pinned)
            warming = await asyncio.to_thread(
                start_warming, scheduler, prompt, turn.salt, Priority.WARM, pin=pin
            )
            started = await asyncio.wrap_future(warming.done)  # no worker is held meanwhile
            record.on_started(started, renderer.tokenizer)
            stored = await asyncio.to_thread(finish_warming, scheduler, warming, pin=pin)
            if pin:
                await asyncio.to_thread(service.pins.on_pinned, *pinned)
    return asdict(started.reuse) | {"stored_tokens": stored, "pinned": pin}


async def explain(service: Service, body: Json) -> Json:
    def run(renderer: Renderer) -> Json:
        turn, prompt = _render(service, renderer, body)
        found = service.scheduler.on_prompt(PromptAction.EXPLAIN, prompt, turn.salt)
        texts = {} if turn.is_private else found.texts(renderer.tokenizer)
        return asdict(found.reuse) | texts

    async with service.models.using_briefly() as renderer:
        return await asyncio.to_thread(run, renderer)


async def unpin(service: Service, body: Json) -> Json:
    def run(renderer: Renderer) -> Json:
        turn, prompt = _render(service, renderer, body)
        return {"unpinned": service.pins.unpin(prompt, turn.salt, turn.date)}

    async with service.models.using_briefly() as renderer:
        return await asyncio.to_thread(run, renderer)


def clear(service: Service) -> Json:
    service.ahead.clear()
    service.scheduler.await_commits()
    service.models.forget_chats()
    service.recent_items.clear()
    service.activity.forget_stored_text()
    service.scheduler.on_store("clear")
    return {"cleared": True}


def stats(service: Service) -> Json:
    counts, info = service.stats(), service.scheduler.info
    pins = [asdict(pin) for pin in service.scheduler.manager.store.pins()]
    return counts | {
        "seconds_saved": round(service.activity.seconds_saved, 4),
        "pins": pins,
        "cleared_at": service.activity.cleared_at,
        "loading": service.models.is_loading,
        "idle": service.scheduler.is_idle,
        "model": info.name if info else None,
    }


def pin_texts(service: Service) -> Json:
    """Give by id the whole text of each pin that has no salt, and that the model can read."""
    info, store, texts = service.scheduler.info, service.scheduler.manager.store, {}
    token_bytes = {prompt_id(chain.key): chain.tokens for chain in store.pinned_chains()}
    for pin in store.pins():
        tokens = np.frombuffer(token_bytes.get(pin.id, b""), TOKEN_DTYPE)
        # Another model's tokenizer gives another beginning, and a salted pin has none.
        if info and pin.text and label("", info.tokenizer, tokens, Origin()).opening == pin.text:
            texts[pin.id] = info.tokenizer.decode(tokens[tokens >= 0].tolist())  # without pictures
    return {"texts": texts}


def _render(
    service: Service, renderer: Renderer, body: Json, *, is_stored: bool = False
) -> tuple[Turn, Prompt]:
    turn = read_prompt_turn(service.recent_items.resolve(body), service.settings.defaults)
    require_text_chat(turn)
    loaded, is_named = renderer.info.key, turn.model != ModelChoice()
    if is_named and service.models.names.resolve(turn.model, loaded) != loaded:
        raise HttpError(HTTPStatus.CONFLICT, "that model is not the one that is loaded")
    turn = renderer.prepare(turn, remember=is_stored)
    return turn, renderer.opening(turn, stores=is_stored)
