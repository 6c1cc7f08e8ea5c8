"""The server's models: loading them, and what a client's name for one means."""

import threading
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from mlx_cache.chats.chat import Json
from mlx_cache.chats.template import ChatTemplate
from mlx_cache.errors import InputError, first_line
from mlx_cache.loading.models import set_dtype
from mlx_cache.mlx_lm_compat import server as compat
from mlx_cache.serving.cache import ServerCache

_DEFAULT = "default_model"  # mlx-lm's name for --model, and for --draft-model


class Provider(compat.ModelProvider):
    template: ChatTemplate  # the loaded model's

    def __init__(self, cli_args: Any, dtype: str) -> None:
        super().__init__(cli_args)
        self.cache: ServerCache | None = None
        self.loaded: Json = {"model": _DEFAULT}  # the fields of a request for the loaded model
        self._dtype = dtype
        self._has_tried = threading.Event()
        self._error: Exception | None = None

    def load(self, model_path: str, adapter_path: Any = None, draft_model_path: Any = None) -> Any:
        try:
            loaded = super().load(model_path, adapter_path, draft_model_path)
        except Exception:
            self.reset()
            self.loaded = {"model": _DEFAULT}
            raise
        self.loaded = {
            "model": model_path,
            "adapters": adapter_path,
            "draft_model": draft_model_path,
        }
        return loaded

    def load_default(self) -> None:
        """The generation loop calls it each time that it starts, as after a failed batch."""
        try:
            if self.model is None:
                super().load_default()
        except Exception as error:
            self._error = error
        self._has_tried.set()

    def await_default(self) -> None:
        self._has_tried.wait()
        if self._error is not None:
            cause = first_line(self._error)
            raise InputError(f"cannot load the model {self.cli_args.model!r}: {cause}")

    def on_load(self) -> None:
        for model in (self.model, self.draft_model):
            if model is not None:
                set_dtype(model, self._dtype)
        self.template = ChatTemplate(self.tokenizer)
        # A model whose state a batch would change is served one request at a time.
        if self.cache is not None and not self.cache.on_load():
            self.is_batchable = False

    def choose(self, name: str | None) -> Json:
        """The fields of a request for that model, if it is on this machine, else for the loaded
        one. Agents send their own vendor's names, which must start no download."""
        loaded = self.loaded
        if name == _DEFAULT or (name and name == self.cli_args.model):
            return {"model": _DEFAULT}
        if name and name != loaded["model"] and (folder := _local_folder(name)):
            is_default = folder == _local_folder(self.cli_args.model or _DEFAULT)
            return {"model": _DEFAULT if is_default else str(folder)}
        if loaded["model"] == _DEFAULT and self.cli_args.model is None:
            raise InputError("no model is loaded: start the server with --model")
        return loaded

    def is_loaded(self, name: str | None) -> bool:
        """Whether the model that the name chooses is the loaded one, however each was spelled."""
        chosen, loaded = self.choose(name)["model"], self.model_key[0]
        path = self.cli_args.model if chosen == _DEFAULT else chosen
        return bool((_local_folder(path) or path) == (_local_folder(loaded) or loaded))


def _local_folder(name: str) -> Path | None:
    try:
        config = Path(name, "config.json")
        if not config.is_file():
            config = Path(str(try_to_load_from_cache(name, config.name)))
        is_whole = config.is_file() and any(config.parent.glob("model*.safetensors"))
    except (OSError, ValueError):  # neither a path nor a repository's name
        return None
    return config.parent.resolve() if is_whole else None
