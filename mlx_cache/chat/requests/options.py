"""The fields that every protocol's request may have. Each is checked once, here."""

import dataclasses
from abc import abstractmethod
from typing import Annotated, ClassVar, TypeVar

from pydantic import Field

from mlx_cache.chat.errors import refusal
from mlx_cache.chat.requests.chat import Chat, Json
from mlx_cache.chat.requests.fields import Fields
from mlx_cache.chat.requests.turn import ModelChoice, Turn
from mlx_cache.engine.sampling import Sampling

_MAX_STOP_WORDS, _MAX_STOP_CHARACTERS = 256, 1 << 16

_Item = TypeVar("_Item")
# Without fail_fast, each of a million wrong items would get an error.
List = Annotated[list[_Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=1 << 31)]
Limit = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
_Share = Annotated[float, Field(ge=0, le=1)]
# Larger numbers would overflow a logit. Minus infinity is the usual way to ban a token.
_MOST = 1e30
_Bias = Annotated[float, Field(strict=False, le=_MOST)]
_Finite = Annotated[float, Field(ge=-_MOST, le=_MOST)]
_Positive = Annotated[float, Field(ge=0, le=_MOST)]


@dataclasses.dataclass(frozen=True)
class Defaults:
    """The values of the fields that a request leaves out."""

    sampling: Json = dataclasses.field(default_factory=dict)  # those of its fields that flags set
    max_tokens: int | None = None  # if None, each kind of request has a default of its own
    template_settings: Json = dataclasses.field(default_factory=dict)
    thinking_budget: int | None = None
    keeps_thinking: bool = False


class _Thinking(Fields):
    type: str | None = None
    budget_tokens: Count | None = None


class _Reasoning(Fields):
    effort: str | None = None
    max_tokens: Count | None = None


class PromptFields(Fields):
    """The fields that decide a prompt's tokens, and where they are cached."""

    may_be_empty: ClassVar[tuple[str, ...]] = ("chat_template_kwargs",)

    model: str | None = None
    adapters: str | None = None
    draft_model: str | None = None
    chat_template_kwargs: Json = {}
    documents: List[Json] | None = None
    role_mapping: Annotated[dict[str, str], Field(fail_fast=True)] | None = None
    cache_salt: str | None = None
    cache_store: bool = True
    # Each protocol has its own field for thinking, and all are obeyed on every route.
    thinking: bool | _Thinking | None = None
    reasoning: bool | str | _Reasoning | None = None
    reasoning_effort: str | None = None
    output_config: _Reasoning | None = None
    thinking_budget: Count | None = None

    def turn(self, chat: Chat | None, defaults: Defaults) -> Turn:
        thinking = {} if self._thinks is None else {"enable_thinking": self._thinks}
        documents = {"documents": self.documents} if self.documents else {}
        is_effort_given = any("reasoning_" in name for name in self.chat_template_kwargs)
        return Turn(
            ModelChoice(self.model, self.adapters, self.draft_model),
            chat,
            template_settings=defaults.template_settings
            | thinking
            | documents
            | self.chat_template_kwargs,
            effort=None if is_effort_given else self._effort,
            keeps_thinking=defaults.keeps_thinking,
            role_mapping=self.role_mapping,
            thinking_budget=self._budget(defaults),
            salt=self.cache_salt,
            stores=self.cache_store,
        )

    def _budget(self, defaults: Defaults) -> int | None:
        budgets = (
            self.thinking_budget,
            getattr(self.thinking, "budget_tokens", None),
            getattr(self.reasoning, "max_tokens", None),
            defaults.thinking_budget,
        )
        return next((each for each in budgets if each is not None), None)

    @property
    def _thinks(self) -> bool | None:
        if isinstance(self.thinking, bool):
            return self.thinking
        if self.thinking and self.thinking.type:
            return self.thinking.type != "disabled"
        if isinstance(self.reasoning, bool):
            return self.reasoning
        return self._effort != "none" if self._effort else None

    @property
    def _effort(self) -> str | None:
        fields = self.reasoning_effort, self.reasoning, self.output_config
        efforts = (each.effort if isinstance(each, _Reasoning) else each for each in fields)
        effort = next((each.lower() for each in efforts if each and isinstance(each, str)), None)
        return "max" if effort == "ultra" else effort  # Codex's highest


class ReplyFields(Fields):
    """The fields that decide a reply. A client may give mlx-lm's in any protocol."""

    may_be_empty: ClassVar[tuple[str, ...]] = ("stop",)

    stream: bool = False
    stop: str | List[str] = []
    stop_token_ids: Annotated[List[Count], Field(max_length=_MAX_STOP_WORDS)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = False
    temperature: _Positive | None = None
    top_p: _Share | None = None
    top_k: Count | None = None
    min_p: _Share | None = None
    xtc_probability: _Share | None = None
    xtc_threshold: _Share | None = None
    logit_bias: Annotated[
        dict[Annotated[int, Field(strict=False)], _Bias], Field(fail_fast=True)
    ] = {}
    repetition_penalty: _Positive | None = None
    repetition_context_size: Count | None = None
    presence_penalty: _Finite | None = None
    presence_context_size: Count | None = None
    frequency_penalty: _Finite | None = None
    frequency_context_size: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=1 << 64)] | None = None
    drafts: bool | None = None
    num_draft_tokens: Annotated[int, Field(ge=0, le=1024)] | None = None

    @abstractmethod
    def with_reply(self, turn: Turn, body: Json, defaults: Defaults) -> Turn:
        """Return the turn with all that the body says of its reply."""

    def _sampled(
        self, turn: Turn, defaults: Defaults, top_logprobs: int | None, stops: tuple[str, ...] = ()
    ) -> Turn:
        stops += tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        if len(stops) > _MAX_STOP_WORDS or sum(map(len, stops)) > _MAX_STOP_CHARACTERS:
            most = f"{_MAX_STOP_WORDS} words, with {_MAX_STOP_CHARACTERS:,} characters in all"
            raise refusal("stop", f"may have {most}")
        if self.drafts and defaults.sampling.get("drafts") is False:
            raise refusal("drafts", "cannot be turned on: the server has --no-drafts")
        names = {field.name for field in dataclasses.fields(Sampling)}
        given = {name: getattr(self, name) for name in names & self.model_fields_set}
        stated: Json = defaults.sampling | given | {"top_logprobs": top_logprobs}
        return dataclasses.replace(
            turn,
            sampling=Sampling(**stated),
            stated_sampling=frozenset(stated),
            stops=stops,
            stop_tokens=frozenset(self.stop_token_ids),
            bans_end=self.ignore_eos,
            skips_special_tokens=self.skip_special_tokens,
            is_streamed=self.stream,
        )
