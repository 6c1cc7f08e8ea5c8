"""A request for a reply, whichever protocol it came by."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from mlx_cache.chat.requests.chat import Chat, Json
from mlx_cache.engine.sampling import Sampling
from mlx_cache.errors import InputError

FormatKind = Literal["json", "regex", "choice", "grammar"]


@dataclass(frozen=True)
class ModelChoice:
    """The model, adapter and draft model of a request, as the client has named them."""

    name: str | None = None
    adapter: str | None = None
    draft: str | None = None


@dataclass(frozen=True)
class OutputFormat:
    rule: Any  # a JSON schema, a regular expression, a list of choices, or a grammar's text
    param: str  # the field of the request that gave it
    kind: FormatKind = "json"
    spacing: str | None = None  # a pattern for the white space in JSON; empty for none


@dataclass(frozen=True)
class ToolChoice:
    is_required: bool = False
    names: tuple[str, ...] | None = None  # of the tools that may be called; None for all
    strict_names: frozenset[str] = frozenset()  # of those whose arguments must fit their schemas


@dataclass(frozen=True)
class BegunReply:
    """The beginning of a reply, which the model is to go on with."""

    thinking: str
    text: str


@dataclass(frozen=True)
class Turn:
    model: ModelChoice
    chat: Chat | None = None
    begun: BegunReply | None = None  # it follows the chat
    texts: tuple[str | list[int], ...] = ()  # without a chat: prompts to go on from, as they are
    suffix: str | None = None  # the text that is to follow the reply to each of those
    template_settings: Json = field(default_factory=dict)
    effort: str | None = None  # of thinking, as the client has named it
    keeps_thinking: bool = False  # of earlier turns, if the template has a switch for that
    date: datetime | None = None  # for a template that prints one; it is set before rendering
    keeps_date: bool = False  # that is the date of an earlier turn
    # By address, each picture's file, or why there is none. They are set before rendering.
    downloads: Mapping[str, bytes | InputError] = field(default_factory=dict)
    role_mapping: dict[str, str] | None = None  # for a model that has no chat template
    sampling: Sampling = field(default_factory=Sampling)
    # The fields of ``sampling`` that the request or a flag has set. They outrank the checkpoint's.
    stated_sampling: frozenset[str] = frozenset()
    thinking_budget: int | None = None  # the most tokens of thinking, after which it is closed
    num_samples: int = 1  # of each prompt
    max_tokens: int = 1
    stops: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()  # which end the reply as the model's own end does
    bans_end: bool = False  # the model's own end tokens are never drawn
    skips_special_tokens: bool = False  # in the reply to a text; that to a chat never shows them
    max_calls: int | None = None  # of tools
    tool_choice: ToolChoice = ToolChoice()
    output_format: OutputFormat | None = None
    prediction: str | None = None  # what the client expects the reply to be
    is_streamed: bool = False
    salt: str | None = None
    stores: bool = True

    @property
    def is_private(self) -> bool:
        """Tell whether the turn's text must be neither shown, logged nor recorded."""
        return self.salt is not None or not self.stores
