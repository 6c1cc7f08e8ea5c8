"""``/v1/models``. Each object has the fields of both OpenAI's and Anthropic's."""

from collections.abc import Mapping
from datetime import UTC, datetime
from http import HTTPStatus

from mlx_cache.chat.errors import refusal
from mlx_cache.chat.requests.chat import Json
from mlx_cache.server.errors import HttpError
from mlx_cache.server.model_names import BASE
from mlx_cache.server.service import Service


def page_of_models(service: Service, query: Mapping[str, str]) -> Json:
    """List the models, or the part that Anthropic's ``limit``, ``after_id`` and ``before_id``
    choose."""
    names = service.models.names.listed()
    limit, after, before = query.get("limit", "1000"), query.get("after_id"), query.get("before_id")
    if not (limit.isdecimal() and len(limit) <= 4 and int(limit)):
        raise refusal("limit", "must be a whole number from 1 to 9999")
    if not {after, before} <= {*names, None}:
        raise refusal("after_id", "and before_id must be ids from the list")
    names = names[names.index(after) + 1 if after else 0 : names.index(before) if before else None]
    shown = names[-int(limit) :] if before else names[: int(limit)]
    return {
        "object": "list",
        "data": [_described(service, name) for name in shown],
        "has_more": len(shown) < len(names),
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
    }


def one_model(service: Service, name: str) -> Json:
    """Describe a model that is on this machine. The served one has its id from the list."""
    names = service.models.names
    if (folder := names.folder_of(name)) is None:
        why = f"there is no model {name!r:.200} on this server. GET /v1/models lists those it has"
        raise HttpError(HTTPStatus.NOT_FOUND, why, param="model", code="model_not_found")
    is_served = names.served and names.served.folder == folder and name != BASE
    return _described(service, names.listed()[-1] if is_served else name)


def _described(service: Service, name: str) -> Json:
    model = {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "mlx-cache",
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.created, UTC).isoformat(),
        "lifecycle": "active",
    }
    renderer = service.models.latest()
    if renderer and renderer.info.key.folder == service.models.names.folder_of(name):
        keys = "context_length", "max_model_len", "max_input_tokens"  # each client has its own
        model |= dict.fromkeys(keys, renderer.context_length)
        model["input_modalities"] = ["text", "image"] if renderer.sees_pictures else ["text"]
    return model
