import pytest

from mlx_cache import InputError
from mlx_cache.sizes import parse_size
from mlx_cache.textfile import MAX_TEXT_NBYTES, read_text

TEXT = "Première ligne 日本語\n\nsecond line\n"


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        ("4gb", 4 * 10**9),
        ("4 GB", 4 * 10**9),
        ("1.5G", 15 * 10**8),
        ("512MiB", 512 << 20),
        (" 1,500 kB ", 15 * 10**5),
        ("1e9", 10**9),
        ("0", 0),
        (123, 123),
        (4e9, 4 * 10**9),
    ],
)
def test_sizes_as_people_type_them(size, nbytes):
    assert parse_size(size) == nbytes


@pytest.mark.parametrize(
    "size", ["", "lots", "-1GB", "1,5GB", "4 GBs", "GB", -1, True, float("nan"), [4]]
)
def test_what_is_no_size_is_named(size):
    with pytest.raises(InputError, match="the limit is no size"):
        parse_size(size, "the limit")


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "prompt").write_text(TEXT, encoding, newline=newline)
    assert read_text(str(tmp_path / "prompt")) == TEXT


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "latin").write_bytes("café au lait".encode("cp1252"))
    (tmp_path / "unmarked").write_bytes("Привет, мир".encode("utf-16-le"))
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_TEXT_NBYTES + 1)
    for name, cause in [
        ("latin", "neither UTF-8"),
        ("unmarked", "not a text file"),
        ("huge", "over the limit"),
        ("none", "No such"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_text(str(tmp_path / name))


@pytest.mark.parametrize("size", [0.5, "0.5", ".9"])
def test_a_fraction_is_not_taken_for_no_bytes(size):
    with pytest.raises(InputError, match="Give it a unit"):
        parse_size(size)
