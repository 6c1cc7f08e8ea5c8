"""Reading the body of a request, in any of the protocols, into a ``Turn``."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from mlx_cache.chat.errors import FieldError, refusal
from mlx_cache.chat.requests import anthropic, constraints, foreign, responses
from mlx_cache.chat.requests.chat import Chat
from mlx_cache.chat.requests.continuation import Continuation
from mlx_cache.chat.requests.fields import Fields, Json, field
from mlx_cache.chat.requests.guided import GuidedFields
from mlx_cache.chat.requests.options import (
    Defaults,
    Limit,
    List,
    PromptFields,
    ReplyFields,
    TopLogprobs,
)
from mlx_cache.chat.requests.parts import encodable
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.errors import InputError

ProtocolName = Literal["chat", "text", "messages", "responses"]

_MAX_CHOICES = 128  # OpenAI's
_CHAT_MAX_TOKENS = 32768  # mlx-lm's default would cut an agent short
_TEXT_MAX_TOKENS = 512
_NO_DEFAULTS = Defaults()
_CHAT_READERS: dict[str, Callable[[Json], Chat]] = {
    "chat": Chat.of,
    "messages": anthropic.read_chat,
    "responses": responses.read_chat,
}


def read_turn(
    body: Json,
    protocol: ProtocolName,
    defaults: Defaults = _NO_DEFAULTS,
    *,
    wants_reply: bool = True,
) -> Turn:
    """Check a body and return its turn. Without ``wants_reply``, only the fields that decide the
    prompt are read."""
    try:
        own = foreign.in_own_terms(body, is_chat=protocol != "text")
        return _read_turn(own, protocol, defaults, wants_reply)
    except FieldError as error:
        raise foreign.under_given_name(error, body) from None


def _read_turn(body: Json, protocol: ProtocolName, defaults: Defaults, wants_reply: bool) -> Turn:
    if protocol == "responses":
        body = responses.with_updates(body)
    chat = None if protocol == "text" else _CHAT_READERS[protocol](body)
    turn = PromptFields.read(body).turn(chat, defaults)
    # A chat that ends in a call can be counted, though it cannot be continued.
    ends_in_call = bool(chat and chat.messages and chat.messages[-1].get("tool_calls"))
    is_implied = protocol == "messages" and (wants_reply or not ends_in_call)
    turn = Continuation.read(body).of(turn, is_implied=is_implied)
    if not wants_reply:
        return turn
    turn = _REPLY_FIELDS[protocol].read(body).with_reply(turn, body, defaults)
    return GuidedFields.read(body).with_format(turn)


def read_prompt_turn(body: Json, defaults: Defaults = _NO_DEFAULTS) -> Turn:
    """Read a chat that came by no route of its own, such as one to warm. Its protocol is the one
    that the field ``protocol`` names, or else the one that its form shows."""
    protocol = field(body, "protocol", Literal["chat", "messages", "responses"], None)
    if protocol is None and ("input" in body or body.get("previous_response_id")):
        protocol = "responses"
    elif protocol is None and anthropic.is_own_form(body):
        protocol = "messages"
    elif protocol is None and body.get("system"):
        system = {"role": "system", "content": body["system"]}
        body = body | {"messages": [system, *field(body, "messages", list)]}
    # A chat that ends in a reply stands here for the prefix of its next turn, also in Messages.
    body = {"continue_final_message": False} | body
    return read_turn(body, protocol or "chat", defaults, wants_reply=False)


def require_text_chat(turn: Turn) -> Turn:
    """Return the turn, unless its chat is empty or has pictures."""
    if turn.chat is None or not (turn.chat.messages or turn.chat.tools):
        raise InputError("the chat must have messages or tools")
    if turn.chat.has_images:
        raise InputError("a chat that is given as a prompt can have no images")
    return turn


class _TextPart(Fields):
    text: str


class _Prediction(Fields):
    type: Literal["content"] = "content"
    content: str | List[_TextPart]

    @property
    def text(self) -> str:
        given = self.content
        return str(encodable(given if isinstance(given, str) else "".join(p.text for p in given)))


class _Completion(ReplyFields):
    may_be_empty: ClassVar[tuple[str, ...]] = ("stop", "stream_options")

    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n: Annotated[int, Field(ge=1, le=_MAX_CHOICES)] = 1
    best_of: int | None = None
    prediction: _Prediction | None = None
    stream_options: Json = {}
    top_logprobs: Annotated[int, Field(ge=-1, le=20)] = -1  # mlx-lm takes -1 for none

    def _completed(self, turn: Turn, body: Json, defaults: Defaults, top: int | None) -> Turn:
        """``top`` is how many alternatives the protocol's own ``logprobs`` field asks for."""
        if self.best_of not in (None, 1, self.n):
            raise refusal("best_of")
        if self.prediction and self.n > 1:
            raise refusal("prediction", "is for one reply, so n must be 1")
        limit = self.max_completion_tokens or self.max_tokens or defaults.max_tokens
        return replace(
            self._sampled(turn, defaults, self.top_logprobs if self.top_logprobs > 0 else top),
            num_samples=self.n,
            prediction=self.prediction.text if self.prediction else None,
            max_tokens=limit or (_CHAT_MAX_TOKENS if turn.chat else _TEXT_MAX_TOKENS),
            **constraints.of_completions(body),
        )


