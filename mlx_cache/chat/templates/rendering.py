"""Turning a turn into prompts. No other code of the server applies a template or tokenizes."""

import dataclasses
import functools
import json
import logging
import math
from collections.abc import Iterable

from mlx_lm.server import convert_chat

from mlx_cache.chat.continuing import continued
from mlx_cache.chat.dialect import dialect_of
from mlx_cache.chat.errors import ContextOverflowError
from mlx_cache.chat.recalling import recalled
from mlx_cache.chat.replies.grammars.compiling import Grammars
from mlx_cache.chat.requests.chat import Chat
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.chat.templates import pictures
from mlx_cache.chat.templates.infill import Infill
from mlx_cache.chat.templates.picture_files import download
from mlx_cache.chat.templates.pieces import PieceCache
from mlx_cache.chat.templates.tool_order import ToolOrders
from mlx_cache.engine.jobs import Prompt
from mlx_cache.engine.thread import EngineThread
from mlx_cache.models.loading.generation_config import left_to_checkpoint
from mlx_cache.models.loading.served import ModelInfo
from mlx_cache.store.notes import Notes
from mlx_cache.tokens import Tokens, array_as_is, as_tokens, require_in_vocabulary

logger = logging.getLogger("mlx_cache")

_CHARACTERS_A_TOKEN = 8  # twice what most text has
_PIECE_CHARACTERS = 1 << 17


