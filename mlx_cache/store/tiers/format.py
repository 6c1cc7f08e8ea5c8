"""The block format: one checksummed safetensors file for each block or checkpoint.

docs/format.md is the specification. The files are written and read here, and not by the
safetensors library, so that they stream from and into buffers that exist already.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import xxhash

from mlx_cache.store.backends.tensors import DTYPES, Bits, Spec, Specs, is_poisoned, total_nbytes
from mlx_cache.store.tiers.base import Label, Origin, Record
from mlx_cache.store.tiers.entry import TOKEN_NBYTES, Entry, Kind
from mlx_cache.store.tiers.header import RawHeader, load_json, read_header

MAX_BLOCK_TOKENS = 1 << 16
_MAX_RANK = 16

# Every version's header opens like this, so the checksum and the version lie at fixed offsets.
_OPENING = b'{"__metadata__":{"checksum":"'
_CHECKSUM = slice(len(_OPENING), len(_OPENING) + 32)
_VERSION_KEY = b'","version":"'
_VERSION_AT = _CHECKSUM.stop + len(_VERSION_KEY)
_DTYPE_NAMES = {code: name for name, (code, _) in DTYPES.items()}
_TOKENS = "tokens"
# A file has the lowest version that can hold it.
_VERSIONS = {"block": 1, "checkpoint": 1, "window": 2}


class DamagedError(Exception):
    """The bytes are not the entry's."""


class NewerFormatError(DamagedError):
    """A later release wrote the file, so it is not ours to judge."""


@dataclass(frozen=True)
class Header:
    """What a file says of itself, which is true only once its checksum has been verified."""

    entry: Entry
    specs: dict[str, Spec]
    meta: dict[str, Any]
    label: Label


def encode(record: Record) -> tuple[bytes, memoryview]:
    """Return the record's file, in two pieces, the second of which is the payload's own buffer."""
    entry, payload, label = record.entry, record.payload, record.label.for_entry(record.entry)
    header: dict[str, Any] = {
        "__metadata__": {
            "checksum": "0" * 32,
            "version": str(_VERSIONS[entry.kind.name.lower()]),
            "format": "mlx-cache",
            "kind": entry.kind.name.lower(),
            "key": entry.key.hex(),
            "parent": entry.parent.hex(),
            "start": str(entry.start),
            "meta": json.dumps(payload.meta),
            "model": label.model,
            "preview": label.preview,
            "opening": label.opening,
            **label.origin._asdict(),
        }
    }
    offset = 0
    for name, spec in {_TOKENS: Spec("int64", (entry.num_tokens,)), **payload.specs}.items():
        span = [offset, offset := offset + spec.nbytes]
        header[name] = {"dtype": DTYPES[spec.dtype][0], "shape": spec.shape, "data_offsets": span}
    text = bytearray(json.dumps(header, separators=(",", ":")).encode())
    text += b" " * (-len(text) % 8)
    checksum = _start_checksum(bytes(text))
    checksum.update(entry.tokens)
    checksum.update(payload.buffer.data)
    text[_CHECKSUM] = checksum.hexdigest().encode()
    return len(text).to_bytes(8, "little") + text + entry.tokens, payload.buffer.data


