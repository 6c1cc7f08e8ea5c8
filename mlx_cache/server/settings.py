"""All that the command line decides about a server."""

from dataclasses import dataclass
from typing import Any

from mlx_cache.chat.requests.options import Defaults
from mlx_cache.engine.core import Limits
from mlx_cache.models.loading.models import LoadSettings
from mlx_cache.server.trace_file import TraceFile


@dataclass(frozen=True)
class Settings:
    model: str | None
    adapter: str | None
    draft_model: str | None
    loading: LoadSettings
    limits: Limits
    defaults: Defaults
    store_options: dict[str, Any]  # keywords of ``StoreManager``
    host: str
    port: int
    allowed_origins: list[str]  # besides this machine's pages and desktop apps
    allows_anyone: bool  # on the network, with no key
    api_key: str | None
    admin_key: str | None
    context_length: int | None  # 0 lifts the model's own
    max_queued: int
    wires_memory: bool
    idle_s: float  # without a request, after which memory is released; 0 for never
    unloads_when_idle: bool
    system_prompt: str | None
    system_prompt_file: str | None
    prefills_ahead: bool
    allows_picture_urls: bool
    trace_file: TraceFile | None
