"""JSON bodies, on their way in and out."""

import json
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import Response

from mlx_cache.chat.requests.chat import Json
from mlx_cache.errors import InputError
from mlx_cache.server.errors import HttpError
from mlx_cache.server.protocols.base import Protocol

MAX_BODY_NBYTES = 64 << 20
LARGE_BODY_NBYTES = 64 << 10  # reading a larger one would hold up the event loop
# Parsing takes up to 30 times a body's bytes, and lets no other thread run. These keep it short.
_MOST = {b"{[": (1 << 17, "objects and lists"), b",": (1 << 21, "values")}
_CHUNK_NBYTES = 1 << 18


async def read_body(request: Request) -> bytearray:
    _require_within_limit(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _require_within_limit(len(body))
    return body


def parse_json(body: bytearray) -> Json:
    """Parse a body as UTF-8, the one encoding in which its structure can be counted first."""
    _require_bounded_structure(body)
    try:
        value = json.loads(body.decode("utf-8-sig", "surrogatepass"), parse_constant=_infinity)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise InputError("the body must be a JSON object")
    return value


def json_response(value: Json, status: int = HTTPStatus.OK) -> Response:
    """Answer in ASCII, since a model's or a client's text may hold half of a surrogate pair."""
    headers = {"Retry-After": "1"} if status == HTTPStatus.SERVICE_UNAVAILABLE else None
    return Response(json.dumps(value), status, headers, "application/json")


def error_response(protocol: type[Protocol], error: HttpError) -> Response:
    return json_response(protocol.error(error), error.status)


def _require_within_limit(nbytes: int) -> None:
    if nbytes > MAX_BODY_NBYTES:
        limit = f"the body is over the limit of {MAX_BODY_NBYTES:,} bytes"
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, limit)


def _require_bounded_structure(body: bytearray) -> None:
    """Count the punctuation that lies outside strings, without parsing."""
    if all(sum(map(body.count, marks)) <= most for marks, (most, _) in _MOST.items()):
        return
    data = bytes(body).replace(b"\\\\", b"").replace(b'\\"', b"")
    counts, num_quotes = dict.fromkeys(_MOST, 0), 0
    for start in range(0, len(data), _CHUNK_NBYTES):
        pieces = data[start : start + _CHUNK_NBYTES].split(b'"')
        outside = b"".join(pieces[num_quotes % 2 :: 2])
        num_quotes += len(pieces) - 1
        for marks, (most, what) in _MOST.items():
            counts[marks] += sum(map(outside.count, marks))
            if counts[marks] > most:
                why = f"the body has over {most:,} {what}"
                raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, why)


def _infinity(name: str) -> float:
    """Python's clients write a ``logit_bias`` of minus infinity so."""
    if name == "NaN":
        raise ValueError("NaN is no JSON value")
    return float(name)
