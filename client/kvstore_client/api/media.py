"""Turns the images, videos and audio that a request names into bytes, within limits."""

import base64
import http.client
import io
import time
import urllib.request
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from kvstore.wire.limits import MIB
from kvstore_client.api.errors import invalid
from kvstore_client.chat.events import ErrorKind, RequestError
from kvstore_client.models.options import MAX_TOTAL_PIXELS, Media

MAX_FILES = 1000
MAX_BYTES = 256 * MIB
MAX_IMAGE_PIXELS = 64_000_000
FETCH_SECONDS = 30.0
# Pillow knows more, and hands some of them to other programs.
_IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "AVIF")

Kind = Literal["image", "video", "audio"]


def _too_large(limit: str) -> RequestError:
    return RequestError(ErrorKind.TOO_LARGE, f"a request can have at most {limit}")


def _decode_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.endswith(";base64"):
        return unquote_to_bytes(payload)
    return base64.b64decode("".join(payload.split()), validate=True)


def _read_file(source: str, most_bytes: int) -> bytes:
    path = Path(unquote(urlsplit(source).path) if source.startswith("file:") else source).expanduser()
    if not path.is_file():  # A pipe or a device might never end.
        raise ValueError("it is neither a data URL, an http(s) URL nor a file")
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, most_bytes))


def _download(url: str, most_bytes: int, deadline: float) -> bytes:
    def seconds_left() -> float:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        return left

    data = bytearray()
    request = urllib.request.Request(url, headers={"User-Agent": "kvstore"})
    with urllib.request.urlopen(request, timeout=seconds_left()) as response:
        while len(data) < most_bytes and (chunk := response.read1(MIB)):
            data += chunk
            seconds_left()
    return bytes(data)


def _count_pixels(data: bytes) -> int:
    """Reads an image's header, and decodes nothing."""
    try:
        from PIL import Image
    except ImportError:
        raise invalid("images need the package pillow, which is not installed") from None
    Image.init()
    try:
        with Image.open(io.BytesIO(data), formats=[each for each in _IMAGE_FORMATS if each in Image.OPEN]) as image:
            return image.width * image.height
    except Image.DecompressionBombError:
        return MAX_IMAGE_PIXELS + 1
    except (OSError, ValueError):
        raise invalid(f"cannot read an image: it is not a valid {', '.join(_IMAGE_FORMATS)} file") from None


class MediaLoader:
    """Loads one request's media. It blocks, so use it off the event loop."""

    def __init__(self, opens_files_and_urls: bool = False) -> None:
        self._opens_files_and_urls = opens_files_and_urls
        self._deadline = time.monotonic() + FETCH_SECONDS
        self._files = self._bytes = self._pixels = 0

    def load(self, kind: Kind, source: str) -> Media:
        """Returns the media of a data URL, an http(s) URL or a path."""
        try:
            media = Media(kind, self._read(source))
        except (OSError, ValueError, RuntimeError, http.client.HTTPException) as error:
            raise invalid(f"cannot read the {kind} {source[:100]}: {error}") from None
        self.count(media)
        return media

    def count(self, media: Media) -> None:
        """Counts media against the request's limits."""
        self._files += 1
        self._bytes += len(media.data)
        if self._files > MAX_FILES:
            raise _too_large(f"{MAX_FILES:,} images, videos and audio files")
        if self._bytes > MAX_BYTES:
            raise _too_large(f"{MAX_BYTES // MIB} MiB of images, video and audio")
        pixels = _count_pixels(media.data) if media.kind == "image" else 0
        self._pixels += pixels
        if pixels > MAX_IMAGE_PIXELS or self._pixels > MAX_TOTAL_PIXELS:
            raise _too_large(f"{MAX_IMAGE_PIXELS:,} pixels in one image, and {MAX_TOTAL_PIXELS:,} in all")

    def _read(self, source: str) -> bytes:
        if source.startswith("data:"):
            return _decode_data_url(source)
        if not self._opens_files_and_urls:
            raise invalid("a server that listens beyond loopback opens no file or URL; send the media as a data URL")
        one_too_many = MAX_BYTES - self._bytes + 1
        if source.lower().startswith(("http://", "https://")):
            return _download(source, one_too_many, self._deadline)
        return _read_file(source, one_too_many)
