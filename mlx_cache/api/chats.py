"""The methods of ``CacheEngine`` that answer a chat as the server does."""

import asyncio
import contextlib
import queue
from collections import deque
from collections.abc import AsyncGenerator, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mlx_cache.api.base import Engine
from mlx_cache.api.chat_model import ChatModel
from mlx_cache.api.chat_reply import ChatCall, ChatChunk, ChatReply
from mlx_cache.chat.mailbox import Mailbox
from mlx_cache.chat.requests.turn import Turn
from mlx_cache.chat.running import Mail, RunningTurn
from mlx_cache.chat.templates.rendering import Renderer


class ChatEngine(Engine):
    """Chats from any threads and tasks share their prefills, and decode together."""

    _chat_model: ChatModel

    def chat(self, messages: Sequence[Any], **fields: Any) -> ChatReply:
        """Return the model's reply. ``fields`` are those of OpenAI's chat completions, and
        ``response_format`` may also be a pydantic class."""
        with contextlib.closing(self.stream_chat(messages, **fields)) as chunks:
            (last,) = deque(chunks, maxlen=1)
        assert last.reply is not None
        return last.reply

    async def achat(self, messages: Sequence[Any], **fields: Any) -> ChatReply:
        """Return the reply that ``chat`` would, without holding up the event loop."""
        async with contextlib.aclosing(self.astream_chat(messages, **fields)) as chunks:
            (reply,) = [chunk.reply async for chunk in chunks if chunk.reply]
        return reply

    def stream_chat(
        self, messages: Sequence[Any], **fields: Any
    ) -> Generator[ChatChunk, None, None]:
        """Yield the reply of ``chat`` in chunks. Any thread may ask for the next one. Closing the
        stream stops the reply, and keeps its prefill."""
        self._chat_model.evaluate_weights()
        return self._chunks(ChatCall(messages, fields))

    def astream_chat(
        self, messages: Sequence[Any], **fields: Any
    ) -> AsyncGenerator[ChatChunk, None]:
        """Yield the chunks that ``stream_chat`` would, without holding up the event loop."""
        return self._async_chunks(ChatCall(messages, fields))

    def flush(self) -> None:
        """Wait until everything committed so far is written, with the chats that have ended."""
        self._chat_model.await_commits()
        super().flush()

    def close(self) -> None:
        """End the chats that are running, flush, and free the memory."""
        self._chat_model.close()
        super().close()

    def _chunks(self, call: ChatCall) -> Generator[ChatChunk, None, None]:
        self._chat_model.evaluate_weights()
        renderer, mailbox = self._chat_model.renderer(), queue.SimpleQueue[Mail]()
        turn = _with_pictures(call.turn, renderer)
        running = RunningTurn(turn, renderer, lambda mail, _: mailbox.put(mail))
        try:
            running.submit()
            while not running.has_ended:
                chunk = call.chunk(running.read(*mailbox.get()))
                if running.has_ended:  # so that the caller's next call finds the reply stored
                    renderer.engine.await_commits()
                if chunk:
                    yield self._noted(chunk)
        finally:
            running.cancel()

    def _noted(self, chunk: ChatChunk) -> ChatChunk:
        """Make a whole reply this thread's latest request. The model's thread has counted it."""
        if chunk.reply:
            self._manager.note_latest(chunk.reply.reuse)
        return chunk

    async def _async_chunks(self, call: ChatCall) -> AsyncGenerator[ChatChunk, None]:
        self._chat_model.evaluate_weights()
        renderer, mailbox = await asyncio.to_thread(self._chat_model.renderer), Mailbox[Mail]()
        turn = await renderer.with_pictures(call.turn)
        running = await asyncio.to_thread(RunningTurn, turn, renderer, mailbox.put)
        try:
            await asyncio.to_thread(running.submit)
            while not running.has_ended:
                mails = await mailbox.take()
                chunk = call.chunk(event for mail in mails for event in running.read(*mail))
                if running.has_ended:
                    await asyncio.to_thread(renderer.engine.await_commits)
                if chunk:
                    yield self._noted(chunk)
        finally:
            running.cancel()


def _with_pictures(turn: Turn, renderer: Renderer) -> Turn:
    """Fetch a turn's pictures on another thread, since this one may run an event loop already."""
    if not (turn.chat and turn.chat.has_images):
        return turn
    pool = ThreadPoolExecutor(1)
    fetching = pool.submit(asyncio.run, renderer.with_pictures(turn))
    pool.shutdown(wait=False)  # so that Ctrl-C does not wait for a slow host
    return fetching.result()
