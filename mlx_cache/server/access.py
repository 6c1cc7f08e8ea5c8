"""Who may use the server. A hit confirms a guess at a stored chat, so every route is guarded."""

import base64
import contextlib
import hmac
import ipaddress
import socket
from collections.abc import Iterable
from fnmatch import fnmatchcase
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from mlx_cache.errors import InputError
from mlx_cache.server.errors import HttpError
from mlx_cache.server.settings import Settings

# Electron, Tauri and VS Code give their windows these schemes. No web page can have one.
_DESKTOP_SCHEMES = ("app", "file", "tauri", "vscode-file", "vscode-webview")
# A container reaches the machine that it runs on by these names, which nobody can register.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


class Access:
    """The rules for one server. ``listening`` is the address to which it is bound."""

    def __init__(self, settings: Settings, listening: str) -> None:
        self._settings = settings
        self._is_local = ipaddress.ip_address(listening).is_loopback
        self.has_admin_routes = self._is_local or settings.admin_key is not None
        self._origins = [each.strip().rstrip("/").lower() for each in settings.allowed_origins]

    def require_key_off_loopback(self) -> None:
        """Refuse a server through which the whole network could read the stored chats."""
        settings = self._settings
        if not (self._is_local or settings.api_key or settings.allows_anyone):
            raise InputError(
                f"with --host {settings.host!r} and no key, everyone on the network could use the "
                "model and recover the stored chats. Give --api-key, or if you want that, "
                "--allow-anyone-on-network"
            )

    def require_known_sender(self, headers: Headers) -> None:
        """Refuse a request from another site's page. Such a page sends its ``Origin``, or points a
        name of its own at this address and sends that as the ``Host``."""
        host, origin = headers.get("Host", ""), headers.get("Origin")
        # Only web origins name a host. "chrome-extension://*" must not let every host in.
        web = (each for each in self._origins if each.startswith(("http://", "https://")))
        allowed_hosts = ["*"] if "*" in self._origins else list(map(_hostname, web))
        if not (self._is_own_host(host) or _matches(_hostname(f"//{host}"), allowed_hosts)):
            raise _forbidden(f"the Host {host!r:.100} does not name this server", f"http://{host}")
        if origin is not None and not (_is_same_origin(headers) or self._is_allowed(origin)):
            raise _forbidden(f"pages from {origin!r:.100} may not use this server", origin)

    def require_api_key(self, headers: Headers) -> None:
        api_key = self._settings.api_key
        given = _given_key(headers), headers.get("x-api-key", "").encode("latin-1")
        if api_key is not None and not sum(hmac.compare_digest(g, api_key.encode()) for g in given):
            why = "give the API key, as a bearer token or as x-api-key"
            raise HttpError(HTTPStatus.UNAUTHORIZED, why, code="invalid_api_key")

    def require_admin(self, headers: Headers) -> None:
        """Guard the /cache routes, which show prompts. No other origin is ever let in."""
        admin_key = self._settings.admin_key
        if not self.has_admin_routes:
            why = "off loopback, the /cache routes are off without --admin-key"
            raise HttpError(HTTPStatus.FORBIDDEN, why)
        if not (self._is_own_host(headers.get("Host", "")) and _is_same_origin(headers)):
            why = "the /cache routes take no foreign Host or Origin, even with --allowed-origins"
            raise HttpError(HTTPStatus.FORBIDDEN, why)
        if admin_key and not hmac.compare_digest(_given_key(headers), admin_key.encode()):
            why = "give the admin key, as a bearer token or password"
            raise HttpError(HTTPStatus.UNAUTHORIZED, why)

    def _is_allowed(self, origin: str) -> bool:
        scheme = origin.partition("://")[0]
        is_local_page = scheme in ("http", "https") and _is_loopback(_hostname(origin))
        return is_local_page or scheme in _DESKTOP_SCHEMES or _matches(origin, self._origins)

    def _is_own_host(self, host: str) -> bool:
        name = _hostname(f"//{host}")
        if _is_loopback(name) or (
            name and name in (self._settings.host.lower(), *_CONTAINER_HOSTS)
        ):
            return True
        with contextlib.suppress(ValueError):
            return bool(ipaddress.ip_address(name)) and not self._is_local
        machine = socket.gethostname().lower().removesuffix(".local")
        return not self._is_local and name in (machine, f"{machine}.local")


def cors_headers(headers: Headers) -> dict[str, str]:
    """Return the headers that let a page read the reply. Its origin must have been checked."""
    if (origin := headers.get("Origin")) is None:
        return {}
    return {
        "Access-Control-Allow-Origin": origin,
        "Access-Control-Allow-Methods": "*",
        "Access-Control-Allow-Headers": "*, Authorization",  # a browser leaves that out of "*"
        "Vary": "Origin",
    }


def _forbidden(what: str, origin: str) -> HttpError:
    advice = f"If you trust it, start the server with --allowed-origins {origin:.100}"
    return HttpError(HTTPStatus.FORBIDDEN, f"{what}. {advice}")


def _is_same_origin(headers: Headers) -> bool:
    host = headers.get("Host", "")
    return headers.get("Origin") in (None, f"http://{host}", f"https://{host}")


def _matches(text: str, patterns: Iterable[str]) -> bool:
    """Tell whether a pattern matches. Only ``*`` is special, since an IPv6 address stands in
    brackets."""
    return any(fnmatchcase(text.lower(), each.replace("[", "[[]")) for each in patterns)


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_loopback(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")


def _given_key(headers: Headers) -> bytes:
    """Return the bearer token, or the password that a browser sends in the Basic scheme."""
    scheme, _, value = headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.encode("latin-1", "replace") if scheme.lower() == "bearer" else b""
