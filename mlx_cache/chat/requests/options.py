"""The fields that every protocol's request may have. Each is checked once, here."""

import dataclasses
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mlx_cache.chat.errors import FieldError, refusal
from mlx_cache.chat.requests.chat import Json
from mlx_cache.chat.requests.turn import ModelChoice, Turn
from mlx_cache.engine.sampling import Sampling

CHAT_MAX_TOKENS = 32768  # mlx-lm's default of 512 would cut an agent short
_MAX_STOP_WORDS, _MAX_STOP_CHARACTERS = 256, 1 << 16

_Item = TypeVar("_Item")
List = Annotated[
    list[_Item], Field(fail_fast=True)
]  # or each of a million wrong items would get an error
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

    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    max_tokens: int | None = None  # if None, each kind of request has a default of its own
    template_settings: Json = dataclasses.field(default_factory=dict)


class Fields(BaseModel):
    """A field that is null counts as absent. One that is unknown is ignored."""

    model_config = ConfigDict(strict=True, frozen=True)
    may_be_empty: ClassVar[tuple[str, ...]] = ()  # these count as absent if false, of any type
    refused: ClassVar[tuple[str, ...]] = ()  # ignoring one of these would change the answer

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            k: v for k, v in given.items() if v or (v is not None and k not in cls.may_be_empty)
        }

    @classmethod
    def read(cls, body: Json) -> Self:
        if name := next(filter(body.get, cls.refused), None):
            raise refusal(name)
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
        # The rest of a location may be the name of one of a union's types.
        path = [str(part) for part in first["loc"]]
        param = ".".join(path if cls._is_nested(path[0]) else path[:1])
        why = " is missing" if first["type"] == "missing" else f": {first['msg']}"
        raise FieldError(param, why)

    @classmethod
    def _is_nested(cls, name: str) -> bool:
        return isinstance(cls.model_fields[name].default, Fields)


class PromptFields(Fields):
    """Those that decide a prompt's tokens, and where they are cached."""

    may_be_empty: ClassVar[tuple[str, ...]] = ("chat_template_kwargs",)

    model: str | None = None
    adapters: str | None = None
    draft_model: str | None = None
    chat_template_kwargs: Json = {}
    role_mapping: Annotated[dict[str, str], Field(fail_fast=True)] | None = None
    cache_salt: str | None = None
    cache_store: bool = True

    def prompt_turn(
        self,
        route: str,
        defaults: Defaults,
        *,
        thinks: bool | None = None,
        **own: Any,
    ) -> Turn:
        """``own`` are the fields of the turn that only the protocol knows."""
        thinking = {} if thinks is None else {"enable_thinking": thinks}
        return Turn(
            route,
            ModelChoice(self.model, self.adapters, self.draft_model),
            template_settings=defaults.template_settings | thinking | self.chat_template_kwargs,
            role_mapping=self.role_mapping,
            salt=self.cache_salt,
            stores=self.cache_store,
            **own,
        )


class ReplyFields(PromptFields):
    """And those that decide its reply. A client may give mlx-lm's in any protocol."""

    may_be_empty: ClassVar[tuple[str, ...]] = ("chat_template_kwargs", "stop")

    stream: bool = False
    stop: str | List[str] = []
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
    num_draft_tokens: Annotated[int, Field(ge=0, le=1024)] | None = None

    def turn(
        self,
        route: str,
        defaults: Defaults,
        *,
        stops: tuple[str, ...] = (),
        top_logprobs: int | None = None,
        **own: Any,
    ) -> Turn:
        stops += tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        if len(stops) > _MAX_STOP_WORDS or sum(map(len, stops)) > _MAX_STOP_CHARACTERS:
            most = f"{_MAX_STOP_WORDS} words, with {_MAX_STOP_CHARACTERS:,} characters in all"
            raise refusal("stop", f"may have {most}")
        names = {field.name for field in dataclasses.fields(defaults.sampling)}
        given = {name: getattr(self, name) for name in names & self.model_fields_set}
        given["top_logprobs"] = top_logprobs
        sampling = dataclasses.replace(defaults.sampling, **given)
        return self.prompt_turn(
            route, defaults, sampling=sampling, stops=stops, is_streamed=self.stream, **own
        )
