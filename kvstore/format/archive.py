"""The file that `kvstore-cli save` writes: records, parents first, each followed by the frames of its payload."""

import struct
from collections.abc import Iterator

from kvstore.format.payload import Reader
from kvstore.format.records import Record, seal, unseal
from kvstore.wire.errors import Damage
from kvstore.wire.limits import MAX_DESCRIPTION_BYTES

MAGIC = b"kvstore prompts\n"

_LENGTH = struct.Struct("<I")
_MAX_ENTRY_BYTES = 2 * MAX_DESCRIPTION_BYTES


def _entry(*values: object) -> bytes:
    sealed = seal(MAGIC, *values)
    return _LENGTH.pack(len(sealed)) + sealed


def entry_of(record: Record) -> bytes:
    """Returns the sealed header that stands before a record's frames."""
    return _entry(record.key, record.fields())


END = _entry()


def read_records(reader: Reader) -> Iterator[Record]:
    """Yields the records that follow the magic.

    The caller reads each one's frames before it asks for the next. Raises Damage.
    """
    while True:
        (size,) = _LENGTH.unpack(reader.read(_LENGTH.size))
        if size > _MAX_ENTRY_BYTES:
            raise Damage("a record has an impossible length")
        match unseal(MAGIC, reader.read(size)):
            case []:
                return
            case [bytes(key), fields]:
                yield Record.from_fields(key, fields)
            case _:
                raise Damage("a record is malformed")
