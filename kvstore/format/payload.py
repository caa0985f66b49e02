"""How a payload is written to disk or to a bucket: one checksummed frame per chunk."""

import struct
import threading
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from kvstore.wire.errors import Damage
from kvstore.wire.limits import CHUNK_BYTES

Bytes = NDArray[np.uint8]

_HEADER = struct.Struct("<IQ")  # The size of the compressed plane, or 0 for a raw chunk; the checksum.
_MIN_COMPRESSED_BYTES = 4096
_WORTHWHILE_RATIO = 0.875
_CHUNKS_BETWEEN_TRIES = 8
# The signs and exponents have a skewed distribution but no repeats, so matching is turned down.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7, window_log=17
)


class _Tools(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()
        self.frame = np.empty(CHUNK_BYTES, np.uint8)
        self.plane = np.empty(CHUNK_BYTES // 2, np.uint8)


_tools = _Tools()


def _hasher(key: bytes, index: int, packed_size: int) -> xxhash.xxh3_64:
    return xxhash.xxh3_64(seed=xxhash.xxh3_64_intdigest(key + struct.pack("<II", index, packed_size)))


def chunk_sizes(size: int) -> Iterator[int]:
    """Yields the sizes of the chunks that a payload of that size is cut into."""
    return (min(CHUNK_BYTES, size - offset) for offset in range(0, size, CHUNK_BYTES))


def _split(chunk: Bytes) -> list[Bytes] | None:
    """Returns the high bytes of the 16-bit values compressed and the low ones raw, or None if that gains little."""
    half = len(chunk) // 2
    high = _tools.plane[:half]
    np.copyto(high[:-1], chunk[1:-1].view("<u2"), casting="unsafe")  # Narrowing is far faster than striding.
    high[-1] = chunk[-1]
    packed = _tools.compressor.compress(high.data)
    if len(packed) + half > len(chunk) * _WORTHWHILE_RATIO:
        return None
    return [np.frombuffer(packed, np.uint8), chunk.view("<u2").astype(np.uint8)]


def encode(key: bytes, chunks: Iterable[Bytes], first_frame: int = 0) -> Iterator[Bytes]:
    """Yields the stored form, in fragments. Raw fragments are views of the chunks."""
    next_try = 0
    for index, chunk in enumerate(chunks, first_frame):
        planes = None
        if index >= next_try and len(chunk) >= _MIN_COMPRESSED_BYTES and len(chunk) % 2 == 0:
            planes = _split(chunk)
            if planes is None:
                next_try = index + _CHUNKS_BETWEEN_TRIES
        packed_size = len(planes[0]) if planes else 0
        body = planes or [chunk]
        checksum = _hasher(key, index, packed_size)
        for fragment in body:
            checksum.update(fragment.data)
        yield np.frombuffer(_HEADER.pack(packed_size, checksum.intdigest()), np.uint8)
        yield from body


class Reader:
    """Reads the stored form out of fragments of any sizes."""

    def __init__(self, fragments: Iterable[Bytes]) -> None:
        self._fragments = iter(fragments)
        self._rest: Bytes = np.empty(0, np.uint8)
        self.bytes_read = 0

    def read_into(self, target: Bytes) -> Bytes:
        """Fills the target with the next bytes, and returns it. Raises Damage if there are too few."""
        filled = 0
        while filled < len(target):
            if not len(self._rest):
                fragment = next(self._fragments, None)
                if fragment is None:
                    raise Damage("a payload is cut short")
                self._rest = fragment
            count = min(len(target) - filled, len(self._rest))
            target[filled : filled + count] = self._rest[:count]
            self._rest = self._rest[count:]
            filled += count
        self.bytes_read += filled
        return target

    def view(self, scratch: Bytes) -> Bytes:
        """Returns as many bytes as `scratch` has, valid until the next read.

        They are copied there only if they span fragments.
        """
        if len(self._rest) < len(scratch):
            return self.read_into(scratch)
        view, self._rest = self._rest[: len(scratch)], self._rest[len(scratch) :]
        self.bytes_read += len(view)
        return view

    def skip_rest(self) -> None:
        """Reads to the end, and discards what it reads."""
        for _ in self._fragments:
            pass

    def read(self, size: int) -> bytes:
        """Returns exactly that many bytes. Raises Damage if there are too few."""
        return self.read_into(np.empty(size, np.uint8)).tobytes()


def decode(key: bytes, reader: Reader, chunks: Iterable[Bytes], first_frame: int = 0) -> None:
    """Fills the chunks, or raises Damage. Nothing is decompressed before its checksum has passed."""
    for index, chunk in enumerate(chunks, first_frame):
        packed_size, expected = _HEADER.unpack(reader.read(_HEADER.size))
        half = len(chunk) // 2
        if packed_size > half or (packed_size and len(chunk) % 2):
            raise Damage("a frame is larger than its chunk")
        body = reader.read_into(_tools.frame[: packed_size + half] if packed_size else chunk)
        checksum = _hasher(key, index, packed_size)
        checksum.update(body.data)
        if checksum.intdigest() != expected:
            raise Damage("a payload fails its checksum")
        if packed_size:
            _join(body[:packed_size], body[packed_size:], chunk)


def _join(packed: Bytes, low: Bytes, chunk: Bytes) -> None:
    try:
        if zstandard.frame_content_size(packed.data) != len(low):
            raise Damage("a frame decompresses to the wrong size")
        high = np.frombuffer(_tools.decompressor.decompress(packed.data), np.uint8)
    except zstandard.ZstdError as error:
        raise Damage(f"a frame does not decompress: {error}") from error
    chunk[0], chunk[-1] = 0, high[-1]
    np.copyto(chunk[1:-1].view("<u2"), high[:-1])  # Widened one byte further on, each lands in its value's high half.
    values = chunk.view("<u2")
    np.bitwise_or(values, low, out=values)


def verify(key: bytes, fragments: Iterable[Bytes], size: int) -> None:
    """Decodes a stored payload and discards it. Raises Damage if any frame is wrong."""
    scratch = np.empty(min(size, CHUNK_BYTES), np.uint8)
    decode(key, Reader(fragments), (scratch[:count] for count in chunk_sizes(size)))
