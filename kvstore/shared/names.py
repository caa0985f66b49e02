"""Where each record lies in the bucket.

    v1/MODEL/SCOPE/PARENT/NAME                  a record, listed with its siblings
    v1/MODEL/SCOPE/marks/A1024/A128/A16/NAME    empty: says that a checkpoint exists

A1024 is the parent of the cell at the last multiple of 1,024 cells, and so on. One listing then finds
the checkpoints near a position, and at most three wider ones find all the others.

An encrypted prefix has the same tree under `e1`, with each id, key and hint in it keyed.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from kvstore.format.records import FORMAT_VERSION, PARENT_PREFIX_BYTES, Chain, Kind, Record, cell_of, fingerprint
from kvstore.wire.limits import BLOCK_TOKENS

TOP = f"v{FORMAT_VERSION}"
ENCRYPTED_TOP = "e1"
KEY_ID = "kvstore-key-id"
"""The object that says which key an encrypted prefix has."""
MARKS = "marks"
PARENT_DIGITS = 2 * PARENT_PREFIX_BYTES
MARK_LEVELS = (1024, 128, 16)
MODEL_ID = re.compile("[0-9a-f]{12}")
_HINT_STEP = 8
_PATH = re.compile(
    rf"(?:{TOP}|(?P<encrypted>{ENCRYPTED_TOP}))/[0-9a-f]{{12}}/[0-9a-f]{{32}}/"
    rf"(?:(?P<parent>[0-9a-f]{{32}})|{MARKS}(?:/[0-9a-f]{{16}}){{3}})/"
    r"(?P<kind>[0-3])-(?P<track>\d{1,2})-(?P<start>\d{1,8})-(?P<end>\d{1,8})-"
    r"(?P<hint>(?:[0-9a-f]{2})*)-(?P<id>(?(encrypted)[0-9a-f]{32}|[0-9a-f]{64}))"
)


def _could_be_a_record(kind: Kind, track: int, start: int, end: int) -> bool:
    if kind == Kind.ROOT:
        return track == start == end == 0
    cell_start = cell_of(end) * BLOCK_TOKENS
    if kind == Kind.WINDOW:
        return track > 0 and cell_start <= start < end
    return track == 0 and start == cell_start


class ObjectName(NamedTuple):
    """Gives what an object's path says about its record."""

    path: str
    parent: bytes | None
    """Its first bytes; None for a mark."""
    kind: Kind
    track: int
    start: int
    end: int
    hint: str
    record_id: bytes
    """Its key, or what stands for that in an encrypted prefix. It begins as its children's `parent`."""

    @classmethod
    def parse(cls, path: str) -> "ObjectName | None":
        """Parses a path, and returns None for anything that kvstore did not name."""
        match = _PATH.fullmatch(path)
        if match is None:
            return None
        parent = bytes.fromhex(match["parent"]) if match["parent"] else None
        kind, track, start, end = (int(match[field]) for field in ("kind", "track", "start", "end"))
        if not _could_be_a_record(Kind(kind), track, start, end):
            return None
        return cls(path, parent, Kind(kind), track, start, end, match["hint"], bytes.fromhex(match["id"]))


def hint(tokens: bytes) -> str:
    """Returns every eighth byte of the fingerprint: enough to choose which siblings to look at."""
    return fingerprint(tokens)[_HINT_STEP - 1 :: _HINT_STEP].hex()


def scope_folder(model_id: str, scope: bytes) -> str:
    """Returns the folder of one model under one salt."""
    return f"{TOP}/{model_id}/{scope[:PARENT_PREFIX_BYTES].hex()}"


def chain_folder(chain: Chain) -> str:
    """Returns the folder of the chain's model and salt, which its other settings share."""
    return scope_folder(chain.model_id, chain.root.parent)


def cell_folder(folder: str, parent: bytes) -> str:
    """Returns the folder that lists a parent's children."""
    return f"{folder}/{parent[:PARENT_PREFIX_BYTES].hex()}"


def _leaf(record: Record) -> str:
    numbers = f"{record.kind:d}-{record.track}-{record.start}-{record.end}"
    return f"{numbers}-{hint(record.tokens)}-{record.key.hex()}"


def record_path(folder: str, record: Record) -> str:
    """Returns the path of a record's object, below its chain's folder."""
    return f"{cell_folder(folder, record.parent)}/{_leaf(record)}"


def mark_folders(folder: str, anchor: Callable[[int], bytes], cell: int) -> list[str]:
    """Returns the folders that hold the cell's marks, narrowest first."""
    steps = [anchor(cell // level * level)[:8].hex() for level in MARK_LEVELS]
    return ["/".join([folder, MARKS, *steps[:depth]]) for depth in range(len(steps), -1, -1)]


def mark_path(folder: str, anchor: Callable[[int], bytes], cell: int, checkpoint: Record) -> str:
    """Returns the path of the empty object that says that a checkpoint exists."""
    return f"{mark_folders(folder, anchor, cell)[0]}/{_leaf(checkpoint)}"
