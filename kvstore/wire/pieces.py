"""Serializes pieces with one copy of their data, where protobuf would make three."""

import xxhash
from google.protobuf.message import Message

from kvstore.v1 import kvstore_pb2 as pb


def _field_header(number: int, size: int) -> bytes:
    """Returns the tag and length of a length-delimited field. Any size below 2**28 fits a varint of four bytes."""
    return bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14 & 127 | 128, size >> 21])


def serialize_piece(message: type[pb.GetResponse | pb.PutRequest], part: int, offset: int, data: memoryview) -> bytes:
    """Returns the bytes of a message that carries one piece with its checksum, copying the data once."""
    fields = pb.Piece(part=part, offset=offset, xxh3=xxhash.xxh3_64_intdigest(data)).SerializeToString()
    fields += _field_header(pb.Piece.DATA_FIELD_NUMBER, len(data))
    return b"".join([_field_header(message.PIECE_FIELD_NUMBER, len(fields) + len(data)), fields, data])


def serialize(message: Message | bytes) -> bytes:
    """Returns the bytes of any message of a stream, and passes on pieces, which are serialized already."""
    return message if isinstance(message, bytes) else message.SerializeToString()
