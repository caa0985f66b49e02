"""Caps on what single models store."""

from contextlib import suppress
from typing import NamedTuple

from kvstore.format.interfaces import Metadata


class Quota(NamedTuple):
    """Caps the bytes that one model stores."""

    name: str
    """Kept with it, since the model may have nothing stored."""
    bytes: int


class Quotas:
    """Keeps the quotas by model id. Only the disk thread changes them, and it replaces the whole table."""

    def __init__(self) -> None:
        self.by_id: dict[str, Quota] = {}
        self._metadata: Metadata | None = None

    def attach(self, metadata: Metadata | None) -> None:
        """Takes in the quotas of a store that has been opened. None, when it is closed."""
        stored = {model_id: Quota(*quota) for model_id, *quota in (metadata and metadata.read_metadata("quotas")) or ()}
        self._metadata, self.by_id = metadata, stored | self.by_id
        if self.by_id != stored:
            with suppress(OSError):
                self._save(self.by_id)

    def _save(self, quotas: dict[str, Quota]) -> None:
        if self._metadata:
            self._metadata.write_metadata("quotas", [[model_id, *quota] for model_id, quota in quotas.items()])

    def set(self, model_id: str, quota: Quota) -> None:
        """Sets and saves a model's quota, or lifts it for 0 bytes. Raises OSError, and has then changed nothing."""
        quotas = {other: each for other, each in (self.by_id | {model_id: quota}).items() if each.bytes}
        self._save(quotas)
        self.by_id = quotas
