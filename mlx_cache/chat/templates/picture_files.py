"""Fetching and decoding the pictures that a request names. No address leads to a local file."""

import asyncio
import functools
import io
import ssl
import time
from collections.abc import Sequence
from typing import Any
from urllib.request import DataHandler, Request

from mlx_cache.errors import InputError, first_line

MAX_PICTURES = 256  # in one request
MAX_PIXELS = 64_000_000  # of one picture
MAX_DOWNLOAD_NBYTES = 64 << 20  # of one request's downloads together, as for its body
MAX_DOWNLOAD_S = 30.0  # for one request's downloads together
_MAX_REDIRECTS = 10
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # for some others, PIL runs a program
_DATA = "data:"


async def download(addresses: Sequence[str], *, allows_urls: bool) -> dict[str, bytes | InputError]:
    """Return for each of a request's addresses what ``decode`` takes, or why there is nothing."""
    if len(addresses) > MAX_PICTURES:
        raise InputError(f"the request has {len(addresses)} images, and may have {MAX_PICTURES}")
    fetcher, files = _Fetcher(allows_urls), dict[str, bytes | InputError]()
    for address in dict.fromkeys(addresses):
        try:
            files[address] = await fetcher.fetch(address)
        except InputError as error:
            files[address] = error
    return files


class _Fetcher:
    """Holds one request's downloads to their limits."""

    def __init__(self, allows_urls: bool) -> None:
        self._allows_urls = allows_urls
        self._nbytes_left, self._deadline = MAX_DOWNLOAD_NBYTES, time.monotonic() + MAX_DOWNLOAD_S

    async def fetch(self, url: str) -> bytes:
        if url.startswith(_DATA):  # it stays as it is, since it may be known already
            return url.encode(errors="replace")
        if not url.startswith(("http://", "https://")):
            raise InputError("an image must be a data URL or an http(s) URL")
        if not self._allows_urls:
            raise InputError("an image must be a data URL: the server has --no-picture-urls")
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                return await self._download(url)
        except TimeoutError:
            why = f"a request's images must download within {MAX_DOWNLOAD_S:g} seconds"
            raise InputError(f"cannot fetch an image: {why}") from None
        except Exception as error:  # the network and the client each raise their own kinds
            why = first_line(error) or type(error).__name__
            raise InputError(f"cannot fetch an image: {why:.200}") from error

    async def _download(self, url: str) -> bytes:
        """Download a file within the limits. The client's own way with redirects and compression
        would read without a limit."""
        import httpx2  # it speaks only HTTP, wherever a redirect points

        plain = {"Accept-Encoding": "identity"}
        async with httpx2.AsyncClient(timeout=None, headers=plain, verify=_tls()) as client:
            for _ in range(_MAX_REDIRECTS + 1):
                async with client.stream("GET", url) as response:
                    if response.next_request is None:
                        response.raise_for_status()
                        return b"".join([self._counted(c) async for c in response.aiter_raw()])
                    url = str(response.next_request.url)
        raise InputError(f"it has more than {_MAX_REDIRECTS} redirects")

    def _counted(self, chunk: bytes) -> bytes:
        self._nbytes_left -= len(chunk)
        if self._nbytes_left < 0:
            raise InputError(f"a request may download at most {MAX_DOWNLOAD_NBYTES:,} bytes")
        return chunk


@functools.cache
def _tls() -> ssl.SSLContext:
    """Made once, since reading the certificates holds up the event loop."""
    import httpx2

    return httpx2.create_ssl_context()


def decode(file: bytes) -> Any:
    """Return a file as a PIL image, turned upright as mlx-vlm turns it."""
    from PIL import Image, ImageOps, UnidentifiedImageError  # every picture processor needs it

    try:
        if file.startswith(_DATA.encode()):
            file = DataHandler().data_open(Request(file.decode())).read()
        image = Image.open(io.BytesIO(file), formats=_FORMATS)  # this reads only the header
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return ImageOps.exif_transpose(image)
    except Exception as error:  # each file format raises its own kinds
        why = first_line(error)
        if isinstance(error, UnidentifiedImageError):
            why = f"it is none of {', '.join(_FORMATS)}"
        elif isinstance(error, Image.DecompressionBombError):
            why = f"it has more than {MAX_PIXELS:,} pixels"
        raise InputError(f"cannot read an image: {why:.200}") from error
