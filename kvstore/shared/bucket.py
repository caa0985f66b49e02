"""A prefix of a bucket, through obstore. Every failure but a missing object is Unavailable."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from kvstore.format import payload
from kvstore.shared.names import ObjectName
from kvstore.wire.errors import InvalidInput, Unavailable
from kvstore.wire.limits import MIB

NEEDS_THE_EXTRA = "needs the s3 extra: pip install '.[s3]' in the checkout"
_PART_BYTES = 5 * MIB  # S3's smallest part of a multipart upload.
_SILENCE_SECONDS = 3
_REQUEST_SECONDS = 120


# Each is a whole way to get credentials. With none, obstore would go on to ask a cloud machine's metadata service.
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
)


def check_credentials(environment: Mapping[str, str]) -> None:
    """Raises InvalidInput, naming what is missing, unless the variables give one whole way to sign requests."""
    lacking = [[name for name in way if not environment.get(name, "").strip()] for way in _CREDENTIALS]
    if all(lacking):
        begun = [names for names, way in zip(lacking, _CREDENTIALS, strict=True) if len(names) < len(way)]
        raise InvalidInput(f"the shared tier needs credentials: set {' and '.join((begun or lacking)[0])}")


def service_config(endpoint: str) -> Any:
    """Returns obstore's settings for an endpoint; none for AWS itself."""
    if not endpoint:
        return {}
    # Google Cloud Storage rejects S3's request that deletes many objects at once.
    is_google = f".{urlsplit(endpoint).hostname}".endswith(".googleapis.com")
    return {"endpoint": endpoint, "disable_bulk_delete": is_google}


class ListedObject(NamedTuple):
    """Describes one object of a listing: its parsed name, size and time."""

    name: ObjectName
    size: int
    modified: float


class Download(NamedTuple):
    """Gives an object's bytes as they arrive, with its size and time."""

    reader: payload.Reader
    size: int
    modified: float


class Bucket:
    """Reads and writes the objects under one prefix, from any thread.

    Reads give up sooner than writes, since a worker is waiting for them.
    """

    def __init__(self, url: str) -> None:
        parts = urlsplit(url.strip())
        if parts.scheme != "s3" or not parts.netloc or "@" in parts.netloc or parts.query or parts.fragment:
            raise InvalidInput("the shared tier's address must look like s3://bucket/prefix")
        try:
            from obstore.exceptions import AlreadyExistsError, BaseError, PermissionDeniedError
            from obstore.store import S3Store
        except ImportError:
            raise InvalidInput(f"the shared tier {NEEDS_THE_EXTRA}") from None
        self.url = f"s3://{parts.netloc}/{parts.path.strip('/')}".rstrip("/")
        self._errors = (BaseError, OSError)
        self._denied, self._exists = PermissionDeniedError, AlreadyExistsError
        check_credentials(os.environ)
        endpoints = (os.environ.get(f"AWS_ENDPOINT{suffix}") for suffix in ("_URL_S3", "_URL", ""))
        endpoint = next(filter(None, endpoints), "")

        def connect(**timeouts: timedelta) -> Any:
            options: Any = {"allow_http": endpoint.startswith("http://"), **timeouts}
            options["connect_timeout"] = timedelta(seconds=_SILENCE_SECONDS)
            return S3Store(
                parts.netloc,
                prefix=parts.path.strip("/") or None,
                config=service_config(endpoint),
                client_options=options,
                retry_config={"max_retries": 1, "retry_timeout": timedelta(seconds=1)},
            )

        whole = timedelta(seconds=_REQUEST_SECONDS)
        try:
            self._reads = connect(timeout=whole, read_timeout=timedelta(seconds=_SILENCE_SECONDS))
            self._writes = connect(timeout=whole / 4)
        except (BaseError, ValueError) as error:
            raise InvalidInput(f"cannot use {self.url}: {str(error).splitlines()[0]}") from None

    @contextmanager
    def _translated(self, missing_is_failure: bool = False) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            if isinstance(error, FileNotFoundError) and not missing_is_failure:
                raise
            # The rest of the message quotes the server's answer, which can name the access key.
            summary = str(error).splitlines()[0].split("<", 1)[0][:300]
            raise Unavailable(f"{self.url}: {summary}") from None

    def listing(self, folder: str) -> Iterator[ListedObject]:
        """Yields kvstore's objects below a folder, page by page."""
        with self._translated(missing_is_failure=True):
            for page in self._reads.list(folder, chunk_size=1000):
                for item in page:
                    if name := ObjectName.parse(item["path"]):
                        yield ListedObject(name, item["size"], item["last_modified"].timestamp())

    def folders(self, folder: str) -> list[str]:
        """Returns the names of the folders directly below one."""
        with self._translated(missing_is_failure=True):
            found = self._reads.list_with_delimiter(folder)["common_prefixes"]
        return [path.rstrip("/").rpartition("/")[2] for path in found]

    def modified(self, path: str) -> float | None:
        """Returns the time at which an object was written, or None if there is no such object."""
        try:
            with self._translated():
                try:
                    found = self._reads.head(path)
                except self._denied:
                    # AWS answers so for a missing object, if the keys may list only under their prefix.
                    pages = self._reads.list(path.rpartition("/")[0], offset=path[:-1], chunk_size=4)
                    found = next((item for item in next(iter(pages), ()) if item["path"] == path), None)
        except FileNotFoundError:
            return None
        return None if found is None else float(found["last_modified"].timestamp())

    @contextmanager
    def read(self, path: str, piece_bytes: int) -> Iterator[Download]:
        """Yields an object as it arrives. Raises FileNotFoundError."""
        with self._translated():
            result = self._reads.get(path)
            size, modified = result.meta["size"], result.meta["last_modified"].timestamp()
            pieces = (np.frombuffer(piece, np.uint8) for piece in result.stream(piece_bytes))
            yield Download(payload.Reader(pieces), size, modified)

    def write(self, path: str, pieces: Iterable[bytes], rough_size: int) -> int:
        """Uploads an object, and returns its size. It appears whole or not at all."""
        sizes = []

        def counted() -> Iterator[bytes]:
            for piece in pieces:
                sizes.append(len(piece))
                yield piece

        with self._translated(missing_is_failure=True):
            if rough_size <= _PART_BYTES:
                self._writes.put(path, b"".join(counted()), use_multipart=False)
            else:
                self._writes.put(path, counted(), chunk_size=_PART_BYTES, max_concurrency=1)
        return sum(sizes)

    def create(self, path: str, content: bytes) -> None:
        """Writes an object, unless there is one at that path."""
        with self._translated(missing_is_failure=True), suppress(self._exists):
            self._writes.put(path, content, mode="create")

    def delete(self, paths: Sequence[str]) -> None:
        """Deletes objects in the order given, a thousand to a request."""
        with self._translated(missing_is_failure=True):
            for start in range(0, len(paths), 1000):
                self._writes.delete(list(paths[start : start + 1000]))
