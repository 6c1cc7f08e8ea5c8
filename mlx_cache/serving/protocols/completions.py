"""OpenAI's chat and text completions, which mlx-lm speaks itself, with the ``cache`` object."""

from mlx_cache.chats.chat import Chat, Json, field
from mlx_cache.errors import InputError
from mlx_cache.serving.protocols.base import Events, Protocol

_MAY_BE_EMPTY = ("stop", "stream_options", "chat_template_kwargs")  # of any type, for mlx-lm


class Completions(Protocol):
    def __init__(self, route: str, body: Json) -> None:
        body = {name: value for name, value in body.items() if value or name not in _MAY_BE_EMPTY}
        super().__init__(route, body)
        if route == "/v1/completions":
            field(body, "prompt", str)
        else:
            self.job.chat = Chat.of(body)
        stop = field(body, "stop", (str, list), [])
        stops = [word for word in ([stop] if isinstance(stop, str) else stop) if word != ""]
        if not all(isinstance(word, str) for word in stops):
            raise InputError("stop must be text, or a list of texts")
        field(body, "draft_model", str, None)
        self._ends_with_usage = bool(field(body, "stream_options", dict, {}).get("include_usage"))
        self.path, self._has_sent_role = route, False
        self.request = body | {
            "stop": stops,
            "stream_options": {"include_usage": self._ends_with_usage},
        }

    @staticmethod
    def error(status: int, message: str) -> Json:
        return {"error": message}

    def keep_alive(self, comment: str) -> Events:
        return [comment]

    def add(self, output: Json) -> Events:
        is_last = "usage" in output or (
            output["choices"][0]["finish_reason"] and not self._ends_with_usage
        )
        if self.is_streamed and self.job.chat:
            self._mend_chunk(output)
        self.result = output | {"cache": self.job.report} if is_last else output
        return [self.result]

    def end(self) -> Events:
        return ["data: [DONE]"]

    def fail(self, status: int, message: str) -> Events:
        return [{"error": {"message": message, "type": "server_error"}}]

    def _mend_chunk(self, chunk: Json) -> None:
        """OpenAI's client passes over mlx-lm's usage chunk, which has another ``object``, and
        joins the roles of all its chunks into one word."""
        chunk["object"] = "chat.completion.chunk"
        for choice in chunk["choices"] if self._has_sent_role else ():
            del choice["delta"]["role"]
        self._has_sent_role = True
