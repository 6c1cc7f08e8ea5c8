"""One request to the server, as its HTTP thread and the generation thread share it."""

import time
from dataclasses import dataclass, field
from typing import Any

from mlx_cache.chats.chat import Chat, Json
from mlx_cache.serving.cache import ServedRequest


@dataclass(eq=False)
class Job:
    route: str
    chat: Chat | None = None  # None for a text completion
    salt: str | None = None
    stores: bool = True
    arrived: float = field(default_factory=time.perf_counter)
    is_abandoned: bool = False  # the client has gone
    # Set by the generation thread.
    is_invalid: bool = False
    request: ServedRequest | None = None
    model_key: Any = None
    template_settings: Json = field(default_factory=dict)
    # Set as the reply comes.
    report: Json | None = None  # the ``cache`` object of the response
    reply_tokens: int = 0

    @property
    def is_private(self) -> bool:
        """Its text is neither shown nor recorded."""
        return self.salt is not None or not self.stores
