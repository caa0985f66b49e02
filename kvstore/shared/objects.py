"""Records as the objects of a prefix, plain or encrypted."""

import itertools
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kvstore.format import payload
from kvstore.format.payload import Bytes
from kvstore.format.records import ModelName, Record, seal, unseal
from kvstore.shared import names
from kvstore.shared.bucket import Bucket, ListedObject
from kvstore.shared.names import ObjectName
from kvstore.wire.errors import Damage
from kvstore.wire.limits import KIB, MAX_DESCRIPTION_BYTES, MIB

if TYPE_CHECKING:
    from kvstore.shared.encryption import Encryption

HEADER_PIECE_BYTES = 4 * KIB
PAYLOAD_PIECE_BYTES = MIB
_HEADER_SIZE = struct.Struct("<I")
_KEY_AND_TIME = struct.Struct("<32sd")
_MAX_KNOWN_KEYS = 10_000


class OpenObject(NamedTuple):
    """Holds an object that has been read up to its payload."""

    record: Record
    frames: payload.Reader
    written: float


def _header(record: Record) -> bytes:
    sealed = seal(record.key, record.fields())
    return _HEADER_SIZE.pack(len(sealed)) + sealed


def _read_header(key: bytes, reader: payload.Reader) -> Record:
    (size,) = _HEADER_SIZE.unpack(reader.read(_HEADER_SIZE.size))
    if size > MAX_DESCRIPTION_BYTES + MIB:
        raise Damage("an object's header is too large")
    return Record.from_fields(key, next(iter(unseal(key, reader.read(size))), None))


class Objects:
    """Reads and writes records in an open prefix, from any thread. Whatever asks the bucket raises Unavailable.

    A path or a folder is always given as `names` makes it. An `ObjectName` is as it stands in the bucket: in an
    encrypted prefix it is keyed, and can be recognized but not read back. `_lock` guards `_known_keys`.
    """

    def __init__(self, bucket: Bucket, encryption: "Encryption | None") -> None:
        self._bucket, self._encryption = bucket, encryption
        self.is_encrypted = encryption is not None
        self._known_keys: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()

    # ---- Names ----

    def _stored(self, path: str) -> str:
        return self._encryption.path(path) if self._encryption else path

    def name_at(self, path: str) -> ObjectName:
        """Returns the name that the object at a record's path has in the bucket."""
        name = ObjectName.parse(self._stored(path))
        assert name is not None
        return name

    def record_id(self, key: bytes) -> bytes:
        """Returns what stands for a record's key in its object's name."""
        return self._encryption.record_id(key) if self._encryption else key

    def hint(self, parent: bytes, tokens: bytes) -> str:
        """Returns the hint that a child of that parent with those tokens has in its name."""
        hint = names.hint(tokens)
        return self._encryption.hint(parent.hex()[: names.PARENT_DIGITS], hint) if self._encryption else hint

    def known_key(self, name: ObjectName) -> bytes | None:
        """Returns the key of an object's record. For a keyed name, that is None unless it was lately in use."""
        return self._known_keys.get(name.record_id) if self._encryption else name.record_id

    def _remember_key(self, key: bytes) -> None:
        record_id = self.record_id(key)
        with self._lock:
            self._known_keys[record_id] = key
            self._known_keys.move_to_end(record_id)
            if len(self._known_keys) > _MAX_KNOWN_KEYS:
                self._known_keys.popitem(last=False)

    # ---- Reading ----

    def listing(self, folder: str) -> Iterator[ListedObject]:
        """Yields the objects below a folder."""
        return self._bucket.listing(self._stored(folder))

    def modified(self, path: str) -> float | None:
        """Returns the time at which an object was written, or None if there is no such object."""
        return self._bucket.modified(self._stored(path))

    @contextmanager
    def open(self, name: ObjectName, piece_bytes: int) -> Iterator[OpenObject]:
        """Yields an object as it arrives. Raises FileNotFoundError or Damage."""
        with self._bucket.read(name.path, piece_bytes) as stored:
            key, reader, written = name.record_id, stored.reader, stored.modified
            if self._encryption:
                reader = payload.Reader(self._encryption.decrypt(name.path, reader, stored.size))
                key, encrypted_at = _KEY_AND_TIME.unpack(reader.read(_KEY_AND_TIME.size))
                written = min(written, encrypted_at)  # So that copying an evicted object does not bring it back.
                self._remember_key(key)
            yield OpenObject(_read_header(key, reader), reader, written)

    def model_ids(self) -> list[str]:
        """Returns the short ids of all the models in the prefix."""
        top = self._stored(names.TOP)
        folders = [folder for folder in self._bucket.folders(top) if names.MODEL_ID.fullmatch(folder)]
        if not self._encryption:
            return folders
        return list(filter(None, (self._model_in(f"{top}/{folder}") for folder in folders)))

    def _model_in(self, stored_folder: str) -> str | None:
        """Returns the short id that a root below a model's keyed folder has, or None if the folder is empty.

        If no root can be read, it returns the folder's own name: what is there must not pass unreported.
        """
        for scope in self._bucket.folders(stored_folder):
            for item in self._bucket.listing(f"{stored_folder}/{scope}/{scope}"):  # A scope is its roots' parent.
                with suppress(FileNotFoundError, Damage), self.open(item.name, HEADER_PIECE_BYTES) as root:
                    return ModelName.of(root.record).id
        is_empty = next(self._bucket.listing(stored_folder), None) is None  # Some stores go on listing such a folder.
        return None if is_empty else stored_folder.rpartition("/")[2]

    # ---- Writing ----

    def write(self, path: str, record: Record, chunks: Iterable[Bytes]) -> int:
        """Uploads a record with its payload, and returns the object's size. It appears whole or not at all."""
        path, header = self._stored(path), _header(record)
        if self._encryption:
            header = _KEY_AND_TIME.pack(record.key, time.time()) + header
            self._remember_key(record.key)
        fragments = itertools.chain([np.frombuffer(header, np.uint8)], payload.encode(record.key, chunks))
        if self._encryption:
            return self._bucket.write(path, self._encryption.encrypt(path, fragments, record.size), record.size)
        return self._bucket.write(path, (fragment.tobytes() for fragment in fragments), record.size)

    def write_mark(self, path: str) -> None:
        """Writes an object whose name is all that it says."""
        self._bucket.write(self._stored(path), [], 0)

    def delete(self, doomed: Sequence[ObjectName]) -> None:
        """Deletes objects in the order given."""
        self._bucket.delete([name.path for name in doomed])
