"""What the store's verbs return."""

from dataclasses import dataclass, field
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb


class Reason(str):
    """Explains a hit or a miss in a sentence for people, with a `kind` for programs, such as "diverged"."""

    kind: str

    def __new__(cls, text: str, kind: str = "") -> "Reason":
        reason = super().__new__(cls, text)
        reason.kind = kind
        return reason

    @classmethod
    def of(cls, message: pb.Reason) -> "Reason":
        """Converts the daemon's message, giving its kind in lower case."""
        return cls(message.text, pb.Reason.Kind.Name(message.kind).lower())

    @classmethod
    def hit(cls, length: int) -> "Reason":
        """Returns the reason for a restore of all the `length` tokens that were asked for."""
        return cls(f"restored all {length} tokens that were asked for", "hit")

    @property
    def is_miss(self) -> bool:
        """Returns True if something other than the prompt's being new held the hit back."""
        return self.kind not in ("hit", "new_tokens")


@dataclass(frozen=True)
class Hit:
    """Holds the cache that a get restored, and the tokens left to compute. It is false if none were restored."""

    cache: Any = field(repr=False)
    """The caller's own, to change at will; None on a miss."""
    length: int
    rest: list[int] = field(repr=False)
    """The tokens that are still to be computed."""
    tier: str | None
    reason: Reason
    matched: int
    """Leading tokens that some stored prompt shares; at least `length`."""

    def __bool__(self) -> bool:
        return self.length > 0


@dataclass(frozen=True)
class Match:
    """Tells how many leading tokens a lookup matched, and which lengths can be restored."""

    matched: int
    lengths: tuple[range, ...]
    """The lengths that can be restored, ascending."""
    reason: Reason

    @property
    def longest(self) -> int:
        return self.lengths[-1][-1] if self.lengths else 0

    def __contains__(self, length: int) -> bool:
        return any(length in lengths for lengths in self.lengths)


@dataclass(frozen=True)
class Saved:
    """Tells how much of a cache was stored. It is false if there was a problem."""

    length: int
    """The most of the tokens that a get can restore."""
    sent_bytes: int
    problem: str | None
    """Why not all was stored."""

    def __bool__(self) -> bool:
        return self.problem is None


@dataclass(frozen=True)
class Evicted:
    """Tells how many records and bytes an eviction removed."""

    records: int
    bytes: int
    shared_objects: int | None = None
    """Deleted from the shared tier; None if that was left alone."""
    problem: str | None = None
    """Why nothing could be evicted."""
