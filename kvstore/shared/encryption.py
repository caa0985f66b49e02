"""How an encrypted prefix hides its objects' names and contents. docs/format.md has the layout."""

import hmac
import itertools
import os
from collections.abc import Iterable, Iterator

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from kvstore.format import payload
from kvstore.format.payload import Bytes
from kvstore.shared import names
from kvstore.wire.errors import Damage
from kvstore.wire.limits import KIB

_SALT_BYTES = 32
_TAG_BYTES = 16
_NONCE_BYTES = 12
_FIRST_SEGMENT_BYTES = 4 * KIB  # Most headers fit, and a search reads no further.
_SEGMENT_BYTES = 256 * KIB
_PADDED_SIZES = 32


def _derive(key: bytes, purpose: str, salt: bytes | None = None) -> bytes:
    return HKDF(SHA256(), 32, salt, f"kvstore {purpose}".encode()).derive(key)


def _segments() -> Iterator[tuple[bytes, int]]:
    """Yields the nonce and the size of each segment of an object."""
    for number in itertools.count():
        yield number.to_bytes(_NONCE_BYTES), _SEGMENT_BYTES if number else _FIRST_SEGMENT_BYTES


def _padded(fragments: Iterable[Bytes], payload_size: int) -> Iterator[Bytes]:
    """Adds zeros up to one of a few sizes.

    How well rows compress depends on their tokens, so an exact size would confirm a guess at the prompt.
    """
    step = max(payload_size // _PADDED_SIZES + 256, _FIRST_SEGMENT_BYTES)  # The 256s leave room for the headers.
    size = 0
    for fragment in fragments:
        size += len(fragment)
        yield fragment
    yield np.zeros(-size % step, np.uint8)


class Encryption:
    """Keys the names of a prefix's objects, and encrypts their contents. It is safe for threads."""

    def __init__(self, key: bytes) -> None:
        self.key_id = _derive(key, "key id").hex()
        """Tells keys apart, and gives nothing of them away."""
        self._names_key = _derive(key, "names")
        self._contents_key = _derive(key, "contents")

    # ---- Names ----

    def _keyed(self, purpose: str, text: str, digits: int) -> str:
        return hmac.digest(self._names_key, f"{purpose} {text}".encode(), "sha256").hex()[:digits]

    def record_id(self, key: bytes) -> bytes:
        """Returns what stands for a record's key in its object's name, and names the folder of its children."""
        return bytes.fromhex(self._keyed("key", key.hex()[: names.PARENT_DIGITS], names.PARENT_DIGITS))

    def hint(self, parent: str, hint: str) -> str:
        """Keys a hint byte by byte, so that two in one parent's folder still agree for as long as their tokens do."""
        return "".join(self._keyed("hint", f"{parent} {hint[:end]}", 2) for end in range(2, len(hint) + 1, 2))

    def path(self, plain_path: str) -> str:
        """Returns the path that stands for a plain prefix's folder or object."""
        _, *steps = plain_path.split("/")
        leaf = steps.pop() if steps and "-" in steps[-1] else None
        keyed = [step if step == names.MARKS else self._keyed("key", step, len(step)) for step in steps]
        if leaf:
            numbers, hint, key = leaf.rsplit("-", 2)
            hint = "" if names.MARKS in steps else self.hint(steps[-1], hint)
            keyed.append(f"{numbers}-{hint}-{self.record_id(bytes.fromhex(key)).hex()}")
        return "/".join([names.ENCRYPTED_TOP, *keyed])

    # ---- Contents ----

    def _cipher(self, path: str, salt: bytes) -> AESGCM:
        """Returns the cipher of one upload under one name.

        The salt is random, so no two uploads share a key, on any machine. Counting is then enough for the nonces.
        """
        return AESGCM(_derive(self._contents_key, f"object {path}", salt))

    def encrypt(self, path: str, fragments: Iterable[Bytes], payload_size: int) -> Iterator[bytes]:
        """Yields the object that holds the fragments. It can be decrypted only under that path."""
        salt = os.urandom(_SALT_BYTES)
        cipher, segments, waiting = self._cipher(path, salt), _segments(), bytearray()
        yield salt
        nonce, size = next(segments)
        for fragment in _padded(fragments, payload_size):
            waiting += fragment.data
            while len(waiting) >= size:
                yield cipher.encrypt(nonce, memoryview(waiting)[:size], None)
                del waiting[:size]
                nonce, size = next(segments)
        if waiting:
            yield cipher.encrypt(nonce, waiting, None)

    def decrypt(self, path: str, source: payload.Reader, object_size: int) -> Iterator[Bytes]:
        """Yields an object's contents in segments, each verified and valid until the next. Raises Damage.

        An object that was cut between two segments just ends early, which its reader knows from its header.
        """
        cipher = self._cipher(path, source.read(_SALT_BYTES))
        encrypted, decrypted = np.empty((2, min(_SEGMENT_BYTES + _TAG_BYTES, object_size)), np.uint8)
        for nonce, size in _segments():
            size = min(size, object_size - source.bytes_read - _TAG_BYTES)
            if size <= 0:
                return
            segment = source.view(encrypted[: size + _TAG_BYTES])
            try:
                cipher.decrypt_into(nonce, segment.data, None, decrypted[:size].data)
            except InvalidTag:
                raise Damage("an object was changed, or is not the one that its name says") from None
            yield decrypted[:size]
