"""Records and their keys.

A chain's root stands for one model, salt, settings and layout. Below it, full blocks form a tree of
prompts. Every other record hangs from the root or from a full block, and lies in the *cell* of 256
positions that follows that parent.
"""

import functools
import hashlib
import struct
import threading
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash
import zstandard
from google.protobuf.message import DecodeError

from kvstore.format.layout import Geometry
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, InvalidInput
from kvstore.wire.limits import BLOCK_TOKENS, TOKEN_BYTES

FORMAT_VERSION = 1
CELL_BYTES = BLOCK_TOKENS * TOKEN_BYTES
PARENT_PREFIX_BYTES = 16
PATH_SUFFIX_BYTES = 9
"""What follows the fingerprint in a path."""
ID_BYTES = 6
"""The size of a conversation's id."""
_SMALL_ROOT_BYTES = 64 * 1024
_LABEL_BYTES = 16

_MIXERS = np.frombuffer(hashlib.shake_128(b"kvstore fingerprint").digest(CELL_BYTES), "<u8") | np.uint64(1)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()  # Making one takes longer than a record's tokens do.


_per_thread = _PerThread()


class Kind(IntEnum):
    """Tells the four kinds of record apart. Within a cell, each depends only on lower ones."""

    ROOT = 0
    BLOCK = 1
    WINDOW = 2
    CHECKPOINT = 3


def fingerprint(tokens: bytes) -> bytes:
    """Returns one non-zero byte per token, hashing all the tokens up to it.

    A cell's tokens are too long for an LMDB key. Their fingerprint fits, and sorts next to the
    fingerprints of the tokens that share its longest prefix.
    """
    values = np.frombuffer(tokens, "<u8")
    sums = np.cumsum((values + np.uint64(1)) * _MIXERS[: len(values)])
    return bytes(np.maximum(sums >> np.uint64(56), 1).astype(np.uint8))


def common_bytes(a: bytes, b: bytes) -> int:
    """Returns the length of the prefix that two byte strings share."""
    size = min(len(a), len(b))
    differences = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    return size - (differences.bit_length() + 7) // 8


def common_tokens(a: bytes, b: bytes) -> int:
    """Returns how many leading tokens two packed sequences share."""
    return common_bytes(a, b) // TOKEN_BYTES


def cell_of(end: int) -> int:
    """Returns the cell that holds the last of `end` tokens."""
    return (end - 1) // BLOCK_TOKENS


def record_key(parent: bytes, tokens: bytes, kind: Kind = Kind.BLOCK, track: int = 0, start: int = 0) -> bytes:
    """Returns the hash that names a record, from its parent's key and its cell's tokens up to its end."""
    # The tag's six bytes are no multiple of a token's eight, so it cannot pass for a block's tokens.
    tag = b"" if kind == Kind.BLOCK else struct.pack("<BBI", kind, track, start)
    return hashlib.sha256(parent + tag + tokens).digest()


def path_prefix(parent: bytes, kind: Kind, track: int = 0) -> bytes:
    """Returns the start of the paths of a parent's children of one kind and track."""
    return parent[:PARENT_PREFIX_BYTES] + bytes((kind, track))


