"""Loading a model with mlx-lm, for the commands, the engine and the benchmarks."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlx_cache.dependencies import mlx_lm_version
from mlx_cache.errors import InputError, first_line
from mlx_cache.models.loading.openblas import load_openblas

DTYPE_CHOICES = ("auto", "float32", "float16", "bfloat16")
_GGUF = "it is in GGUF, which mlx-lm does not read. Give the same model in safetensors"


class LoadError(InputError):
    def __init__(self, name: str | Path, cause: object) -> None:
        super().__init__(f"cannot load the model {str(name)!r}: {cause}")


@dataclass(frozen=True)
class LoadSettings:
    dtype: str = "auto"
    trust_remote_code: bool = False
    chat_template: str = ""
    use_default_chat_template: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # fields of ``Options``
    is_pipeline: bool = False  # on several ranks: each has some layers, and not a share of each

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords that give these settings to mlx-lm's ``load`` and ``sharded_load``."""
        trust = {"trust_remote_code": self.trust_remote_code}
        template = {"chat_template": self.chat_template} if self.chat_template else {}
        return {**trust, "tokenizer_config": trust | template}


@functools.cache
def start_mlx() -> bool:
    """Import MLX, on OpenBLAS if there is one. True if float32 is then the fastest dtype."""
    mlx_lm_version()
    has_openblas = load_openblas()
    import mlx.core as mx

    on_cpu = mx.default_device() == mx.Device(mx.cpu)
    if on_cpu and not has_openblas and sys.platform == "linux":
        _say(
            "prefill on this CPU is about 16× faster with OpenBLAS "
            "(Debian, Ubuntu: apt install libopenblas0; Fedora: dnf install openblas-devel)."
        )
    return on_cpu and has_openblas


def set_dtype(model: Any, dtype: str) -> None:
    """Cast the weights. "auto" is float32 on OpenBLAS, else no change."""
    import mlx.core as mx

    if cast_lazily(model, dtype):
        mx.eval(model.parameters())


def cast_lazily(model: Any, dtype: str) -> bool:
    """Cast the weights without computing them, and leave alone those that have that dtype. Return
    False if the model is to stay as it is."""
    import mlx.core as mx
    from mlx.utils import tree_flatten

    if dtype == "auto":
        if not start_mlx():
            return False
        saved = {weight.dtype for _, weight in tree_flatten(model.parameters())}  # type: ignore[str-unpack,union-attr]
        if narrow := [name for name in ("bfloat16", "float16") if getattr(mx, name) in saved]:
            _say(
                f"casting the weights from {narrow[0]} to float32, which is faster on this CPU "
                f"but takes more memory. To keep them, give --dtype {narrow[0]}."
            )
    wanted = getattr(mx, "float32" if dtype == "auto" else dtype)
    model.set_dtype(wanted, lambda own: own != wanted and mx.issubdtype(own, mx.floating))
    return True


@functools.cache  # so that a server that loads again does not repeat itself
def _say(text: str) -> None:
    print(f"mlx-cache: {text}", file=sys.stderr)


def hide_unwatched_progress() -> None:
    """Turn off the Hub's progress bars unless they go to a terminal."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()


def model_folder(name: str | Path) -> Path | None:
    """Return the folder of that name, or None if it may be a repository of the Hugging Face Hub."""
    text, path = str(name), Path(name).expanduser()
    if not path.exists() and (text.startswith(("/", ".", "~")) or text.count("/") > 1):
        raise LoadError(name, "there is no such folder")
    if path.is_file():
        advice = "it is a file. Give the folder that holds config.json and the weights"
        raise LoadError(name, _GGUF if path.suffix.lower() == ".gguf" else advice)
    return path if path.exists() else None


@contextlib.contextmanager
def naming_failures(name: str | Path, *, is_on_hub: bool = False) -> Iterator[None]:
    """Turn whatever the Hub, a tokenizer or MLX raises into a ``LoadError`` for that model."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) and error.filename:
            raise LoadError(name, _why_missing(name, Path(error.filename))) from error
        where = "it is no folder, and the Hugging Face Hub says: " if is_on_hub else ""
        raise LoadError(name, where + (first_line(error) or type(error).__name__)) from error


def _why_missing(name: str | Path, file: Path) -> str:
    """Say what a folder that lacks one of a model's files is instead."""
    folder = file.parent
    if file.name == "config.json" and (folder / "adapter_config.json").exists():
        return "it is an adapter. Give it as --adapter-path, with its base model as --model"
    if file.name == "config.json" and ("gguf" in str(name).lower() or any(folder.glob("*.gguf"))):
        return _GGUF
    return f"{folder} is no folder with {file.name} in it"


def fetch_model(name: str | Path, patterns: list[str]) -> Path:
    """Return the model's folder, after downloading those files of it if it is on the Hub."""
    from huggingface_hub import snapshot_download

    with naming_failures(name, is_on_hub=True):
        return model_folder(name) or Path(snapshot_download(str(name), allow_patterns=patterns))


def open_model(source: str | Path, dtype: str, **options: Any) -> tuple[Any, Any, Any]:
    """Return mlx-lm's model, tokenizer and config. No weight is read until it is evaluated."""
    from mlx_lm import load

    model, tokenizer, config = load(str(source), lazy=True, return_config=True, **options)
    cast_lazily(model, dtype)
    return model, tokenizer, config


def load_model(name: str, dtype: str = "auto", **options: Any) -> tuple[Any, Any]:
    """Load as ``mlx_lm.load`` does, with an error that names the model when it cannot be had."""
    start_mlx()
    hide_unwatched_progress()
    import mlx.core as mx

    folder = model_folder(name)
    with naming_failures(name, is_on_hub=folder is None):
        model, tokenizer, _ = open_model(folder or name, dtype, **options)
        mx.eval(model.parameters())
    return model, tokenizer
