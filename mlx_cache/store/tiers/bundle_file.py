"""A bundle: one prompt's entries in one file. docs/format.md is the specification.

It is a ZIP archive, read in place. Nothing is ever extracted, so no name in it becomes a path.
"""

import contextlib
import io
import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mlx_cache import outfile
from mlx_cache.errors import InputError
from mlx_cache.store.tiers.base import Record
from mlx_cache.store.tiers.entry import Entry, Kind
from mlx_cache.store.tiers.format import DamagedError, Header, NewerFormatError, Reader, encode
from mlx_cache.store.tiers.header import load_json

_MANIFEST = "manifest.json"
_FORMAT, _VERSION = "mlx-cache bundle", 1


def write_bundle(path: Path, records: Iterable[Record], identity: str) -> None:
    """Write the records, which come parents first. The file appears whole or not at all."""
    keys = []
    with outfile.replacing(path) as unfinished, zipfile.ZipFile(unfinished, "w") as archive:
        for record in records:
            keys.append(record.entry.key.hex())
            archive.writestr(_member(keys[-1]), b"".join(encode(record)))
        about = {"format": _FORMAT, "version": _VERSION, "identity": identity}
        archive.writestr(_MANIFEST, json.dumps(about | {"entries": keys}))


class Bundle:
    """A bundle's file. Opening one reads and verifies all of it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as archive:
            manifest = load_json(_read(archive, _MANIFEST))
            if manifest["format"] != _FORMAT:
                raise DamagedError("mlx-cache did not write it")
            if manifest["version"] != _VERSION:
                raise NewerFormatError(f"it has bundle version {manifest['version']!r:.20}")
            self.headers: list[Header] = [
                _reader(archive, key).verify() for key in manifest["entries"]
            ]
            self.file_nbytes = {
                header.entry: archive.getinfo(_member(key)).file_size
                for header, key in zip(self.headers, manifest["entries"], strict=True)
            }
            _require_one_path([header.entry for header in self.headers])

    @property
    def last_block(self) -> Header:
        return [header for header in self.headers if header.entry.kind is Kind.BLOCK][-1]

    def readers(self) -> Iterator[Reader]:
        with self._opened() as archive:
            for header in self.headers:
                yield _reader(archive, header.entry.key.hex())

    @contextlib.contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        path = self._path
        try:
            stream = path.open("rb")
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        try:
            with stream, zipfile.ZipFile(stream) as archive:
                yield archive
        except NewerFormatError as error:
            raise InputError(f"{path} needs a later mlx-cache: {error}") from None
        except Exception as error:  # zipfile raises a dozen kinds, by where the damage lies
            raise InputError(f"{path} is damaged, or is no bundle: {error!s:.200}") from None


def _member(key: str) -> str:
    return f"{key}.safetensors"


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
        raise DamagedError("it is compressed")  # and could then be of any size
    return archive.read(name)


def _reader(archive: zipfile.ZipFile, key: Any) -> Reader:
    return Reader(io.BytesIO(_read(archive, _member(key))), bytes.fromhex(key))


def _require_one_path(entries: list[Entry]) -> None:
    """Raise unless the blocks form one chain from the first token, and all else lies on them."""
    block = None
    for entry in entries:
        if entry.kind is Kind.BLOCK:
            follows = block is not None and (entry.parent, entry.start) == (block.key, block.end)
            fits, block = follows or (block is None and entry.start == 0), entry
        else:
            fits = block is not None and (entry.parent, entry.start) == (block.parent, block.start)
        if not fits:
            raise DamagedError(f"an entry is missing before token {entry.start}")
    if block is None:
        raise DamagedError("it is empty")
