"""mlx-lm's own prompt cache files."""

import os
import tempfile
from pathlib import Path

import mlx.core as mx
from mlx_lm.models import cache as stock

from mlx_cache import outfile
from mlx_cache.errors import InputError, UnsupportedError
from mlx_cache.layers import state
from mlx_cache.layers.registry import CacheTypeRegistry
from mlx_cache.store.tiers.header import MAX_NESTING, read_header

_MAX_INDEX = 1 << 14  # mlx-lm builds a list as long as the largest number in a name


def require_stock(cache: state.Cache) -> None:
    for _, layer, _ in state.leaves(cache):
        if type(layer).__module__ != stock.__name__:
            raise UnsupportedError(
                f"mlx-lm's prompt cache files cannot hold a {type(layer).__name__}"
            )


def save(path: Path, cache: state.Cache, metadata: dict[str, str]) -> None:
    require_stock(cache)
    with outfile.replacing(path) as unfinished:
        stock.save_prompt_cache(str(unfinished), cache, metadata)


def load(path: Path) -> tuple[state.Cache, dict[str, str]]:
    """Return the evaluated cache and its metadata. mlx-lm trusts a file, so vet it first."""
    try:
        _vet(path)
        # MLX goes by the name's ending, and a user's file may have any.
        with tempfile.TemporaryDirectory() as folder:
            alias = os.path.join(folder, "cache.safetensors")
            os.symlink(path.absolute(), alias)
            cache, metadata = stock.load_prompt_cache(alias, return_metadata=True)
            mx.eval([layer.state for layer in cache])
        state.capture_rows(cache), state.capture_checkpoint(cache)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # whatever mlx-lm makes of a file that is not its own
        raise InputError(f"{path} is not a prompt cache file of mlx-lm's: {error}") from error
    return cache, metadata if isinstance(metadata, dict) else {}


def _vet(path: Path) -> None:
    with path.open("rb") as file:
        _, metadata, tensors, data_nbytes = read_header(file)
    if max((field["data_offsets"][1] for field in tensors.values()), default=0) != data_nbytes:
        raise ValueError("it is cut short, or has bytes beyond its tensors")
    for name in (*tensors, *metadata):
        parts = name.split(".")
        if len(parts) > MAX_NESTING or any(p.isdigit() and int(p) > _MAX_INDEX for p in parts):
            raise ValueError(f"it nests deeper than {MAX_NESTING}, or numbers beyond {_MAX_INDEX}")
    if metadata.get("2.0"):  # where the classes used to be
        raise InputError(
            f"{path} has the layout of an mlx-lm older than 0.32. Write it again with this mlx-lm"
        )
    if "1.0" not in metadata:
        raise ValueError("it names no cache class")
    for name, value in metadata.items():
        if name.startswith("1."):
            CacheTypeRegistry.get_handler_by_class_name(value)