class Reader:
    """Reads one file. It allocates no more than the file's size, whatever the file claims."""

    def __init__(self, stream: BinaryIO, key: bytes) -> None:
        self._stream = stream
        try:
            raw = read_header(stream)
        except ValueError as error:
            raise DamagedError(f"{error!s:.80}") from None
        self._expected = raw.text[_CHECKSUM]
        self._checksum = _start_checksum(raw.text)
        try:
            self.header = self._parse(raw)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise DamagedError(f"its header is malformed ({error!r:.80})") from None
        if self.header.entry.key != key:
            raise DamagedError("it holds another entry")

    def tensors(self, *, thorough: bool = False) -> Iterator[tuple[str, Bits]]:
        """Yield each tensor, valid until the next. Trust none before the iteration has ended.

        They pass through one small buffer, which stays in the CPU's cache while it is
        hashed and copied on. A token's NaN stays in its residual stream, so in a block only the
        deepest layer is searched for one, unless ``thorough``.
        """
        specs = self.header.specs
        scratch = np.empty(max((spec.nbytes for spec in specs.values()), default=0), np.uint8)
        poisoned, is_checkpoint = None, self.header.entry.kind is Kind.CHECKPOINT
        layers = {name.partition(".")[0] for name in specs}
        if not thorough and not is_checkpoint:
            layers = {max(layers, key=lambda layer: (len(layer), layer), default="")}
        for name, spec in specs.items():
            self._read_into(scratch[: spec.nbytes].data)
            bits = spec.view(scratch)
            if name.partition(".")[0] in layers and is_poisoned(
                spec.dtype, bits, is_checkpoint=is_checkpoint
            ):
                poisoned = poisoned or name
            yield name, bits
        if self._checksum.hexdigest().encode() != self._expected:
            raise DamagedError("its checksum is wrong")
        if poisoned:  # version 0.1 stored such state
            raise DamagedError(f"it holds NaN or infinity, in layer {poisoned:.40}")

    def verify(self) -> Header:
        for _ in self.tensors(thorough=True):
            pass
        return self.header

    def _parse(self, raw: RawHeader) -> Header:
        text, metadata = raw.text, raw.metadata
        if metadata["format"] != "mlx-cache":
            raise DamagedError("mlx-cache did not write it")
        ours = _VERSIONS.get(metadata["kind"], max(_VERSIONS.values()))
        if int(metadata["version"]) > ours and not self._is_altered_version(text, ours):
            raise NewerFormatError(f"it has format version {int(metadata['version'])}")
        if metadata["version"] != str(ours):
            raise DamagedError("its version is damaged")
        specs = {name: _parse_spec(field) for name, field in raw.tensors.items()}
        if total_nbytes(specs) != raw.data_nbytes:
            raise DamagedError("its size is not what its header says")
        (num_tokens,) = specs.pop(_TOKENS).shape
        start, meta = int(metadata["start"]), load_json(metadata["meta"].encode())
        if not (0 < num_tokens <= MAX_BLOCK_TOKENS and 0 <= start < 1 << 62):
            raise DamagedError("its tokens are out of range")
        tokens = self._stream.read(num_tokens * TOKEN_NBYTES)
        self._checksum.update(tokens)
        if total_nbytes(specs) + num_tokens * TOKEN_NBYTES != raw.data_nbytes:
            raise DamagedError("its tokens are not 64-bit")
        kind = Kind[metadata["kind"].upper()]
        entry = Entry(kind, bytes.fromhex(metadata["parent"]), tokens, start)
        texts = {"opening": "", **Origin(dtype=state_dtype(specs))._asdict(), **metadata}
        model, preview, opening, *origin = (
            texts[name].encode(errors="replace").decode()
            for name in ("model", "preview", "opening", *Origin._fields)
        )
        return Header(entry, specs, dict(meta), Label(model, preview, opening, Origin(*origin)))

    def _is_altered_version(self, text: bytes, version: int) -> bool:
        """Tell whether this is a file of our version in which just the version's digit is
        damaged."""
        mended = text[:_VERSION_AT] + str(version).encode() + text[_VERSION_AT + 1 :]
        checksum = _start_checksum(mended)
        while chunk := self._stream.read(1 << 20):
            checksum.update(chunk)
        return checksum.hexdigest().encode() == self._expected

    def _read_into(self, buffer: memoryview) -> None:
        if self._stream.readinto(buffer) != buffer.nbytes:  # type: ignore[attr-defined]
            raise DamagedError("it is cut short")
        self._checksum.update(buffer)


def state_dtype(specs: Specs) -> str:
    """The model's dtype, as its state shows it: some layers keep float32 whatever that is."""
    dtypes = {spec.dtype for spec in specs.values()}
    return next((name for name in ("bfloat16", "float16", "float32") if name in dtypes), "")


def _parse_spec(field: dict[str, Any]) -> Spec:
    shape = tuple(field["shape"])
    extent = 1  # NumPy refuses huge axes even beside an empty one
    for size in shape:
        if type(size) is not int or size < 0 or (extent := extent * (size or 1)) >= 1 << 48:
            raise ValueError("a shape is out of range")
    if len(shape) > _MAX_RANK:
        raise ValueError("a shape has too many axes")
    return Spec(_DTYPE_NAMES[field["dtype"]], shape)


def _start_checksum(text: bytes) -> "xxhash.xxh3_128":
    """Return a hash of the file up to the end of its header, less the checksum's own digits."""
    length = len(text).to_bytes(8, "little")
    return xxhash.xxh3_128(length + text[: _CHECKSUM.start] + text[_CHECKSUM.stop :])