@dataclass(frozen=True, slots=True)
class Record:
    """Describes one stored thing, all but its payload."""

    key: bytes
    parent: bytes
    root: bytes
    kind: Kind
    track: int
    start: int
    end: int
    tokens: bytes
    """From the start of the cell to `end`."""
    size: int
    """Of the payload, before compression."""
    info: bytes
    """A root's description of its chain, a block's tag, or a checkpoint's message."""
    created: int
    """The stamp at which a store first took it in; for a reply's checkpoint in RAM, at which it was last put."""
    lost: bool = False
    """The payload was damaged. The record stays, so that what hangs from it does too."""

    @property
    def cell_start(self) -> int:
        return self.end - len(self.tokens) // TOKEN_BYTES

    @property
    def is_anchor(self) -> bool:
        """Returns True if other records can hang from it."""
        return self.kind == Kind.ROOT or (self.kind == Kind.BLOCK and len(self.tokens) == CELL_BYTES)

    @property
    def path_tokens(self) -> bytes:
        """Returns the tokens that a prompt must have in this cell for the record to lie along it."""
        if self.kind == Kind.WINDOW:
            # Its rows serve every prompt that reaches the first of them.
            return self.tokens[: (self.start - self.cell_start + 1) * TOKEN_BYTES]
        return self.tokens

    @property
    def path(self) -> bytes:
        """Returns its place in a tier's sorted index."""
        return path_prefix(self.parent, self.kind, self.track) + fingerprint(self.path_tokens) + b"\0" + self.key[:8]

    def describes_same_payload(self, other: "Record") -> bool:
        """Returns True if the two agree in size and description, whatever their roles and tags.

        A key can be evicted and put again with other state, which a plan made before must not read.
        """
        if self.size != other.size:
            return False
        if not self.size or self.kind != Kind.CHECKPOINT or self.info == other.info:
            return True
        return self.with_role(other.checkpoint().role).checkpoint() == other.checkpoint()

    def with_role(self, role: pb.Checkpoint.Role) -> "Record":
        """Returns a copy of a checkpoint with another role."""
        message = self.checkpoint()
        message.role = role
        return replace(self, info=message.SerializeToString())

    def checkpoint(self) -> pb.Checkpoint:
        """Parses a checkpoint's message. Raises Damage."""
        try:
            return pb.Checkpoint.FromString(self.info)
        except DecodeError as error:
            raise Damage("a checkpoint does not parse") from error

    def fields(self) -> list[Any]:
        """Returns all but its key as a list for msgpack, with the tokens compressed."""
        tokens = zstandard.compress(self.tokens, 1)
        where = [self.parent, self.root, int(self.kind), self.track, self.start, self.end]
        return [*where, tokens, self.size, self.info, self.created, self.lost]

    @classmethod
    def from_fields(cls, key: bytes, fields: Any) -> "Record":
        """Rebuilds a record from `fields`. Raises Damage if they disagree with each other or with the key."""
        try:
            parent, root, kind, track, start, end, packed, size, info, created, lost = fields
            if not 0 <= zstandard.frame_content_size(packed) <= CELL_BYTES:
                raise ValueError("too many tokens")
            tokens = _per_thread.decompressor.decompress(packed)
            record = cls(key, parent, root, Kind(kind), track, start, end, tokens, size, info, created, lost)
            if not record._is_consistent():
                raise ValueError("its fields disagree")
        except (ValueError, TypeError, struct.error, zstandard.ZstdError) as error:
            raise Damage(f"a record is malformed: {error}") from error
        return record

    def _is_consistent(self) -> bool:
        numbers = (self.track, self.start, self.end, self.size, self.created)
        if not all(type(number) is int and number >= 0 for number in numbers):
            return False
        if not all(type(field) is bytes for field in (self.parent, self.root, self.info)):
            return False
        if self.kind == Kind.ROOT:
            return self.root == self.key and not (self.end or self.size or self.tokens)
        return (
            self.key == record_key(self.parent, self.tokens, self.kind, self.track, self.start)
            and len(self.tokens) % TOKEN_BYTES == 0
            and self.cell_start == cell_of(self.end) * BLOCK_TOKENS >= 0
            and self.cell_start <= self.start < self.end
            and (self.kind == Kind.WINDOW or (self.start, self.track) == (self.cell_start, 0))
        )


def dependency_order(record: Record) -> tuple[int, int, int]:
    """Returns a sort key that puts each record of a prompt after those that it needs."""
    return cell_of(record.end), record.kind, record.start


def seal(key: bytes, *values: Any) -> bytes:
    """Packs values as msgpack with the format version, behind a checksum that is bound to `key`."""
    body: bytes = msgpack.packb([FORMAT_VERSION, *values])
    return xxhash.xxh3_64_digest(key + body) + body


def unseal(key: bytes, sealed: bytes) -> list[Any]:
    """Returns the values that `seal` packed. Raises Damage if the checksum or the version is wrong."""
    body = sealed[8:]
    if xxhash.xxh3_64_digest(key + body) != sealed[:8]:
        raise Damage("a record fails its checksum")
    try:
        version, *values = msgpack.unpackb(body)
    except (ValueError, TypeError) as error:
        raise Damage("a record does not parse") from error
    if version != FORMAT_VERSION:
        raise Damage("a record is of another format")
    return list(values)


def _digest(*values: Any) -> bytes:
    return hashlib.sha256(msgpack.packb(values)).digest()


def scope_key(model: pb.Model) -> bytes:
    """Returns the parent of all roots that one model has under one salt."""
    return _digest("scope", model.id, model.salt)


def model_id(model: pb.Model) -> str:
    """Returns the short id that listings show, which is the same under every salt."""
    return _digest("model", model.id).hex()[:12]


def tenant_of(salt: str) -> str:
    """Returns a salt's first line. A server puts a request's tenant there, and its `cache_salt` on the next."""
    return salt.partition("\n")[0]


def tenant_digest(tenant: str) -> bytes:
    """Returns what stands for a tenant in an eviction."""
    return _digest("tenant", tenant)


