"""Searches every byte of a store's folder for what is left of a prompt, as somebody who has copied it could."""

import hashlib
import itertools
import re

import mlx.core as mx
import numpy as np
import zstandard
from mlx_lm.models import cache as lm

from kvstore.format.records import CELL_BYTES, fingerprint

RUN = 12
"""So many random tokens in a row are no coincidence."""
_ZSTD_MAGIC = re.compile(re.escape(zstandard.FRAME_HEADER))


def _marked_rows(tokens):
    digests = itertools.accumulate(
        tokens, lambda before, token: hashlib.sha256(b"%d" % token + before).digest(), initial=b""
    )
    low_bytes = np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 32).astype("<u2")
    return low_bytes | (0x3C + (np.roll(low_bytes, 16, axis=1) >> 6)) << 8


def marked(tokens, window=None, has_state=False):
    """A cache each of whose rows can be told from those of any other prefix, as `caches.rows` cannot."""
    head = _marked_rows(tokens)
    rows = mx.array(np.stack([head, head[:, ::-1]])[None]).view(mx.bfloat16)
    cache = [lm.KVCache(), *([lm.RotatingKVCache(window)] if window else [])]
    for layer in cache:
        layer.update_and_fetch(rows, rows)
    if has_state:
        cache.append(lm.ArraysCache(1))
        cache[-1][0] = rows[:, :, -1]
    return cache


def _decompressed(data):
    for match in _ZSTD_MAGIC.finditer(data):
        frame = data[match.start() : match.start() + 2 * CELL_BYTES]
        try:
            if zstandard.frame_content_size(frame) <= CELL_BYTES:
                yield zstandard.ZstdDecompressor().decompressobj().decompress(frame)
        except zstandard.ZstdError:
            continue


def _occurs(needles, data, size):
    """Whether any of the needles, which have that size of 8 bytes or more, is in the data."""
    if not needles or len(data) < size:
        return False
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    heads = np.frombuffer(b"".join(needle[:8] for needle in needles), "<u8")
    may_begin = np.zeros(1 << 20, bool)
    may_begin[heads % (1 << 20)] = True
    starts = np.flatnonzero(may_begin[words & np.uint64((1 << 20) - 1)])
    return any(data[at : at + size] in needles for at in starts[np.isin(words[starts], heads)].tolist())


def _without_zeros(data):
    """Leaves out the pages that are holes."""
    return b"".join(page for at in range(0, len(data), 4096) if (page := data[at : at + 4096]) != bytes(4096))


def _runs(data, first, size, stride):
    return {data[at : at + size] for at in range(first, len(data) - size + 1, stride)}


def remains(folder, tokens, start=0):
    """Returns which forms of the prompt, from `start` on, each file has: tokens, their fingerprints, or marked rows."""
    packed = np.array(tokens, "<i8").tobytes()
    prints = b"".join(fingerprint(packed[at : at + CELL_BYTES]) for at in range(0, len(packed), CELL_BYTES))
    token_runs, print_runs = _runs(packed, start * 8, RUN * 8, 8), _runs(prints, start, RUN, 1)
    # A row is stored as it is, or compressed but for its low bytes.
    rows = {form for row in _marked_rows(tokens)[start:] for form in (row.tobytes()[:16], row.tobytes()[:32:2])}
    found = set()
    for path in folder.glob("*"):
        try:
            data = _without_zeros(path.read_bytes())
        except FileNotFoundError:  # The daemon has just deleted it.
            continue
        forms = {
            "tokens": _occurs(token_runs, b"".join([*set(_decompressed(data)), data]), RUN * 8),
            "fingerprints": _occurs(print_runs, data, RUN),
            "rows": _occurs(rows, data, 16),
        }
        found |= {f"{form} in {path.name.partition('-')[0]}" for form, is_there in forms.items() if is_there}
    return found
