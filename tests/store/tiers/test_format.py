import io
import json
import tracemalloc

import mlx.core as mx
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from mlx_cache.store.copying import pack
from mlx_cache.store.tiers.base import Label, Record
from mlx_cache.store.tiers.format import DamagedError, NewerFormatError, Reader, encode
from tests.store.support import chain, new_store
from tests.store.tiers.support import with_edited_header

ENTRY = chain([5, -6, 7]).checkpoint(3)
ARRAYS = {"a": mx.arange(3, dtype=mx.uint8), "b": mx.ones((2, 3)), "c": mx.zeros((1, 0))}
PAYLOAD = pack(new_store().backend, ARRAYS, {"slot": 1})
FILE = b"".join(encode(Record(ENTRY, PAYLOAD, Label("model", "préview"))))


def read(data):
    return Reader(io.BytesIO(data), ENTRY.key).verify()


def test_a_file_is_plain_safetensors_and_reads_back():
    tensors = safetensors.numpy.load(FILE)
    assert tensors.pop("tokens").tolist() == [5, -6, 7]
    assert all(np.array_equal(tensors[name], array) for name, array in ARRAYS.items())
    header = read(with_edited_header(FILE, lambda header: None))
    assert (header.entry, header.meta, header.label.preview) == (ENTRY, {"slot": 1}, "préview")


def test_every_single_flipped_bit_is_damage_and_never_a_newer_format():
    for bit in range(8 * len(FILE)):
        data = bytearray(FILE)
        data[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DamagedError) as raised:
            read(bytes(data))
        assert raised.type is DamagedError


def test_every_truncation_and_another_entrys_file_are_damage():
    for data in [*(FILE[:length] for length in range(len(FILE))), FILE + b"\0"]:
        with pytest.raises(DamagedError):
            read(data)
    with pytest.raises(DamagedError, match="another entry"):
        Reader(io.BytesIO(FILE), chain([5, -6, 7]).block(0).key)


def test_a_newer_version_is_told_from_damage():
    with pytest.raises(NewerFormatError, match="version 2"):
        read(with_edited_header(FILE, lambda header: header["__metadata__"].update(version="2")))


@seed(1)
@settings(max_examples=1000, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, len(FILE)), st.integers(0, 9), st.binary(max_size=9)),
        min_size=1,
        max_size=4,
    )
)
def test_mutated_bytes_are_refused(edits):
    data = FILE
    for at, removed, inserted in edits:
        data = data[:at] + inserted + data[at + removed :]
    if data != FILE:
        with pytest.raises(DamagedError):
            read(data)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=5,
)
FIELDS = [
    (name, key)
    for name, field in json.loads(FILE[8 : 8 + int.from_bytes(FILE[:8], "little")]).items()
    for key in field
]


@seed(2)
@settings(max_examples=1000, deadline=None, database=None)
@given(st.sampled_from([field for field in FIELDS if field[1] != "checksum"]), json_values)
def test_a_checksummed_header_with_any_value_reads_true_or_is_refused(field, value):
    try:
        header = read(
            with_edited_header(FILE, lambda header: header[field[0]].update({field[1]: value}))
        )
    except DamagedError:
        return
    assert header.entry.key == ENTRY.key
    assert sum(spec.nbytes for spec in header.specs.values()) == len(PAYLOAD.buffer)


def framed(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    "data",
    [
        (1 << 62).to_bytes(8, "little") + b"{}",
        framed(b"[" * 100_000),
        framed(b'{"__metadata__":{"format":"mlx-cache","version":1e999}}'),
        with_edited_header(FILE, lambda header: header["b"].update(shape=[1 << 40])),
        with_edited_header(FILE, lambda header: header["c"].update(shape=[0, 1 << 70])),
        with_edited_header(FILE, lambda header: header["c"].update(shape=[0] * 100)),
        with_edited_header(FILE, lambda header: header["__metadata__"].update(start=float("inf"))),
        with_edited_header(
            FILE, lambda header: header["__metadata__"].update(meta="[" * 40 + "]" * 40)
        ),
    ],
    ids=range(8),
)
def test_an_absurd_claim_is_refused_without_a_large_allocation(data):
    tracemalloc.start()
    with pytest.raises(DamagedError):
        read(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20