def tenant_label(listed_id: str, tenant: str) -> bytes:
    """Returns what marks one model's roots as a tenant's."""
    return _digest("tenant", listed_id, tenant)[:_LABEL_BYTES]


def label_of(root: Record) -> bytes:
    """Returns a root's tenant label, which is empty if a release before 0.2.0 made it. Raises Damage."""
    try:
        return pb.Layout.FromString(msgpack.unpackb(root.info)[3]).tenant
    except (ValueError, TypeError, LookupError, DecodeError) as error:
        raise Damage(f"a chain's description is malformed: {error}") from error


class ModelName(NamedTuple):
    """Pairs a model's short id with the name that a chain has for it."""

    id: str
    name: str

    @classmethod
    def of(cls, root: Record) -> "ModelName":
        """Reads the id and name from a root, without parsing its layout. Raises Damage."""
        try:
            identifier, name, _, _ = msgpack.unpackb(root.info)
        except (ValueError, TypeError) as error:
            raise Damage(f"a chain's description is malformed: {error}") from error
        return cls(str(identifier), str(name))


@dataclass(frozen=True)
class Chain:
    """Describes everything below one root: its model, settings and layout."""

    root: Record
    model_id: str
    name: str
    settings: str
    geometry: Geometry

    @staticmethod
    def new(model: pb.Model, layout: pb.Layout) -> "Chain":
        """Makes the chain for a put's model and layout. Raises InvalidInput for a bad layout."""
        geometry = Geometry(layout)
        scope = scope_key(model)
        key = _digest("root", scope, model.settings, geometry.canonical)
        about = (model_id(model), model.name or model.id, model.settings)
        label = pb.Layout(tenant=tenant_label(about[0], tenant_of(model.salt)))
        info = msgpack.packb([*about, layout.SerializeToString() + label.SerializeToString()])  # They parse as one.
        root = Record(key, scope, key, Kind.ROOT, 0, 0, 0, b"", 0, info, 0)
        return Chain(root, *about, geometry)

    @staticmethod
    def of(root: Record) -> "Chain":
        """Returns a stored root's chain, from a cache if it was parsed lately. Raises Damage."""
        return (_small_chains if len(root.info) < _SMALL_ROOT_BYTES else _large_chain)(root)

    @staticmethod
    def parse(root: Record) -> "Chain":
        """Parses a root, and raises Damage if its description does not match its key."""
        try:
            identifier, name, settings, layout = msgpack.unpackb(root.info)
            geometry = Geometry(pb.Layout.FromString(layout))
            geometry.layout.ClearField("tenant")
        except (ValueError, TypeError, DecodeError, InvalidInput) as error:
            raise Damage(f"a chain's description is malformed: {error}") from error
        if root.key != _digest("root", root.parent, settings, geometry.canonical):
            raise Damage("a chain's description does not match its key")
        return Chain(root, str(identifier), str(name), str(settings), geometry)

    def rows(self, parent: bytes, tokens: bytes, track: int, start: int, end: int) -> Record:
        """Returns a new block (track 0) or run of window rows."""
        kind = Kind.WINDOW if track else Kind.BLOCK
        size = (end - start) * self.geometry.token_bytes[track]
        key = record_key(parent, tokens, kind, track, start)
        return Record(key, parent, self.root.key, kind, track, start, end, tokens, size, b"", 0)

    def checkpoint(self, parent: bytes, tokens: bytes, end: int, message: pb.Checkpoint) -> Record:
        """Returns a new checkpoint at `end`. Raises InvalidInput if the message does not fit the layout."""
        start = cell_of(end) * BLOCK_TOKENS
        key = record_key(parent, tokens, Kind.CHECKPOINT, 0, start)
        size, info = self.geometry.state_bytes(message, end), message.SerializeToString()
        return Record(key, parent, self.root.key, Kind.CHECKPOINT, 0, start, end, tokens, size, info, 0)

    def is_sound(self, record: Record) -> bool:
        """Returns True if the record has its payload, and of the size that the layout demands."""
        if record.lost or record.track >= len(self.geometry.token_bytes):
            return False
        if record.kind != Kind.CHECKPOINT:
            return record.size == (record.end - record.start) * self.geometry.token_bytes[record.track]
        try:
            return record.size == self.geometry.state_bytes(record.checkpoint(), record.end)
        except (Damage, InvalidInput):
            return False


# A layout at the limits takes tens of MiB once it is parsed.
_small_chains = functools.lru_cache(maxsize=32)(Chain.parse)
_large_chain = functools.lru_cache(maxsize=1)(Chain.parse)
