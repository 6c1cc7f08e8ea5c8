"""JSON bodies, on their way in and out."""

import json
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import Response

from mlx_cache.chats.chat import Json
from mlx_cache.errors import InputError
from mlx_cache.serving.errors import HttpError
from mlx_cache.serving.protocols.base import Protocol

MAX_BODY_NBYTES = 64 << 20
LARGE_BODY_NBYTES = 64 << 10  # reading a larger one would hold up the event loop
_ERROR_HEADERS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": 'Basic realm="mlx-cache"'},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


async def read_body(request: Request) -> bytearray:
    _require_within_limit(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _require_within_limit(len(body))
    return body


def parse_json(body: bytearray) -> Json:
    try:
        value = json.loads(body, parse_constant=_infinity)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError("the body must be a JSON object")
    return value


def json_response(value: Json, status: int = HTTPStatus.OK) -> Response:
    """In ASCII, since a model's or a client's text may hold half of a surrogate pair."""
    return Response(json.dumps(value), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(protocol: type[Protocol], error: HttpError) -> Response:
    return json_response(protocol.error(error), error.status)


def _require_within_limit(nbytes: int) -> None:
    if nbytes > MAX_BODY_NBYTES:
        limit = f"the body is over the limit of {MAX_BODY_NBYTES:,} bytes"
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, limit)


def _infinity(name: str) -> float:
    """Python's clients write a ``logit_bias`` of minus infinity so."""
    if name == "NaN":
        raise ValueError("NaN is no JSON value")
    return float(name)
