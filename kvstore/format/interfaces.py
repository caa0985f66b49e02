"""What the tiers need of each other and of the layers above them. Each gets these through its constructor."""

from collections.abc import Sequence
from typing import Any, Protocol

from kvstore.format.payload import Bytes


class Pinned(Protocol):
    """The keys that eviction leaves alone."""

    @property
    def releases(self) -> int:
        """It goes up whenever a key stops being pinned."""

    def __contains__(self, key: object) -> bool: ...


class Metadata(Protocol):
    """Small values that outlast a restart."""

    def read_metadata(self, name: str) -> Any: ...

    def write_metadata(self, name: str, value: Any) -> None: ...


class PayloadReader(Protocol):
    """One record's payload, from its start. Successive reads may come from different threads."""

    def read(self, chunks: Sequence[Bytes]) -> bool:
        """Fills the next chunks. False if the payload is gone or damaged, which the tier has then noted."""

    def close(self) -> None: ...
