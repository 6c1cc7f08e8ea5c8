"""The server's routes."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from importlib import resources
from typing import TypeVar

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlx_cache.chat.errors import ContextOverflowError, FieldError
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.reading import read_turn
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.engine.jobs import StoppingError
from mlx_cache.errors import CacheError, InputError
from mlx_cache.server import admin
from mlx_cache.server.access import Access, cors_headers
from mlx_cache.server.errors import HttpError, logged
from mlx_cache.server.model_list import one_model, page_of_models
from mlx_cache.server.protocols.base import Protocol
from mlx_cache.server.protocols.completions import ChatCompletions, TextCompletions
from mlx_cache.server.protocols.messages import Messages
from mlx_cache.server.protocols.responses import Responses
from mlx_cache.server.replying import Replying
from mlx_cache.server.service import Service
from mlx_cache.server.wire import (
    LARGE_BODY_NBYTES,
    error_response,
    json_response,
    parse_json,
    read_body,
)

logger = logging.getLogger("mlx_cache")

_T = TypeVar("_T")
_COUNT_TOKENS = "/v1/messages/count_tokens"
_PROTOCOLS: dict[str, type[Protocol]] = {
    "/v1/chat/completions": ChatCompletions,
    "/chat/completions": ChatCompletions,
    "/v1/completions": TextCompletions,
    "/v1/messages": Messages,
    _COUNT_TOKENS: Messages,
    "/v1/responses": Responses,
}
_OWN_FORM = (StoppingError, ContextOverflowError, FieldError)  # on the /cache routes too
_HAS_PRIVATE_BODY = "mlx_cache.has_private_body"  # a key of the scope
_ADMIN_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; script-src 'unsafe-inline'; img-src data:; "
    "style-src 'unsafe-inline'; connect-src 'self'; frame-ancestors 'none'",
}


class App:
    """The ASGI application."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._settings, self.access = service, service.settings, access
        self._router = Router(
            [
                Route(_COUNT_TOKENS, self._count_tokens, methods=["POST"]),
                *(Route(path, self._reply, methods=["POST"]) for path in _PROTOCOLS),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._model),
                Route("/health", self._health),
                Route("/metrics", self._metrics),
                Route("/cache", self._page),
                Route("/cache", self._in_thread(admin.clear), methods=["DELETE"]),
                Route("/cache/stats", self._in_thread(admin.stats)),
                Route("/cache/pins", self._in_thread(admin.pin_texts)),
                Route("/cache/requests", self._requests),
                Route("/cache/warm", self._with_body(admin.warm), methods=["POST"]),
                Route("/cache/explain", self._with_body(admin.explain), methods=["POST"]),
                Route("/cache/unpin", self._with_body(admin.unpin), methods=["POST"]),
            ],
            redirect_slashes=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope["path"].rstrip("/"), Headers(scope=scope)
        scope.update(path=path or "/", app=self)  # with an app, the router raises its errors
        is_admin = f"{path}/".startswith("/cache/")
        extra = dict(_ADMIN_HEADERS) if is_admin else {}

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = list(message["headers"])
                MutableHeaders(scope=message).update(extra)
            await send(message)

        try:
            serve: ASGIApp = self._router
            if is_admin:
                self.access.require_admin(headers)
            else:
                self.access.require_known_sender(headers)
                extra |= cors_headers(headers)
                if scope["method"] == "OPTIONS":  # a browser's question, which carries no key
                    serve = Response(status_code=HTTPStatus.NO_CONTENT)
                elif path != "/health":
                    self.access.require_api_key(headers)
            await serve(scope, receive, send_with_headers)
        except ClientDisconnect:
            return
        except Exception as error:
            if isinstance(error, HTTPException):
                extra |= error.headers or {}  # the methods that the path allows
                error = HttpError(error.status_code, _not_served(scope, extra.get("Allow")))
            elif is_admin and isinstance(error, CacheError) and not isinstance(error, _OWN_FORM):
                error = InputError(str(error))
            failure = logged(scope, error, is_private=_HAS_PRIVATE_BODY in scope)
            if failure.status == HTTPStatus.UNAUTHORIZED:
                # A browser asks its user for a Basic password. The page's refreshes must not.
                scheme = "Bearer" if "x-requested-with" in headers else "Basic"
                extra["WWW-Authenticate"] = f'{scheme} realm="mlx-cache"'
            response = error_response(_error_protocol(path, headers), failure)
            await response(scope, receive, send_with_headers)

    async def _read(self, request: Request, read: Callable[[Json], _T]) -> tuple[_T, int]:
        """Return what ``read`` makes of a request's body, and the body's size in bytes."""
        data = await read_body(request)
        may_refer = _PROTOCOLS.get(request.scope["path"]) is Responses  # to a long conversation

        def parse() -> _T:
            body = parse_json(data)
            if body.get("cache_salt") is not None or body.get("cache_store") not in (None, True):
                request.scope[_HAS_PRIVATE_BODY] = True
            return read(body)

        if len(data) <= LARGE_BODY_NBYTES and not may_refer:
            return parse(), len(data)
        return await self._service.work(parse, len(data)), len(data)

    def _turn(self, route: str, body: Json) -> Turn:
        how = _PROTOCOLS[route].name, self._settings.defaults
        turn = read_turn(body, *how, wants_reply=route != _COUNT_TOKENS)
        if not turn.is_private:
            logger.debug("%s: %r", route, body)
        return turn

    async def _reply(self, request: Request) -> ASGIApp:
        service, route = self._service, request.scope["path"]

        def read(body: Json) -> Protocol:
            if (kind := _PROTOCOLS[route]) is not Responses:
                return kind(self._turn(route, body), body)
            body = service.recent_items.resolve(body)
            return Responses(self._turn(route, body), body, service.recent_items)

        protocol, nbytes = await self._read(request, read)
        if not service.scheduler.is_running:
            raise StoppingError
        num_waiting = len(service.activity.in_flight) - service.scheduler.num_running()
        if num_waiting >= self._settings.max_queued:
            why = f"the server is busy: {self._settings.max_queued} requests are waiting"
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, why)
        return Replying(service, protocol, nbytes)

    async def _count_tokens(self, request: Request) -> Response:
        """Count a chat's tokens, as the loaded model renders it."""
        turn, nbytes = await self._read(request, functools.partial(self._turn, _COUNT_TOKENS))
        renderer = await self._service.models.whichever()
        turn = await renderer.with_pictures(turn)
        count = await self._service.work(
            lambda: renderer.count(renderer.prepare(turn)),
            nbytes,
            is_heavy=bool(turn.downloads),
        )
        return json_response({"input_tokens": count})

    async def _models(self, request: Request) -> Response:
        query = request.query_params
        return json_response(await asyncio.to_thread(page_of_models, self._service, query))

    async def _model(self, request: Request) -> Response:
        name = request.path_params["name"]
        return json_response(await asyncio.to_thread(one_model, self._service, name))

    async def _health(self, request: Request) -> Response:
        scheduler, status = self._service.scheduler, "ok"
        if not scheduler.is_running:
            status = "unavailable"
        elif self._service.models.is_loading:
            status = "loading"
        is_ready = status == "ok" and self._service.models.latest() is not None
        code = HTTPStatus.OK if status == "ok" else HTTPStatus.SERVICE_UNAVAILABLE
        return json_response({"status": status, "ready": is_ready}, code)

    async def _metrics(self, request: Request) -> Response:
        stats = await asyncio.to_thread(self._service.stats)
        status, content_type, body = self._service.activity.metrics.render(stats)
        return Response(body, status, {"Content-Type": content_type})

    async def _page(self, request: Request) -> Response:
        return HTMLResponse(resources.files(__package__).joinpath("page.html").read_bytes())

    async def _requests(self, request: Request) -> Response:
        return json_response(self._service.activity.rows())

    def _in_thread(
        self, action: Callable[[Service], Json]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def serve(request: Request) -> Response:
            return json_response(await asyncio.to_thread(action, self._service))

        return serve

    def _with_body(
        self, action: Callable[[Service, Json], Awaitable[Json]]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def serve(request: Request) -> Response:
            body, _ = await self._read(request, dict)
            return json_response(await action(self._service, body))

        return serve


def _error_protocol(path: str, headers: Headers) -> type[Protocol]:
    """Return the protocol in whose form the client expects an error."""
    is_anthropic = "anthropic-version" in headers or path.startswith("/v1/messages")
    return _PROTOCOLS.get(path, Messages if is_anthropic else ChatCompletions)


def _not_served(scope: Scope, allowed_methods: str | None) -> str:
    routes = ", ".join(path for path in _PROTOCOLS if path.startswith("/v1"))
    others = f"This server has {routes} and /v1/models"
    advice = f"That path takes {allowed_methods}" if allowed_methods else others
    return f"{scope['method']} {scope['path']:.200} is not served. {advice}"