class _ChatCompletion(_Completion):
    refused: ClassVar[tuple[str, ...]] = (
        *("echo", "suffix", "audio", "web_search_options", "functions", "function_call"),
    )

    logprobs: bool = False

    def with_reply(self, turn: Turn, body: Json, defaults: Defaults) -> Turn:
        return self._completed(turn, body, defaults, 0 if self.logprobs else None)


class _TextCompletion(_Completion):
    prompt: str | List[int] | List[str] | List[List[int]]
    logprobs: bool | TopLogprobs = False
    suffix: str = ""
    echo: bool = False

    def with_reply(self, turn: Turn, body: Json, defaults: Defaults) -> Turn:
        prompt: Any = self.prompt
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        given = [prompt] if is_one else prompt
        if len(given) * self.n > _MAX_CHOICES:
            raise refusal("prompt", f"and n may ask for {_MAX_CHOICES} choices in all")
        if self.prediction and len(given) > 1:
            raise refusal("prediction", "is for one reply, so there must be one prompt")
        top = (0 if self.logprobs else None) if isinstance(self.logprobs, bool) else self.logprobs
        turn = self._completed(turn, body, defaults, top)
        if self.echo and turn.sampling.top_logprobs is not None:
            raise refusal("echo", "is not supported together with logprobs")
        if self.suffix and not all(isinstance(text, str) for text in given):
            raise refusal("suffix", "needs a prompt that is text")
        texts = tuple(encodable(text) if isinstance(text, str) else text for text in given)
        return replace(turn, texts=texts, suffix=encodable(self.suffix) or None)


class _Message(ReplyFields):
    refused: ClassVar[tuple[str, ...]] = ("container", "mcp_servers", "thread")

    max_tokens: Annotated[int, Field(ge=0)]  # with 0, one token is generated and then dropped
    stop_sequences: List[Annotated[str, Field(min_length=1)]] = []

    def with_reply(self, turn: Turn, body: Json, defaults: Defaults) -> Turn:
        turn = self._sampled(turn, defaults, None, tuple(self.stop_sequences))
        return replace(turn, max_tokens=self.max_tokens or 1, **constraints.of_messages(body))


class _Response(ReplyFields):
    refused: ClassVar[tuple[str, ...]] = ("conversation", "prompt", "background")

    max_output_tokens: Limit | None = None
    max_tokens: Limit | None = None
    top_logprobs: TopLogprobs = 0
    include: List[str] = []
    store: bool = True

    def with_reply(self, turn: Turn, body: Json, defaults: Defaults) -> Turn:
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        limit = self.max_output_tokens or self.max_tokens or defaults.max_tokens
        return replace(
            self._sampled(turn, defaults, self.top_logprobs if has_logprobs else None),
            max_tokens=limit or _CHAT_MAX_TOKENS,
            **constraints.of_responses(body),
        )


_REPLY_FIELDS: dict[str, type[ReplyFields]] = {
    "chat": _ChatCompletion,
    "text": _TextCompletion,
    "messages": _Message,
    "responses": _Response,
}
# All that ``read_turn`` reads of a chat completion, but for its messages.
CHAT_FIELDS = {
    *PromptFields.model_fields,
    *Continuation.model_fields,
    *_ChatCompletion.model_fields,
    *GuidedFields.model_fields,
    *("tools", "tool_choice", "parallel_tool_calls", "response_format"),
}