class Renderer:
    """Makes one loaded model's prompts, on its callers' threads and never on the model's."""

    def __init__(
        self,
        info: ModelInfo,
        engine: EngineThread,
        orders: ToolOrders,
        context_length: int | None,
        *,
        allows_picture_urls: bool,
    ) -> None:
        """``context_length`` takes the place of the model's own, and 0 stands for none."""
        self.info, self.tokenizer = info, info.tokenizer
        self.engine, self._orders = engine, orders
        self.grammars, self.pieces = Grammars(info.tokenizer), PieceCache(info.tokenizer)
        self._template = dialect_of(info.tokenizer).template
        self._pictures = pictures.pictures_of(info, engine)
        self._allows_urls = allows_picture_urls
        self._stated_length = info.context_length if context_length is None else context_length
        self._has_warned = False

    @property
    def context_length(self) -> int:
        """Return the most tokens of prompt and reply: the model's limit, or what fits in memory."""
        fitting = self.engine.fitting_length()
        return min(fitting, self._stated_length or fitting)

    @property
    def sees_pictures(self) -> bool:
        return self._pictures is not None

    @property
    def notes(self) -> Notes:
        return self.engine.manager.store.notes

    async def with_pictures(self, turn: Turn) -> Turn:
        """Download the pictures that the model will see. Call it on the event loop, where a slow
        host holds no thread, and where a client that hangs up ends its downloads."""
        if not (self._pictures and turn.chat):
            return turn
        files = await download(pictures.addresses(turn.chat), allows_urls=self._allows_urls)
        return dataclasses.replace(turn, downloads=files)

    def prepare(self, turn: Turn, *, remember: bool = False) -> Turn:
        """Return the turn with this model's own sampling, and its chat as this model can take it.
        ``remember`` says whether later requests should keep the order of its tools."""
        stated = {name: getattr(turn.sampling, name) for name in turn.stated_sampling}
        own = left_to_checkpoint(self.info.sampling, stated)
        if turn.bans_end:
            bans = dict.fromkeys(self.tokenizer.eos_token_ids, -math.inf)
            own |= {"logit_bias": {**turn.sampling.logit_bias, **bans}}
        if turn.suffix is not None:
            turn = dataclasses.replace(turn, stop_tokens=turn.stop_tokens | self._infill.end_tokens)
        turn = dataclasses.replace(turn, sampling=dataclasses.replace(turn.sampling, **own))
        if turn.chat is None:
            return turn
        chat = turn.chat if self._pictures else turn.chat.without_images()
        can_call = dialect_of(self.tokenizer).call_formats(has_tools=True)
        if chat.tools and not (can_call or self._has_warned):
            self._has_warned = True
            logger.warning("a request has tools, and this model has no known way to call one")
        chat = self._orders.stable(chat, turn.salt, remember=remember)
        return recalled(dataclasses.replace(turn, chat=chat), self._template, self.notes)

    def prompts(self, turn: Turn) -> list[Prompt]:
        """Return the prompts of a prepared turn, each of which leaves room for a reply."""
        limit = self.context_length
        if turn.chat is not None:
            self._refuse_huge_chat(turn)
            prompt = _within(self._chat_prompt(turn, stores=turn.stores), limit)
            pictures.require_room(prompt, self.engine)
            return [prompt]
        prompts = []
        for text in turn.texts:
            if isinstance(text, str):
                self._refuse_huge(text + (turn.suffix or ""))
            if turn.suffix is None:
                prompt = Prompt(as_tokens(text, self.tokenizer))
            else:
                prompt = self._infill.prompt(str(text), turn.suffix)
            require_in_vocabulary(prompt.tokens, self.info.vocab_size)
            prompts.append(_within(prompt, limit))
        return prompts

    def count(self, turn: Turn) -> int:
        """Count the tokens of a prepared chat, unless they are many times too many."""
        self._refuse_huge_chat(turn)
        return len(self._chat_prompt(turn, stores=False).tokens)

    def opening(self, turn: Turn, *, stores: bool = False) -> Prompt:
        """Return the prompt of a prepared chat that awaits a reply. For any other chat, such as a
        system prompt alone, return the tokens with which every continuation begins. A prompt that
        the caller ``stores`` must leave room for a reply."""
        assert turn.chat is not None
        self._refuse_huge_chat(turn)
        if turn.begun:
            prompt = self._chat_prompt(turn, stores=False)
        else:
            encode = self.pieces.encoder(turn.salt, stores=stores)
            tokens = self._template.tokens(turn.chat, turn.template_settings, encode)
            prompt = Prompt(as_tokens(tokens))  # which refuses an opening of no tokens
        return _within(prompt, self.context_length) if stores else prompt

    def predicted_tokens(self, turn: Turn) -> Tokens | None:
        """Tokenize the turn's prediction, as far as a reply could follow it."""
        if turn.prediction is None:
            return None
        return array_as_is(turn.prediction[: self._most_characters], self.tokenizer)

    def ends_in_thinking(self, tokens: Tokens) -> bool:
        """Tell whether the template has opened the thinking. A message may mention the marker
        too."""
        if (thinking := dialect_of(self.tokenizer).thinking) is None:
            return False
        end = self.tokenizer.decode(tokens[-len(thinking.start) - 8 :].tolist())
        return bool(end.rstrip().endswith(thinking.start))

    def _chat_prompt(self, turn: Turn, *, stores: bool) -> Prompt:
        return continued(self._before_reply(turn, stores), turn.begun, self.tokenizer)

    def _before_reply(self, turn: Turn, stores: bool) -> Prompt:
        assert turn.chat is not None
        if self._pictures and turn.chat.has_images:
            if isinstance(made := self._pictures.prompt(turn), Prompt):
                return made
            return self._before_reply(dataclasses.replace(turn, chat=made), stores)
        template, settings = self._template, turn.template_settings
        if not self.tokenizer.has_chat_template:
            text = convert_chat(turn.chat.request()["messages"], turn.role_mapping)
            self._refuse_huge(text)
            return Prompt(as_tokens(text, self.tokenizer))
        chat, encode = template.adapt(turn.chat), self.pieces.encoder(turn.salt, stores=stores)
        tokens = template.prompt(chat, settings, encode)
        has_marks = stores and self.info.needs_checkpoint
        marks = template.marks(chat, tokens, settings, encode) if has_marks else ()
        return Prompt(tokens, tuple(marks))

    def _refuse_huge_chat(self, turn: Turn) -> None:
        """Refuse a chat that is far too long. It is rendered, since the template omits some
        fields."""
        assert turn.chat is not None
        if turn.begun:
            self._refuse_huge(turn.begun.thinking + turn.begun.text)
        chat = turn.chat.without_images()
        fields = [chat.messages, chat.tools, turn.template_settings]
        if len(json.dumps(fields, ensure_ascii=False)) > self._most_characters:
            text = self._template.probe(self._template.adapt(chat), turn.template_settings)
            # A template may refuse a chat that it takes with a question added, as in ``opening``.
            self._refuse_huge(text or "".join(_texts_of(chat)) + json.dumps(chat.tools))

    def _refuse_huge(self, text: str) -> None:
        """Refuse a text that is many times too long. Tokenizing all of it would take seconds and
        gigabytes, so it is tokenized in pieces until that is clear, and its length is estimated."""
        limit, count = self.context_length, 0
        starts = range(0, len(text), _PIECE_CHARACTERS) if len(text) > self._most_characters else ()
        for start in starts:
            count += len(self.tokenizer.encode(text[start : (end := start + _PIECE_CHARACTERS)]))
            if count > 2 * limit and end < len(text):
                raise ContextOverflowError(count * len(text) // end, limit)

    @functools.cached_property
    def _infill(self) -> Infill:
        return Infill(self.tokenizer)

    @property
    def _most_characters(self) -> int:
        """Return the length of text that is tokenized without a first look."""
        return max(_PIECE_CHARACTERS, _CHARACTERS_A_TOKEN * self.context_length)


def _texts_of(chat: Chat) -> Iterable[str]:
    return (part.get("text", "") for message in chat.messages for part in message["content"])


def _within(prompt: Prompt, context_length: int) -> Prompt:
    if len(prompt.tokens) >= context_length:
        raise ContextOverflowError(len(prompt.tokens), context_length)
    return prompt
