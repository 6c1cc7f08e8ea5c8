"""Writing a file that the user has named."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mlx_cache.errors import InputError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a file to write, which then takes the place of ``path``: whole or not at all, and
    readable by its owner alone. Its name ends in .safetensors, since MLX writes to no other."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            yield (unfinished := Path(folder, "unfinished.safetensors"))
            unfinished.chmod(0o600)
            unfinished.replace(path)
    except (OSError, RuntimeError) as error:  # MLX raises the second
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from error


def require_writable(path: str | os.PathLike[str], *, makes_folders: bool = False) -> Path:
    """Return the path with ``~`` expanded. Raise, before work is spent, if it cannot be written."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"cannot write {target}: it is a folder")
    folder = next(filter(Path.exists, target.parents)) if makes_folders else target.parent
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from error
    return target
