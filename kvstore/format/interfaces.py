"""What the tiers need of each other and of the layers above them. Each gets these through its constructor."""

from collections.abc import Sequence
from typing import Any, Protocol

from kvstore.format.payload import Bytes


class Pinned(Protocol):
    """Tells a tier which keys its eviction must leave alone."""

    @property
    def releases(self) -> int:
        """Returns a count that goes up whenever a key stops being pinned."""

    def __contains__(self, key: object) -> bool: ...


class Metadata(Protocol):
    """Stores small named values that outlast a restart."""

    def read_metadata(self, name: str) -> Any:
        """Returns the value of that name, or None if it is missing or damaged."""

    def write_metadata(self, name: str, value: Any) -> None:
        """Replaces the value of that name, durably. Raises OSError."""


class PayloadReader(Protocol):
    """Reads one record's payload from its start. Successive reads may come from different threads."""

    def read(self, chunks: Sequence[Bytes]) -> bool:
        """Fills the next chunks. Returns False if the payload is gone or damaged, which the tier has then noted."""

    def close(self) -> None:
        """Lets go of the source, whether or not all was read."""
