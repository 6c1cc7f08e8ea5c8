"""An app on the library's chats, as its user would write one. It takes MODEL CACHE_DIR PORT."""

import json
import sys
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

import mlx_cache
from mlx_cache.models.loading.models import load_model


def main() -> None:
    model, cache_dir, port = sys.argv[1:]
    loaded = load_model(model)
    engine = mlx_cache.CacheEngine(*loaded, cache_dir=cache_dir)

    async def events(messages: Any, max_tokens: int) -> AsyncIterator[str]:
        async for chunk in engine.astream_chat(messages, max_tokens=max_tokens):
            choices = [{"delta": {"content": chunk.text}}]
            yield f"data: {json.dumps({'choices': choices, 'usage': _usage(chunk.reply)})}\n\n"

    async def complete(request: Request) -> Response:
        body = await request.json()
        return StreamingResponse(events(body["messages"], body["max_tokens"]))

    app = Starlette(routes=[Route("/v1/chat/completions", complete, methods=["POST"])])
    with engine:
        uvicorn.run(app, port=int(port), log_level="warning")


def _usage(reply: "mlx_cache.ChatReply | None") -> Any:
    return reply and {
        "completion_tokens": reply.num_tokens,
        "prompt_tokens": reply.reuse.prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.reuse.cached_tokens},
    }
