"""Loading a model for a command or a benchmark."""

import functools
import sys
from pathlib import Path
from typing import Any

from mlx_cache.dependencies import mlx_lm_version
from mlx_cache.errors import InputError, first_line
from mlx_cache.models.loading.openblas import load_openblas

DTYPE_CHOICES = ("auto", "float32", "float16", "bfloat16")


@functools.cache
def start_mlx() -> bool:
    """Import MLX, on OpenBLAS if there is one. True if float32 is then the fastest dtype."""
    mlx_lm_version()
    has_openblas = load_openblas()
    import mlx.core as mx

    on_cpu = mx.default_device() == mx.Device(mx.cpu)
    if on_cpu and not has_openblas and sys.platform == "linux":
        print(
            "mlx-cache: prefill on this CPU is about 16× faster with OpenBLAS "
            "(Debian, Ubuntu: apt install libopenblas0; Fedora: dnf install openblas-devel).",
            file=sys.stderr,
        )
    return on_cpu and has_openblas


def set_dtype(model: Any, dtype: str) -> None:
    """Cast the weights. "auto" is float32 on OpenBLAS, else no change."""
    import mlx.core as mx

    if cast_lazily(model, dtype):
        mx.eval(model.parameters())


def cast_lazily(model: Any, dtype: str) -> bool:
    """The same, without computing anything. False if there is nothing to cast."""
    import mlx.core as mx

    if is_cast := dtype != "auto" or start_mlx():
        model.set_dtype(getattr(mx, "float32" if dtype == "auto" else dtype))
    return is_cast


def hide_unwatched_progress() -> None:
    """The Hub's progress bars are for a terminal, and would litter a pipe or a log."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()


def model_folder(name: str | Path) -> Path | None:
    """The folder of that name, or None if it may be a repository of the Hugging Face Hub."""
    text, path = str(name), Path(name).expanduser()
    if not path.exists() and (text.startswith(("/", ".", "~")) or text.count("/") > 1):
        raise InputError(f"cannot load the model {text!r}: there is no such folder")
    return path if path.exists() else None


def load_model(name: str, dtype: str = "auto", **options: Any) -> tuple[Any, Any]:
    """``mlx_lm.load``, with an error that names the model when it cannot be had."""
    start_mlx()
    hide_unwatched_progress()
    from mlx_lm import load

    folder = model_folder(name)
    try:
        model, tokenizer = load(str(folder or name), **options)
    except Exception as error:  # the hub, the tokenizer and MLX each raise their own kinds
        cause = first_line(error) or type(error).__name__
        where = "" if folder else "it is no folder, and the Hugging Face Hub says: "
        raise InputError(f"cannot load the model {name!r}: {where}{cause}") from error
    set_dtype(model, dtype)
    return model, tokenizer
