"""Who may use the server, and who the /cache routes, which reveal prompts."""

import base64
import contextlib
import hmac
import ipaddress
import socket
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from mlx_cache.serving.errors import HttpError


def require_api_key(headers: Headers, api_key: str | None) -> None:
    given = _given_key(headers), headers.get("x-api-key", "").encode("latin-1")
    if api_key is not None and not sum(hmac.compare_digest(g, api_key.encode()) for g in given):
        why = "give the API key, as a bearer token or as x-api-key"
        raise HttpError(HTTPStatus.UNAUTHORIZED, why, code="invalid_api_key")


def require_admin(headers: Headers, listening: str, host_flag: str, admin_key: str | None) -> None:
    """``listening`` is the address to which the server is bound."""
    is_local = ipaddress.ip_address(listening).is_loopback
    if not is_local and admin_key is None:
        raise HttpError(
            HTTPStatus.FORBIDDEN, "off loopback, the /cache routes are off without --admin-key"
        )
    host = headers.get("Host", "")
    if not _is_ours(host, is_local, host_flag):
        raise HttpError(HTTPStatus.FORBIDDEN, "the Host header does not name this server")
    if headers.get("Origin") not in (None, f"http://{host}", f"https://{host}"):
        raise HttpError(HTTPStatus.FORBIDDEN, "the request comes from another site's page")
    if admin_key is not None and not hmac.compare_digest(_given_key(headers), admin_key.encode()):
        raise HttpError(
            HTTPStatus.UNAUTHORIZED, "give the admin key, as a bearer token or password"
        )


def _is_ours(host: str, is_local: bool, host_flag: str) -> bool:
    """A page can point a name of its own at this address, and would then be of the same origin."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback or not is_local
    machine = socket.gethostname().lower()
    return name in (
        "localhost",
        host_flag.lower(),
        *([] if is_local else [machine, f"{machine}.local"]),
    )


def _given_key(headers: Headers) -> bytes:
    """A browser asks for a password, and sends it in the Basic scheme."""
    scheme, _, value = headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.encode("latin-1", "replace") if scheme.lower() == "bearer" else b""
