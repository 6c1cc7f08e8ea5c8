"""The file in which ``chat`` keeps a conversation: a JSON list of messages.

Each reply also says which model gave it, so the file stays the plain list that other programs
and earlier releases read.
"""

import argparse
import contextlib
import json
import os
from pathlib import Path
from typing import Any

from mlx_cache import outfile
from mlx_cache.errors import InputError
from mlx_cache.models.loading.models import DTYPE_CHOICES, model_folder
from mlx_cache.textfile import read_text

Messages = list[dict[str, Any]]

# The flags that choose the model. A file can never grant --trust-remote-code.
_MODEL_FIELDS = ("model", "adapter_path", "dtype")


def load(path: Path) -> Messages:
    text = read_text(str(path))
    try:
        messages = json.loads(text.strip() or "[]")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no conversation, since it is not JSON: {error}") from None
    if not isinstance(messages, list) or not all(
        isinstance(each, dict) and all(isinstance(each.get(k), str) for k in ("role", "content"))
        for each in messages
    ):
        raise InputError(f"{path} is no conversation: a list of objects with a role and a content")
    return messages


def save(path: Path, messages: Messages) -> None:
    with contextlib.suppress(OSError):  # the write reports it
        path.parent.mkdir(parents=True, exist_ok=True)
    with outfile.replacing(path) as unfinished:
        unfinished.write_text(json.dumps(messages, indent=1))


def model_fields(args: argparse.Namespace) -> dict[str, str]:
    """Return what a reply records of its model, with absolute paths."""
    folder = model_folder(args.model)
    fields = {
        "model": os.path.abspath(folder) if folder else args.model,
        "adapter_path": args.adapter_path and os.path.abspath(args.adapter_path),
        "dtype": args.dtype != "auto" and args.dtype,
    }
    return {name: value for name, value in fields.items() if value}


def latest_model_fields(path: Path, messages: Messages) -> dict[str, str]:
    """Return the model's fields from the last message that has them, if one does."""
    latest = next((each for each in reversed(messages) if each.get("model") is not None), {})
    fields = {name: latest[name] for name in _MODEL_FIELDS if latest.get(name) is not None}
    for name, value in fields.items():
        is_text = isinstance(value, str) and value.strip()
        if not is_text or (name == "dtype" and value not in DTYPE_CHOICES):
            raise InputError(
                f"{path} has no usable {name}: {value!r:.80}. Mend it, or give --model"
            )
    return fields


def for_template(messages: Messages) -> Messages:
    return [{k: v for k, v in each.items() if k not in _MODEL_FIELDS} for each in messages]
