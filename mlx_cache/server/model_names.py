"""What a client's name for a model means."""

import os
from pathlib import Path

from huggingface_hub import scan_cache_dir, try_to_load_from_cache
from huggingface_hub.errors import CacheNotFound
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

from mlx_cache.chat.requests.turn import ModelChoice
from mlx_cache.errors import InputError, first_line
from mlx_cache.models.loading.models import LoadError, fetch_model, model_folder
from mlx_cache.models.loading.served import ModelKey
from mlx_cache.models.loading.shards import WITHOUT_WEIGHTS

DEFAULT = "default_model"  # mlx-lm's name for --model, and for --draft-model
BASE = "default_model:base"  # the same model, without --adapter-path
_LISTED_FILES = {"config.json", "model.safetensors.index.json", "tokenizer_config.json"}


class ModelNames:
    """Making one downloads the served model and its draft model, if need be. Nothing else is ever
    downloaded: a request chooses among what is on this machine."""

    def __init__(
        self,
        model: str | None,
        adapter: str | None,
        draft: str | None,
        *,
        fetches_weights: bool = True,
    ) -> None:
        patterns = DEFAULT_ALLOW_PATTERNS if fetches_weights else WITHOUT_WEIGHTS
        self._names = model, adapter, draft
        self._fetched = {name: _fetch(name, patterns) for name in (draft, model) if name}
        self._is_folder = bool(model and model_folder(model))

    @property
    def served(self) -> ModelKey | None:
        """Worked out each time, since a link may have been pointed at another folder."""
        model, adapter, _ = self._names
        if not model:
            return None
        return ModelKey(model, self._folder(model), _resolved(adapter), self._draft)

    @property
    def _draft(self) -> Path | None:
        return self._folder(draft) if (draft := self._names[2]) else None

    def _folder(self, name: str) -> Path:
        return _local_folder(name) or self._fetched[name]

    def resolve(self, choice: ModelChoice, loaded: ModelKey | None) -> ModelKey:
        """Return the model that a request means. A folder or a downloaded model is itself. Any
        other name that is no path, such as an agent's vendor's, means the served model, or without
        one the model that is loaded, but not with an earlier request's adapter or draft model."""
        served = self.served
        is_named = served is not None and choice.name in (DEFAULT, BASE, served.name)
        folder = served.folder if served and is_named else _local_folder(choice.name)
        if folder is None and choice.name and _looks_like_path(choice.name):
            raise LoadError(choice.name, "there is no folder of that name with a model in it")
        if folder is None or (served and folder == served.folder):
            base = served or (loaded and ModelKey(loaded.name, loaded.folder, None, self._draft))
            if base is None:
                raise InputError("no model is loaded: start the server with --model")
        else:
            base = ModelKey(choice.name or "", folder, None, self._draft)
        is_default_draft = choice.draft in (None, DEFAULT)
        draft = base.draft if is_default_draft else _local_folder(choice.draft)
        if draft is None and not is_default_draft:
            raise LoadError(choice.draft or "", "it is no folder, and has not been downloaded")
        adapter = _resolved(choice.adapter) or (None if choice.name == BASE else base.adapter)
        return ModelKey(base.name, base.folder, adapter, draft)

    def folder_of(self, name: str | None) -> Path | None:
        """Return the folder of the model with that name, or None if there is no such model."""
        if (served := self.served) and name in (DEFAULT, BASE, served.name, str(served.folder)):
            return served.folder
        return _local_folder(name)

    def listed(self) -> list[str]:
        """Return the downloads that mlx-lm's server lists, and last the served model."""
        try:
            repositories = scan_cache_dir().repos
        except CacheNotFound:  # nothing was ever downloaded
            repositories = frozenset()
        names = sorted(
            each.repo_id
            for each in repositories
            if each.repo_type == "model"
            and "main" in each.refs
            and {file.file_name for file in each.refs["main"].files} >= _LISTED_FILES
        )
        if served := self.served:
            own = str(served.folder) if self._is_folder else served.name
            return [*(name for name in names if name != own), own]
        return names


def _fetch(name: str, patterns: list[str]) -> Path:
    return fetch_model(name, patterns).resolve()


def _local_folder(name: str | None) -> Path | None:
    if not name:
        return None
    try:
        config = Path(name, "config.json").expanduser()
        if not config.is_file():
            config = Path(str(try_to_load_from_cache(name, config.name)))
        is_whole = config.is_file() and any(config.parent.glob("model*.safetensors"))
    except (OSError, ValueError, RuntimeError):  # neither a path nor a repository's name
        return None
    return config.parent.resolve() if is_whole else None


def _looks_like_path(name: str) -> bool:
    """``vendor/model`` is no path, unless the working folder has a ``vendor`` in it."""
    head, slash, rest = name.partition("/")
    is_file = name.endswith((".gguf", ".safetensors"))
    is_relative = "/" in rest or (bool(slash) and os.path.isdir(head))
    return name.startswith(("/", ".", "~")) or is_file or is_relative


def _resolved(path: str | None) -> Path | None:
    try:
        return Path(path).expanduser().resolve() if path else None
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"adapters is no path: {first_line(error)}") from error
