"""Token ids in the form that the store takes, and the ids that stand for images."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore.wire.errors import InvalidInput
from kvstore.wire.images import before_image
from kvstore.wire.limits import MAX_TOKENS

Tokens = NDArray[np.int64]

_CHARS_PER_COMPARISON = 1 << 14


def as_tokens(tokens: Any) -> Tokens:
    """Returns a private int64 copy of a list, NumPy array or MLX array of integers, flat or as a batch of one."""
    if isinstance(tokens, str | bytes) or not hasattr(tokens, "__len__"):
        raise InvalidInput(f"tokens must be integer ids, not {type(tokens).__name__}; tokenize the prompt first")
    try:
        if len(tokens) > MAX_TOKENS:
            raise ValueError(f"there are {len(tokens)}, over the limit of {MAX_TOKENS}")
        array = np.asarray(tokens)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInput(f"tokens must be a sequence of integers: {error}") from error
    if array.ndim == 2 and len(array) == 1:
        array = array[0]
    if array.ndim != 1 or len(array) > MAX_TOKENS:
        raise InvalidInput(f"tokens must be one prompt of at most {MAX_TOKENS} ids; these have shape {array.shape}")
    if array.size and (array.dtype.kind not in "iu" or (array.dtype == np.uint64 and array.max() >= 2**63)):
        raise InvalidInput(f"tokens must be integers that fit 64 signed bits; these are {array.dtype}")
    return array.astype("<i8")


def negative_id(digest: bytes) -> int:
    """Returns an id made from the digest's first 8 bytes, negative so that no real token has it."""
    return -1 - (int.from_bytes(digest[:8]) >> 1)


class Image(NamedTuple):
    """Locates one image's placeholder tokens in a prompt, and identifies the image by a digest."""

    digest: bytes | str
    """Anything that changes when the image, or the way it is processed, does."""
    start: int
    length: int


def with_images(tokens: Any, images: Iterable[Image]) -> list[int]:
    """Returns the tokens with each image's placeholders replaced by a run of one negative id."""
    ids, taken = as_tokens(tokens), 0
    for digest, start, length in sorted(images, key=lambda image: image[1]):
        if not digest or not isinstance(digest, bytes | str):
            raise InvalidInput("an image's digest must be bytes or text, and not empty")
        if length < 1 or start < taken or start + length > len(ids):
            raise InvalidInput(
                f"an image of {length} tokens at {start} overlaps another, or leaves the {len(ids)} tokens"
            )
        taken = start + length
        content = digest.encode() if isinstance(digest, str) else digest
        # The placeholders count too: they can carry the image's shape.
        ids[start:taken] = negative_id(hashlib.sha256(ids[start:taken].tobytes() + content).digest())
    result: list[int] = ids.tolist()
    return result


def hit_boundary(ids: Tokens, length: int, grid: int = 1) -> int:
    """Returns the longest length up to this one at which a hit may end: a multiple of `grid`, and not in an image."""
    while (earlier := before_image(ids, length // grid * grid)) != length:
        length = earlier
    return length


def common_length(first: Tokens, second: Tokens) -> int:
    """Returns how many leading tokens the two share."""
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size


def find_run(tokens: Tokens, run: Tokens, occurrence: int = 1) -> int:
    """Returns where a run of tokens stands for the nth time, or -1. Like `str.count`, it counts none that overlap."""
    data, wanted, found, position = tokens.tobytes(), run.tobytes(), -1, 0
    while occurrence and wanted:
        if (found := data.find(wanted, position)) < 0:
            return -1
        is_whole = found % tokens.itemsize == 0
        occurrence, position = occurrence - is_whole, found + (len(wanted) if is_whole else 1)
    return found // tokens.itemsize


def common_chars(first: str, second: str) -> int:
    """Returns how many leading characters the two share, at the speed of a memory comparison."""
    size, shared, step = min(len(first), len(second)), 0, _CHARS_PER_COMPARISON
    while step:
        if shared + step <= size and second.startswith(first[shared : shared + step], shared):
            shared += step
        else:
            step //= 2
    return shared
