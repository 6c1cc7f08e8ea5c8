import pytest

from tests.bench.support import bench


@pytest.mark.full
def test_decoding_is_timed_with_and_without_a_schema(tmp_path):
    (row,) = bench(tmp_path, "--only", "schema")
    assert list(row) == ["unconstrained tok/s", "schema tok/s", "ratio"]
