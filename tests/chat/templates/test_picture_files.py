"""A picture comes from its data or over HTTP, within limits, and never from a local file."""

import asyncio
import io
import itertools

import pytest
from PIL import Image

from mlx_cache.chat.templates import picture_files
from mlx_cache.chat.templates.picture_files import decode, download
from mlx_cache.errors import InputError
from tests.picture_host import hosting

RED = Image.new("RGB", (6, 4), "red")
OK = b"HTTP/1.0 200 OK\r\n"


@pytest.fixture
def host():
    with hosting() as server:
        yield server


def fetch(url):
    if isinstance(file := fetch_all(url)[0], InputError):
        raise file
    return file


def fetch_all(*urls):
    return list(map(asyncio.run(download(urls, allows_urls=True)).get, urls))


def file_of(image, kind):
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


def test_a_url_is_followed_through_redirects_and_fetched_once_a_request(host):
    url = host.redirect(host.serve(RED))
    assert fetch_all(url, url) == [file_of(RED, "png")] * 2
    assert decode(file_of(RED, "png")).tobytes() == RED.tobytes()
    assert len(host.paths) == 2


def test_no_address_leads_to_a_local_file(host, tmp_path):
    RED.save(path := tmp_path / "red.png")
    for address in (str(path), path.as_uri()):
        with pytest.raises(InputError, match="must be a data URL or an http"):
            fetch(address)
    with pytest.raises(InputError, match=r"cannot fetch an image: .*protocol"):
        fetch(host.redirect(path.as_uri()))


def test_an_error_and_endless_redirects_are_reported(host):
    with pytest.raises(InputError, match="more than 10 redirects"):
        fetch(host.redirect("/0"))
    with pytest.raises(InputError, match="404"):
        fetch(host.answer([b"HTTP/1.0 404 Not Found\r\n\r\n"]))


@pytest.mark.parametrize("opening", [OK + b"X-Slow: ", OK + b"\r\n"], ids=["header", "body"])
def test_a_host_that_trickles_runs_out_of_time(opening, host, monkeypatch):
    monkeypatch.setattr(picture_files, "MAX_DOWNLOAD_S", 0.3)
    endless = host.answer(itertools.chain([opening], itertools.repeat(b"x")))
    assert ["within 0.3 seconds" in str(e) for e in fetch_all(endless, host.serve(RED))] == [
        True
    ] * 2


def test_a_requests_downloads_share_one_limit_of_bytes(host, monkeypatch):
    monkeypatch.setattr(picture_files, "MAX_DOWNLOAD_NBYTES", 1500)
    first, second = fetch_all(*(host.answer([OK + b"\r\n" + bytes(1000)]) for _ in range(2)))
    assert len(first) == 1000
    assert "at most 1,500 bytes" in str(second)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (file_of(Image.new("1", (8001, 8000)), "png"), "more than 64,000,000 pixels"),
        (file_of(RED, "eps"), "none of PNG"),
        (file_of(Image.effect_noise((64, 64), 50), "png")[:500], "truncated"),
        (b"data:image/png;base64,A", "base64"),
        (b"data:", "cannot read an image"),
    ],
    ids=["large", "postscript", "cut short", "not base64", "empty"],
)
def test_a_bad_file_is_refused_with_its_cause(file, cause):
    with pytest.raises(InputError, match=cause):
        decode(file)
